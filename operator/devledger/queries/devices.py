"""The query behind `devledger devices`: every device, with the pods that hold it at present."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from devledger.api.model import Model, Time
from devledger.api.status import Assignment, Device, HeldDevice
from devledger.devices import dra
from devledger.devices.selector import MATCH_ALL, Selector, collect_facts
from devledger.history.records import Holding
from devledger.placement.topology import build_layout
from devledger.queries.census import Census, DeviceName, Scope, build_reported_row, find_abridged_gaps, read_census
from devledger.queries.query import Answer, Gap, GapReason, list_gap_reasons, select_gaps_of_nodes
from devledger.queries.reader import Reader


class Holder(Model):
    """A pod that holds a device now."""

    namespace: str
    pod: str
    pod_uid: str
    containers: list[str]
    started_at: Time
    start_estimated: bool = False
    memory_mib: int | None = None
    """The sum of its containers' shares of the device's memory, or None if it holds more than shares."""

    @classmethod
    def from_holding(cls, holding: Holding) -> "Holder":
        record, use = holding
        return cls(
            namespace=record.namespace,
            pod=record.pod,
            pod_uid=record.pod_uid,
            containers=holding.containers,
            started_at=use.started_at,
            start_estimated=holding.start_estimated,
            memory_mib=use.memory_mib,
        )

    @classmethod
    def from_simple_hold(cls, assignment: Assignment, device: HeldDevice) -> "Holder":
        """Returns what `from_holding` does for a pod that has only this assignment."""
        return cls(
            namespace=assignment.namespace,
            pod=assignment.pod,
            pod_uid=assignment.pod_uid,
            containers=[assignment.container] if assignment.container else [],
            started_at=assignment.started_at,
            start_estimated=assignment.start_estimated,
            memory_mib=device.memory_mib,
        )


class ListedDevice(NamedTuple):
    """One row of the answer."""

    node: str
    device: Device
    holders: list[Holder]
    incomplete: list[GapReason]
    island: int | None = None
    """The index of the device's island in its resource's topology."""

    @property
    def memory_mib(self) -> int | None:
        return dra.memory_mib(self.device)


class _RowWithHolders(NamedTuple):
    """A device with its present holders, of which there may be none."""

    node: str
    row: Device
    holders: list[Holder]


@dataclass(frozen=True)
class Devices:
    """Lists the devices. With a namespace, the answer has only the devices that its pods hold."""

    node: str | None = None
    scope: Scope = field(default_factory=Scope)
    selector: Selector = MATCH_ALL

    async def answer(self, cluster: Reader) -> Answer[ListedDevice]:
        census = await read_census(cluster, self.scope, self.node)
        census.gaps += cluster.gaps
        return self.answer_from_census(census)

    def answer_from_census(self, census: Census) -> Answer[ListedDevice]:
        """Computes the answer without reading the cluster."""
        running = []
        for holding in census.iter_holdings():
            in_scope = self.scope.only_namespace in (None, holding.record.namespace)
            if holding.use.ended_at is None and in_scope and not census.is_only_counted(holding):
                running.append(holding)

        holders = [(DeviceName.from_holding(holding), Holder.from_holding(holding)) for holding in running]
        for node, assignment in census.simple_holds:
            if self.scope.only_namespace in (None, assignment.namespace):
                for device in assignment.devices:
                    name = DeviceName(node, assignment.resource, device.id)
                    holders.append((name, Holder.from_simple_hold(assignment, device)))

        gaps = [*census.gaps, *census.find_unknown_device_gaps(running)]
        candidates = []
        for held_row in _join_rows_with_holders(census, holders):
            if self.node not in (None, held_row.node):
                continue
            if self.scope.only_namespace and not held_row.holders:
                continue
            candidates.append(held_row)
            gaps += find_abridged_gaps(held_row.node, [held_row.row], self.selector)
        candidates.sort(key=lambda held_row: held_row.node)

        selected = [held_row for held_row in candidates if self.selector.matches(held_row.row)]
        why_empty = None
        if candidates and not selected:
            why_empty = self.selector.explain_mismatch([collect_facts(held_row.row) for held_row in candidates])
        return Answer(
            _build_listed_devices(selected, census, gaps),
            select_gaps_of_nodes(gaps, [self.node]) if self.node else gaps,
            found=bool(candidates or not self.node),
            why_empty=why_empty,
        )


def _join_rows_with_holders(census: Census, running: Iterable[tuple[DeviceName, Holder]]) -> list[_RowWithHolders]:
    """Gives each row its holders. A device that is in two resources is held in both, whichever a pod asked for."""
    row_by_name = {DeviceName(node, row.resource, row.id): row for node, row in census.devices}
    by_name: defaultdict[DeviceName, list[Holder]] = defaultdict(list)
    by_hardware: defaultdict[tuple[str, str | None], list[Holder]] = defaultdict(list)
    for name, holder in running:
        row = row_by_name.get(name)
        if row and row.hardware_id:
            by_hardware[name.node, row.hardware_id].append(holder)
        else:
            by_name[name].append(holder)

    held_rows = []
    for node, row in census.devices:
        holders = by_hardware.get((node, row.hardware_id))
        if not holders:
            holders = by_name.pop(DeviceName(node, row.resource, row.id), [])
        held_rows.append(_RowWithHolders(node, row, holders))

    # What is left in `by_name` has no row. A resource with very many opaque IDs lists none, but its holds name them.
    held_devices = dict(census.held_devices) if by_name else {}
    for name, holders in by_name.items():
        device = held_devices.get(name) or HeldDevice(id=name.id, kubelet_id="")
        held_rows.append(_RowWithHolders(name.node, build_reported_row(name.resource, device), holders))
    return held_rows


def _build_listed_devices(
    held_rows: Iterable[_RowWithHolders], census: Census, gaps: Iterable[Gap]
) -> list[ListedDevice]:
    gaps_by_node: defaultdict[str | None, list[Gap]] = defaultdict(list)
    for gap in gaps:
        gaps_by_node[gap.node].append(gap)
    layouts = {}
    for node, status in census.statuses.items():
        for resource in status.resources:
            layouts[node, resource.name] = build_layout(resource.topology)

    listed = []
    for node, row, holders in held_rows:
        layout = layouts.get((node, row.resource or ""))
        island = layout.island_of(row.index) if layout else None
        incomplete = list_gap_reasons(gaps_by_node[None] + gaps_by_node[node])
        listed.append(ListedDevice(node, row, holders, incomplete, island))
    return listed
