/** The views by the name that they have in the address. */

import { deviceView } from "./device_page.js";
import { fleetView } from "./fleet.js";
import { searchView } from "./search.js";
import { suspectsView } from "./suspects.js";
import { timelineView } from "./timeline.js";
import { usageView } from "./usage.js";
import { whyView } from "./why.js";

/** @import {Answer, Source} from "./answers.js" */
/** @import {Content} from "./dom.js" */

/**
 * A view is created for one entry of the browser's history, and is shown again when the user goes back to that entry.
 * A view without `ask` needs only the fleet. Each redraw calls `head`, and then `body` if there is an answer.
 * @callback View
 * @param {{source: Source, redraw: () => void}} world
 * @returns {{ask?: () => Promise<Answer>, head: (answer?: Answer) => Content, body: (answer: Answer) => Content}}
 */

/** @type {Record<string, View>} */
export const VIEWS = {
  fleet: fleetView,
  timeline: timelineView,
  usage: usageView,
  suspects: suspectsView,
  search: searchView,
  why: whyView,
  device: deviceView,
};

/** The views that have a tab, with its text. */
export const TABS = { fleet: "Fleet", timeline: "Timeline", usage: "Usage", suspects: "Suspects" };
