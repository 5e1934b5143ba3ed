"""Copies every version of every DeviceHistory and DeviceInventory into the database, and prunes old rows.

A watch reads its next object only when the previous one has been written. So nothing piles up in memory while the
database is unavailable. The API server keeps the versions in the meantime, and if it no longer has them, the watch
lists again.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from datetime import datetime, timedelta
from functools import partial
from typing import TypeVar

import tenacity

from devledger.api.kinds import DeviceHistory, DeviceInventory
from devledger.api.model import Json, format_time
from devledger.archive.clock import CheckedClock
from devledger.archive.store.copying import CopyResult
from devledger.archive.store.database import StoreError
from devledger.archive.store.store import Store
from devledger.cluster import kinds
from devledger.cluster.client import Client
from devledger.cluster.retry import retry_until_done
from devledger.cluster.watch import PARSE_ERRORS, Watch, version_of
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

T = TypeVar("T")

_PRUNE_INTERVAL_SECONDS = 600
_LIST_PAGE_SIZE = 10  # A history may have a megabyte, and an inventory more.
_CATCH_UP_SECONDS = 3
_CATCH_UP_POLL_SECONDS = 0.2
_NO_VERSION = 0
"""Lower than any resourceVersion."""


class _CopyQueue:
    """The store of a `Watch`. It keeps an object only until it is copied, and from then on only its resourceVersion."""

    def __init__(self, copy: Callable[[str, Json | None], Awaitable[None]]) -> None:
        """`copy` takes a node's name and its object, or None if the object was deleted."""
        self.copied_versions: dict[str, int] = {}
        self._copy = copy
        self._pending: dict[str, Json | None] = {}

    def put(self, key: str, obj: Json) -> None:
        if self.copied_versions.get(key) != version_of(obj):
            self._pending[key] = obj

    def drop(self, key: str, last: Json | None) -> None:
        self._pending[key] = None

    def keys(self) -> Collection[str]:
        return self.copied_versions.keys()

    async def flush(self) -> None:
        """Copies the pending objects. The watch waits for this after each event."""
        while self._pending:
            node, obj = self._pending.popitem()
            await self._copy(node, obj)
            if obj:
                self.copied_versions[node] = version_of(obj)
            else:
                self.copied_versions.pop(node, None)


