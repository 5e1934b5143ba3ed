/**
 * Gets the answers from `devledger ui`, and notices when they stop coming.
 *
 * The page polls for the nodes that have changed. Each answer also says whether the server hears from the cluster. So
 * the fleet is known to be current only while answers arrive, and `fleet.trouble` is set as soon as one does not.
 */

import { query } from "./address.js";
import { SECOND } from "./format.js";

/** @import {Fleet, Source, Trouble} from "./answers.js" */

const POLL_PAUSE = SECOND;
const POLL_PAUSE_WHILE_LOADING = SECOND / 5;
const POLL_TIMEOUT = 9 * SECOND;
/** After this long without a poll, as in a hidden tab or on a laptop that slept, the page does not claim to be live. */
const LONGEST_PAUSE = 5 * SECOND;
const UNAUTHORIZED = 401;
const INTERNAL_SERVER_ERROR = 500;

const token = new URLSearchParams(location.search).get("token");

/** @param {number} span */
export function pause(span) {
  return new Promise((resume) => setTimeout(resume, span));
}

/**
 * Sends one request to the server. It rejects with a Trouble.
 * @type {(question: string, params: object, signal: AbortSignal) => Promise<any>}
 */
async function ask(question, params, signal) {
  let response, body;
  try {
    response = await fetch(`/api/${question}?${query({ ...params, token })}`, { signal });
    body = await response.json();
  } catch (error) {
    if (error.name === "TimeoutError") throw { kind: "silent" };
    if (response?.status === UNAUTHORIZED) throw { kind: "restarted" };
    if (response?.status >= INTERNAL_SERVER_ERROR) throw { kind: "failed" };
    // Any other answer that is not JSON comes from the HTTP server itself, as for an overlong address.
    if (response && !response.ok) throw { kind: "invalid", message: response.statusText };
    throw { kind: "ended" };
  }
  if (!response.ok) throw body;
  return body;
}

/** Fetches the nodes that have changed since the revision that the page has. @param {Fleet} fleet */
async function updateFleet(fleet) {
  try {
    const params = { after: String(fleet.revision ?? "") };
    const { nodes, gone, trouble, ...fields } = await ask("fleet", params, AbortSignal.timeout(POLL_TIMEOUT));
    for (const node of nodes) fleet.nodes.set(node.name, node);
    for (const name of gone) fleet.nodes.delete(name);
    Object.assign(fleet, fields, { trouble });
  } catch (trouble) {
    fleet.trouble = trouble;
  }
  fleet.isCatchingUp = false;
}

/** Polls for as long as the page is open, and calls `onChange` when there is something new to show. */
async function followFleet(fleet, onChange) {
  // Until the fleet is complete, its nodes are only collected.
  const summarise = () => JSON.stringify([fleet.loaded && fleet.revision, fleet.trouble, fleet.isCatchingUp]);
  let polledAt = Date.now();

  function noticeLongPause() {
    if (document.hidden || fleet.isCatchingUp || Date.now() - polledAt < LONGEST_PAUSE) return;
    fleet.isCatchingUp = true;
    onChange();
  }
  document.addEventListener("visibilitychange", noticeLongPause);

  while (true) {
    if (!document.hidden || !fleet.loaded) {
      noticeLongPause();
      const before = summarise();
      await updateFleet(fleet);
      polledAt = Date.now();
      if (summarise() !== before) onChange();
    }
    await pause(fleet.loaded || fleet.trouble ? POLL_PAUSE : POLL_PAUSE_WHILE_LOADING);
  }
}

/** @returns {Source} */
export function liveSource() {
  const fleet = { nodes: new Map(), gaps: [], loaded: false, isCatchingUp: false };
  let openQuestion;

  /** The page shows one view, so a question cancels the one before it. */
  function askInstead(question, params) {
    openQuestion?.abort();
    openQuestion = new AbortController();
    return ask(question, params, openQuestion.signal);
  }

  return { fleet, ask: askInstead, follow: (onChange) => followFleet(fleet, onChange) };
}
