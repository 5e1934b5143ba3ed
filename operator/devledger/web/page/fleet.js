/** The Fleet view: a row for each node, and a cell for each device. Nodes with problems come first. */

import { abbreviate } from "./abbreviate.js";
import { amended, here, link, remember } from "./address.js";
import { cell, namesOf, podsOf } from "./devices.js";
import { glyph, h } from "./dom.js";
import { counted, mention, naturally, number, shortID } from "./format.js";
import { blank, caveats } from "./notices.js";
import { Pager, heading, nodeLink } from "./parts.js";
import { STATES, hasProblem, statesOf } from "./states.js";

/** @import {Device, Fleet, FleetNode} from "./answers.js" */
/** @import {View} from "./views.js" */

const NODES_SHOWN = 60;
const CELLS_SHOWN = 31;
/** How many characters fit into the narrowest cell. A pod's name may take two lines. */
const ID_LENGTH = 14;
const NAMESPACE_LENGTH = 17;
const POD_LENGTH = 28;

/** @param {FleetNode} node */
const isNotReady = (node) => node.gaps.some((gap) => gap.reason === "NotReady");

/** @param {FleetNode[]} nodes */
const countDevices = (nodes) => nodes.reduce((sum, node) => sum + node.devices.length, 0);

/**
 * Keeps the nodes whose name has the text, and the devices of the others that have it.
 * @type {(nodes: FleetNode[], text: string) => FleetNode[]}
 */
function filterByText(nodes, text) {
  const found = [];
  for (const node of nodes) {
    if (mention([node.name], text)) {
      found.push(node);
      continue;
    }
    const devices = node.devices.filter((device) => mention([...namesOf(device), ...podsOf(device)], text));
    if (devices.length) found.push({ ...node, devices });
  }
  return found;
}

/** @type {(nodes: FleetNode[], name: string) => FleetNode[]} */
function filterByState(nodes, name) {
  const found = [];
  for (const node of nodes) {
    const devices = node.devices.filter((device) => statesOf(device).some((state) => state.name === name));
    if (devices.length) found.push({ ...node, devices });
  }
  return found;
}

/** @type {(nodes: FleetNode[]) => FleetNode[]} */
function sortProblemsFirst(nodes) {
  const troubled = new Set(nodes.filter((node) => isNotReady(node) || node.devices.some(hasProblem)));
  return nodes.toSorted((a, b) => troubled.has(b) - troubled.has(a) || naturally(a.name, b.name));
}

/**
 * Returns a function that shortens the node's device IDs, namespaces and pods.
 * @type {(devices: Device[]) => (name: string) => string}
 */
function createShortener(devices) {
  const ids = devices.map((device) => shortID(device.id));
  const holders = devices.flatMap((device) => device.holders);
  const namespaces = holders.map((holder) => holder.namespace);
  const pods = holders.map((holder) => holder.pod);
  const labels = new Map([
    ...abbreviate(pods, POD_LENGTH),
    ...abbreviate(namespaces, NAMESPACE_LENGTH),
    ...abbreviate(ids, ID_LENGTH),
  ]);
  return (name) => labels.get(name);
}

/** @param {FleetNode} node */
function nodeHeader(node) {
  const models = new Set(node.devices.map((device) => device.model ?? device.resource).filter(Boolean));
  const text = [...models].join(", ") || (node.devices.length ? "" : "No devices");
  const notReady = h("span.badge.unready", {}, glyph("!"), "Not ready, so this may be out of date");
  return h("header", {}, h("h2", {}, nodeLink(node.name)), h("p", { title: text }, text), isNotReady(node) && notReady);
}

/**
 * @param {FleetNode} node It has only the devices that pass the filters.
 * @param {{allDevices: Device[], isUnfolded: boolean, toggle: () => void}} options
 */
function nodeRow(node, { allDevices, isUnfolded, toggle }) {
  const isLong = node.devices.length > CELLS_SHOWN + 1;
  let devices = node.devices;
  if (isLong) devices = devices.toSorted((a, b) => hasProblem(b) - hasProblem(a));
  if (isLong && !isUnfolded) devices = devices.slice(0, CELLS_SHOWN);

  const shorten = createShortener(allDevices);
  const cells = devices.map((device, place) => cell(device, node.name, { shorten, isTabStop: place === 0 }));
  if (isLong) {
    const text = isUnfolded ? "Show fewer" : `${number(node.devices.length - CELLS_SHOWN)} more…`;
    // The button keeps its place, so that it does not leave the screen with the focus.
    cells.splice(CELLS_SHOWN, 0, h("button.cell.rest", { onclick: toggle, "aria-expanded": String(isUnfolded) }, text));
  }
  const attributes = { "data-key": node.name, "aria-label": node.name };
  return h("section.node", attributes, nodeHeader(node), cells.length > 0 && h("div.cells", {}, cells));
}

