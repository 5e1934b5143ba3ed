"""Finds what keeps a resource that is served through DRA from working as its spec says, and says what to do."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from devledger.api.spec import ResourceSpec
from devledger.api.status import Problem
from devledger.api.wording import format_short_list
from devledger.devices import dra
from devledger.devices.dra_classes import choose_class_name, list_rival_classes
from devledger.ledger import claims
from devledger.ledger.portions import Portions
from devledger.ledger.snapshot import NodeSnapshot

SHARING_GATE = "DRAConsumableCapacity"
TAINTS_GATE = "DRADeviceTaints"
_LIMITS_GATE = "DRAExtendedResource"
_IN_ALL_COMPONENTS = "in the API server, the scheduler, the controller manager and the kubelets"


class _Diagnosis(NamedTuple):
    """A problem that has yet to get its resource and field."""

    reason: str
    message: str
    blocks_plain_limits: bool = False


def list_problems(node: NodeSnapshot) -> Iterator[Problem]:
    for resource in node.seen.survey.resources:
        if not resource.serve or resource.via != "DRA":
            continue
        origin = node.seen.configuration.spec.origins.get(resource.name)
        field = origin and f"{origin}.via"
        for diagnosis in (*_check_cluster(node, resource.name), *_check_devices(node, resource)):
            yield Problem(field=field, resource=resource.name, **diagnosis._asdict())
    if node.seen.uses:
        pod_names = {uid: f"{pod.namespace}/{pod.name}" for uid, pod in node.seen.pods.by_uid.items()}
        for diagnosis in (*_check_claims(node, pod_names), *_check_containers(node, pod_names)):
            yield Problem(**diagnosis._asdict())


def _check_cluster(node: NodeSnapshot, name: str) -> Iterator[_Diagnosis]:
    """Checks that the cluster has the API and the feature gates that the resource `name` needs."""
    support = node.seen.driver.support
    if not support.api:
        cause = "the cluster lacks resource.k8s.io/v1, which came with Kubernetes 1.34"
        yield _Diagnosis("DRAUnavailable", f"{name} is not served: {cause}; upgrade it, or remove `via: DRA`")
        return
    yield from _check_plain_limits(node, name)
    if SHARING_GATE in support.gates_off:
        offers = [entry.offer for entry in node.pool if entry.offer.resource.name == name]
        if any(offer.max_holders > 1 for offer in offers):
            remedy = f"turn on {SHARING_GATE} {_IN_ALL_COMPONENTS}"
            yield _Diagnosis("FeatureGateOff", f"each device of {name} takes one holder only; {remedy}")
    if TAINTS_GATE in support.gates_off:
        remedy = f"turn on {TAINTS_GATE} in the API server, the scheduler and the controller manager"
        yield _Diagnosis("FeatureGateOff", f"no device of {name} can be kept for a pinned pod or workload; {remedy}")


def _check_plain_limits(node: NodeSnapshot, name: str) -> Iterator[_Diagnosis]:
    """Checks that a pod can ask for the resource `name` in `resources.limits`, without writing a claim."""
    classes = node.seen.driver.support.classes
    class_name = choose_class_name(name, classes or {})
    rivals = format_short_list(list_rival_classes(name, classes or {}))
    if classes is not None and class_name not in classes:
        message = f"no pod can ask for {name} until devledger's operator makes the class {class_name}"
        yield _Diagnosis("DeviceClassMissing", message)
    elif classes and classes[class_name].extended_resource != name:
        cause = f"a plain limit of {name} finds no device, since the class {class_name} lacks that extendedResourceName"
        alternatives = "add it if the class is your own; or write a claim of that class"
        message = f"{cause}: turn on {_LIMITS_GATE} {_IN_ALL_COMPONENTS}; {alternatives}"
        yield _Diagnosis("FeatureGateOff", message, blocks_plain_limits=True)
    elif rivals:
        cause = f"a plain limit of {name} may go to another driver, since {rivals} has that extendedResourceName too"
        remedy = f"remove it there, rename the resource, or write a claim of the class {class_name}"
        yield _Diagnosis("DeviceClassConflict", f"{cause}; {remedy}")
    elif name in (node.seen.capacity or ()) and node.seen.may_run_kubernetes_1_34:
        cause = f"Kubernetes 1.34 sends no plain limit of {name} through DRA while the Node lists it"
        if name in node.seen.kubelet.registered:
            # If it left the Node while the kubelet remembers the plugin, the kubelet would reject its pods.
            outlook = "that ends five minutes after the device plugin's last holder has"
            yield _Diagnosis("PluginRemembered", f"{cause}; {outlook}", blocks_plain_limits=True)
        else:
            outlook = "devledger's operator is about to remove it"
            yield _Diagnosis("StaleAllocatable", f"{cause}; {outlook}", blocks_plain_limits=True)


def _check_devices(node: NodeSnapshot, resource: ResourceSpec) -> Iterator[_Diagnosis]:
    """Checks that the ResourceSlices can describe the resource's devices in full."""
    entries = [entry for entry in node.pool if entry.offer.resource == resource]
    if resource.share_memory:
        rows = [entry.offer.device.row for entry in entries]
        ids_without_memory = [row.id for row in rows if not dra.memory_mib(row)]
        if ids_without_memory:
            cause = f"the memory of {format_short_list(ids_without_memory)} is not known, and cannot be shared"
            remedy = f"give the group the attribute {dra.MEMORY_ATTRIBUTE}, as a number"
            yield _Diagnosis("NoMemoryToShare", f"{cause}; {remedy}")

    unpublished: set[str] = set()
    for entry in entries:
        unpublished.update(dra.list_unpublished_attributes(entry.offer.device.row, entry.island))
    if unpublished:
        message = f"a slice has no room for {format_short_list(sorted(unpublished))}, so no pod can select by that"
        yield _Diagnosis("AttributesNotPublished", message)


