"""Copies each version of each history and inventory into the database. `run` ends when it is cancelled.

A watch reads on only when its last object is written. So while the database is away, nothing piles up here: the API
server keeps the versions, and when it no longer has them, the watch lists anew.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from functools import partial
from typing import TypeVar

import tenacity

from devledger.api.kinds import DeviceHistory, DeviceInventory
from devledger.api.model import Json, format_time, now
from devledger.archive.store.copying import CopyResult
from devledger.archive.store.database import StoreError
from devledger.archive.store.store import Store
from devledger.cluster import kinds
from devledger.cluster.client import Client
from devledger.cluster.watch import PARSE_ERRORS, Watch, version_of

log = logging.getLogger(__name__)

T = TypeVar("T")

_PRUNE_SECONDS = 600
# A history may have a megabyte, and an inventory more.
_PAGE_SIZE = 10
_CATCH_UP_SECONDS = 3


class _Versions:
    """A watch's store that keeps of each object only which version has been copied."""

    def __init__(self, copy: Callable[[str, Json | None], CopyResult], copier: "Copier") -> None:
        self.copied: dict[str, int] = {}
        self._copy = copy
        self._copier = copier
        self._due: dict[str, Json | None] = {}

    def put(self, key: str, obj: Json) -> None:
        if self.copied.get(key) != version_of(obj):
            self._due[key] = obj

    def drop(self, key: str, last: Json | None) -> None:
        self._due[key] = None

    def keys(self) -> Collection[str]:
        return self.copied.keys()

    async def settled(self) -> None:
        while self._due:
            node, obj = self._due.popitem()
            try:
                self._copier.note(await self._copier.persist(partial(self._copy, node, obj)))
            except PARSE_ERRORS:
                self._copier.counts["unreadable"] += 1
                log.exception("cannot read an object of %s", node)
            if obj:
                self.copied[node] = version_of(obj)
            else:
                self.copied.pop(node, None)


class Copier:
    def __init__(self, client: Client, store: Store, retention: float, silence: float) -> None:
        self.migrated = False
        self.counts: Counter[str] = Counter()
        self.unready: dict[str, str] = {}
        """By node, why its inventory is not `Ready`. The copying thread writes it."""
        self._client = client
        self._store = store
        self._retention = timedelta(seconds=retention)
        self._failing: dict[object, str] = {}
        self._histories = _Versions(self._copy_history, self)
        self._inventories = _Versions(self._copy_inventory, self)
        self.watches = [
            Watch(client, kind, versions, silence=silence, page_size=_PAGE_SIZE, settled=versions.settled)
            for kind, versions in ((kinds.HISTORIES, self._histories), (kinds.INVENTORIES, self._inventories))
        ]

    @property
    def problem(self) -> str | None:
        """Why a write is waiting."""
        return next(iter(self._failing.values()), None)

    @property
    def keeps_up(self) -> bool:
        return not self._failing and all(watch.synced.is_set() for watch in self.watches)

    @property
    def kept_since(self) -> datetime:
        return now() - self._retention

    async def run(self) -> None:
        await self.persist(self._store.migrate)
        self.migrated = True
        log.info("copying to %s", self._store.name)
        # So that the first list drops those whose inventory went while no archive ran.
        self._inventories.copied = dict.fromkeys(await self.persist(self._store.read_busy_nodes), 0)
        async with asyncio.TaskGroup() as tasks:
            for watch in self.watches:
                tasks.create_task(watch.run())
            while True:
                while await self.persist(partial(self._store.prune, self.kept_since)):
                    pass
                await asyncio.sleep(min(_PRUNE_SECONDS, self._retention.total_seconds() / 2))

    async def behind(self) -> list[str]:
        """The nodes whose present history is not copied within a moment."""
        listed = self._client.items(kinds.HISTORIES, metadata_only=True)
        present = {each["metadata"]["name"]: version_of(each) async for each in listed}

        async def lagging() -> list[str]:
            return [node for node, version in present.items() if self._histories.copied.get(node, 0) < version]

        patience = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(bool),
            wait=tenacity.wait_fixed(0.2),
            stop=tenacity.stop_after_delay(_CATCH_UP_SECONDS),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        return await patience(lagging)

    async def persist(self, write: Callable[[], T]) -> T:
        """Tries until the database takes it."""

        def report(state: tenacity.RetryCallState) -> None:
            self._failing[write] = cause = str(state.outcome and state.outcome.exception())
            if state.attempt_number.bit_count() == 1:
                log.warning("%s (attempt %d)", cause, state.attempt_number)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(StoreError),
            wait=tenacity.wait_exponential(multiplier=0.1, max=3),
            before_sleep=report,
        )
        try:
            return await retrying(asyncio.to_thread, write)
        finally:
            self._failing.pop(write, None)

    def note(self, copied: CopyResult) -> None:
        lapse = copied.lapse
        self.counts.update(holds=copied.holds, changes=copied.changes)
        if lapse and lapse.since:
            self.counts["gaps"] += 1
            period = format_time(lapse.since), format_time(lapse.until)
            log.warning("holds of %s that ended from %s to %s may be missing", lapse.node, *period)

    def _copy_history(self, node: str, obj: Json | None) -> CopyResult:
        return self._store.copy_history(DeviceHistory.model_validate(obj)) if obj else CopyResult()

    def _copy_inventory(self, node: str, obj: Json | None) -> CopyResult:
        inventory = DeviceInventory.model_validate(obj | {"spec": {}}) if obj else None
        if reason := inventory and inventory.status.why_unready:
            self.unready[node] = reason
        else:
            self.unready.pop(node, None)
        return self._store.copy_inventory(inventory, now()) if inventory else self._store.close_running(node, now())
