"""The tier that needs no archive. It answers from DeviceHistories and inventories, which it holds in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise

from devledger.api.kinds import DeviceHistory
from devledger.api.model import now
from devledger.api.names import EXPIRED_HISTORIES, is_retest_owner
from devledger.api.packed import PackedList
from devledger.api.status import Assignment, Change, ChangeType, Device, drop_transient
from devledger.history import suspects
from devledger.history.buffer import complete_since
from devledger.history.cordon_log import list_cordon_changes
from devledger.history.filters import Filter
from devledger.history.known_names import KnownNames, NameCollector
from devledger.history.label_keys import LabelKeys, find_unrecorded_labels
from devledger.history.merge import build_records
from devledger.history.recent_usage import UsageBook
from devledger.history.records import HoldRecord, NodeChange
from devledger.history.stored import with_hardware_ids
from devledger.history.tenures import collect_tenures, find_hardware_id_at
from devledger.history.tier import Coverage, MissingPeriod, Ranking
from devledger.history.trials import admits_error_changes, sort_trials, trial_of
from devledger.history.usage import UsageOptions, UsageReport


@dataclass
class RecentTier:
    """An implementation of `Tier` that is filled node by node with `add`."""

    kept: Filter
    """Only the holds that match this are kept, to save memory. So a query's filter must be at least as narrow."""
    _records: list[HoldRecord] | PackedList[HoldRecord] = field(default_factory=list)
    _book: UsageBook = field(default_factory=UsageBook)
    _changes: list[NodeChange] = field(default_factory=list)
    _missing_periods: list[MissingPeriod] = field(default_factory=list)
    _label_keys: set[str] = field(default_factory=set)
    _label_keys_by_node: dict[str, LabelKeys] = field(default_factory=dict)
    _names: NameCollector = field(default_factory=NameCollector)
    _unlabelled_until: dict[str, datetime] = field(default_factory=dict)
    """By node, the last end of a hold that was stored before holds kept their pod's labels."""

    def add(
        self,
        node: str,
        histories: Sequence[DeviceHistory],
        assignments: Sequence[Assignment] = (),
        rows: Sequence[Device] = (),
        changes: Sequence[Change] = (),
    ) -> None:
        """Adds all that is known of one node: the copies of its history, and the contents of its inventory."""
        all_holds: list[Assignment] = []
        all_changes: list[Change] = []
        for history in histories:
            all_holds += history.holds
            all_changes += history.changes
            all_changes += list_cordon_changes(history)
            self._label_keys.update(history.copied_labels)
            earlier_keys = self._label_keys_by_node.get(node, LabelKeys())
            self._label_keys_by_node[node] = earlier_keys.merge_later(LabelKeys.from_history(history))
        all_holds += assignments
        all_changes += drop_transient(changes)
        if node != EXPIRED_HISTORIES:
            self._names.add_node(node, rows)

        records = build_records(node, all_holds, rows)
        # A device may be held through several resources, and its unheld hours depend on all of them.
        kept = self.kept.replace(resource=None, model=None)
        for record in records:
            self._add_record(record, kept)
        self._book.add(node, records, rows, histories[-1].node_gone_at if histories else None)

        change_by_key = {(change.time, change.sequence): change for change in all_changes}
        needs_tenures = any(change.device and not change.hardware_id for change in all_changes)
        tenures = collect_tenures(records, rows) if needs_tenures else {}
        for change in change_by_key.values():
            identified = with_hardware_ids(node, change)
            if change.device and not change.hardware_id:
                of_name = tenures.get((change.resource, change.device), ())
                if hardware_id := find_hardware_id_at(change.time.timestamp(), of_name):
                    identified = identified.replace(hardware_id=hardware_id)
            self._changes.append(NodeChange(**dict(identified), node=node))

        self._missing_periods += _find_missing_periods(node, histories)
        self._missing_periods += _list_outages(node, histories)

    def _add_record(self, record: HoldRecord, kept: Filter) -> None:
        if kept.admits(record):
            self._records.append(record)
        # The coverage describes all of a node's holds, including those that are not kept.
        self._label_keys.update(record.labels)
        self._names.add_record(record)
        if record.predates_labels:
            ended_at = record.ended_at or now()
            self._unlabelled_until[record.node] = max(ended_at, self._unlabelled_until.get(record.node, ended_at))

    async def holds(self, wanted: Filter, limit: int | None = None) -> Sequence[HoldRecord]:
        records = [record for record in self._records if wanted.admits(record)]
        records.sort(key=lambda record: (-record.started_at.timestamp(), record.node, record.pod_uid))
        return records[:limit]

    async def usage(self, wanted: Filter, options: UsageOptions, now: datetime) -> UsageReport:
        return self._book.sum_device_hours(self._records, self._changes, self._missing_periods, wanted, options, now)

    async def changes(self, wanted: Filter, limit: int | None = None) -> list[NodeChange]:
        changes = [change for change in self._changes if wanted.admits_change(change)]
        changes.sort(key=lambda change: (change.time, change.sequence), reverse=True)
        return changes[:limit]

    async def suspects(self, wanted: Filter) -> Ranking:
        # The records of a large file would not all fit into memory unpacked, so they are read one at a time.
        workloads = (record for record in self._records if not is_retest_owner(record.owner))
        trials = [trial_of(record) for record in workloads if wanted.admits(record)]
        changes = await self.changes(wanted) if admits_error_changes(wanted) else []
        error_changes = [change for change in changes if change.type == ChangeType.ERROR]
        return suspects.rank(sort_trials(trials), error_changes, most=None)

    async def coverage(self, wanted: Filter) -> Coverage:
        unlabelled_ends = [end for node, end in self._unlabelled_until.items() if wanted.node in (None, node)]
        keys_of_nodes = [keys for node, keys in self._label_keys_by_node.items() if wanted.node in (None, node)]
        return Coverage(
            lapses=[period for period in self._missing_periods if period.affects_filter(wanted)],
            copied_labels=sorted(self._label_keys),
            unrecorded_labels=find_unrecorded_labels(keys_of_nodes, self._label_keys, wanted.since),
            bare_until=max(unlabelled_ends, default=None),
        )

    async def names(self, namespace: str | None) -> KnownNames:
        return self._names.build()


