/** How a device's row reads: one state, with a symbol and a word beside its colour. */

import { link } from "./address.js";
import { gauge, glyph, h } from "./dom.js";
import { counted, memory, moment, shortID } from "./format.js";
import { deviceAddress, facts, nodeLink } from "./parts.js";

/** @import {Device} from "./answers.js" */

/** A device has the first that fits it. Those that `trouble` marks bring their node to the top. */
export const STATES = [
  { name: "cordoned", label: "Cordoned", symbol: "⊘", trouble: true, fits: (one) => one.cordoned },
  { name: "ignored", label: "Ignored", symbol: "–", fits: (one) => one.ignored },
  { name: "missing", label: "Missing", symbol: "∅", trouble: true, fits: (one) => one.missingSince },
  { name: "unhealthy", label: "Unhealthy", symbol: "✕", trouble: true, fits: (one) => one.health === "Unhealthy" },
  { name: "shared", label: "Shared", symbol: "◐", fits: (one) => shareOf(one) },
  { name: "held", label: "In use", symbol: "●", fits: (one) => one.holders.length },
  { name: "unknown", label: "Unknown", symbol: "?", fits: (one) => one.health !== "Healthy" || one.stale },
  { name: "withheld", label: "Withheld", symbol: "–", fits: (one) => one.withheld },
  { name: "idle", label: "Idle", symbol: "○", fits: () => true },
];

const states = new WeakMap();

/**
 * Remembered, since a letter in the filter asks it of the whole fleet. News brings new objects.
 * @param {Device} device
 */
export const stateOf = (device) =>
  states.get(device) ?? states.set(device, STATES.find((state) => state.fits(device))).get(device);

/** @type {(device: Device) => {taken: number, of: number, text: string} | undefined} */
function shareOf({ holders, memoryMiB, replicas = 1 }) {
  if (memoryMiB && holders.length && holders.every((holder) => holder.memoryMiB)) {
    const taken = holders.reduce((sum, holder) => sum + holder.memoryMiB, 0);
    return { taken, of: memoryMiB, text: `${memory(taken)} of ${memory(memoryMiB)}` };
  }
  if (holders.length > 1 || (holders.length && replicas > 1)) {
    const text = counted(holders.length, "pod") + (replicas > 1 ? `, ${replicas} seats` : "");
    return { taken: holders.length, of: replicas, text };
  }
}

/** @param {Device} device */
export const namesOf = ({ id, serial, model }) => [id, serial, model];

/** @param {Device} device */
export const podsOf = ({ holders }) => holders.map(({ namespace, pod }) => `${namespace}/${pod}`);

/** @param {Device} device */
export function badge(device) {
  const state = stateOf(device);
  return h(`span.badge.${state.name}`, {}, glyph(state.symbol), state.label);
}

/** The device's cordons, oldest first. @param {Device} device */
const cordonsOf = ({ cordon }) => (cordon ? [cordon, ...(cordon.others ?? [])] : []);

const describeCordon = ({ reason, by, since }) => [reason, by, since && moment(since)].filter(Boolean).join(" · ");

/** @type {(device: Device, node: string, tabStop: boolean) => HTMLElement} */
export function cell(device, node, tabStop) {
  const state = stateOf(device);
  const share = shareOf(device);
  const reasons = cordonsOf(device).map(({ reason }) => reason);
  const why = reasons.filter(Boolean).join("; ") || (state.name === "unhealthy" && device.reason);
  const text = { shared: share?.text, held: device.holders[0]?.pod }[state.name] ?? state.label;
  const said = [device.id, device.model, state.label, why, device.message, share?.text, ...podsOf(device)].filter(
    Boolean,
  );
  return h(
    `a.cell.${state.name}`,
    {
      href: deviceAddress(device.id, node),
      title: said.join("\n"),
      "aria-label": said.join(", "),
      tabindex: tabStop - 1,
    },
    h("span.id", {}, glyph(state.symbol), shortID(device.id)),
    h("span.what", {}, text, why && ` · ${why}`),
    share && gauge(share.taken, share.of),
  );
}

/** All that is known of it now. @type {(device: Device, node: string) => HTMLElement} */
export function portrait(device, node) {
  const { holders } = device;
  const holder = ({ namespace, pod }) => h("a.item", { href: link("timeline", { namespace, pod }) }, pod);
  const known = facts({
    Now: badge(device),
    Node: nodeLink(node),
    Model: device.model,
    Serial: device.serial,
    Resource: device.resource,
    Health: [device.health, device.reason, device.message].filter(Boolean).join(" · "),
    "Missing since": device.missingSince && moment(device.missingSince),
    Cordon: cordonsOf(device).map(describeCordon).join("; "),
    "Held by": holders.length > 0 && holders.map(holder),
    Shares: shareOf(device)?.text,
  });
  return h("section.portrait.card", { "aria-label": `${device.id} now` }, known);
}
