/** What the page says in place of an answer, or beside one that is incomplete. */

import { glyph, h } from "./dom.js";
import { counted, localiseTimes, moment } from "./format.js";

/** @import {Content} from "./dom.js" */
/** @import {Gap} from "./answers.js" */

const GAPS_SHOWN = 50;

/** A sentence of the server's, whose commands stand between backticks. @param {string} text */
export const prose = (text) => text.split(/`([^`]+)`/).map((part, place) => (place % 2 ? h("code", {}, part) : part));

/** @type {(title: string, ...advice: Content[]) => HTMLElement} */
export const blank = (title, ...advice) =>
  h(
    "div.blank",
    { role: "status" },
    h("h2", {}, title),
    advice.map((each) => each && h("p", {}, typeof each === "string" ? prose(each) : each)),
  );

export const loading = () =>
  h("div.blank.loading", { role: "status" }, h("h2", {}, "Loading…"), h("p", {}, "A large fleet takes some seconds."));

/** @type {(title: string, text: string) => HTMLElement} */
export const alarm = (title, text) =>
  h("div.notice.alarm", { role: "alert" }, glyph("!"), h("p", {}, h("strong", {}, title), " ", prose(text)));

/** @param {Gap[]} gaps */
function folded(gaps) {
  const messages = [...new Set(gaps.map((gap) => gap.message))];
  const list = messages.slice(0, GAPS_SHOWN).map((message) => h("li", {}, prose(localiseTimes(message))));
  if (messages.length > GAPS_SHOWN) list.push(h("li", {}, `And ${counted(messages.length - GAPS_SHOWN, "other")}.`));
  const wholeFrom = gaps.reduce((latest, gap) => Math.max(latest, Date.parse(gap.whole_from)), 0);
  const gist = wholeFrom ? `Data before ${moment(wholeFrom)} may be missing` : "Data may be missing or out of date";
  const nodes = counted(new Set(gaps.map((gap) => gap.node)).size, "node");
  return h("details", {}, h("summary", {}, `${gist} (${nodes})`), h("ul", {}, list));
}

/**
 * Which tier answered, and what the answer may lack. What concerns single nodes is folded, since there may be many.
 * @type {(answer: {gaps: Gap[], source?: string}) => Content}
 */
export function caveats({ gaps, source }) {
  const { general = [], ofNodes } = Object.groupBy(gaps, (gap) => (gap.node ? "ofNodes" : "general"));
  return [
    (source || ofNodes) && h("div.source", {}, source && h("p", {}, `From ${source}.`), ofNodes && folded(ofNodes)),
    general.map(({ message }) => h("div.notice", {}, glyph("i"), h("p", {}, prose(localiseTimes(message))))),
  ];
}
