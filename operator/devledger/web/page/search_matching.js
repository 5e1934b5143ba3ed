/**
 * Finds the devices and holds whose names contain a text, in any case.
 *
 * The names come from the commands: ../fleet.py sends each device's spellings, and ../search.py sends kubectl's names
 * for the kinds. The server also finds the older holds that a complete name stands for. An export has all its holds.
 */

import { namesOf, podsOf } from "./devices.js";
import { mention } from "./format.js";
import { keyOf } from "./holds.js";

/** @import {Device, Fleet, Hold, Search} from "./answers.js" */
/** @typedef {{node: string, device: Device}} FoundDevice */

/** Returns the ways to read a lowercase text on a node. `NODE/` may stand before a name, and `NODE` before a path. */
function listReadings(text, node) {
  if (!text.startsWith(`${node}/`)) return [text];
  const name = text.slice(node.length + 1);
  return [text, name, `/${name}`];
}

/** @param {Device} device */
function listSpellings(device) {
  return [device.id, device.serial, device.parent, ...device.names];
}

/** @type {(fleet: Fleet, query: string) => FoundDevice[]} */
export function findDevices(fleet, query) {
  const text = query.toLowerCase();
  const found = [];
  for (const { name: node, devices } of fleet.nodes.values()) {
    const readings = listReadings(text, node);
    for (const device of devices) {
      const names = [node, device.parent, ...namesOf(device), ...podsOf(device)];
      if (readings.some((reading) => mention(names, reading))) found.push({ node, device });
    }
  }
  return found;
}

/**
 * Returns `NODE/ID` of the devices that have the text as a complete name. A hold records no path and no PCI address, so
 * it is found through these.
 * @type {(devices: FoundDevice[], text: string) => Set<string>}
 */
function listNamedDevices(devices, text) {
  const named = new Set();
  for (const { node, device } of devices) {
    const readings = listReadings(text, node);
    if (listSpellings(device).some((name) => readings.includes(name?.toLowerCase()))) named.add(`${node}/${device.id}`);
  }
  return named;
}

/** Turns `deploy/web` into `deployment/web`, also after a namespace. */
function spellOutKind(text, kinds) {
  const parts = text.split("/");
  const spelling = parts.at(-2)?.replace(/\.(apps|batch)$/, "");
  if (!Object.hasOwn(kinds, spelling)) return text;
  return parts.with(-2, kinds[spelling].toLowerCase()).join("/");
}

/** @param {Hold} hold */
function listNamesOfHold({ node, namespace, pod, podUID, owner, workload, uses }) {
  const names = [node];
  for (const subject of [`Pod/${pod}`, `Pod/${podUID}`, owner, workload]) {
    if (subject) names.push(`${namespace}/${subject}`, `${namespace}/${subject.split("/").at(-1)}`);
  }
  for (const use of uses) {
    for (const name of [use.id, use.hardwareID, use.parent, use.serial]) {
      if (name) names.push(`${node}/${name}`);
    }
  }
  return names;
}

/**
 * Returns the matching holds, with the latest start first. `devices` is the result of `findDevices`.
 * @type {(answer: Search, query: string, devices: FoundDevice[]) => Hold[]}
 */
export function findHolds({ rows, latest, kinds }, query, devices) {
  const text = query.toLowerCase();
  const textWithKind = spellOutKind(text, kinds);
  const namedDevices = listNamedDevices(devices, text);

  const found = new Map(rows.map((hold) => [keyOf(hold), hold]));
  for (const hold of latest) {
    const names = listNamesOfHold(hold);
    const isOnNamedDevice = hold.uses.some((use) => namedDevices.has(`${hold.node}/${use.id}`));
    if (isOnNamedDevice || mention(names, text) || mention(names, textWithKind)) found.set(keyOf(hold), hold);
  }
  return [...found.values()].sort((a, b) => Date.parse(b.startedAt) - Date.parse(a.startedAt));
}
