"""Builds the ResourceSlices that describe the node's pool, and compares them with stored ones. All is pure."""

import math
from collections.abc import Iterator, Sequence

from devledger.api import names
from devledger.api.model import Json
from devledger.api.quantities import quantity
from devledger.devices import dra
from devledger.ledger.dra_problems import SHARING_GATE, TAINTS_GATE
from devledger.ledger.offers import Offer
from devledger.ledger.pool import PoolEntry

_MAX_DEVICES_PER_SLICE = 64  # The API's limit for a slice with taints.
_MAX_DEVICES_PER_CLAIM = 32
_NAME_PREFIX_LENGTH = 48
_LAST_SHARER_ANNOTATION = f"{names.GROUP}/last-sharer"
_GATE_BY_FIELD = {"allowMultipleAllocations": SHARING_GATE, "taints": TAINTS_GATE}


def build_devices_by_slice(pool: Sequence[PoolEntry], node: str, *, on_1_34: bool) -> dict[str, list[Json]]:
    """Returns the devices that each slice should have, by the slice's name.

    The devices are sorted, because the scheduler takes the first ones that fit. Those whose last run failed come
    last.
    """
    devices = [_build_device(entry, node) for entry in sorted(pool, key=_rank_entry)]
    needs_padding = on_1_34 and any(entry.offer.max_holders > 1 for entry in pool)
    room_per_slice = _MAX_DEVICES_PER_SLICE
    if needs_padding:
        room_per_slice -= _MAX_DEVICES_PER_CLAIM
    slice_count = math.ceil(len(devices) / room_per_slice)
    name_prefix = names.build_hashed_name(node.replace(".", "-"), node, _NAME_PREFIX_LENGTH)

    devices_by_slice = {}
    for number in range(slice_count):
        # The slices are of even size, so that none of several has fewer entries than a claim may have devices.
        start = number * len(devices) // slice_count
        end = (number + 1) * len(devices) // slice_count
        padding = _build_padding(number) if needs_padding else []
        devices_by_slice[f"{name_prefix}-devledger-{number:02}"] = padding + devices[start:end]
    return devices_by_slice


def _rank_entry(entry: PoolEntry) -> tuple[str, int, int, tuple[str, ...]]:
    offer = entry.offer
    return offer.resource.name, entry.failure_rank, offer.device.row.index or 0, offer.ids


def _build_device(entry: PoolEntry, node: str) -> Json:
    offer = entry.offer
    attributes = {}
    for name, value in dra.build_attributes(offer.device.row, node, entry.island).items():
        value_type = "int" if isinstance(value, int) else "string"
        attributes[name] = {value_type: value}
    capacity = {dra.SHARE: _build_share_capacity(offer)}
    if offer.memory_mib:
        capacity[dra.MEMORY] = _build_memory_capacity(offer.memory_mib)

    device: Json = {"name": offer.ids[0], "attributes": attributes, "capacity": capacity}
    if offer.max_holders > 1:
        device["allowMultipleAllocations"] = True
    if entry.reserved_for:
        device["taints"] = [{"key": dra.KEPT_TAINT, "value": entry.reserved_for, "effect": "NoSchedule"}]
    return device


def _build_share_capacity(offer: Offer) -> Json:
    """A claim takes one replica's part of a shared device by default, and may ask for more unless that is forbidden."""
    capacity: Json = {"value": str(dra.FULL_SHARE)}
    if offer.max_holders > 1:
        replica_share = str(dra.replica_share(offer.max_holders))
        valid_range = {"min": replica_share}
        may_take_all = offer.resource.allow_exclusive or not offer.device.row.replicas
        if not may_take_all:
            valid_range["max"] = replica_share
        capacity["requestPolicy"] = {"default": replica_share, "validRange": valid_range}
    return capacity


def _build_memory_capacity(memory_mib: int) -> Json:
    """A claim takes all of the memory by default, and may ask for any number of mebibytes."""
    all_memory = f"{memory_mib}Mi"
    valid_range = {"min": "1Mi"}
    if memory_mib > 1:
        valid_range["step"] = "1Mi"
    return {"value": all_memory, "requestPolicy": {"default": all_memory, "validRange": valid_range}}


def _build_padding(slice_number: int) -> list[Json]:
    """Builds dummy devices for the start of a slice. No DeviceClass selects them, and any request fits them.

    They work around a bug in the scheduler of Kubernetes 1.34. For the Nth device of a request, it also checks the
    capacity of the slice's Nth entry. So one full device would close its entire slice, and a slice with too few entries
    would crash the scheduler.
    """
    capacity = {dra.SHARE: {"value": str(dra.FULL_SHARE)}, dra.MEMORY: {"value": "1Ei"}}
    padding: list[Json] = []
    for position in range(_MAX_DEVICES_PER_CLAIM):
        name = f"placeholder-{slice_number}-{position}"
        attributes = {"id": {"string": name}, "resource": {"string": "none"}}
        padding.append({"name": name, "attributes": attributes, "capacity": capacity})
    return padding


def build_slice(name: str, devices: list[Json], node: str, generation: int, slice_count: int) -> Json:
    pool = {"name": node, "generation": generation, "resourceSliceCount": slice_count}
    spec = {"driver": dra.DRIVER, "nodeName": node, "pool": pool, "devices": devices}
    return {"metadata": {"name": name}, "spec": spec}


def annotate_with_sharer(resource_slice: Json, claim_uid: str) -> Json:
    """Returns a copy of the slice with an annotation that names the latest claim on a shared device."""
    metadata = resource_slice["metadata"]
    annotations = metadata.get("annotations", {}) | {_LAST_SHARER_ANNOTATION: claim_uid}
    return resource_slice | {"metadata": metadata | {"annotations": annotations}}


def normalise_devices(devices: Sequence[Json]) -> list[Json]:
    """Returns the devices in a form that is the same before and after the API server has stored them.

    The server respells quantities, and adds a time to each taint.
    """
    normalised = []
    for device in devices:
        capacity = _parse_quantities(device.get("capacity", {}))
        taints = [taint | {"timeAdded": None} for taint in device.get("taints", ())]
        normalised.append(device | {"capacity": capacity, "taints": taints})
    return normalised


def _parse_quantities(value: object) -> object:
    if isinstance(value, dict):
        return {key: _parse_quantities(member) for key, member in value.items()}
    return quantity(value)


def detect_gates(sent: Sequence[Json], stored: Sequence[Json]) -> Iterator[tuple[str, bool]]:
    """Yields each feature gate that the sent devices need, and whether it is on.

    The API server silently drops the fields of a gate that is off.
    """
    for field, gate in _GATE_BY_FIELD.items():
        if any(field in device for device in sent):
            yield gate, any(field in device for device in stored)
