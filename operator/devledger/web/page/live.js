/** Answers from `devledger ui`. */

import { query } from "./address.js";
import { SECOND } from "./format.js";

/** @import {Source} from "./answers.js" */

const token = new URLSearchParams(location.search).get("token");

/** @param {number} span */
export const pause = (span) => new Promise((resume) => setTimeout(resume, span));

/** @type {(question: string, params: object, signal?: AbortSignal) => Promise<any>} */
async function ask(question, params, signal) {
  let response, body;
  try {
    response = await fetch(`/api/${question}?${query({ ...params, token })}`, { signal });
    body = response.status === 401 ? undefined : await response.json();
  } catch {
    if (response?.status >= 500) throw { kind: "failed", message: "See the output of `devledger ui` for the cause." };
  }
  if (!body) throw { kind: "ended", message: "Start `devledger ui` again, and open the address that it prints." };
  if (!response.ok) throw body;
  return body;
}

/** @returns {Source} */
export function liveSource() {
  const fleet = { nodes: new Map(), gaps: [], loaded: false };

  /** The server watches the cluster, and sends the nodes that have changed since the revision that the page has. */
  async function catchUp() {
    const { nodes, gone, ...rest } = await ask("fleet", { after: String(fleet.revision ?? "") });
    for (const node of nodes) fleet.nodes.set(node.name, node);
    for (const name of gone) fleet.nodes.delete(name);
    Object.assign(fleet, rest);
  }

  async function follow(changed) {
    const standing = () => `${fleet.revision} ${fleet.trouble?.message}`;
    for (; ; await pause(fleet.trouble ? 2 * SECOND : SECOND)) {
      const before = standing();
      if (!document.hidden || !fleet.loaded) await catchUp().catch((trouble) => (fleet.trouble = trouble));
      if (standing() !== before) changed();
    }
  }

  let asking;
  /** The page shows one view, so a question ends the one before it. */
  function askInstead(question, params) {
    asking?.abort();
    asking = new AbortController();
    return ask(question, params, asking.signal);
  }

  return { fleet, ask: askInstead, follow };
}
