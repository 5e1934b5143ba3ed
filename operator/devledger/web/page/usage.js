/** Who used how much. */

import { here, link } from "./address.js";
import { gauge, h } from "./dom.js";
import { hours, percent } from "./format.js";
import { blank } from "./notices.js";
import { Pager, heading, menu, table } from "./parts.js";
import { period } from "./period.js";

/** @param {string} by */
const inWords = (by) => by.replace(/^label:/, "label ");

/** @type {(by: string, key: string, hardwareID?: string) => import("./dom.js").Content} */
function named(by, key, hardwareID) {
  const { since, until } = here().params;
  // A device that has been in several nodes, or has had several names, is found in full only by its hardware ID.
  const [, node, name] = key.match(/^(.*?)\/(.*)$/s) ?? [];
  const staysOnNode = key !== hardwareID && hardwareID?.startsWith(`${node}/`);
  const ofDevice = staysOnNode ? { node, device: name } : { device: hardwareID };
  const filter = { namespace: { namespace: key }, node: { node: key }, device: ofDevice }[by];
  if (!key) return h("span.muted", {}, "None");
  return filter ? h("a", { href: link("timeline", { ...filter, since, until }) }, key) : key;
}

/** @type {import("./main.js").View} */
export function usageView({ source, redraw }) {
  const { by = "namespace" } = here().params;
  const pager = new Pager(100, redraw);
  const sum = (rows) => rows.reduce((total, row) => total + row.deviceHours, 0);

  function head(answer) {
    const groupings = [...new Set([...(answer?.groupings ?? ["namespace"]), by])];
    const options = groupings.map((each) => [`By ${inWords(each)}`, { by: each }]);
    const total = answer && `${hours(sum(answer.rows))} device-hours. A share counts as its fraction of the device.`;
    return heading("Usage", total, menu("Grouping", options, groupings.indexOf(by)), period(source, "30d").control);
  }

  function body({ rows }) {
    const total = sum(rows);
    const estimates = rows.some((row) => row.estimatedHours) ? ["Of which estimated#"] : [];
    const headers = [
      inWords(by).replace(/^./, (first) => first.toUpperCase()),
      "",
      "Device-hours#",
      ...estimates,
      "% of total#",
    ];
    const row = ({ key, hardwareID, deviceHours, estimatedHours }) => ({
      key,
      cells: [
        named(by, key, hardwareID),
        gauge(deviceHours, rows[0].deviceHours),
        hours(deviceHours),
        ...estimates.map(() => (estimatedHours ? `~${hours(estimatedHours)}` : "")),
        percent(total && deviceHours / total),
      ],
    });
    if (!rows.length) return blank("No device was held in this period", "Choose a longer period.");
    return pager.show(rows, (shown) => table("Usage", headers, shown.map(row)));
  }

  return { ask: () => source.ask("usage", { by, ...period(source, "30d").asked }), head, body };
}
