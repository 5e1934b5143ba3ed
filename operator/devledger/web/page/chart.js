/** What pointer and keys do to the timeline. docs/contributing/architecture.md says why no library draws it. */

import { amend, here, link, remember } from "./address.js";
import { glyph, h, markSelfManaged, patch } from "./dom.js";
import { MINUTE, iso, moment, shortID } from "./format.js";
import { changeFields, holdFields, lasted, outcomeBadge } from "./holds.js";
import { Painter, palette } from "./paint.js";
import { deviceAddress, facts } from "./parts.js";
import { Scale } from "./scale.js";

/** @import {Mark, Row} from "./lanes.js" */

const REACH = 5;
const LEGEND = [
  ["Succeeded", { kind: "succeeded" }],
  ["Failed", { kind: "failed" }],
  ["Running", { kind: "running" }],
  ["Deleted or evicted", { kind: "ended" }],
  ["Estimated", { kind: "succeeded", estimated: true }],
  ["Hardware change", { kind: "change" }],
  ["Data may be missing"],
];

const scheme = matchMedia("(prefers-color-scheme: dark)");

const hint = () => {
  const key = (text) => h("kbd", {}, text);
  const keys = [" Arrow keys go from bar to bar, ", key("+"), " and ", key("−"), " or Ctrl and the wheel zoom, and "];
  const rest = h("span.keys", {}, keys, key("Enter"), " opens the bar's device.");
  return h("p.muted", {}, "Choose a bar for its details, and drag to pan.", rest);
};

/** The keys reach a device through its bars, and so skip these. @param {Row} row */
function label({ node, device, state }) {
  if (device === undefined)
    return h("a.group", { href: link("timeline", { node }), "data-key": node, tabindex: -1 }, node);
  const title = [device, state?.label].filter(Boolean).join("\n");
  const attributes = { href: deviceAddress(device, node), "data-key": `${node}/${device}`, tabindex: -1, title };
  return h(
    "a.id",
    attributes,
    shortID(device),
    state?.trouble && h(`span.${state.name}`, {}, " ", glyph(state.symbol)),
  );
}

export class Chart {
  /** @type {Row[]} */
  #rows = [];
  /** All that there is to see, and the part of it that the user has zoomed to. @type {[number, number]} */
  #whole;
  #zoom;
  /** @type {Mark | undefined} */
  #chosen;
  #now;
  #frame;
  #settling;
  #drag;

  #canvas = h("canvas", { tabindex: 0, role: "application", "aria-label": "Timeline. Arrow keys go from bar to bar." });
  #axis = h("canvas.axis", { "aria-hidden": "true" });
  #labels = h("div.labels");
  #scroller = h("div.rows", { tabindex: -1 }, this.#labels, this.#canvas);
  #swatches = LEGEND.map(() => h("canvas", { "aria-hidden": "true" }));
  #controls = h("div.controls");
  #details = h("div.chosen", { "aria-live": "polite" });
  #tip = h("div.tip.card", { hidden: true });

