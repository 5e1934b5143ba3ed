/** Lays out a timeline from top to bottom: a row for each node and device, and lanes for holds that overlap. */

import { abbreviate } from "./abbreviate.js";
import { devicesOfChange } from "./device_matcher.js";
import { naturally, shortID } from "./format.js";
import { keyOf, keyOfChange, outcomeOf } from "./holds.js";
import { hasProblem, statesOf } from "./states.js";

/** @import {Change, Device, Fleet, Hold, Timeline} from "./answers.js" */
/** @import {DeviceMatcher} from "./device_matcher.js" */
/** @import {State} from "./states.js" */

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
 * @typedef {object} Row A node's own row has no `device`.
 * @property {string} node
 * @property {string} [device]
 * @property {string} [label] The device's ID, shortened.
 * @property {State[]} [states] The device's present states.
 * @property {Mark[]} marks The earliest comes first.
 * @property {[number, number][]} lapses The times in which its holds may be missing.
 * @property {number} top
 * @property {number} height
 *
 * @typedef {object} Focus What the address asks about.
 * @property {DeviceMatcher} [isWanted] If it is set, only these devices get a row.
 * @property {boolean} ofSomePods If true, only the devices of the answer's holds get a row.
 */

const NODE_HEIGHT = 24;
const BAR_HEIGHT = 18;
const MARGIN = 4;
const MOST_BARS_HIGH = 6;
const LABEL_LENGTH = 14;
/** On a node with more devices, one that has neither a hold nor a problem gets no row. */
const MOST_EMPTY_ROWS = 16;

/** Gives each of the row's overlapping holds a lane, and sets the row's height. @param {Row} row */
function placeMarks(row) {
  const laneEnds = [];
  const laneByMark = new Map();
  for (const mark of row.marks) {
    if (mark.change) continue;
    let lane = laneEnds.findIndex((end) => end <= mark.start);
    if (lane < 0) lane = laneEnds.length;
    laneEnds[lane] = mark.end;
    laneByMark.set(mark, lane);
  }
  const laneCount = Math.max(laneEnds.length, 1);
  const innerHeight = BAR_HEIGHT * Math.min(laneCount, MOST_BARS_HIGH);
  for (const mark of row.marks) {
    mark.row = row;
    mark.height = mark.change ? innerHeight : innerHeight / laneCount;
    mark.top = row.top + MARGIN + (laneByMark.get(mark) ?? 0) * mark.height;
  }
  row.height = innerHeight + 2 * MARGIN;
}

/** Returns those of the devices that were asked for. If none is recognised, the server knew it by another name. */
function selectWanted(node, devices, isWanted) {
  const wanted = isWanted ? devices.filter((device) => isWanted(node, device)) : [];
  return wanted.length ? wanted : devices;
}

/**
 * Returns the marks by node and device.
 * @type {(answer: Timeline, focus: Focus) => Map<string, Map<string, Mark[]>>}
 */
function collectMarks({ rows: holds, changes, now }, { isWanted, ofSomePods }) {
  const nodes = new Map();
  function add(node, id, mark) {
    if (!nodes.has(node)) nodes.set(node, new Map());
    const devices = nodes.get(node);
    if (!devices.has(id)) devices.set(id, []);
    devices.get(id).push(mark);
  }

  for (const hold of holds) {
    for (const { id, startedAt, endedAt = now, estimated } of selectWanted(hold.node, hold.uses, isWanted)) {
      const key = `${keyOf(hold)}/${id}/${startedAt}`;
      const times = { start: Date.parse(startedAt), end: Date.parse(endedAt), estimated };
      add(hold.node, id, { key, kind: outcomeOf(hold), hold, ...times });
    }
  }
  for (const change of changes) {
    const time = Date.parse(change.time);
    const ids = selectWanted(change.node, devicesOfChange(change), isWanted).map((device) => device.id);
    for (const id of new Set(ids)) {
      if (ofSomePods && !nodes.get(change.node)?.has(id)) continue;
      add(change.node, id, { key: `${keyOfChange(change)}/${id}`, kind: "change", change, start: time, end: time });
    }
  }
  return nodes;
}

/** Returns the IDs that get a row: first in the inventory's order, and then those that it no longer has. */
function listRowIDs(marksByDevice, /** @type {Device[]} */ devices, /** @type {Focus} */ focus) {
  const showsUnused = !focus.isWanted && !focus.ofSomePods;
  const ids = new Set();
  for (const device of devices) {
    const isWorthRow = !device.ignored && (devices.length <= MOST_EMPTY_ROWS || hasProblem(device));
    if (marksByDevice.has(device.id) || (showsUnused && isWorthRow)) ids.add(device.id);
  }
  return [...new Set([...ids, ...[...marksByDevice.keys()].sort(naturally)])];
}

/** @type {(answer: Timeline, fleet: Fleet, focus: Focus) => Row[]} */
export function layOut(answer, fleet, focus) {
  const marksByNode = collectMarks(answer, focus);
  const lapsesByNode = Map.groupBy(answer.lapses, (lapse) => lapse.node);
  const rows = [];
  let top = 0;
  for (const node of [...marksByNode.keys()].sort(naturally)) {
    rows.push({ node, marks: [], lapses: [], top, height: NODE_HEIGHT });
    top += NODE_HEIGHT;

    const lapses = [];
    for (const { since, until } of [...(lapsesByNode.get(undefined) ?? []), ...(lapsesByNode.get(node) ?? [])]) {
      lapses.push([since ? Date.parse(since) : -Infinity, Date.parse(until)]);
    }
    const marksByDevice = marksByNode.get(node);
    const devices = fleet.nodes.get(node)?.devices ?? [];
    const statesByID = new Map(devices.map((device) => [device.id, statesOf(device)]));
    const ids = listRowIDs(marksByDevice, devices, focus);
    const labels = abbreviate([...ids, ...statesByID.keys()].map(shortID), LABEL_LENGTH);
    for (const id of ids) {
      const marks = (marksByDevice.get(id) ?? []).sort((a, b) => a.start - b.start);
      const row = { node, device: id, label: labels.get(shortID(id)), states: statesByID.get(id), marks, lapses, top };
      placeMarks(row);
      rows.push(row);
      top += row.height;
    }
  }
  return rows;
}
