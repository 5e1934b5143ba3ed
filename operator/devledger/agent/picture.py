"""The agent's one picture of its node. Every source only marks it out of date, and `refresh` works it out anew.

Everything runs on one event loop, and `refresh` never awaits, so a reader always sees a consistent picture.
"""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence

from devledger.agent import hami, verdicts
from devledger.agent.catalog import Catalog, KubeletView
from devledger.agent.claims import Claims
from devledger.agent.hardware import Hardware, News
from devledger.agent.holds import Hold
from devledger.agent.ledger import Ledger
from devledger.agent.offers import KubeletKey, listing
from devledger.agent.pods import Pods
from devledger.agent.records import Records
from devledger.agent.settings import AgentSettings
from devledger.agent.state import State
from devledger.agent.verdicts import Finding, Neighbours, NodeDevices, Resolved
from devledger.api.core import Node, Pod
from devledger.api.model import now
from devledger.api.status import Reservation
from devledger.cluster.watch import Watch
from devledger.discovery.host import Host
from devledger.kubelet.allocation import Key, in_pod_status, unhealthy_in_pod_status
from devledger.kubelet.plugin import Listing
from devledger.runtime.process import wait

_PASSING_SECONDS = 5  # From Allocate to the checkpoint, or from there to the pod watch, takes far less.
_GATHER_SECONDS = 0.5
_UNHURRIED_SECONDS = 0.4


