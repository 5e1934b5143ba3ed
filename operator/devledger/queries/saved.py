"""Reads the past from files: the output of `kubectl get devicehistories`, with or without the inventories.

The files are read one object at a time, and each object is packed until all have been read. Then one node after another
is unpacked, its copies are merged (`saved_copies.py`), and its holds go into a tier that keeps them packed too.

kubectl does not write down when it saved a file, so the latest time in the file stands for that. On a quiet cluster it
may be long before. Leases are renewed all the time, so a file may include some just to be dated by them.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from datetime import datetime
from functools import partial

from pydantic import AliasPath, Field

from devledger.api.core import CoreModel
from devledger.api.documents import describe_path, parse
from devledger.api.dumps import Dump
from devledger.api.errors import InputError
from devledger.api.kinds import DeviceHistory, DeviceInventory
from devledger.api.model import Json, Time, format_time
from devledger.api.packed import Packed, PackedList, PackedSequence, pack
from devledger.api.status import Assignment, Device, HeldDevice, InventoryStatus
from devledger.history.filters import Filter
from devledger.history.recent import RecentTier
from devledger.history.records import HoldRecord
from devledger.queries.census import Census
from devledger.queries.past import HistorySource
from devledger.queries.query import Gap, GapReason
from devledger.queries.recent import LoadedHistories
from devledger.queries.saved_copies import NodeCopies, Snapshot, find_saved_at

_SAVE_COMMAND = "`kubectl get devicehistories,deviceinventories -o json`"
_MAX_FILES_NAMED = 3


class _Lease(CoreModel):
    renewed_at: Time | None = Field(default=None, validation_alias=AliasPath("spec", "renewTime"))


class _PackedTier(RecentTier):
    """A tier for very many holds. It needs far less memory, but unpacks many of them for each query."""

    def __init__(self, kept: Filter) -> None:
        self._packed_records = PackedList(HoldRecord)
        super().__init__(kept, self._packed_records)

    async def holds(self, wanted: Filter, limit: int | None = None) -> Sequence[HoldRecord]:
        names = (wanted.pod,) if wanted.pod else wanted.owners or wanted.devices
        can_search = names and all(name.isprintable() for name in names)  # JSON has no form for a lone surrogate.
        candidates = self._packed_records.iter_candidates(names) if can_search else self._packed_records
        # The first three members put the entries in the tier's order.
        entries = (
            (-record.started_at.timestamp(), record.node, record.pod_uid, pack(record))
            for record in candidates
            if wanted.admits(record)
        )
        latest_first = sorted(entries) if limit is None else heapq.nsmallest(limit, entries)
        return PackedSequence(HoldRecord, [packed for *_, packed in latest_first])


class _PackedCensus:
    """The devices of one node. A query needs them only to resolve an unusual name, or to rename a suspect."""

    def __init__(self, node: str, census: Census) -> None:
        self._node = node
        self._statuses = Packed(InventoryStatus, list(census.statuses.values()))
        self._held_names = [name for name, _ in census.held_devices]
        self._held_devices = Packed(HeldDevice, [device for _, device in census.held_devices])

    def add_to(self, census: Census) -> None:
        for status in self._statuses:
            census.statuses[self._node] = status
            census.devices += [(self._node, row) for row in status.devices]
        census.held_devices += zip(self._held_names, self._held_devices, strict=True)


def read_saved_histories(paths: Sequence[str], wanted: Filter) -> HistorySource:
    """Reads the files for one question."""
    return SavedFiles(paths).build_source(wanted, wanted.until, is_last_use=True)


class SavedFiles:
    """The objects of some files, whose order does not matter."""

    def __init__(self, paths: Sequence[str], *, is_about_present: bool = False) -> None:
        """A question about the present needs inventories, and any other needs histories."""
        self._copies_by_node: defaultdict[str, NodeCopies] = defaultdict(NodeCopies)
        self._snapshots: list[Snapshot] = []
        for path in paths:
            self._snapshots += _read_file(path, self._copies_by_node)
        self._file_count = len(paths)
        self._description = _describe_files(paths)
        if is_about_present:
            if not any(snapshot.has_inventories for snapshot in self._snapshots):
                raise InputError(f"{self._description}: has no DeviceInventory; save them with {_SAVE_COMMAND}")
        elif self._snapshots and not any(snapshot.has_histories for snapshot in self._snapshots):
            raise InputError(f"{self._description}: has no DeviceHistory; save them with {_SAVE_COMMAND}")

    def build_source(
        self,
        kept: Filter,
        until: datetime | None,
        handle_inventory: Callable[[DeviceInventory], None] | None = None,
        *,
        is_last_use: bool = False,
    ) -> HistorySource:
        """Returns a source with the holds that match `kept`, for the periods that end at `until`.

        A caller that shows the present too gets each node's latest inventory through `handle_inventory`, one at a time.
        With `is_last_use`, each node's objects are freed as soon as they have been merged.
        """
        tier = _PackedTier(kept.replace(devices=()))
        census_by_node: dict[str, _PackedCensus] = {}
        gaps: list[Gap] = []
        shows_running_holds = False
        cut_times = []
        for node in sorted(self._copies_by_node):
            loaded = LoadedHistories(tier)
            copies = self._copies_by_node.pop(node) if is_last_use else self._duplicate_copies(node)
            merged = copies.merge(self._snapshots, partial(_add_settled_holds, loaded, node), until)
            if merged.holds_cut_at:
                cut_times.append(merged.holds_cut_at)
            loaded.add(node, merged.histories, merged.inventory)
            census_by_node[node] = _PackedCensus(node, loaded.census)
            gaps += loaded.census.gaps
            if merged.present_inventory:
                shows_running_holds = True
                if handle_inventory:
                    handle_inventory(merged.present_inventory)

        async def read_census(only_node: str | None) -> Census:
            census = Census()
            for node, packed_census in census_by_node.items():
                if only_node in (None, node):
                    packed_census.add_to(census)
            return census

        saved_at = find_saved_at(self._snapshots)
        if cut_times and saved_at:
            message = f"Nothing after {format_time(saved_at)} was saved, so the holds that were running end by then."
            gaps.append(Gap(GapReason.HISTORY_SHORT, message, complete_until=min(cut_times)))
        running_holds = _describe_running_holds(self._file_count, self._snapshots, shows_running_holds)
        description = f"{self._description}, {running_holds}"
        return HistorySource(tier, description, read_census, gaps, saved_at=saved_at)

    def _duplicate_copies(self, node: str) -> NodeCopies:
        """A merge uses up a node's copies. The duplicate shares the snapshots, which all nodes have in common."""
        shared = {id(snapshot): snapshot for snapshot in self._snapshots}
        return deepcopy(self._copies_by_node[node], shared)


