/** Converts between times and the horizontal positions on a timeline. */

import { DAY, HOUR, MINUTE, SECOND, clock, clockWithSeconds, day } from "./format.js";

const STEPS = [
  ...[1, 5, 15, 30].map((count) => count * SECOND),
  ...[1, 5, 15, 30].map((count) => count * MINUTE),
  ...[1, 3, 6, 12].map((count) => count * HOUR),
  ...[1, 2, 7, 14, 30, 90, 365].map((count) => count * DAY),
];
const TICK_SPACING = 72;
const NARROWEST = 5 * SECOND;

export class Scale {
  /** @type {(from: number, to: number, width: number) => Scale} */
  constructor(from, to, width) {
    Object.assign(this, { from, to, width, span: to - from });
  }

  /** @param {number} time */
  x(time) {
    return ((time - this.from) / this.span) * this.width;
  }

  /** @param {number} x */
  time(x) {
    return this.from + (x / this.width) * this.span;
  }

  /** Returns the period that is `factor` times as long, with `time` staying where it is. @returns {[number, number]} */
  zoomed(factor, time) {
    const bounded = Math.max(factor, NARROWEST / this.span);
    return [time - (time - this.from) * bounded, time + (this.to - time) * bounded];
  }

  /** @type {(pixels: number) => [number, number]} */
  panned(pixels) {
    return [this.time(pixels), this.time(pixels + this.width)];
  }

  /** Returns round times of the browser's zone. @returns {{x: number, text: string, major: boolean}[]} */
  ticks() {
    const least = (this.span * TICK_SPACING) / Math.max(this.width, 1);
    const step = STEPS.find((candidate) => candidate >= least) ?? Math.ceil(least / DAY) * DAY;
    const offset = (time) => new Date(time).getTimezoneOffset() * MINUTE;
    const formatTime = step < MINUTE ? clockWithSeconds : clock;
    const ticks = [];
    for (let local = Math.ceil((this.from - offset(this.from)) / step) * step; ; local += step) {
      const time = local + offset(local + offset(local));
      if (!(time <= this.to)) return ticks;
      const major = local % DAY === 0;
      ticks.push({ x: this.x(time), major, text: major ? day(time) : formatTime(time) });
    }
  }
}
