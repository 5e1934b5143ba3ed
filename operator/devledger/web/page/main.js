/** Shows the view that the address names, and asks its question again when the cluster changes. */

import { here, link, periodParams } from "./address.js";
import { bookmarkFocus, h, patch } from "./dom.js";
import { MINUTE, SECOND, zone } from "./format.js";
import { liveSource, pause } from "./live.js";
import { caveats, loading } from "./notices.js";
import { recordedSource } from "./recorded.js";
import { connectionBadge, staleAlarm, troubleNotice } from "./status.js";
import { TABS, VIEWS } from "./views.js";
import { findOrCreateVisit } from "./visits.js";

/** After an answer, the next question waits this many times as long as the answer took. */
const REST_FACTOR = 4;
/** These parameters say what a view is about. A change of any other keeps the scroll position. */
const SUBJECT_PARAMS = ["name", "device", "pod", "owner", "node", "namespace"];

const find = (selector) => document.querySelector(selector);
const main = find("main");
const searchField = find(".top input");
const recorded = JSON.parse(find("#recorded").textContent);
const source = recorded ? recordedSource(recorded) : liveSource();
const { fleet, exported } = source;

/** @type {import("./visits.js").Visit} */
let shown;

function buildTab(name, text) {
  const href = link(name, name === "fleet" ? {} : periodParams());
  return h("a", { href, "aria-current": name === shown.name && "page" }, text);
}

function drawFrame() {
  const tabs = Object.entries(TABS).map(([name, text]) => buildTab(name, text));
  patch(find(".top nav"), tabs);
  patch(find("#link"), connectionBadge(source));
  const about = [
    fleet.origin,
    fleet.namespace && `Only the namespace ${fleet.namespace}`,
    `Times are in ${zone}, and ~ marks an estimate`,
  ];
  patch(find("footer"), about.filter(Boolean).join(" · "));
  document.title = `${find("h1").textContent} · devledger`;
}

function redraw() {
  const { view, answer } = shown;
  const trouble = fleet.trouble ?? shown.trouble;
  const isReady = view.ask ? Boolean(answer) : fleet.loaded;
  const head = view.head(answer);
  let body;
  if (isReady) body = view.body(answer);
  else body = trouble ? troubleNotice(trouble) : loading();
  patch(main, head, answer && caveats(answer), body);
  if (isReady || trouble) main.style.minHeight = "";
  patch(find("#alarms"), isReady && trouble && staleAlarm(trouble));
  drawFrame();
}

/** Asks the view's question now, and once more afterwards if the cluster has changed meanwhile. */
async function refresh() {
  const visit = shown;
  visit.due = true;
  if (visit.busy || !visit.view.ask || !fleet.loaded) return;
  visit.busy = true;
  while (visit.due && visit === shown) {
    const startedAt = performance.now();
    visit.due = false;
    try {
      visit.answer = await visit.view.ask();
      visit.trouble = undefined;
    } catch (trouble) {
      // Leaving a view cancels its question, and that is no fault to show when the user comes back.
      if (visit === shown) visit.trouble = trouble;
    }
    if (visit !== shown) break;
    redraw();
    await pause(Math.max(SECOND, REST_FACTOR * (performance.now() - startedAt)));
  }
  visit.busy = false;
}

function createVisit() {
  const { view, params } = here();
  const name = Object.hasOwn(VIEWS, view) ? view : "fleet";
  const searched = name === "search" && params.q; // In the fleet, `q` is only a filter.
  const subject = JSON.stringify([name, searched, ...SUBJECT_PARAMS.map((param) => params[param])]);
  return { name, subject, view: VIEWS[name]({ source, redraw }) };
}

/** Shows the present entry of the browser's history. */
function navigate() {
  const previous = shown;
  const focusWasInView = main.contains(document.activeElement);
  if (previous) previous.left = { scrollY, restoreFocus: bookmarkFocus(main) };
  shown = findOrCreateVisit(createVisit);
  searchField.value = shown.name === "search" ? (here().params.q ?? "") : "";

  // The page keeps its height until the answer is there, or else the browser would scroll up.
  const keepsSubject = shown.subject === previous?.subject;
  main.style.minHeight = keepsSubject ? `${main.offsetHeight}px` : "";
  redraw();
  if (shown.left) {
    scrollTo(0, shown.left.scrollY);
    shown.left.restoreFocus();
  } else if (!keepsSubject) {
    scrollTo(0, 0);
    // A link that has been reused for the new view would lead elsewhere, so it must not keep the focus.
    if (focusWasInView && !document.activeElement.matches("input, select")) main.focus({ preventScroll: true });
  }
  if (focusWasInView && !main.contains(document.activeElement)) main.focus({ preventScroll: true });
  refresh();
}

function onClusterChange() {
  if (fleet.fromFile && !fleet.nodes.size && !location.hash) location.replace(link("timeline"));
  redraw();
  refresh();
  if (shown.answer) setTimeout(refresh, 2 * SECOND); // The archive may learn of it a little later than the page.
}

find(".skip").onclick = () => main.focus();
find(".top form").onsubmit = (event) => {
  event.preventDefault();
  location.hash = link("search", { q: searchField.value.trim() });
};
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  searchField.focus();
});
history.scrollRestoration = "manual";
addEventListener("hashchange", navigate);

navigate();
source.follow(onClusterChange);
// Running holds get longer even if nothing changes in the cluster.
setInterval(() => {
  if (!exported && !fleet.fromFile && !document.hidden) refresh();
}, MINUTE);
