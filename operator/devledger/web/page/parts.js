/** The parts that several views are made of. */

import { amend, amended, link } from "./address.js";
import { h } from "./dom.js";
import { number, shortID } from "./format.js";
import { devicePageAddress } from "./links.js";

/** @import {Content} from "./dom.js" */

/** @type {(title: Content, subtitle: Content, ...controls: Content[]) => HTMLElement} */
export const heading = (title, subtitle, ...controls) =>
  h("div.heading", {}, h("div", {}, h("h1", {}, title), h("p", {}, subtitle)), h("div.controls", {}, controls));

/**
 * Builds a link that sets or clears a parameter.
 * @type {(text: string, changes: object, chosen: boolean) => HTMLElement}
 */
export const chip = (text, changes, chosen) =>
  h("a.chip", { href: amended(changes), "aria-current": chosen && "true", "data-key": text }, text);

/**
 * Builds a menu. Each option is its text and the changes that it makes to the address.
 * @type {(label: string, options: [string, object][], chosen: number) => HTMLElement}
 */
export function menu(label, options, chosen) {
  const onchange = ({ target }) => amend(options[target.selectedIndex][1]);
  const entries = options.map(([text], place) => h("option", { selected: place === chosen }, text));
  return h("select", { "aria-label": label, "data-key": label, onchange }, entries);
}

/** Builds a link to the device's own page. @type {(id: string, node: string) => HTMLElement} */
export const deviceLink = (id, node) => h("a.id", { href: devicePageAddress(id, node), title: id }, shortID(id));

/** @param {string} node */
export const nodeLink = (node) => h("a", { href: link("timeline", { node }) }, node);

/** @type {(pairs: Record<string, Content>) => HTMLElement} */
export const facts = (pairs) =>
  h(
    "dl.facts",
    {},
    Object.entries(pairs).map(([name, value]) => value && h("div", {}, h("dt", {}, name), h("dd", {}, value))),
  );

/**
 * A header that ends in `#` stands over numbers. On a phone each row becomes a block, whose cells repeat their headers.
 * @type {(label: string, headers: string[], rows: {key?: string, cells: Content[]}[]) => HTMLElement}
 */
export function table(label, headers, rows) {
  const columns = headers.map((text) => ({ name: text.replace(/#$/, ""), kind: text.endsWith("#") ? ".number" : "" }));
  const cell = (content, place) => h(`td${columns[place].kind}`, { "data-label": columns[place].name }, content);
  const head = columns.map(({ name, kind }) => h(`th${kind}`, { scope: "col" }, name));
  const body = rows.map(({ key, cells }) => h("tr", { "data-key": key }, cells.map(cell)));
  return h(
    "table.card",
    { "aria-label": label, "data-key": label },
    h("thead", {}, h("tr", {}, head)),
    h("tbody", {}, body),
  );
}

/** Shows the start of a long list, and more of it on request. */
export class Pager {
  #step;
  #redraw;
  #limit;

  /** @type {(step: number, redraw: () => void) => Pager} */
  constructor(step, redraw) {
    this.#step = step;
    this.#redraw = redraw;
    this.#limit = step;
  }

  /** @template T @param {T[]} items @param {(start: T[]) => Content} render @returns {Content} */
  show(items, render) {
    const shown = items.slice(0, this.#limit);
    if (items.length <= this.#step) return render(shown);

    // The button stays when all is shown, so that it keeps the focus.
    const isComplete = shown.length === items.length;
    const onclick = !isComplete && (() => this.#showMore());
    const button = h("button", { onclick, "aria-disabled": isComplete && "true" }, "Show more");
    const count = `${number(shown.length)} of ${number(items.length)} shown`;
    return [render(shown), h("p.more", { "data-key": `more ${this.#step}` }, count, button)];
  }

  #showMore() {
    const position = scrollY;
    this.#limit += this.#step;
    this.#redraw();
    scrollTo(scrollX, position); // The browser might follow the button, past the new items.
  }
}
