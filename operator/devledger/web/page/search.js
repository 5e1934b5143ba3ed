/** The results of a search: the devices that are there now, and the holds. */

import { amended, here } from "./address.js";
import { badge, podsOf } from "./devices.js";
import { h } from "./dom.js";
import { counted, number } from "./format.js";
import { holdTable } from "./holds.js";
import { blank } from "./notices.js";
import { Pager, deviceLink, heading, nodeLink, table } from "./parts.js";
import { findDevices, findHolds } from "./search_matching.js";

/** @import {Search} from "./answers.js" */

const DEVICES_SHOWN = 8;
const HOLDS_SHOWN = 50;
const HOLDERS_SHOWN = 3;
const NAMES_TAKEN =
  "Search for a pod, an owner such as `Job/NAME`, a namespace or a node, " +
  "or for a device by its ID, serial number, path or PCI address.";

/** @param {import("./search_matching.js").FoundDevice} found */
function buildDeviceRow({ node, device }) {
  const pods = podsOf(device);
  const holders = pods.slice(0, HOLDERS_SHOWN);
  if (pods.length > HOLDERS_SHOWN) holders.push(`and ${number(pods.length - HOLDERS_SHOWN)} more`);
  const cells = [deviceLink(device.id, node), nodeLink(node), device.model, device.serial, badge(device)];
  return { key: `${node}/${device.resource}/${device.id}`, cells: [...cells, holders.join(", ")] };
}

function buildDeviceTable(devices) {
  return table("Devices", ["Device", "Node", "Model", "Serial", "Now", "Held by"], devices.map(buildDeviceRow));
}

/** Says how far back the server has looked, if it has not read all holds. @param {Search} answer */
function describeLimit({ rows, latest, limit }) {
  if (!limit || latest.length < limit) return undefined;
  const text =
    rows.length >= limit
      ? `Only the latest ${number(limit)} holds of this name are listed.`
      : `A part of a name was looked for in the latest ${number(limit)} holds, and a complete name in all.`;
  const furtherBack = !here().params.more && h("a", { href: amended({ more: "true" }) }, "Search further back");
  return h("p.muted", {}, text, " ", furtherBack);
}

/** @type {import("./views.js").View} */
export function searchView({ source, redraw }) {
  const { q = "", more } = here().params;
  const query = q.trim();
  const devicePager = new Pager(DEVICES_SHOWN, redraw);
  const holdPager = new Pager(HOLDS_SHOWN, redraw);
  let found;

  /** Going through a large fleet takes a noticeable time, so it is done once for each revision. */
  function findPresentDevices() {
    const { revision } = source.fleet;
    if (!found || found.revision !== revision) found = { revision, devices: findDevices(source.fleet, query) };
    return found.devices;
  }

  function ask() {
    const answer = source.ask("search", { q: query, more });
    findPresentDevices(); // The server looks for the holds meanwhile.
    return answer;
  }

  function head() {
    const title = query ? `Search for “${query}”` : "Search";
    return heading(title, "Choose a device to see its life, or a failed run to see why it failed.");
  }

  /** @param {Search} answer */
  function body(answer) {
    const devices = findPresentDevices();
    const holds = findHolds(answer, query, devices);
    const sections = [];
    if (devices.length) {
      sections.push(h("h2", {}, counted(devices.length, "device")), devicePager.show(devices, buildDeviceTable));
    }
    if (holds.length) {
      const failedCount = holds.filter((hold) => hold.failed).length;
      sections.push(h("h2", {}, `${counted(holds.length, "hold")}, ${number(failedCount)} failed`));
      sections.push(holdPager.show(holds, (shown) => holdTable(shown, answer.now)));
    }
    if (!sections.length) sections.push(blank("Nothing matches this search", NAMES_TAKEN));
    return [sections, describeLimit(answer)];
  }

  return { ask, head, body };
}
