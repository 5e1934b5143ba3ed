"""A local copy of the cluster's objects, so that the page can repeat its queries without loading the API server.

The first time that a query reads a kind, the mirror lists it and starts a watch, which runs until the block of
`open_mirror` ends. Queries use the mirror through an ordinary `Reader`, which asks the API server for anything that is
not mirrored.
"""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import orjson

from devledger.api.model import Json
from devledger.cluster import kinds
from devledger.cluster.client import PAGE_SIZE, Client
from devledger.cluster.errors import ApiError, NoAnswerError
from devledger.cluster.watch import Cache, Watch
from devledger.queries.reader import M, Reader
from devledger.runtime.process import unwrap_first_error

_MIRRORED_KINDS = (kinds.INVENTORIES, kinds.HISTORIES, kinds.BINDINGS, kinds.PODS, kinds.CORDONS)
_HISTORIES_PER_PAGE = 50  # A history may have a megabyte.
_WATCH_LIFETIME_SECONDS = 4
"""Each watch is opened again this often. That shows whether the server still answers, and still admits the user."""
_WATCH_IDLE_TIMEOUT_SECONDS = 6
_SILENCE_LIMIT_SECONDS = 9
"""If the server has sent nothing for this long, the page says that it is disconnected."""
_RECONNECT_GRACE_SECONDS = 1
"""A watch may be disconnected for this long before the page warns of it, since watches reconnect routinely."""
_MATCH_NOTHING = "metadata.name=-"


def _compress(obj: Json) -> bytes:
    """Returns the object in the form in which it is kept. A large fleet's histories are gigabytes of plain JSON."""
    obj["metadata"].pop("managedFields", None)
    return zlib.compress(orjson.dumps(obj), level=1)


async def decompress(compressed: bytes) -> Json:
    await asyncio.sleep(0)  # A query of thousands of nodes must not hold up the watches and the other requests.
    obj: Json = orjson.loads(zlib.decompress(compressed))
    return obj


class WatchedKind(NamedTuple):
    watch: Watch
    cache: Cache[bytes]
    """The compressed objects by key. It is complete once the watch is synced."""


def _find_cause_of_staleness(watch: Watch) -> ApiError | None:
    if watch.refusal:
        return watch.error
    if watch.error and time.monotonic() - watch.connection_changed_at > _RECONNECT_GRACE_SECONDS:
        return watch.error
    if time.time() - watch.heard_at > _SILENCE_LIMIT_SECONDS:
        return _build_silence_error()
    return None


def _build_silence_error() -> NoAnswerError:
    return NoAnswerError(f"The API server has sent nothing for more than {_SILENCE_LIMIT_SECONDS} seconds.")


class Mirror:
    """The watches and their caches, one for each kind and namespace that has been read."""

    def __init__(self, client: Client, tasks: asyncio.TaskGroup) -> None:
        self.client = client
        self.revision = 0
        """A counter that rises with each change of an object."""
        self._changed_nodes: set[str] = set()
        self._tasks = tasks
        self._started_tasks: list[asyncio.Task[None]] = []
        self._watches: dict[tuple[kinds.Kind, str | None], WatchedKind] = {}

    def create_reader(self) -> Reader:
        return _MirrorReader(self)

    def take_changed_nodes(self) -> set[str]:
        """Returns the nodes whose inventories have changed since the last call."""
        changed_nodes = self._changed_nodes
        self._changed_nodes = set()
        return changed_nodes

    def find_watch_error(self) -> ApiError | None:
        """Returns why the mirror may be out of date, or None if all watches work."""
        for watch, _ in self._watches.values():
            if error := _find_cause_of_staleness(watch):
                return error
        return None

    async def watch_kind(self, kind: kinds.Kind, namespace: str | None = None) -> WatchedKind:
        """Returns without waiting for the list. The first call for a kind raises the errors that a list would raise."""
        if (kind, namespace) not in self._watches:
            await self._check_access(kind, namespace)
            if (kind, namespace) not in self._watches:  # Another request may have started the watch meanwhile.
                self._start_watch(kind, namespace)
        return self._watches[kind, namespace]

    async def read_objects(self, kind: kinds.Kind, namespace: str | None = None) -> dict[str, bytes] | None:
        """Returns the compressed objects by key, or None if the kind is not mirrored or its watch is refused."""
        if kind not in _MIRRORED_KINDS:
            return None
        watch, cache = await self.watch_kind(kind, namespace)
        await watch.synced.wait()
        return None if watch.refusal else cache.items

    def start_task(self, work: Coroutine[None, None, None]) -> None:
        """Runs the work until the mirror is closed."""
        self._started_tasks.append(self._tasks.create_task(work))

    def stop_tasks(self) -> None:
        for task in self._started_tasks:
            task.cancel()

    async def _check_access(self, kind: kinds.Kind, namespace: str | None) -> None:
        """Makes a list request that matches nothing. It raises at once where a watch would retry for ever."""
        try:
            async with asyncio.timeout(_SILENCE_LIMIT_SECONDS):
                async for _ in Reader(self.client).items(kind, namespace, _MATCH_NOTHING):
                    pass
        except TimeoutError:
            raise _build_silence_error() from None

    def _start_watch(self, kind: kinds.Kind, namespace: str | None) -> None:
        cache = Cache(_compress, partial(self._record_change, kind))
        client = self.client.with_watch_lifetime(_WATCH_LIFETIME_SECONDS)
        page_size = _HISTORIES_PER_PAGE if kind == kinds.HISTORIES else PAGE_SIZE
        watch = Watch(
            client, kind, cache, idle_timeout=_WATCH_IDLE_TIMEOUT_SECONDS, namespace=namespace, page_size=page_size
        )
        self._watches[kind, namespace] = WatchedKind(watch, cache)
        self.start_task(watch.run())

    def _record_change(self, kind: kinds.Kind, key: str, _old: bytes | None, _new: bytes | None) -> None:
        self.revision += 1
        if kind == kinds.INVENTORIES:
            self._changed_nodes.add(key)  # An inventory has its node's name.


@asynccontextmanager
async def open_mirror(client: Client) -> AsyncIterator[Mirror]:
    """Yields a mirror, and stops its watches when the block ends."""
    try:
        async with asyncio.TaskGroup() as tasks:
            mirror = Mirror(client, tasks)
            yield mirror
            mirror.stop_tasks()
    except ExceptionGroup as errors:
        raise unwrap_first_error(errors) from None


class _MirrorReader(Reader):
    """Reads from the mirror where it can, and from the API server otherwise."""

    def __init__(self, mirror: Mirror) -> None:
        super().__init__(mirror.client)
        self._mirror = mirror

    async def get(self, model: type[M], kind: kinds.Kind, name: str, namespace: str | None = None) -> M | None:
        objects = None if namespace else await self._mirror.read_objects(kind)
        if objects is None:
            return await super().get(model, kind, name, namespace)
        if name not in objects:
            return None
        return self.parse(model, kind, await decompress(objects[name]))

    async def items(
        self, kind: kinds.Kind, namespace: str | None = None, fields: str | None = None
    ) -> AsyncIterator[Json]:
        # Only the API server can evaluate a field selector.
        objects = None if fields else await self._mirror.read_objects(kind, namespace)
        if objects is None:
            async for item in super().items(kind, namespace, fields):
                yield item
        else:
            for _, compressed in sorted(objects.items()):
                yield await decompress(compressed)
