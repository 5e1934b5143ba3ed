"""Which devices the scheduler is to see in the node's ResourceSlices."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from devledger.api.spec import ResourceSpec
from devledger.api.status import Health, Reservation
from devledger.ledger.offers import Offer, Offers
from devledger.placement.topology import build_layout

DeviceKey = tuple[str | None, str]


class Entry(NamedTuple):
    offer: Offer
    island: int | None = None
    kept_for: str | None = None
    """The UID of the one pod that may get it."""


def _islands(resource: ResourceSpec) -> dict[int | None, int]:
    layout = build_layout(resource.topology)
    return {index: number for number, island in enumerate(layout.islands if layout else ()) for index in island}


def entries(
    offers: Offers, due: Iterable[Reservation], *, closed: Collection[DeviceKey], exclusive: Collection[DeviceKey]
) -> Sequence[Entry]:
    """A held device may leave: its holder runs on, and the scheduler knows it for taken when it returns.

    `exclusive` are those whose holder does not share. Its claim, if the user wrote it, may not say so.
    """
    kept_for: dict[DeviceKey, str] = {}
    for reservation in due:
        for device_id in reservation.ids:
            kept_for.setdefault((reservation.resource, device_id), reservation.pod_uid)
    islands: dict[int, dict[int | None, int]] = {}
    listed = []
    for offer in offers.by_name.values():
        key, row = offer.device.key, offer.device.row
        alone = offer.sharers > 1 and key in exclusive
        if offer.room and row.health is not Health.UNHEALTHY and key not in closed and not alone:
            if id(offer.resource) not in islands:
                islands[id(offer.resource)] = _islands(offer.resource)
            listed.append(Entry(offer, islands[id(offer.resource)].get(row.index), kept_for.get(key)))
    return listed
