/** Elements made from values. Nothing here reads markup, so the text of pods and hardware stays text. */

/** @typedef {Node | string | number | false | null | undefined | Content[]} Content */

const HANDLERS = ["onclick", "onchange", "oninput", "onkeydown"];

/** @type {(content: Content[]) => Node[]} */
const nodes = (content) =>
  content
    .flat(Infinity)
    .filter((each) => each || each === 0)
    .map((each) => (each instanceof Node ? each : new Text(String(each))));

/**
 * @param {string} spec A tag with its classes, like `a.cell.idle`.
 * @param {Record<string, unknown>} [attributes] One that is false or undefined is left out.
 * @param {...Content} content
 * @returns {HTMLElement}
 */
export function h(spec, attributes = {}, ...content) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (value !== false && value !== undefined) element.setAttribute(name, value === true ? "" : String(value));
  }
  for (const node of nodes(content)) element.append(node);
  return element;
}

/** A symbol that repeats what the text beside it says. @param {string} symbol */
export const glyph = (symbol) => h("span.glyph", { "aria-hidden": "true" }, symbol);

/** @type {(value: number, max: number) => HTMLElement} */
export const gauge = (value, max) => h("progress", { value, max: max || 1, "aria-hidden": "true" });

/**
 * Makes `parent` show `content` and touches only what differs, so that the focus, a selection and the scroll position
 * outlive news from the cluster. An element with `data-key` is followed where it moves.
 * @param {Element} parent
 * @param {...Content} content
 */
export function patch(parent, ...content) {
  const focused = document.activeElement;
  patchChildren(parent, nodes(content));
  if (document.activeElement !== focused && focused.isConnected) focused.focus({ preventScroll: true });
}

/** @type {(parent: Element, wanted: Node[]) => void} */
function patchChildren(parent, wanted) {
  const key = (node) => node.dataset?.key ?? `${node.nodeName}.${node.classList?.[0]}`;
  const spare = Map.groupBy(parent.childNodes, key);
  const kept = wanted.map((fresh) => {
    const old = spare.get(key(fresh))?.shift();
    if (old && old !== fresh) update(old, fresh);
    return old ?? fresh;
  });
  for (const unused of [...spare.values()].flat()) unused.remove();
  let next = parent.firstChild;
  for (const node of kept) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @type {(old: Node, fresh: Node) => void} */
function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (old instanceof HTMLInputElement && old.value !== fresh.value) old.value = fresh.value;
  patchChildren(old, [...fresh.childNodes]);
}
