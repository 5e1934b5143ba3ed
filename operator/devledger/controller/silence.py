"""Tells from the agents' Leases which of them have gone silent. Pure but for its memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime

_DEFAULT_SECONDS = 180


@dataclass(frozen=True, slots=True)
class Renewal:
    at: datetime | None = None
    """None where there is no Lease."""
    valid_for: float = _DEFAULT_SECONDS


class Silence:
    """An agent is silent once the operator itself has seen no renewal for long enough, so clocks need not agree."""

    def __init__(self) -> None:
        self.verdicts: dict[str, bool] = {}
        """True for a silent agent. One that has not been watched for long enough is left out."""
        self._seen: dict[str, tuple[Renewal, float, bool]] = {}
        self._last_look: float | None = None
        self._watching_since = -1e9

    def interrupted(self, clock: float) -> None:
        """The API server was away, so the agents could not renew either."""
        self._watching_since = clock

    def observe(self, nodes: Iterable[str], leases: Mapping[str, Renewal], now: datetime, clock: float) -> set[str]:
        """Returns the nodes whose verdict has changed. `clock` is monotonic."""
        seen, verdicts = {}, {}
        for node in nodes:
            renewal = leases.get(node, Renewal())
            age = max(0, (now - renewal.at).total_seconds()) if renewal.at else float("inf")
            before = self._seen.get(node)
            if before and before[0] == renewal:
                seen[node] = before
            elif before and renewal.at and self._last_look is not None:
                seen[node] = renewal, max(clock - age, self._last_look), True
            else:
                seen[node] = (renewal, clock - age, True) if age < renewal.valid_for else (renewal, clock, False)
            _, since, was_alive = seen[node]
            if clock - max(since, self._watching_since) > renewal.valid_for:
                verdicts[node] = True
            elif was_alive and clock - since <= renewal.valid_for:
                verdicts[node] = False
        changed = {node for node, silent in verdicts.items() if self.verdicts.get(node) != silent}
        self._seen, self.verdicts, self._last_look = seen, verdicts, clock
        return changed
