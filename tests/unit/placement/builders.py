"""Inventories and pods for the tests of placement, as the objects that a user would write."""

from devledger.api.core import Node, Pod
from devledger.api.kinds import DeviceInventory
from devledger.placement.decide import decide_placements
from devledger.placement.nodes import build_node_view

GPU = "example.com/sim-gpu"
ZIGBEE = "devic.es/zigbee"


def cards(count=8, resource=GPU, prefix="SIM-", changed=None, **fields):
    """Rows of healthy devices. `changed` has further fields for some indexes."""
    common = {"source": "paths", "resource": resource, "health": "Healthy", **fields}
    return [{"id": f"{prefix}{n}", "index": n, **common, **(changed or {}).get(n, {})} for n in range(count)]


def hold(*ids, pod="holder", resource=GPU, replica=0, **fields):
    return {
        "namespace": "default",
        "pod": pod,
        "podUID": pod,
        "container": "main",
        "resource": resource,
        "devices": [{"id": device_id, "kubeletID": f"{device_id}::{replica}"} for device_id in ids],
        "startedAt": "2026-01-01T00:00:00Z",
        **fields,
    }


def inventory(name="node-1", devices=None, held=(), reserved=(), not_ready=None, foreign=(), **settings):
    devices = cards() if devices is None else devices
    resources = [
        {"name": resource, "servedBy": "Other" if resource in foreign else "Devledger", **settings}
        for resource in dict.fromkeys([*(row["resource"] for row in devices if row.get("resource")), *foreign])
    ]
    status = {"devices": devices, "resources": resources, "assignments": list(held), "reservations": list(reserved)}
    if not_ready:
        status["conditions"] = [{"type": "Ready", "status": "False", "reason": not_ready}]
    return DeviceInventory.model_validate({"metadata": {"name": name}, "status": status})


def node(name="node-1", labels=None, capacity=None, **spec):
    body = {"metadata": {"name": name, "labels": labels}, "spec": spec, "status": {"capacity": capacity}}
    return Node.model_validate(body)


def container(name, wants, **fields):
    return {"name": name, "resources": {"limits": wants if isinstance(wants, dict) else {GPU: wants}}, **fields}


def pod(wants=1, name="pod", use=None, avoid=None, exclusive=None, annotations=None, labels=None, **spec):
    ours = {"use": use, "avoid": avoid, "exclusive": "true" if exclusive else None}
    pins = {f"devledger.io/{key}": value for key, value in ours.items() if value is not None}
    metadata = {"name": name, "uid": name, "annotations": pins | (annotations or {}), "labels": labels}
    return Pod.model_validate({"metadata": metadata, "spec": {"containers": [container("main", wants)], **spec}})


def pinned(wants=1, name="pod", *, labels=None, spec=None, **pins):
    """Each of `pins` is an annotation of devledger's."""
    annotations = {f"devledger.io/{key.replace('_', '-')}": value for key, value in pins.items()}
    return pod(wants, name, annotations=annotations, labels=labels, **(spec or {}))


def mixed_cards(**fields):
    """Two A100 and two H100, one of each on either NUMA node."""
    kinds = [("NVIDIA A100-SXM4-40GB", 40960)] * 2 + [("NVIDIA H100 80GB HBM3", 81559)] * 2
    facts = ({"model": model, "attributes": {"memoryMiB": memory}} for model, memory in kinds)
    return cards(4, changed={n: own | {"numaNode": n % 2} for n, own in enumerate(facts)}, **fields)


def sharing(name="node-1", devices=None, **more):
    return inventory(name, devices or mixed_cards(), via="DRA", shareMemory=True, **more)


def share(device, mebibytes, pod="holder", claim=None, **fields):
    """A hold under DRA, whose kubelet ID is the same for all pods of one claim."""
    claim = claim or pod
    held = {"id": device, "kubeletID": f"{device}@{claim}", "memoryMiB": mebibytes}
    return hold(pod=pod, claim=claim, devices=[held], **fields)


def decide_all(pods, *inventories, nodes=()):
    by_name = {known_node.name: known_node for known_node in nodes}
    views = [build_node_view(state, by_name.get(state.metadata.name)) for state in inventories]
    return list(decide_placements(pods, views).values())


def decide(one_pod, *inventories, nodes=()):
    return decide_all([one_pod], *inventories, nodes=nodes)[0]


def sims(*numbers):
    return [f"SIM-{number}" for number in numbers]
