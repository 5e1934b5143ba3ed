"""The node's pool as the ResourceSlices that the API server is to have. Pure."""

import math
from collections.abc import Iterator, Sequence

from devledger.api import names
from devledger.api.model import Json
from devledger.api.quantities import quantity
from devledger.devices import dra
from devledger.ledger.dra_problems import SHARING_GATE, TAINTS_GATE
from devledger.ledger.offers import Offer
from devledger.ledger.pool import Entry

_DEVICES_PER_SLICE = 64  # The most that a slice with taints may have.
_DEVICES_PER_CLAIM = 32
_LAST_SHARER = f"{names.GROUP}/last-sharer"
_GATED = {"allowMultipleAllocations": SHARING_GATE, "taints": TAINTS_GATE}


def _capacity(offer: Offer) -> Json:
    share: Json = {"value": str(dra.WHOLE)}
    if offer.sharers > 1:
        part = str(dra.replica_share(offer.sharers))
        may_take_all = offer.resource.allow_exclusive or not offer.device.row.replicas
        share["requestPolicy"] = {
            "default": part,
            "validRange": {"min": part} | ({} if may_take_all else {"max": part}),
        }
    if not offer.memory_mib:
        return {dra.SHARE: share}
    memory = f"{offer.memory_mib}Mi"
    steps = {"min": "1Mi", "step": "1Mi"} if offer.memory_mib > 1 else {"min": "1Mi"}
    return {dra.SHARE: share, dra.MEMORY: {"value": memory, "requestPolicy": {"default": memory, "validRange": steps}}}


def _device(entry: Entry, node: str) -> Json:
    offer = entry.offer
    attributes = dra.attributes(offer.device.row, node, entry.island)
    device: Json = {
        "name": offer.ids[0],
        "attributes": {name: {"int" if isinstance(it, int) else "string": it} for name, it in attributes.items()},
        "capacity": _capacity(offer),
    }
    if offer.sharers > 1:
        device["allowMultipleAllocations"] = True
    if entry.kept_for:
        device["taints"] = [{"key": dra.KEPT_TAINT, "value": entry.kept_for, "effect": "NoSchedule"}]
    return device


def _placeholders(number: int) -> list[Json]:
    """No class selects them, and any request fits them.

    For the Nth device of a request, the scheduler of Kubernetes 1.34 also checks the capacity of the slice's Nth
    entry. So one full device would close its whole slice, and a slice with too few entries crash the scheduler.
    """
    each = (f"placeholder-{number}-{position}" for position in range(_DEVICES_PER_CLAIM))
    capacity = {dra.SHARE: {"value": str(dra.WHOLE)}, dra.MEMORY: {"value": "1Ei"}}
    return [
        {"name": name, "attributes": {"id": {"string": name}, "resource": {"string": "none"}}, "capacity": capacity}
        for name in each
    ]


def wanted(pool: Sequence[Entry], node: str, *, on_1_34: bool) -> dict[str, list[Json]]:
    """The devices of each slice, by its name. The scheduler takes the first that fit, so they are in order."""
    ordered = sorted(pool, key=lambda it: (it.offer.resource.name, it.offer.device.row.index or 0, it.offer.ids))
    devices, stem = [_device(entry, node) for entry in ordered], names.with_hash(node.replace(".", "-"), node, 48)
    padded = on_1_34 and any(entry.offer.sharers > 1 for entry in pool)
    count = math.ceil(len(devices) / (_DEVICES_PER_SLICE - _DEVICES_PER_CLAIM * padded))
    # Of even size, so that none of several has fewer entries than a claim may have devices.
    return {
        f"{stem}-devledger-{number:02}": [
            *(_placeholders(number) if padded else ()),
            *devices[number * len(devices) // count : (number + 1) * len(devices) // count],
        ]
        for number in range(count)
    }


def body(name: str, devices: list[Json], node: str, generation: int, count: int) -> Json:
    pool = {"name": node, "generation": generation, "resourceSliceCount": count}
    spec = {"driver": dra.DRIVER, "nodeName": node, "pool": pool, "devices": devices}
    return {"metadata": {"name": name}, "spec": spec}


def with_sharer(stored: Json, claim_uid: str) -> Json:
    annotations = stored["metadata"].get("annotations", {}) | {_LAST_SHARER: claim_uid}
    return stored | {"metadata": stored["metadata"] | {"annotations": annotations}}


def _amounts(value: object) -> object:
    return {key: _amounts(each) for key, each in value.items()} if isinstance(value, dict) else quantity(value)


def meaning(devices: Sequence[Json]) -> list[Json]:
    """Without what the API server changes: it respells quantities, and dates taints."""
    return [
        device
        | {"capacity": _amounts(device.get("capacity", {}))}
        | {"taints": [taint | {"timeAdded": None} for taint in device.get("taints", ())]}
        for device in devices
    ]


def gates(sent: Sequence[Json], stored: Sequence[Json]) -> Iterator[tuple[str, bool]]:
    """Whether each gate that the devices need is on. The API server silently drops the fields of one that is off."""
    for field, gate in _GATED.items():
        if any(field in device for device in sent):
            yield gate, any(field in device for device in stored)
