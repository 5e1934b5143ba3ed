"""A local copy of the cluster's objects, so that the page can repeat its queries without loading the API server.

The first time that a query reads a kind, the mirror lists it and starts a watch, which runs until the block of
`open_mirror` ends. Queries use the mirror through an ordinary `Reader`, which asks the API server for anything that is
not mirrored.
"""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import orjson

from devledger.api.model import Json
from devledger.cluster import kinds
from devledger.cluster.client import Client
from devledger.cluster.errors import ForbiddenError, NoAnswerError
from devledger.cluster.watch import Cache, Watch
from devledger.queries.reader import M, Reader
from devledger.runtime.process import unwrap_first_error

_MIRRORED_KINDS = (kinds.INVENTORIES, kinds.HISTORIES, kinds.BINDINGS, kinds.PODS)
_WATCH_IDLE_TIMEOUT_SECONDS = 120
_WATCH_LIFETIME_SECONDS = 30
"""Each watch is opened again this often, so that a user whose role is revoked stops receiving objects."""
_RECONNECT_GRACE_SECONDS = 1
"""A watch may be disconnected for this long before the page warns of it, since watches reconnect routinely."""
_MATCH_NOTHING = "metadata.name=-"


def _compress(obj: Json) -> bytes:
    """Returns the object in the form in which it is kept. A large fleet's histories are gigabytes of plain JSON."""
    obj["metadata"].pop("managedFields", None)
    return zlib.compress(orjson.dumps(obj), level=1)


async def _decompress(compressed: bytes) -> Json:
    await asyncio.sleep(0)  # A query of thousands of nodes must not hold up the watches and the other requests.
    obj: Json = orjson.loads(zlib.decompress(compressed))
    return obj


class Mirror:
    """The watches and their caches, one for each kind and namespace that has been read."""

    def __init__(self, client: Client, tasks: asyncio.TaskGroup) -> None:
        self.client = client
        self.revision = 0
        """A counter that rises with each change of an object."""
        self._changed_nodes: set[str] = set()
        self._tasks = tasks
        self._watch_tasks: list[asyncio.Task[None]] = []
        self._watches: dict[tuple[kinds.Kind, str | None], tuple[Watch, Cache[bytes]]] = {}

    def create_reader(self) -> Reader:
        return _MirrorReader(self)

    def take_changed_nodes(self) -> set[str]:
        """Returns the nodes whose inventories have changed since the last call."""
        changed_nodes = self._changed_nodes
        self._changed_nodes = set()
        return changed_nodes

    def find_watch_error(self) -> Exception | None:
        """Returns why the mirror may be out of date, or None if all watches work."""
        for watch, _ in self._watches.values():
            if watch.refusal:
                return ForbiddenError(watch.refusal)
            if watch.synced.is_set() and not watch.connected:
                disconnected_seconds = time.monotonic() - watch.connection_changed_at
                if disconnected_seconds > _RECONNECT_GRACE_SECONDS:
                    return NoAnswerError(f"The watch of {watch.kind.plural} has lost its connection.")
        return None

    async def read_objects(self, kind: kinds.Kind, namespace: str | None = None) -> dict[str, bytes] | None:
        """Returns the compressed objects by key, or None if the kind is not mirrored or its watch is refused.

        The first call for a kind raises the errors that a list would raise.
        """
        if kind not in _MIRRORED_KINDS:
            return None
        if (kind, namespace) not in self._watches:
            await self._check_access(kind, namespace)
            if (kind, namespace) not in self._watches:  # Another request may have started the watch meanwhile.
                self._start_watch(kind, namespace)
        watch, cache = self._watches[kind, namespace]
        await watch.synced.wait()
        return None if watch.refusal else cache.items

    def stop_watches(self) -> None:
        for task in self._watch_tasks:
            task.cancel()

    async def _check_access(self, kind: kinds.Kind, namespace: str | None) -> None:
        """Makes a list request that matches nothing. It raises at once where a watch would retry for ever."""
        async for _ in Reader(self.client).items(kind, namespace, _MATCH_NOTHING):
            pass

    def _start_watch(self, kind: kinds.Kind, namespace: str | None) -> None:
        cache = Cache(_compress, partial(self._record_change, kind))
        client = self.client.with_watch_lifetime(_WATCH_LIFETIME_SECONDS)
        watch = Watch(client, kind, cache, idle_timeout=_WATCH_IDLE_TIMEOUT_SECONDS, namespace=namespace)
        self._watches[kind, namespace] = watch, cache
        self._watch_tasks.append(self._tasks.create_task(watch.run()))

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
            mirror.stop_watches()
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
        return self.parse(model, kind, await _decompress(objects[name]))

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
                yield await _decompress(compressed)
