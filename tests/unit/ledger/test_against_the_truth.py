"""Random lives of a node. The pure core is told only what an agent could see, and is held to what really happened."""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from devledger.agent.observers.dra_objects import parse_slice
from devledger.agent.state import convert, layout
from devledger.api.kinds import DeviceHistory, DeviceInventory
from devledger.api.status import CordonNote, Device
from devledger.devices import dra
from devledger.devices.device import BOUND_TO_VFIO, HostDevice
from devledger.devices.identity import gpu_hardware
from devledger.devices.survey import Survey
from devledger.history.buffer import identify_hold, with_holds
from devledger.kubelet.allocation import Allocation, Registered
from devledger.kubelet.claim import Claim, ClaimUse, Share
from devledger.ledger import holds, observed_drivers, offers, report
from devledger.ledger.advance import advance
from devledger.ledger.changes import ChangeLog
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.observations import (
    Adopted,
    Allocated,
    Answers,
    DraDriverState,
    HandedOut,
    KubeletAllocations,
    Moment,
    NodePods,
    Observations,
    PodDeleted,
    Published,
    Recorded,
)
from devledger.ledger.snapshot import NodeSnapshot
from devledger.ledger.twins import Twins
from devledger.queries.free import compute_capacities
from devledger.serving import prepare_check, prestart_check
from tests.support.nvml import uuid
from tests.support.vendor_slices import NVIDIA, XID, address, nvidia_gpu, nvidia_vfio, resource_slice
from tests.unit.ledger.builders import EITHER_WAY, at, found, pod, resource

FOREIGN, FOREIGN_IDS = "vendor.example/fpga", frozenset({"fpga-a", "fpga-b"})
PICK = st.integers(0, 11)
VIA = st.sampled_from(["DevicePlugin", "DRA"])
QUICK = settings(
    max_examples=120, stateful_step_count=25, deadline=None, phases=[Phase.generate], report_multiple_bugs=False
)


@dataclass
class TrueHold:
    pod: str
    resource: str
    kubelet_id: str
    hardware: str
    sharers: int
    """How many holders the device could have when this one got it."""
    started_at: datetime
    ended_at: datetime | None = None
    claimed: bool = False
    late: bool = False
    """Its device has been cordoned since before it began."""


