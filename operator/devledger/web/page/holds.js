/** How holds and hardware changes read, one by one and in tables. */

import { link } from "./address.js";
import { glyph, h } from "./dom.js";
import { duration, memory, moment } from "./format.js";
import { deviceLink, nodeLink, table } from "./parts.js";

/** @import {Change, Hold, Use} from "./answers.js" */

const DEVICES_SHOWN = 16;
const SYMBOLS = { running: "▶", failed: "✕", succeeded: "✓", ended: "–" };

/** @type {(use: Use, device: string) => boolean} */
export const isOn = (use, device) => [use.id, use.hardwareID, use.parent, use.serial].includes(device);

/** @type {(hold: Hold, owner: string) => boolean} */
export const isOwnedBy = (hold, owner) => [hold.owner, hold.workload].includes(owner);

/** @param {Hold} hold */
export const keyOf = (hold) => `${hold.node}/${hold.podUID}`;

/** A pod that was deleted, evicted or lost has only `ended`. @type {(hold: Hold) => keyof SYMBOLS} */
export function outcomeOf(hold) {
  if (!hold.endedAt) return "running";
  if (hold.failed) return "failed";
  return hold.endedBy === "Workload" ? "succeeded" : "ended";
}

/** @param {Hold} hold */
export function outcomeBadge(hold) {
  const outcome = outcomeOf(hold);
  return h(`span.badge.${outcome}`, {}, glyph(SYMBOLS[outcome]), hold.endedAt ? (hold.outcome ?? "Ended") : "Running");
}

/** @type {(hold: Hold, now: string) => string} */
export function lasted(hold, now) {
  const estimated = hold.startEstimated || hold.endEstimated;
  return (estimated ? "~" : "") + duration(Date.parse(hold.endedAt ?? now) - Date.parse(hold.startedAt));
}

/** @type {(hold: Hold, now: string) => Record<string, import("./dom.js").Content>} */
export function holdFields(hold, now) {
  const { namespace, pod, owner, node } = hold;
  const uses = [...new Map(hold.uses.map((use) => [use.id, use])).values()];
  const device = ({ id, memoryMiB }) => [
    id === "unknown" ? h("span.item.muted", {}, "unknown") : deviceLink(id, node),
    memoryMiB && h("span.item.muted", {}, memory(memoryMiB)),
  ];
  return {
    Pod: h("a", { href: link("timeline", { namespace, pod }) }, h("span.muted", {}, `${namespace}/`), pod),
    Owner: owner && h("a", { href: link("timeline", { namespace, owner }) }, owner),
    Node: nodeLink(node),
    Devices: [uses.slice(0, DEVICES_SHOWN).map(device), uses.length > DEVICES_SHOWN && `of ${uses.length}`],
    Started: h("time", { datetime: hold.startedAt }, moment(hold.startedAt, hold.startEstimated)),
    Lasted: h("time", {}, lasted(hold, now)),
    Outcome: outcomeBadge(hold),
    Restarts: hold.restarts,
  };
}

/** @param {Change} change */
export const changeFields = ({ type, message, node, device, time }) => ({
  "Hardware change": h("span.badge.change", {}, glyph("◆"), type),
  Node: nodeLink(node),
  Device: deviceLink(device, node),
  At: h("time", { datetime: time }, moment(time)),
  "What happened": message,
});

/** @param {Change[]} changes */
export function changeTable(changes) {
  const rows = changes.map((change) => ({ cells: Object.values(changeFields(change)) }));
  return table("Hardware changes", Object.keys(changeFields(changes[0])), rows);
}

/** @type {(holds: Hold[], now: string) => HTMLElement} */
export function holdTable(holds, now) {
  const rows = holds.map((hold) => ({ key: keyOf(hold), cells: Object.values(holdFields(hold, now)) }));
  return table("Holds", Object.keys(holdFields(holds[0], now)), rows);
}
