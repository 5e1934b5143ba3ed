"""The query behind `devledger usage`: device hours, added up by namespace, owner, label or another grouping."""

from dataclasses import dataclass, field
from datetime import datetime

from devledger.api.model import now
from devledger.history.filters import Filter
from devledger.history.usage import UsageOptions, UsageTotal
from devledger.queries.past import HistoryQuery, HistorySource
from devledger.queries.query import Answer
from devledger.queries.usage_gaps import find_usage_gaps


@dataclass(frozen=True)
class Usage(HistoryQuery[UsageTotal]):
    by: str
    """What to group the holds by."""
    now: datetime = field(default_factory=now)
    """Running holds count until this time."""

    async def _query_tier(self, past: HistorySource, wanted: Filter) -> Answer[UsageTotal]:
        options = UsageOptions(by=(self.by,))
        report = await past.tier.usage(wanted, options, self.now)
        rows = [total for total in report.totals if total.device_hours]
        return Answer(rows, [*await past.find_gaps(wanted, options.label_keys), *find_usage_gaps(report)])
