"""What ran, on what, and how it ended; and what happened to the hardware meanwhile."""

from dataclasses import dataclass

from devledger.history.filters import Filter
from devledger.history.records import UNKNOWN, HoldRecord, NodeChange
from devledger.queries.past import Past, Question
from devledger.queries.query import Answer, Gap, Lack

_BARE = "An earlier release recorded some of these holds. They have no labels, and may lack their exit code and owner."


@dataclass(frozen=True)
class History(Question[HoldRecord]):
    limit: int | None = None

    async def _of(self, past: Past, wanted: Filter) -> Answer[HoldRecord]:
        found = await past.tier.holds(wanted, self.limit and self.limit + 1)
        rows, gaps = found[: self.limit], await past.doubts(wanted)
        if len(found) > len(rows):
            gaps.append(Gap(Lack.LIST_CUT, f"There are more holds than the {len(rows)} that began last."))
        if any(row.predates_labels for row in rows):
            gaps.append(Gap(Lack.NOT_RECORDED, _BARE))
        if any(UNKNOWN in row.devices for row in rows):
            gaps.append(Gap(Lack.UNKNOWN_DEVICE, f'"{UNKNOWN}" stands for devices that nothing names.'))
        return Answer(rows, gaps)


@dataclass(frozen=True)
class Changes(Question[NodeChange]):
    limit: int | None = None

    async def _of(self, past: Past, wanted: Filter) -> Answer[NodeChange]:
        found = await past.tier.changes(wanted, self.limit and self.limit + 1)
        rows = found[: self.limit]
        cut = [Gap(Lack.LIST_CUT, f"There are more changes than the last {len(rows)}.")] * (len(found) > len(rows))
        return Answer(rows, [*past.gaps, *cut])