def _describe_running_holds(file_count: int, snapshots: Sequence[Snapshot], are_shown: bool) -> str:
    if are_shown:
        return "with the holds that were running"
    if file_count > 1:
        return "with no running holds"
    if any(snapshot.has_inventories for snapshot in snapshots):
        return "whose latest copy has no inventories, and so no running holds"
    return "which has no inventories, and so no running holds"


def _add_settled_holds(loaded: LoadedHistories, node: str, holds: Sequence[Assignment], rows: Sequence[Device]) -> None:
    loaded.census.note_held_devices(node, holds)
    loaded.tier.add(node, [], holds, rows)


def _read_file(path: str, copies_by_node: defaultdict[str, NodeCopies]) -> list[Snapshot]:
    """Adds the file's objects to their nodes' copies, and returns the snapshots that the file consists of."""
    dump = Dump(path)
    snapshots: list[Snapshot] = []
    previous_list_count = None
    for number, document in enumerate(dump, 1):
        where = f"{dump.name}: object {number}"
        if dump.list_count != previous_list_count:
            snapshots.append(Snapshot())
        previous_list_count = dump.list_count
        if document.get("kind") == "Lease":
            renewed_at = parse(_Lease, document, where).renewed_at
            snapshots[-1].note_time(renewed_at and renewed_at.replace(microsecond=0))
            continue

        saved = _parse_object(document, where)
        if snapshots[-1].contains(saved):
            snapshots.append(Snapshot())
        snapshots[-1].add(saved)
        copies_by_node[saved.metadata.name].add(saved, snapshots[-1])
    if not snapshots and not dump.list_count:
        raise InputError(f"{dump.name}: has no DeviceHistory; save them with {_SAVE_COMMAND}")
    return snapshots


def _parse_object(document: Json, where: str) -> DeviceHistory | DeviceInventory:
    saved: DeviceHistory | DeviceInventory
    kind = document.get("kind")
    if kind == "DeviceHistory" or ("kind" not in document and "holds" in document):
        saved = parse(DeviceHistory, document, where)
    elif kind == "DeviceInventory":
        # Only the status is used, and an invalid spec must not hide it.
        saved = parse(DeviceInventory, document | {"spec": {}}, where)
    else:
        raise InputError(f"{where}: is no DeviceHistory or DeviceInventory; save them with {_SAVE_COMMAND}")
    if not saved.metadata.name:
        raise InputError(f"{where}: metadata.name: is required")
    return saved


def _describe_files(paths: Sequence[str]) -> str:
    if len(paths) > _MAX_FILES_NAMED:
        return f"{describe_path(paths[0])} and {len(paths) - 1} more files"
    return " and ".join(describe_path(path) for path in paths)
