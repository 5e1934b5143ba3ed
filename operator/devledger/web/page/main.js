/** Shows the view that the address names, and asks its question again when the cluster changes. */

import { here, link } from "./address.js";
import { glyph, h, patch } from "./dom.js";
import { fleetView } from "./fleet.js";
import { MINUTE, SECOND, moment, zone } from "./format.js";
import { liveSource, pause } from "./live.js";
import { alarm, blank, caveats, loading } from "./notices.js";
import { recordedSource } from "./recorded.js";
import { searchView } from "./search.js";
import { suspectsView } from "./suspects.js";
import { timelineView } from "./timeline.js";
import { usageView } from "./usage.js";

/** @import {Answer, Source} from "./answers.js" */
/** @import {Content} from "./dom.js" */

/**
 * A view lives for as long as its address does. One without `ask` needs only the fleet.
 * @callback View
 * @param {{source: Source, redraw: () => void}} world
 * @returns {{ask?: () => Promise<Answer>, head: (answer?: Answer) => Content, body: (answer: Answer) => Content}}
 */

const VIEWS = {
  fleet: fleetView,
  timeline: timelineView,
  usage: usageView,
  suspects: suspectsView,
  search: searchView,
};
const TABS = { fleet: "Fleet", timeline: "Timeline", usage: "Usage", suspects: "Suspects" };
const TROUBLES = {
  forbidden: [
    "You may not see this",
    "Ask for the role `view` in your namespace, and run `devledger ui -n NAMESPACE`.",
  ],
  unreachable: [
    "The cluster does not answer",
    "The page reconnects automatically. Run `devledger doctor` to look for the cause.",
  ],
  invalid: ["This URL is not valid", "Choose a view above."],
  failed: ["The request failed"],
  ended: ["devledger ui has stopped"],
};
/** After an answer, the server gets this many times as long to rest. */
const REST = 4;

const find = (selector) => document.querySelector(selector);
const recorded = JSON.parse(find("#recorded").textContent);
const source = recorded ? recordedSource(recorded) : liveSource();
const { fleet, exported } = source;

/** @type {{name: string, view: ReturnType<View>, answer?: Answer, trouble?: object, due?: boolean, busy?: boolean}} */
let shown;

function status() {
  if (exported) return ["still", "■", `Exported ${moment(exported.at)}`];
  if (fleet.trouble) return ["offline", "✕", fleet.trouble.kind === "forbidden" ? "Forbidden" : "Disconnected"];
  if (fleet.fromFile) return ["still", "■", "From a file"];
  return fleet.loaded ? ["live", "●", "Live"] : ["still", "○", "Connecting"];
}

function redraw() {
  const { name, view, answer } = shown;
  const trouble = fleet.trouble ?? shown.trouble;
  const [title, advice = ""] = TROUBLES[trouble?.kind] ?? [];
  const ready = view.ask ? answer : fleet.loaded;
  const instead = () => (trouble ? blank(title, trouble.message, advice) : loading());
  patch(find("main"), view.head(answer), answer && caveats(answer), ready ? view.body(answer) : instead());
  patch(
    find("#alarms"),
    ready &&
      trouble &&
      alarm(`${title}, so this may be out of date.`, trouble.kind === "unreachable" ? advice : trouble.message),
  );

  const { since, until } = here().params;
  const tab = ([each, text]) =>
    h(
      "a",
      { href: link(each, each === "fleet" ? {} : { since, until }), "aria-current": each === name && "page" },
      text,
    );
  patch(find(".top nav"), Object.entries(TABS).map(tab));
  const [kind, symbol, word] = status();
  patch(find("#link"), h(`span.badge.${kind}`, {}, glyph(symbol), word));
  const about = [fleet.origin, fleet.namespace && `Only the namespace ${fleet.namespace}`];
  patch(find("footer"), [...about, `Times are in ${zone}, and ~ marks an estimate`].filter(Boolean).join(" · "));
  document.title = `${find("h1").textContent} · devledger`;
}

/** Asks once now, and once more if there was news meanwhile. */
async function refresh() {
  const mine = shown;
  mine.due = true;
  if (mine.busy || !mine.view.ask || !fleet.loaded) return;
  for (mine.busy = true; mine.due && mine === shown;) {
    const started = performance.now();
    mine.due = false;
    try {
      Object.assign(mine, { answer: await mine.view.ask(), trouble: undefined });
    } catch (trouble) {
      mine.trouble = trouble;
    }
    redraw();
    await pause(Math.max(SECOND, REST * (performance.now() - started)));
  }
  mine.busy = false;
}

function open() {
  const { view, params } = here();
  const name = Object.hasOwn(VIEWS, view) ? view : "fleet";
  const main = find("main");
  const focusWasOn = shown && main.contains(document.activeElement);
  shown = { name, view: VIEWS[name]({ source, redraw }) };
  find(".top input").value = name === "search" ? (params.q ?? "") : "";
  find(".chart")?.remove();
  redraw();
  scrollTo(0, 0);
  if (focusWasOn && !main.contains(document.activeElement)) main.focus({ preventScroll: true });
  refresh();
}

find(".skip").onclick = () => find("main").focus();
find(".top form").onsubmit = (event) => {
  event.preventDefault();
  location.hash = link("search", { q: find(".top input").value.trim() });
};
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input")) return;
  event.preventDefault();
  find(".top input").focus();
});
addEventListener("hashchange", open);

open();
source.follow(() => {
  if (fleet.fromFile && !fleet.nodes.size && !location.hash) location.replace(link("timeline"));
  redraw();
  refresh();
  if (shown.answer) setTimeout(refresh, 2 * SECOND); // The archive may learn of it a little later than the page.
});
// Running holds grow with no news at all.
if (!exported) setInterval(() => document.hidden || fleet.fromFile || refresh(), MINUTE);
