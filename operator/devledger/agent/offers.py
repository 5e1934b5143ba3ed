"""Which devices devledger offers to the kubelet, and under which IDs. Pure.

A held device keeps its resource and kubelet IDs until its last holder ends. The kubelet counts IDs, not hardware,
so a held card under a new ID would look free.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from devledger.api.reasons import Trouble
from devledger.api.spec import ResourceSpec
from devledger.api.status import Health
from devledger.discovery.device import Found
from devledger.discovery.ids import kubelet_ids
from devledger.kubelet.plugin import Listing

KubeletKey = tuple[str, str]
"""A resource and one of its kubelet IDs."""


@dataclass(frozen=True)
class Offer:
    resource: ResourceSpec
    """The spec that the device was found under. For a held device it may be one that is no longer in force."""
    device: Found
    ids: tuple[str, ...]
    room: int
    """How many of `ids` the kubelet may see."""

    @classmethod
    def of(cls, resource: ResourceSpec, device: Found) -> "Offer":
        ids = tuple(kubelet_ids(device, resource))
        return cls(resource, device, ids, 0 if device.row.withheld else len(ids))

    def withheld(self, room: int = 0) -> "Offer":
        return replace(self, room=room, device=self.device.with_row(withheld=room < len(self.ids)))


def removed(device: Found) -> Found:
    """A held device stays listed after it has vanished."""
    return device.with_row(health=Health.UNHEALTHY, reason=Trouble.DEVICE_REMOVED, message="it is no longer present")


def wanted_offers(resources: Iterable[ResourceSpec], devices: Iterable[Found]) -> list[Offer]:
    served = {resource.name: resource for resource in resources if resource.serve}
    return [Offer.of(served[device.row.resource], device) for device in devices if device.row.resource in served]


def _host_paths(device: Found) -> list[str]:
    return [attachment.host_path for attachment in device.attachments]


def _share_a_main_file(new: Found, old: Found) -> bool:
    """As when a spec names the same card through a link, or lists its paths in another order."""
    ours, theirs = _host_paths(new), _host_paths(old)
    return old.row.reason != Trouble.DEVICE_REMOVED and bool({*ours[:1]} & {*theirs} or {*theirs[:1]} & {*ours})


def _carry_over(old: Offer, wanted: Sequence[Offer], present: Sequence[Found]) -> Offer | None:
    """What becomes of a held offer, given what its own spec finds now. None where the wanted one is the same."""
    now = next((each for each in present if each.key == old.device.key), None) or next(
        (each for each in present if each.hardware == old.device.hardware), None
    )
    if now is None:
        return replace(old, device=removed(old.device))
    heirs = [offer for offer in wanted if offer.device.hardware == now.hardware]
    for heir in heirs:
        if (heir.device.key, heir.ids, _host_paths(heir.device)) == (old.device.key, old.ids, _host_paths(now)):
            return None
    kept = now.with_row(id=old.device.row.id, replicas=old.device.row.replicas).replace(hashed=old.device.hashed)
    room = max((heir.room for heir in heirs if heir.resource.name == old.resource.name), default=0)
    return replace(old, device=kept).withheld(min(room, len(old.ids)))


def settle(
    previous: Sequence[Offer],
    wanted: Sequence[Offer],
    held: Collection[KubeletKey],
    devices_of: Callable[[ResourceSpec], Sequence[Found]],
) -> list[Offer]:
    """The wanted offers, but with each held device as it was offered when its holders got it."""
    held_ids: dict[str, set[str]] = {}
    for resource, kubelet_id in held:
        held_ids.setdefault(resource, set()).add(kubelet_id)
    kept = [
        carried
        for old in previous
        if not held_ids.get(old.resource.name, set()).isdisjoint(old.ids)
        and (carried := _carry_over(old, wanted, devices_of(old.resource)))
    ]
    before = {(offer.device.key, offer.device.hardware) for offer in previous}

    def clashes(offer: Offer, old: Offer) -> bool:
        same_hardware = offer.device.hardware == old.device.hardware
        # Devices may share a file on purpose, so only one that is new to it has to wait.
        is_new = (offer.device.key, offer.device.hardware) not in before
        if is_new and (same_hardware or _share_a_main_file(offer.device, old.device)):
            return True
        same_name = offer.device.key == old.device.key or not set(old.ids).isdisjoint(offer.ids)
        return offer.resource.name == old.resource.name and (same_hardware or same_name)

    return kept + [offer for offer in wanted if not any(clashes(offer, old) for old in kept)]


def withhold_taken(offers: Sequence[Offer], taken: Collection[tuple[str, str]]) -> list[Offer]:
    """`taken` has the resource and path of what pods hold under IDs that no offer has, as after another plugin."""

    def is_taken(offer: Offer) -> bool:
        main = (*offer.device.row.paths[:1], *_host_paths(offer.device)[:1])
        return any((offer.resource.name, path) in taken for path in main)

    return [offer.withheld() if is_taken(offer) else offer for offer in offers]


def listing(offer: Offer, held: Collection[KubeletKey], *, ignored: bool, exclusive: bool) -> Listing:
    room = 0 if ignored else min(offer.room, 1) if exclusive else offer.room
    ids: Sequence[str] = offer.ids
    if room < len(ids):
        # The held ones come first, so that what is withdrawn is what the kubelet could still hand out.
        ids = tuple(islice(sorted(ids, key=lambda each: (offer.resource.name, each) not in held), room))
    return Listing(ids, offer.device.row.health is not Health.UNHEALTHY, offer.device.row.numa_node)
