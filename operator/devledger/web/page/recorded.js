/** Answers from an exported file. It has each view's whole answer, and only picks among the rows. */

import { isOn, isOwnedBy } from "./holds.js";
import { chooseTimeline, findBill, findDevicePage, findVerdict } from "./recorded_answers.js";

/** @import {Source, Timeline} from "./answers.js" */

const namesIn = (change) => [change.device, change.hardwareID, change.replaced, change.replacedHardwareID];

/** @type {(whole: Timeline, params: import("./address.js").Params) => Timeline} */
function narrowed(whole, { node, device, namespace, pod, owner, failed }) {
  const onNode = (one) => !node || !one.node || one.node === node;
  const fits = (hold) =>
    (!device || hold.uses.some((use) => isOn(use, device))) &&
    (!namespace || hold.namespace === namespace) &&
    (!pod || hold.pod === pod) &&
    (!owner || isOwnedBy(hold, owner)) &&
    (!failed || hold.failed);
  return {
    ...whole,
    rows: whole.rows.filter(onNode).filter(fits),
    changes: whole.changes.filter(onNode).filter((change) => !device || namesIn(change).includes(device)),
    lapses: whole.lapses.filter(onNode),
    gaps: whole.gaps.filter(onNode),
  };
}

/** @returns {Source} */
export function recordedSource(recorded) {
  const { fleet, timeline, suspects, kinds } = recorded;
  const answers = {
    timeline: (params) => narrowed(chooseTimeline(recorded, params), params),
    search: () => ({ ...timeline, rows: [], latest: timeline.rows, kinds }),
    usage: (params) => findBill(recorded, params),
    why: (params) => findVerdict(recorded, params),
    device: (params) => findDevicePage(recorded, params),
    suspects: () => suspects,
  };
  return {
    fleet: { ...fleet, nodes: new Map(fleet.nodes.map((node) => [node.name, node])) },
    ask: async (question, params) => answers[question](params),
    follow: (changed) => changed(),
    exported: { at: timeline.now, ...timeline.period },
  };
}
