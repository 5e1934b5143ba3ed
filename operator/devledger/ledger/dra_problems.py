"""What keeps a resource that is served through DRA from working as its spec says, and what to do."""

from collections.abc import Iterator

from devledger.api.spec import ResourceSpec
from devledger.api.status import Problem
from devledger.devices import dra
from devledger.ledger import claims
from devledger.ledger.portions import Portions
from devledger.ledger.snapshot import NodeSnapshot
from devledger.placement.pins import format_short_list

SHARING_GATE = "DRAConsumableCapacity"
TAINTS_GATE = "DRADeviceTaints"
_LIMITS_GATE = "DRAExtendedResource"
_EVERYWHERE = "in the API server, the scheduler, the controller manager and the kubelets"


def _of_the_cluster(node: NodeSnapshot, resource: ResourceSpec) -> Iterator[tuple[str, str]]:
    support, name, class_name = node.seen.driver.support, resource.name, dra.class_name(resource.name)
    entries = [entry for entry in node.pool if entry.offer.resource.name == name]
    if not support.api:
        lacks = "the cluster lacks resource.k8s.io/v1, which came with Kubernetes 1.34"
        yield "DRAUnavailable", f"{name} is not served: {lacks}; upgrade it, or remove `via: DRA`"
        return
    if support.classes is not None and class_name not in support.classes:
        yield "DeviceClassMissing", f"no pod can ask for {name} until devledger's operator makes the class {class_name}"
    elif support.classes and support.classes[class_name] != name:
        cause = f"a plain limit of {name} finds no device, since the class {class_name} lacks that extendedResourceName"
        remedy = (
            f"turn on {_LIMITS_GATE} {_EVERYWHERE}; add it if the class is your own; or write a claim of that class"
        )
        yield "FeatureGateOff", f"{cause}: {remedy}"
    elif name in (node.seen.capacity or ()) and node.seen.on_1_34:
        cause = f"Kubernetes 1.34 sends no plain limit of {name} through DRA while the Node lists it"
        if name in node.seen.kubelet.registered:  # Off the Node any sooner, its pods would come and be turned away.
            yield "PluginRemembered", f"{cause}; that ends five minutes after the device plugin's last holder has"
        else:
            yield "StaleAllocatable", f"{cause}; devledger's operator is about to remove it"
    if SHARING_GATE in support.gates_off and any(entry.offer.sharers > 1 for entry in entries):
        yield "FeatureGateOff", f"each device of {name} takes one holder only; turn on {SHARING_GATE} {_EVERYWHERE}"
    if TAINTS_GATE in support.gates_off:
        remedy = f"turn on {TAINTS_GATE} in the API server, the scheduler and the controller manager"
        yield "FeatureGateOff", f"no device of {name} can be kept for a pinned pod that waits; {remedy}"


def _of_the_devices(node: NodeSnapshot, resource: ResourceSpec) -> Iterator[tuple[str, str]]:
    rows = [(entry.offer.device.row, entry.island) for entry in node.pool if entry.offer.resource == resource]
    if resource.share_memory and (whole := [row.id for row, _ in rows if not dra.memory_mib(row)]):
        remedy = f"give the group the attribute {dra.MEMORY_ATTRIBUTE}, as a number"
        yield (
            "NoMemoryToShare",
            f"the memory of {format_short_list(whole)} is not known, and cannot be shared; {remedy}",
        )
    if left_out := sorted({key for row, island in rows for key in dra.list_unpublished_attributes(row, island)}):
        yield (
            "AttributesNotPublished",
            f"a slice has no room for {format_short_list(left_out)}, so no pod can select by that",
        )


def _of_the_pods(node: NodeSnapshot) -> Iterator[tuple[str, str]]:
    seen, offers = node.seen, node.index.offers
    names = {uid: f"{pod.namespace}/{pod.name}" for uid, pod in seen.pods.by_uid.items()}
    for use in (use for use in seen.uses if use.outlives_pod and use.pod_uid in names):
        devices = (offers.by_name.get(share.device) for share in use.claim.shares)
        if ids := sorted({offer.device.row.id for offer in devices if offer}):
            kept = f"its claim {use.claim.name} keeps {format_short_list(ids)}"
            yield "ClaimOutlivesPod", f"the pod {names[use.pod_uid]} has ended, but {kept}; delete the pod"
    held = {(key[0], key[3]) for key in node.ledger.live}
    for use in (use for use in node.arrivals.claimed.stranded if (use.pod_uid, use.claim.name) not in held):
        gone = f"its claim {use.claim.name} names a device that is no longer offered"
        yield "ClaimNotServed", f"the pod {names[use.pod_uid]} cannot start: {gone}; replace the pod"
    live = [use for use in claims.live_uses(seen) if claims.is_served(use.claim, offers)]
    for use in live:
        if (
            not use.pod_started_first
            and use.claim.uid not in seen.driver.asked
            and seen.pods.by_uid[use.pod_uid].phase == "Running"
        ):
            remedy = f"turn on {_LIMITS_GATE} in this node's kubelet, and replace the pod"
            yield "FeatureGateOff", f"the pod {names[use.pod_uid]} was started without its devices; {remedy}"
    for uid, container in Portions(live, offers.by_name).incomplete():
        cause = "it has several claims or requests, and another container has only some of them"
        message = f"the variables of {container} in {names[uid]} may not name all of its devices: {cause}"
        yield "VariablesIncomplete", f"{message}; let it take one whole claim"


def problems(node: NodeSnapshot) -> Iterator[Problem]:
    for resource in node.seen.survey.resources:
        if resource.serve and resource.via == "DRA":
            where = node.seen.configuration.spec.origins.get(resource.name)
            for reason, message in (*_of_the_cluster(node, resource), *_of_the_devices(node, resource)):
                yield Problem(reason=reason, field=where and f"{where}.via", resource=resource.name, message=message)
    if node.seen.uses:
        yield from (Problem(reason=reason, message=message) for reason, message in _of_the_pods(node))
