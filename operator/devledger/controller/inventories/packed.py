"""Every inventory, packed small: as models, 5,000 of them would take more memory than all the rest."""

import asyncio
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

import orjson
from pydantic import ValidationError

from devledger.api import names
from devledger.api.errors import describe
from devledger.api.model import Json
from devledger.api.status import InventoryStatus, Via
from devledger.cluster.client import Client
from devledger.cluster.kinds import INVENTORIES
from devledger.cluster.watch import version_of
from devledger.controller.inventories.uptake import Uptake, uptake_of

_OWN_MANAGERS = {names.OPERATOR_MANAGER, names.AGENT_MANAGER}


@dataclass(frozen=True, slots=True)
class PackedInventory:
    name: str
    uid: str
    version: int
    generation: int
    only_ours: bool
    """Nobody but devledger has written to it."""
    has_reservations: bool
    last_eviction: datetime | None
    evicted_for: tuple[tuple[str, datetime | None], ...]
    resources: tuple[str, ...]
    """Those that it has, and those that it is expected to have."""
    conditions: tuple[tuple[str, str, str], ...]
    uptake: Uptake
    packed: bytes

    def unpack(self) -> tuple[InventoryStatus, str | None]:
        """Its status. Of one that cannot be read, only the operator's conclusions, and the cause."""
        return _unpack(self.packed)


@lru_cache(maxsize=2)  # The reconciler and each reaction read a node's news one after another.
def _unpack(packed: bytes) -> tuple[InventoryStatus, str | None]:
    text = zlib.decompress(packed)
    try:
        return InventoryStatus.model_validate_json(text), None
    except ValidationError as error:
        status, fields = InventoryStatus(), orjson.loads(text)
        with suppress(ValidationError):
            status = InventoryStatus(conditions=fields.get("conditions", []), expected=fields.get("expected"))
        return status, describe(error, "status")


def _time(text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if text else None
    except ValueError:
        return None


def _pack(obj: Json) -> PackedInventory:
    metadata, status = obj["metadata"], obj.get("status", {})
    written = obj.get("spec") or metadata.get("labels") or metadata.get("annotations")
    return PackedInventory(
        name=metadata["name"],
        uid=metadata["uid"],
        version=version_of(obj),
        generation=metadata["generation"],
        only_ours=not written
        and all(each.get("manager") in _OWN_MANAGERS for each in metadata.get("managedFields", ())),
        has_reservations=bool(status.get("reservations")),
        last_eviction=_time(status.get("lastEvictionTime")),
        evicted_for=tuple((resource, _time(time)) for resource, time in status.get("evictedFor", {}).items()),
        resources=tuple(
            {sys.intern(each["name"]) for each in status.get("resources", ())}
            | {sys.intern(each["resource"]) for each in status.get("expect", ()) if "resource" in each}
        ),
        conditions=tuple(
            (sys.intern(each["type"]), sys.intern(each["status"]), sys.intern(each.get("reason", "")))
            for each in status.get("conditions", ())
        ),
        uptake=uptake_of(obj),
        packed=zlib.compress(orjson.dumps(status), 1),
    )


class PackedInventories:
    def __init__(self, client: Client, changed: Callable[[str, bool], None]) -> None:
        self.items: dict[str, PackedInventory] = {}
        self.doubted: set[str] = set()
        """Names that are to be read from the API server again before any work on them."""
        self.dra_changed = asyncio.Event()
        """Set when `via_dra` has a new answer."""
        self.uptake_changed = asyncio.Event()
        self._via_dra: dict[str, set[str]] = {}
        """By resource, the nodes that serve it through DRA."""
        self._client = client
        self._changed = changed

    def put(self, obj: Json, *, urgent: bool = True) -> None:
        name, version = obj["metadata"]["name"], version_of(obj)
        if name not in self.items or self.items[name].version < version:
            before, self.items[name] = self.items.get(name), _pack(obj)
            if before is None or before.uptake != self.items[name].uptake:
                self.uptake_changed.set()
            resources = obj.get("status", {}).get("resources", ())
            self._note_dra(name, [each["name"] for each in resources if each.get("via") == Via.DRA])
            self._changed(name, urgent)
        elif self.items[name].version > version:  # The watch lags behind a write, or the server has been restored.
            self.doubt(name)

    def drop(self, name: str, uid: str) -> None:
        if name in self.items and self.items[name].uid == uid:
            del self.items[name]
            self.uptake_changed.set()
            self._note_dra(name, [])
            self._changed(name, True)

    def via_dra(self) -> set[str]:
        """The resources that some node serves through DRA."""
        return set(self._via_dra)

    def _note_dra(self, name: str, resources: list[str]) -> None:
        before = self.via_dra()
        for resource in resources:
            self._via_dra.setdefault(resource, set()).add(name)
        for resource in before.difference(resources):
            self._via_dra[resource].discard(name)
            if not self._via_dra[resource]:
                del self._via_dra[resource]
        if before != self._via_dra.keys():
            self.dra_changed.set()

    def doubt(self, name: str) -> None:
        self.doubted.add(name)
        self._changed(name, False)

    async def current(self, name: str) -> PackedInventory | None:
        if name in self.doubted:
            before = self.items.get(name)
            obj = await self._client.get(INVENTORIES, name)
            self.doubted.discard(name)
            same = before and obj and (before.uid, before.version) == (obj["metadata"]["uid"], version_of(obj))
            if before and not same and self.items.get(name) is before:
                self.drop(name, before.uid)
            if obj:
                self.put(obj)
        return self.items.get(name)

    async def patch_status(self, name: str, uid: str, status: Json) -> None:
        patch = {"metadata": {"uid": uid}, "status": status}
        try:
            answer = await self._client.patch(INVENTORIES, name, patch, subresource="status")
        except Exception:
            self.doubted.add(name)  # It may be gone, or the write may have landed after all.
            raise
        if name in self.items:
            self.put(answer, urgent=False)
