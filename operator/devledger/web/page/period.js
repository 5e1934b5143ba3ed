/**
 * The control for a view's period, which is `since`, `until` and `timezone` in the address, as the commands take them.
 *
 * The zone is the browser's unless the address names one. It is sent with each question, so the server counts the
 * period in the zone with which the control labels it.
 */

import { amend, here } from "./address.js";
import { addDays, dateOf, formatReading, isKnownZone, readEnd, startOfMonth, startOfWeek } from "./calendar.js";
import { h } from "./dom.js";
import { zone as browserZone } from "./format.js";
import { menu } from "./parts.js";

/** @import {Params} from "./address.js" */
/** @import {Source} from "./answers.js" */
/** @import {Reading} from "./calendar.js" */

const ALL = "all";
/** A zoom belongs to the period in which it was made. */
const NO_ZOOM = { from: "", to: "" };
const DATE_LIMITS = { min: "1970-01-01", max: "9998-12-31" };

/** @type {(today: string) => [string, {since: string, until?: string}][]} */
function listPresets(today) {
  const monday = startOfWeek(today);
  return [
    ["Last hour", { since: "1h" }],
    ["Last 24 hours", { since: "24h" }],
    ["Last 7 days", { since: "7d" }],
    ["Last 30 days", { since: "30d" }],
    ["This week", { since: monday, until: addDays(monday, 7) }],
    ["Last week", { since: addDays(monday, -7), until: monday }],
    ["This month", { since: startOfMonth(today), until: startOfMonth(today, -1) }],
    ["Last month", { since: startOfMonth(today, 1), until: startOfMonth(today) }],
    ["All time", { since: ALL }],
  ];
}

/** @type {(since: string, until: string | undefined, today: string) => HTMLElement} */
function presetMenu(since, until, today) {
  const presets = listPresets(today);
  let chosen = presets.findIndex(([, preset]) => preset.since === since && preset.until === until);
  if (chosen < 0) {
    chosen = presets.length;
    presets.push(["Custom period", { since, until }]);
  }
  const options = presets.map(([text, preset]) => [text, { ...NO_ZOOM, until: "", ...preset }]);
  return menu("Period", options, chosen);
}

/** @param {string} chosen */
function zoneMenu(chosen) {
  const usual = new Set([browserZone, "UTC"]);
  const zones = [...new Set([...usual, ...Intl.supportedValuesOf("timeZone"), chosen])];
  const options = zones.map((timezone) => [timezone, { timezone }]);
  return menu("Time zone", options, zones.indexOf(chosen));
}

/** @type {(label: string, date: string | undefined, toParams: (date: string) => Params) => HTMLElement} */
function dateField(label, date, toParams) {
  function onchange({ target }) {
    // A date is not valid while it is half typed, as when its year is still 0020.
    if (target.validity.valid) amend({ ...NO_ZOOM, ...toParams(target.value) });
  }
  const field = h("input", { type: "date", value: date, ...DATE_LIMITS, onchange });
  return h("label", { "data-key": label }, h("span.muted", {}, label), field);
}

/**
 * `until` is exclusive, but people name a period by its last day.
 * @type {(start?: Reading, end?: Reading) => HTMLElement[]}
 */
function dateFields(start, end) {
  const firstDay = start && dateOf(start);
  const lastDay = end && dateOf({ ...end, time: end.time - 1 });
  return [
    dateField("First day", firstDay, (date) => ({ since: date || ALL })),
    dateField("Last day", lastDay, (date) => ({ until: date && addDays(date, 1) })),
  ];
}

/** @type {(period: {since?: string, until?: string}, zone: string, openEnd: string) => string} */
function describeEnds({ since, until }, zone, openEnd) {
  function describe(text) {
    const reading = readEnd(text, zone, Date.now());
    return reading ? formatReading(reading) : `“${text}”`;
  }
  return `From ${since ? describe(since) : "the first record"} until ${until ? describe(until) : openEnd} (${zone})`;
}

/**
 * Returns the period of the address: `asked` for a question, `params` for a link that keeps it, and its `control`.
 * @param {Source} source
 * @param {string} [usual] The `since` of an address that has none.
 * @param {{zones?: boolean}} [options] With `zones`, the control has a menu of time zones.
 * @returns {{asked: Params, params: Params, control: HTMLElement}}
 */
export function period({ exported, fleet }, usual = ALL, { zones = false } = {}) {
  const address = here().params;
  // With only an end, the usual start might lie after it.
  const since = address.since || (fleet.fromFile || address.until ? ALL : usual);
  const until = address.until || undefined;
  const timezone = address.timezone || browserZone;
  const asked = { since: since === ALL ? "" : since, until, timezone };
  const params = { since, until, timezone: address.timezone };
  if (exported) {
    const ends = describeEnds({ ...exported, until: exported.until ?? exported.at }, browserZone);
    return { asked, params, control: h("div.period", {}, h("div.ends", {}, ends)) };
  }

  const zone = isKnownZone(timezone) ? timezone : browserZone; // The server refuses an unknown zone, and says why.
  const now = Date.now();
  const start = readEnd(asked.since, zone, now);
  const end = readEnd(until ?? "", zone, now);
  const fields = [
    presetMenu(since, until, dateOf({ time: now, timeZone: zone })),
    dateFields(start, end),
    zones && zoneMenu(timezone),
  ];
  const ends = describeEnds(asked, zone, "now");
  const control = h("div.period", {}, h("div.fields", {}, fields), h("div.ends", {}, ends));
  return { asked, params, control };
}
