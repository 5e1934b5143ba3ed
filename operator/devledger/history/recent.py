"""The tier that needs nothing installed: what DeviceHistories and inventories tell, held in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise

from devledger.api.kinds import DeviceHistory
from devledger.api.model import now
from devledger.api.status import Assignment, Change, Device
from devledger.history import suspects, usage
from devledger.history.buffer import complete_since
from devledger.history.filters import Filter
from devledger.history.merge import build_records
from devledger.history.records import HoldRecord, NodeChange
from devledger.history.stored import with_hardware_ids
from devledger.history.tier import Coverage, Lapse, Ranking
from devledger.history.trials import trial_of


def _last_end(history: DeviceHistory) -> datetime | None:
    return max((hold.ended_at for hold in history.holds if hold.ended_at), default=complete_since(history))


def _lapses(node: str, histories: Sequence[DeviceHistory]) -> Iterator[Lapse]:
    """A node's history may have been saved several times, and each copy may reach back to the one before."""
    spans = sorted((start, _last_end(each) or start) for each in histories if (start := complete_since(each)))
    yield from (Lapse(node=node, until=start) for start, _ in spans[:1])
    yield from (Lapse(node=node, since=end, until=start) for (_, end), (start, _) in pairwise(spans) if start > end)


@dataclass
class Recent:
    kept: Filter
    """It forgets the holds that this does not admit, and so answers only narrower questions."""
    _records: list[HoldRecord] = field(default_factory=list)
    _changes: list[NodeChange] = field(default_factory=list)
    _lapses: list[Lapse] = field(default_factory=list)
    _labels: set[str] = field(default_factory=set)
    _bare_ends: dict[str, datetime] = field(default_factory=dict)

    def add(
        self,
        node: str,
        histories: Sequence[DeviceHistory],
        assignments: Sequence[Assignment] = (),
        rows: Sequence[Device] = (),
        changes: Sequence[Change] = (),
    ) -> None:
        """Takes all that is known of one node."""
        every = build_records(node, [*(hold for history in histories for hold in history.holds), *assignments], rows)
        self._records += filter(self.kept.admits, every)
        told = (*(change for history in histories for change in history.changes), *changes)
        once = {(change.time, change.sequence): change for change in told}
        self._changes += (NodeChange(**dict(with_hardware_ids(node, change)), node=node) for change in once.values())
        self._lapses += _lapses(node, histories)
        self._labels.update(*(history.copied_labels for history in histories), *(record.labels for record in every))
        if bare := [record.ended_at or now() for record in every if record.predates_labels]:
            self._bare_ends[node] = max(bare)

    async def holds(self, wanted: Filter, limit: int | None = None) -> list[HoldRecord]:
        admitted = filter(wanted.admits, self._records)
        return sorted(admitted, key=lambda one: (-one.started_at.timestamp(), one.node, one.pod_uid))[:limit]

    async def usage(self, wanted: Filter, by: str, now: datetime) -> list[usage.Total]:
        return usage.add_up(self._records, wanted, by, now)

    async def changes(self, wanted: Filter, limit: int | None = None) -> list[NodeChange]:
        admitted = filter(wanted.admits_change, self._changes)
        return sorted(admitted, key=lambda change: (change.time, change.sequence), reverse=True)[:limit]

    async def suspects(self, wanted: Filter) -> Ranking:
        trials = filter(None, map(trial_of, filter(wanted.admits, self._records)))
        return suspects.rank(sorted(trials, key=lambda trial: -trial.ended_at), most=None)

    async def coverage(self, wanted: Filter) -> Coverage:
        return Coverage(
            lapses=[lapse for lapse in self._lapses if lapse.concerns(wanted)],
            copied_labels=sorted(self._labels),
            bare_until=max((end for node, end in self._bare_ends.items() if wanted.node in (None, node)), default=None),
        )
