"""Keeps a local picture of one kind in step with the API server: a paged list, then a watch, for ever."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import aclosing, suppress
from typing import Generic, Protocol, TypeVar

from devledger.api.model import Json
from devledger.cluster.client import PAGE_SIZE, Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import Kind
from devledger.cluster.retry import until_done

log = logging.getLogger(__name__)

T = TypeVar("T")
_ABSENT_API_SECONDS = 600

SERVER_AWAY = (0, 502, 503)
"""After these it may return with its storage restored, and a watch from a version yet to come would stay silent."""
UNREADABLE = (ValueError, LookupError, TypeError)
"""What parsing an odd object raises."""


def key_of(obj: Json) -> str:
    metadata = obj["metadata"]
    return f"{metadata['namespace']}/{metadata['name']}" if "namespace" in metadata else str(metadata["name"])


def version_of(obj: Json) -> int:
    return int(obj["metadata"]["resourceVersion"])


def stuck_after(silence: float) -> float:
    """The seconds in which a watch has ample time to notice its own silence and to start again."""
    return 2 * silence + 60


class Store(Protocol):
    def put(self, key: str, obj: Json) -> None:
        """It may raise one of `UNREADABLE`. After a restore, `obj` may have a lower version than the last."""

    def drop(self, key: str, last: Json | None) -> None:
        """`last` is the object's final state, unless it went while nobody watched."""

    def keys(self) -> Collection[str]: ...


class Cache(Generic[T]):
    """A store of parsed values. `changed` gets the key, the old value and the new one, only where they differ."""

    def __init__(self, parse: Callable[[Json], T], changed: Callable[[str, T | None, T | None], object]) -> None:
        self.items: dict[str, T] = {}
        self._parse = parse
        self._changed = changed

    def put(self, key: str, obj: Json) -> None:
        old, new = self.items.get(key), self._parse(obj)
        if old != new:
            self.items[key] = new
            self._changed(key, old, new)

    def drop(self, key: str, last: Json | None) -> None:
        if key in self.items:
            self._changed(key, self.items.pop(key), None)

    def keys(self) -> Collection[str]:
        return self.items.keys()


class Watch:
    """Whoever makes one runs `run` as a task and ends it by cancelling."""

    def __init__(
        self,
        client: Client,
        kind: Kind,
        store: Store,
        *,
        silence: float,
        namespace: str | None = None,
        fields: str | None = None,
        labels: str | None = None,
        optional: bool = False,
        on_listed: Callable[[], object] = lambda: None,
        page_size: int = PAGE_SIZE,
        settled: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Nothing more is read until `settled` returns, so a slow store holds one page or one object at most."""
        self.kind = kind
        self.synced = asyncio.Event()
        """Set once the first list is complete, or an `optional` kind has proved absent."""
        self.known = asyncio.Event()
        """Set then too, and also once an `optional` kind has proved forbidden."""
        self.connected = False
        """False while the picture may be stale."""
        self.since = time.monotonic()
        """When `connected` last changed."""
        self.refusal: str | None = None
        """The API server's words, while its last answer was that this identity may not watch."""
        self._client = client
        self._store = store
        self._silence = silence
        self._namespace = namespace
        self._fields = fields
        self._labels = labels
        self._optional = optional
        self._on_listed = on_listed
        self._paging = {"limit": str(page_size)}
        self._settled = settled
        self._version: str | None = None
        self._hurried = asyncio.Event()
        self._answered = asyncio.Event()
        self._told_to_wait = False
        self._active_at = time.monotonic()

    @property
    def stuck(self) -> bool:
        """Neither news nor a new attempt for too long. An API server that is away does not count."""
        return time.monotonic() - self._active_at > stuck_after(self._silence)

    async def reconnect(self, seconds: float) -> None:
        """Cuts short the pause between two attempts, and waits at most that long for the outcome of the next."""
        if not self.connected and not self._told_to_wait:
            self._answered.clear()
            self._hurried.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._answered.wait()

    async def run(self) -> None:
        while True:
            await until_done(f"watching {self.kind.plural}").copy(sleep=self._pause)(self._follow)

    async def _pause(self, seconds: float) -> None:
        self._hurried.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._hurried.wait()

    async def _follow(self) -> None:
        started = self._active_at = time.monotonic()
        try:
            if self._version is None:
                await self._list()
            await self._watch()
        except ApiError as error:
            outage = error.status in SERVER_AWAY and not self.connected  # One broken connection is none.
            self._note(error)
            self._told_to_wait = bool(error.retry_after)
            self._answered.set()
            if outage or error.status in (404, 410, 504):  # The version is too old or too new.
                self._version = None
            if error.status in (403, 404) and self._optional:
                self.known.set()
            if error.status == 404 and self._optional:
                self.synced.set()
                self._active_at += _ABSENT_API_SECONDS
                await asyncio.sleep(_ABSENT_API_SECONDS)
            elif time.monotonic() - started < 1 or error.retry_after:
                raise  # Only failures in quick succession lengthen the wait.
        else:
            await asyncio.sleep(max(0, started + 1 - time.monotonic()))

    def _note(self, error: ApiError | None) -> None:
        if self.connected != (error is None):
            self.connected, self.since = error is None, time.monotonic()
        self.refusal = str(error) if error and error.status in (401, 403) else None

    def _put(self, key: str, obj: Json) -> None:
        try:
            self._store.put(key, obj)
        except UNREADABLE:  # The store keeps what it last knew of this one, and goes on with the others.
            log.exception("cannot read the %s %s", self.kind.kind, key)

    async def _settle(self) -> None:
        if self._settled:
            self._active_at = math.inf  # Waiting for the store is not being stuck.
            await self._settled()
            self._active_at = time.monotonic()

    async def _list(self) -> None:
        unseen = set(self._store.keys())
        pages = self._client.pages(self.kind, self._namespace, self._fields, self._labels, parameters=self._paging)
        async for page in pages:
            self._active_at = time.monotonic()
            for obj in page["items"]:
                key = key_of(obj)
                unseen.discard(key)
                self._put(key, obj)
                await self._settle()
            version = page["metadata"]["resourceVersion"]
        for key in unseen:
            self._store.drop(key, None)
            await self._settle()
        self._version = version
        self._note(None)
        self.synced.set()
        self.known.set()
        self._on_listed()

    async def _watch(self) -> None:
        assert self._version is not None
        stream = self._client.watch(
            self.kind, self._version, self._fields, self._silence, self._labels, self._namespace
        )
        async with aclosing(stream) as events:
            async for change, obj in events:
                self._active_at = time.monotonic()
                self._note(None)
                self._answered.set()
                if change == "DELETED":
                    self._store.drop(key_of(obj), obj)
                elif change != "BOOKMARK":
                    self._put(key_of(obj), obj)
                await self._settle()
                self._version = obj["metadata"]["resourceVersion"]
