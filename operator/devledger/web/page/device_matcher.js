/** Finds the devices that a name in the address stands for, by the rules of the commands (queries/matching.py). */

/** @import {Fleet, Timeline} from "./answers.js" */

/** @typedef {{id: string, hardwareID?: string, parent?: string, serial?: string, names?: string[]}} Named */
/** @typedef {(node: string, device: Named) => boolean} DeviceMatcher */

/** Lists each mention of a device, with its node. @type {(timeline: Timeline, fleet: Fleet) => [string, Named][]} */
function listMentions({ rows, changes }, fleet) {
  const mentions = [];
  for (const node of fleet.nodes.values()) {
    for (const device of node.devices) mentions.push([node.name, device]);
  }
  for (const hold of rows) {
    for (const use of hold.uses) mentions.push([hold.node, use]);
  }
  for (const change of changes) {
    for (const device of devicesOfChange(change)) mentions.push([change.node, device]);
  }
  return mentions;
}

/** A replacement concerns both cards. @type {(change: import("./answers.js").Change) => Named[]} */
export function devicesOfChange({ device, hardwareID, replaced, replacedHardwareID }) {
  const devices = [{ id: device, hardwareID }];
  if (replaced) devices.push({ id: replaced, hardwareID: replacedHardwareID });
  return devices;
}

/** @type {(node: string, device: Named, text: string) => boolean} */
function hasName(node, { id, hardwareID, parent, serial, names = [] }, text) {
  const spellings = [id, hardwareID, parent, serial, ...names].filter(Boolean);
  return spellings.some(
    (name) => text === name || text === `${node}/${name.replace(/^\//, "")}` || text === `${node}/${name}`,
  );
}

/** @type {(node: string, device: Named, start: string) => boolean} */
function hasIDPrefix(node, { id, parent }, start) {
  const ids = parent ? [id, parent] : [id];
  const spellings = start.includes("/") ? [...ids, ...ids.map((name) => `${node}/${name}`)] : ids;
  return spellings.some((name) => name.toLowerCase().startsWith(start));
}

/**
 * Returns a test for the devices that `text` names, their partitions, and the same hardware under other names.
 * The text is read as the start of an ID only if it is no device's complete name.
 * @type {(text: string, timeline: Timeline, fleet: Fleet) => DeviceMatcher}
 */
export function createDeviceMatcher(text, timeline, fleet) {
  const mentions = listMentions(timeline, fleet);
  let hits = mentions.filter(([node, device]) => hasName(node, device, text));
  if (!hits.length) hits = mentions.filter(([node, device]) => hasIDPrefix(node, device, text.toLowerCase()));

  const names = new Set(hits.map(([node, device]) => `${node}/${device.id}`));
  const hardwareIDs = new Set(hits.map(([, device]) => device.hardwareID).filter(Boolean));
  // A card and its replacement may have had the same ID, and a serial number or a hardware ID names only one of them.
  const namesOneCard = hits.every(
    ([, { id, hardwareID, serial }]) => text !== id && [hardwareID, serial].includes(text),
  );
  return (node, device) => {
    if (hardwareIDs.has(device.hardwareID) || names.has(`${node}/${device.parent}`)) return true;
    if (namesOneCard && device.hardwareID && hardwareIDs.size) return false;
    return names.has(`${node}/${device.id}`);
  };
}
