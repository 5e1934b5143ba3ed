/** Shows a device as it is now: as badges, as a cell of the fleet, and as a list of facts. */

import { link } from "./address.js";
import { gauge, glyph, h } from "./dom.js";
import { clock, counted, day, memory, moment, shortID } from "./format.js";
import { devicePageAddress } from "./links.js";
import { deviceLink, facts, nodeLink } from "./parts.js";
import { isIdleHolder, statesOf } from "./states.js";

/** @import {Device, Holder} from "./answers.js" */
/** @import {State} from "./states.js" */

/** @param {Device} device */
export const namesOf = ({ id, serial, model, names = [] }) => [id, serial, model, ...names];

/** @param {Holder} holder */
const podOf = ({ namespace, pod }) => `${namespace}/${pod}`;

/** @param {Device} device */
export const podsOf = ({ holders }) => holders.map(podOf);

/** Returns the device's cordons, oldest first. @param {Device} device */
const cordonsOf = ({ cordon }) => (cordon ? [cordon, ...(cordon.others ?? [])] : []);

/** @type {(parts: unknown[], separator?: string) => string} */
const join = (parts, separator = " · ") => parts.filter(Boolean).join(separator);

/**
 * Says how much of a shared device is taken. A view of one namespace lacks the other shares, so it has no `capacity`.
 * @type {(device: Device) => {text: string, taken?: number, capacity?: number} | undefined}
 */
function describeShares({ holders, memoryMiB, replicas = 1, othersHidden }) {
  if (!holders.length) return undefined;
  if (holders.every((holder) => holder.memoryMiB)) {
    const taken = holders.reduce((sum, holder) => sum + holder.memoryMiB, 0);
    if (othersHidden || !memoryMiB) return { text: `Share: ${memory(taken)}` };
    return { text: `${memory(taken)} of ${memory(memoryMiB)}`, taken, capacity: memoryMiB };
  }
  // A holder may have several replicas, so the number of holders does not tell how many are left.
  if (replicas > 1) return { text: `Shared · ${replicas} replicas` };
  return holders.length > 1 ? { text: "Shared" } : undefined;
}

/** Says since when the device's longest idle holder has not worked on it. @param {Device} device */
function describeIdleTime({ holders }) {
  const since = Math.min(...holders.filter(isIdleHolder).map((holder) => Date.parse(holder.idleSince)));
  return `Idle since ${day(since)}, ${clock(since)}`;
}

/** Returns a state in words, with its cause if that is short. @type {(state: State, device: Device) => string} */
function describeState(state, device) {
  switch (state.name) {
    case "unhealthy":
      return join([state.label, device.reason ?? device.message]);
    case "cordoned":
      return join([state.label, ...cordonsOf(device).map((cordon) => cordon.reason)]);
    case "idle":
      return describeIdleTime(device);
    case "shared":
      return describeShares(device).text;
    default:
      return state.label;
  }
}

/** Says who uses the device without holding it. A tenant's data has no names. @param {Device} device */
function describeStrangers({ strangerSince, strangers = ["a process that does not hold it"] }) {
  return strangerSince && `Used by ${strangers.join(", and by ")}, since ${moment(strangerSince)}`;
}

/** @param {Device} device */
function describeTest({ test }) {
  return test && `The test ${test.cronJob} began at ${moment(test.since)}`;
}

/** Builds a badge for each of the device's states. @param {Device} device */
export function badge(device) {
  const badges = statesOf(device).map(({ name, symbol, label }) => h(`span.badge.${name}`, {}, glyph(symbol), label));
  return h("span.badges", {}, badges);
}

/**
 * Names a sole holder and its namespace, and counts several.
 * @type {(holders: Holder[], shorten: Function) => HTMLElement[]}
 */
function holderLines(holders, shorten) {
  const namespaceCount = new Set(holders.map((holder) => holder.namespace)).size;
  const namespace = namespaceCount === 1 ? `${shorten(holders[0].namespace)}/` : counted(namespaceCount, "namespace");
  const pod = holders.length === 1 ? shorten(holders[0].pod) : counted(holders.length, "pod");
  return [h("span.holder.muted", {}, namespace), h("span.holder", {}, pod)];
}

/**
 * Builds a cell of the fleet, with a line for each state, and its holders.
 * @param {Device} device
 * @param {string} node
 * @param {{shorten: (name: string) => string, isTabStop: boolean}} options
 */
export function cell(device, node, { shorten, isTabStop }) {
  const states = statesOf(device);
  const shares = describeShares(device);
  const lines = [];
  for (const state of states) {
    // The holder's name already says that the device is in use.
    if (state.name !== "held") lines.push(h(`span.state.${state.name}`, {}, describeState(state, device)));
  }

  const description = [
    device.id,
    device.model,
    ...states.map((state) => describeState(state, device)),
    device.message,
    describeStrangers(device),
    describeTest(device),
    ...podsOf(device),
  ];
  const attributes = {
    href: devicePageAddress(device.id, node),
    title: join([...new Set(description)], "\n"),
    "aria-label": join([...new Set(description)], ", "),
    "data-key": `${device.resource} ${device.id}`,
    tabindex: isTabStop ? 0 : -1,
  };
  return h(
    `a.cell.${states[0].name}${device.cordoned ? ".striped" : ""}`,
    attributes,
    h("span.id", {}, glyph(states[0].symbol), shorten(shortID(device.id))),
    lines,
    device.holders.length > 0 && holderLines(device.holders, shorten),
    shares?.capacity && gauge(shares.taken, shares.capacity),
  );
}

/** @param {Holder} holder */
function holderLink(holder) {
  const { namespace, pod, idleSince } = holder;
  const idle = idleSince && h("span.muted", {}, ` (idle since ${moment(idleSince)})`);
  return h("span.item", {}, h("a", { href: link("timeline", { namespace, pod }) }, podOf(holder)), idle);
}

/** Builds a list of what is known of the device now. @type {(device: Device, node: string) => HTMLElement} */
export function portrait(device, node) {
  const cordons = cordonsOf(device).map(({ reason, by, since }) => join([reason, by, since && moment(since)]));
  const known = facts({
    Device: deviceLink(device.id, node),
    Now: badge(device),
    Node: nodeLink(node),
    "Part of": device.parent && deviceLink(device.parent, node),
    Model: device.model,
    Serial: device.serial,
    Resource: device.resource,
    Health: join([device.health, device.reason, device.message]),
    "Missing since": device.missingSince && moment(device.missingSince),
    Cordon: join(cordons, "; "),
    Test: describeTest(device),
    "Held by": device.holders.length > 0 && device.holders.map(holderLink),
    Shares: describeShares(device)?.text,
    Stranger: describeStrangers(device),
  });
  const key = `${node} ${device.resource} ${device.id}`;
  return h("section.portrait.card", { "aria-label": `${device.id} now`, "data-key": key }, known);
}
