/**
 * Builds elements from values, and updates the page in place.
 *
 * A view builds all of its elements anew for each redraw. `patch` compares them with those on the page and changes only
 * what differs, so that the focus, a text selection, an open menu and the scroll position survive a live update.
 * Nothing here parses markup, so the text of pods and hardware stays text.
 */

/** @typedef {Node | string | number | false | null | undefined | Content[]} Content */

const HANDLERS = ["onclick", "onchange", "oninput", "onkeydown"];

/** The state that the last redraw gave to each control. @type {WeakMap<Element, string | number | boolean>} */
const drawnStates = new WeakMap();
/** @type {WeakSet<Node>} */
const selfManaged = new WeakSet();

/** @type {(content: Content[]) => Node[]} */
function toNodes(content) {
  const nodes = [];
  for (const item of content.flat(Infinity)) {
    if (item instanceof Node) nodes.push(item);
    else if (item || item === 0) nodes.push(new Text(String(item)));
  }
  return nodes;
}

/** Returns the name of the property that holds what the user has entered, or nothing if the element is no control. */
function statePropertyOf(element) {
  if (element instanceof HTMLSelectElement) return "selectedIndex";
  if (element instanceof HTMLTextAreaElement) return "value";
  if (element instanceof HTMLInputElement) return ["checkbox", "radio"].includes(element.type) ? "checked" : "value";
}

/**
 * Builds an element.
 * @param {string} spec A tag with its classes, like `a.cell.idle`.
 * @param {Record<string, unknown>} [attributes] An attribute that is false, null or undefined is left out. `style` is
 *   an object of CSS properties. `data-key` identifies the element among its siblings from one redraw to the next.
 * @param {...Content} content
 * @returns {HTMLElement}
 */
export function h(spec, attributes = {}, ...content) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value === undefined || value === null) continue;
    if (HANDLERS.includes(name)) element[name] = value;
    else if (name === "style") Object.assign(element.style, value);
    else element.setAttribute(name, value === true ? "" : String(value));
  }
  for (const node of toNodes(content)) element.append(node);
  const stateProperty = statePropertyOf(element);
  if (stateProperty) drawnStates.set(element, element[stateProperty]);
  return element;
}

/** Builds a symbol that repeats what the text beside it says, so screen readers skip it. @param {string} symbol */
export const glyph = (symbol) => h("span.glyph", { "aria-hidden": "true" }, symbol);

/** @type {(value: number, max: number) => HTMLElement} */
export const gauge = (value, max) => h("progress", { value, max: max || 1, "aria-hidden": "true" });

/** Marks an element that its owner updates. `patch` inserts and removes it, but never changes it or reuses it. */
export function markSelfManaged(element) {
  selfManaged.add(element);
  return element;
}

/**
 * Makes `parent` show `content`, and changes only what differs.
 * @param {Element} parent
 * @param {...Content} content
 */
export function patch(parent, ...content) {
  const focused = document.activeElement;
  patchChildren(parent, toNodes(content));
  // An element loses the focus when it is moved among its siblings.
  if (document.activeElement !== focused && focused?.isConnected) focused.focus({ preventScroll: true });
}

/** A node on the page is reused for a new node that has the same key. Nodes with equal keys pair up in their order. */
function keyOf(node) {
  if (selfManaged.has(node)) return node;
  return `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0]}`;
}

/** @type {(parent: Element, wanted: Node[]) => void} */
function patchChildren(parent, wanted) {
  const unusedByKey = Map.groupBy(parent.childNodes, keyOf);
  const children = [];
  for (const fresh of wanted) {
    const old = unusedByKey.get(keyOf(fresh))?.shift();
    if (old && old !== fresh) update(old, fresh);
    children.push(old ?? fresh);
  }
  for (const unused of [...unusedByKey.values()].flat()) unused.remove();

  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** @type {(old: Node, fresh: Node) => void} */
function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  updateAttributes(old, fresh);
  patchChildren(old, [...fresh.childNodes]);
  if (drawnStates.has(fresh)) updateControl(old, drawnStates.get(fresh));
}

/** @type {(old: Element, fresh: Element) => void} */
function updateAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    const belongsToUser = name === "open"; // It says whether a <details> is unfolded.
    if (belongsToUser || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else if (name === "style")
      old.style.cssText = value; // The page's security policy forbids setting the attribute.
    else old.setAttribute(name, value);
  }
}

/**
 * Gives a control the state that the view asks for.
 *
 * Attributes do not do that: once a control has been used, they only set its default, and a menu also changes its
 * choice whenever options come and go. Text that is being typed is left alone until the view asks for another value.
 */
function updateControl(control, wanted) {
  const property = statePropertyOf(control);
  const isBeingTyped =
    property === "value" && control === document.activeElement && wanted === drawnStates.get(control);
  if (!isBeingTyped && control[property] !== wanted) control[property] = wanted;
  drawnStates.set(control, wanted);
}

/**
 * Notes where the focus is within `root`. The function that it returns puts the focus there again, even if the
 * elements have been rebuilt since, and tells whether that place still exists.
 * @type {(root: Element) => () => boolean}
 */
export function bookmarkFocus(root) {
  if (!root.contains(document.activeElement)) return () => false;
  const childrenWithKey = (parent, key) => [...parent.children].filter((child) => keyOf(child) === key);
  const path = [];
  for (let element = document.activeElement; element !== root; element = element.parentElement) {
    const key = keyOf(element);
    path.unshift({ key, position: childrenWithKey(element.parentElement, key).indexOf(element) });
  }
  return () => {
    let element = root;
    for (const { key, position } of path) element = element && childrenWithKey(element, key)[position];
    element?.focus({ preventScroll: true });
    return Boolean(element);
  };
}
