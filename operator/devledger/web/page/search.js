/** What a text names: devices that are there now, and holds by their pod, owner, node or device. */

import { here } from "./address.js";
import { badge, namesOf } from "./devices.js";
import { h } from "./dom.js";
import { counted, mention, number } from "./format.js";
import { holdTable, keyOf } from "./holds.js";
import { blank } from "./notices.js";
import { Pager, deviceLink, heading, nodeLink, table } from "./parts.js";

/** @import {Hold, Search} from "./answers.js" */

/** @type {(answer: Search, text: string) => Hold[]} */
function holdsNamed({ rows, latest }, text) {
  const names = (hold) => [
    ...[`${hold.namespace}/${hold.pod}`, hold.podUID, hold.owner, hold.workload, hold.node],
    ...hold.uses.flatMap((use) => [`${hold.node}/${use.id}`, use.parent, use.serial]),
  ];
  const found = [...rows, ...latest.filter((hold) => mention(names(hold), text))];
  const once = new Map(found.map((hold) => [keyOf(hold), hold]));
  return [...once.values()].sort((a, b) => Date.parse(b.startedAt) - Date.parse(a.startedAt));
}

/** @param {{node: string, device: import("./answers.js").Device}[]} found */
function deviceTable(found) {
  const row = ({ node, device }) => ({
    key: `${node}/${device.resource}/${device.id}`,
    cells: [deviceLink(device.id, node), nodeLink(node), device.model, device.serial, badge(device)],
  });
  return table("Devices", ["Device", "Node", "Model", "Serial", "Now"], found.map(row));
}

/** @type {import("./main.js").View} */
export function searchView({ source, redraw }) {
  const q = here().params.q?.trim() ?? "";
  const text = q.toLowerCase();
  const [devicePager, holdPager] = [new Pager(8, redraw), new Pager(50, redraw)];

  function body(answer) {
    const holds = holdsNamed(answer, text);
    const devices = [...source.fleet.nodes.values()].flatMap(({ name, devices }) =>
      devices.filter((device) => mention(namesOf(device), text)).map((device) => ({ node: name, device })),
    );
    const failed = number(holds.filter((hold) => hold.failed).length);
    return [
      devices.length > 0 && [h("h2", {}, counted(devices.length, "device")), devicePager.show(devices, deviceTable)],
      holds.length > 0 && [
        h("h2", {}, `${counted(holds.length, "hold")}, ${failed} failed`),
        holdPager.show(holds, (shown) => holdTable(shown, answer.now)),
      ],
      !devices.length &&
        !holds.length &&
        blank("Nothing matches this search", "Try a pod, a Job, a device's ID or a serial."),
    ];
  }

  const head = () => heading(q ? `Search for “${q}”` : "Search", "Choose a device to see what ran on it.");
  return { ask: () => source.ask("search", { q }), head, body };
}
