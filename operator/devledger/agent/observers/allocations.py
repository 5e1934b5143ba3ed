"""What the kubelet has on record: its checkpoint as the fast path, and PodResources where that leaves a gap.

`run` owns its tasks, and ends when it is cancelled.
"""

import asyncio
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from devledger.agent.observers.inbox import Inbox
from devledger.api.core import Pod
from devledger.api.status import SourceState
from devledger.kubelet import checkpoint
from devledger.kubelet.allocation import Offered, Registered
from devledger.kubelet.channel import MAX_REPLY_BYTES, KubeletError, TooLargeError
from devledger.kubelet.podresources import ListedPod, PodResources
from devledger.ledger.observations import Allocated, KubeletAllocations
from devledger.ledger.snapshot import NodeSnapshot
from devledger.runtime.process import wait_and_clear
from devledger.sources.directories import DirectoryWatch

_PERIOD_SECONDS = 30
_RETRY_SECONDS = 1
_SPARE_ANSWER_BYTES = 4 * 2**20  # Beside a checkpoint the answer adds little, and a larger one would stall the agent.
_RESTART_SECONDS = 10  # A kubelet that is back within this time was only restarting.


def _leftovers(node: NodeSnapshot) -> set[object]:
    """The allocations of ended pods under a resource that has moved to DRA. A List makes the kubelet drop them.

    While it has one, that of 1.34 turns away a plain limit of the resource. Each counts anew once the plugin is
    forgotten, since its pod may still have been stopping at the first List.
    """
    kubelet, moved = node.seen.kubelet, node.index.offers.via_dra
    if not (moved and node.seen.on_1_34):
        return set()
    live = {pod.uid for pod in node.seen.pods.live()}
    ended = (each for each in kubelet.current if each.resource in moved and each.pod_uid not in live)
    return {(each.key, each.resource in kubelet.registered) for each in ended}