  /** @param {boolean} mayAsk Whether the source can answer for a narrower period. */
  constructor(mayAsk) {
    this.mayAsk = mayAsk;
    const [from, to] = [here().params.from, here().params.to].map(Date.parse);
    if (from < to) this.#zoom = [from, to];
    const entries = LEGEND.map(([text], place) => h("span", {}, this.#swatches[place], text));
    const top = h("header", {}, h("div.legend", {}, entries), this.#controls);
    this.element = h("section.chart.card", {}, top, this.#axis, this.#scroller, this.#details, this.#tip);
    markSelfManaged(this.element);

    this.#scroller.onscroll = () => this.#draw();
    new ResizeObserver(() => this.#draw()).observe(this.#scroller);
    scheme.onchange = () => this.#draw();
    Object.assign(this.#canvas, {
      onkeydown: (event) => this.#keyed(event),
      onwheel: (event) => this.#wheeled(event),
      onpointerdown: (event) => this.#pressed(event),
      onpointermove: (event) => this.#moved(event),
      onpointerup: (event) => this.#released(event),
      onpointercancel: () => (this.#drag = undefined),
      onpointerleave: () => (this.#tip.hidden = true),
    });
  }

  /** @type {(rows: Row[], now: string, period: {since?: string, until?: string}) => void} */
  show(rows, now, { since, until }) {
    const marks = rows.flatMap((row) => row.marks);
    const first = Math.max(
      marks.reduce((time, mark) => Math.min(time, mark.start), Infinity),
      Date.parse(since) || 0,
    );
    const last = Math.min(
      marks.reduce((time, mark) => Math.max(time, mark.end), 0),
      Date.parse(until) || Infinity,
    );
    const margin = Math.max(last - first, MINUTE) / 40;
    this.#whole = [first - margin, last + margin];
    this.#rows = rows;
    this.#now = now;
    this.#labels.style.height = `${rows.at(-1).top + rows.at(-1).height}px`;
    this.#choose(marks.find((mark) => mark.key === this.#chosen?.key));
  }

  get #scale() {
    return new Scale(...(this.#zoom ?? this.#whole), this.#scroller.clientWidth - this.#labels.offsetWidth);
  }

  /** @param {[number, number]} [period] Without one, all is shown and the chart follows the present. */
  #zoomTo(period) {
    const [first, last] = this.#whole;
    const span = period && period[1] - period[0];
    const from = period && Math.min(Math.max(period[0], first), last - span);
    this.#zoom = span < last - first ? [from, from + span] : undefined;
    clearTimeout(this.#settling); // Browsers limit how often the address may change.
    const [start, end] = this.#zoom?.map(iso) ?? [];
    this.#settling = setTimeout(() => this.element.isConnected && remember({ from: start, to: end }), 200);
    this.#draw();
  }

  /** @param {number} factor */
  #zoomBy(factor) {
    const scale = this.#scale;
    const near = this.#chosen && this.#chosen.end > scale.from && this.#chosen.end < scale.to;
    this.#zoomTo(scale.zoomed(factor, near ? this.#chosen.end : scale.time(scale.width / 2)));
  }

  /** @param {Mark} [mark] */
  #choose(mark) {
    this.#chosen = mark;
    const fields = mark && (mark.hold ? holdFields(mark.hold, this.#now) : changeFields(mark.change));
    patch(this.#details, fields ? facts(fields) : hint());
    this.#draw();
  }

  /** Chooses it, and brings it into sight. @param {Mark} [mark] */
  #reveal(mark) {
    if (!mark) return;
    const { from, to, span } = this.#scale;
    if (mark.end < from || mark.start > to) this.#zoomTo([mark.start - span / 2, mark.start + span / 2]);
    const { scrollTop, clientHeight } = this.#scroller;
    this.#scroller.scrollTop = Math.max(
      Math.min(scrollTop, mark.row.top),
      mark.row.top + mark.row.height - clientHeight,
    );
    this.#choose(mark);
  }

  /** @type {(across: number, down: number) => Mark | undefined} */
  #neighbour(across, down) {
    const rows = this.#rows.filter((row) => row.marks.length);
    const chosen = this.#chosen;
    if (chosen && across) return chosen.row.marks[chosen.row.marks.indexOf(chosen) + across];
    const row = chosen
      ? rows[rows.indexOf(chosen.row) + down]
      : rows.find(({ top }) => top >= this.#scroller.scrollTop);
    const distance = (mark) => Math.abs(mark.start - (chosen?.start ?? this.#scale.to));
    return row?.marks.reduce((best, mark) => (distance(mark) < distance(best) ? mark : best));
  }

  /** @param {KeyboardEvent} event */
  #keyed(event) {
    const scale = this.#scale;
    const row = this.#chosen?.row;
    const sideways = (way) => () =>
      event.shiftKey ? this.#zoomTo(scale.panned((way * scale.width) / 4)) : this.#reveal(this.#neighbour(way, 0));
    const action = {
      ArrowLeft: sideways(-1),
      ArrowRight: sideways(1),
      ArrowUp: () => this.#reveal(this.#neighbour(0, -1)),
      ArrowDown: () => this.#reveal(this.#neighbour(0, 1)),
      "+": () => this.#zoomBy(0.5),
      "=": () => this.#zoomBy(0.5),
      "-": () => this.#zoomBy(2),
      0: () => this.#zoomTo(),
      Escape: () => this.#choose(),
      Enter: () => row && (location.hash = deviceAddress(row.device, row.node)),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  /** The wheel alone scrolls. A touchpad's pinch comes as Ctrl and the wheel. @param {WheelEvent} event */
  #wheeled(event) {
    const scale = this.#scale;
    if (event.ctrlKey || event.metaKey)
      this.#zoomTo(scale.zoomed(2 ** (event.deltaY / 200), scale.time(event.offsetX)));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.#zoomTo(scale.panned(event.deltaX));
    else return;
    event.preventDefault();
  }

  /** @param {PointerEvent} event */
  #pressed(event) {
    if (event.button) return;
    this.#canvas.setPointerCapture(event.pointerId);
    this.#drag = { x: event.clientX, scale: this.#scale, moved: false };
  }

  /** @param {PointerEvent} event */
  #moved(event) {
    const drag = this.#drag;
    if (drag && (drag.moved ||= Math.abs(drag.x - event.clientX) > REACH)) {
      this.#zoomTo(drag.scale.panned(drag.x - event.clientX));
    }
    const mark = !drag && this.#markAt(event);
    this.#canvas.style.cursor = mark ? "pointer" : "";
    this.#tip.hidden = !mark;
    if (!mark) return;
    const { hold, change } = mark;
    const pod = hold && [h("p", {}, `${hold.namespace}/${hold.pod}`), outcomeBadge(hold), " ", lasted(hold, this.#now)];
    patch(this.#tip, pod ?? change.message);
    const left = Math.min(event.clientX + 12, document.body.clientWidth - this.#tip.offsetWidth - 8);
    Object.assign(this.#tip.style, { left: `${left}px`, top: `${event.clientY + 16}px` });
  }

  /** @param {PointerEvent} event */
  #released(event) {
    if (this.#drag?.moved === false) this.#choose(this.#markAt(event));
    this.#drag = undefined;
  }

  /** @type {(event: PointerEvent) => Mark | undefined} */
  #markAt({ offsetX: x, offsetY }) {
    const scale = this.#scale;
    const under = ({ top, height }) => Math.abs(offsetY + this.#scroller.scrollTop - top - height / 2) <= height / 2;
    const distance = (mark) => Math.max(scale.x(mark.start) - x, x - scale.x(mark.end), 0);
    const near = this.#rows.find(under)?.marks.filter((mark) => under(mark) && distance(mark) <= REACH) ?? [];
    return near.find((mark) => mark.change) ?? near.sort((a, b) => distance(a) - distance(b))[0];
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(() => this.element.isConnected && this.#paint());
  }

  #paint() {
    const scale = this.#scale;
    const colours = palette(this.#axis);
    const { scrollTop, clientHeight } = this.#scroller;
    const height = Math.min(clientHeight, this.#labels.offsetHeight);
    const rows = this.#rows.filter((row) => row.top + row.height > scrollTop && row.top < scrollTop + height);
    new Painter(this.#axis, scale.width, 24, colours).axis(scale);
    new Painter(this.#canvas, scale.width, height, colours).rows(rows, scale, scrollTop, this.#chosen);
    LEGEND.forEach(([, mark], place) => {
      const painter = new Painter(this.#swatches[place], 24, 16, colours);
      if (mark) painter.mark({ ...mark, top: 1, height: 15 }, mark.kind === "change" ? 14 : 1, 23);
      else painter.hatch(1, 23, 1, 14);
    });

    patch(this.#labels, rows.map(label));
    rows.forEach(({ top, height }, place) => {
      Object.assign(this.#labels.children[place].style, { top: `${top}px`, height: `${height}px` });
    });

    const button = (text, name, onclick) => h("button", { "aria-label": name, "data-key": text, onclick }, text);
    const narrow = () => amend({ since: iso(scale.from), until: iso(scale.to), from: "", to: "" });
    patch(
      this.#controls,
      h("span.range.muted", {}, `${moment(scale.from)} – ${moment(scale.to)}`),
      this.#zoom && this.mayAsk && button("Only this period", undefined, narrow),
      button("−", "Zoom out", () => this.#zoomBy(2)),
      button("+", "Zoom in", () => this.#zoomBy(0.5)),
      button("Fit", undefined, () => this.#zoomTo()),
    );
  }
}
