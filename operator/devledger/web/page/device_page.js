/** One device's own page: its life as `devledger describe` tells it, who has it now, and its latest holds. */

import { here, link } from "./address.js";
import { notInThisFile } from "./commands.js";
import { portrait } from "./devices.js";
import { glyph, h } from "./dom.js";
import { counted, formatSentence, hours, memory, moment, number, shortID } from "./format.js";
import { holdTable } from "./holds.js";
import { devicePageAddress, formatDeviceName } from "./links.js";
import { blank } from "./notices.js";
import { Pager, facts, heading, nodeLink, table } from "./parts.js";

/** How the events of a life read. Any other type is shown by its name. */
const EVENTS = {
  DeviceAdded: { kind: "ended", symbol: "+", label: "Added" },
  DeviceRemoved: { kind: "missing", symbol: "∅", label: "Removed" },
  DeviceReplaced: { kind: "change", symbol: "◆", label: "Replaced" },
  DeviceChanged: { kind: "change", symbol: "◆", label: "Changed" },
  DeviceUnhealthy: { kind: "unhealthy", symbol: "✕", label: "Unhealthy" },
  DeviceRecovered: { kind: "running", symbol: "✓", label: "Recovered" },
  DeviceError: { kind: "failed", symbol: "✕", label: "Hardware error" },
  ApplicationError: { kind: "ended", symbol: "!", label: "Application error" },
  UnknownError: { kind: "ended", symbol: "?", label: "Error of unknown cause" },
  DeviceSuspect: { kind: "failed", symbol: "✕", label: "Suspect" },
  DeviceCordoned: { kind: "cordoned", symbol: "⊘", label: "Cordoned" },
  DeviceTested: { kind: "held", symbol: "◎", label: "Tested" },
  DeviceUncordoned: { kind: "running", symbol: "✓", label: "Uncordoned" },
  HoldIdle: { kind: "idle", symbol: "○", label: "Held but idle" },
  UnheldUse: { kind: "change", symbol: "!", label: "Used without a hold" },
};

/** What each state of `devledger who` means. Any other is shown by its name. */
const RELATIONS = {
  Holds: "Holds it",
  MayHold: "May hold it",
  Reserved: "Has it reserved",
  Awaits: "Waits for it",
  Kept: "Has ended, and it is kept for the next pod",
  AdminAccess: "Has admin access",
  Uses: "Uses it without holding it",
  HostProcess: "Uses it from outside any pod",
  Leftover: "Has ended, but left a process on it",
  Privileged: "Can open it, being privileged",
  HostPath: "Can open it through a hostPath",
};

const badge = (kind, symbol, label) => h(`span.badge.${kind}`, {}, glyph(symbol), label);
const time = (text, estimated) => text && h("time", { datetime: text }, moment(text, estimated));

function sectionTitle(title, ...links) {
  return h("div.section-title", { "data-key": title }, h("h2", {}, title), links);
}

function stateBadges(life, users) {
  const badges = [];
  const isHeld = users.some((user) => user.state === "Holds");
  const isPresent = life.places.some((place) => place.present);
  if (!isPresent && !isHeld) badges.push(badge("unknown", "∅", "Not known to be in any node"));
  if (life.health === "Unhealthy") badges.push(badge("unhealthy", "✕", "Unhealthy"));
  if (life.health === "Unknown") badges.push(badge("unknown", "?", "Health unknown"));
  if (life.health === "Healthy") badges.push(badge("running", "✓", "Healthy"));
  if (life.cordon) badges.push(badge("cordoned", "⊘", "Cordoned"));
  if (isHeld) badges.push(badge("held", "●", "Held"));
  return badges;
}

function describeCordons({ cordon }) {
  const lines = [];
  for (const { reason, by, since } of cordon ? [cordon, ...(cordon.others ?? [])] : []) {
    const parts = [reason, by && `by ${by}`, since && `since ${moment(since)}`];
    lines.push(h("div", {}, parts.filter(Boolean).join(" · ")));
  }
  return lines.length > 0 && lines;
}

function describeHolds({ count, running, failed, interrupted, hours: heldHours }) {
  if (!count) return "None";
  const parts = [`${number(count)}, for ${hours(heldHours)} hours`];
  for (const [outcome, outcomeCount] of Object.entries({ running, failed, interrupted })) {
    if (outcomeCount) parts.push(`${number(outcomeCount)} ${outcome}`);
  }
  return parts.join(" · ");
}

function summaryCard(life, users) {
  const place = life.places.at(-1);
  const parentLink = life.parent && devicePageAddress(life.parent, place.node);
  const partitionLink = (id) => h("a.id", { href: devicePageAddress(id), title: id }, shortID(id));
  const known = facts({
    State: h("span.badges", {}, stateBadges(life, users)),
    Problem: life.message,
    Cordon: describeCordons(life),
    [place.present ? "Node" : "Last node"]: nodeLink(place.node),
    Slot: place.slot,
    "Part of": parentLink && h("a.id", { href: parentLink, title: life.parent }, shortID(life.parent)),
    Partitions: life.partitions?.map(partitionLink),
    Vendor: life.vendor,
    Serial: life.serial,
    "Hardware ID": life.hardwareID !== place.id && h("span.id", {}, life.hardwareID),
    Holds: describeHolds(life.holds),
  });
  return h("section.portrait.card", { "aria-label": "Summary" }, known);
}

