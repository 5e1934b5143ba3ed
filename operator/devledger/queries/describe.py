"""The query behind `devledger describe`: the whole life of one device.

This module finds the one device that a name stands for, and gathers its rows, holds and changes from wherever the user
may read them. `history/life.py` puts those in order. A tenant gets only what its own holds have recorded.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from devledger.api import limits
from devledger.api.errors import InputError
from devledger.api.model import format_time, now
from devledger.api.status import CORDON_CHANGES
from devledger.api.wording import format_short_list
from devledger.cluster.errors import ForbiddenError
from devledger.history.filters import Filter
from devledger.history.life import DeviceLife, Evidence, tell_life
from devledger.history.records import HoldRecord, NodeChange
from devledger.queries.census import Census, Scope
from devledger.queries.device_identity import Identity, find_identities
from devledger.queries.past import HistorySource, run_with_history_source
from devledger.queries.query import Answer, Gap, GapReason, select_gaps_of_nodes
from devledger.queries.reader import Reader
from devledger.queries.recent import read_histories_of_device

_MOST_HOLDS = 20_000
_MOST_CHANGES = 5000
_SAMPLED_FOR_NAMES = 200
_MAX_CANDIDATES_IN_ERROR = 20
_TENANT_MESSAGE = (
    "You may read only your own holds, so this shows no cordons, no tests, and nothing that happened between them."
)


@dataclass(frozen=True)
class Describe:
    """Answers with one `DeviceLife`, or with none if no device has the name."""

    device: str
    """Any name that `who` accepts."""
    scope: Scope = field(default_factory=Scope)
    """The namespaces whose holds count."""

    async def answer(self, cluster: Reader) -> Answer[DeviceLife]:
        work = partial(self.answer_from_source, cluster=cluster)
        wanted = Filter(namespace=self.scope.only_namespace)
        return await run_with_history_source(cluster, wanted, work, everywhere=self.scope.all_namespaces)

    async def answer_from_source(self, past: HistorySource, cluster: Reader | None = None) -> Answer[DeviceLife]:
        """Answers from a source that the caller has chosen. Saved files come without a `cluster`."""
        namespace = self.scope.only_namespace or past.namespace
        census = await _read_census(past, self.device)
        identity = await self._identify(past, census, namespace)
        if identity is None and cluster:
            # The archive keeps no paths or kubelet IDs, but a node's history may still have those of a device.
            loaded = await read_histories_of_device(cluster, Filter(), census, self.device, {})
            held_devices = loaded.census.held_devices if loaded else []
            identity = self._find_identity(Census(census.devices, held_devices=held_devices), ())
        if identity is None:
            gaps = await past.find_gaps(Filter(namespace=namespace))
            return Answer([], gaps, found=False, source=past.source)

        wanted = Filter(devices=identity.list_filter_names(), node=identity.only_node, namespace=namespace)
        holds = await past.tier.holds(wanted, _MOST_HOLDS)
        changes = await _read_changes(past, wanted, _MOST_CHANGES)
        evidence = Evidence(identity.hardware_id, identity.rows, holds, changes or (), identity.partition_ids)
        life = tell_life(evidence, past.saved_at or now())

        nodes = {place.node for place in life.places}
        gaps = select_gaps_of_nodes(await past.find_gaps(wanted), nodes)
        gaps += _find_cut_lists(holds, changes)
        if changes is None:
            gaps.append(Gap(GapReason.FORBIDDEN, _TENANT_MESSAGE))
        else:
            for node in sorted(nodes):
                gaps += _find_missing_changes(node, await past.tier.changes(Filter(node=node), _MOST_CHANGES))
        gaps += _find_unread_log(life)
        return Answer([life], list(dict.fromkeys(gaps)), source=past.source)

    async def _identify(self, past: HistorySource, census: Census, namespace: str | None) -> Identity | None:
        """Returns the one device that the name stands for, at present or in the past."""
        node, _, name_on_node = self.device.partition("/")
        filters = [Filter(devices=(self.device,), namespace=namespace)]
        if name_on_node:
            filters.append(Filter(devices=(name_on_node,), node=node, namespace=namespace))
        holds: list[HoldRecord] = []
        changes: list[NodeChange] = []
        for wanted in filters:
            holds += await past.tier.holds(wanted, _SAMPLED_FOR_NAMES)
            changes += await _read_changes(past, wanted, _SAMPLED_FOR_NAMES) or ()

        if identity := self._find_identity(replace(census, records=holds), changes):
            return identity
        # A device that has left without ever being held is known only by its changes.
        return self._find_identity(Census(), await _read_changes(past, Filter(), _MOST_CHANGES) or ())

    def _find_identity(self, census: Census, changes: Sequence[NodeChange]) -> Identity | None:
        """Raises an InputError if the name stands for several devices."""
        identities = find_identities(self.device, census, changes)
        if len(identities) < 2:
            return identities[0] if identities else None
        names = [identity.name for identity in identities]
        if len(set(names)) < len(names):
            names = [identity.hardware_id for identity in identities]
        candidates = format_short_list(names, _MAX_CANDIDATES_IN_ERROR)
        raise InputError(f'"{self.device}" matches {len(identities)} devices; name one of {candidates}')


async def _read_census(past: HistorySource, device: str) -> Census:
    """Returns the inventories' rows, and the names that holds give to devices. A binding does not count as a row."""
    try:
        census = await past.read_census_for_device(device)
    except ForbiddenError:  # A user may be allowed to read the past alone.
        return Census()
    rows = []
    for node, status in census.statuses.items():
        rows += [(node, row) for row in status.devices + status.detected]
    return Census(rows, held_devices=census.held_devices)


