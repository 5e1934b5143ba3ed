/** Which device or node makes jobs fail, and on what evidence. */

import { link } from "./address.js";
import { commandLine, joinCommand } from "./commands.js";
import { glyph, h } from "./dom.js";
import { counted, formatSentence, moment, number, percent, shortID } from "./format.js";
import { devicePageAddress, formatDeviceName } from "./links.js";
import { blank, prose } from "./notices.js";
import { Pager, facts, heading, nodeLink, table } from "./parts.js";
import { period } from "./period.js";

/** The link has the hardware ID, since another card may have taken the name by now. */
function linkToDevice({ hardwareID, device }, text) {
  return h("a.id", { href: devicePageAddress(hardwareID), title: device }, text);
}

/** Links to the holds that the row has counted, in the period of the ranking. */
function linkToHolds(row, params, text) {
  return h("a", { href: link("timeline", { ...row.timeline, ...params }) }, text);
}

function advise({ scope, node, device, gone, suspect }) {
  // Another device may have the name of one that is gone, and the command would cordon that one.
  if (gone) return h("p", {}, `This device is gone from ${node}.`);
  if (!suspect) return undefined;
  if (scope === "node") {
    return h("div", {}, h("p", {}, "Keep new pods off it:"), commandLine(joinCommand(["kubectl", "cordon", node])));
  }
  const name = shortID(formatDeviceName(device, node));
  const command = joinCommand(["devledger", "cordon", name, "--reason", "jobs fail on it"]);
  return h("div", {}, h("p", {}, "Take it out of service:"), commandLine(command));
}

function suspectCard(row, periodParams) {
  const { scope, node, device, holds, failed, hardwareErrors, lastFailedAt } = row;
  const [kind, symbol, verdict] = row.suspect ? ["failed", "✕", "Suspect"] : ["undecided", "?", "Undecided"];
  const title = scope === "node" ? h("span.id", {}, `${node} (whole node)`) : linkToDevice(row, device);
  const links = [
    linkToHolds(row, periodParams, "See everything that ran on it"),
    failed > 0 && linkToHolds(row, { ...periodParams, failed: "true" }, "Only the failures"),
  ];
  return h(
    `article.finding.card.${kind}`,
    { "data-key": row.hardwareID || node },
    h("h2", {}, title, h("span.badge", {}, glyph(symbol), verdict)),
    h("p", {}, prose(formatSentence(row.evidence))),
    facts({
      Node: nodeLink(node),
      Model: row.model,
      Serial: row.serial,
      Failed: `${number(failed)} of ${counted(holds, "ended hold")}`,
      "Hardware errors": hardwareErrors && `On ${counted(hardwareErrors, "occasion")}`,
      "Last failure": lastFailedAt && moment(lastFailedAt),
    }),
    h("p.links", {}, links),
    advise(row),
  );
}

function clearedTable(rows, periodParams) {
  const hasErrors = rows.some((row) => row.hardwareErrors);
  const headers = ["Device", "Node", "Holds#", "Failed#", "Rate#"];
  if (hasErrors) headers.push("Hardware errors#");
  const tableRows = [];
  for (const row of rows) {
    const cells = [
      [linkToDevice(row, shortID(row.device)), row.gone && " (gone)"],
      nodeLink(row.node),
      linkToHolds(row, periodParams, number(row.holds)),
      number(row.failed),
      percent(row.failed / row.holds),
    ];
    if (hasErrors) cells.push(number(row.hardwareErrors ?? 0));
    tableRows.push({ key: row.hardwareID, cells: [...cells, formatSentence(row.evidence)] });
  }
  return table("Other devices", [...headers, "Evidence"], tableRows);
}

/** @type {import("./views.js").View} */
export function suspectsView({ source, redraw }) {
  const pager = new Pager(20, redraw);
  const readPeriod = () => period(source, "30d");

  function clearedDevices({ cleared, clearedCount }, periodParams) {
    if (!clearedCount) return undefined;
    const isCut = clearedCount > cleared.length;
    const note = `The first ${number(cleared.length)} are listed. \`devledger suspects -o wide\` lists all.`;
    const title = h("h2", {}, `${counted(clearedCount, "device")} not suspected`);
    return [
      h("div.section-title", {}, title, isCut && h("span.muted", {}, prose(note))),
      pager.show(cleared, (rows) => clearedTable(rows, periodParams)),
    ];
  }

  function body(answer) {
    if (!answer.rows.length && !answer.clearedCount) {
      return blank("No hold has ended in this period", "Devices are ranked by ended holds. Choose a longer period.");
    }
    const periodParams = readPeriod().params;
    return [
      answer.rows.map((row) => suspectCard(row, periodParams)),
      !answer.rows.length && blank("No suspect", "Chance or the jobs themselves can explain every failure."),
      clearedDevices(answer, periodParams),
    ];
  }

  const head = () => heading("Suspects", "Hardware that makes jobs fail, worst first.", readPeriod().control);
  return { ask: () => source.ask("suspects", readPeriod().asked), head, body };
}