class Copier:
    """The only writer of the database. Its owner starts `run` as a task, and ends it by cancelling that task."""

    def __init__(
        self, client: Client, store: Store, retention: float, idle_timeout: float, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        """`retention` and the watches' `idle_timeout` are in seconds."""
        self.migrated = False
        """Whether the database has the present schema, so that it can be read."""
        self.counts: Counter[str] = Counter()
        """For the metrics: the `holds` and `changes` written, the `gaps` found, and the `unreadable` objects."""
        self.unready_reasons: dict[str, str] = {}
        """By node, why its inventory is not `Ready`. A worker thread writes this, so iterate only over a copy."""
        self.clock = CheckedClock(client, clock)
        self._client = client
        self._store = store
        self._retention = timedelta(seconds=retention)
        self._error_by_operation: dict[object, str] = {}
        self._histories = _CopyQueue(partial(self._copy_object, self._write_history))
        self._inventories = _CopyQueue(partial(self._copy_object, self._write_inventory))
        self.watches: list[Watch] = []
        """The watches that have been started."""
        self._all_watches: list[Watch] = []
        for kind, queue in ((kinds.HISTORIES, self._histories), (kinds.INVENTORIES, self._inventories)):
            watch = Watch(
                client, kind, queue, idle_timeout=idle_timeout, page_size=_LIST_PAGE_SIZE, settled=queue.flush
            )
            self._all_watches.append(watch)

    @property
    def problem(self) -> str | None:
        """The database's error, while a write is waiting to be retried."""
        return next(iter(self._error_by_operation.values()), None)

    @property
    def is_caught_up(self) -> bool:
        """Whether every node has been copied once, and no write is failing."""
        return not self._error_by_operation and all(watch.synced.is_set() for watch in self._all_watches)

    @property
    def kept_since(self) -> datetime:
        """The time before which ended holds and changes are pruned."""
        return self.clock.now() - self._retention

    async def run(self) -> None:
        await self._retry_until_stored(self._store.migrate)
        self.migrated = True
        log.info("copying to %s", self._store.name)

        # An inventory may have been deleted while no archive ran. The watch's first list drops each of these nodes that
        # no longer has one, which closes its holds.
        busy_nodes = await self._retry_until_stored(self._store.read_busy_nodes)
        self._inventories.copied_versions = dict.fromkeys(busy_nodes, _NO_VERSION)

        await self._check_clock()
        async with asyncio.TaskGroup() as tasks:
            # The histories come first. Their oldest entries lack hardware IDs, and get them from the inventories.
            for watch in self._all_watches:
                tasks.create_task(watch.run())
                self.watches.append(watch)
                await watch.synced.wait()
            await self._prune_regularly()

    async def find_lagging_nodes(self) -> list[str]:
        """Returns the nodes whose present history is still not copied after a short wait."""
        present_versions = {}
        async for history in self._client.items(kinds.HISTORIES, metadata_only=True):
            present_versions[history["metadata"]["name"]] = version_of(history)

        deadline = self.clock.monotonic() + _CATCH_UP_SECONDS
        while True:
            copied = self._histories.copied_versions
            lagging = [node for node, version in present_versions.items() if copied.get(node, _NO_VERSION) < version]
            if not lagging or self.clock.monotonic() >= deadline:
                return lagging
            await self.clock.sleep(_CATCH_UP_POLL_SECONDS)

    async def _prune_regularly(self) -> None:
        interval = min(_PRUNE_INTERVAL_SECONDS, self._retention.total_seconds() / 2)
        while True:
            now = self.clock.agreed_now()
            if now:
                await self._apply_retention(now)
            await self.clock.sleep(interval)
            await self._check_clock()

    async def _check_clock(self) -> None:
        await retry_until_done("reading the API server's time")(self.clock.check)

    async def _apply_retention(self, now: datetime) -> None:
        cutoff = now - self._retention
        if await self._retry_until_stored(partial(self._store.move_horizon_back, cutoff, now)):
            log.warning("holds that are within the retention were pruned earlier; copying what the nodes still have")
            await retry_until_done("listing devicehistories")(self._copy_histories_again)
        while await self._retry_until_stored(partial(self._store.prune, cutoff)):
            pass

    async def _copy_histories_again(self) -> None:
        async for page in self._client.pages(kinds.HISTORIES, parameters={"limit": str(_LIST_PAGE_SIZE)}):
            for history in page["items"]:
                await self._copy_object(self._write_history, history["metadata"]["name"], history)

    async def _retry_until_stored(self, operation: Callable[[], T]) -> T:
        """Runs a call of the store in a thread, and repeats it for as long as the database is unavailable."""

        def record_failure(state: tenacity.RetryCallState) -> None:
            assert state.outcome is not None
            message = str(state.outcome.exception())
            self._error_by_operation[operation] = message
            is_power_of_two = state.attempt_number.bit_count() == 1  # A long outage then leaves only a few lines.
            if is_power_of_two:
                log.warning("%s (attempt %d)", message, state.attempt_number)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(StoreError),
            wait=tenacity.wait_exponential(multiplier=0.1, max=3),
            before_sleep=record_failure,
            sleep=self.clock.sleep,
        )
        try:
            return await retrying(asyncio.to_thread, operation)
        finally:
            self._error_by_operation.pop(operation, None)

    async def _copy_object(self, write: Callable[[str, Json | None], CopyResult], node: str, obj: Json | None) -> None:
        """Writes one version of an object. One that cannot be parsed or stored is skipped, since no retry can help."""
        try:
            result = await self._retry_until_stored(partial(write, node, obj))
        except PARSE_ERRORS:
            self.counts["unreadable"] += 1
            log.exception("cannot read an object of %s", node)
            return

        self.counts.update(holds=result.holds, changes=result.changes)
        lapse = result.lapse
        if lapse and lapse.since:  # One without a start is, as a rule, only the time before the node's history began.
            self.counts["gaps"] += 1
            since, until = format_time(lapse.since), format_time(lapse.until)
            log.warning("holds of %s that ended from %s to %s may be missing", lapse.node, since, until)

    # These two run in a worker thread, so parsing a large object does not block the event loop either.

    def _write_history(self, node: str, obj: Json | None) -> CopyResult:
        if not obj:  # The archive keeps what a deleted history had.
            return CopyResult()
        return self._store.copy_history(DeviceHistory.model_validate(obj))

    def _write_inventory(self, node: str, obj: Json | None) -> CopyResult:
        if not obj:
            self.unready_reasons.pop(node, None)
            return self._store.close_running(node, self.clock.now())

        inventory = DeviceInventory.model_validate(obj | {"spec": {}})  # Only the status is copied.
        unready_reason = inventory.status.unready_reason
        if unready_reason:
            self.unready_reasons[node] = unready_reason
        else:
            self.unready_reasons.pop(node, None)
        return self._store.copy_inventory(inventory, self.clock.now())
