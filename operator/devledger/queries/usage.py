"""Who used how much."""

from dataclasses import dataclass, field
from datetime import datetime

from devledger.api.model import now
from devledger.history.filters import Filter
from devledger.history.usage import BY_LABEL, Total
from devledger.queries.past import Past, Question
from devledger.queries.query import Answer


@dataclass(frozen=True)
class Usage(Question[Total]):
    by: str
    now: datetime = field(default_factory=now)
    """Running holds count until then."""

    async def _of(self, past: Past, wanted: Filter) -> Answer[Total]:
        totals = await past.tier.usage(wanted, self.by, self.now)
        labels = [self.by.removeprefix(BY_LABEL)] * self.by.startswith(BY_LABEL)
        return Answer([total for total in totals if total.device_hours], await past.doubts(wanted, labels))
