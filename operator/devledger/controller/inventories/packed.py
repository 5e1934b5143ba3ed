"""The cache of every DeviceInventory, each with its status as compressed JSON.

As pydantic models, 5,000 inventories would take more memory than the rest of the operator. The few facts that a pass
over the entire fleet needs are kept beside the compressed status, which is unpacked only to work on one node.

Both the watch and the answers to the operator's own writes update the cache, so versions can arrive out of order. An
older version is never stored. It marks the inventory as stale, and the next reader fetches it from the API server.
"""

import asyncio
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakValueDictionary

import orjson
from pydantic import ValidationError

from devledger.api import names
from devledger.api.errors import describe_validation_error
from devledger.api.model import Json
from devledger.api.status import InventoryStatus, Via
from devledger.cluster.client import Client
from devledger.cluster.errors import ConflictError, NotFoundError
from devledger.cluster.kinds import INVENTORIES
from devledger.cluster.watch import version_of
from devledger.controller.inventories.uptake import Uptake, extract_uptake

_DEVLEDGER_FIELD_MANAGERS = {names.OPERATOR_MANAGER, names.AGENT_MANAGER}
_FASTEST_COMPRESSION = 1
_MAX_PATCH_ATTEMPTS = 5
"""Enough to lose one race to the agent and one to each of the operator's three other writers of the same status."""


class ConditionSummary(NamedTuple):
    type: str
    status: str
    reason: str


class UnpackedStatus(NamedTuple):
    status: InventoryStatus
    """If the status cannot be parsed, this has only the operator's own `conditions` and `expected`."""
    parse_error: str | None


@dataclass(frozen=True, slots=True)
class PackedInventory:
    name: str
    uid: str
    version: int
    generation: int
    written_only_by_devledger: bool
    has_reservations: bool
    has_keeps: bool
    evicted_for: tuple[tuple[str, datetime | None], ...]
    """Each device for which a pod was evicted here, as RESOURCE=ID, with the time of the last such eviction."""
    device_counts: Mapping[str, int]
    """How many devices of each resource are present. Nodes with equal counts share this object."""
    suspect_ids: tuple[str, ...]
    """The hardware IDs in `status.suspects`."""
    resources: tuple[str, ...]
    """The resources that the node has, and those that it is expected to have."""
    conditions: tuple[ConditionSummary, ...]
    uptake: Uptake
    hardware_digests: bytes
    """The digests of the node's hardware IDs, joined. They tell which few inventories to unpack to find a device."""
    compressed_status: bytes

    def unpack(self) -> UnpackedStatus:
        return _unpack(self.compressed_status)


_statuses_in_use: WeakValueDictionary[bytes, InventoryStatus] = WeakValueDictionary()
"""Each handler keeps a node's status while it waits for its receiver. They all share one copy."""


@lru_cache(maxsize=2)  # After a change, the reconciler and each reaction unpack the same status one after another.
def _unpack(compressed_status: bytes) -> UnpackedStatus:
    if status := _statuses_in_use.get(compressed_status):
        return UnpackedStatus(status, None)
    text = zlib.decompress(compressed_status)
    try:
        status = InventoryStatus.model_validate_json(text)
        _statuses_in_use[compressed_status] = status
        return UnpackedStatus(status, None)
    except ValidationError as error:
        # The operator's own fields are salvaged, or it would write them again on every reconcile.
        fields = orjson.loads(text)
        status = InventoryStatus()
        with suppress(ValidationError):
            status = InventoryStatus(conditions=fields.get("conditions", []), expected=fields.get("expected"))
        return UnpackedStatus(status, describe_validation_error(error, "status"))


def _parse_time(text: str | None) -> datetime | None:
    """Returns None for a time that the API server accepts and Python does not, such as one in the year 0."""
    if not text:
        return None
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return None


