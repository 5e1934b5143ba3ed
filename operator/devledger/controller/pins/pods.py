"""Caches the pods that the pin scheduler has to know of: pinned pods that have not started, and their rivals."""

import asyncio
from collections.abc import Callable, Collection

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.kinds import PODS
from devledger.cluster.watch import Cache, Watch, key_of, version_of
from devledger.controller.pins.node_capacity import Amounts, compute_pod_requests
from devledger.runtime.clock import Clock
from devledger.runtime.process import wait_and_clear

_PENDING_SELECTOR = "status.phase=Pending"
"""To a watch with this selector, a pod that starts looks deleted."""

_RIVALS_IDLE_SECONDS = 120


class PinnedPods:
    """The pinned pods that are Pending.

    This is the `Store` of its own `watch`, which the owner of the object must run. A key is `NAMESPACE/NAME`.
    """

    def __init__(self, client: Client, idle_timeout: float) -> None:
        self.by_uid: dict[str, Pod] = {}
        self.requests_by_uid: dict[str, Amounts] = {}
        """The CPU and memory that each pod requests, which the `Pod` model leaves out."""
        self.round_due = asyncio.Event()
        """Set when something has changed that may affect where the pods go."""
        self.watch = Watch(
            client, PODS, self, idle_timeout=idle_timeout, fields=_PENDING_SELECTOR, labels=names.PINNED_LABEL
        )
        self._client = client
        self._uids_by_key: dict[str, str] = {}
        self._first_versions: dict[str, int] = {}
        """By UID, the resourceVersion at which each pod was first seen."""
        self._stale_uids: set[str] = set()
        """The pods that are to be read from the API server again."""

    def notify_change(self) -> None:
        """Reports a change elsewhere in the cluster. It makes a round due only if a pod is waiting."""
        if self.by_uid:
            self.round_due.set()

    def put(self, key: str, obj: Json) -> None:
        cached = self.by_uid.get(self._uids_by_key.get(key, ""))
        if cached is None or int(cached.resource_version) < version_of(obj):
            self._replace(key, obj)
        elif int(cached.resource_version) > version_of(obj):
            # Either the watch lags behind a write, or the API server was restored from a backup. Only a read can tell.
            self._stale_uids.add(cached.uid)
            self.round_due.set()

    def drop(self, key: str, last: Json | None) -> None:
        if last is None or last["metadata"]["uid"] == self._uids_by_key.get(key):
            self._replace(key, None)

    def keys(self) -> Collection[str]:
        return self._uids_by_key.keys()

    def record_write(self, response: Json) -> None:
        """Stores the API server's response to a write, unless the watch has seen the pod start or go meanwhile."""
        if response["metadata"]["uid"] in self.by_uid:
            self.put(key_of(response), response)

    def list_in_queue_order(self) -> list[Pod]:
        """Returns the pods by priority, then oldest first.

        A creation time has only whole seconds, so within one second the order in which they were seen decides.
        """
        pods = self.by_uid.values()
        return sorted(pods, key=lambda pod: (-pod.priority, pod.created_at, self._first_versions[pod.uid]))

    async def reread(self, pod: Pod) -> None:
        """Reads the pod from the API server, and replaces or drops the cached one."""
        obj = await self._client.get(PODS, pod.name, pod.namespace)
        self._stale_uids.discard(pod.uid)
        if self.by_uid.get(pod.uid) is not pod:
            return  # The watch has brought news during the request.
        if obj and obj["metadata"]["uid"] != pod.uid:
            obj = None  # Another pod has taken the name.
        self._replace(f"{pod.namespace}/{pod.name}", obj)

    async def reread_stale(self) -> None:
        self._stale_uids &= self.by_uid.keys()
        stale_pods = [self.by_uid[uid] for uid in self._stale_uids]
        for pod in stale_pods:
            await self.reread(pod)

    def _replace(self, key: str, obj: Json | None) -> None:
        # Parsing comes first, so that an unreadable object leaves the cache as it was.
        pod = Pod.model_validate(obj) if obj else None

        old_uid = self._uids_by_key.pop(key, "")
        old_pod = self.by_uid.pop(old_uid, None)
        old_first_version = self._first_versions.pop(old_uid, 0)
        self.requests_by_uid.pop(old_uid, None)

        if obj and pod and pod.phase == "Pending" and not pod.deleted_at:
            self.requests_by_uid[pod.uid] = compute_pod_requests(obj)
            self._uids_by_key[key] = pod.uid
            self.by_uid[pod.uid] = pod
            self._first_versions[pod.uid] = old_first_version if pod.uid == old_uid else int(pod.resource_version)
        if pod != old_pod:
            self.round_due.set()


class Rivals:
    """The pods that are on their way to a device, and so might take one that is reserved for a pinned pod.

    Every pod of the cluster passes through the watch on Pending pods. So the watch starts only when `list_pods` is
    called, and stops when that has not been called for a while.
    """

    def __init__(
        self, client: Client, idle_timeout: float, on_change: Callable[[], None], clock: Clock | None = None
    ) -> None:
        self._client = client
        self._idle_timeout = idle_timeout
        self._on_change = on_change
        self._clock = clock or Clock()
        self._cache = Cache(_parse_rival, lambda *_: on_change())
        self._watch: Watch | None = None
        self._needed = asyncio.Event()
        self._last_needed_at = 0.0

    def list_pods(self) -> list[Pod] | None:
        """Returns the rivals, or None while the watch has not caught up. `on_change` is called when it has."""
        self._last_needed_at = self._clock.monotonic()
        self._needed.set()
        if self._watch is None or not self._watch.connected:
            return None
        return [pod for pod in self._cache.items.values() if pod is not None]

    async def run(self) -> None:
        """Starts and stops the watch as it is needed, until cancelled."""
        while True:
            await wait_and_clear(self._needed, None)
            self._watch = Watch(
                self._client,
                PODS,
                self._cache,
                idle_timeout=self._idle_timeout,
                fields=_PENDING_SELECTOR,
                on_listed=self._on_change,
            )
            async with asyncio.TaskGroup() as tasks:
                watch_task = tasks.create_task(self._watch.run())
                await self._wait_until_not_needed()
                self._needed.clear()
                self._watch = None
                watch_task.cancel()
            self._cache.items.clear()

    async def _wait_until_not_needed(self) -> None:
        while True:
            seconds_left = self._last_needed_at + _RIVALS_IDLE_SECONDS - self._clock.monotonic()
            if seconds_left <= 0:
                return
            await self._clock.sleep(seconds_left)


def _parse_rival(obj: Json) -> Pod | None:
    """Returns None for a pod that is about to take no device."""
    pod = Pod.model_validate(obj)
    if pod.gates or pod.deleted_at or not pod.resources:
        return None
    # Without these fields the pod takes less memory, and a change to them does not start a round.
    return pod.replace(annotations={}, labels={}, conditions=[], statuses=[], init_statuses=[], resource_version="")
