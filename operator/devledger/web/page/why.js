/** The verdict of `devledger why` on a pod or an owner, with its evidence and the commands to run next. */

import { here, link } from "./address.js";
import { commandLine, notInThisFile } from "./commands.js";
import { glyph, h } from "./dom.js";
import { formatSentence, moment, number, shortID } from "./format.js";
import { holdTable } from "./holds.js";
import { devicePageAddress, whyOwnerAddress, whyPodAddress } from "./links.js";
import { blank, prose } from "./notices.js";
import { facts, heading, nodeLink } from "./parts.js";

const VERDICTS = {
  Hardware: { kind: "failed", symbol: "✕", label: "Hardware" },
  Workload: { kind: "undecided", symbol: "!", label: "Workload" },
  Cluster: { kind: "shared", symbol: "◆", label: "Cluster" },
  Unknown: { kind: "unknown", symbol: "?", label: "Unknown" },
  NoFailure: { kind: "running", symbol: "✓", label: "No failure" },
};

/** The link has the hardware ID, since another card may have taken the name by now. */
function linkToDevice({ id, hardwareID }) {
  return h("a.id", { href: devicePageAddress(hardwareID), title: id }, shortID(id));
}

function isAboutPod(diagnosis) {
  return diagnosis.name.startsWith("Pod/");
}

function verdictCard(diagnosis, { devices, holds }) {
  const { namespace, firstFailure } = diagnosis;
  const { kind, symbol, label } = VERDICTS[diagnosis.verdict];
  const owner = isAboutPod(diagnosis) && holds[0]?.owner;
  const firstPod = !isAboutPod(diagnosis) && firstFailure;
  const sentences = diagnosis.evidence.map((sentence) => h("li", {}, prose(formatSentence(sentence))));
  return h(
    `section.finding.card.${kind}`,
    { "aria-label": "Verdict" },
    h("h2", {}, h("span.badge", {}, glyph(symbol), label), formatSentence(diagnosis.summary)),
    h("ul", { "aria-label": "Evidence" }, sentences),
    facts({
      [devices.length === 1 ? "Device" : "Devices"]: devices.length > 0 && devices.map(linkToDevice),
      "First to fail": firstPod && h("a", { href: whyPodAddress({ namespace, ...firstPod }) }, firstPod.pod),
      Node: firstFailure && nodeLink(firstFailure.node),
      "Failed at": firstFailure?.time && moment(firstFailure.time),
      "Verdict on its owner": owner && h("a", { href: whyOwnerAddress(namespace, owner) }, owner),
    }),
  );
}

function nextSteps(steps = []) {
  if (!steps.length) return undefined;
  const items = steps.map(({ purpose, command }) => h("li", {}, h("p", {}, `${purpose}:`), commandLine(command)));
  return h("section.steps", { "aria-label": "What to run next" }, h("h2", {}, "What to run next"), h("ul", {}, items));
}

function latestPods(diagnosis, { holds, holdCount, now }) {
  if (!holds.length) return undefined;
  const { namespace, name } = diagnosis;
  const subject = isAboutPod(diagnosis) ? { pod: holds[0].pod } : { owner: name };
  const isCut = holdCount > holds.length;
  const title = isCut ? `The latest ${number(holds.length)} pods` : holds.length === 1 ? "The pod" : "The pods";
  const toTimeline = h("a", { href: link("timeline", { namespace, ...subject }) }, "Show on the timeline");
  return [h("div.section-title", {}, h("h2", {}, title), toTimeline), holdTable(holds, now)];
}

/** @type {import("./views.js").View} */
export function whyView({ source }) {
  const { name = "", namespace, until, timezone } = here().params;

  function head(answer) {
    const diagnosis = answer?.rows[0];
    const title = diagnosis?.name ?? answer?.title ?? name;
    const shownNamespace = diagnosis?.namespace ?? namespace;
    return heading(title || "Why", shownNamespace && `In the namespace ${shownNamespace}`);
  }

  function body(answer) {
    if (answer.absent) {
      const flags = [...(namespace ? ["-n", namespace] : []), ...(until ? ["--until", until] : [])];
      return notInThisFile("This file has no verdict on it", ["devledger", "why", name, ...flags]);
    }
    const [diagnosis] = answer.rows;
    if (!diagnosis) return blank("There is no verdict", `${answer.whyEmpty.replace(/^no /, "No ")}.`);
    return [verdictCard(diagnosis, answer), nextSteps(diagnosis.nextSteps), latestPods(diagnosis, answer)];
  }

  return { ask: () => source.ask("why", { name, namespace, until, timezone }), head, body };
}
