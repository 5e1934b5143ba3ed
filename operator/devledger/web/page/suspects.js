/** Which device makes jobs fail, and on what evidence. */

import { glyph, h } from "./dom.js";
import { UUID, counted, moment, number, percent, shortID } from "./format.js";
import { blank, prose } from "./notices.js";
import { Pager, deviceAddress, deviceLink, facts, heading, nodeLink, table } from "./parts.js";
import { period } from "./period.js";

/** For a command that the reader may paste, of an ID that any plugin may have chosen. @param {string} word */
const quoted = (word) => (/^[\w./:=-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function accusation({ node, device, hardwareID, gone, model, serial, holds, failed, evidence, lastFailedAt, suspect }) {
  const [kind, symbol, verdict] = suspect ? ["failed", "✕", "Suspect"] : ["undecided", "?", "Undecided"];
  const command = `devledger cordon ${quoted(UUID.test(device) ? shortID(device) : `${node}/${device}`)} --reason TEXT`;
  // Another device may have the name of one that is gone, and the command would cordon that one.
  const advice = gone
    ? `. This device is gone from ${node}.`
    : [", or take it out of service with ", h("code", {}, command)];
  const timeline = gone ? deviceAddress(hardwareID) : deviceAddress(device, node);
  return h(
    `article.suspect.card.${kind}`,
    { "data-key": hardwareID },
    h("h2", {}, h("span.id", {}, device), h("span.badge", {}, glyph(symbol), verdict)),
    h("p", {}, prose(evidence)),
    facts({
      Node: nodeLink(node),
      Model: model,
      Serial: serial,
      Failed: `${number(failed)} of ${counted(holds, "hold")}`,
      "Last failure": lastFailedAt && moment(lastFailedAt),
    }),
    h("p", {}, h("a", { href: timeline }, "See everything that ran on it"), advice),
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

  const head = () => heading("Suspects", "Devices that make jobs fail, worst first.", period(source, "30d").control);
  return { ask: () => source.ask("suspects", period(source, "30d").asked), head, body };
}
