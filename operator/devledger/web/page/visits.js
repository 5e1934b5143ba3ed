/** Keeps the views of the latest entries in the browser's history, so that Back finds each as the user left it. */

/** @import {Answer, Trouble} from "./answers.js" */
/** @import {View} from "./views.js" */

/**
 * @typedef {object} Visit One entry of the browser's history.
 * @property {string} name The view's name.
 * @property {string} subject What the view is about. A filter or a period does not change it.
 * @property {ReturnType<View>} view
 * @property {Answer} [answer]
 * @property {Trouble} [trouble] Why the last question was not answered.
 * @property {boolean} [due] Whether the question must be asked again.
 * @property {boolean} [busy] Whether the question is being asked.
 * @property {{scrollY: number, restoreFocus: () => boolean}} [left] Where the user was on leaving.
 */

/** An answer can have many megabytes, so only a few are kept. */
const VISITS_KEPT = 10;

/** The visits by their ID, with the most recent last. @type {Map<number, Visit>} */
const visits = new Map();

/**
 * Returns the visit of the present entry. `create` makes it if there is none.
 * @type {(create: () => Visit) => Visit}
 */
export function findOrCreateVisit(create) {
  // The entry's state outlasts a reload, so a counter would give an old entry's ID to a new one.
  const id = history.state?.visit ?? Math.random();
  history.replaceState({ visit: id }, "");
  const visit = visits.get(id) ?? create();
  visits.delete(id);
  visits.set(id, visit);
  if (visits.size > VISITS_KEPT) visits.delete(visits.keys().next().value);
  return visit;
}
