/** Answers from an exported file. It has each view's whole answer, and only picks among the rows. */

import { chooseTimeline, findBill, findDevicePage, findVerdict } from "./recorded_answers.js";
import { filterTimeline } from "./recorded_timeline.js";

/** @import {Source} from "./answers.js" */

/** @returns {Source} */
export function recordedSource(recorded) {
  const { timeline, suspects, kinds } = recorded;
  const fleet = { ...recorded.fleet, nodes: new Map(recorded.fleet.nodes.map((node) => [node.name, node])) };
  const answers = {
    timeline: (params) => filterTimeline(chooseTimeline(recorded, params), params, fleet, kinds),
    search: () => ({ ...timeline, rows: [], latest: timeline.rows, kinds }),
    usage: (params) => findBill(recorded, params),
    why: (params) => findVerdict(recorded, params),
    device: (params) => findDevicePage(recorded, params),
    suspects: () => suspects,
  };
  return {
    fleet,
    ask: async (question, params) => answers[question](params),
    follow: (changed) => changed(),
    exported: { at: timeline.now, ...timeline.period },
  };
}