class Node(RuleBasedStateMachine):
    @initialize(spec=EITHER_WAY)
    def boot(self, spec):
        self.seconds, self.spec, self.unplugged = 0, spec, set()
        self.truth, self.pods, self.checkpoint = [], {}, {}
        self.claims, self.prepared, self.cordons = {}, {}, {}
        self.status, self.history = None, DeviceHistory(metadata={"name": "node"})
        self.snapshot = NodeSnapshot(Observations("node"))
        self.disk = None
        self.observe(watch_caught_up=False)

    @property
    def live(self):
        return [hold for hold in self.truth if hold.ended_at is None]

    def observe(self, *news, watch_caught_up=True):
        """The agent, if it is up, sees what has just happened, and again once any hand-over would be done."""
        for told, seconds in ((news, 20), ((), 5)):
            if self.snapshot:
                self.step(told, watch_caught_up)
            self.seconds += seconds
        if self.snapshot:
            self.publish(report.build_agent_status(self.snapshot, ChangeLog()))

    def publish(self, status):
        self.status = status

    def published_assignments(self):
        return self.status.assignments

    def add_neighbours(self, seen):
        return seen

    def step(self, news, watch_caught_up, listed=True):
        before = self.snapshot
        seen = Observations(
            node="node",
            survey=Survey(tuple(found(self.spec, self.unplugged)), (self.spec,)),
            kubelet=KubeletAllocations(tuple(self.checkpoint.values()), {FOREIGN: Registered(FOREIGN_IDS)}),
            pods=NodePods(dict(self.pods), listed=True, current=True, watch_caught_up=watch_caught_up),
            uses=tuple(ClaimUse(name, claim, (("main", None),)) for name, claim in self.claims.items()),
            driver=DraDriverState(dict(self.prepared)),
            cordons=dict(self.cordons) if listed else before.seen.cordons,
            news=news,
        )
        seen = self.add_neighbours(seen)
        while True:
            self.snapshot, _ = advance(before, seen, Moment(at(self.seconds), self.seconds))
            if seen.answers.cover(self.snapshot.questions):
                return
            asked = seen.answers.asked | self.snapshot.questions
            earlier = tuple(found(spec, self.unplugged) for spec in asked.earlier)
            seen = replace(seen, answers=Answers(asked, earlier=earlier))

    def on_offer(self):
        listings = self.snapshot.listings.items() if self.snapshot else ()
        served = [(name, each) for name, its in listings for listing in its if listing.healthy for each in listing.ids]
        return sorted((*served, *((FOREIGN, each) for each in FOREIGN_IDS)))

    def in_slices(self):
        """Each share that the scheduler could give out, by resource and kubelet ID, with its offer."""
        shares = {}
        for offer in (entry.offer for entry in self.snapshot.pool) if self.snapshot else ():
            for slot in range(offer.max_holders):
                which = str(slot) if offer.max_holders > 1 else None
                share = Share(request="card", device=offer.ids[0], id=which, part=dra.replica_share(offer.max_holders))
                claim = Claim(uid="", name="", shares=(share,))
                shares[offer.resource.name, claim.kubelet_id(share)] = claim, offer
        return shares

    def schedule(self, pick):
        """As the scheduler does: it goes by names alone."""
        taken = {claim.kubelet_id(claim.shares[0]) for claim in self.claims.values()}
        free = [(key, *rest) for key, rest in sorted(self.in_slices().items()) if key[1] not in taken]
        return free[pick % len(free)] if free else None

    def bind(self, key, claim, offer):
        """The pod's container gets the device if the agent prepares the claim. Otherwise the pod is deleted."""
        name, began = f"pod-{len(self.truth)}", at(self.seconds)
        self.claims[name] = claim.replace(uid=name, name=name)
        self.pods[name] = pod(name, phase="Running", startTime=began)
        self.observe()
        hold = TrueHold(name, *key, name, offer.max_holders, began, claimed=True)
        cordoned = offer.device.row.id in self.cordons
        if self.snapshot.ledger.live.get((name, "main", key[0], name)):
            self.truth.append(hold)
        if prepare_check.find_objection(self.snapshot, name):
            self.end(hold, deleted=True)
            return None
        assert not cordoned, "a claim on a cordoned device was prepared"
        hold.hardware = self.snapshot.index.offers.by_name[offer.ids[0]].device.hardware
        self.prepared[name] = self.claims[name]
        self.observe()
        return hold

    def allocate(self, name, candidates, pick):
        """As the kubelet does: it goes by its checkpoint, from which it first drops the pods that have ended."""
        self.checkpoint = {uid: it for uid, it in self.checkpoint.items() if uid in {hold.pod for hold in self.live}}
        taken = {(each.resource, each.ids[0]) for each in self.checkpoint.values()}
        if not (free := [key for key in candidates if key not in taken]):
            return None
        resource, kubelet_id = key = free[pick % len(free)]
        offer = None if resource == FOREIGN else self.snapshot.index.offers.by_id[key]
        hardware, sharers = (offer.device.hardware, len(offer.ids)) if offer else (kubelet_id, 1)
        self.truth.append(TrueHold(name, resource, kubelet_id, hardware, sharers, at(self.seconds)))
        self.truth[-1].late = not offer and kubelet_id in self.cordons
        self.checkpoint[name] = allocation = Allocation(name, "main", resource, (kubelet_id,))
        return [*([HandedOut(resource, allocation.ids)] if offer else []), Allocated(allocation)]

    @rule(pick=PICK)
    def a_pod_starts(self, pick):
        if pick % 3 and (scheduled := self.schedule(pick)):
            assert self.bind(*scheduled), "a claim on a published device was refused"
            return
        name = f"pod-{len(self.truth)}"
        if news := self.allocate(name, self.on_offer(), pick):
            self.pods[name] = pod(name, phase="Running", startTime=at(self.seconds))
            self.observe(*news)

    @precondition(lambda self: self.in_slices())
    @rule(pick=PICK, spec=EITHER_WAY, rival=st.none() | PICK)
    def a_claim_is_allocated_and_its_pod_comes_only_after_an_edit(self, pick, spec, rival):
        if not (scheduled := self.schedule(pick)):
            return
        self.the_spec_is_edited(spec)
        # The scheduler still knows the name for taken, but nothing of the device's new one.
        if rival is not None and scheduled[2].ids[0] not in self.snapshot.index.offers.by_name:
            self.a_pod_starts(rival)
        if hold := self.bind(*scheduled):
            hold.sharers = max(hold.sharers, self.snapshot.index.offers.by_name[scheduled[2].ids[0]].max_holders)
            self.no_device_has_more_holders_than_it_may_unless_they_are_marked()
            self.end(hold, deleted=True)

    def known_live(self):
        """What begins and ends while the agent is down is beyond it, as the manual says."""
        shown = {(each.pod, each.devices[0].kubelet_id) for each in self.status.assignments}
        return [hold for hold in self.live if (hold.pod, hold.kubelet_id) in shown]

    @precondition(known_live)
    @rule(pick=PICK, deleted=st.booleans())
    def a_pod_ends(self, pick, deleted):
        self.end((known := self.known_live())[pick % len(known)], deleted)

    def end(self, hold, deleted):
        hold.ended_at = at(self.seconds)
        self.claims.pop(hold.pod, None)
        self.prepared.pop(hold.pod, None)
        if deleted:
            self.observe(PodDeleted(self.pods.pop(hold.pod)))
        else:
            exited = [{"name": "main", "state": {"terminated": {"finishedAt": hold.ended_at}}}]
            self.pods[hold.pod] = pod(hold.pod, phase="Succeeded", startTime=hold.started_at, containerStatuses=exited)
            self.observe()

    @precondition(lambda self: any(each.ended for each in self.pods.values()))
    @rule()
    def an_ended_pod_is_deleted(self):
        self.observe(PodDeleted(self.pods.pop(next(name for name, each in self.pods.items() if each.ended))))

    @rule(number=st.integers(0, 2))
    def a_card_is_pulled_or_put_back(self, number):
        self.unplugged ^= {number}
        self.observe()

    @rule(pick=PICK)
    def a_device_is_cordoned_or_uncordoned(self, pick):
        ids = sorted({row.id for row in self.status.devices} | self.cordons.keys())
        self.toggle_cordon(ids[pick % len(ids)])

    def toggle_cordon(self, device):
        if not self.cordons.pop(device, None):
            self.cordons[device] = [CordonNote(name=device, since=at(self.seconds))]
        for hold in self.live:
            hold.late &= hold.kubelet_id in self.cordons
        self.observe()

    @precondition(lambda self: self.in_slices())
    @rule(pick=PICK)
    def a_claim_is_allocated_and_its_pod_comes_only_after_a_cordon(self, pick):
        if scheduled := self.schedule(pick):
            self.toggle_cordon(scheduled[2].device.row.id)
            self.bind(*scheduled)

    @rule(spec=EITHER_WAY)
    def the_spec_is_edited(self, spec):
        self.spec = spec
        self.observe()

    @rule()
    def only_the_way_of_serving_is_edited(self):
        self.the_spec_is_edited(self.spec.replace(via="DRA" if self.spec.via != "DRA" else "DevicePlugin"))

    @precondition(lambda self: self.known_live() == self.live != [])
    @rule(which=PICK, pick=PICK)
    def the_kubelet_loses_its_checkpoint_and_allocates_one_container_anew(self, which, pick):
        hold, self.checkpoint = self.live[which % len(self.live)], {}
        had = {each.kubelet_id for each in self.truth if each.pod == hold.pod}
        others = [key for key in self.on_offer() if key[0] == hold.resource and key[1] not in had and not hold.claimed]
        if news := self.allocate(hold.pod, others, pick):
            hold.ended_at = at(self.seconds)
            if not self.snapshot:  # The agent cannot tell when this happened, and spares a pod that has already run.
                self.truth[-1].late = False
        self.observe(*news or ())

    @precondition(lambda self: self.snapshot)
    @rule()
    def the_history_is_written(self):
        ended = self.snapshot.ledger.ended
        self.history = with_holds(self.history, (hold.assignment for hold in ended))
        self.observe(Recorded({hold.order: hold.assignment for hold in ended}), Published())

    @rule()
    def the_agent_stops_or_starts(self):
        if self.snapshot:
            self.disk, self.snapshot = convert.Encoder().encode(self.snapshot), None
            self.cordoned_at_stop = set(self.cordons)
            self.observe()
        else:
            self.snapshot = convert.restore_snapshot(layout.State.model_validate_json(self.disk))
            saved = self.snapshot
            self.step((), watch_caught_up=False, listed=False)
            assert self.cordoned_at_stop.isdisjoint(self.offered_devices()), "offered before the cordons were listed"
            self.snapshot = saved
            self.observe(
                Adopted(tuple(self.published_assignments())),
                *map(Allocated, self.checkpoint.values()),
                watch_caught_up=False,
            )

    @precondition(lambda self: self.snapshot and self.known_live())
    @rule(pick=PICK, deleted=st.booleans())
    def a_pod_ends_while_the_agent_restarts(self, pick, deleted):
        self.the_agent_stops_or_starts()
        self.a_pod_ends(pick, deleted)
        self.the_agent_stops_or_starts()

    def offered_devices(self):
        offers = [self.snapshot.index.offers.by_id[key] for key in self.on_offer() if key[0] != FOREIGN]
        return {offer.device.row.id for offer in (*offers, *(offer for _, offer in self.in_slices().values()))}

    @precondition(lambda self: self.snapshot)
    @invariant()
    def no_cordoned_device_is_on_offer_and_each_of_its_rows_says_so(self):
        assert self.cordons.keys().isdisjoint(self.offered_devices())
        assert all(row.cordoned for row in self.status.devices if row.id in self.cordons)
        assert all(row.cordon.name in self.cordons for row in self.status.devices if row.cordoned)

    @precondition(lambda self: self.snapshot)
    @invariant()
    def just_those_who_came_after_a_cordon_are_marked(self):
        marked = {it.pod for it in self.status.assignments if it.ended_at is None and "DeviceCordoned" in it.reasons}
        assert marked == {hold.pod for hold in self.live if hold.late}

    def recorded(self):
        """What a reader of the inventory and the history finds."""
        return list({identify_hold(each): each for each in (*self.history.holds, *self.status.assignments)}.values())

    @precondition(lambda self: self.snapshot)
    @invariant()
    def no_hold_is_lost_or_counted_twice(self):
        shown = Counter((it.pod, it.resource, it.devices[0].kubelet_id, it.ended_at is None) for it in self.recorded())
        assert shown == Counter((it.pod, it.resource, it.kubelet_id, it.ended_at is None) for it in self.truth)

    @precondition(lambda self: self.snapshot)
    @invariant()
    def every_unmarked_time_is_true_and_every_marked_one_is_a_bound(self):
        truth = {(hold.pod, hold.kubelet_id): hold for hold in self.truth}
        for shown in self.recorded():
            hold = truth[shown.pod, shown.devices[0].kubelet_id]
            assert shown.started_at >= hold.started_at if shown.start_estimated else shown.started_at == hold.started_at
            assert shown.ended_at >= hold.ended_at if shown.end_estimated else shown.ended_at == hold.ended_at

    @precondition(lambda self: self.snapshot)
    @invariant()
    def no_device_has_more_holders_than_it_may_unless_they_are_marked(self):
        marked = {it.pod for it in self.status.assignments if it.ended_at is None and "DoubleAllocated" in it.reasons}
        on_id = Counter((hold.resource, hold.kubelet_id) for hold in self.live)
        assert marked == {hold.pod for hold in self.live if on_id[hold.resource, hold.kubelet_id] > 1}
        for hold in self.live:
            sharing = {(each.resource, each.kubelet_id) for each in self.live if each.hardware == hold.hardware}
            assert len(sharing) <= hold.sharers

    @precondition(lambda self: self.snapshot)
    @invariant()
    def free_used_and_unavailable_make_the_capacity(self):
        inventory = DeviceInventory.model_validate({"metadata": {"name": "node"}, "status": self.status.to_json()})
        rows = compute_capacities([inventory], {}).rows
        held = {(hold.resource, hold.kubelet_id) for hold in self.live}
        assert all(row.unavailable >= 0 and row.free + row.used + row.unavailable == row.capacity for row in rows)
        counted = sum(row.used for row in rows), sum(row.free for row in rows)
        unheld = len({*self.on_offer(), *self.in_slices()} - held)
        # Under a device plugin the scheduler only counts holders, also those of a device that is not on offer.
        asked = Counter(hold.resource for hold in self.live if not hold.claimed)
        room = (Counter(name for name, _ in self.on_offer()) - asked).total() + len(self.in_slices().keys() - held)
        room -= len({(FOREIGN, each) for each in FOREIGN_IDS if each in self.cordons} - held)  # On offer, but not free.
        # A device that is marked as given twice or as withheld may count as less free than it is, but never as more.
        marked = len(held) < len(self.live) or any(row.withheld for row in self.status.devices)
        assert (counted[0] >= len(held) and counted[1] <= unheld) if marked else counted == (len(held), room)