function podCell({ namespace, pod }) {
  if (!namespace) return pod || h("span.muted", {}, "No pod");
  return h("a", { href: link("timeline", { namespace, pod }) }, h("span.muted", {}, `${namespace}/`), pod);
}

function describeRelation({ state, device, podUID, process, pid, disturbedSince }, holds) {
  const hold = holds.find((candidate) => candidate.podUID === podUID);
  const idleSince = hold?.uses.findLast((use) => use.id === device)?.idleSince;
  const remarks = [];
  if (process) remarks.push(pid ? `${process}, PID ${pid}` : process);
  if (idleSince) remarks.push(`Idle since ${moment(idleSince)}`);
  if (disturbedSince) remarks.push(`Another process has used it too since ${moment(disturbedSince)}`);
  return [RELATIONS[state] ?? state, remarks.map((remark) => h("div.muted", {}, remark))];
}

function presentUsers(life, { users, holds }, isFromFile) {
  const title = sectionTitle(isFromFile ? "Who had it when the file was made" : "Who has it now");
  if (!users.length) return [title, h("p.muted", {}, "No holder or user is known.")];

  const hasShares = users.some((user) => user.memoryMiB);
  const hasPartitions = Boolean(life.partitions);
  const headers = ["Pod", "Owner", "Relation", "Since"];
  if (hasShares) headers.push("Share#");
  if (hasPartitions) headers.push("Device");
  const rows = [];
  for (const user of users) {
    const cells = [podCell(user), user.owner, describeRelation(user, holds), time(user.startedAt, user.startEstimated)];
    if (hasShares) cells.push(user.memoryMiB && memory(user.memoryMiB));
    if (hasPartitions) cells.push(h("span.id", {}, shortID(user.device)));
    rows.push({ key: `${user.podUID} ${user.device} ${user.state} ${user.pid}`, cells });
  }
  return [title, table("Holders and users", headers, rows)];
}

function eventTable(events, hasMoved) {
  const rows = [];
  for (const event of events) {
    const { kind, symbol, label } = EVENTS[event.type] ?? { kind: "change", symbol: "◆", label: event.type };
    const cells = [time(event.time), badge(kind, symbol, label), formatSentence(event.message)];
    if (hasMoved) cells.push(nodeLink(event.node));
    rows.push({ cells });
  }
  return table("Life story", ["Time", "Event", "What happened", ...(hasMoved ? ["Node"] : [])], rows);
}

/** A device that has only ever had one place needs no table. */
function formerPlaces({ places }) {
  if (places.length < 2) return undefined;
  const rows = [];
  for (const { node, id, slot, firstSeen, lastSeen, present } of places.toReversed()) {
    const until = present ? "Now" : time(lastSeen);
    rows.push({ cells: [nodeLink(node), h("span.id", {}, id), slot, time(firstSeen), until] });
  }
  const headers = ["Node", "Name", "Slot", "First seen", "Last seen"];
  return [sectionTitle("Where it has been"), table("Places", headers, rows)];
}

function latestHolds(title, { holds, timeline }, now) {
  if (!holds.length) return [sectionTitle(title), h("p.muted", {}, "No hold is recorded.")];
  const toAll = h("a", { href: link("timeline", timeline) }, "See everything that ran on it");
  const toFailures = h("a", { href: link("timeline", { ...timeline, failed: "true" }) }, "Only the failures");
  return h("section.stack", { "aria-label": title }, sectionTitle(title, toAll, toFailures), holdTable(holds, now));
}

/** Shows what an exported file has of every device, for one whose page it lacks. */
function withoutLife(name, fleet) {
  const portraits = [];
  for (const node of fleet.nodes.values()) {
    const device = node.devices.find(({ id }) => formatDeviceName(id, node.name) === name);
    if (device) portraits.push(portrait(device, node.name));
  }
  return [
    portraits,
    h("p", {}, h("a", { href: link("timeline", { device: name }) }, "See everything that ran on it")),
    notInThisFile("This file does not have its life story", ["devledger", "describe", name]),
  ];
}

/** @type {import("./views.js").View} */
export function deviceView({ source, redraw }) {
  const { name = "" } = here().params;
  const eventPager = new Pager(20, redraw);

  function head(answer) {
    const life = answer?.rows[0];
    return heading(life?.places.at(-1).id ?? (name || "Device"), life?.model);
  }

  function lifeStory({ events, places }) {
    if (!events.length) {
      return [sectionTitle("Life story"), h("p.muted", {}, "No error, change or cordon is recorded.")];
    }
    const count = h("span.muted", {}, `${counted(events.length, "event")}, the latest first`);
    const showEvents = (shown) => eventTable(shown, places.length > 1);
    return [sectionTitle("Life story", count), eventPager.show(events.toReversed(), showEvents)];
  }

  function body(answer) {
    if (answer.absent) return withoutLife(name, source.fleet);
    const [life] = answer.rows;
    if (!life) {
      const toSearch = h("a", { href: link("search", { q: name }) }, "Search for it");
      return blank("No device that you may see has this name", toSearch);
    }
    return [
      summaryCard(life, answer.users),
      presentUsers(life, answer, source.fleet.fromFile || source.exported),
      lifeStory(life),
      formerPlaces(life),
      latestHolds("Latest holds", answer, answer.now),
      answer.parent && latestHolds("Latest holds of the whole card", answer.parent, answer.now),
    ];
  }

  return { ask: () => source.ask("device", { name }), head, body };
}
