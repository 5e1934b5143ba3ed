"""The query behind `devledger idle`: the running pods that do no work on a device, and since when.

The inventories say which holders are idle. A tenant's answer comes from its bindings, which say the same of its own
pods. `idle_gaps.py` tells where an idle holder would not show.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from pydantic import Field

from devledger.api.kinds import DeviceHistory, DeviceInventory
from devledger.api.model import Model, Time, now
from devledger.api.packed import PackedSequence, pack
from devledger.api.reasons import InventoryReason
from devledger.api.status import Assignment, Device
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.history.filters import Filter
from devledger.history.idle_time import find_last_idle_start
from devledger.history.merge import build_records
from devledger.history.recent_usage import UsageBook
from devledger.history.records import DeviceUse, HoldRecord
from devledger.history.usage import UsageOptions, UsagePart
from devledger.history.use_activity import find_silent_since
from devledger.queries.census import find_not_ready_gaps
from devledger.queries.idle_gaps import find_not_measured_gaps
from devledger.queries.past import HistorySource
from devledger.queries.query import Answer, Gap, GapReason, list_gap_reasons, select_gaps_of_nodes
from devledger.queries.reader import Reader
from devledger.queries.recent import read_assignments_of_bindings
from devledger.queries.saved_inventories import SavedInventories
from devledger.queries.unknown_names import UnknownName, find_unknown_name, find_unknown_name_in_cluster


class IdleHolder(Model):
    """A running pod on one device that it does no work on."""

    namespace: str
    pod: str
    pod_uid: str
    owner: str | None = None
    workload: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    node: str
    device: str
    hardware_id: str
    resource: str
    model: str | None = None
    share: float = 1
    """The pod's fraction of the device, before any division among its neighbours."""
    idle_since: Time
    idle_seconds: int
    """The length of the present idle period, without the time that the agent could not measure."""
    parts: list[UsagePart] = Field(default_factory=list)
    """The device time that is billed for this period, if `Idle.split_by` asks for it."""
    incomplete: list[GapReason] = Field(default_factory=list)


@dataclass(frozen=True)
class _NodeHolds:
    """What is known of a node that has an idle holder."""

    name: str
    records: list[HoldRecord]
    rows: Sequence[Device] = ()
    silent_since: datetime | None = None

    def with_earlier_records(self, earlier: Sequence[HoldRecord]) -> "_NodeHolds":
        listed_uids = {record.pod_uid for record in self.records}
        deleted = [record for record in earlier if record.pod_uid not in listed_uids]
        return replace(self, records=self.records + deleted)