def _is_written_only_by_devledger(inventory: Json) -> bool:
    metadata = inventory["metadata"]
    if inventory.get("spec") or metadata.get("labels") or metadata.get("annotations"):
        return False
    return all(entry.get("manager") in _DEVLEDGER_FIELD_MANAGERS for entry in metadata.get("managedFields", ()))


def _list_resources(status: Json) -> tuple[str, ...]:
    resources = {sys.intern(resource["name"]) for resource in status.get("resources", ())}
    for expectation in status.get("expect", ()):
        if "resource" in expectation:
            resources.add(sys.intern(expectation["resource"]))
    return tuple(resources)


def digest_hardware_id(hardware_id: str) -> bytes:
    return zlib.crc32(hardware_id.encode(errors="replace")).to_bytes(4)


def _digest_hardware(status: Json) -> bytes:
    """A partition stands for its card too, which may have no row of its own."""
    hardware_ids = set()
    for row in (*status.get("devices", ()), *status.get("detected", ())):
        hardware_ids.add(row.get("hardwareID"))
        hardware_ids.add(row.get("parent"))
    return b"".join(digest_hardware_id(hardware_id) for hardware_id in hardware_ids if hardware_id)


def _count_devices(status: Json) -> Mapping[str, int]:
    counts: Counter[str] = Counter()
    for row in status.get("devices", ()):
        if not row.get("ignored") and not row.get("missingSince"):
            counts[row.get("resource", "")] += 1
    return _intern_counts(tuple(counts.items()))


@lru_cache(maxsize=256)
def _intern_counts(counts: tuple[tuple[str, int], ...]) -> Mapping[str, int]:
    return dict(counts)


def _summarize_condition(condition: Json) -> ConditionSummary:
    reason = condition.get("reason", "")
    return ConditionSummary(sys.intern(condition["type"]), sys.intern(condition["status"]), sys.intern(reason))


def _pack(inventory: Json) -> PackedInventory:
    metadata = inventory["metadata"]
    status = inventory.get("status", {})
    evicted_for = tuple((key, _parse_time(text)) for key, text in status.get("evictedFor", {}).items())
    return PackedInventory(
        name=metadata["name"],
        uid=metadata["uid"],
        version=version_of(inventory),
        generation=metadata["generation"],
        written_only_by_devledger=_is_written_only_by_devledger(inventory),
        has_reservations=bool(status.get("reservations")),
        has_keeps=bool(status.get("kept")),
        evicted_for=evicted_for,
        device_counts=_count_devices(status),
        suspect_ids=tuple(suspect["hardwareID"] for suspect in status.get("suspects", ())),
        resources=_list_resources(status),
        conditions=tuple(_summarize_condition(condition) for condition in status.get("conditions", ())),
        uptake=extract_uptake(inventory),
        hardware_digests=_digest_hardware(status),
        compressed_status=zlib.compress(orjson.dumps(status), _FASTEST_COMPRESSION),
    )


def _is_same_version(cached: PackedInventory, fetched: Json | None) -> bool:
    if not fetched:
        return False
    return cached.uid == fetched["metadata"]["uid"] and cached.version == version_of(fetched)


