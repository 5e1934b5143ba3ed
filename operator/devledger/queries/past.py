"""Chooses the tier that tells of the past, and says what its answers may lack."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from devledger.api.errors import InputError
from devledger.api.model import format_time
from devledger.history.filters import Filter
from devledger.history.records import UNKNOWN
from devledger.history.tier import Coverage, Lapse, Tier
from devledger.queries.census import Census
from devledger.queries.matching import matching
from devledger.queries.query import Answer, Gap, Lack
from devledger.queries.reader import ForbiddenError, Reader
from devledger.queries.recent import Reading, read_bindings, read_nodes

T = TypeVar("T")


@dataclass(frozen=True)
class Past:
    tier: Tier
    source: str
    """The tier in words."""
    census: Callable[[], Awaitable[Census]]
    """For the other names of a device. It is asked only where an ID will not do."""
    gaps: list[Gap] = field(default_factory=list)
    namespace: str | None = None
    """The only one of which the user may ask."""

    @classmethod
    def of(cls, reading: Reading, source: str, gaps: Iterable[Gap], namespace: str | None = None) -> "Past":
        async def census() -> Census:
            return reading.census

        return cls(reading.tier, source, census, [*gaps, *reading.census.gaps], namespace)

    async def resolved(self, wanted: Filter) -> Filter | None:
        """With the IDs that the user's name for a device stands for, as `who` reads it. None if it names none."""
        wanted = wanted.replace(namespace=wanted.namespace or self.namespace)
        if len(wanted.devices) != 1:
            return wanted
        (text,) = wanted.devices
        node, _, rest = text.partition("/")
        readings = [(wanted.node, text), *[(node, rest)] * bool(rest and wanted.node in (None, node))]
        for on, name in readings:
            if await self.tier.holds(Filter(devices=(name,), node=on, namespace=wanted.namespace), 1):
                return wanted.replace(devices=(name,), node=on)
        known = [(on, row) for on, row in (await self.census()).devices if wanted.node in (None, on)]
        matches = {(on, name) for on, _, name in matching(text, Census(known))}
        nodes, ids = {on for on, _ in matches}, {name for _, name in matches}
        if any(row.id in ids and (on, row.id) not in matches for on, row in known if nodes - {on}) and len(nodes) > 1:
            raise InputError(f'"{text}" is another device on each node; name one as NODE/ID')
        on = nodes.pop() if len(nodes) == 1 else wanted.node
        return wanted.replace(devices=tuple(sorted(ids)), node=on) if ids else None

    async def doubts(self, wanted: Filter, labels: Iterable[str] = ()) -> list[Gap]:
        """`labels` are the keys that the question reads, beside its filter's."""
        coverage = await self.tier.coverage(wanted)
        gaps = [gap for gap in self.gaps if gap.node is None or wanted.node in (None, gap.node)]
        gaps += lapse_gaps(coverage.lapses)
        gaps += _unrecorded(coverage, wanted, {*labels, *(term.key for term in wanted.labels)})
        if wanted.devices and UNKNOWN not in wanted.devices:
            for one in await self.tier.holds(wanted.replace(devices=(UNKNOWN,)), 1):
                message = f"Nothing tells which devices some pods had, such as {one.namespace}/{one.pod} on {one.node}."
                gaps.append(Gap(Lack.UNKNOWN_DEVICE, message))
        return gaps


def lapse_gaps(lapses: Iterable[Lapse]) -> Iterator[Gap]:
    """The latest comes first, since only from then is the answer whole."""
    for lapse in sorted(lapses, key=lambda lapse: lapse.until, reverse=True):
        whose = f"The history of {lapse.node}" if lapse.node else "The history"
        when = f"between {format_time(lapse.since)} and then" if lapse.since else "before"
        message = f"{whose} is whole from {format_time(lapse.until)}. Pods that ended {when} may be missing."
        yield Gap(Lack.HISTORY_SHORT, message, lapse.node, whole_from=lapse.until)


def _unrecorded(coverage: Coverage, wanted: Filter, labels: set[str]) -> Iterator[Gap]:
    bare = coverage.bare_until
    if bare and (labels or wanted.owners) and (wanted.since is None or bare >= wanted.since):
        lacking = "have no labels" if labels else "may have no owner"
        message = f"An earlier release recorded holds until {format_time(bare)}, and those {lacking}."
        yield Gap(Lack.NOT_RECORDED, message, whole_from=bare)
    for key in sorted(labels.difference(coverage.copied_labels)):
        yield Gap(Lack.NOT_RECORDED, f'No hold has the label "{key}". Agents keep the labels that --copy-label names.')


async def _from_objects(cluster: Reader, wanted: Filter, *, everywhere: bool) -> Past:
    try:
        return Past.of(await read_nodes(cluster, wanted), "the nodes' DeviceHistories", cluster.gaps)
    except ForbiddenError:
        namespace = wanted.namespace or (None if everywhere else cluster.client.namespace)
        reading = await read_bindings(cluster, wanted.replace(namespace=namespace))
        return Past.of(reading, f"the bindings in {namespace or 'all namespaces'}", cluster.gaps, namespace)


async def open_past(cluster: Reader, wanted: Filter, *, everywhere: bool = False) -> Past:
    """It answers `wanted` and narrower questions. A tenant gets its own namespace, unless it asks for `everywhere`."""
    return await _from_objects(cluster, wanted, everywhere=everywhere)


@dataclass(frozen=True)
class Question(ABC, Generic[T]):
    """A query about the past, which any tier can answer."""

    wanted: Filter
    everywhere: bool = field(default=False, kw_only=True)

    async def answer(self, cluster: Reader) -> Answer[T]:
        return await self.of(await open_past(cluster, self.wanted, everywhere=self.everywhere))

    async def of(self, past: Past) -> Answer[T]:
        wanted = await past.resolved(self.wanted)
        answer = await self._of(past, wanted) if wanted else Answer([], past.gaps, found=False)
        return replace(answer, source=past.source)

    @abstractmethod
    async def _of(self, past: Past, wanted: Filter) -> Answer[T]: ...
