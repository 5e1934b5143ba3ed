/** Looks up the answers that ../export.py has put into an exported file. An answer that it lacks is `absent`. */

import { shortID } from "./format.js";

/** @import {Params} from "./address.js" */

const ABSENT = { absent: true, rows: [], gaps: [] };

/** The keys come from the address, so one like "constructor" must not find what every object inherits. */
function lookUp(table, key) {
  return Object.hasOwn(table, key) ? table[key] : undefined;
}

/** @type {(recorded: object, params: Params) => object} */
export function findBill({ usage }, { by }) {
  return { ...(lookUp(usage.bills, by) ?? ABSENT), groupings: usage.groupings };
}

/** @type {(recorded: object, params: Params) => object} */
export function findVerdict({ verdicts, timeline, evidence, fleet }, { namespace = fleet.namespace, name, until }) {
  const verdict = !until && lookUp(verdicts, `${namespace}/${name}`);
  if (verdict) return verdict;
  // The address has only the pod's UID, which tells a reader nothing.
  const holds = timeline.rows.concat(...evidence.map((ofSuspect) => ofSuspect.timeline.rows));
  const hold = holds.find(({ podUID }) => name === `pod/${podUID}`);
  return { ...ABSENT, title: hold && `Pod/${hold.pod}` };
}

/** @type {(recorded: object, params: Params) => object} */
export function findDevicePage({ devices }, { name }) {
  const names = Object.keys(devices.positions);
  const matches = names.includes(name) ? [name] : names.filter((known) => shortID(known) === name);
  return matches.length === 1 ? devices.pages[devices.positions[matches[0]]] : ABSENT;
}

/**
 * Returns the timeline in which to look for the holds that the parameters ask for. A large file's main timeline lacks
 * the older holds, but each suspect then has a timeline of its own.
 * @type {(recorded: object, params: Params) => import("./answers.js").Timeline}
 */
export function chooseTimeline({ timeline, evidence }, { device, node }) {
  for (const { params, timeline: ofSuspect } of evidence) {
    const hasDevice = !params.device || [params.device, shortID(params.device)].includes(device);
    const hasNode = !params.node || params.node === node;
    if (hasDevice && hasNode) return ofSuspect;
  }
  return timeline;
}
