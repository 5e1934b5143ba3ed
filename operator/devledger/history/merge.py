"""The one way in which assignments become `HoldRecord`s, and two records of one pod become one.

An assignment is one container's devices of one resource. The same assignment can arrive several times: from the
inventory while it runs, from the inventory again once it has ended, and from the history. `build_records` keeps the
best version of each, and joins those of a pod into one record, with a `DeviceUse` for each stretch of time on a device.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from devledger.api import limits
from devledger.api.activity import DeviceActivity
from devledger.api.status import Assignment, Device, HeldDevice
from devledger.history import outcomes
from devledger.history.buffer import identify_hold
from devledger.history.errors import (
    coverage_of_unreported_end,
    join_trouble,
    merge_disturbances,
    merge_errors,
    merge_health_changes,
)
from devledger.history.outcomes import Outcome
from devledger.history.owners import workload_of
from devledger.history.records import UNKNOWN, DeviceUse, Holding, HoldRecord
from devledger.history.shares import find_share
from devledger.history.stored import DeviceFacts, HardwareGuesser, Sighting, ending_of_assignment
from devledger.history.use_activity import with_activity, with_activity_totals

_END_OF_TIME = datetime.max.replace(tzinfo=UTC)
"""Stands in for the end of a hold that is still running, where ends are compared."""


def build_records(
    node: str,
    assignments: Iterable[Assignment],
    rows: Sequence[Device] = (),
    identified: Iterable[tuple[DeviceFacts, str]] = (),
) -> list[HoldRecord]:
    """Returns one record for each pod among the node's assignments, which come oldest version first.

    The inventory's `rows` fill in what an assignment leaves out. `identified` has further devices of the node whose
    hardware IDs are known, for the assignments that were stored without any.
    """
    best_versions: dict[tuple[object, ...], Assignment] = {}
    for assignment in assignments:
        key = identify_hold(assignment)
        earlier = best_versions.get(key)
        if earlier is None or not _has_more_reliable_end(earlier, assignment):
            best_versions[key] = assignment

    by_pod: defaultdict[str, list[Assignment]] = defaultdict(list)
    for assignment in best_versions.values():
        if assignment.devices and not assignment.is_for_others:
            by_pod[assignment.pod_uid].append(assignment)

    devices = _NodeDevices(node, list(best_versions.values()), rows, identified)
    return [_build_record(devices, of_pod) for of_pod in by_pod.values()]


def merge_records(older: HoldRecord, newer: HoldRecord) -> HoldRecord:
    """Returns what two records of one pod tell together. Either may lack some uses, and `newer` may be stale."""
    # `main` decides the end and the outcome, and `other` only adds what `main` lacks.
    # After `Reallocated` the pod went on with other devices, so the other record tells how it stands.
    if older.outcome == Outcome.REALLOCATED:
        main, other = newer, older
    elif newer.outcome == Outcome.REALLOCATED or _has_more_reliable_end(older, newer):
        main, other = older, newer
    else:
        main, other = newer, older

    containers = list(dict.fromkeys(main.containers + other.containers))
    uses = []
    for use in main.uses:
        use = _with_share_from(other, use, main)
        uses.append(_with_containers(use, Holding(main, use).containers, containers))
    for use in other.uses:
        if any(_is_same_use(use, kept) for kept in main.uses):
            continue
        if main.ended_at and not use.ended_at:
            use = _with_estimated_end(use, main.ended_at)
        uses.append(_with_containers(use, Holding(other, use).containers, containers))
    uses.sort(key=_order_of_uses)

    first = min(main, other, key=lambda record: record.started_at)
    merged = main.replace(
        uses=uses,
        devices=_ids_of(uses),
        started_at=first.started_at,
        start_estimated=first.start_estimated,
        restarts=max(main.restarts, other.restarts),  # A record that lacks some containers lacks their restarts too.
        containers=containers,
        errors=merge_errors([main, other]),
        health_changes=merge_health_changes([main, other]),
        disturbances=merge_disturbances([main, other]),
    )
    return with_activity_totals(merged)


def close_record(record: HoldRecord, at: datetime) -> HoldRecord:
    """Ends a running hold that has disappeared without a reported end. Its true end replaces this one if it comes."""
    uses = []
    for use in record.uses:
        uses.append(use if use.ended_at else _with_estimated_end(use, max(at, use.started_at)))
    ended_at = max(at, record.started_at)
    kernel_log = coverage_of_unreported_end(record)
    closed = record.replace(
        uses=uses, ended_at=ended_at, end_estimated=True, kernel_log=kernel_log, **outcomes.UNKNOWN._asdict()
    )
    return with_activity_totals(closed)


def _with_estimated_end(use: DeviceUse, ended_at: datetime) -> DeviceUse:
    return with_activity(use.replace(ended_at=ended_at, estimated=True), use)


def _has_more_reliable_end(older: Assignment | HoldRecord, newer: Assignment | HoldRecord) -> bool:
    """Returns whether the older version's end should be kept in place of the newer one's.

    An ended hold does not start running again, unless its node was lost and has returned. An exact end is not replaced
    by an estimate.
    """
    if older.ended_at is None:
        return False
    if newer.ended_at is None:
        return older.outcome != Outcome.NODE_LOST
    return newer.end_estimated and not older.end_estimated


def _is_same_use(use: DeviceUse, other: DeviceUse) -> bool:
    """Returns whether two uses by one pod are versions of the same use.

    Equal names are enough, because a pod never has two devices of one name at a time, and an inferred hardware ID may
    differ from the real one.
    """
    same_device = use.hardware_id == other.hardware_id or (use.resource, use.id) == (other.resource, other.id)
    return same_device and use.overlaps(other)


def _with_share_from(other: HoldRecord, use: DeviceUse, record: HoldRecord) -> DeviceUse:
    """Returns `use`, which is of `record`, with the other record's share of the device if that is better known.

    The oldest stored shares lack the device's total memory or its replica count, which a record from the inventory may
    have. And a record that lacks some of the pod's containers lacks their shares too.
    """
    for other_use in other.uses:
        if not _is_same_use(use, other_use):
            continue
        if set(Holding(other, other_use).containers) > set(Holding(record, use).containers):
            return use.replace(share=other_use.share, claims=other_use.claims, memory_mib=other_use.memory_mib)
        lacks_share = use.share == 1 and use.estimated
        if lacks_share and other_use.share < 1 and other_use.memory_mib == use.memory_mib:
            times_estimated = record.start_estimated or record.end_estimated
            return use.replace(share=other_use.share, claims=other_use.claims, estimated=times_estimated)
    return use


def _with_containers(use: DeviceUse, of_use: list[str], of_record: list[str]) -> DeviceUse:
    """Returns the use with its containers set. They are left out if they are the same as the record's."""
    containers = None if set(of_use) == set(of_record) else of_use
    return use if containers == use.containers else use.replace(containers=containers)