@dataclass
class VendorHold:
    pod: str
    name: str
    gpu: int
    ended: bool = False


class NodeWithVendorDriver(Node):
    """The node also has three GPUs, which NVIDIA's DRA driver serves. `status` has only the rest of the node."""

    def __init__(self):
        super().__init__()
        self.gpus = [0, 1, 2]
        """The GPUs on the bus. The driver names each by its position."""
        self.tainted, self.driver_is_up = set(), True
        self.vendor_truth, self.vendor_pods = [], {}

    @property
    def vendor_live(self):
        return [hold for hold in self.vendor_truth if not hold.ended]

    @property
    def in_vms(self):
        return {hold.gpu for hold in self.vendor_live if "vfio" in hold.name}

    def entries(self):
        """Each entry with its GPU. The driver withdraws a GPU's entry for containers while a VM has it."""
        entries = []
        for position, gpu in enumerate(self.gpus if self.driver_is_up else ()):
            if gpu not in self.in_vms:
                taints = [XID] if gpu in self.tainted else []
                entries.append((nvidia_gpu(f"gpu-{position}", gpu, *taints), gpu))
            entries.append((nvidia_vfio(gpu), gpu))
        return entries

    def gpu_by_name(self):
        return {entry["name"]: gpu for entry, gpu in self.entries()}

    def read_gpu(self, gpu):
        row = Device(id=uuid(gpu), source="nvml", type="gpu", health="Healthy", pci_bus_id=address(gpu))
        if gpu in self.in_vms:
            row = row.replace(health="Unhealthy", reason=BOUND_TO_VFIO)
        return HostDevice(row.replace(hardware_id=row.id), gpu_hardware(row.id))

    def add_neighbours(self, seen):
        published = parse_slice(resource_slice(NVIDIA, "node", [entry for entry, _ in self.entries()]))
        claims = [Allocation(hold.pod, "main", NVIDIA, (f"node/{hold.name}",), hold.pod) for hold in self.vendor_live]
        return replace(
            seen,
            survey=replace(seen.survey, devices=(*seen.survey.devices, *map(self.read_gpu, self.gpus))),
            pods=replace(seen.pods, by_uid={**seen.pods.by_uid, **self.vendor_pods}),
            slices={NVIDIA: published.devices} if self.driver_is_up else {},
            claims=tuple(claims),
        )

    def publish(self, status):
        self.whole_status = status
        self.status = status.replace(
            devices=[row for row in status.devices if row.source != "nvml"],
            resources=[listed for listed in status.resources if listed.name != NVIDIA],
            assignments=[hold for hold in status.assignments if hold.resource != NVIDIA],
        )

    def published_assignments(self):
        return self.whole_status.assignments

    def recorded(self):
        return [hold for hold in super().recorded() if hold.resource != NVIDIA]

    def allocatable(self):
        """The scheduler goes by names and taints. The driver refuses a GPU in use to a VM, and a VM's to anybody."""
        taken, busy = {hold.name for hold in self.vendor_live}, {hold.gpu for hold in self.vendor_live}
        names = {}
        for name, gpu in self.gpu_by_name().items():
            if name not in taken and gpu not in self.tainted and not ("vfio" in name and gpu in busy):
                names[name] = gpu
        return names

    @precondition(lambda self: self.snapshot and self.allocatable())
    @rule(pick=PICK)
    def a_pod_or_a_vm_claims_a_gpu(self, pick):
        candidates = sorted(self.allocatable().items())
        hold = VendorHold(f"claimant-{len(self.vendor_truth)}", *candidates[pick % len(candidates)])
        self.vendor_truth.append(hold)
        self.vendor_pods[hold.pod] = pod(hold.pod, phase="Running", startTime=at(self.seconds))
        self.observe()

    @precondition(lambda self: self.vendor_live)
    @rule(pick=PICK)
    def a_claimant_is_deleted(self, pick):
        hold = self.vendor_live[pick % len(self.vendor_live)]
        hold.ended = True
        self.observe(PodDeleted(self.vendor_pods.pop(hold.pod)))

    @precondition(lambda self: self.snapshot and self.vendor_live)
    @rule(pick=PICK)
    def a_claimants_container_starts_again(self, pick):
        hold = self.vendor_live[pick % len(self.vendor_live)]
        gpu = self.gpu_by_name().get(hold.name)
        if gpu is None:
            return
        if gpu != hold.gpu:
            hold.ended = True
            self.vendor_truth.append(VendorHold(hold.pod, hold.name, gpu))
        statuses = [{"name": "main", "restartCount": self.seconds}]
        started_at = self.vendor_pods[hold.pod].started_at
        self.vendor_pods[hold.pod] = pod(hold.pod, phase="Running", startTime=started_at, containerStatuses=statuses)
        self.observe()

    @rule()
    def the_driver_renames_its_gpus(self):
        self.gpus = self.gpus[1:] + self.gpus[:1]
        self.observe()

    @rule(gpu=st.integers(0, 2))
    def the_driver_taints_a_gpu_or_clears_it(self, gpu):
        if gpu not in self.in_vms:
            self.tainted ^= {gpu}
        self.observe()

    @rule(gpu=st.integers(0, 2))
    def a_gpu_leaves_the_bus_or_returns(self, gpu):
        if gpu not in self.gpus:
            self.gpus.append(gpu)
        elif len(self.gpus) > 1:
            self.gpus.remove(gpu)
        self.observe()

    @rule()
    def the_driver_restarts(self):
        for self.driver_is_up in (False, True):
            self.observe()
            if self.snapshot:
                self.each_claimant_has_the_gpu_that_it_got()

    @precondition(lambda self: self.snapshot)
    @invariant()
    def each_claimant_has_the_gpu_that_it_got(self):
        holds = {identify_hold(hold): hold for hold in (*self.history.holds, *self.whole_status.assignments)}
        shown = [
            (hold.pod, hold.devices[0].id, bool(hold.ended_at)) for hold in holds.values() if hold.resource == NVIDIA
        ]
        assert Counter(shown) == Counter((hold.pod, uuid(hold.gpu), hold.ended) for hold in self.vendor_truth)

    def true_reason(self, gpu):
        if gpu not in self.gpus:
            return "DeviceRemoved"
        return "DriverTainted" if gpu in self.tainted and gpu not in self.in_vms else None

    @precondition(lambda self: self.snapshot)
    @invariant()
    def each_gpu_has_one_row_with_its_true_health(self):
        rows = [row for row in self.whole_status.devices if row.resource == NVIDIA or row.source == "nvml"]
        assert len({row.id for row in rows}) == len(rows)
        shown = {row.id: row.reason for row in rows if not row.missing_since}
        expected = {uuid(gpu): self.true_reason(gpu) for gpu in (*self.gpus, *(hold.gpu for hold in self.vendor_live))}
        assert shown.keys() == expected.keys()
        assert all(shown[gpu_id] in (reason, "Flapping") for gpu_id, reason in expected.items()), (shown, expected)

    @precondition(lambda self: self.snapshot)
    @invariant()
    def just_the_claimants_that_share_a_gpu_are_marked(self):
        holders = Counter(hold.gpu for hold in self.vendor_live)
        live = [hold for hold in self.whole_status.assignments if hold.resource == NVIDIA and not hold.ended_at]
        marked = {hold.pod for hold in live if "DoubleAllocated" in hold.reasons}
        assert marked == {hold.pod for hold in self.vendor_live if holders[hold.gpu] > 1}

    @precondition(lambda self: self.snapshot and not self.snapshot.index.rows.stand_ins)
    @invariant()
    def the_free_gpus_are_the_idle_ones_that_a_claim_can_get(self):
        inventory = DeviceInventory.model_validate(
            {"metadata": {"name": "node"}, "status": self.whole_status.to_json()}
        )
        rows = [row for row in compute_capacities([inventory], {}).rows if row.resource == NVIDIA]
        busy = {hold.gpu for hold in self.vendor_live}
        counted = sum(row.used for row in rows), sum(row.free for row in rows)
        assert counted == (len(busy), len(set(self.allocatable().values()) - busy))


