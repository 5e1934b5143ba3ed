/** The period of a view: `since` and `until` in its address, as the commands take them. */

import { here } from "./address.js";
import { h } from "./dom.js";
import { iso, moment } from "./format.js";
import { menu } from "./parts.js";

/** @import {Source} from "./answers.js" */

const ALL = "all";

/** @param {number} back */
function monthStart(back) {
  const today = new Date();
  return iso(Date.UTC(today.getUTCFullYear(), today.getUTCMonth() - back));
}

/** @returns {[string, {since: string, until?: string}][]} */
const presets = () => [
  ["Last hour", { since: "1h" }],
  ["Last 24 hours", { since: "24h" }],
  ["Last 7 days", { since: "7d" }],
  ["Last 30 days", { since: "30d" }],
  ["This month (UTC)", { since: monthStart(0) }],
  ["Last month (UTC)", { since: monthStart(1), until: monthStart(0) }],
  ["All time", { since: ALL }],
];

/** @type {(period: {since?: string, until?: string}) => string} */
function inWords({ since, until }) {
  const said = (time) => (time.includes("T") && Date.parse(time) ? moment(time) : time);
  const ends = [since && since !== ALL && `from ${said(since)}`, until && `until ${said(until)}`].filter(Boolean);
  return ends.join(" ").replace(/^./, (first) => first.toUpperCase()) || "All time";
}

/** @type {(source: Source, usual?: string) => {asked: object, control: HTMLElement}} */
export function period({ exported, fleet }, usual = ALL) {
  const { since = fleet.fromFile ? ALL : usual, until } = here().params;
  const options = presets();
  let chosen = options.findIndex(([, preset]) => preset.since === since && preset.until === until);
  if (chosen < 0) chosen = options.push([inWords({ since, until }), { since, until }]) - 1;
  const changes = options.map(([text, preset]) => [text, { until: "", from: "", to: "", ...preset }]);
  return {
    asked: { since: since === ALL ? "" : since, until },
    control: exported ? h("span.muted", {}, inWords(exported)) : menu("Period", changes, chosen),
  };
}
