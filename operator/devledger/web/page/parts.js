/** The parts that several views are made of. */

import { amend, amended, link } from "./address.js";
import { h } from "./dom.js";
import { UUID, number, shortID } from "./format.js";

/** @import {Content} from "./dom.js" */

/** @type {(title: Content, subtitle: Content, ...controls: Content[]) => HTMLElement} */
export const heading = (title, subtitle, ...controls) =>
  h("div.heading", {}, h("div", {}, h("h1", {}, title), h("p", {}, subtitle)), h("div.controls", {}, controls));

/** One of several values of a parameter. @type {(text: Content, changes: object, chosen: boolean) => HTMLElement} */
export const chip = (text, changes, chosen) =>
  h("a.chip", { href: amended(changes), "aria-current": chosen && "true" }, text);

/** @type {(label: string, options: [string, object][], chosen: number) => HTMLElement} */
export const menu = (label, options, chosen) =>
  h(
    "select",
    { "aria-label": label, onchange: ({ target }) => amend(options[target.selectedIndex][1]) },
    options.map(([text], place) => h("option", { selected: place === chosen, "data-key": `${text}${chosen}` }, text)),
  );

/** To all that ran on it, in whichever node. @type {(id: string, node: string) => string} */
export const deviceAddress = (id, node) => link("timeline", { device: id, node: UUID.test(id) ? "" : node });

/** @type {(id: string, node: string) => HTMLElement} */
export const deviceLink = (id, node) => h("a.id", { href: deviceAddress(id, node), title: id }, shortID(id));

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
  return h("table.card", { "aria-label": label }, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
}

/** Shows the start of a long list, and more of it on request. */
export class Pager {
  /** @type {(step: number, redraw: () => void) => Pager} */
  constructor(step, redraw) {
    this.shown = step;
    this.more = () => {
      this.shown += step;
      redraw();
    };
  }

  /** @template T @param {T[]} items @param {(start: T[]) => Content} render @returns {Content} */
  show(items, render) {
    const left = `${number(this.shown)} of ${number(items.length)} shown`;
    const button = h("button", { onclick: this.more }, "Show more");
    return [render(items.slice(0, this.shown)), items.length > this.shown && h("p.more", {}, left, button)];
  }
}
