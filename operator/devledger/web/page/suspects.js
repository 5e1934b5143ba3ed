/** Which device or node makes jobs fail, and on what evidence. */

import { glyph, h } from "./dom.js";
import { UUID, counted, moment, number, percent, shortID } from "./format.js";
import { blank, prose } from "./notices.js";
import { Pager, deviceAddress, deviceLink, facts, heading, nodeLink, table } from "./parts.js";
import { period } from "./period.js";

/** For a command that the reader may paste, of an ID that any plugin may have chosen. @param {string} word */
const quoted = (word) => (/^[\w./:=-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

/** What to do about a suspect device. */
function deviceAdvice({ node, device, hardwareID, gone }) {
  const link = (href) => h("a", { href }, "See everything that ran on it");
  // Another device may have the name of one that is gone, and the command would cordon that one.
  if (gone) return [link(deviceAddress(hardwareID)), `. This device is gone from ${node}.`];
  const command = `devledger cordon ${quoted(UUID.test(device) ? shortID(device) : `${node}/${device}`)} --reason TEXT`;
  return [link(deviceAddress(device, node)), ", or take it out of service with ", h("code", {}, command)];
}

/** What to do about a suspect node. */
function nodeAdvice({ node }) {
  return ["Keep new pods off it with ", h("code", {}, `kubectl cordon ${quoted(node)}`)];
}

function accusation(row) {
  const { scope, node, device, hardwareID, model, serial, holds, failed, evidence, lastFailedAt, suspect } = row;
  const [kind, symbol, verdict] = suspect ? ["failed", "✕", "Suspect"] : ["undecided", "?", "Undecided"];
  const isNode = scope === "node";
  return h(
    `article.suspect.card.${kind}`,
    { "data-key": hardwareID || node },
    h("h2", {}, h("span.id", {}, isNode ? `${node} (whole node)` : device), h("span.badge", {}, glyph(symbol), verdict)),
    h("p", {}, prose(evidence)),
    facts({
      Node: nodeLink(node),
      Model: model,
      Serial: serial,
      Failed: `${number(failed)} of ${counted(holds, "ended hold")}`,
      "Last failure": lastFailedAt && moment(lastFailedAt),
    }),
    h("p", {}, isNode ? nodeAdvice(row) : deviceAdvice(row)),
  );
}

function ranking(rows) {
  const row = ({ node, device, hardwareID, gone, holds, failed, evidence }) => ({
    key: hardwareID,
    cells: [
      [deviceLink(device, node), gone && " (gone)"],
      nodeLink(node),
      number(holds),
      number(failed),
      percent(failed / holds),
      evidence,
    ],
  });
  return table("Other devices", ["Device", "Node", "Holds#", "Failed#", "Rate#", "Evidence"], rows.map(row));
}

/** @type {import("./main.js").View} */
export function suspectsView({ source, redraw }) {
  const pager = new Pager(20, redraw);

  function body({ rows }) {
    if (!rows.length) {
      return blank("No hold has ended in this period", "Devices are ranked by ended holds. Choose a longer period.");
    }
    const [suspects, others] = [true, false].map((flag) =>
      rows.filter((row) => Boolean(row.suspect || row.undecided) === flag),
    );
    return [
      suspects.map(accusation),
      !suspects.length && blank("No suspect", "Chance or the jobs themselves can explain every failure."),
      others.length > 0 && [
        h("h2", {}, `${counted(others.length, "device")} not suspected`),
        pager.show(others, ranking),
      ],
    ];
  }

  const head = () => heading("Suspects", "Hardware that makes jobs fail, worst first.", period(source, "30d").control);
  return { ask: () => source.ask("suspects", period(source, "30d").asked), head, body };
}