/** Tab goes from node to node, and the arrow keys go from cell to cell. @param {KeyboardEvent} event */
function moveAmongCells(event) {
  const cells = [...event.currentTarget.querySelectorAll(".cell")];
  const place = cells.indexOf(event.target);
  const isInColumn = (other) => other.offsetLeft === event.target.offsetLeft;
  const findTarget = {
    ArrowLeft: () => cells[place - 1],
    ArrowRight: () => cells[place + 1],
    ArrowUp: () => cells.slice(0, place).findLast(isInColumn),
    ArrowDown: () => cells.slice(place + 1).find(isInColumn),
  }[event.key];
  if (place < 0 || !findTarget || event.altKey || event.metaKey) return;
  event.preventDefault();
  findTarget()?.focus();
}

/**
 * Builds a count for each state, which filters by that state.
 * @type {(nodes: FleetNode[], chosen?: string) => HTMLElement}
 */
function tally(nodes, chosen) {
  const counts = new Map();
  for (const node of nodes) {
    for (const device of node.devices) {
      for (const state of statesOf(device)) counts.set(state, (counts.get(state) ?? 0) + 1);
    }
  }
  const tiles = [];
  for (const state of STATES.toReversed()) {
    const isChosen = state.name === chosen;
    if (!counts.has(state) && !isChosen) continue;
    const href = amended({ state: isChosen ? "" : state.name });
    const attributes = { href, "aria-current": isChosen && "true", "data-key": state.name };
    const count = h("strong", {}, number(counts.get(state) ?? 0));
    tiles.push(h(`a.tile.${state.name}`, attributes, count, h("span", {}, glyph(state.symbol), state.label)));
  }
  return h("nav.tally", { "aria-label": "Devices by state" }, tiles);
}

/** @param {Fleet} fleet */
function explainEmptyFleet({ namespace, fromFile }) {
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
  const unfoldedNodes = new Set();
  /** The nodes that pass the text filter. `head` finds them, and `body` shows them. @type {FleetNode[]} */
  let matching;

  function oninput({ target }) {
    remember({ q: target.value });
    redraw();
  }

  function head() {
    const { q = "" } = here().params;
    const all = [...fleet.nodes.values()];
    const text = q.trim().toLowerCase();
    matching = filterByText(all, text);
    if (!fleet.loaded || !all.length) return heading("Fleet");

    const devices = counted(countDevices(all), "device");
    const summary = text
      ? `The filter matches ${number(countDevices(matching))} of ${devices}, on ${counted(matching.length, "node")}.`
      : `${devices} on ${counted(all.length, "node")}. Nodes with problems come first.`;
    const placeholder = "Filter by node, model, ID or pod";
    return heading(
      "Fleet",
      summary,
      h("input", { type: "search", value: q, placeholder, oninput, "aria-label": "Filter" }),
    );
  }

  /** @param {FleetNode} node */
  function row(node) {
    const isUnfolded = unfoldedNodes.has(node.name);
    function toggle() {
      if (isUnfolded) unfoldedNodes.delete(node.name);
      else unfoldedNodes.add(node.name);
      redraw();
    }
    return nodeRow(node, { allDevices: fleet.nodes.get(node.name).devices, isUnfolded, toggle });
  }

  function body() {
    const { state } = here().params;
    const nodeGaps = [...fleet.nodes.values()].flatMap((node) => node.gaps);
    const notes = caveats({ gaps: [...fleet.gaps, ...nodeGaps] });
    if (!fleet.nodes.size) return [notes, explainEmptyFleet(fleet)];

    const nodes = state ? filterByState(matching, state) : matching;
    const grid = (shown) => h("div.grid.card", { onkeydown: moveAmongCells }, shown.map(row));
    return [
      notes,
      tally(matching, state),
      nodes.length
        ? pager.show(sortProblemsFirst(nodes), grid)
        : blank("No device matches this filter", h("a", { href: link("fleet") }, "Show the whole fleet")),
    ];
  }

  return { head, body };
}
