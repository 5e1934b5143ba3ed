"""The queries behind `devledger history` and the timeline: past holds, and changes of the hardware."""

from dataclasses import dataclass

from devledger.history.filters import Filter
from devledger.history.records import UNKNOWN, HoldRecord, NodeChange
from devledger.queries.past import HistoryQuery, HistorySource
from devledger.queries.query import Answer, Gap, GapReason

_NO_LABELS_MESSAGE = (
    "An earlier release recorded some of these holds. They have no labels, and may lack their exit code and owner."
)


@dataclass(frozen=True)
class History(HistoryQuery[HoldRecord]):
    """Lists the holds that the filter admits, with the latest start first."""

    limit: int | None = None

    async def _query_tier(self, past: HistorySource, wanted: Filter) -> Answer[HoldRecord]:
        fetched = await past.tier.holds(wanted, _add_one_to_limit(self.limit))
        rows = fetched[: self.limit]
        gaps = await past.find_gaps(wanted)
        if len(fetched) > len(rows):
            gaps.append(Gap(GapReason.LIST_CUT, f"There are more holds than the latest {len(rows)} shown."))
        if any(row.predates_labels for row in rows):
            gaps.append(Gap(GapReason.NOT_RECORDED, _NO_LABELS_MESSAGE))
        if any(UNKNOWN in row.devices for row in rows):
            gaps.append(Gap(GapReason.UNKNOWN_DEVICE, f'"{UNKNOWN}" stands for devices that could not be identified.'))
        return Answer(rows, gaps)


@dataclass(frozen=True)
class Changes(HistoryQuery[NodeChange]):
    """Lists the hardware changes that the filter admits, with the latest first."""

    limit: int | None = None

    async def _query_tier(self, past: HistorySource, wanted: Filter) -> Answer[NodeChange]:
        fetched = await past.tier.changes(wanted, _add_one_to_limit(self.limit))
        rows = fetched[: self.limit]
        gaps = list(past.gaps)
        if len(fetched) > len(rows):
            gaps.append(Gap(GapReason.LIST_CUT, f"There are more changes than the latest {len(rows)} shown."))
        return Answer(rows, gaps)


def _add_one_to_limit(limit: int | None) -> int | None:
    """Fetching one row more than is shown reveals whether the list was cut."""
    return limit + 1 if limit else limit
