"""The pods that placement has to know of: pinned ones that have not started, and their rivals."""

import asyncio
import time
from collections.abc import Callable

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.kinds import PODS
from devledger.cluster.watch import Cache, Watch, version_of
from devledger.runtime.process import wait

PENDING = "status.phase=Pending"
_IDLE_SECONDS = 120


class PinnedPods:
    def __init__(self, client: Client, changed: Callable[[], None]) -> None:
        self.by_uid: dict[str, Pod] = {}
        self._client = client
        self._changed = changed
        self._arrival: dict[str, int] = {}

    def put(self, obj: Json) -> None:
        uid = obj["metadata"]["uid"]
        if obj.get("status", {}).get("phase", "Pending") != "Pending" or "deletionTimestamp" in obj["metadata"]:
            self.drop(uid)
        elif uid not in self.by_uid or int(self.by_uid[uid].resource_version) < version_of(obj):
            self.by_uid[uid] = Pod.model_validate(obj)
            self._arrival.setdefault(uid, version_of(obj))
            self._changed()

    def drop(self, uid: str) -> None:
        if self.by_uid.pop(uid, None):
            del self._arrival[uid]
            self._changed()

    def oldest_first(self) -> list[Pod]:
        """A creation time has whole seconds only. Within one, the version at which a pod was first seen decides."""
        return sorted(self.by_uid.values(), key=lambda pod: (pod.created_at, self._arrival[pod.uid]))

    async def list_again(self) -> None:
        unseen = set(self.by_uid)
        async for obj in self._client.items(PODS, labels=names.PINNED_LABEL, fields=PENDING):
            unseen.discard(obj["metadata"]["uid"])
            self.put(obj)
        for uid in unseen:
            self.drop(uid)

    async def read_again(self, pod: Pod) -> None:
        obj = await self._client.get(PODS, pod.name, pod.namespace)
        if obj and obj["metadata"]["uid"] == pod.uid:
            self.put(obj)
        else:
            self.drop(pod.uid)


def _rival(obj: Json) -> Pod | None:
    pod = Pod.model_validate(obj)
    if pod.gates or pod.deleted_at or not pod.resources:
        return None
    return pod.replace(annotations={}, labels={}, conditions=[], statuses=[], init_statuses=[], resource_version="")


class Rivals:
    """Pods on their way to a device. Every pod passes through this watch, so it runs only while pins need it.

    `run` owns the watch's task, and ends when it is cancelled.
    """

    def __init__(self, client: Client, silence: float, changed: Callable[[], None]) -> None:
        self._client = client
        self._silence = silence
        self._changed = changed
        self._cache = Cache(_rival, lambda *_: changed())
        self._watch: Watch | None = None
        self._needed = asyncio.Event()
        self._needed_at = 0.0

    def pods(self) -> list[Pod] | None:
        """None until they are known."""
        self._needed_at = time.monotonic()
        self._needed.set()
        return list(filter(None, self._cache.items.values())) if self._watch and self._watch.connected else None

    async def run(self) -> None:
        while True:
            await wait(self._needed, None)
            self._watch = Watch(
                self._client, PODS, self._cache, silence=self._silence, fields=PENDING, on_listed=self._changed
            )
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(self._watch.run())
                while (left := self._needed_at + _IDLE_SECONDS - time.monotonic()) > 0:  # noqa: ASYNC110
                    await asyncio.sleep(left)
                self._needed.clear()
                self._watch = None
                watching.cancel()
            self._cache.items.clear()
