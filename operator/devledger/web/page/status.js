/** Tells whether the page is live, and what to do if it is not. */

import { glyph, h } from "./dom.js";
import { moment } from "./format.js";
import { alarm, blank } from "./notices.js";

/** @import {Source, Trouble} from "./answers.js" */

/** The title and the remedy for each kind of trouble. The kinds come from ../troubles.py and from live.js. */
const TROUBLES = {
  invalid: { title: "This URL is not valid", remedy: "Choose a view above." },
  forbidden: {
    title: "You may not see this",
    badge: "Forbidden",
    remedy:
      "Ask for the ClusterRole `devledger-cluster-reader`. " +
      "Or ask for the role `view` in your namespace, and run `devledger ui -n NAMESPACE`.",
  },
  unauthorized: {
    title: "The cluster does not accept your credentials",
    remedy: "Log in again, or renew the token in your kubeconfig. Then restart `devledger ui`.",
  },
  notInstalled: {
    title: "devledger is not installed in this cluster",
    badge: "Not installed",
    remedy: "The page continues once it is. If you meant another cluster, run `devledger ui --context NAME`.",
  },
  unreachable: {
    title: "The cluster does not answer",
    remedy: "The page reconnects automatically. Run `devledger doctor` to look for the cause.",
  },
  refused: {
    title: "The API server has refused a request",
    remedy: "Run `devledger doctor` to look for the cause.",
  },
  failed: { title: "The request failed", remedy: "See the output of `devledger ui` for the cause." },
  silent: {
    title: "devledger ui does not answer",
    remedy: "If you have suspended it with Ctrl-Z, run `fg` in its terminal. The page then reconnects automatically.",
  },
  ended: {
    title: "devledger ui has stopped",
    remedy: "Start `devledger ui` again, and open the address that it prints.",
  },
  restarted: {
    title: "devledger ui was restarted",
    remedy: "Each start makes a new token. Open the address that `devledger ui` has printed in its terminal.",
  },
};

/** @param {Trouble} trouble */
function explainTrouble({ kind, message }) {
  const cause = message && (message.endsWith(".") ? message : `${message}.`);
  return { badge: "Disconnected", cause, ...(TROUBLES[kind] ?? TROUBLES.failed) };
}

/** @param {Source} source */
function describeConnection({ fleet, exported }) {
  if (exported) return ["still", "■", `Exported ${moment(exported.at)}`];
  if (fleet.trouble) return ["offline", "✕", explainTrouble(fleet.trouble).badge];
  if (fleet.fromFile) return ["still", "■", "From a file"];
  if (!fleet.loaded || fleet.isCatchingUp) return ["still", "○", "Connecting"];
  return ["live", "●", "Live"];
}

/** Builds the badge at the top of the page. @param {Source} source */
export function connectionBadge(source) {
  const [kind, symbol, text] = describeConnection(source);
  return h(`span.badge.${kind}`, {}, glyph(symbol), text);
}

/** Builds what stands in place of an answer that could not be had. @param {Trouble} trouble */
export function troubleNotice(trouble) {
  const { title, cause, remedy } = explainTrouble(trouble);
  return blank(title, cause, remedy);
}

/** Builds the warning above an answer that could not be renewed. @param {Trouble} trouble */
export function staleAlarm(trouble) {
  const { title, cause, remedy } = explainTrouble(trouble);
  return alarm(`${title}, so this may be out of date.`, cause ? `${cause} ${remedy}` : remedy);
}