def _list_outages(node: str, histories: Sequence[DeviceHistory]) -> list[MissingPeriod]:
    """Returns each outage once, although several copies of the history may have it."""
    spans: set[tuple[datetime, datetime]] = set()
    for history in histories:
        spans.update((outage.since, outage.until) for outage in history.outages)
    return [MissingPeriod(node=node, since=since, until=until, is_outage=True) for since, until in sorted(spans)]


def _find_missing_periods(node: str, histories: Sequence[DeviceHistory]) -> Iterator[MissingPeriod]:
    """Yields the time before the oldest copy of a node's history, and any time between two copies.

    There are several copies if a user has saved the history repeatedly. Each may or may not reach back to the last.
    """
    covered_spans = []
    for history in histories:
        start = complete_since(history)
        if start:
            end = max((hold.ended_at for hold in history.holds if hold.ended_at), default=start)
            covered_spans.append((start, end))
    if not covered_spans:
        return

    # Copies disagree if one of them is of an earlier node of this name, or does not know of one.
    join_times = {history.node_joined_at for history in histories}
    joined_at = join_times.pop() if len(join_times) == 1 else None

    covered_spans.sort()
    first_start, _ = covered_spans[0]
    yield MissingPeriod(node=node, until=first_start, node_joined_at=joined_at)
    for (_, previous_end), (next_start, _) in pairwise(covered_spans):
        if next_start > previous_end:
            yield MissingPeriod(node=node, since=previous_end, until=next_start, node_joined_at=joined_at)
