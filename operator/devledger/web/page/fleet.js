/** The fleet: a row for each node, a cell for each device. Nodes with problems come first. */

import { amended, here, link, remember } from "./address.js";
import { STATES, cell, namesOf, podsOf, stateOf } from "./devices.js";
import { glyph, h } from "./dom.js";
import { counted, mention, naturally, number } from "./format.js";
import { blank, caveats } from "./notices.js";
import { Pager, heading, nodeLink } from "./parts.js";

/** @import {FleetNode} from "./answers.js" */
/** @import {View} from "./main.js" */

const NODES_SHOWN = 60;
const CELLS_SHOWN = 32;

/** @param {FleetNode} node */
const silent = (node) => node.gaps.some((gap) => gap.reason === "NotReady");

/** @type {(nodes: FleetNode[]) => FleetNode[]} */
function troubleFirst(nodes) {
  const troubled = new Set(nodes.filter((node) => silent(node) || node.devices.some((one) => stateOf(one).trouble)));
  return nodes.toSorted((a, b) => troubled.has(b) - troubled.has(a) || naturally(a.name, b.name));
}

/** @type {(node: FleetNode, most: number) => HTMLElement} */
function row(node, most) {
  const { name, devices } = node;
  const models = [...new Set(devices.map((one) => one.model ?? one.resource))].filter(Boolean).join(", ");
  const rest = h("a.cell.rest", { href: link("fleet", { q: name }), tabindex: -1 }, `${devices.length - most} more…`);
  return h(
    "section.node",
    { "data-key": name, "aria-label": name },
    h(
      "header",
      {},
      h("h2", {}, nodeLink(name)),
      h("p", { title: models }, models || "No devices"),
      silent(node) && h("span.badge.cordoned", {}, glyph("!"), "Not ready"),
    ),
    h(
      "div.cells",
      {},
      devices.slice(0, most).map((device, place) => cell(device, name, place === 0)),
      devices.length > most && rest,
    ),
  );
}

/** Tab goes from node to node, and the arrows from cell to cell. @param {KeyboardEvent} event */
function moveAmongCells(event) {
  const [across, down] = { ArrowLeft: [-1], ArrowRight: [1], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key] ?? [];
  const cells = [...event.currentTarget.querySelectorAll(".cell")];
  const place = cells.indexOf(event.target);
  if (place < 0 || across === undefined || event.altKey) return;
  event.preventDefault();
  const onward = down > 0 ? cells.slice(place + 1) : cells.slice(0, place).reverse();
  (across ? cells[place + across] : onward.find((other) => other.offsetLeft === event.target.offsetLeft))?.focus();
}

/** @type {(nodes: FleetNode[], chosen?: string) => HTMLElement} */
function tally(nodes, chosen) {
  const groups = Map.groupBy(
    nodes.flatMap((node) => node.devices),
    stateOf,
  );
  const order = [...groups.keys()].sort((a, b) => STATES.indexOf(b) - STATES.indexOf(a));
  const tile = ({ name, symbol, label }, count) =>
    h(
      `a.tile.${name}`,
      { href: amended({ state: name === chosen ? "" : name }), "aria-current": name === chosen && "true" },
      h("strong", {}, number(count)),
      h("span", {}, glyph(symbol), label),
    );
  const tiles = order.map((state) => tile(state, groups.get(state).length));
  return h("nav.tally", { "aria-label": "Devices by state" }, tiles);
}

/** @param {import("./answers.js").Fleet} fleet */
function nothing({ namespace, fromFile }) {
  if (fromFile) {
    const past = h("a", { href: link("timeline") }, "See the timeline");
    return blank("This file has histories but no inventories", "`kubectl get dhist,dinv -o json` saves both.", past);
  }
  return namespace
    ? blank(`No pod in ${namespace} holds a device`, "A pod appears here as soon as it gets a device.")
    : blank("No devices yet", "Each node's agent reports its devices. Run `devledger doctor` to find the cause.");
}

/** @type {View} */
export function fleetView({ source: { fleet }, redraw }) {
  const pager = new Pager(NODES_SHOWN, redraw);
  const oninput = ({ target }) => {
    remember({ q: target.value });
    redraw();
  };

  function head() {
    const count = [...fleet.nodes.values()].reduce((sum, node) => sum + node.devices.length, 0);
    if (!fleet.nodes.size) return heading("Fleet");
    const filter = { type: "search", value: here().params.q, placeholder: "Filter by node, model, ID or pod", oninput };
    const size = `${counted(count, "device")} on ${counted(fleet.nodes.size, "node")}. Nodes with problems come first.`;
    return heading("Fleet", size, h("input", { ...filter, "aria-label": "Filter" }));
  }

  function body() {
    const { q = "", state } = here().params;
    const all = [...fleet.nodes.values()];
    const notes = caveats({ gaps: [...fleet.gaps, ...all.flatMap((node) => node.gaps)] });
    if (!all.length) return [notes, nothing(fleet)];

    const text = q.trim().toLowerCase();
    const narrowed = all.flatMap((node) => {
      const named = mention([node.name], text);
      const devices = node.devices.filter((one) => named || mention([...namesOf(one), ...podsOf(one)], text));
      const wanted = state ? devices.filter((one) => stateOf(one).name === state) : devices;
      return wanted.length || (named && !state) ? { ...node, devices: wanted } : [];
    });
    const rows = (nodes) => nodes.map((node) => row(node, node.name === q ? Infinity : CELLS_SHOWN));
    return [
      notes,
      tally(all, state),
      narrowed.length
        ? pager.show(troubleFirst(narrowed), (nodes) => h("div.grid.card", { onkeydown: moveAmongCells }, rows(nodes)))
        : blank("No device matches this filter", h("a", { href: link("fleet") }, "Show the whole fleet")),
    ];
  }

  return { head, body };
}
