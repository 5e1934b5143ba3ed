/** Who used how much, and what it cost. Every figure is one that `devledger usage` prints. */

import { here, link } from "./address.js";
import { listPeriodFlags, notInThisFile } from "./commands.js";
import { gauge, h } from "./dom.js";
import { percent } from "./format.js";
import { devicePageAddress } from "./links.js";
import { blank } from "./notices.js";
import { Pager, facts, heading, menu, table } from "./parts.js";
import { period } from "./period.js";

/** This is the command's default. It never adds the hours of GPUs to those of USB sticks. */
const DEFAULT_KEYS = "namespace,resource";
const KEYS_OF_EVERY_CLUSTER = ["namespace", "device", "model", "node", "resource"];
const UNPRICED = "Unpriced";

/** @param {string} key */
function describeKey(key) {
  return key.replace(/^label:/, "label ");
}

/** The formats of numbers, by how many decimal places they have. */
const formats = new Map();

/** Adds the locale's separators to a number, and keeps all of its digits. @param {string} text */
function formatFigure(text) {
  const places = text.split(".")[1]?.length ?? 0;
  if (!formats.has(places)) formats.set(places, new Intl.NumberFormat(undefined, { minimumFractionDigits: places }));
  return formats.get(places).format(text);
}

/** Hours that were not measured may have been idle too. */
function describeIdleHours({ IDLE_HOURS, MEASURED_HOURS, DEVICE_HOURS }) {
  if (!IDLE_HOURS) return h("span.muted", {}, "Not measured");
  const isPartial = Number(MEASURED_HOURS) < Number(DEVICE_HOURS);
  return [isPartial && h("span.muted", {}, "at least "), formatFigure(IDLE_HOURS)];
}

function describeEstimate({ ESTIMATED_HOURS }) {
  return ESTIMATED_HOURS && `~${formatFigure(ESTIMATED_HOURS)}`;
}

function describeCost({ COST }) {
  return COST === UNPRICED ? h("span.badge.undecided", {}, "No price") : formatFigure(COST);
}

/** Returns the bill's columns of figures. Each is a header, and a function from a row's figures to its cell. */
function listFigureColumns({ rows, total, currency }) {
  const has = (name) => rows.some((row) => row.figures[name]);
  const columns = [["Device-hours#", (figures) => formatFigure(figures.DEVICE_HOURS)]];
  if (has("ESTIMATED_HOURS")) columns.push(["Of which estimated#", describeEstimate]);
  if (has("IDLE_HOURS")) columns.push(["Idle hours#", describeIdleHours]);
  if (Number(total.DEVICE_HOURS) > 0) {
    columns.push(["% of total#", (figures) => percent(figures.DEVICE_HOURS / total.DEVICE_HOURS)]);
  }
  if (currency) columns.push([`Cost in ${currency}#`, describeCost]);
  return columns;
}

/** A link leads to the holds of its own key in the same period. */
function keyCell(key, row, periodParams) {
  const value = row.keys[key];
  if (!value) return h("span.muted", {}, "None");
  if (key === "device") return [h("a.id", { href: devicePageAddress(row.hardwareID) }, value), row.gone && " (gone)"];
  if (key !== "namespace" && key !== "node") return value;
  return h("a", { href: link("timeline", { [key]: value, ...periodParams }) }, value);
}

function billTable(bill, shownRows, periodParams) {
  const columns = listFigureColumns(bill);
  const keyHeaders = bill.by.map((key) => describeKey(key).replace(/^./, (first) => first.toUpperCase()));
  const largest = Number(bill.rows[0].figures.DEVICE_HOURS);
  const rows = [];
  for (const row of shownRows) {
    const keyCells = bill.by.map((key) => keyCell(key, row, periodParams));
    const figureCells = columns.map(([, describe]) => describe(row.figures));
    const bar = gauge(Number(row.figures.DEVICE_HOURS), largest);
    rows.push({ key: JSON.stringify(row.keys), cells: [...keyCells, bar, ...figureCells] });
  }
  return table("Usage", [...keyHeaders, "", ...columns.map(([header]) => header)], rows);
}

function totalCard({ total, currency }) {
  const figure = (content) => h("strong", {}, content);
  const notAdded = h("span.muted", {}, "The hours of different resources are not added up");
  const noCost = h("span.muted", {}, "Not known, because some rows have no price");
  const known = facts({
    "Total device-hours": total.DEVICE_HOURS ? figure(formatFigure(total.DEVICE_HOURS)) : notAdded,
    "Of which estimated": total.ESTIMATED_HOURS && figure(describeEstimate(total)),
    "Idle hours": total.IDLE_HOURS && figure(describeIdleHours(total)),
    "Total cost": currency && (total.COST === UNPRICED ? noCost : figure(`${formatFigure(total.COST)} ${currency}`)),
  });
  return h("section.portrait.total.card", { "aria-label": "Total" }, known);
}

function downloadCsv({ csv, by, period: { since, until } }) {
  const nameParts = ["usage", ...by, since, until].filter(Boolean);
  const href = URL.createObjectURL(new Blob([csv], { type: "text/csv;charset=utf-8" }));
  h("a", { href, download: `${nameParts.join("_").replaceAll(/[^\w.-]/g, "-")}.csv` }).click();
  URL.revokeObjectURL(href);
}

/** The address may have more than two keys, as the command may. A choice from a menu leaves two. */
function keyMenus(keys, offered) {
  const [first, second] = keys;
  const choices = [...new Set([...offered, ...keys])];
  const firstOptions = [];
  for (const key of choices) {
    const partner = key === second ? first : second;
    firstOptions.push([`By ${describeKey(key)}`, { by: partner ? `${key},${partner}` : key }]);
  }
  const secondChoices = choices.filter((key) => key !== first);
  const secondOptions = [["No second key", { by: first }]];
  for (const key of secondChoices) secondOptions.push([`Then by ${describeKey(key)}`, { by: `${first},${key}` }]);
  return [
    menu("Grouping", firstOptions, choices.indexOf(first)),
    menu("Second grouping", secondOptions, secondChoices.indexOf(second) + 1),
  ];
}

/** @type {import("./views.js").View} */
export function usageView({ source, redraw }) {
  const by = here().params.by || DEFAULT_KEYS;
  const pager = new Pager(100, redraw);
  const readPeriod = () => period(source, "30d", { zones: true });

  function head(answer) {
    const menus = keyMenus(answer?.by ?? by.split(","), answer?.groupings ?? KEYS_OF_EVERY_CLUSTER);
    const hasBill = Boolean(answer?.csv);
    const onclick = hasBill && (() => downloadCsv(answer));
    const download = h("button", { onclick, "aria-disabled": !hasBill && "true" }, "Download CSV");
    return [
      heading("Usage", "A share counts as its fraction of the device.", readPeriod().control),
      h("div.controls.bill", {}, menus, download),
    ];
  }

  function body(answer) {
    if (answer.absent) {
      const scope = source.fleet.namespace ? ["-n", source.fleet.namespace] : [];
      const command = ["devledger", "usage", "--by", by, ...scope, ...listPeriodFlags(source.exported)];
      return notInThisFile("This file has no usage by these keys", command);
    }
    if (!answer.rows.length) return blank("No device was held in this period", "Choose a longer period.");
    const periodParams = readPeriod().params;
    return [totalCard(answer), pager.show(answer.rows, (rows) => billTable(answer, rows, periodParams))];
  }

  return { ask: () => source.ask("usage", { by, ...readPeriod().asked }), head, body };
}