async def _read_changes(past: HistorySource, wanted: Filter, limit: int) -> list[NodeChange] | None:
    """Returns None for a tenant. Changes belong to no namespace, and name the pods of all."""
    if past.namespace is None:
        with suppress(ForbiddenError):
            return await past.tier.changes(wanted.replace(namespace=None), limit)
    return None


def _find_cut_lists(holds: Sequence[HoldRecord], changes: Sequence[NodeChange] | None) -> Iterator[Gap]:
    if len(holds) >= _MOST_HOLDS:
        yield Gap(GapReason.LIST_CUT, f"Only the latest {_MOST_HOLDS:,} holds were counted.")
    if changes and len(changes) >= _MOST_CHANGES:
        yield Gap(GapReason.LIST_CUT, f"Only the latest {_MOST_CHANGES:,} changes are shown.")


def _find_missing_changes(node: str, latest_first: Sequence[NodeChange]) -> Iterator[Gap]:
    """A tier's coverage is about holds. Missing changes show in the sequence numbers of the node's other changes."""
    from_agent = [change for change in latest_first if change.type not in CORDON_CHANGES]
    doubtful_until = [change.time for change in from_agent if change.lost]
    sequences = {change.sequence for change in from_agent}
    for change in from_agent:
        if change.previous_sequence > 0 and change.previous_sequence not in sequences:
            doubtful_until.append(change.time)
    if doubtful_until:
        until = max(doubtful_until)
        message = f"Errors and changes of the hardware on {node} before {format_time(until)} may be missing."
        yield Gap(GapReason.HISTORY_SHORT, message, node, complete_since=until)

    of_cordons = [change for change in latest_first if change.type in CORDON_CHANGES]
    if len(of_cordons) == limits.HISTORY_CORDON_EVENTS:
        message = f"The history of {node} has no room for more cordons and tests, so older ones may be missing."
        yield Gap(GapReason.HISTORY_SHORT, message, node)


def _find_unread_log(life: DeviceLife) -> Iterator[Gap]:
    totals = life.holds
    if totals.without_kernel_log:
        count = f"{totals.without_kernel_log:,} of {totals.count:,}"
        message = f"The kernel log was not fully read for {count} holds, so errors may be missing."
        yield Gap(GapReason.NOT_RECORDED, message)
