"""The query behind `devledger usage`: device hours, added up by namespace, label or other groupings."""

from dataclasses import dataclass, field
from datetime import datetime

from devledger.api.model import format_time, now
from devledger.history.filters import Filter
from devledger.history.usage import UsageOptions, UsageTotal
from devledger.queries.past import HistoryQuery, HistorySource
from devledger.queries.query import Answer, Gap, GapReason
from devledger.queries.usage_gaps import find_clock_gaps, find_usage_gaps


@dataclass(frozen=True)
class Usage(HistoryQuery[UsageTotal]):
    options: UsageOptions
    now: datetime = field(default_factory=now)
    """Running holds count until this time."""

    async def _query_tier(self, past: HistorySource, wanted: Filter) -> Answer[UsageTotal]:
        self.options.check_filter(wanted)
        known_until = min(past.saved_at or self.now, self.now)
        report = await past.tier.usage(wanted, self.options, known_until)
        rows = [total for total in report.totals if total.device_hours]

        gaps = await past.find_gaps(wanted, self.options.label_keys)
        gaps += find_usage_gaps(report)
        gaps += await find_clock_gaps(past.tier.holds, wanted, self.now)
        if self.options.unheld and known_until < min(wanted.until or self.now, self.now):
            message = f"Unheld hours after {format_time(known_until)} are missing, because nothing later was saved."
            gaps.append(Gap(GapReason.PRESENCE_UNKNOWN, message))
        why_empty = None if rows else await self._explain_selector(past, wanted, known_until)
        return Answer(rows, gaps, why_empty=why_empty)

    async def _explain_selector(self, past: HistorySource, wanted: Filter, known_until: datetime) -> str | None:
        """If the selector has ruled out all devices of the period, this returns the term and the nearest value."""
        selector = self.options.selector
        if not selector.terms:
            return None
        tested_facts = tuple(sorted({term.key for term in selector.terms}))
        all_devices = UsageOptions(by=("resource",), unheld=self.options.unheld, split_by=tested_facts)
        report = await past.tier.usage(wanted, all_devices, known_until)
        facts_of_devices = []
        for total in report.totals:
            facts_of_devices += [part.facts for part in total.parts]
        if not facts_of_devices:
            return None
        return selector.explain_mismatch(facts_of_devices, "device of the period")
