"""Observes which devices the kubelet has registered, and which it has given to containers.

The kubelet's checkpoint file is the main source, because it changes at the moment of an allocation. The PodResources
API fills in what the file lacks: that a plugin has died, the devices' NUMA nodes, and the devices of an admitted pod
that the file does not name. `run` owns its tasks, and ends when it is cancelled.
"""

import asyncio
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from devledger.agent.observers import aliases
from devledger.agent.observers.inbox import Inbox
from devledger.api.core import Pod
from devledger.api.names import is_retest_alias
from devledger.api.status import SourceState
from devledger.kubelet import checkpoint
from devledger.kubelet.allocation import Offered, Registered
from devledger.kubelet.channel import MAX_REPLY_BYTES, KubeletError, TooLargeError
from devledger.kubelet.podresources import ListedPod, PodResources
from devledger.ledger.observations import Allocated, KubeletAllocations
from devledger.ledger.snapshot import NodeSnapshot
from devledger.runtime.process import wait_and_clear
from devledger.sources.directories import DirectoryWatch

_PROBE_PERIOD_SECONDS = 30
_RETRY_SECONDS = 1
# PodResources limits its callers' rate, so each call is followed by a pause.
_PROBE_PAUSE_SECONDS = 0.1
_LOOKUP_PAUSE_SECONDS = 0.02
# With a readable checkpoint the reply adds little, and parsing a larger one would stall the agent.
_MAX_REPLY_BYTES_WITH_CHECKPOINT = 4 * 2**20
_KUBELET_RESTART_SECONDS = 10  # A kubelet that is back within this time was only restarting.


def _find_leftovers(snapshot: NodeSnapshot) -> set[object]:
    """Finds the allocations of ended pods under a resource that has moved from the device plugin to DRA.

    While a 1.34 kubelet has such a leftover, it rejects pods that have a plain limit on the resource. A List call makes
    it drop them. A leftover counts as new again once the kubelet has forgotten the plugin, because its pod may still
    have been stopping at the first List.
    """
    kubelet = snapshot.seen.kubelet
    dra_resources = snapshot.index.offers.via_dra
    leftovers: set[object] = set()
    if dra_resources and snapshot.seen.may_run_kubernetes_1_34:
        live_uids = {pod.uid for pod in snapshot.seen.pods.live()}
        for allocation in kubelet.current:
            if allocation.resource in dra_resources and allocation.pod_uid not in live_uids:
                plugin_is_registered = allocation.resource in kubelet.registered
                leftovers.add((allocation.key, plugin_is_registered))
    return leftovers


def _extract_numa_nodes(offered: Offered) -> dict[str, dict[str, int]]:
    """Returns the NUMA node of each device that has one, by resource and kubelet ID."""
    by_resource = {}
    for resource, devices in offered.items():
        numa_nodes = {kubelet_id: numa_node for kubelet_id, numa_node in devices.items() if numa_node is not None}
        if numa_nodes:
            by_resource[resource] = numa_nodes
    return by_resource


def _drop_aliases(registered: Mapping[str, Registered]) -> Mapping[str, Registered]:
    """The alias of a device under test would look like another plugin's resource."""
    return {name: registration for name, registration in registered.items() if not is_retest_alias(name)}


