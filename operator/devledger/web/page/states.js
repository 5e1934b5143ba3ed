/** The states of a device. They combine, so that a cordon does not hide that its card is broken. */

/** @import {Device} from "./answers.js" */

/**
 * @typedef {object} State
 * @property {string} name The state's name in the address, and its CSS class.
 * @property {string} label
 * @property {string} symbol
 * @property {boolean} [isProblem] Such a state brings its device and its node to the top.
 * @property {(device: Device) => unknown} [applies]
 */

/** A card that is pulled while a pod holds it has only the reason. @param {Device} device */
const isGone = (device) => device.missingSince || device.reason === "DeviceRemoved";

/** @param {Device} device */
const isMissing = (device) => !device.ignored && isGone(device);

/** @param {Device} device */
const isUnhealthy = (device) => !device.ignored && device.health === "Unhealthy" && !isGone(device);

/** @param {Device} device */
function isShared({ holders, replicas = 1 }) {
  if (holders.length !== 1) return holders.length > 1;
  return replicas > 1 || Boolean(holders[0].memoryMiB);
}

/**
 * Another plugin's device often has no known health. That matters only where it might pass for free.
 * @param {Device} device
 */
function isUnknown(device) {
  if (device.ignored) return false;
  return device.stale || (!device.holders.length && !["Healthy", "Unhealthy"].includes(device.health));
}

/** A device is free if no other state applies to it. @type {State} */
const FREE = { name: "free", label: "Free", symbol: "○" };

/** The most severe state comes first, and gives a device its colour. @type {State[]} */
export const STATES = [
  { name: "missing", label: "Missing", symbol: "∅", isProblem: true, applies: isMissing },
  { name: "unhealthy", label: "Unhealthy", symbol: "✕", isProblem: true, applies: isUnhealthy },
  { name: "stranger", label: "Stranger", symbol: "⚠", isProblem: true, applies: (device) => device.strangerSince },
  { name: "testing", label: "Under test", symbol: "↻", isProblem: true, applies: (device) => device.test },
  { name: "cordoned", label: "Cordoned", symbol: "⊘", isProblem: true, applies: (device) => device.cordoned },
  { name: "unready", label: "Node not ready", symbol: "!", applies: (device) => device.nodeNotReady },
  { name: "ignored", label: "Ignored", symbol: "–", applies: (device) => device.ignored },
  { name: "idle", label: "Idle holder", symbol: "◔", applies: (device) => device.holders.some(isIdleHolder) },
  { name: "shared", label: "Shared", symbol: "◐", applies: isShared },
  { name: "held", label: "In use", symbol: "●", applies: (device) => device.holders.length },
  { name: "unknown", label: "Unknown", symbol: "?", applies: isUnknown },
  { name: "withheld", label: "Withheld", symbol: "–", applies: (device) => device.withheld && !device.holders.length },
  FREE,
];

/** @param {import("./answers.js").Holder} holder */
export function isIdleHolder(holder) {
  return Boolean(holder.idleSince);
}

/** Each letter in the filter asks for the states of the whole fleet. A live update brings new objects. */
const cache = new WeakMap();

/** Returns at least one state, the most severe first. @type {(device: Device) => State[]} */
export function statesOf(device) {
  let states = cache.get(device);
  if (!states) {
    states = STATES.filter((state) => state.applies?.(device));
    if (!states.length) states = [FREE];
    cache.set(device, states);
  }
  return states;
}

/** @param {Device} device */
export const hasProblem = (device) => Boolean(statesOf(device)[0].isProblem);
