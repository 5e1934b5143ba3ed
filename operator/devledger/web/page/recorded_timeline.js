/** Filters the timeline of an exported page, as the server does for a served one. */

import { createDeviceMatcher, devicesOfChange } from "./device_matcher.js";

/** @import {Params} from "./address.js" */
/** @import {Fleet, Timeline} from "./answers.js" */

/** @typedef {Record<string, string>} Kinds The built-in kinds of owners, by each of kubectl's names for them. */

/**
 * Returns the owners that `train-46` or `job/train-46` may mean, each as a hold records it.
 * @type {(text: string, kinds: Kinds) => string[]}
 */
function expandOwner(text, kinds) {
  if (!text.includes("/")) return Object.values(kinds).map((kind) => `${kind}/${text}`);
  const [typedKind, name] = text.split("/");
  const spelling = typedKind.toLowerCase().replace(/\.(apps|batch)$/, "");
  return [Object.hasOwn(kinds, spelling) ? `${kinds[spelling]}/${name}` : text];
}

/** Throws a Trouble for what the server would refuse. @type {(params: Params, fleet: Fleet) => void} */
function checkFilter({ namespace, failed = "false" }, fleet) {
  if (!["true", "false", ""].includes(failed)) {
    throw { kind: "invalid", message: `failed: "${failed}" is neither true nor false.` };
  }
  if (namespace && fleet.namespace && namespace !== fleet.namespace) {
    throw { kind: "invalid", message: `namespace: this page shows only ${fleet.namespace}.` };
  }
}

/** @type {(timeline: Timeline, params: Params, fleet: Fleet, kinds: Kinds) => Timeline} */
export function filterTimeline(timeline, params, fleet, kinds) {
  checkFilter(params, fleet);
  const { node, device, namespace, pod, owner, failed } = params;
  const owners = owner && expandOwner(owner, kinds);
  const isWanted = device && createDeviceMatcher(device, timeline, fleet);
  const concernsNode = (item) => !node || !item.node || item.node === node;

  function matchesHold(hold) {
    if (namespace && hold.namespace !== namespace) return false;
    if (pod && ![hold.pod, hold.podUID].includes(pod.replace(/^pod\//, ""))) return false;
    if (owner && !owners.includes(hold.owner) && !owners.includes(hold.workload)) return false;
    if (failed === "true" && !hold.failed) return false;
    return !device || hold.uses.some((use) => isWanted(hold.node, use));
  }

  function matchesChange(change) {
    return !device || devicesOfChange(change).some((changed) => isWanted(change.node, changed));
  }

  return {
    ...timeline,
    rows: timeline.rows.filter(concernsNode).filter(matchesHold),
    changes: timeline.changes.filter(concernsNode).filter(matchesChange),
    lapses: timeline.lapses.filter(concernsNode),
    gaps: timeline.gaps.filter(concernsNode),
  };
}
