/** Where everything on a timeline goes from top to bottom: a row for each node and device, and lanes for shares. */

import { stateOf } from "./devices.js";
import { naturally } from "./format.js";
import { isOn, keyOf, outcomeOf } from "./holds.js";

/** @import {Params} from "./address.js" */
/** @import {Change, Fleet, Hold, Timeline} from "./answers.js" */

/**
 * @typedef {object} Mark A hold's bar on one device, or a hardware change.
 * @property {string} key
 * @property {"running" | "failed" | "succeeded" | "ended" | "change"} kind
 * @property {number} start
 * @property {number} end
 * @property {Hold} [hold]
 * @property {Change} [change]
 * @property {boolean} [estimated]
 * @property {Row} row
 * @property {number} top
 * @property {number} height
 *
 * @typedef {object} Row A node's own has no `device`.
 * @property {string} node
 * @property {string} [device]
 * @property {ReturnType<stateOf>} [state] The device's, now.
 * @property {Mark[]} marks By their start.
 * @property {[number, number][]} lapses The times in which its holds may be missing.
 * @property {number} top
 * @property {number} height
 */

const NODE_HEIGHT = 24;
const BAR_HEIGHT = 18;
const MARGIN = 4;
const MOST_BARS_HIGH = 6;

/** Gives holds that overlap a lane each, and returns the row's height. @param {Row} row */
function stack(row) {
  const ends = [];
  const lanes = row.marks.map((mark) => {
    if (mark.change) return 0;
    const free = ends.findIndex((end) => end <= mark.start);
    const lane = free < 0 ? ends.length : free;
    ends[lane] = mark.end;
    return lane;
  });
  const count = Math.max(ends.length, 1);
  const inner = BAR_HEIGHT * Math.min(count, MOST_BARS_HIGH);
  row.marks.forEach((mark, place) => {
    const height = mark.change ? inner : inner / count;
    Object.assign(mark, { row, height, top: row.top + MARGIN + lanes[place] * height });
  });
  return inner + 2 * MARGIN;
}

/** @type {(answer: Timeline, fleet: Fleet, params: Params) => Map<string, Map<string, Mark[]>>} */
function marksByNode({ rows: holds, changes, now }, fleet, { device, pod, owner, namespace, failed }) {
  const nodes = new Map();
  const entry = (map, key, Empty) => map.get(key) ?? map.set(key, new Empty()).get(key);
  const marksOf = (node, id) => entry(entry(nodes, node, Map), id, Array);
  for (const hold of holds) {
    const asked = device ? hold.uses.filter((use) => isOn(use, device)) : [];
    for (const { id, startedAt, endedAt = now, estimated } of asked.length ? asked : hold.uses) {
      const times = { start: Date.parse(startedAt), end: Date.parse(endedAt), estimated };
      marksOf(hold.node, id).push({ key: `${keyOf(hold)}/${id}/${startedAt}`, kind: outcomeOf(hold), hold, ...times });
    }
  }
  const ofSomePods = pod || owner || namespace || failed;
  for (const change of changes) {
    const time = Date.parse(change.time);
    // A replacement shows on the rows of both cards, unless only one of them was asked for.
    const both = [...new Set([change.device, change.replaced ?? change.device])];
    for (const id of both.includes(device) ? [device] : both) {
      if (ofSomePods && !nodes.get(change.node)?.has(id)) continue;
      const key = `${change.node}/${change.sequence}/${change.time}/${id}`;
      marksOf(change.node, id).push({ key, kind: "change", change, start: time, end: time });
    }
  }
  for (const node of ofSomePods || device ? [] : nodes.keys()) {
    for (const idle of fleet.nodes.get(node)?.devices ?? []) if (!idle.ignored) marksOf(node, idle.id);
  }
  return nodes;
}

/** @type {(answer: Timeline, fleet: Fleet, params: Params) => Row[]} */
export function layOut(answer, fleet, params) {
  const sorted = (map, place = () => 0) => [...map].sort(([a], [b]) => place(a) - place(b) || naturally(a, b));
  const lapsesByNode = Map.groupBy(answer.lapses, (lapse) => lapse.node);
  const rows = [];
  let top = 0;
  for (const [node, devices] of sorted(marksByNode(answer, fleet, params))) {
    const lapses = [undefined, node]
      .flatMap((key) => lapsesByNode.get(key) ?? [])
      .map(({ since, until }) => [since ? Date.parse(since) : -Infinity, Date.parse(until)]);
    rows.push({ node, marks: [], lapses: [], top, height: NODE_HEIGHT });
    top += NODE_HEIGHT;
    const listed = new Map(
      fleet.nodes.get(node)?.devices.map((one, place) => [one.id, { place, state: stateOf(one) }]),
    );
    for (const [device, marks] of sorted(devices, (id) => listed.get(id)?.place ?? listed.size)) {
      marks.sort((a, b) => a.start - b.start);
      const row = { node, device, state: listed.get(device)?.state, marks, lapses, top };
      top += row.height = stack(row);
      rows.push(row);
    }
  }
  return rows;
}
