/** The shapes of what ../answers.py and ../fleet.py send. A field that is at its default is absent. */

/**
 * @typedef {{reason: string, message: string, node?: string, whole_from?: string}} Gap
 * @typedef {{namespace: string, pod: string, memoryMiB?: number, idleSince?: string}} Holder
 * @typedef {{id: string, health: string, holders: Holder[]} & Record<string, any>} Device As in an inventory, with
 *   the fields of ../device_notes.py: `nodeNotReady`, `strangerSince`, `strangers`, `test` and `othersHidden`.
 * @typedef {{name: string, devices: Device[], gaps: Gap[]}} FleetNode
 *
 * @typedef {object} Fleet
 * @property {Map<string, FleetNode>} nodes
 * @property {Gap[]} gaps
 * @property {boolean} loaded
 * @property {number} [revision] Rises with each change in the cluster.
 * @property {string} [origin] The API server's address.
 * @property {boolean} [fromFile]
 * @property {string} [namespace] The only one whose pods are shown.
 * @property {Trouble} [trouble] Why it may be out of date.
 * @property {boolean} [isCatchingUp] Whether the page has not polled for a while, and is doing so now.
 *
 * @typedef {{kind: string, message?: string}} Trouble status.js lists the kinds.
 *
 * @typedef {object} Use A pod's time on one device.
 * @property {string} id
 * @property {string} startedAt
 * @property {string} [endedAt]
 * @property {string} [parent]
 * @property {string} [serial]
 * @property {number} [memoryMiB]
 * @property {boolean} [estimated]
 *
 * @typedef {{node: string, podUID: string, uses: Use[]} & Record<string, any>} Hold As `history -o json` prints it.
 * @typedef {{node: string, device: string, time: string, type: string, message: string}} Change
 * @typedef {{node?: string, since?: string, until: string}} Lapse Holds that ended in this time may be missing.
 *
 * @typedef {{rows: any[], gaps: Gap[], source: string, now: string}} Answer `source` names the tier.
 * @typedef {Answer & {changes: Change[], lapses: Lapse[], period: {since?: string, until?: string}}} Timeline
 * @typedef {Answer & {absent?: boolean}} Lookup A verdict, a device's page or a bill. An export may lack it.
 *   ../explanations.py and ../bills.py say what else each has.
 * @typedef {Answer & {latest: Hold[], limit?: number, kinds: Record<string, string>}} Search
 *   `rows` are the holds of which the text is a complete name. At most `limit` holds were read for each list.
 *
 * @typedef {object} Source Where the page gets its answers: the server, or the exported file itself.
 * @property {Fleet} fleet
 * @property {(question: string, params: import("./address.js").Params) => Promise<Answer>} ask Rejects with a Trouble.
 * @property {(changed: () => void) => void} follow
 * @property {{at: string, since?: string, until?: string}} [exported]
 */