def _check_claims(node: NodeSnapshot, pod_names: Mapping[str, str]) -> Iterator[_Diagnosis]:
    """Finds the claims that keep devices after their pod's end, and those that name a device which is gone."""
    offers_by_name = node.index.offers.by_name
    for use in node.seen.uses:
        if not use.outlives_pod or use.pod_uid not in pod_names:
            continue
        offers = [offers_by_name.get(share.device) for share in use.claim.shares]
        device_ids = sorted({offer.device.row.id for offer in offers if offer})
        if device_ids:
            cause = f"its claim {use.claim.name} keeps {format_short_list(device_ids)}"
            message = f"the pod {pod_names[use.pod_uid]} has ended, but {cause}; delete the pod"
            yield _Diagnosis("ClaimOutlivesPod", message)

    claims_with_hold = {(key.pod_uid, key.claim) for key in node.ledger.live}
    for use in node.arrivals.claimed.unserved_uses:
        if (use.pod_uid, use.claim.name) not in claims_with_hold:
            cause = f"its claim {use.claim.name} names a device that is no longer offered"
            message = f"the pod {pod_names[use.pod_uid]} cannot start: {cause}; replace the pod"
            yield _Diagnosis("ClaimNotServed", message)


def _check_containers(node: NodeSnapshot, pod_names: Mapping[str, str]) -> Iterator[_Diagnosis]:
    """Finds the containers that did not get their devices, or whose environment variables may not name them all."""
    seen, offers = node.seen, node.index.offers
    served_uses = [use for use in claims.list_live_uses(seen) if claims.is_served(use.claim, offers)]
    for use in served_uses:
        never_prepared = not use.pod_started_first and use.claim.uid not in seen.driver.ever_prepared_uids
        if never_prepared and seen.pods.by_uid[use.pod_uid].phase == "Running":
            remedy = f"turn on {_LIMITS_GATE} in this node's kubelet, and replace the pod"
            message = f"the pod {pod_names[use.pod_uid]} was started without its devices; {remedy}"
            yield _Diagnosis("FeatureGateOff", message)

    for pod_uid, container in Portions(served_uses, offers.by_name).list_containers_with_incomplete_variables():
        cause = "it has several claims or requests, and another container has only some of them"
        message = f"the variables of {container} in {pod_names[pod_uid]} may not name all of its devices: {cause}"
        yield _Diagnosis("VariablesIncomplete", f"{message}; let it take one whole claim")