def _order_of_uses(use: DeviceUse) -> tuple[object, ...]:
    return use.started_at, use.resource, use.id


def _ids_of(uses: Iterable[DeviceUse]) -> list[str]:
    return list(dict.fromkeys(use.id for use in uses))


class _NodeDevices:
    """What is known of a node's devices beyond what one assignment says."""

    def __init__(
        self,
        node: str,
        assignments: Sequence[Assignment],
        rows: Sequence[Device],
        identified: Iterable[tuple[DeviceFacts, str]],
    ) -> None:
        self.node = node
        self._assignments = assignments
        self._rows = rows
        self._identified = identified

    @cached_property
    def row_by_name(self) -> dict[tuple[str | None, str], Device]:
        return {(row.resource, row.id): row for row in self._rows}

    def hardware_id_of(self, resource: str, device: HeldDevice | Device) -> str:
        return device.hardware_id or self._guesser.guess(DeviceFacts.of(resource, device))

    @cached_property
    def _guesser(self) -> HardwareGuesser:
        identified = list(self._identified)
        sightings = []
        for assignment in self._assignments:
            for device in assignment.devices:
                facts = DeviceFacts.of(assignment.resource, device)
                if device.hardware_id:
                    identified.append((facts, device.hardware_id))
                else:
                    sightings.append(Sighting(facts, assignment.started_at, assignment.ended_at or _END_OF_TIME))
        for row in self._rows:
            if row.hardware_id:
                identified.append((DeviceFacts.of(row.resource, row), row.hardware_id))
            elif not row.missing_since:
                sightings.append(Sighting(DeviceFacts.of(row.resource, row), _END_OF_TIME, _END_OF_TIME))
        return HardwareGuesser(self.node, identified, sightings)


