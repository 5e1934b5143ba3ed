"""What the kubelet has on record: its checkpoint as the fast path, and PodResources where that leaves a gap.

`run` owns its tasks, and ends when it is cancelled.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from devledger.agent.directories import DirectoryWatch
from devledger.agent.pods import Pods
from devledger.api.core import Pod
from devledger.api.status import Source, SourceState
from devledger.kubelet import checkpoint
from devledger.kubelet.allocation import Allocation, Key, Offered
from devledger.kubelet.channel import KubeletError
from devledger.kubelet.podresources import ListedPod, PodResources
from devledger.runtime.process import wait

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 30
_RETRY_SECONDS = 1
_RESTART_SECONDS = 10  # A kubelet that is back within this time was only restarting.
_REMEMBER_SECONDS = 900


class Records:
    def __init__(self, plugin_dir: Path, kubelet_root: Path, pods: Pods, changed: Callable[[], None]) -> None:
        self.pod_resources = PodResources(kubelet_root)
        self.checkpoint: checkpoint.Checkpoint | None = None
        """None while there is no readable one."""
        self.answer: Offered = {}
        """The last answer of PodResources."""
        self.probed = asyncio.Event()
        self.on_sockets_changed: Callable[[], None] = lambda: None
        self.on_offer_changed: Callable[[str], None] = lambda _: None
        self.on_only_offers_changed = changed
        self._plugin_dir = plugin_dir
        self._pods = pods
        self._changed = changed
        self._sources: dict[str, Source] = {}
        self._seen: dict[Key, tuple[Allocation, float]] = {}
        self._gaps: list[Pod] = []
        self._pods_current = False
        self._asked: set[str] = set()
        self._registered: Mapping[str, frozenset[str]] = {}
        self._answered_at: float | None = None
        self._failing_since: float | None = None
        self._ask = asyncio.Event()
        self._probe = asyncio.Event()
        self._directory = DirectoryWatch(self._entry_changed, contents=True)

    @property
    def sources(self) -> list[Source]:
        return [source for _, source in sorted(self._sources.items())]

    @property
    def offered(self) -> Mapping[str, frozenset[str]]:
        """The healthy IDs of each plugin's resource. A resource has none while its plugin is away."""
        return self._registered

    def allocations(self) -> list[tuple[Allocation, float]]:
        """Each with the time at which it was first seen. In a burst one can leave the checkpoint again within
        milliseconds, or while the API server is away, so it is remembered until its pod is known."""
        return [(self._known_as(each), at) for each, at in self._seen.values()]

    def current(self) -> list[Allocation]:
        """Those that the checkpoint has now."""
        return [self._known_as(each) for each in (self.checkpoint.allocations if self.checkpoint else ())]

    def forget(self, held: Callable[[Key], bool], *, pods_current: bool) -> None:
        listed = {each.key for each in self.checkpoint.allocations} if self.checkpoint else set()
        self._pods_current = pods_current
        cutoff = time.monotonic() - _REMEMBER_SECONDS if pods_current else -1
        for key in self._seen.keys() - listed:
            allocation, at = self._seen[key]
            if at < cutoff or held(self._known_as(allocation).key):
                del self._seen[key]

    def look_up(self, pods: list[Pod]) -> None:
        """Has PodResources asked about admitted pods whose devices no record names."""
        self._asked &= {pod.uid for pod in pods}
        self._gaps = [pod for pod in pods if pod.uid not in self._asked]
        if self._gaps:
            self._ask.set()

    def probe(self) -> None:
        self._probe.set()

    def answered_since(self, moment: float) -> bool:
        return self._answered_at is not None and self._answered_at > moment

    def read_checkpoint(self) -> None:
        before = self.checkpoint
        try:
            self.checkpoint = checkpoint.read(self._plugin_dir)
        except checkpoint.CheckpointError as error:
            self.checkpoint = None
            self._report("checkpoint", SourceState.FAILED, f"{error}; PodResources is used instead")
        else:
            self._report("checkpoint", SourceState.READY if self.checkpoint else SourceState.ABSENT)
        if self.checkpoint and self.checkpoint != before:
            if before and set(before.allocations) == set(self.checkpoint.allocations):  # In no fixed order.
                self.on_only_offers_changed()
            else:
                self._remember(list(self.checkpoint.allocations))
            if self.checkpoint.registered != self._registered:
                for resource, _ in set(self.checkpoint.registered.items()) ^ set(self._registered.items()):
                    self.on_offer_changed(resource)
                self._registered = self.checkpoint.registered
                self._probe.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._directory.run())
            tasks.create_task(self._fill_gaps())
            while True:
                self._directory.follow([self._plugin_dir])
                self.read_checkpoint()
                self.on_sockets_changed()
                answered = await self._read_offered()
                self.probed.set()
                await asyncio.sleep(0.1)  # PodResources limits its callers' rate.
                await wait(self._probe, _PERIOD_SECONDS if answered and self._directory.complete else _RETRY_SECONDS)

    def _known_as(self, allocation: Allocation) -> Allocation:
        mirror = self._pods.mirrors.get(allocation.pod_uid)
        return replace(allocation, pod_uid=mirror) if mirror else allocation

    def _entry_changed(self, name: str) -> None:
        if name in (checkpoint.FILE_NAME, ""):
            self.read_checkpoint()
        if not name.startswith((".", checkpoint.FILE_NAME)):  # Anything but the checkpoint and its drafts.
            self.on_sockets_changed()
            self._probe.set()

    def _remember(self, allocations: list[Allocation]) -> None:
        for allocation in allocations:
            if allocation.key not in self._seen or self._seen[allocation.key][0] != allocation:
                self._seen[allocation.key] = allocation, time.monotonic()
        self._changed()

    def _report(self, name: str, state: SourceState, message: str = "") -> None:
        source = Source(name=name, state=state, message=message)
        if source != self._sources.get(name):
            if state is SourceState.FAILED:
                log.warning("%s: %s", name, message)
            self._sources[name] = source
            self._changed()

    async def _read_offered(self) -> bool:
        try:
            offered = await self.pod_resources.offered()
        except KubeletError as error:
            self._failing_since = self._failing_since or time.monotonic()
            if self._answered_at is None or time.monotonic() - self._failing_since > _RESTART_SECONDS:
                socket = self.pod_resources.socket
                missing = f"{socket} does not exist; set --kubelet-root to the kubelet's --root-dir"
                self._report("podResources", SourceState.FAILED, str(error) if socket.exists() else missing)
            return False
        self._answered_at, self._failing_since = time.monotonic(), None
        self._report("podResources", SourceState.READY)
        registered = self._registered
        if self.checkpoint is None:
            # An empty answer may come from a kubelet that has just restarted, so known resources stay.
            registered = {name: frozenset(offered.get(name, ())) for name in {*registered, *offered}}
        if (offered, registered) != (self.answer, self._registered):
            self.answer, self._registered = offered, registered
            self.on_only_offers_changed()
        return True

    async def _fill_gaps(self) -> None:
        while True:
            await wait(self._ask, _RETRY_SECONDS if self._gaps else None)
            for pod in list(self._gaps):
                if listed := await self._listed(pod):
                    self._asked.add(pod.uid)
                    self._remember([each for each in listed.allocations(pod.uid) if each.key not in self._seen])
                await asyncio.sleep(0.02)

    async def _listed(self, pod: Pod) -> ListedPod | None:
        try:
            return await self.pod_resources.get(pod.namespace, pod.name)
        except KubeletError as error:
            if "disabled" not in str(error).lower():
                return None
        if not self._pods_current or any(each.started_at is None and each.resources for each in self._pods.live()):
            return None  # A List during an Allocate can make the kubelet give one device to two pods.
        try:
            listed = await self.pod_resources.list_pods()
        except KubeletError:
            return None
        return next(
            (each for each in listed if (each.namespace, each.name) == (pod.namespace, pod.name)),
            ListedPod(pod.namespace, pod.name, {}),
        )
