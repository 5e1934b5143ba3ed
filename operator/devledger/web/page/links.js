/** The addresses of the views that explain one run or one device. Every other view links to them through here. */

import { link } from "./address.js";
import { UUID } from "./format.js";

/**
 * Returns the name that the commands take for a device. Only a UUID means the same on every node.
 * @type {(id: string, node?: string) => string}
 */
export function formatDeviceName(id, node) {
  return node && !UUID.test(id) ? `${node}/${id}` : id;
}

/**
 * Returns the address of a device's own page. Without a node, `id` may be any name that `devledger describe` takes.
 * @type {(id: string, node?: string) => string}
 */
export function devicePageAddress(id, node) {
  return link("device", { name: formatDeviceName(id, node) });
}

/**
 * Returns the address of the verdict on a pod. Its UID tells it from other pods that have had the same name.
 * @type {(hold: {namespace: string, podUID: string}) => string}
 */
export function whyPodAddress(hold) {
  return link("why", { namespace: hold.namespace, name: `pod/${hold.podUID}` });
}

/**
 * Returns the address of the verdict on the latest run of an owner, such as `Job/train-46`.
 * @type {(namespace: string, owner: string) => string}
 */
export function whyOwnerAddress(namespace, owner) {
  return link("why", { namespace, name: owner });
}
