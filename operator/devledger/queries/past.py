"""Chooses where an answer about the past comes from, and works out that answer's gaps.

The sources are tried in this order, and the first that exists and that the user may read is used:

1. The archive, across all namespaces, or else in the user's own.
2. The nodes' DeviceHistories and inventories.
3. The user's DeviceBindings, which cover only the pods that still exist.

Each is a `Tier`, so a query is written once and works with all of them, and with a saved file too.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Generic, TypeVar

from devledger.api import names
from devledger.api.errors import InputError
from devledger.api.model import format_time
from devledger.cluster.errors import ForbiddenError
from devledger.history.filters import Filter
from devledger.history.records import UNKNOWN, HoldRecord
from devledger.history.tier import Coverage, MissingPeriod, Tier
from devledger.queries.archive import ArchiveClient, ArchiveDownError, is_archive_installed
from devledger.queries.census import Census, Scope, build_not_ready_gap, read_census
from devledger.queries.matching import match_devices
from devledger.queries.query import Answer, Gap, GapReason
from devledger.queries.reader import Reader
from devledger.queries.recent import LoadedHistories, load_from_bindings, load_from_nodes

T = TypeVar("T")

_HOLDS_SAMPLED = 20  # How many of a name's latest holds are read to find the hardware behind it.
_OWNER_HINT = (
    "a hold records only its pod's controller, and that controller's Deployment or CronJob; "
    "for any other owner, ask for its Job or StatefulSet, or use -l"
)


@dataclass(frozen=True)
class HistorySource:
    """A tier that can be asked about the past, with what is needed to resolve names and to report gaps."""

    tier: Tier
    source: str
    """The tier as the user is told of it, such as "the archive"."""
    read_census: Callable[[str | None], Awaitable[Census]]
    """Reads the present devices of one node, or of all. It is slow, so it is called only if holds do not suffice."""
    gaps: list[Gap] = field(default_factory=list)
    namespace: str | None = None
    """If this is set, the user may ask only about this namespace."""
    saved_at: datetime | None = None
    """For saved files, the latest time in them. They tell nothing of the time after it."""
    read_census_by_name: Callable[[str], Awaitable[Census]] | None = None
    """Reads only the nodes with a device of some name. A caller sets this if it keeps an index of the names."""

    @classmethod
    def from_loaded(
        cls, loaded: LoadedHistories, source: str, gaps: Iterable[Gap], namespace: str | None = None
    ) -> "HistorySource":
        async def get_census(_node: str | None) -> Census:
            return loaded.census

        return cls(loaded.tier, source, get_census, [*gaps, *loaded.census.gaps], namespace)

    async def read_census_for_device(self, name: str) -> Census:
        """Returns a census with at least the nodes that `match_devices` needs for the name."""
        if self.read_census_by_name:
            return await self.read_census_by_name(name)
        return await self.read_census(None)

    async def resolve_filter(self, wanted: Filter) -> Filter | None:
        """Returns the filter with the IDs that the user's name for a device stands for, or None if it names none."""
        wanted = wanted.replace(namespace=wanted.namespace or self.namespace)
        if len(wanted.devices) != 1:
            return wanted
        (text,) = wanted.devices
        # A slash may be part of the ID, or may separate a node from the ID.
        interpretations = [(wanted.node, text)]
        node, _, name_on_node = text.partition("/")
        if name_on_node and wanted.node in (None, node):
            interpretations.append((node, name_on_node))

        for on_node, name in interpretations:
            by_name = Filter(devices=(name,), node=on_node, namespace=wanted.namespace)
            if latest := await self.tier.holds(by_name, _HOLDS_SAMPLED):
                return wanted.replace(devices=(name, *_find_hardware_id_of_name(name, latest)), node=on_node)
        census = await self.read_census(wanted.node) if wanted.node else await self.read_census_for_device(text)
        return _resolve_other_name(wanted, text, census)

    async def find_gaps(self, wanted: Filter, labels: Iterable[str] = ()) -> list[Gap]:
        """Returns the gaps of an answer to the filter. `labels` are label keys that it needs beside the filter's."""
        coverage = await self.tier.coverage(wanted)
        gaps = [gap for gap in self.gaps if gap.may_affect(wanted.node, wanted.until)]
        gaps += find_coverage_gaps(coverage)
        label_keys = {term.key for term in wanted.labels}.union(labels)
        gaps += find_not_recorded_gaps(coverage, wanted, label_keys)
        if wanted.devices and UNKNOWN not in wanted.devices:
            # A pod whose device is unknown may have had the one that was asked about.
            for record in await self.tier.holds(wanted.replace(devices=(UNKNOWN,)), 1):
                example = f"{record.namespace}/{record.pod} on {record.node}"
                message = f"The devices of some pods are not known, such as those of {example}."
                gaps.append(Gap(GapReason.UNKNOWN_DEVICE, message))
        return gaps


