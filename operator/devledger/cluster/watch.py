"""Keeps a local store of one kind in step with the API server, like client-go's reflector.

A `Watch` lists the objects page by page, and then watches from the list's resourceVersion. When a stream ends, it
resumes from the last version that it saw. It lists again if the server cannot resume from there, and after an outage:
the server may have come back with etcd restored from a backup, and a watch from a version that is now in its future
would stay silent.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import Generic, NamedTuple, Protocol, TypeVar

from devledger.api import names
from devledger.api.model import Json
from devledger.cluster.client import PAGE_SIZE, Client
from devledger.cluster.errors import (
    ApiError,
    ExpiredError,
    ForbiddenError,
    NotFoundError,
    ServerTimeoutError,
    ServerUnavailableError,
    UnauthorizedError,
)
from devledger.cluster.kinds import Kind
from devledger.cluster.retry import retry_until_done

log = logging.getLogger(__name__)

T = TypeVar("T")
_ABSENT_API_SECONDS = 600
"""How long to wait before looking again for an optional kind of Kubernetes that the cluster does not serve.

Only an upgrade of the cluster adds such a kind. One of devledger's own kinds can be applied at any moment.
"""
_SHORTEST_ATTEMPT_SECONDS = 1

PARSE_ERRORS = (ValueError, LookupError, TypeError)
"""The errors that parsing a malformed object raises."""


def key_of(obj: Json) -> str:
    """Returns an object's key in a store: `namespace/name`, or only the name for a cluster-scoped object."""
    metadata = obj["metadata"]
    if "namespace" in metadata:
        return f"{metadata['namespace']}/{metadata['name']}"
    return str(metadata["name"])


def version_of(obj: Json) -> int:
    return int(obj["metadata"]["resourceVersion"])


def seconds_until_stuck(idle_timeout: float) -> float:
    """Returns how long a watch may be inactive. That is ample time to reach its idle timeout and to reconnect."""
    return 2 * idle_timeout + 60


class Position(NamedTuple):
    """How far a watch has got."""

    version: int
    time: datetime
    """When it received that resourceVersion."""


class Store(Protocol):
    """Where a Watch delivers objects."""

    def put(self, key: str, obj: Json) -> None:
        """Adds or updates an object, and may raise one of `PARSE_ERRORS`.

        After etcd was restored, `obj` may have a lower resourceVersion than the stored one.
        """

    def drop(self, key: str, last: Json | None) -> None:
        """Removes an object. `last` is its final state, or None if it was deleted while no watch was connected."""

    def keys(self) -> Collection[str]:
        """Returns the stored keys. After a list, the Watch drops those that the server no longer has."""


class Cache(Generic[T]):
    """A Store that keeps each object as `parse` returns it.

    It calls `changed` with the key, the old value and the new one, but only if they differ. None stands for no object.
    """

    def __init__(self, parse: Callable[[Json], T], changed: Callable[[str, T | None, T | None], object]) -> None:
        self.items: dict[str, T] = {}
        self._parse = parse
        self._changed = changed

    def put(self, key: str, obj: Json) -> None:
        old = self.items.get(key)
        new = self._parse(obj)
        if old != new:
            self.items[key] = new
            self._changed(key, old, new)

    def drop(self, key: str, last: Json | None) -> None:
        if key in self.items:
            old = self.items.pop(key)
            self._changed(key, old, None)

    def keys(self) -> Collection[str]:
        return self.items.keys()


