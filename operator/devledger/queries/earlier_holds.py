"""Reads the earlier holds of one device, for `who --since`.

They come from the archive if it answers, and otherwise from the nodes' histories. The result is a census of the past,
which `merge_past_into_census` combines with that of the present.
"""

from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from devledger.history.filters import Filter
from devledger.history.merge import merge_records
from devledger.history.outcomes import Outcome
from devledger.history.records import UNKNOWN, HoldRecord
from devledger.queries.census import Census, Scope
from devledger.queries.matching import Matches, match_devices
from devledger.queries.past import HistorySource, find_coverage_gaps, run_with_archive
from devledger.queries.query import Gap, GapReason
from devledger.queries.reader import Reader
from devledger.queries.recent import read_histories_of_device

# A name that many nodes use would add a hardware ID for each. Beyond this many names, the filter gets no more of those.
_MAX_NAMES_IN_FILTER = 20


class EarlierHolds(NamedTuple):
    """What a tier knows of the device."""

    census: Census
    """The tier's records, the further names that they give to devices, and the gaps."""
    source: str | None = None


async def read_earlier_holds(
    cluster: Reader, device: str, since: datetime, scope: Scope, census: Census, matches: Matches
) -> EarlierHolds | None:
    """Reads the holds of the device that the user calls `device`. Returns None if the user may read no tier."""
    period = Filter(namespace=scope.only_namespace, since=since)
    # The histories are read even if there is an archive, for the paths and kubelet IDs of devices that have gone.
    loaded = await read_histories_of_device(cluster, period, census, device, matches)
    combined = merge_past_into_census(census, loaded.census) if loaded else census

    async def ask_archive(archive: HistorySource) -> EarlierHolds:
        wanted = _build_archive_filter(device, since, combined).replace(
            namespace=scope.only_namespace or archive.namespace
        )
        gaps = list(find_coverage_gaps(await archive.tier.coverage(wanted)))
        records = list(await archive.tier.holds(wanted))
        held_devices = loaded.census.held_devices if loaded else []
        return EarlierHolds(Census(records=records, held_devices=held_devices, gaps=gaps), archive.source)

    archived = await run_with_archive(cluster, period, ask_archive, everywhere=scope.all_namespaces)
    if archived:
        return archived
    if loaded:
        gaps = [*find_coverage_gaps(await loaded.tier.coverage(period)), *loaded.census.gaps]
        return EarlierHolds(replace(loaded.census, records=list(await loaded.tier.holds(period)), gaps=gaps))
    message = "You may not list devicehistories, so pods that have been deleted are missing."
    cluster.gaps.append(Gap(GapReason.FORBIDDEN, message))
    return None


def _build_archive_filter(device: str, since: datetime, census: Census) -> Filter:
    """Returns a filter with every name under which the archive may know the device.

    That includes the user's own text, because the archive may know the ID or serial number of a device that the cluster
    has forgotten. It also includes the holds of unknown devices, which may have been of this one.
    """
    node, _, name_on_node = device.partition("/")
    names = {device, name_on_node, UNKNOWN}
    for name, match in match_devices(device, census).items():
        names.add(name.id)
        if device in (name.id, f"{name.node}/{name.id}") and len(names) < _MAX_NAMES_IN_FILTER:
            names.update(match.hardware_ids)  # These find its holds under an earlier name.
    on_node = node if name_on_node and node in census.statuses else None
    return Filter(devices=tuple(sorted(names - {""})), node=on_node, since=since)


def merge_past_into_census(present: Census, past: Census) -> Census:
    """Returns the present census with the past's records and names added."""
    silent_nodes = {gap.node for gap in present.gaps if gap.reason is GapReason.NOT_READY}
    records: dict[tuple[str, str], HoldRecord] = {(record.node, record.pod_uid): record for record in past.records}
    for record in present.records:
        earlier = records.get((record.node, record.pod_uid))
        if earlier is None:
            records[record.node, record.pod_uid] = record
        elif earlier.outcome != Outcome.NODE_LOST or record.node not in silent_nodes:
            # A lost node's inventory still shows its pods as running, which counts only if the node is back.
            records[record.node, record.pod_uid] = merge_records(earlier, record)
    return replace(present, records=list(records.values()), held_devices=present.held_devices + past.held_devices)