class PackedInventories:
    def __init__(self, client: Client, on_change: Callable[[str, bool], None]) -> None:
        """`on_change` is called with the name of a node to reconcile, and with whether that is urgent."""
        self.items: dict[str, PackedInventory] = {}
        self.stale_names: set[str] = set()
        """The names of the stale inventories, which must be fetched again before any work on them.

        A name is added directly only after a failed write, whose retry comes anyway. Otherwise use `mark_stale`.
        """
        self.dra_changed = asyncio.Event()
        """Set when the set of resources that are served through DRA changes."""
        self.uptake_changed = asyncio.Event()
        """Set when something changes that the profiles' status depends on."""
        self._nodes_by_dra_resource: dict[str, set[str]] = {}
        self._client = client
        self._on_change = on_change

    def put(self, inventory: Json, *, urgent: bool = True) -> None:
        """Stores a newer version of an inventory. An older version only marks the cached one as stale."""
        name = inventory["metadata"]["name"]
        version = version_of(inventory)
        cached = self.items.get(name)
        if cached and cached.version == version:
            return
        if cached and cached.version > version:
            self.mark_stale(name)  # The watch lags behind a write, or the server has been restored from a backup.
            return

        packed = _pack(inventory)
        self.items[name] = packed
        if cached is None or cached.uptake != packed.uptake:
            self.uptake_changed.set()
        resources = inventory.get("status", {}).get("resources", ())
        dra_resources = [resource["name"] for resource in resources if resource.get("via") == Via.DRA]
        self._index_dra_resources(name, dra_resources)
        self._on_change(name, urgent)

    def drop(self, name: str, uid: str) -> None:
        """Forgets an inventory, unless the deletion was that of an earlier inventory with the same name."""
        if name in self.items and self.items[name].uid == uid:
            del self.items[name]
            self.uptake_changed.set()
            self._index_dra_resources(name, [])
            self._on_change(name, True)

    def list_dra_resources(self) -> set[str]:
        """Returns the resources that some node serves through DRA."""
        return set(self._nodes_by_dra_resource)

    def mark_stale(self, name: str) -> None:
        """Has the inventory fetched again, and its node reconciled."""
        self.stale_names.add(name)
        self._on_change(name, False)

    async def get_fresh(self, name: str) -> PackedInventory | None:
        """Returns the cached inventory, after fetching it again if it is stale."""
        if name in self.stale_names:
            await self._refresh(name)
        return self.items.get(name)

    async def patch_status(self, name: str, uid: str, status: Json) -> None:
        """Patches the status of the inventory with this UID. Raises NotFoundError if it is gone or was created again.

        The API server ignores a UID in a merge patch of a custom resource's status. The patch therefore names a version
        that is known to have this UID. If somebody else has written since, it is sent again for the latest version.
        """
        for _ in range(_MAX_PATCH_ATTEMPTS - 1):
            with suppress(ConflictError):
                return await self._patch_known_version(name, uid, status)
        return await self._patch_known_version(name, uid, status)

    async def _patch_known_version(self, name: str, uid: str, status: Json) -> None:
        """Makes one attempt, and caches the answer, so that the next reader need not wait for the watch."""
        inventory = await self.get_fresh(name)
        if inventory is None or inventory.uid != uid:
            raise NotFoundError(f"the inventory {name} with the UID {uid} has been deleted")
        patch = {"metadata": {"resourceVersion": str(inventory.version)}, "status": status}
        try:
            patched = await self._client.patch(INVENTORIES, name, patch, subresource="status")
        except Exception:
            self.stale_names.add(name)  # It may have changed or gone, or the write may have been applied after all.
            raise
        if name in self.items:  # Otherwise it was deleted meanwhile, and must not be brought back.
            self.put(patched, urgent=False)

    async def _refresh(self, name: str) -> None:
        cached = self.items.get(name)
        fetched = await self._client.get(INVENTORIES, name)
        self.stale_names.discard(name)
        watch_was_faster = self.items.get(name) is not cached
        if cached and not watch_was_faster and not _is_same_version(cached, fetched):
            self.drop(name, cached.uid)  # This lets `put` accept a lower version, as it must after a restore.
        if fetched:
            self.put(fetched)

    def _index_dra_resources(self, node_name: str, resources: list[str]) -> None:
        """Records that the node serves exactly these resources through DRA."""
        resources_before = self.list_dra_resources()
        for resource in resources:
            self._nodes_by_dra_resource.setdefault(resource, set()).add(node_name)
        for resource in resources_before.difference(resources):
            self._nodes_by_dra_resource[resource].discard(node_name)
            if not self._nodes_by_dra_resource[resource]:
                del self._nodes_by_dra_resource[resource]
        if resources_before != self._nodes_by_dra_resource.keys():
            self.dra_changed.set()
