/** All that a view shows follows from the address, like `#/timeline?device=SIM-3&since=7d`. */

/** @typedef {Record<string, string | undefined>} Params */

/** @returns {{view: string, params: Params}} */
export function here() {
  const [, view, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { view, params: Object.fromEntries(new URLSearchParams(query)) };
}

/** @param {Params} params */
export const query = (params) => new URLSearchParams(Object.entries(params).filter(([, value]) => value)).toString();

/** @type {(view: string, params?: Params) => string} */
export const link = (view, params = {}) => `#/${view}?${query(params)}`.replace(/\?$/, "");

/** The present view, with these parameters changed. @param {Params} changes */
export const amended = (changes) => link(here().view, { ...here().params, ...changes });

/** Goes there, as a link does. @param {Params} changes */
export const amend = (changes) => void (location.hash = amended(changes));

/** Notes what the view already shows, with no step in the browser's history. @param {Params} changes */
export const remember = (changes) => history.replaceState(null, "", amended(changes));
