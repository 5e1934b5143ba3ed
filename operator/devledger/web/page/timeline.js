/** What ran when, and on what: the chart, and the same holds as a table. */

import { amended, here, link } from "./address.js";
import { Chart } from "./chart.js";
import { portrait } from "./devices.js";
import { glyph, h } from "./dom.js";
import { counted, number } from "./format.js";
import { changeTable, holdTable, outcomeOf } from "./holds.js";
import { layOut } from "./lanes.js";
import { blank } from "./notices.js";
import { Pager, chip, heading } from "./parts.js";
import { period } from "./period.js";

/** The first of these that the address has is the title. */
const SUBJECTS = ["device", "pod", "owner", "node", "namespace"];

/** @param {import("./answers.js").Hold[]} holds */
function tally(holds) {
  const { failed = [], running = [] } = Object.groupBy(holds, outcomeOf);
  return `${counted(holds.length, "hold")}: ${number(failed.length)} failed, ${number(running.length)} running`;
}

/** @type {import("./main.js").View} */
export function timelineView({ source, redraw }) {
  const { params } = here();
  const subjects = SUBJECTS.filter((name) => params[name]);
  const chart = new Chart(!source.exported);
  const [changePager, holdPager] = [new Pager(3, redraw), new Pager(50, redraw)];
  let rows, changes, laidOut;

  function head(answer) {
    const without = (name) =>
      h("a.chip", { href: amended({ [name]: "" }), title: "Drop this filter" }, `${name} ${params[name]}`, glyph("✕"));
    const failed = chip("Failed only", { failed: params.failed ? "" : "true" }, Boolean(params.failed));
    const controls = [subjects.slice(1).map(without), failed, period(source).control];
    return heading(params[subjects[0]] ?? "Timeline", answer && tally(answer.rows), controls);
  }

  function portraits() {
    const nodes = [...source.fleet.nodes.values()].filter(({ name }) => !params.node || name === params.node);
    const found = (node) =>
      node.devices.filter(({ id }) => id === params.device).map((one) => portrait(one, node.name));
    return params.device && nodes.flatMap(found).slice(0, 4);
  }

  function body(answer) {
    if (answer !== laidOut) {
      rows = layOut((laidOut = answer), source.fleet, params);
      changes = rows.flatMap((row) => row.marks.filter((mark) => mark.change)).sort((a, b) => b.start - a.start);
      changes = [...new Map(changes.map((mark) => [mark.change, mark])).values()]; // A replacement has two marks.
      if (rows.length) chart.show(rows, answer.now, answer.period);
    }
    const advice = Object.keys(params).length
      ? ["Choose a longer period, or fewer filters.", h("a", { href: link("timeline") }, "Show the full timeline")]
      : ["A pod shows here as soon as it gets a device."];
    return [
      portraits(),
      rows.length ? chart.element : blank("No holds found", ...advice),
      changes.length > 0 && changePager.show(changes, (marks) => changeTable(marks.map((mark) => mark.change))),
      answer.rows.length > 0 && holdPager.show(answer.rows, (holds) => holdTable(holds, answer.now)),
    ];
  }

  const asked = Object.fromEntries([...subjects, "failed"].map((name) => [name, params[name]]));
  return { ask: () => source.ask("timeline", { ...asked, ...period(source).asked }), head, body };
}