def _build_record(devices: _NodeDevices, assignments: Sequence[Assignment]) -> HoldRecord:
    first = min(assignments, key=lambda assignment: assignment.started_at)
    decisive = pick_decisive(assignments)
    owner = next((assignment.owner for assignment in assignments if assignment.owner), None)
    containers = list(dict.fromkeys(assignment.container for assignment in assignments if assignment.container))
    uses = _build_uses(devices, assignments, containers)
    ending = ending_of_assignment(decisive) if decisive.ended_at else None
    record = HoldRecord(
        node=devices.node,
        namespace=decisive.namespace,
        pod=decisive.pod,
        pod_uid=decisive.pod_uid,
        owner=owner,
        workload=workload_of(owner, first.started_at),
        devices=_ids_of(uses),
        started_at=first.started_at,
        ended_at=decisive.ended_at,
        outcome=ending.outcome if ending else None,
        ended_by=ending.ended_by if ending else None,
        preempted_by=decisive.preempted_by,
        exit_code=ending.exit_code if ending else decisive.exit_code,
        failed=ending.failed if ending else False,
        restarts=count_restarts(assignments),
        lacks_files=any(assignment.verified is False for assignment in assignments),
        start_estimated=first.start_estimated,
        end_estimated=decisive.end_estimated,
        containers=containers,
        labels=decisive.labels,
        pod_created_at=decisive.pod_created_at,
        uses=uses,
        **join_trouble(assignments)._asdict(),
    )
    return with_activity_totals(record)


def pick_decisive(assignments: Sequence[Assignment]) -> Assignment:
    """Returns the assignment that tells how a pod stands: one that still runs, or else the last and worst to end."""

    def rank(assignment: Assignment) -> tuple[object, ...]:
        is_final = assignment.outcome != Outcome.REALLOCATED
        ended_at = assignment.ended_at or _END_OF_TIME
        return ended_at, is_final, assignment.failed, bool(assignment.exit_code), assignment.container

    return max(assignments, key=rank)


def count_restarts(assignments: Iterable[Assignment]) -> int:
    """Returns how often a pod's containers were restarted. Each assignment of a container repeats its count."""
    by_container: dict[str, int] = {}
    for assignment in assignments:
        by_container[assignment.container] = max(by_container.get(assignment.container, 0), assignment.restarts)
    return sum(by_container.values())


class _Replica(NamedTuple):
    """One kubelet ID of an assignment, as a use of its own."""

    kubelet_id: str
    """Empty for a device that the assignment names or counts without listing its kubelet IDs."""
    use: DeviceUse

    @property
    def is_only_counted(self) -> bool:
        return not self.kubelet_id and self.use.id == UNKNOWN


def _replicas_of(devices: _NodeDevices, assignment: Assignment) -> Iterator[_Replica]:
    """Yields the devices that the assignment lists in full, then those it lists by ID, then those it only counts."""
    listed_ids = {device.id for device in assignment.devices}
    times_estimated = assignment.start_estimated or assignment.end_estimated
    # The oldest stored holds, which have no `podCreatedAt`, were cut to this length without a count of the rest.
    is_full = len(listed_ids) == limits.IDS_SHOWN_PER_ASSIGNMENT
    may_be_cut = is_full and not assignment.omitted and assignment.pod_created_at is None
    claim = None if assignment.borrowed else assignment.claim  # A borrowed hold repeats another namespace's claim.

    def use_of(device: HeldDevice | Device, share: float, memory: int | None, *, estimated: bool) -> DeviceUse:
        return DeviceUse(
            id=device.id,
            hardware_id=devices.hardware_id_of(assignment.resource, device),
            resource=assignment.resource,
            model=device.model,
            serial=device.serial,
            parent=device.parent,
            share=share,
            claims={claim: share} if claim else {},
            memory_mib=memory,
            started_at=assignment.started_at,
            ended_at=assignment.ended_at,
            estimated=estimated or times_estimated or may_be_cut,
        )

    omitted_replicas = dict(assignment.omitted_devices)
    for device in assignment.devices:
        share = find_share(assignment, device, devices.row_by_name.get((assignment.resource, device.id)))
        fraction = share.fraction
        if device.device_replicas and not device.memory_mib:  # The first listed replica stands for the omitted ones.
            fraction = min(fraction * (1 + omitted_replicas.pop(device.id, 0)), 1)
        use = use_of(device, fraction, device.memory_mib, estimated=device.unknown or share.estimated)
        yield _Replica(device.kubelet_id, use)

    for device_id, replica_count in omitted_replicas.items():
        if device_id not in listed_ids:
            # Devices of one resource nearly always have the same number of replicas.
            like_listed = HeldDevice(id=device_id, kubelet_id="", device_replicas=assignment.devices[0].device_replicas)
            fraction = min(find_share(assignment, like_listed, None).fraction * replica_count, 1)
            row = devices.row_by_name.get((assignment.resource, device_id))
            yield _Replica("", use_of(row or like_listed, fraction, None, estimated=False))

    if assignment.unattributed_id_count:
        yield _Replica(
            "", use_of(HeldDevice(id=UNKNOWN, kubelet_id=""), assignment.unattributed_id_count, None, estimated=True)
        )


