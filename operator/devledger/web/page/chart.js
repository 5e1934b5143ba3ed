/**
 * The timeline's chart, and what the pointer and the keys do to it.
 *
 * The bars are painted on a canvas that is only as high as the visible rows. docs/contributing/architecture.md says
 * why no library draws them.
 */

import { amend, here, link, remember } from "./address.js";
import { glyph, h, markSelfManaged, patch } from "./dom.js";
import { MINUTE, iso, moment } from "./format.js";
import { changeFields, holdFields, lasted, outcomeBadge } from "./holds.js";
import { devicePageAddress } from "./links.js";
import { Painter, palette } from "./paint.js";
import { facts } from "./parts.js";
import { Scale } from "./scale.js";

/** @import {Mark, Row} from "./lanes.js" */

/** How many pixels the pointer may miss a mark by, or move before a click becomes a drag. */
const REACH = 5;
/** Browsers limit how often the address may change, so it follows a gesture only when that has paused this long. */
const ADDRESS_DELAY = 200;
const AXIS_HEIGHT = 24;
const NODE_NAME_END = 14;
const LEGEND = [
  ["Succeeded", { kind: "succeeded" }],
  ["Failed", { kind: "failed" }],
  ["Running", { kind: "running" }],
  ["Ended otherwise", { kind: "ended" }],
  ["Estimated", { kind: "succeeded", estimated: true }],
  ["Hardware change", { kind: "change" }],
  ["Data may be missing"],
];

const colourScheme = matchMedia("(prefers-color-scheme: dark)");

function usageHint() {
  const key = (text) => h("kbd", {}, text);
  const zoom = [key("+"), " and ", key("−"), " or Ctrl and the wheel zoom"];
  const keys = [" Arrow keys go from bar to bar, ", zoom, ", and ", key("Enter"), " opens the bar's device."];
  return h("p.muted", {}, "Choose a bar for its details, and drag to pan.", h("span.keys", {}, keys));
}

/** Tab skips the labels, because the keys reach a device through its bars. @param {Row} row */
function rowLabel({ node, device, label, states = [], top, height }) {
  const attributes = { tabindex: -1, style: { top: `${top}px`, height: `${height}px` } };
  if (device === undefined) {
    // Where the name does not fit, only the first part shrinks, because the nodes of a pool differ at their end.
    const parts = [node.slice(0, -NODE_NAME_END), node.slice(-NODE_NAME_END)].map((part) => h("span", {}, part));
    return h(
      "a.group",
      { ...attributes, href: link("timeline", { node }), "data-key": node, "aria-label": node },
      parts,
    );
  }
  const title = [device, ...states.map((state) => state.label)].join("\n");
  const problems = states.filter((state) => state.isProblem);
  return h(
    "a.id",
    { ...attributes, href: devicePageAddress(device, node), "data-key": `${node}/${device}`, title },
    label,
    problems.map((state) => h(`span.problem.${state.name}`, {}, glyph(state.symbol))),
  );
}

/** Returns the period that has all marks, with a margin. @returns {[number, number]} */
function findExtent(/** @type {Mark[]} */ marks, { since, until }) {
  let first = Infinity;
  let last = 0;
  for (const mark of marks) {
    first = Math.min(first, mark.start);
    last = Math.max(last, mark.end);
  }
  if (since) first = Math.max(first, Date.parse(since));
  if (until) last = Math.min(last, Date.parse(until));
  const margin = Math.max(last - first, MINUTE) / 40;
  return [first - margin, last + margin];
}

export class Chart {
  /** @type {Row[]} */
  #rows = [];
  /** The period that has all marks. @type {[number, number]} */
  #extent;
  /** The period that the user has zoomed to. @type {[number, number] | undefined} */
  #zoom;
  /** @type {Mark | undefined} */
  #chosen;
  /** @type {{x: number, scale: Scale, hasMoved: boolean} | undefined} */
  #drag;
  #now;
  #options;
  #animationFrame;
  #addressTimer;
  /** The browser forgets the scroll position while the chart is off the page. */
  #scrollTop = 0;

  #canvas = h("canvas", { tabindex: 0, role: "application", "aria-label": "Timeline. Arrow keys go from bar to bar." });
  #axis = h("canvas.axis", { "aria-hidden": "true" });
  #labels = h("div.labels");
  #scroller = h("div.rows", { tabindex: -1 }, this.#labels, this.#canvas);
  #swatches = LEGEND.map(() => h("canvas", { "aria-hidden": "true" }));
  #controls = h("div.controls");
  #details = h("div.chosen", { "aria-live": "polite" });
  #tip = h("div.tip.card", { hidden: true });

