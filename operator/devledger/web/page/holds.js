/** Shows holds and hardware changes, one by one and in tables. */

import { link } from "./address.js";
import { glyph, h } from "./dom.js";
import { counted, duration, memory, moment } from "./format.js";
import { whyPodAddress } from "./links.js";
import { deviceLink, nodeLink, table } from "./parts.js";

/** @import {Change, Hold, Use} from "./answers.js" */
/** @import {Content} from "./dom.js" */

const DEVICES_SHOWN = 16;
const SYMBOLS = { running: "▶", failed: "✕", succeeded: "✓", ended: "–" };

/** @param {Hold} hold */
export const keyOf = (hold) => `${hold.node}/${hold.podUID}`;

/** @param {Change} change */
export const keyOfChange = (change) => `${change.node}/${change.sequence}/${change.time}`;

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

/** @type {(hold: Hold) => Content} */
function describeOutcome(hold) {
  const wentWrong = hold.failed || hold.restarts || ["Cluster", "Node"].includes(hold.endedBy);
  return [
    outcomeBadge(hold),
    hold.restarts > 0 && h("span.note.muted", {}, counted(hold.restarts, "restart")),
    hold.disturbances?.length > 0 && h("span.note.muted", {}, "A stranger used its device"),
    Boolean(wentWrong) && h("a.note", { href: whyPodAddress(hold) }, "Why?"),
  ];
}

/** @type {(hold: Hold) => Content} */
function describeDevices(hold) {
  const uses = [...new Map(hold.uses.map((use) => [use.id, use])).values()];
  const describe = ({ id, memoryMiB }) => [
    id === "unknown" ? h("span.item.muted", {}, "unknown") : deviceLink(id, hold.node),
    memoryMiB && h("span.item.muted", {}, memory(memoryMiB)),
  ];
  return [uses.slice(0, DEVICES_SHOWN).map(describe), uses.length > DEVICES_SHOWN && `of ${uses.length}`];
}

/** @type {(hold: Hold, now: string) => Record<string, Content>} */
export function holdFields(hold, now) {
  const { namespace, pod, owner, node } = hold;
  const podName = [h("span.namespace.muted", {}, `${namespace}/`), pod];
  return {
    Pod: h("a", { href: link("timeline", { namespace, pod }) }, podName),
    Outcome: describeOutcome(hold),
    Owner: owner && h("a", { href: link("timeline", { namespace, owner }) }, owner),
    Node: nodeLink(node),
    Devices: describeDevices(hold),
    Started: h("time", { datetime: hold.startedAt }, moment(hold.startedAt, hold.startEstimated)),
    Lasted: h("time", {}, lasted(hold, now)),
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
  const rows = changes.map((change) => ({ key: keyOfChange(change), cells: Object.values(changeFields(change)) }));
  return table("Hardware changes", Object.keys(changeFields(changes[0])), rows);
}

/** @type {(holds: Hold[], now: string) => HTMLElement} */
export function holdTable(holds, now) {
  const rows = holds.map((hold) => ({ key: keyOf(hold), cells: Object.values(holdFields(hold, now)) }));
  const element = table("Holds", Object.keys(holdFields(holds[0], now)), rows);
  element.classList.add("holds");
  return element;
}
