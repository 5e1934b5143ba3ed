/** Shows commands for the reader to paste into a shell. */

import { h } from "./dom.js";
import { blank } from "./notices.js";

/** A word may be an ID that any plugin has chosen, so it is quoted unless it is plain. @param {string} word */
function quote(word) {
  if (/^[\w./:=,+-]+$/.test(word)) return word;
  return `'${word.replaceAll("'", "'\\''")}'`;
}

/** @param {string[]} words */
export function joinCommand(words) {
  return words.map(quote).join(" ");
}

/**
 * Returns the flags that give a command the period of an export.
 * @param {{since?: string, until?: string, at: string}} exported
 */
export function listPeriodFlags({ since, until, at }) {
  const flags = since ? ["--since", since] : [];
  return [...flags, "--until", until ?? at];
}

/** Shows a command on a line of its own. One click selects all of it. @param {string} command */
export function commandLine(command) {
  return h("code.command", {}, command);
}

/**
 * Stands in for an answer that an exported file has no room for.
 * @type {(title: string, words: string[]) => HTMLElement}
 */
export function notInThisFile(title, words) {
  const explanation = "An exported file has a limited number of answers. This command gives this one:";
  return blank(title, explanation, commandLine(joinCommand(words)));
}
