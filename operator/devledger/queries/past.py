"""Chooses the tier that tells of the past, and says what its answers may lack."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Generic, TypeVar

from devledger.api.errors import InputError
from devledger.api.kinds import DeviceInventory
from devledger.api.model import format_time
from devledger.cluster.errors import ForbiddenError
from devledger.history.filters import Filter
from devledger.history.records import UNKNOWN, HoldRecord
from devledger.history.tier import Coverage, Lapse, Tier
from devledger.queries.archive import Archive, ArchiveDownError, installed
from devledger.queries.census import Census, Scope, take, unready_gap
from devledger.queries.matching import matching
from devledger.queries.query import Answer, Gap, Lack
from devledger.queries.reader import Reader
from devledger.queries.recent import Reading, read_bindings, read_nodes

T = TypeVar("T")

_HOLDS_SAMPLED = 20
_OF_OWNERS = (
    "A hold names its pod's own controller, and the Deployment or CronJob that the controller's name shows. "
    "For anything above those, ask for its Job or StatefulSet, or use -l."
)


@dataclass(frozen=True)
class Past:
    tier: Tier
    source: str
    """The tier in words."""
    census: Callable[[str | None], Awaitable[Census]]
    """Reads the present devices of one node, or of all. It is slow, and so asked only where the holds do not tell."""
    gaps: list[Gap] = field(default_factory=list)
    namespace: str | None = None
    """The only one of which the user may ask."""
    inventories: Sequence[DeviceInventory] = ()
    """Those of a file, which has no other way to tell of the present."""

    @classmethod
    def of(cls, reading: Reading, source: str, gaps: Iterable[Gap], namespace: str | None = None) -> "Past":
        async def census(_node: str | None) -> Census:
            return reading.census

        return cls(reading.tier, source, census, [*gaps, *reading.census.gaps], namespace)

    async def resolved(self, wanted: Filter) -> Filter | None:
        """Returns the filter with the IDs that the user's name for a device stands for, or None if it names none."""
        wanted = wanted.replace(namespace=wanted.namespace or self.namespace)
        if len(wanted.devices) != 1:
            return wanted
        (text,) = wanted.devices
        readings = [(wanted.node, text)]
        node, _, name_on_node = text.partition("/")
        if name_on_node and wanted.node in (None, node):
            readings.append((node, name_on_node))

        for on_node, name in readings:
            by_name = Filter(devices=(name,), node=on_node, namespace=wanted.namespace)
            if latest := await self.tier.holds(by_name, _HOLDS_SAMPLED):
                return wanted.replace(devices=(name, *_hardware_last_called(name, latest)), node=on_node)
        return _resolve_other_name(wanted, text, await self.census(None))

    async def doubts(self, wanted: Filter, labels: Iterable[str] = ()) -> list[Gap]:
        """`labels` are the keys that the question reads, beside its filter's."""
        coverage = await self.tier.coverage(wanted)
        gaps = [gap for gap in self.gaps if gap.node is None or wanted.node in (None, gap.node)]
        gaps += coverage_gaps(coverage)
        gaps += _unrecorded(coverage, wanted, {*labels, *(term.key for term in wanted.labels)})
        if wanted.devices and UNKNOWN not in wanted.devices:
            for one in await self.tier.holds(wanted.replace(devices=(UNKNOWN,)), 1):
                message = f"Nothing tells which devices some pods had, such as {one.namespace}/{one.pod} on {one.node}."
                gaps.append(Gap(Lack.UNKNOWN_DEVICE, message))
        return gaps


def _hardware_last_called(name: str, latest_first: Iterable[HoldRecord]) -> list[str]:
    """Returns the hardware ID of the device that last had the name, for its holds under other names and on other nodes.

    The result is empty where the name is another device's on each node.
    """
    hardware_by_node: dict[str, str] = {}
    for record in latest_first:
        for use in record.uses:
            if name in (use.id, use.serial) and use.id != UNKNOWN:
                hardware_by_node.setdefault(record.node, use.hardware_id)
    hardware_ids = set(hardware_by_node.values()) - {name}
    return list(hardware_ids) if len(hardware_ids) == 1 else []


