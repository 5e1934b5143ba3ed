"""Chooses the devices that the scheduler is to see in the node's ResourceSlices."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from devledger.api.spec import ResourceSpec
from devledger.api.status import Health, Reservation
from devledger.ledger.offers import DeviceKey, Offer, Offers
from devledger.placement.selection import rank_failures
from devledger.placement.topology import build_layout


class PoolEntry(NamedTuple):
    """One device in the node's ResourceSlices."""

    offer: Offer
    island: int | None = None
    """The number of its group of directly linked devices, if its resource has a topology."""
    reserved_for: str | None = None
    """The UID of the only pod that may get it, if it is reserved."""
    failure_rank: int = 0
    """Above zero if its last run failed. `mark_failures` sets it."""


def list_entries(
    offers: Offers,
    reservations: Sequence[Reservation],
    kept: Iterable[tuple[DeviceKey, str]],
    *,
    closed: Collection[DeviceKey],
    exclusive: Collection[DeviceKey],
) -> Sequence[PoolEntry]:
    """Returns the devices that a new claim may get.

    It is safe to leave out a held device: its holder runs on, and the scheduler knows that it is taken when it returns.
    `exclusive` are the devices whose holder does not share. They are left out, because a claim that the user wrote
    may not say so.
    """
    reserved_for = _choose_next_holders(reservations, kept)

    islands_by_spec: dict[int, dict[int | None, int]] = {}  # Keyed by `id()`, since many offers share one spec.
    entries = []
    for offer in offers.by_name.values():
        key, row = offer.device.key, offer.device.row
        if not offer.listable_count or row.health is Health.UNHEALTHY or key in closed:
            continue
        if offer.max_holders > 1 and key in exclusive:
            continue
        if id(offer.resource) not in islands_by_spec:
            islands_by_spec[id(offer.resource)] = _map_indexes_to_islands(offer.resource)
        island = islands_by_spec[id(offer.resource)].get(row.index)
        entries.append(PoolEntry(offer, island, reserved_for.get(key)))
    return entries


def mark_failures(entries: Sequence[PoolEntry], last_run_failed: Mapping[str, Sequence[str]]) -> list[PoolEntry]:
    """Returns the entries with their `failure_rank`. `last_run_failed` is that of the ledger's ended holds."""
    ranks_by_resource = {resource: rank_failures(device_ids) for resource, device_ids in last_run_failed.items()}
    marked = []
    for entry in entries:
        rank = ranks_by_resource.get(entry.offer.resource.name, {}).get(entry.offer.device.row.id)
        marked.append(entry._replace(failure_rank=rank) if rank else entry)
    return marked


def _choose_next_holders(
    reservations: Sequence[Reservation], kept: Iterable[tuple[DeviceKey, str]]
) -> dict[DeviceKey, str]:
    """Returns the UID of the only pod that may get each device.

    A pod that is on its way to the device comes first, then the workload that keeps it, and then a pod that waits for
    it. A kept device names the pod that had it, so nobody gets it until the operator reserves it for the next one.
    """
    next_holders: dict[DeviceKey, str] = {}
    waiters: dict[DeviceKey, str] = {}
    for reservation in reservations:
        uid_by_device = next_holders if reservation.container else waiters
        for device_id in reservation.ids:
            uid_by_device.setdefault((reservation.resource, device_id), reservation.pod_uid)
    return waiters | dict(kept) | next_holders


def _map_indexes_to_islands(resource: ResourceSpec) -> dict[int | None, int]:
    layout = build_layout(resource.topology)
    island_by_index: dict[int | None, int] = {}
    for number, island in enumerate(layout.islands if layout else ()):
        for device_index in island:
            island_by_index[device_index] = number
    return island_by_index
