"""How often `suspects` finds the bad card in 11 shapes of fleet, beside a plain failure rate. It needs no cluster."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from benchmarks.failing_fleet import Fleet, Shape
from benchmarks.figures import Figure, progress
from benchmarks.stage import Size
from devledger.history.suspects import rank
from devledger.history.trials import MAX_TRIALS, Scope, Suspect

SHAPES = {
    "names that recur": Shape(),
    "one owner for each task": Shape(naming="owner"),
    "retried Jobs named job-N": Shape(naming="numbered", retries=3),
    "pods without owners": Shape(naming="ownerless", broken=0.1),
    "names that tell nothing": Shape(naming="unrelated"),
    "1 to 8 cards, each as likely": Shape(sizes=tuple(range(1, 9))),
    "larger jobs fail more": Shape(by_size=True),
    "tasks that keep to a node": Shape(homes=0.5, flaky=0.15),
    "jobs on several nodes": Shape(spread=0.3),
    "an outage at the end": Shape(outage=True),
    "two bad cards": Shape(bad=2),
}
_SEEDS = range(2_000_000, 2_000_050)
"""None of them was used in choosing the method's constants."""

Method = Callable[[list[Suspect]], list[Suspect]]


class Shares(NamedTuple):
    found: float
    """Of fleets in which the bad cards come first and are flagged."""
    wronged: float
    """Of those fleets too: a sound card is flagged."""
    quiet: float
    """Of healthy fleets, in which nothing is flagged."""

    @property
    def met(self) -> bool:
        return self.found >= 0.95 and self.wronged <= 0.05 and self.quiet >= 0.95

    def __str__(self) -> str:
        return " / ".join(f"{share:.1%}" for share in self)


def by_plain_rate(rows: list[Suspect]) -> list[Suspect]:
    """Flags a card that fails twice as often as the average."""
    rows = [row for row in rows if row.scope is Scope.DEVICE]
    bar = 2 * sum(row.failed for row in rows) / sum(row.holds for row in rows)
    ranked = sorted(rows, key=lambda row: -row.failed / row.holds)
    return [row.replace(suspect=row.failed / row.holds >= bar) for row in ranked]


def shares(shape: Shape, seeds: Iterable[int]) -> tuple[Shares, Shares]:
    """The method's, and the plain rate's."""
    verdicts: dict[Method, list[tuple[bool, ...]]] = {list: [], by_plain_rate: []}
    for seed in seeds:
        fleet = Fleet(shape, seed)
        rows, healthy = rank(fleet.trials).devices, rank(Fleet(replace(shape, bad=0), -seed).trials).devices
        for method, kept in verdicts.items():
            ranked = [((row.node, row.device) in fleet.bad, row.suspect) for row in method(rows)]
            found = ranked[: shape.bad] == [(True, True)] * shape.bad
            kept.append((found, (False, True) in ranked, not any(row.suspect for row in method(healthy))))
    ours, plain = map(_mean, verdicts.values())
    return ours, plain


def _mean(rows: Iterable[tuple[float, ...]]) -> Shares:
    return Shares(*(math.fsum(column) / len(column) for column in zip(*rows, strict=True)))


async def measure(size: Size) -> list[Figure]:
    figures = []
    for holds, target in ((100, "95% / 5% / 95%"), (30, "")):
        progress(f"{len(_SEEDS)} fleets of each shape with a bad card and as many without, {holds} holds a card")
        every = {name: shares(replace(shape, holds=holds), _SEEDS) for name, shape in SHAPES.items()}
        ours, plain = map(_mean, zip(*every.values(), strict=True))
        what = f"Suspects at {holds} holds: bad card found / sound card flagged / healthy fleet quiet"
        figures.append(Figure(what, str(ours), f"plain rate: {plain}", target, ours.met if target else None))
        figures += (Figure(f"  {name}", str(ours), str(plain)) for name, (ours, plain) in every.items())
    ours, plain = shares(Shape(holds=500, bad_from=0.92), _SEEDS)
    figures.append(Figure("Suspects where a card goes bad for the last 40 of 500 holds", str(ours), str(plain)))
    fleet = Fleet(Shape(nodes=400, bad=20), _SEEDS[0])
    began = time.process_time()
    flagged = {(row.node, row.device) for row in rank(fleet.trials).devices if row.suspect}
    took = f"{time.process_time() - began:.1f} s of CPU"
    told = f"{len(flagged & fleet.bad)} of {len(fleet.bad)} found, {len(flagged - fleet.bad)} sound ones flagged"
    return [*figures, Figure(f"Suspects among 3,200 cards and {MAX_TRIALS:,} holds", f"{took}; {told}")]