def _resolve_other_name(wanted: Filter, text: str, census: Census) -> Filter | None:
    """Resolves a name that no hold has, such as the start of an ID, a path, or the new name of a device."""
    rows = [(node, row) for node, row in census.devices if wanted.node in (None, node)]
    held = [(name, device) for name, device in census.held_devices if wanted.node in (None, name.node)]
    matches = matching(text, Census(devices=rows, held_devices=held))
    if not matches:
        return None
    nodes = {name.node for name in matches}
    ids = {name.id for name in matches}
    if len(nodes) == 1:
        hardware_ids = {hardware_id for match in matches.values() for hardware_id in match.hardware_ids}
        return wanted.replace(devices=tuple(sorted(ids | hardware_ids)), node=nodes.pop())

    # A filter has one list of IDs for all nodes, which must not select a device that the name does not stand for.
    matched = {(name.node, name.id) for name in matches}
    known = [(node, row.id) for node, row in rows] + [(name.node, name.id) for name, _ in held]
    if any(device_id in ids and (node, device_id) not in matched for node, device_id in known):
        raise InputError(f'"{text}" is another device on each node; name one as NODE/ID')
    return wanted.replace(devices=tuple(sorted(ids)))


def coverage_gaps(coverage: Coverage) -> Iterator[Gap]:
    if coverage.behind:
        message = "The archive is behind, so the latest holds may be missing. `devledger doctor` tells more."
        yield Gap(Lack.ARCHIVE_BEHIND, message)
    yield from lapse_gaps(coverage.lapses)
    yield from starmap(unready_gap, sorted(coverage.unready.items()))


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


async def with_archive(
    cluster: Reader, wanted: Filter, work: Callable[[Past], Awaitable[T]], *, everywhere: bool = False
) -> T | None:
    """None where there is no archive. Where it is down or refuses the user, that is among the cluster's gaps too."""
    past = Past(Archive(cluster), "the archive", lambda node: take(cluster, Scope(wanted.namespace), node))
    try:
        with cluster.optional("You may not read the archive, so older holds may be missing."):
            try:
                return await work(past) if await installed(cluster) else None
            except ForbiddenError:
                if wanted.namespace or everywhere:
                    raise
                own = cluster.client.namespace
                return await work(replace(past, source=f"the archive, of the namespace {own} alone", namespace=own))
    except ArchiveDownError as error:
        message = f"The archive is installed but down, so older holds may be missing: {error}"
        cluster.gaps.append(Gap(Lack.ARCHIVE_DOWN, message))
    return None


async def with_past(
    cluster: Reader, wanted: Filter, work: Callable[[Past], Awaitable[T]], *, everywhere: bool = False
) -> T:
    """Does `work` with the best tier that answers, for `wanted` or narrower questions. It may be begun more than once.

    A tenant gets its own namespace, unless it asks for `everywhere`.
    """
    if (done := await with_archive(cluster, wanted, work, everywhere=everywhere)) is not None:
        return done
    try:
        past = Past.of(await read_nodes(cluster, wanted), "the nodes' DeviceHistories", cluster.gaps)
    except ForbiddenError:
        namespace = wanted.namespace or (None if everywhere else cluster.client.namespace)
        reading = await read_bindings(cluster, wanted.replace(namespace=namespace))
        past = Past.of(reading, f"the bindings in {namespace or 'all namespaces'}", cluster.gaps, namespace)
    return await work(past)


@dataclass(frozen=True)
class Question(ABC, Generic[T]):
    """A query about the past, which any tier can answer."""

    wanted: Filter
    everywhere: bool = field(default=False, kw_only=True)

    @property
    def reads(self) -> Filter:
        return self.wanted

    async def answer(self, cluster: Reader) -> Answer[T]:
        return await with_past(cluster, self.reads, self.of, everywhere=self.everywhere)

    async def of(self, past: Past) -> Answer[T]:
        wanted = await past.resolved(self.wanted)
        answer = await self._of(past, wanted) if wanted else Answer([], past.gaps, found=False)
        why_empty = _OF_OWNERS if self.wanted.owners and not answer.rows else None
        return replace(answer, source=past.source, why_empty=why_empty)

    @abstractmethod
    async def _of(self, past: Past, wanted: Filter) -> Answer[T]: ...
