/** Draws a timeline on a canvas. Each kind of mark has a shape of its own beside its colour. */

import { elideMiddle } from "./abbreviate.js";

/** @import {Mark, Row} from "./lanes.js" */
/** @import {Scale} from "./scale.js" */

const COLOURS = ["page", "card", "line", "text", "muted", "accent", "good", "bad", "warn", "bar"];
const FAINT = 0.45;
const HATCH = 7;
/** A shorter part of a name on a bar would tell nothing. */
const SHORTEST_NAME = 18;

/** Returns the style sheet's present colours, light or dark. @param {HTMLElement} probe */
export function palette(probe) {
  const resolved = COLOURS.map((name) => {
    probe.style.outlineColor = `var(--${name})`;
    return [name, getComputedStyle(probe).outlineColor];
  });
  return { ...Object.fromEntries(resolved), font: `11px ${getComputedStyle(probe).fontFamily}` };
}

export class Painter {
  /**
   * Resizes and clears the canvas.
   * @type {(canvas: HTMLCanvasElement, width: number, height: number, colours: object) => Painter}
   */
  constructor(canvas, width, height, colours) {
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    Object.assign(this, { colours, width, height, pen: canvas.getContext("2d") });
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(this.pen, { font: colours.font, textBaseline: "middle" });
  }

  /** @param {Scale} scale */
  axis(scale) {
    for (const { x, text, major } of scale.ticks()) {
      this.#box("line", Math.round(x), this.height - 16, 1, 16);
      if (x + 5 + this.pen.measureText(text).width < this.width) this.#text(major ? "text" : "muted", text, x + 5, 14);
    }
  }

  /** @type {(rows: Row[], scale: Scale, scrolled: number, chosen?: Mark) => void} */
  rows(rows, scale, scrolled, chosen) {
    for (const { x } of scale.ticks()) this.#box("line", Math.round(x), 0, 1, this.height);
    this.pen.translate(0, -scrolled);
    const job = ({ hold }) => hold && `${hold.namespace}/${hold.owner ?? hold.podUID}`;
    const chosenJob = chosen && rows.length > 2 && job(chosen); // Its bars stand out where there are other devices.
    for (const row of rows) {
      if (row.device === undefined) this.#box("page", 0, row.top, this.width, row.height);
      for (const [since, until] of row.lapses) this.hatch(scale.x(since), scale.x(until), row.top, row.height);
      const shown = row.marks.filter((mark) => mark.end >= scale.from && mark.start <= scale.to);
      // Where bars are thinner than their signs, failures and changes must stay on top.
      const layer = ({ kind }) => ["failed", "change"].indexOf(kind);
      for (const mark of shown.sort((a, b) => layer(a) - layer(b))) {
        this.pen.globalAlpha = chosenJob && mark.hold && job(mark) !== chosenJob ? FAINT : 1;
        this.mark(mark, scale.x(mark.start), scale.x(mark.end));
      }
      this.pen.globalAlpha = 1;
    }
    if (chosen) {
      const reach = chosen.change ? 7 : 2;
      const [left, right] = this.#clipped(scale.x(chosen.start) - reach, scale.x(chosen.end) + reach);
      Object.assign(this.pen, { strokeStyle: this.colours.text, lineWidth: 2 });
      this.pen.strokeRect(left, chosen.top - 2, right - left, chosen.height + 3);
    }
  }

  /** @type {(mark: Mark, start: number, end: number) => void} */
  mark({ kind, top, height: lane, estimated, hold }, start, end) {
    const { pen, colours } = this;
    const height = Math.max(lane - 1, 1);
    const middle = top + height / 2;
    if (kind === "change") return this.#diamond(start, middle);
    const [left, right] = this.#clipped(start, end);
    const width = Math.max(right - left - 1, 1.5);
    pen.beginPath();
    pen.roundRect(left, top, width, height, kind === "running" ? [2, height, height, 2] : 2);
    pen.fillStyle = colours[{ running: "good", failed: "bad", succeeded: "bar", ended: "card" }[kind]];
    pen.fill();
    if (kind === "ended" || estimated) {
      pen.setLineDash(estimated ? [3, 2] : []);
      Object.assign(pen, { strokeStyle: colours[estimated ? "text" : "muted"], lineWidth: 1 });
      pen.stroke();
      pen.setLineDash([]);
    }
    if (kind === "failed") this.#cross(left, width, middle, height);
    if (hold && width > 40 && height > 12) {
      const x = Math.max(left, 0) + 4;
      const name = this.#findFittingName(hold, Math.min(right, this.width) - x - (kind === "failed" ? 20 : 10));
      const colour = kind === "failed" || kind === "running" ? "card" : "text";
      if (name) this.#text(colour, (estimated ? "~" : "") + name, x, middle + 0.5);
    }
  }

  /** @type {(start: number, end: number, top: number, height: number) => void} */
  hatch(start, end, top, height) {
    const { pen } = this;
    const [left, right] = this.#clipped(start, end);
    pen.save();
    pen.beginPath();
    pen.rect(left, top, right - left, height);
    pen.clip();
    pen.beginPath();
    for (let x = -(top % HATCH); x < right + height; x += HATCH) {
      pen.moveTo(x, top);
      pen.lineTo(x - height, top + height);
    }
    Object.assign(pen, { strokeStyle: this.colours.muted, lineWidth: 1, globalAlpha: 0.35 });
    pen.stroke();
    pen.restore();
  }

  /** Returns the pod's name, its owner's, or a shortened one, whichever first fits into the width. */
  #findFittingName({ pod, owner }, width) {
    const measure = (name) => this.pen.measureText(name).width;
    const fittingLength = Math.floor((pod.length * width) / measure(pod)) - 2;
    const shortened = fittingLength >= SHORTEST_NAME && elideMiddle(pod, fittingLength);
    return [pod, owner?.split("/")[1], shortened].find((name) => name && measure(name) <= width);
  }

  #clipped(...edges) {
    return edges.map((x) => Math.min(Math.max(x, -20), this.width + 20));
  }

  #box(colour, ...rectangle) {
    this.pen.fillStyle = this.colours[colour];
    this.pen.fillRect(...rectangle);
  }

  #text(colour, ...placed) {
    this.pen.fillStyle = this.colours[colour];
    this.pen.fillText(...placed);
  }

  /** Draws a cross within a bar that has room for it, and otherwise across the bar. */
  #cross(left, width, y, height) {
    const { pen } = this;
    const within = width > 6 && height > 6;
    const x = within ? left + width - Math.min(width / 2, 8) : left + width / 2;
    const arm = within ? 2.5 : 4.5;
    pen.beginPath();
    for (const slope of [arm, -arm]) {
      pen.moveTo(x - arm, y - slope);
      pen.lineTo(x + arm, y + slope);
    }
    Object.assign(pen, { strokeStyle: this.colours[within ? "card" : "bad"], lineWidth: 1.5 });
    pen.stroke();
  }

  #diamond(x, y) {
    const { pen } = this;
    pen.beginPath();
    pen.moveTo(x, y - 7);
    pen.lineTo(x + 7, y);
    pen.lineTo(x, y + 7);
    pen.lineTo(x - 7, y);
    pen.closePath();
    Object.assign(pen, { fillStyle: this.colours.warn, strokeStyle: this.colours.card, lineWidth: 1.5 });
    pen.fill();
    pen.stroke();
  }
}
