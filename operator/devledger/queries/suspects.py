"""Which device makes jobs fail."""

from dataclasses import dataclass

from devledger.api.model import format_time
from devledger.history.filters import Filter
from devledger.history.trials import MOST_TRIALS, Suspect
from devledger.queries.past import Past, Question
from devledger.queries.query import Answer, Gap, Lack


@dataclass(frozen=True)
class Suspects(Question[Suspect]):
    @property
    def reads(self) -> Filter:
        """A device that is asked about is still judged among the others."""
        return self.wanted.replace(devices=())

    async def _of(self, past: Past, wanted: Filter) -> Answer[Suspect]:
        among = self.reads.replace(namespace=wanted.namespace)
        ranking, gaps = await past.tier.suspects(among), await past.doubts(wanted)
        if ranking.cut_at:
            message = f"Only the {MOST_TRIALS:,} holds since {format_time(ranking.cut_at)} were weighed."
            gaps.append(Gap(Lack.LIST_CUT, f"{message} --node or --until reaches further.", whole_from=ranking.cut_at))
        rows = [row for row in ranking.devices if wanted.resource in (None, row.resource)]
        if wanted.devices:
            rows = [
                row for row in rows if wanted.node in (None, row.node) and {row.device, row.serial} & {*wanted.devices}
            ]
        return Answer(rows, gaps)