class Picture:
    def __init__(self, settings: AgentSettings, saved: State) -> None:
        self.name = settings.node_name
        self._stale = asyncio.Event()
        self._subscribers: list[asyncio.Event] = []
        host = Host(settings.host_root, self.name, tuple(settings.allow_path), tuple(settings.driver_root))
        self.hardware = Hardware(host, self._scanned, xids=settings.watch_xids)
        self.hardware.restore(saved.configuration, saved.gpus, saved.survey)
        self.pods = Pods(self.touch)
        self.pod_watch: Watch | None = None
        self.spec_listed: Callable[[], bool] = lambda: True
        """Whether all that makes up the node's spec has been read from the API server."""
        self.records = Records(settings.device_plugin_dir, settings.kubelet_root, self.pods, self.touch)
        self.records.on_offer_changed = self._offer_changed
        self.records.on_only_offers_changed = self._touch_soon
        self.claims = Claims(self.pods, self.touch)
        self.ledger = Ledger(saved.holds, saved.retired)
        self.catalog = Catalog(self.hardware, saved.offers(), saved.others)
        self.node: Node | None = None
        self.reservations: Sequence[Reservation] = ()

        self.devices = NodeDevices(self.name, [], (), ())
        self.neighbours = Neighbours([], (), {}, None)
        self.listings: dict[str, list[Listing]] = {}
        """What the kubelet is to see of each served resource."""
        self.gathering_until = 0.0
        """Until then, more containers of a new pod are about to get their devices."""
        self.drawn = asyncio.Event()
        self.on_listings: Callable[[], None] = lambda: None
        self._kubelet: KubeletView | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._handed_out: dict[KubeletKey, float] = {}
        self._passing: set[KubeletKey] = set()
        self._described: dict[Key, tuple[Hold, list[Resolved], list[Finding]]] = {}

    @property
    def pods_known(self) -> bool:
        return self.pod_watch is not None and self.pod_watch.synced.is_set()

    @property
    def pods_current(self) -> bool:
        return self.pod_watch is not None and self.pod_watch.connected

    def touch(self) -> None:
        self._stale.set()

    def _touch_soon(self) -> None:
        """For news that no pod waits on, so that a burst of it costs one refresh."""
        loop = asyncio.get_running_loop()
        if self._timer is None or self._timer.when() <= loop.time():
            self._timer = loop.call_later(_UNHURRIED_SECONDS, self.touch)

    def _scanned(self, news: News) -> None:
        if news is News.MORE_DEVICES and self._kubelet:
            # The kubelet is told first. Going through every pod's hold would add nothing to its list.
            self.catalog.update(self.ledger.live(), self._passing, self._kubelet)
            self._list_devices()
            self.on_listings()
            self._touch_soon()
        elif news is not News.NOTHING or self.catalog.others or self._kubelet is None:
            self.touch()  # Other plugins' devices are looked up anew even where the survey is the same.

    def _offer_changed(self, resource: str) -> None:
        """Another plugin may have seen hardware come or go. A served resource only echoes the last scan."""
        if resource not in self.catalog.served_resources:
            self.hardware.rescan()

    def subscribe(self) -> asyncio.Event:
        """An event that is set after each refresh."""
        self._subscribers.append(asyncio.Event())
        return self._subscribers[-1]

    async def until(self, condition: Callable[[], bool], seconds: float) -> None:
        """Waits for a refresh after which the condition holds, but no longer than that."""
        changed, deadline = self.subscribe(), time.monotonic() + seconds
        try:
            while not condition() and time.monotonic() < deadline:
                await wait(changed, deadline - time.monotonic())
        finally:
            self._subscribers.remove(changed)

    def hand_out(self, resource: str, ids: Sequence[str]) -> None:
        self._handed_out |= {(resource, each): time.monotonic() for each in ids}

    def held(self) -> set[KubeletKey]:
        live = ((hold.assignment.resource, each) for hold in self.ledger.live() for each in hold.kubelet_ids)
        return {*live, *self._passing, *self._handed_out}

    def unallocated(self, pod: Pod) -> Iterator[tuple[str, str, int]]:
        """The pod's requests to device plugins for which no allocation is known."""
        for container, resource, count in pod.requests():
            plugged = resource in self.records.offered or resource in self.catalog.served_resources
            if plugged and (pod.uid, container, resource, None) not in self.ledger.holds:
                yield container, resource, count

    def awaiting(self, resource: str) -> list[Pod]:
        """The pods that have yet to get devices of this resource."""
        return [pod for pod in self.pods.live() if any(each == resource for _, each, _ in self.unallocated(pod))]

    def due_reservations(self) -> list[Reservation]:
        holds = self.ledger.holds
        return [one for one in self.reservations if (one.pod_uid, one.container, one.resource, None) not in holds]

    async def run(self) -> None:
        await self.hardware.surveyed.wait()
        self.records.read_checkpoint()
        while True:
            self.refresh()
            self.drawn.set()
            rivalry = any(next(self.neighbours.rivals(hold), None) for hold in self.neighbours.holds)
            await wait(self._stale, 1 if self._passing or rivalry or self.catalog.waiting else None)

    def refresh(self) -> None:
        if self.hardware.configuration.generation is None and not (self.spec_listed() and self.hardware.current):
            return  # No spec was saved. Until it is known, a served device would pass for another plugin's.
        known = self.pods.deleted | self.pods.by_uid
        self._begin_holds(known)
        over = self.ledger.over(self.pods.by_uid) if self.pods_known else []
        if any(self.ledger.is_new(hold) for hold in over):
            self._describe_holds(known)  # A pod that came and went unseen still has to learn what it had.
        for hold in over:
            self.ledger.end(hold, known.get(hold.assignment.pod_uid), now())
        self._describe_holds(known)
        self._list_devices()
        if self.pods_known:
            self.ledger.tidy(self.pods.by_uid)
            self.claims.tidy()
            admitted = (pod for pod in self.pods.live() if pod.started_at)
            self.records.look_up([pod for pod in admitted if next(self.unallocated(pod), None)])
        self.records.forget(self.ledger.holds.__contains__, pods_current=self.pods_current)
        self.pods.deleted.clear()
        for subscriber in self._subscribers:
            subscriber.set()

    def _begin_holds(self, pods: dict[str, Pod]) -> None:
        moment, recent = now(), time.monotonic() - _PASSING_SECONDS
        self._handed_out = {key: at for key, at in self._handed_out.items() if at > recent}
        self._passing = set()
        for allocation, seen_at in self.records.allocations():
            keys = [(allocation.resource, each) for each in allocation.ids]
            if pod := pods.get(allocation.pod_uid):
                if self.ledger.begin(allocation, pod, moment, authoritative=True):
                    more = next(self.unallocated(pod), None)
                    self.gathering_until = time.monotonic() + _GATHER_SECONDS if more else 0
            elif allocation.key not in self.ledger.holds and (seen_at > recent or not self.pods_current):
                self._passing.update(keys)
            for key in keys:
                if seen_at >= self._handed_out.get(key, seen_at + 1):
                    del self._handed_out[key]
        self._passing.update(self._handed_out)
        reported = (each for pod in pods.values() if pod.uid not in self.ledger.retired for each in in_pod_status(pod))
        for allocation in (*self.claims.allocations(), *reported):
            if pod := pods.get(allocation.pod_uid):
                self.ledger.begin(allocation, pod, moment, authoritative=False)

    def _describe_holds(self, pods: dict[str, Pod]) -> None:
        live = self.ledger.live()
        self._kubelet = kubelet = KubeletView(
            offered=self.records.offered,
            numa=self.records.answer,
            capacity=self.node.capacity if self.node else None,
            unhealthy={key for pod in self.pods.live() for key in unhealthy_in_pod_status(pod)},
            slices=self.claims.devices(),
        )
        self.catalog.update(live, self._passing, kubelet)
        exclusive = {each.name for each in self.hardware.survey.resources if each.allow_exclusive}
        self.devices = NodeDevices(self.name, self.catalog.devices, self.catalog.served_resources, exclusive)
        described = [self._describe(hold, pods.get(hold.assignment.pod_uid)) for hold in live]
        on_record = {allocation.key for allocation in self.records.current()}
        moment = now() if self.pods_current else None
        self.neighbours = neighbours = Neighbours([each[0] for each in described], on_record, self.pods.by_uid, moment)
        self._described = {}
        for hold, held, findings in described:
            doubles = list(neighbours.double_allocations(hold))
            final = verdicts.concluded(neighbours.with_exclusion(hold, self.devices), findings + doubles)
            self._described[hold.key] = final, held, findings
            self.ledger.update(final)

    def _describe(self, hold: Hold, pod: Pod | None) -> tuple[Hold, list[Resolved], list[Finding]]:
        held = hami.devices_of(hold, pod, self.catalog) or [
            Resolved(each, *self.catalog.find(hold, each)) for each in hold.kubelet_ids
        ]
        before = self._described.get(hold.key)
        if before and before[0] is hold and before[1] == held and hold.judged:
            return hold, held, before[2]  # With the present devices, the next comparison is one of identity.
        hold, findings = verdicts.describe(hold, held, pod, self.devices)
        return hold, held, findings

    def _list_devices(self) -> None:
        live = self.ledger.live()
        held = self.held()
        alone = [hold.assignment for hold in live if hold.assignment.exclusive and not hold.breach]
        exclusive = {(assignment.resource, device.id) for assignment in alone for device in assignment.devices}
        exclusive.update((one.resource, each) for one in self.due_reservations() if one.exclusive for each in one.ids)
        ignored = {device.key for device in self.catalog.devices if device.row.ignored}
        self.listings = {resource: [] for resource in self.catalog.served_resources}
        for offer in self.catalog.offers:
            key = offer.device.key
            self.listings[offer.resource.name].append(
                listing(offer, held, ignored=key in ignored, exclusive=key in exclusive)
            )
