/** The Timeline view: what ran when and on which device, as a chart and as tables. */

import { amended, here, link } from "./address.js";
import { Chart } from "./chart.js";
import { createDeviceMatcher } from "./device_matcher.js";
import { portrait } from "./devices.js";
import { glyph, h } from "./dom.js";
import { counted, number } from "./format.js";
import { changeTable, holdTable, outcomeOf } from "./holds.js";
import { layOut } from "./lanes.js";
import { blank } from "./notices.js";
import { Pager, chip, heading } from "./parts.js";
import { period } from "./period.js";

/** @import {Change, Fleet, Hold, Timeline} from "./answers.js" */
/** @import {DeviceMatcher} from "./device_matcher.js" */

/** The first of these that the address has is the title. */
const SUBJECTS = ["device", "pod", "owner", "node", "namespace"];
const PORTRAITS_SHOWN = 4;

/** @param {Hold[]} holds */
function summarise(holds) {
  const { failed = [], running = [] } = Object.groupBy(holds, outcomeOf);
  return `${counted(holds.length, "hold")}: ${number(failed.length)} failed, ${number(running.length)} running`;
}

/** @type {(name: string, value: string) => HTMLElement} */
function filterChip(name, value) {
  const attributes = { href: amended({ [name]: "" }), title: "Remove this filter", "data-key": name };
  return h("a.chip", attributes, `${name} ${value}`, glyph("✕"));
}

/**
 * Returns the changes that are on the chart, the latest first.
 * @type {(rows: import("./lanes.js").Row[]) => Change[]}
 */
function listChanges(rows) {
  const marks = rows.flatMap((row) => row.marks.filter((mark) => mark.change));
  marks.sort((a, b) => b.start - a.start);
  return [...new Set(marks.map((mark) => mark.change))]; // A replacement has two marks.
}

/** @type {(fleet: Fleet, isWanted: DeviceMatcher, onlyNode?: string) => HTMLElement[]} */
function portraits(fleet, isWanted, onlyNode) {
  const found = [];
  for (const node of fleet.nodes.values()) {
    if (onlyNode && node.name !== onlyNode) continue;
    for (const device of node.devices) {
      if (found.length < PORTRAITS_SHOWN && isWanted(node.name, device)) found.push(portrait(device, node.name));
    }
  }
  return found;
}

/** @param {boolean} isFiltered */
function explainEmptyTimeline(isFiltered) {
  if (!isFiltered) return blank("No holds found", "A pod shows here as soon as it gets a device.");
  const everything = h("a", { href: link("timeline") }, "Show the full timeline");
  return blank("No holds found", "Choose a longer period, or fewer filters.", everything);
}

/** @type {import("./views.js").View} */
export function timelineView({ source, redraw }) {
  const { params } = here();
  const subjects = SUBJECTS.filter((name) => params[name]);
  const onlyFailed = params.failed === "true";
  const chart = new Chart({ canNarrow: !source.exported, onZoom: redraw });
  const changePager = new Pager(3, redraw);
  const holdPager = new Pager(50, redraw);
  /** What has been worked out from the last answer. */
  let layout;

  function head(answer) {
    const [subject, ...others] = subjects;
    const filters = others.map((name) => filterChip(name, params[name]));
    const failed = chip("Failed only", { failed: onlyFailed ? "" : "true" }, onlyFailed);
    return heading(
      params[subject] ?? "Timeline",
      answer && summarise(answer.rows),
      filters,
      failed,
      period(source).control,
    );
  }

  /** @param {Timeline} answer */
  function updateLayout(answer) {
    const isWanted = params.device ? createDeviceMatcher(params.device, answer, source.fleet) : undefined;
    const ofSomePods = Boolean(params.pod || params.owner || params.namespace || onlyFailed);
    const rows = layOut(answer, source.fleet, { isWanted, ofSomePods });
    if (rows.length) chart.show(rows, answer.now, answer.period);
    layout = { answer, isWanted, hasRows: rows.length > 0, changes: listChanges(rows) };
  }

  /** @param {Timeline} answer */
  function body(answer) {
    if (answer !== layout?.answer) updateLayout(answer);
    const { isWanted, hasRows, changes } = layout;
    return [
      isWanted && portraits(source.fleet, isWanted, params.node),
      hasRows ? chart.element : explainEmptyTimeline(Object.keys(params).length > 0),
      changes.length > 0 && changePager.show(changes, changeTable),
      answer.rows.length > 0 && holdPager.show(answer.rows, (holds) => holdTable(holds, answer.now)),
    ];
  }

  const filter = Object.fromEntries([...subjects, "failed"].map((name) => [name, params[name]]));
  return { ask: () => source.ask("timeline", { ...filter, ...period(source).asked }), head, body };
}
