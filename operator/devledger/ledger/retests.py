"""Offers a cordoned device that devledger serves to its test pod, and to no other.

A device plugin cannot tell the scheduler whom a device is for. So for as long as the test runs, the device is listed
under an *alias*: a resource of its own, which the operator writes into the test pod's limits. The device's usual
resource stays as it is, so no waiting pod is sent to the node, and the test takes nothing from the good devices. The
agent's observers turn an alias back into the usual resource, so the ledger sees an ordinary hold.

Under DRA the device returns to its slice, with a taint that the test pod's claim tolerates.

Anyone can write such a limit or toleration. But the agent starts only a test pod's container on a cordoned device.
"""

from collections.abc import Collection, Mapping, Sequence

from devledger.api import names
from devledger.api.status import Health
from devledger.devices import dra
from devledger.kubelet.allocation import Listing
from devledger.ledger.device_index import DeviceIndex
from devledger.ledger.offers import DeviceKey, Offer
from devledger.ledger.pool import PoolEntry


def _list_testable_offers(index: DeviceIndex, under_test: Collection[DeviceKey]) -> list[Offer]:
    if not under_test:
        return []
    # A device that is not closed is offered to everyone already, and must not be offered twice.
    keys = index.rows.closed.intersection(under_test) - index.rows.marked
    offers = []
    for offer in index.offers.current:
        if offer.device.key in keys and offer.listable_count and offer.device.row.health is not Health.UNHEALTHY:
            offers.append(offer)
    return offers


def build_alias_listings(index: DeviceIndex, under_test: Collection[DeviceKey]) -> Mapping[str, Sequence[Listing]]:
    """Returns one replica of each device under test that is served as a device plugin, by its alias."""
    listings = {}
    for offer in _list_testable_offers(index, under_test):
        if not offer.via_dra:
            alias = names.build_retest_alias(offer.resource.name, offer.device.row.id)
            listings[alias] = [offer.full_listing._replace(ids=offer.ids[:1])]
    return listings


def list_pool_entries(index: DeviceIndex, under_test: Collection[DeviceKey]) -> list[PoolEntry]:
    """Returns an entry for each device under test that is served through DRA."""
    offers = _list_testable_offers(index, under_test)
    return [PoolEntry(offer, reserved_for=dra.KEPT_FOR_TEST) for offer in offers if offer.via_dra]
