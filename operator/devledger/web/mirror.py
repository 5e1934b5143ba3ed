"""A `Reader` that lists a kind once and then watches it, so that a query may be asked again freely.

A kind is followed from the first time that a query reads it, until the block of `mirrored` ends.
"""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import orjson

from devledger.api.model import Json
from devledger.cluster import kinds
from devledger.cluster.client import Client
from devledger.cluster.errors import ForbiddenError, NoAnswerError
from devledger.cluster.watch import Cache, Watch
from devledger.queries.reader import M, Reader
from devledger.runtime.process import unwrap_first_error

_FOLLOWED = (kinds.INVENTORIES, kinds.HISTORIES, kinds.BINDINGS, kinds.PODS)
_SILENCE_SECONDS = 120
_BLIP_SECONDS = 1


def _pack(obj: Json) -> bytes:
    """Compressed, since a large fleet's histories are gigabytes of JSON."""
    obj["metadata"].pop("managedFields", None)
    return zlib.compress(orjson.dumps(obj), 1)


async def _unpack(packed: bytes) -> Json:
    await asyncio.sleep(0)  # A query of thousands of nodes must not hold up the watches and the other requests.
    obj: Json = orjson.loads(zlib.decompress(packed))
    return obj


class Mirror:
    def __init__(self, client: Client, tasks: asyncio.TaskGroup) -> None:
        self.client = client
        self.revision = 0
        """Rises with each change of an object."""
        self.changed_nodes: set[str] = set()
        """Those whose inventories have changed since a reader last emptied it."""
        self.watching: list[asyncio.Task[None]] = []
        self._tasks = tasks
        self._followed: dict[tuple[kinds.Kind, str | None], tuple[Watch, Cache[bytes]]] = {}

    def reader(self) -> Reader:
        return _Mirrored(self)

    def trouble(self) -> Exception | None:
        """Why it may be out of date."""
        for watch, _ in self._followed.values():
            if watch.refusal:
                return ForbiddenError(watch.refusal)
            if (
                watch.synced.is_set()
                and not watch.connected
                and time.monotonic() - watch.connection_changed_at > _BLIP_SECONDS
            ):
                return NoAnswerError(f"The watch of {watch.kind.plural} has broken off.")
        return None

    async def objects(self, kind: kinds.Kind, namespace: str | None = None) -> dict[str, bytes] | None:
        """None for what is not followed, or no longer may be. It raises what a list would."""
        if kind not in _FOLLOWED:
            return None
        if (kind, namespace) not in self._followed:
            # A watch would try for ever, where a list that finds nothing says at once what is wrong.
            async for _ in Reader(self.client).items(kind, namespace, "metadata.name=-"):
                pass
        if (kind, namespace) not in self._followed:
            cache = Cache(_pack, self._noting(kind))
            watch = Watch(self.client, kind, cache, silence=_SILENCE_SECONDS, namespace=namespace)
            self._followed[kind, namespace] = watch, cache
            self.watching.append(self._tasks.create_task(watch.run()))
        watch, cache = self._followed[kind, namespace]
        await watch.synced.wait()
        return None if watch.refusal else cache.items

    def _noting(self, kind: kinds.Kind) -> Callable[..., None]:
        def note(key: str, *_: object) -> None:
            self.revision += 1
            if kind == kinds.INVENTORIES:
                self.changed_nodes.add(key)

        return note


@asynccontextmanager
async def mirrored(client: Client) -> AsyncIterator[Mirror]:
    try:
        async with asyncio.TaskGroup() as tasks:
            yield (mirror := Mirror(client, tasks))
            for watch in mirror.watching:
                watch.cancel()
    except ExceptionGroup as errors:
        raise unwrap_first_error(errors) from None


class _Mirrored(Reader):
    def __init__(self, mirror: Mirror) -> None:
        super().__init__(mirror.client)
        self._mirror = mirror

    async def get(self, model: type[M], kind: kinds.Kind, name: str, namespace: str | None = None) -> M | None:
        if namespace or (objects := await self._mirror.objects(kind)) is None:
            return await super().get(model, kind, name, namespace)
        return self.parse(model, kind, await _unpack(objects[name])) if name in objects else None

    async def items(
        self, kind: kinds.Kind, namespace: str | None = None, fields: str | None = None
    ) -> AsyncIterator[Json]:
        if fields or (objects := await self._mirror.objects(kind, namespace)) is None:
            async for item in super().items(kind, namespace, fields):
                yield item
        else:
            for _, packed in sorted(objects.items()):
                yield await _unpack(packed)