class Allocations:
    def __init__(self, plugin_dir: Path, pod_resources: PodResources, inbox: Inbox) -> None:
        self.seen = KubeletAllocations()
        self.probed = asyncio.Event()
        self._plugin_dir = plugin_dir
        self._pod_resources = pod_resources
        self._inbox = inbox
        self._checkpoint: checkpoint.Checkpoint | None = None
        """None while there is no readable one."""
        self._away: set[str] = set()
        """The kubelet does not rewrite its checkpoint when a plugin dies, so only PodResources tells of that."""
        self._served: frozenset[str] = frozenset()
        self._gaps: list[Pod] = []
        self._leftovers: set[object] = set()
        self._dropped: set[object] = set()
        self._may_list = False
        self._asked: set[str] = set()
        self._answered_at: float | None = None
        self._ask = asyncio.Event()
        self._probe = asyncio.Event()
        self._directory = DirectoryWatch(self._entry_changed, contents=True)

    def follow_up(self, node: NodeSnapshot) -> None:
        """Has PodResources asked about admitted pods whose devices no record names."""
        live, self._served = node.seen.pods.live(), node.index.offers.resources
        gaps = [pod for pod in live if pod.started_at and next(node.unallocated(pod), None)]
        self._asked &= {pod.uid for pod in gaps}
        self._gaps = [pod for pod in gaps if pod.uid not in self._asked]
        self._leftovers = _leftovers(node)
        if self._gaps or self._leftovers - self._dropped:
            # A List during an Allocate can make the kubelet give one device to two pods.
            self._may_list = node.seen.pods.current and all(pod.started_at for pod in live if pod.resources)
            self._ask.set()

    def read_checkpoint(self) -> None:
        last = self._checkpoint
        try:
            read = checkpoint.read(self._plugin_dir, last)
        except checkpoint.CheckpointError as error:
            read = None
            self._inbox.report("checkpoint", f"{error}; PodResources is used instead")
        else:
            self._inbox.report("checkpoint", None, SourceState.READY if read else SourceState.ABSENT)
        if read is last:
            return
        self._checkpoint = read
        known, current = set(self.seen.current), read.allocations if read else ()
        if known != set(current):  # In no fixed order.
            for allocation in (each for each in current if each not in known):
                self._inbox.tell(Allocated(allocation))
            self._see(replace(self.seen, current=current))
        if read:
            then, now = last.registered if last else {}, read.registered
            changed = {name for name in {*then, *now} if then.get(name) != now.get(name)}
            self._away -= changed
            self._see(replace(self.seen, registered=self._registered({})))
            if changed - self._served:  # Of its own devices PodResources could tell the agent nothing.
                self._probe.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._directory.run())
            tasks.create_task(self._fill_gaps())
            failing_since = None
            while True:
                self._directory.set_directories([self._plugin_dir])
                self.read_checkpoint()
                try:
                    await self._read_offered()
                    failing_since = None
                except KubeletError as error:
                    self._failed(error, failing_since := failing_since or time.monotonic())
                self.probed.set()
                await asyncio.sleep(0.1)  # PodResources limits its callers' rate.
                calm = failing_since is None and not self._away and self._directory.is_watching_all
                await wait_and_clear(self._probe, _PERIOD_SECONDS if calm else _RETRY_SECONDS)

    def _see(self, seen: KubeletAllocations) -> None:
        if seen != self.seen:
            self.seen = seen
            self._inbox.touch()

    def _entry_changed(self, name: str) -> None:
        if name in (checkpoint.FILE_NAME, ""):
            self.read_checkpoint()
        if not name.startswith((".", checkpoint.FILE_NAME)):  # Anything but the checkpoint and its drafts.
            self._probe.set()

    def _registered(self, offered: Mapping[str, Collection[str]]) -> Mapping[str, Registered]:
        if self._checkpoint:
            return {**self._checkpoint.registered, **dict.fromkeys(self._away, Registered())}
        # An empty answer may come from a kubelet that has just restarted, so known resources stay.
        return {name: Registered.from_ids(offered.get(name, ())) for name in {*self.seen.registered, *offered}}

    async def _ask_offered(self) -> Offered | None:
        try:
            return await self._pod_resources.get_allocatable(
                _SPARE_ANSWER_BYTES if self._checkpoint else MAX_REPLY_BYTES
            )
        except TooLargeError:
            self._away = set()
            return None

    async def _read_offered(self) -> None:
        listed = self._checkpoint.registered if self._checkpoint else {}
        if any(each.omitted for each in listed.values()):
            await self._pod_resources.check_reachable()  # Its answer would have every one of those IDs.
            self._away = set()
        elif (offered := await self._ask_offered()) is not None:
            if self._checkpoint and self._checkpoint.registered == listed:  # Otherwise the answer may be the older.
                self._away = {name for name, each in listed.items() if each.ids and not offered.get(name)}
            numa = {name: {each: at for each, at in ids.items() if at is not None} for name, ids in offered.items()}
            numa = {name: ids for name, ids in numa.items() if ids}
            self._see(replace(self.seen, registered=self._registered(offered), numa=numa))
        self._answered_at = time.monotonic()
        self._inbox.report("podResources", None, SourceState.READY)

    def _failed(self, error: KubeletError, since: float) -> None:
        if self._answered_at is None or time.monotonic() - since > _RESTART_SECONDS:
            socket = self._pod_resources.socket
            missing = f"{socket} does not exist; set --kubelet-root to the kubelet's --root-dir"
            self._inbox.report("podResources", str(error) if socket.exists() else missing)

    async def _fill_gaps(self) -> None:
        while True:
            await wait_and_clear(self._ask, _RETRY_SECONDS if self._gaps or self._leftovers - self._dropped else None)
            if self._may_list and (leftovers := self._leftovers) - self._dropped:
                with suppress(KubeletError):
                    await self._pod_resources.list_pods()
                    self._dropped = leftovers
            for pod in [pod for pod in self._gaps if pod.uid not in self._asked]:
                if listed := await self._look_up(pod):
                    self._asked.add(pod.uid)
                    known = {allocation.key for allocation in self.seen.current}
                    for allocation in (each for each in listed.allocations(pod.uid) if each.key not in known):
                        self._inbox.tell(Allocated(allocation))
                await asyncio.sleep(0.02)

    async def _look_up(self, pod: Pod) -> ListedPod | None:
        try:
            return await self._pod_resources.get(pod.namespace, pod.name)
        except KubeletError as error:
            if "disabled" not in str(error).lower() or not self._may_list:
                return None
        try:
            listed = await self._pod_resources.list_pods()
        except KubeletError:
            return None
        its = (each for each in listed if (each.namespace, each.name) == (pod.namespace, pod.name))
        return next(its, ListedPod(pod.namespace, pod.name, {}))