def _count_unnamed_devices(assignments: Sequence[Assignment]) -> int:
    """Returns how many devices a pod has among those that its assignments only count.

    Containers have different devices, so their counts add up. But the kubelet passes an init container's devices on to
    later containers, and several containers may use one claim. Such containers list a kubelet ID in common, so the
    result is the largest sum over containers that have none in common.
    """
    largest_sum = 0
    for first in assignments:
        count = first.unattributed_id_count
        taken_ids = _list_kubelet_ids(first)
        for other in assignments:
            other_ids = _list_kubelet_ids(other)
            if taken_ids.isdisjoint(other_ids):
                count += other.unattributed_id_count
                taken_ids |= other_ids
        largest_sum = max(largest_sum, count)
    return largest_sum


def _list_kubelet_ids(assignment: Assignment) -> set[tuple[str, str | None, str]]:
    return {(assignment.resource, assignment.claim, device.kubelet_id) for device in assignment.devices}


@dataclass
class _Stretch:
    """A pod's replicas of one device whose times overlap."""

    span: DeviceUse
    """The first replica's use, extended to the last end."""
    replicas: dict[tuple[str | None, str], DeviceUse] = field(default_factory=dict)
    """By claim and kubelet ID, so that containers which have the same replica count it once."""
    with_unnamed_devices: list[Assignment] = field(default_factory=list)
    """The assignments that only count some of their devices. Those have no kubelet ID to be a key of `replicas`."""
    containers: list[str] = field(default_factory=list)
    activity: DeviceActivity | None = None
    """What was measured of the device. Each container repeats it, so it comes from the one that had it until last."""
    activity_until: datetime | None = None

    def add(self, assignment: Assignment, replica: _Replica) -> None:
        span, use = self.span, replica.use
        if use is not span:
            ended_at = max(span.ended_at, use.ended_at) if span.ended_at and use.ended_at else None
            self.span = span.replace(ended_at=ended_at, estimated=span.estimated or use.estimated)
        if replica.is_only_counted:
            self.with_unnamed_devices.append(assignment)
        else:
            self.replicas[assignment.claim, replica.kubelet_id] = use
        if assignment.container and assignment.container not in self.containers:
            self.containers.append(assignment.container)
        held_until = assignment.ended_at or _END_OF_TIME
        for entry in assignment.activity:
            if entry.device == use.id and (self.activity_until is None or held_until > self.activity_until):
                self.activity, self.activity_until = entry, held_until

    def as_one_use(self) -> DeviceUse:
        use = self._add_up_replicas()
        return with_activity(use, self.activity) if self.activity else use

    def _add_up_replicas(self) -> DeviceUse:
        """Returns one use with the replicas' shares added up. A known device counts as at most one."""
        if len(self.replicas) + len(self.with_unnamed_devices) == 1:
            return self.span
        share = math.fsum(use.share for use in self.replicas.values())
        if self.with_unnamed_devices:
            share += _count_unnamed_devices(self.with_unnamed_devices)
            return self.span.replace(share=share, claims={}, memory_mib=None)
        if self.span.id != UNKNOWN:
            share = min(share, 1)
        claims: dict[str, float] = {}
        for use in self.replicas.values():
            for claim, claim_share in use.claims.items():
                claims[claim] = min(claims.get(claim, 0) + claim_share, share)
        memories = [use.memory_mib or 0 for use in self.replicas.values()]
        return self.span.replace(share=share, claims=claims, memory_mib=sum(memories) if all(memories) else None)


def _build_uses(devices: _NodeDevices, assignments: Iterable[Assignment], containers: list[str]) -> list[DeviceUse]:
    """Joins a pod's replicas of each device into one use for each continuous stretch of time."""
    stretches_by_device: defaultdict[str, list[_Stretch]] = defaultdict(list)
    for assignment in sorted(assignments, key=lambda assignment: assignment.started_at):
        for replica in _replicas_of(devices, assignment):
            stretches = stretches_by_device[replica.use.hardware_id]
            if not stretches or not stretches[-1].span.overlaps(replica.use):
                stretches.append(_Stretch(replica.use))
            stretches[-1].add(assignment, replica)

    uses = []
    for stretches in stretches_by_device.values():
        for stretch in stretches:
            uses.append(_with_containers(stretch.as_one_use(), stretch.containers, containers))
    return sorted(uses, key=_order_of_uses)