class AllocationObserver:
    def __init__(self, plugin_dir: Path, pod_resources: PodResources, inbox: Inbox) -> None:
        self.seen = KubeletAllocations()
        self.first_probe_done = asyncio.Event()
        """Set once PodResources has been asked for the allocatable devices, whether or not it answered."""
        self._plugin_dir = plugin_dir
        self._pod_resources = pod_resources
        self._inbox = inbox
        self._checkpoint: checkpoint.Checkpoint | None = None
        """None while there is no readable checkpoint."""
        self._resources_without_plugin: set[str] = set()
        """The kubelet does not rewrite its checkpoint when a plugin dies, so only PodResources reveals these."""
        self._served_resources: frozenset[str] = frozenset()
        self._pods_to_look_up: list[Pod] = []
        """The admitted pods whose devices no record names."""
        self._looked_up_uids: set[str] = set()
        self._leftovers: set[object] = set()
        self._cleared_leftovers: set[object] = set()
        self._list_is_safe = False
        self._has_ever_answered = False
        self._lookup_wanted = asyncio.Event()
        self._probe_wanted = asyncio.Event()
        self._directory_watch = DirectoryWatch(self._on_directory_entry_changed, contents=True)

    def follow_up(self, snapshot: NodeSnapshot) -> None:
        """Schedules PodResources calls for admitted pods whose devices no record names, and for leftovers."""
        self._served_resources = snapshot.index.offers.resources
        live_pods = snapshot.seen.pods.live()
        unexplained = [
            pod for pod in live_pods if pod.started_at and next(snapshot.list_unallocated_requests(pod), None)
        ]
        self._looked_up_uids &= {pod.uid for pod in unexplained}
        self._pods_to_look_up = [pod for pod in unexplained if pod.uid not in self._looked_up_uids]
        self._leftovers = _find_leftovers(snapshot)
        if self._has_pending_calls():
            # A List during an Allocate can make the kubelet give one device to two pods.
            all_admitted = all(pod.started_at for pod in live_pods if pod.resources)
            self._list_is_safe = snapshot.seen.pods.current and all_admitted
            self._lookup_wanted.set()

    def _has_pending_calls(self) -> bool:
        return bool(self._pods_to_look_up or self._leftovers - self._cleared_leftovers)

    def read_checkpoint(self) -> None:
        previous = self._checkpoint
        try:
            latest = checkpoint.read(self._plugin_dir, previous)
        except checkpoint.CheckpointError as error:
            latest = None
            self._inbox.report_source("checkpoint", f"{error}; PodResources is used instead")
        else:
            self._inbox.report_source("checkpoint", None, SourceState.READY if latest else SourceState.ABSENT)
        if latest is previous:  # `checkpoint.read` returns the same object for an unchanged file.
            return
        self._checkpoint = latest

        allocations = tuple(map(aliases.resolve_in_allocation, latest.allocations)) if latest else ()
        old_allocations = set(self.seen.current)
        if old_allocations != set(allocations):  # The kubelet writes them in no fixed order.
            for allocation in allocations:
                if allocation not in old_allocations:
                    self._inbox.tell(Allocated(allocation))
            self._update_seen(replace(self.seen, current=allocations))
        if latest:
            self._apply_registrations(previous.registered if previous else {}, latest.registered)

    def _apply_registrations(self, old: Mapping[str, Registered], new: Mapping[str, Registered]) -> None:
        changed_resources = {name for name in {*old, *new} if old.get(name) != new.get(name)}
        self._resources_without_plugin -= changed_resources
        self._update_seen(replace(self.seen, registered=self._compute_registered({})))
        if changed_resources - self._served_resources:  # PodResources knows nothing new about the agent's own devices.
            self._probe_wanted.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._directory_watch.run())
            tasks.create_task(self._run_lookups())
            await self._run_probes()

    async def _run_probes(self) -> None:
        failing_since: float | None = None
        while True:
            self._directory_watch.set_directories([self._plugin_dir])
            self.read_checkpoint()
            try:
                await self._probe()
                failing_since = None
            except KubeletError as error:
                failing_since = failing_since or time.monotonic()
                self._report_probe_failure(error, failing_since)
            self.first_probe_done.set()
            await asyncio.sleep(_PROBE_PAUSE_SECONDS)
            all_is_well = (
                failing_since is None and not self._resources_without_plugin and self._directory_watch.is_watching_all
            )
            await wait_and_clear(self._probe_wanted, _PROBE_PERIOD_SECONDS if all_is_well else _RETRY_SECONDS)

    def _update_seen(self, seen: KubeletAllocations) -> None:
        if seen != self.seen:
            self.seen = seen
            self._inbox.wake_loop()

    def _on_directory_entry_changed(self, name: str) -> None:
        """An empty name means that any entry may have changed."""
        if name in (checkpoint.FILE_NAME, ""):
            self.read_checkpoint()
        # Anything but the checkpoint and its temporary files may be a plugin's socket.
        if not name.startswith((".", checkpoint.FILE_NAME)):
            self._probe_wanted.set()

    def _compute_registered(self, offered: Mapping[str, Collection[str]]) -> Mapping[str, Registered]:
        """Returns each resource's kubelet IDs: from the checkpoint if there is one, and otherwise from `offered`."""
        if self._checkpoint:
            emptied = dict.fromkeys(self._resources_without_plugin, Registered())
            return _drop_aliases({**self._checkpoint.registered, **emptied})
        # An empty answer may come from a kubelet that has just restarted, so known resources stay.
        resources = {*self.seen.registered, *offered}
        return _drop_aliases({name: Registered.from_ids(offered.get(name, ())) for name in resources})

    async def _probe(self) -> None:
        """Checks that PodResources answers, and reads the allocatable devices unless there are too many."""
        registered = self._checkpoint.registered if self._checkpoint else {}
        if any(registration.omitted for registration in registered.values()):
            await self._pod_resources.check_reachable()  # A full reply would list every one of the omitted IDs.
            self._resources_without_plugin = set()
        else:
            await self._read_allocatable(registered)
        self._has_ever_answered = True
        self._inbox.report_source("podResources", None, SourceState.READY)

    async def _read_allocatable(self, registered: Mapping[str, Registered]) -> None:
        max_bytes = _MAX_REPLY_BYTES_WITH_CHECKPOINT if self._checkpoint else MAX_REPLY_BYTES
        try:
            offered = await self._pod_resources.get_allocatable(max_bytes)
        except TooLargeError:
            self._resources_without_plugin = set()
            return
        # If the checkpoint has changed during the call, the reply may be older than the checkpoint.
        if self._checkpoint and self._checkpoint.registered == registered:
            self._resources_without_plugin = {
                name
                for name, registration in _drop_aliases(registered).items()
                if registration.ids and not offered.get(name)
            }
        numa_nodes = _extract_numa_nodes(offered)
        self._update_seen(replace(self.seen, registered=self._compute_registered(offered), numa=numa_nodes))

    def _report_probe_failure(self, error: KubeletError, failing_since: float) -> None:
        if self._has_ever_answered and time.monotonic() - failing_since <= _KUBELET_RESTART_SECONDS:
            return
        socket = self._pod_resources.socket
        if socket.exists():
            message = str(error)
        else:
            message = f"{socket} does not exist; set --kubelet-root to the kubelet's --root-dir"
        self._inbox.report_source("podResources", message)

    async def _run_lookups(self) -> None:
        while True:
            await wait_and_clear(self._lookup_wanted, _RETRY_SECONDS if self._has_pending_calls() else None)
            await self._clear_leftovers()
            pods = [pod for pod in self._pods_to_look_up if pod.uid not in self._looked_up_uids]
            for pod in pods:
                listed_pod = await self._look_up_pod(pod)
                if listed_pod:
                    self._looked_up_uids.add(pod.uid)
                    known_keys = {allocation.key for allocation in self.seen.current}
                    for allocation in map(aliases.resolve_in_allocation, listed_pod.allocations(pod.uid)):
                        if allocation.key not in known_keys:
                            self._inbox.tell(Allocated(allocation))
                await asyncio.sleep(_LOOKUP_PAUSE_SECONDS)

    async def _clear_leftovers(self) -> None:
        leftovers = self._leftovers  # `follow_up` may replace the set during the call.
        if self._list_is_safe and leftovers - self._cleared_leftovers:
            with suppress(KubeletError):
                await self._pod_resources.list_pods()
                self._cleared_leftovers = leftovers

    async def _look_up_pod(self, pod: Pod) -> ListedPod | None:
        """Asks the kubelet for a pod's devices. Returns None if the look-up has to be tried again."""
        try:
            return await self._pod_resources.get(pod.namespace, pod.name)
        except KubeletError as error:
            # Only the kubelet's own error text tells that the feature gate for Get is off.
            get_is_disabled = "disabled" in str(error).lower()
            if not (get_is_disabled and self._list_is_safe):
                return None

        try:
            listed_pods = await self._pod_resources.list_pods()
        except KubeletError:
            return None
        for listed_pod in listed_pods:
            if (listed_pod.namespace, listed_pod.name) == (pod.namespace, pod.name):
                return listed_pod
        return ListedPod(pod.namespace, pod.name, {})