@dataclass
class TwinHold:
    pod: str
    resource: str
    kubelet_id: str
    hardware: str
    claimed: bool
    started: bool = False


class NodeWithTwins(RuleBasedStateMachine):
    """Two served resources list the same unshared cards. The kubelet and the scheduler count each one by itself."""

    observe, publish, step = Node.observe, Node.publish, Node.step
    on_offer, in_slices = Node.on_offer, Node.in_slices

    @initialize(first_via=VIA, second_via=VIA)
    def boot(self, first_via, second_via):
        self.spec = resource(numbers=[0, 1], via=first_via)
        self.twin_spec = resource("example.com/twin", "twin-{number}", numbers=[0, 1], via=second_via)
        self.seconds, self.unplugged, self.cordons = 0, set(), {}
        self.live, self.pods, self.checkpoint, self.claims, self.prepared = [], {}, {}, {}, {}
        self.snapshot = NodeSnapshot(Observations("node"))
        self.observe(watch_caught_up=False)

    def add_neighbours(self, seen):
        devices = []
        for pair in zip(found(self.spec), found(self.twin_spec), strict=True):
            for device, twin in (pair, reversed(pair)):
                devices.append(device.replace_in_row(same_as=[f"{twin.row.resource}={twin.row.id}"]))
        devices.sort(key=lambda device: device.key)
        return replace(seen, survey=Survey(tuple(devices), (self.spec, self.twin_spec)))

    def list_free_keys(self):
        taken = {(hold.resource, hold.kubelet_id) for hold in self.live}
        return sorted(key for key in {*self.on_offer(), *self.in_slices()} - taken if key[0] != FOREIGN)

    @precondition(lambda self: self.list_free_keys())
    @rule(picks=st.lists(PICK, min_size=1, max_size=3))
    def pods_arrive_before_any_twin_can_be_withheld(self, picks):
        news = []
        for number, pick in enumerate(picks):
            if free_keys := self.list_free_keys():
                news += self.allocate(f"pod-{self.seconds}-{number}", free_keys[pick % len(free_keys)])
        self.observe(*news)

    def allocate(self, name, key):
        resource_name, kubelet_id = key
        self.pods[name] = pod(name, phase="Pending", startTime=at(self.seconds))
        claim, offer = self.in_slices().get(key) or (None, self.snapshot.index.offers.by_id[key])
        self.live.append(TwinHold(name, resource_name, kubelet_id, offer.device.hardware, claimed=bool(claim)))
        if claim:
            self.claims[name] = claim.replace(uid=name, name=name)
            return []
        self.checkpoint[name] = Allocation(name, "main", resource_name, (kubelet_id,))
        return [HandedOut(resource_name, (kubelet_id,)), Allocated(self.checkpoint[name])]

    def must_wait(self, hold):
        """Asks as the kubelet does before it starts the container."""
        if hold.claimed:
            return bool(prepare_check.find_objection(self.snapshot, hold.pod))
        return bool(prestart_check.find_objection(self.snapshot, hold.resource, (hold.kubelet_id,), starting=()))

    @precondition(lambda self: any(not hold.started for hold in self.live))
    @rule(pick=PICK)
    def the_kubelet_tries_to_start_a_container(self, pick):
        waiting = [hold for hold in self.live if not hold.started]
        hold = waiting[pick % len(waiting)]
        if self.must_wait(hold):
            return
        hold.started = True
        if hold.claimed:
            self.prepared[hold.pod] = self.claims[hold.pod]
        statuses = [{"name": "main", "containerID": "containerd://1"}]
        started_at = self.pods[hold.pod].started_at
        self.pods[hold.pod] = pod(hold.pod, phase="Running", startTime=started_at, containerStatuses=statuses)
        self.observe()

    @precondition(lambda self: self.live)
    @rule(pick=PICK)
    def a_pod_is_deleted(self, pick):
        name = self.live.pop(pick % len(self.live)).pod
        for by_pod in (self.checkpoint, self.claims, self.prepared):
            by_pod.pop(name, None)
        self.observe(PodDeleted(self.pods.pop(name)))

    @rule(keeps_state=st.booleans())
    def the_agent_restarts(self, keeps_state):
        saved = layout.State.model_validate_json(convert.Encoder().encode(self.snapshot))
        self.snapshot = convert.restore_snapshot(saved) if keeps_state else NodeSnapshot(Observations("node"))
        adopted = Adopted(tuple(self.status.assignments))
        self.observe(adopted, *map(Allocated, self.checkpoint.values()), watch_caught_up=False)

    @invariant()
    def of_each_cards_holders_just_one_may_run_and_the_others_are_marked(self):
        marked = {hold.pod for hold in self.status.assignments if not hold.ended_at and "DeviceFull" in hold.reasons}
        for hardware in {hold.hardware for hold in self.live}:
            holders = [hold for hold in self.live if hold.hardware == hardware]
            allowed = [hold for hold in holders if hold.started or not self.must_wait(hold)]
            assert len(allowed) == 1
            assert [hold for hold in holders if hold.pod not in marked] == allowed

    @invariant()
    def an_idle_card_is_on_offer_twice_and_a_held_one_not_at_all(self):
        offers = [
            self.in_slices()[key][1] if key in self.in_slices() else self.snapshot.index.offers.by_id[key]
            for key in self.list_free_keys()
        ]
        idle = {device.hardware for device in found(self.spec)} - {hold.hardware for hold in self.live}
        assert Counter(offer.device.hardware for offer in offers) == Counter(dict.fromkeys(idle, 2))