class Watch:
    """Feeds a Store. Its owner starts `run` as a task, and ends it by cancelling that task."""

    def __init__(
        self,
        client: Client,
        kind: Kind,
        store: Store,
        *,
        idle_timeout: float,
        namespace: str | None = None,
        fields: str | None = None,
        labels: str | None = None,
        optional: bool = False,
        on_listed: Callable[[], object] = lambda: None,
        page_size: int = PAGE_SIZE,
        settled: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Sets the watch up, without sending a request.

        Args:
            idle_timeout: After this many seconds without data, the stream is opened again.
            optional: The cluster may not serve the kind, or the role may not allow it.
            on_listed: Is called after each complete list.
            settled: Is awaited after each object, so that no more than one page piles up before a slow store.
        """
        self.kind = kind
        self.synced = asyncio.Event()
        """Set once the first list is complete, or the cluster turns out not to serve an `optional` kind."""
        self.synced_or_forbidden = asyncio.Event()
        """Set together with `synced`, and also once an `optional` kind turns out to be forbidden."""
        self.absent = asyncio.Event()
        """Set once the cluster turns out not to serve an `optional` kind."""
        self.listed = asyncio.Event()
        """Set after each list. The one task that waits for it clears it."""
        self.list_count = 0
        self.broken_at: Position | None = None
        """Where the watch first failed to resume, and so may have skipped events. Whoever recovers them clears it."""
        self.connected = False
        """False while the store may be stale."""
        self.connection_changed_at = time.monotonic()
        """When `connected` last changed."""
        self.refusal: str | None = None
        """The server's message, if its last answer was that this identity may not watch the kind."""
        self.error: ApiError | None = None
        """Why the last attempt failed. It is None again once the watch is connected."""
        self.heard_at = time.time()
        """When the server last sent a page or an event, or accepted the watch. Unlike the monotonic clock, the wall
        clock also runs while the machine sleeps."""
        self._client = client
        self._store = store
        self._idle_timeout = idle_timeout
        self._namespace = namespace
        self._fields = fields
        self._labels = labels
        self._optional = optional
        self._on_listed = on_listed
        self._page_query = {"limit": str(page_size)}
        self._store_settled = settled
        self._resume_version: str | None = None
        """The resourceVersion to watch from, or None if a list is due."""
        self._version_received_at = datetime.now(UTC)
        self._retry_now = asyncio.Event()
        self._attempt_answered = asyncio.Event()
        self._server_asked_to_wait = False
        self._active_at = time.monotonic()

    @property
    def version(self) -> int | None:
        """The resourceVersion up to which the store has every change, or None while a list is due."""
        return int(self._resume_version) if self._resume_version else None

    @property
    def is_stuck(self) -> bool:
        """Whether there has been neither an event nor a new attempt for too long.

        An outage of the API server does not make a watch stuck, because failed attempts count as activity.
        """
        return time.monotonic() - self._active_at > seconds_until_stuck(self._idle_timeout)

    async def reconnect(self, seconds: float) -> None:
        """Cuts the backoff short, and waits at most `seconds` for the outcome of the next attempt."""
        if self.connected or self._server_asked_to_wait:
            return
        self._attempt_answered.clear()
        self._retry_now.set()
        await _wait_at_most(self._attempt_answered, seconds)

    async def run(self) -> None:
        while True:
            retrying = retry_until_done(f"watching {self.kind.plural}").copy(sleep=self._back_off)
            await retrying(self._list_and_watch)

    async def _back_off(self, seconds: float) -> None:
        """Sleeps between two attempts, unless `reconnect` interrupts it."""
        self._retry_now.clear()
        await _wait_at_most(self._retry_now, seconds)

    async def _list_and_watch(self) -> None:
        """Makes one attempt. Raising makes `run` back off further, and returning resets the backoff."""
        started = time.monotonic()
        self._active_at = started
        try:
            if self._resume_version is None:
                await self._list()
            await self._watch()
        except ApiError as error:
            self._record_failure(error)
            is_own_kind = self.kind.api_version == names.API_VERSION
            if self._optional and isinstance(error, NotFoundError) and not is_own_kind:
                self._active_at += _ABSENT_API_SECONDS  # This sleep does not count as being stuck.
                await asyncio.sleep(_ABSENT_API_SECONDS)
                return
            failed_at_once = time.monotonic() - started < _SHORTEST_ATTEMPT_SECONDS
            if failed_at_once or error.retry_after:
                raise
        else:
            # A server that ends each stream at once must not cause a busy loop.
            await asyncio.sleep(max(0, started + _SHORTEST_ATTEMPT_SECONDS - time.monotonic()))

    def _record_failure(self, error: ApiError) -> None:
        # One broken connection is no outage, but failing to connect again is.
        is_outage = isinstance(error, ServerUnavailableError) and not self.connected
        # The kind is gone, or the resourceVersion is too old or too new.
        cannot_resume = isinstance(error, (NotFoundError, ExpiredError, ServerTimeoutError))
        if is_outage or cannot_resume:
            if self.version and not self.broken_at:
                self.broken_at = Position(self.version, self._version_received_at)
            self._resume_version = None

        is_denied = isinstance(error, (UnauthorizedError, ForbiddenError))
        self._set_connected(False, refusal=str(error) if is_denied else None)
        self.error = error
        self._server_asked_to_wait = bool(error.retry_after)
        self._attempt_answered.set()
        if self._optional and isinstance(error, (ForbiddenError, NotFoundError)):
            self.synced_or_forbidden.set()
        if self._optional and isinstance(error, NotFoundError):
            self.synced.set()
            self.absent.set()

    def _set_connected(self, connected: bool, refusal: str | None = None) -> None:
        if connected != self.connected:
            self.connected = connected
            self.connection_changed_at = time.monotonic()
        self.refusal = refusal
        self.error = None

    def _put(self, key: str, obj: Json) -> None:
        try:
            self._store.put(key, obj)
        except PARSE_ERRORS:
            # The store keeps its last good version of this object, and the others are still delivered.
            log.exception("cannot read the %s %s", self.kind.kind, key)

    async def _wait_for_store(self) -> None:
        if self._store_settled:
            self._active_at = math.inf  # Waiting for the store does not count as being stuck.
            await self._store_settled()
            self._active_at = time.monotonic()

    async def _list(self) -> None:
        """Replaces the store's content with the server's."""
        unlisted_keys = set(self._store.keys())
        pages = self._client.pages(self.kind, self._namespace, self._fields, self._labels, parameters=self._page_query)
        async for page in pages:
            self._active_at = time.monotonic()
            self.heard_at = time.time()
            for obj in page["items"]:
                key = key_of(obj)
                unlisted_keys.discard(key)
                self._put(key, obj)
                await self._wait_for_store()
            list_version = page["metadata"]["resourceVersion"]
        for key in unlisted_keys:
            self._store.drop(key, None)
            await self._wait_for_store()
        self._advance_to(list_version)
        self.list_count += 1
        self.listed.set()
        self._set_connected(True)
        self.synced.set()
        self.synced_or_forbidden.set()
        self._on_listed()

    async def _watch(self) -> None:
        """Applies events to the store until the stream ends."""
        assert self._resume_version is not None
        stream = self._client.watch(
            self.kind, self._resume_version, self._fields, self._idle_timeout, self._labels, self._namespace
        )
        async with aclosing(stream) as events:
            async for event_type, obj in events:
                self._active_at = time.monotonic()
                self.heard_at = time.time()
                self._set_connected(True)
                self._attempt_answered.set()
                if event_type == "DELETED":
                    self._store.drop(key_of(obj), obj)
                elif event_type != "BOOKMARK":
                    self._put(key_of(obj), obj)
                await self._wait_for_store()
                self._advance_to(obj["metadata"]["resourceVersion"])

    def _advance_to(self, version: str) -> None:
        if version != self._resume_version:
            self._resume_version = version
            self._version_received_at = datetime.now(UTC)


async def _wait_at_most(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