  /**
   * @param {object} options
   * @param {boolean} options.canNarrow Whether the source can answer for a narrower period.
   * @param {() => void} options.onZoom Called when the address has the new zoom, so that links can keep it.
   */
  constructor(options) {
    this.#options = options;
    const from = Date.parse(here().params.from);
    const to = Date.parse(here().params.to);
    if (from < to) this.#zoom = [from, to];

    const entries = LEGEND.map(([text], place) => h("span", {}, this.#swatches[place], text));
    const header = h("header", {}, this.#controls, h("div.legend", {}, entries));
    this.element = h("section.chart.card", {}, header, this.#axis, this.#scroller, this.#details, this.#tip);
    markSelfManaged(this.element);

    new ResizeObserver(() => this.#onResize()).observe(this.#scroller);
    this.#scroller.onscroll = () => this.#onScroll();
    this.#canvas.onkeydown = (event) => this.#onKey(event);
    this.#canvas.onwheel = (event) => this.#onWheel(event);
    this.#canvas.onpointerdown = (event) => this.#onPointerDown(event);
    this.#canvas.onpointermove = (event) => this.#onPointerMove(event);
    this.#canvas.onpointerup = (event) => this.#onPointerUp(event);
    // This suppresses the click that follows a tap. It would land on a link if the details opened under the finger.
    this.#canvas.addEventListener("touchend", (event) => event.cancelable && event.preventDefault());
    this.#canvas.onpointercancel = () => (this.#drag = undefined);
    this.#canvas.onpointerleave = () => (this.#tip.hidden = true);
  }

  /** @type {(rows: Row[], now: string, period: {since?: string, until?: string}) => void} */
  show(rows, now, period) {
    const marks = rows.flatMap((row) => row.marks);
    this.#extent = findExtent(marks, period);
    this.#labels.style.height = `${rows.at(-1).top + rows.at(-1).height}px`;
    this.#keepRowsInPlace(rows);
    this.#rows = rows;
    this.#now = now;
    this.#drawControls();
    this.#choose(marks.find((mark) => mark.key === this.#chosen?.key));
  }

  /** Scrolls by as much as a live update has moved the first visible row. @param {Row[]} newRows */
  #keepRowsInPlace(newRows) {
    if (!this.#scrollTop) return;
    const before = this.#rows.find((row) => row.top >= this.#scrollTop);
    const after = newRows.find((row) => row.node === before?.node && row.device === before.device);
    if (!after || after.top === before.top) return;
    this.#scrollTop += after.top - before.top;
    this.#scroller.scrollTop = this.#scrollTop;
  }

  get #scale() {
    return new Scale(...(this.#zoom ?? this.#extent), this.#scroller.clientWidth - this.#labels.offsetWidth);
  }

  /** @param {[number, number]} [period] Without one, everything is shown and the chart follows the present. */
  #zoomTo(period) {
    const [first, last] = this.#extent;
    const span = period ? period[1] - period[0] : Infinity;
    if (span < last - first - 1) {
      const from = Math.min(Math.max(period[0], first), last - span);
      this.#zoom = [from, from + span];
    } else {
      this.#zoom = undefined;
    }
    clearTimeout(this.#addressTimer);
    this.#addressTimer = setTimeout(() => this.#recordZoom(), ADDRESS_DELAY);
    this.#drawControls();
    this.#requestPaint();
  }

  #recordZoom() {
    clearTimeout(this.#addressTimer);
    if (!this.element.isConnected) return;
    const [from, to] = this.#zoom?.map(iso) ?? [];
    remember({ from, to });
    this.#options.onZoom();
  }

  /** Zooms around the chosen mark if that is visible, and otherwise around the middle. @param {number} factor */
  #zoomBy(factor) {
    const scale = this.#scale;
    const isChosenVisible = this.#chosen && this.#chosen.end > scale.from && this.#chosen.end < scale.to;
    this.#zoomTo(scale.zoomed(factor, isChosenVisible ? this.#chosen.end : (scale.from + scale.to) / 2));
  }

  /** @param {Mark} [mark] */
  #choose(mark) {
    this.#chosen = mark;
    this.#details.classList.toggle("pinned", Boolean(mark));
    if (mark) {
      const fields = mark.hold ? holdFields(mark.hold, this.#now) : changeFields(mark.change);
      const close = h("button", { "aria-label": "Close the details", onclick: () => this.#closeDetails() }, "✕");
      patch(this.#details, facts(fields), close);
    } else {
      patch(this.#details, usageHint());
    }
    this.#requestPaint();
  }

  #closeDetails() {
    this.#choose();
    this.#canvas.focus({ preventScroll: true });
  }

  /** Chooses the mark and brings it into view, in the chart and on the page. @param {Mark} [mark] */
  #reveal(mark) {
    if (!mark) return;
    const { from, to, span } = this.#scale;
    if (mark.end < from || mark.start > to) this.#zoomTo([mark.start - span / 2, mark.start + span / 2]);
    this.#choose(mark);

    const { top, height } = mark.row;
    const scroller = this.#scroller;
    scroller.scrollTop = Math.max(Math.min(scroller.scrollTop, top), top + height - scroller.clientHeight);
    // The details stick to the bottom of the window, where they may cover the row.
    const topInWindow = scroller.getBoundingClientRect().top + top - scroller.scrollTop;
    const coveredBy = topInWindow + height - (innerHeight - this.#details.offsetHeight);
    if (topInWindow < 0) scrollBy(0, topInWindow);
    else if (coveredBy > 0) scrollBy(0, coveredBy);
  }

  /** Returns the mark before or after the chosen one. @param {1 | -1} direction */
  #findMarkInRow(direction) {
    if (!this.#chosen) return this.#findMarkInNextRow(direction);
    const { marks } = this.#chosen.row;
    return marks[marks.indexOf(this.#chosen) + direction];
  }

  /** Returns the nearest mark above or below the chosen one. If none is chosen, it is the first visible row's last. */
  #findMarkInNextRow(/** @type {1 | -1} */ direction) {
    const rows = this.#rows.filter((row) => row.marks.length);
    const chosen = this.#chosen;
    const row = chosen ? rows[rows.indexOf(chosen.row) + direction] : rows.find(({ top }) => top >= this.#scrollTop);
    const time = chosen?.start ?? this.#scale.to;
    const distance = (mark) => Math.abs(mark.start - time);
    return row?.marks.reduce((best, mark) => (distance(mark) < distance(best) ? mark : best));
  }

  /** @type {(event: PointerEvent) => Mark | undefined} */
  #findMarkAt({ offsetX: x, offsetY }) {
    const scale = this.#scale;
    const y = offsetY + this.#scroller.scrollTop;
    const isUnderPointer = ({ top, height }) => top <= y && y <= top + height;
    const distance = (mark) => Math.max(scale.x(mark.start) - x, x - scale.x(mark.end), 0);
    const marks = this.#rows.find(isUnderPointer)?.marks ?? [];
    const near = marks.filter((mark) => isUnderPointer(mark) && distance(mark) <= REACH);
    return near.find((mark) => mark.change) ?? near.sort((a, b) => distance(a) - distance(b))[0];
  }

  #openChosenDevice() {
    if (!this.#chosen) return;
    this.#recordZoom();
    location.hash = devicePageAddress(this.#chosen.row.device, this.#chosen.row.node);
  }

  /** The observer also calls this when the chart comes back to the page. */
  #onResize() {
    if (!this.element.isConnected) return;
    if (this.#scroller.scrollTop === 0) this.#scroller.scrollTop = this.#scrollTop;
    colourScheme.onchange = () => this.#requestPaint();
    this.#requestPaint();
  }

  #onScroll() {
    if (!this.element.isConnected) return;
    this.#scrollTop = this.#scroller.scrollTop;
    this.#requestPaint();
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const moveSideways = (direction) => {
      if (event.shiftKey) this.#zoomTo(this.#scale.panned((direction * this.#scale.width) / 4));
      else this.#reveal(this.#findMarkInRow(direction));
    };
    const action = {
      ArrowLeft: () => moveSideways(-1),
      ArrowRight: () => moveSideways(1),
      ArrowUp: () => this.#reveal(this.#findMarkInNextRow(-1)),
      ArrowDown: () => this.#reveal(this.#findMarkInNextRow(1)),
      "+": () => this.#zoomBy(0.5),
      "=": () => this.#zoomBy(0.5),
      "-": () => this.#zoomBy(2),
      0: () => this.#zoomTo(),
      Escape: () => this.#choose(),
      Enter: () => this.#openChosenDevice(),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  /** The wheel alone scrolls the rows. A touchpad's pinch arrives as Ctrl and the wheel. @param {WheelEvent} event */
  #onWheel(event) {
    const scale = this.#scale;
    if (event.ctrlKey || event.metaKey) {
      event.preventDefault();
      this.#zoomTo(scale.zoomed(2 ** (event.deltaY / 200), scale.time(event.offsetX)));
    } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      event.preventDefault();
      this.#zoomTo(scale.panned(event.deltaX));
    }
  }

  /** @param {PointerEvent} event */
  #onPointerDown(event) {
    if (event.button) return;
    this.#canvas.setPointerCapture(event.pointerId);
    this.#drag = { x: event.clientX, scale: this.#scale, hasMoved: false };
  }

  /** @param {PointerEvent} event */
  #onPointerMove(event) {
    const drag = this.#drag;
    if (drag) {
      const distance = drag.x - event.clientX;
      if (Math.abs(distance) > REACH) drag.hasMoved = true;
      if (drag.hasMoved) this.#zoomTo(drag.scale.panned(distance));
    }
    this.#showTip(drag ? undefined : this.#findMarkAt(event), event);
  }

  /** @param {PointerEvent} event */
  #onPointerUp(event) {
    const drag = this.#drag;
    this.#drag = undefined;
    if (!drag) return;
    if (drag.hasMoved) return this.#recordZoom();
    this.#tip.hidden = true;
    const mark = this.#findMarkAt(event);
    if (mark) this.#reveal(mark);
    else this.#choose();
  }

  /** @type {(mark: Mark | undefined, event: PointerEvent) => void} */
  #showTip(mark, { clientX, clientY }) {
    this.#canvas.style.cursor = mark ? "pointer" : "";
    this.#tip.hidden = !mark || mark === this.#chosen;
    if (this.#tip.hidden) return;
    const { hold, change } = mark;
    if (change) patch(this.#tip, change.message);
    else
      patch(this.#tip, h("p", {}, `${hold.namespace}/${hold.pod}`), outcomeBadge(hold), " ", lasted(hold, this.#now));
    this.#tip.style.left = `${Math.min(clientX + 12, document.body.clientWidth - this.#tip.offsetWidth - 8)}px`;
    this.#tip.style.top = `${clientY + 16}px`;
  }

  /** The buttons come first and are always there, so that none moves away from under the pointer. */
  #drawControls() {
    const [from, to] = this.#zoom ?? this.#extent;
    const zoomButton = (text, label, zoom) => {
      const onclick = () => {
        zoom();
        this.#recordZoom();
      };
      return h("button", { "aria-label": label, onclick }, text);
    };
    const narrow = () => amend({ since: iso(from), until: iso(to), from: "", to: "" });
    const narrowing = this.#zoom ? { onclick: narrow } : { "aria-disabled": "true", title: "Zoom in first" };
    patch(
      this.#controls,
      zoomButton("−", "Zoom out", () => this.#zoomBy(2)),
      zoomButton("+", "Zoom in", () => this.#zoomBy(0.5)),
      zoomButton("Fit", undefined, () => this.#zoomTo()),
      this.#options.canNarrow && h("button", narrowing, "Only this period"),
      h("span.range.muted", {}, `${moment(from)} – ${moment(to)}`),
    );
  }

  #requestPaint() {
    cancelAnimationFrame(this.#animationFrame);
    this.#animationFrame = requestAnimationFrame(() => this.element.isConnected && this.#paint());
  }

  #paint() {
    const scale = this.#scale;
    const colours = palette(this.#axis);
    const { scrollTop, clientHeight } = this.#scroller;
    const height = Math.min(clientHeight, this.#labels.offsetHeight);
    const rows = this.#rows.filter((row) => row.top + row.height > scrollTop && row.top < scrollTop + height);
    new Painter(this.#axis, scale.width, AXIS_HEIGHT, colours).axis(scale);
    new Painter(this.#canvas, scale.width, height, colours).rows(rows, scale, scrollTop, this.#chosen);
    for (const [place, [, mark]] of LEGEND.entries()) {
      const painter = new Painter(this.#swatches[place], 24, 16, colours);
      if (mark) painter.mark({ ...mark, top: 1, height: 15 }, mark.kind === "change" ? 14 : 1, 23);
      else painter.hatch(1, 23, 1, 14);
    }
    patch(this.#labels, rows.map(rowLabel));
  }
}