@pytest.mark.parametrize("machine", [Node, NodeWithVendorDriver])
def test_whatever_happens_to_a_node_its_answers_are_right_or_marked(machine):
    run_state_machine_as_test(machine, settings=QUICK)


def test_whatever_happens_to_twins_only_one_pod_runs_on_their_card():
    run_state_machine_as_test(NodeWithTwins, settings=settings(QUICK, max_examples=30))


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("withhold", lambda twins: twins.offers),
        ("list_obstacles", lambda *_: ()),
        ("_goes_first", lambda *_: True),
    ],
    ids=["a twin stays on offer", "the later pod does not wait", "both pods wait"],
)
def test_the_check_finds_a_fault_in_the_handling_of_twins(monkeypatch, name, fault):
    monkeypatch.setattr(Twins, name, fault)
    with pytest.raises(AssertionError):
        run_state_machine_as_test(NodeWithTwins, settings=QUICK)


def test_the_check_finds_a_hold_that_follows_its_name(monkeypatch):
    def follow_the_name(shown, report, offered, id_by_name):
        return id_by_name.get(shown.kubelet_id, shown.id)

    monkeypatch.setattr(observed_drivers, "_find_present_id", follow_the_name)
    with pytest.raises(AssertionError):
        run_state_machine_as_test(NodeWithVendorDriver, settings=QUICK)


