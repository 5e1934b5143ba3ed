/** Reads and writes the page's address. All that a view shows follows from it, like `#/timeline?node=a&since=7d`. */

/** @typedef {Record<string, string | undefined>} Params */

/** Returns the view and the parameters that the address names. @returns {{view: string, params: Params}} */
export function here() {
  const [, view, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { view, params: Object.fromEntries(new URLSearchParams(query)) };
}

/** Encodes the parameters that have a value. @param {Params} params */
export const query = (params) => new URLSearchParams(Object.entries(params).filter(([, value]) => value)).toString();

/** @type {(view: string, params?: Params) => string} */
export const link = (view, params = {}) => `#/${view}?${query(params)}`.replace(/\?$/, "");

/** Returns the present address with these parameters changed. An empty one is removed. @param {Params} changes */
export const amended = (changes) => link(here().view, { ...here().params, ...changes });

/** Goes to the amended address, as a link does. @param {Params} changes */
export function amend(changes) {
  location.hash = amended(changes);
}

/**
 * Records in the address what the view already shows, with no step in the browser's history.
 * @param {Params} changes
 */
export function remember(changes) {
  history.replaceState(history.state, "", amended(changes));
}

/** Returns the address's period, for a link that keeps it. @returns {Params} */
export function periodParams() {
  const { since, until, timezone } = here().params;
  return { since, until, timezone };
}