@dataclass(frozen=True)
class Idle:
    """Lists the idle holders that the filter admits, with the longest idle time first."""

    wanted: Filter = field(default_factory=Filter)
    min_seconds: float = 0
    split_by: tuple[str, ...] | None = None
    """If this is set, each row has the `parts` from which its cost follows, split by these device facts."""
    everywhere: bool = False
    """Whether the user asked for all namespaces with -A. A tenant's answer is then not narrowed to its own."""
    now: datetime = field(default_factory=now)

    async def answer(self, cluster: Reader) -> Answer[IdleHolder]:
        try:
            nodes, gaps = await self._read_inventories(cluster)
        except ForbiddenError:
            nodes, gaps = await self._read_bindings(cluster)
        answer = self._build_answer(nodes, gaps + cluster.gaps, self.now)
        if answer.rows:
            return answer
        return _with_unknown_name(answer, await find_unknown_name_in_cluster(cluster, self.wanted))

    async def answer_from_saved(self, past: HistorySource, inventories: SavedInventories) -> Answer[IdleHolder]:
        """Answers as of the time at which the files were saved. `past` must have the holds of all namespaces."""
        ended_by_node: defaultdict[str, list[bytes]] = defaultdict(list)
        if self.split_by is not None:
            for record in await past.tier.holds(Filter(node=self.wanted.node)):
                if record.ended_at and any(_may_be_divided(use) for use in record.uses):
                    ended_by_node[record.node].append(pack(record))

        gaps = []
        for inventory in inventories.read(self.wanted.node):
            gaps += self._find_gaps(inventory)

        def iter_nodes() -> Iterator[_NodeHolds]:
            """A file may be very large, so only one node's records are unpacked at a time."""
            for inventory in inventories.read(self.wanted.node):
                if node := _find_node_with_idle_holder(inventory):
                    yield node.with_earlier_records(PackedSequence(HoldRecord, ended_by_node[node.name]))

        answer = self._build_answer(iter_nodes(), gaps, min(past.saved_at or self.now, self.now))
        if answer.rows:
            return answer
        return _with_unknown_name(answer, find_unknown_name(self.wanted, await past.tier.names(None)))

    async def _read_inventories(self, cluster: Reader) -> tuple[list[_NodeHolds], list[Gap]]:
        nodes, gaps = [], []
        async for inventory in _read_inventories_of(cluster, self.wanted.node):
            gaps += self._find_gaps(inventory)
            if node := _find_node_with_idle_holder(inventory):
                nodes.append(node)
        if self.split_by is not None:
            message = "You may not read devicehistories, so a cost is too high if a deleted pod shared the device."
            with cluster.gap_if_forbidden(message):
                nodes = [await self._add_deleted_neighbours(cluster, node) for node in nodes]
        return nodes, gaps

    async def _add_deleted_neighbours(self, cluster: Reader, node: _NodeHolds) -> _NodeHolds:
        """A pod's bill depends on those that it has shared a device with, and only the history has the deleted ones."""
        if not any(_may_be_divided(use) for _, use in self._iter_idle_uses(node)):
            return node
        history = await cluster.get(DeviceHistory, kinds.HISTORIES, node.name)
        return node.with_earlier_records(build_records(node.name, history.holds, node.rows)) if history else node

    async def _read_bindings(self, cluster: Reader) -> tuple[list[_NodeHolds], list[Gap]]:
        namespace = self.wanted.namespace or (None if self.everywhere else cluster.client.namespace)
        nodes = []
        for node, assignments in (await read_assignments_of_bindings(cluster, namespace)).items():
            if _has_idle_holder(assignments):
                nodes.append(_NodeHolds(node, build_records(node, assignments)))
        message = (
            f"You may not list deviceinventories, so this comes from the bindings in {namespace or 'all namespaces'}. "
            "They do not tell whether a node can measure activity, or whether its agent still reports."
        )
        return nodes, [Gap(GapReason.FORBIDDEN, message)]

    def _find_gaps(self, inventory: DeviceInventory) -> list[Gap]:
        return [*find_not_ready_gaps(inventory), *find_not_measured_gaps(inventory, self.wanted)]

    def _iter_idle_uses(self, node: _NodeHolds) -> Iterator[tuple[HoldRecord, DeviceUse]]:
        for record in node.records:
            if self.wanted.admits(record):
                for use in record.uses:
                    if use.ended_at is None and use.idle_since and self.wanted.admits_use(use):
                        yield record, use

    def _build_answer(self, nodes: Iterable[_NodeHolds], gaps: list[Gap], until: datetime) -> Answer[IdleHolder]:
        # A device that is not measured leaves rows out, and casts no doubt on those that are listed.
        gaps_of_rows = [gap for gap in gaps if gap.reason is not GapReason.NOT_MEASURED]
        rows = []
        for node in nodes:
            reasons = list_gap_reasons(select_gaps_of_nodes(gaps_of_rows, [node.name]))
            for row in self._iter_rows(node, min(node.silent_since or until, until)):
                rows.append(row.replace(incomplete=reasons))
        rows.sort(key=lambda row: (-row.idle_seconds, row.namespace, row.pod, row.node, row.device))
        return Answer(rows, gaps)

    def _iter_rows(self, node: _NodeHolds, until: datetime) -> Iterator[IdleHolder]:
        book = UsageBook()
        if self.split_by is not None:
            book.add(node.name, node.records, node.rows, gone_at=None)
        for record, use in self._iter_idle_uses(node):
            start = find_last_idle_start(use)
            if start is None:
                continue
            since = datetime.fromtimestamp(start, UTC)
            end = max(until, use.counted_until or since)  # The node's clock may be ahead of this one.
            idle_seconds = int(end.timestamp()) - start
            if idle_seconds < self.min_seconds:
                continue
            yield IdleHolder(
                **record.model_dump(include={"namespace", "pod", "pod_uid", "owner", "workload", "labels", "node"}),
                **use.model_dump(include={"hardware_id", "resource", "model", "share", "idle_since"}),
                device=use.id,
                idle_seconds=idle_seconds,
                parts=self._count_billed_time(book, record, use, since, end),
            )

    def _count_billed_time(
        self, book: UsageBook, record: HoldRecord, use: DeviceUse, since: datetime, until: datetime
    ) -> list[UsagePart]:
        """Returns what `usage` gives for this pod, device and period."""
        if self.split_by is None:
            return []
        of_use = Filter(devices=(use.hardware_id,), resource=use.resource, since=since)
        report = book.sum_device_hours([record], (), (), of_use, UsageOptions(("node",), split_by=self.split_by), until)
        (total,) = report.totals
        return total.parts


async def _read_inventories_of(cluster: Reader, node: str | None) -> AsyncIterator[DeviceInventory]:
    """Yields the inventory of that node, or else those of all nodes."""
    if node is None:
        async for listed in cluster.read(DeviceInventory, kinds.INVENTORIES):
            yield listed
    elif inventory := await cluster.get(DeviceInventory, kinds.INVENTORIES, node):
        yield inventory


def _has_idle_holder(assignments: Sequence[Assignment]) -> bool:
    for assignment in assignments:
        if assignment.ended_at is None and any(entry.idle_since for entry in assignment.activity):
            return True
    return False


def _find_node_with_idle_holder(inventory: DeviceInventory) -> _NodeHolds | None:
    """Building records is slow, so it is done only for the nodes that will have a row."""
    name, status = inventory.metadata.name, inventory.status
    if status.unready_reason == InventoryReason.NODE_NOT_FOUND or not _has_idle_holder(status.assignments):
        return None
    records = build_records(name, status.assignments, status.devices)
    return _NodeHolds(name, records, status.devices, find_silent_since(status))


def _may_be_divided(use: DeviceUse) -> bool:
    """Returns whether other pods can have had the device during this use."""
    return bool(use.claims) or use.share < 1 or use.memory_mib is not None or use.estimated


def _with_unknown_name(answer: Answer[IdleHolder], unknown: UnknownName | None) -> Answer[IdleHolder]:
    if unknown is None:
        return answer
    return replace(answer, found=not unknown.is_certain, why_empty=unknown.message)