def _find_hardware_id_of_name(name: str, latest_first: Iterable[HoldRecord]) -> list[str]:
    """Returns the hardware ID of the device that last had the name, for its holds under other names and on other nodes.

    The result is empty if the name stands for a different device on each node.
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
    matches = match_devices(text, Census(devices=rows, held_devices=held))
    if not matches:
        return None
    nodes = {name.node for name in matches}
    ids = {name.id for name in matches}
    if len(nodes) == 1:
        hardware_ids = {hardware_id for match in matches.values() for hardware_id in match.hardware_ids}
        return wanted.replace(devices=tuple(sorted(ids | hardware_ids)), node=nodes.pop())

    # A filter has one list of IDs for all nodes, which must not select a device that the name does not stand for.
    matched = {(name.node, name.id) for name in matches}
    all_ids = [(node, row.id) for node, row in rows] + [(name.node, name.id) for name, _ in held]
    if any(device_id in ids and (node, device_id) not in matched for node, device_id in all_ids):
        raise InputError(f'"{text}" is a different device on each node; name one as NODE/ID')
    return wanted.replace(devices=tuple(sorted(ids)))


def find_coverage_gaps(coverage: Coverage) -> Iterator[Gap]:
    """Yields a gap for each period and each node of which a tier says that it may be missing holds."""
    if coverage.behind:
        message = "The archive is behind, so the latest holds may be missing. Run `devledger doctor` for details."
        yield Gap(GapReason.ARCHIVE_BEHIND, message)
    yield from _describe_missing_periods(coverage.lapses)
    for node, reason in sorted(coverage.unready.items()):
        yield build_not_ready_gap(node, reason)


def _describe_missing_periods(periods: Iterable[MissingPeriod]) -> Iterator[Gap]:
    """Yields the latest period first, because the answer is complete only after that one."""
    for period in sorted(periods, key=lambda period: period.until, reverse=True):
        if period.node == names.EXPIRED_HISTORIES:
            message = (
                f"The histories of deleted nodes have expired. Pods that ended on them until "
                f"{format_time(period.until)} may be missing."
            )
            yield Gap(GapReason.HISTORY_SHORT, message, complete_since=period.until)
            continue
        if period.is_outage and period.since:
            message = (
                f"The history of {period.node} has no record from {format_time(period.since)} to "
                f"{format_time(period.until)}. Pods that started and ended in that time may be missing."
            )
            yield Gap(GapReason.HISTORY_SHORT, message, period.node, complete_since=period.until)
            continue
        subject = f"The history of {period.node}" if period.node else "The history"
        when = f"between {format_time(period.since)} and then" if period.since else "before then"
        message = f"{subject} is complete from {format_time(period.until)}. Pods that ended {when} may be missing."
        yield Gap(GapReason.HISTORY_SHORT, message, period.node, complete_since=period.until)


def find_not_recorded_gaps(coverage: Coverage, wanted: Filter, labels: set[str]) -> Iterator[Gap]:
    """Yields gaps for the labels and owners that the query needs, but that some holds were recorded without."""
    unlabelled_until = coverage.bare_until
    needs_metadata = labels or wanted.owners
    if needs_metadata and unlabelled_until and (wanted.since is None or unlabelled_until >= wanted.since):
        lacking = "have no labels" if labels else "may have no owner"
        message = f"An earlier release recorded holds until {format_time(unlabelled_until)}, and those {lacking}."
        yield Gap(GapReason.NOT_RECORDED, message, complete_since=unlabelled_until)
    for key in sorted(labels.intersection(coverage.unrecorded_labels)):
        until = coverage.unrecorded_labels[key]
        message = f'Holds that ended until {format_time(until)} may lack the label "{key}", which was not copied then.'
        yield Gap(GapReason.NOT_RECORDED, message, complete_since=until)
    for key in sorted(labels.difference(coverage.copied_labels)):
        yield Gap(
            GapReason.NOT_RECORDED,
            f'No hold has the label "{key}". To record it, add it to the chart\'s operator.copyLabels.',
        )


async def run_with_archive(
    cluster: Reader, wanted: Filter, work: Callable[[HistorySource], Awaitable[T]], *, everywhere: bool = False
) -> T | None:
    """Runs `work` against the archive, and returns None if the archive is not installed, is down or refuses the user.

    The last two cases also add a gap to `cluster.gaps`. A user who may not read all namespaces gets their own, unless
    the filter names a namespace or `everywhere` is set.
    """
    past = HistorySource(
        ArchiveClient(cluster), "the archive", lambda node: read_census(cluster, Scope(wanted.namespace), node)
    )
    try:
        with cluster.gap_if_forbidden("You may not read the archive, so older holds may be missing."):
            try:
                if not await is_archive_installed(cluster):
                    return None
                return await work(past)
            except ForbiddenError:
                if wanted.namespace or everywhere:
                    raise
                namespace = cluster.client.namespace
                source = f"the archive, of the namespace {namespace} alone"
                return await work(replace(past, source=source, namespace=namespace))
    except ArchiveDownError as error:
        message = f"The archive is installed but down, so older holds may be missing: {error}"
        cluster.gaps.append(Gap(GapReason.ARCHIVE_DOWN, message))
    return None


async def run_with_history_source(
    cluster: Reader,
    wanted: Filter,
    work: Callable[[HistorySource], Awaitable[T]],
    *,
    everywhere: bool = False,
    ranks_fleet: bool = False,
) -> T:
    """Runs `work` against the best source that is available. `work` may ask about `wanted`, or anything narrower.

    If a source fails midway, `work` starts again with the next one, so it must be safe to repeat. A tenant gets its own
    namespace unless `everywhere` is set. With `ranks_fleet`, `work` may also ask about the other namespaces that the
    user may read.
    """
    result = await run_with_archive(cluster, wanted, work, everywhere=everywhere)
    if result is not None:
        return result
    try:
        loaded = await load_from_nodes(cluster, wanted.replace(namespace=None) if ranks_fleet else wanted)
        past = HistorySource.from_loaded(loaded, "the nodes' DeviceHistories", cluster.gaps)
    except ForbiddenError:
        namespace = wanted.namespace or (None if everywhere else cluster.client.namespace)
        loaded = await load_from_bindings(cluster, wanted.replace(namespace=namespace))
        past = HistorySource.from_loaded(
            loaded, f"the bindings in {namespace or 'all namespaces'}", cluster.gaps, namespace
        )
    return await work(past)


@dataclass(frozen=True)
class HistoryQuery(ABC, Generic[T]):
    """The base of the queries about the past. A subclass implements `_query_tier`, and works with every source."""

    wanted: Filter
    everywhere: bool = field(default=False, kw_only=True)
    """Whether the user asked for all namespaces with -A. A tenant's answer is then not narrowed to its own."""

    @property
    def read_filter(self) -> Filter:
        """The holds that must be read to answer. A subclass may need more than `wanted`."""
        return self.wanted

    async def answer(self, cluster: Reader) -> Answer[T]:
        return await run_with_history_source(
            cluster, self.read_filter, self.answer_from_source, everywhere=self.everywhere
        )

    async def answer_from_source(self, past: HistorySource) -> Answer[T]:
        """Answers from a source that the caller has chosen, such as a saved file."""
        wanted = await past.resolve_filter(self.wanted)
        if wanted:
            answer = await self._query_tier(past, wanted)
        else:
            answer = Answer([], past.gaps, found=False)
        if self.wanted.owners and answer.found and not answer.rows and not answer.why_empty:
            answer = replace(answer, why_empty=_OWNER_HINT)
        return replace(answer, source=past.source)

    @abstractmethod
    async def _query_tier(self, past: HistorySource, wanted: Filter) -> Answer[T]:
        """Asks the tier. In `wanted`, the user's name for a device is already resolved to IDs."""