def test_a_claim_on_a_pulled_card_takes_no_room_from_the_device_plugin_that_serves_its_resource_next():
    node = Node()
    node.boot(resource(numbers=[2], via="DRA"))
    node.a_pod_starts(pick=1)
    node.a_card_is_pulled_or_put_back(2)
    node.the_spec_is_edited(resource(numbers=[0]))
    inventory = DeviceInventory.model_validate({"metadata": {"name": "node"}, "status": node.status.to_json()})
    cards = compute_capacities([inventory], {}).rows[0]
    assert (cards.capacity, cards.used, cards.free) == (2, 1, 1)


def test_a_pod_is_not_blamed_for_a_cordon_that_replaced_an_earlier_one_while_the_agent_was_down():
    node = Node()
    node.boot(resource(numbers=[0]))
    node.toggle_cordon("fpga-b")
    node.a_pod_starts(pick=2)
    assert [hold.reason for hold in node.status.assignments] == ["DeviceCordoned"]
    node.the_agent_stops_or_starts()
    node.toggle_cordon("fpga-b")
    node.toggle_cordon("fpga-b")
    node.the_agent_stops_or_starts()
    assert [hold.reason for hold in node.status.assignments] == [None]


def erasing_the_earlier_hold(ledger, allocation, *arguments, follow=Ledger.follow_checkpoint, **options):
    live = {
        key: hold for key, hold in ledger.live.items() if key != allocation.key or hold.has_same_ids(allocation.ids)
    }
    return follow(replace(ledger, live=live), allocation, *arguments, **options)


def settling_only_within_one_way(previous, wanted, *arguments, settle=offers._keep_held_offers):
    ways = {offer.via_dra for offer in wanted}
    return settle([offer for offer in previous if offer.via_dra in ways or not ways], wanted, *arguments)


def ending_unmarked(hold, last, now, watch_caught_up, end=holds.end):
    return end(hold, last, now, watch_caught_up=watch_caught_up).with_assignment(end_estimated=False)


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Ledger, "follow_checkpoint", erasing_the_earlier_hold),
        (holds, "end", ending_unmarked),
        (offers, "_keep_held_offers", lambda previous, wanted, *_: list(wanted)),
        (offers, "_keep_held_offers", settling_only_within_one_way),
        (prepare_check, "_cordoned", lambda *_: None),
    ],
    ids=[
        "a new allocation erases the last",
        "an unseen end passes for true",
        "an edit reaches a held card",
        "a held card changes its way of serving",
        "a claim gets past a cordon",
    ],
)
def test_the_check_finds_a_fault_that_is_put_back(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError):
        run_state_machine_as_test(Node, settings=QUICK)
