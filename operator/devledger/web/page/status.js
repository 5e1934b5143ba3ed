/** Tells whether the page is live, and what to do if it is not. */

import { glyph, h } from "./dom.js";
import { moment } from "./format.js";
import { alarm, blank } from "./notices.js";

/** @import {Source, Trouble} from "./answers.js" */

const TROUBLES = {
  forbidden: [
    "You may not see this",
    "Ask for the role `view` in your namespace, and run `devledger ui -n NAMESPACE`.",
  ],
  unreachable: [
    "The cluster does not answer",
    "The page reconnects automatically. Run `devledger doctor` to look for the cause.",
  ],
  invalid: ["This URL is not valid", "Choose a view above."],
  failed: ["The request failed"],
  ended: ["devledger ui has stopped"],
};

/** @param {Source} source */
function describeConnection({ fleet, exported }) {
  if (exported) return ["still", "■", `Exported ${moment(exported.at)}`];
  if (fleet.trouble) return ["offline", "✕", fleet.trouble.kind === "forbidden" ? "Forbidden" : "Disconnected"];
  if (fleet.fromFile) return ["still", "■", "From a file"];
  return fleet.loaded ? ["live", "●", "Live"] : ["still", "○", "Connecting"];
}

/** Builds the badge at the top of the page. @param {Source} source */
export function connectionBadge(source) {
  const [kind, symbol, text] = describeConnection(source);
  return h(`span.badge.${kind}`, {}, glyph(symbol), text);
}

/** Builds what stands in place of an answer that could not be had. @param {Trouble} trouble */
export function troubleNotice(trouble) {
  const [title, advice = ""] = TROUBLES[trouble.kind] ?? TROUBLES.failed;
  return blank(title, trouble.message, advice);
}

/** Builds the warning above an answer that could not be renewed. @param {Trouble} trouble */
export function staleAlarm(trouble) {
  const [title, advice = ""] = TROUBLES[trouble.kind] ?? TROUBLES.failed;
  return alarm(`${title}, so this may be out of date.`, trouble.kind === "unreachable" ? advice : trouble.message);
}
