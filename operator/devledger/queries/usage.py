"""The query behind `devledger usage`: device hours, added up by namespace, owner, label or another grouping."""

from dataclasses import dataclass, field
from datetime import datetime

from devledger.api.model import now
from devledger.history.filters import Filter
from devledger.history.usage import BY_LABEL, UsageTotal
from devledger.queries.past import HistoryQuery, HistorySource
from devledger.queries.query import Answer


@dataclass(frozen=True)
class Usage(HistoryQuery[UsageTotal]):
    by: str
    """What to group the holds by."""
    now: datetime = field(default_factory=now)
    """Running holds count until this time."""

    async def _query_tier(self, past: HistorySource, wanted: Filter) -> Answer[UsageTotal]:
        totals = await past.tier.usage(wanted, self.by, self.now)
        label_keys = []
        if self.by.startswith(BY_LABEL):
            label_keys.append(self.by.removeprefix(BY_LABEL))
        rows = [total for total in totals if total.device_hours]
        return Answer(rows, await past.find_gaps(wanted, label_keys))
