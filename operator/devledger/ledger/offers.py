"""Decides which devices devledger offers, and under which IDs.

The spec says what is *wanted*. But a held device keeps its resource and its kubelet IDs until its last holder ends,
whatever the spec says by then. The kubelet counts IDs and not hardware, so a held card under a new ID would look free.
Under DRA a device has a single ID, its name in the ResourceSlice, and the same goes for the scheduler.

`update_offers` therefore starts from the wanted offers, carries over the earlier offers of held devices, and leaves out
the wanted ones that clash with those. `build_listings` turns the result into the lists that the kubelet gets.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from devledger.api.reasons import DegradedReason
from devledger.api.spec import ResourceSpec
from devledger.api.status import Health
from devledger.devices import dra
from devledger.devices.device import HostDevice
from devledger.devices.ids import make_kubelet_ids
from devledger.devices.survey import Survey
from devledger.kubelet.allocation import Listing
from devledger.ledger.holds import Hold, KubeletKey
from devledger.ledger.missing import mark_removed
from devledger.ledger.plugin_ids.resolve import Resolver

KUBELET_LAG_SECONDS = 5
"""For this long the kubelet may go on using a list of IDs that has been replaced."""
_SCHEDULER_LAG_SECONDS = 600  # The scheduler may take this long from allocating a claim to binding its pod.

DeviceKey = tuple[str | None, str]
"""The resource and the ID of a device, as in `HostDevice.key`."""


@dataclass(frozen=True)
class Offer:
    """One device that devledger serves."""

    resource: ResourceSpec
    """The spec that the device was found under. For a held device it may be one that is no longer in force."""
    device: HostDevice
    ids: tuple[str, ...]
    """A kubelet ID for each replica or, under DRA, the device's name in the ResourceSlice."""
    listable_count: int
    """How many of `ids` the kubelet or the scheduler may see. The others are withheld."""

    @classmethod
    def for_device(cls, resource: ResourceSpec, device: HostDevice) -> "Offer":
        """Makes the offer that the spec wants for the device."""
        if resource.via == "DRA":
            ids: tuple[str, ...] = (dra.device_name(resource.name, device.row.id),)
        else:
            ids = tuple(make_kubelet_ids(device, resource))
        return cls(resource, device, ids, listable_count=0 if device.row.withheld else len(ids))

    @property
    def via_dra(self) -> bool:
        return self.resource.via == "DRA"

    @property
    def memory_mib(self) -> int | None:
        """The memory that its holders divide among them, if they do."""
        return dra.memory_mib(self.device.row) if self.resource.share_memory else None

    @property
    def max_holders(self) -> int:
        """How many holders it may have at once."""
        return self.device.row.replicas or (dra.FULL_SHARE if self.memory_mib else 1)

    @cached_property
    def full_listing(self) -> Listing:
        """The listing with all of its IDs."""
        return Listing(self.ids, self.device.row.health is not Health.UNHEALTHY, self.device.row.numa_node)

    @cached_property
    def by_id(self) -> Mapping[KubeletKey, "Offer"]:
        """This offer's entries in `Offers.by_id`."""
        return {(self.resource.name, kubelet_id): self for kubelet_id in self.ids}

    def is_counted_like(self, other: "Offer") -> bool:
        """Tells whether the kubelet or the scheduler would count the holders of both offers in the same way."""
        same_sharing = self.max_holders == other.max_holders and bool(self.memory_mib) == bool(other.memory_mib)
        return self.ids == other.ids and same_sharing

    def count_compatible_ids(self, earlier: "Offer") -> int:
        """Returns how many IDs of an earlier offer for this device can stay listed without going against this one."""
        if self.resource.name != earlier.resource.name or self.via_dra != earlier.via_dra:
            return 0
        if self.via_dra and (self.max_holders < earlier.max_holders or self.memory_mib != earlier.memory_mib):
            return 0
        return min(self.listable_count, len(earlier.ids))

    def limit_to(self, listable_count: int) -> "Offer":
        """Returns the offer with all but so many of its IDs withheld."""
        withheld = listable_count < len(self.ids)
        offered_replicas = listable_count if withheld and listable_count else None
        device = self.device.replace_in_row(withheld=withheld, offered_replicas=offered_replicas)
        return replace(self, listable_count=listable_count, device=device)


class WithdrawnOffer(NamedTuple):
    """An offer that has just been taken away, and that the kubelet or the scheduler may still hand out."""

    offer: Offer
    usable_until: float


@dataclass(frozen=True)
class Offers:
    """All that devledger serves on the node."""

    current: Sequence[Offer] = ()
    by_id: Mapping[KubeletKey, Offer] = field(default_factory=dict)
    resources: frozenset[str] = frozenset()
    """The resources that devledger serves: those of the spec, and earlier ones whose devices are still held."""
    via_plugin: frozenset[str] = frozenset()
    """Those of `resources` that it serves as a device plugin."""
    via_dra: frozenset[str] = frozenset()
    """Those that it serves through DRA. A resource whose `via` changes under running pods is in both sets."""
    held: Collection[KubeletKey] = ()
    """The IDs that are held or in flight."""
    wanted: Sequence[Offer] = ()
    """What `survey` would offer if nothing were held."""
    survey: Survey | None = None
    withdrawn: Sequence[WithdrawnOffer] = ()

    @cached_property
    def by_name(self) -> dict[str, Offer]:
        """The offers through DRA, by their name in the ResourceSlice."""
        if not self.via_dra:
            return {}
        return {offer.ids[0]: offer for offer in self.current if offer.via_dra}


def update_offers(
    before: Offers,
    survey: Survey,
    holds: Mapping[KubeletKey, Hold],
    in_flight_ids: frozenset[KubeletKey],
    resolver: Resolver,
    clock: float,
    ids_kept_by_ended_pods: frozenset[KubeletKey] = frozenset(),
) -> Offers:
    """Returns the offers for the survey. `in_flight_ids` count as held although no hold has them."""

    def list_devices(spec: ResourceSpec) -> Sequence[HostDevice]:
        if spec in survey.resources:
            return resolver.list_devices(spec.name)
        return resolver.inquiry.list_devices_of_earlier_spec(spec)

    held = in_flight_ids.union(holds)
    wanted = _list_wanted_offers(survey, before)
    previous = _reinstate_withdrawn_offers(before, held, clock)
    # The kubelet has one plugin for each resource, so one that is left to another plugin is given up at once.
    left_to_others = {resource.name for resource in survey.resources if not resource.serve}
    if left_to_others:
        previous = [offer for offer in previous if offer.via_dra or offer.resource.name not in left_to_others]
    offers = _keep_held_offers(previous, wanted, held, list_devices)
    if ids_kept_by_ended_pods:
        offers = [_withhold_if_kept(offer, ids_kept_by_ended_pods) for offer in offers]

    served_specs = [resource for resource in survey.resources if resource.serve]
    served_specs.extend(offer.resource for offer in offers)
    via_plugin = frozenset(spec.name for spec in served_specs if spec.via == "DevicePlugin")
    via_dra = frozenset(spec.name for spec in served_specs if spec.via == "DRA")
    resources = via_plugin | via_dra

    current, by_id = _index_offers(offers, before)
    taken_paths = _find_paths_held_under_foreign_ids(holds, resources, by_id, resolver)
    if taken_paths:
        offers = [_withhold_if_taken(offer, taken_paths) for offer in offers]
        current, by_id = _index_offers(offers, before)

    withdrawn = _list_withdrawn_offers(before, current, by_id, clock)
    return Offers(current, by_id, resources, via_plugin, via_dra, held, wanted, survey, withdrawn)


def build_listings(
    offers: Offers,
    *,
    closed: Collection[DeviceKey],
    exclusive: Collection[DeviceKey],
    marked: Collection[DeviceKey] = (),
) -> Mapping[str, Sequence[Listing]]:
    """Returns what the kubelet is to see of each resource that is served as a device plugin.

    It sees no ID of a `closed` device, and at most one of an `exclusive` device. A `marked` one is unhealthy.
    """
    plugin_offers = offers.current
    if offers.via_dra:
        plugin_offers = [offer for offer in offers.current if not offer.via_dra]

    listings: dict[str, list[Listing]] = {resource: [] for resource in offers.via_plugin}
    for offer in plugin_offers:
        count = offer.listable_count
        if closed and offer.device.key in closed:
            count = 0
        elif exclusive and offer.device.key in exclusive:
            count = min(count, 1)
        listing = offer.full_listing if count == len(offer.ids) else _build_partial_listing(offer, count, offers.held)
        if marked and offer.device.key in marked:
            listing = listing._replace(healthy=False)
        listings[offer.resource.name].append(listing)
    return listings


def _build_partial_listing(offer: Offer, count: int, held: Collection[KubeletKey]) -> Listing:
    # The held IDs come first, so that the withheld ones are those that the kubelet could still hand out.
    ids = sorted(offer.ids, key=lambda kubelet_id: (offer.resource.name, kubelet_id) not in held)
    return offer.full_listing._replace(ids=tuple(ids[:count]))


def _list_wanted_offers(survey: Survey, before: Offers) -> Sequence[Offer]:
    """Returns what the spec would offer if nothing were held. An unchanged device keeps its `Offer` object."""
    if survey is before.survey:
        return before.wanted
    served_specs = {resource.name: resource for resource in survey.resources if resource.serve}

    old_survey = before.survey
    if old_survey and _has_only_gained_devices(old_survey, survey):
        # This shortcut keeps hot-plugging fast on a node with many devices.
        wanted = list(before.wanted)
        for device in survey.devices[len(old_survey.devices) :]:
            if device.row.resource in served_specs:
                wanted.append(Offer.for_device(served_specs[device.row.resource], device))
        return wanted

    reusable = {id(offer.device): offer for offer in before.wanted}
    wanted = []
    for device in survey.devices:
        spec = served_specs.get(device.row.resource or "")
        if spec is None:
            continue
        offer = reusable.get(id(device))
        if offer is None or offer.resource is not spec:
            offer = Offer.for_device(spec, device)
        wanted.append(offer)
    return wanted


def _has_only_gained_devices(old: Survey, new: Survey) -> bool:
    return new.resources is old.resources and new.devices[: len(old.devices)] == old.devices


def _index_offers(offers: Sequence[Offer], before: Offers) -> tuple[Sequence[Offer], Mapping[KubeletKey, Offer]]:
    """Returns the values of `Offers.current` and `Offers.by_id`. It reuses the previous index, which can be large."""
    if offers == before.current and before.by_id:
        return before.current, before.by_id
    already_indexed = set(map(id, before.current)) if before.by_id else set()
    if already_indexed.issubset(map(id, offers)):
        by_id = dict(before.by_id)
        to_index: Sequence[Offer] = [offer for offer in offers if id(offer) not in already_indexed]
    else:
        by_id = {}
        to_index = offers
    for offer in to_index:
        by_id.update(offer.by_id)
    return offers, by_id


# Keeping held devices as they were offered


def _keep_held_offers(
    previous: Sequence[Offer],
    wanted: Sequence[Offer],
    held: Collection[KubeletKey],
    list_devices: Callable[[ResourceSpec], Sequence[HostDevice]],
) -> list[Offer]:
    """Returns the wanted offers, but with each held device as it was offered when its holders got it."""
    still_wanted = set(map(id, wanted))
    kept = []
    for old in previous:
        if id(old) in still_wanted or not _is_held(old, held):
            continue
        if carried_over := _carry_over(old, wanted, list_devices(old.resource)):
            kept.append(carried_over)
    if not kept:
        return list(wanted)

    previous_devices = {(offer.device.key, offer.device.hardware) for offer in previous}
    offers = list(kept)
    for offer in wanted:
        is_new = (offer.device.key, offer.device.hardware) not in previous_devices
        if not any(_is_clash(offer, held_offer, is_new=is_new) for held_offer in kept):
            offers.append(offer)
    return offers


def _is_held(offer: Offer, held: Collection[KubeletKey]) -> bool:
    return any((offer.resource.name, kubelet_id) in held for kubelet_id in offer.ids)


def _carry_over(old: Offer, wanted: Sequence[Offer], present: Sequence[HostDevice]) -> Offer | None:
    """Returns what becomes of a held offer, or None if a wanted offer can simply take its place.

    `present` are the devices that the old offer's own spec finds now.
    """
    device = _find_same_device(old.device, present)
    if device is None:
        return replace(old, device=mark_removed(old.device))

    successors = [offer for offer in wanted if offer.device.hardware == device.hardware]
    for offer in successors:
        same_files = _list_host_paths(offer.device) == _list_host_paths(device)
        if offer.device.key == old.device.key and offer.is_counted_like(old) and same_files:
            return None

    spec = old.resource
    successor = max(successors, key=lambda offer: offer.count_compatible_ids(old), default=None)
    listable_count = successor.count_compatible_ids(old) if successor else 0
    if successor and listable_count:
        # The device takes new holders, who get what the spec says now. Only the files that the present holders would
        # restart with must stay the same.
        spec = spec.replace(env=successor.resource.env)
        if _list_host_paths(successor.device) == _list_host_paths(device):
            device = successor.device
        else:
            device = device.replace(control=successor.device.control)
    # The rows that are the same device stay known, so that they stay withheld even if the spec has lost this one.
    old_row = old.device.row
    same_as = sorted({*old_row.same_as, *device.row.same_as})
    device = device.replace_in_row(id=old_row.id, replicas=old_row.replicas, same_as=same_as)
    device = device.replace(hashed=old.device.hashed)
    return replace(old, resource=spec, device=device).limit_to(listable_count)


def _find_same_device(old: HostDevice, present: Sequence[HostDevice]) -> HostDevice | None:
    """Returns the device with the same resource and ID or, failing that, the one that is the same hardware."""
    for device in present:
        if device.key == old.key:
            return device
    for device in present:
        if device.hardware == old.hardware:
            return device
    return None


def _is_clash(wanted: Offer, held: Offer, *, is_new: bool) -> bool:
    """Tells whether a wanted offer has to wait until the holders of a carried-over offer have ended."""
    same_hardware = wanted.device.hardware == held.device.hardware
    # Devices may share a file on purpose, so only an offer that is new has to wait for that reason.
    if is_new and (same_hardware or _has_main_file_in_common(wanted.device, held.device)):
        return True
    if wanted.resource.name != held.resource.name:
        return False
    return same_hardware or wanted.device.key == held.device.key or not set(held.ids).isdisjoint(wanted.ids)


def _has_main_file_in_common(new: HostDevice, old: HostDevice) -> bool:
    """Tells whether the first file of either device is among the files of the other.

    That happens when a spec names the same card through a link, or lists its paths in another order.
    """
    new_paths, old_paths = _list_host_paths(new), _list_host_paths(old)
    if old.row.reason == DegradedReason.DEVICE_REMOVED or not new_paths or not old_paths:
        return False
    return new_paths[0] in old_paths or old_paths[0] in new_paths


def _list_host_paths(device: HostDevice) -> list[str]:
    return [attachment.host_path for attachment in device.attachments]


# Offers that have just been withdrawn


def _list_withdrawn_offers(
    before: Offers, current: Sequence[Offer], by_id: Mapping[KubeletKey, Offer], clock: float
) -> list[WithdrawnOffer]:
    def is_gone(offer: Offer) -> bool:
        return (offer.resource.name, offer.ids[0]) not in by_id

    withdrawn = [entry for entry in before.withdrawn if entry.usable_until > clock and is_gone(entry.offer)]
    if current is before.current:
        return withdrawn
    unchanged = set(map(id, current))
    for offer in before.current:
        if id(offer) in unchanged or not is_gone(offer):
            continue
        if offer.via_dra:
            withdrawn.append(WithdrawnOffer(offer, clock + _SCHEDULER_LAG_SECONDS))
        elif offer.listable_count:
            withdrawn.append(WithdrawnOffer(offer, clock + KUBELET_LAG_SECONDS))
    return withdrawn


def _reinstate_withdrawn_offers(before: Offers, held: Collection[KubeletKey], clock: float) -> Sequence[Offer]:
    """Brings back a withdrawn offer that was handed out before the kubelet had heard of its successor.

    This race is likely: a waiting pod is admitted the moment that the last holder ends, which is also when IDs change.
    """
    offers = before.current
    for old, usable_until in reversed(before.withdrawn):
        if usable_until <= clock:
            continue
        was_handed_out = any(key in held and key not in before.by_id for key in old.by_id)
        if not was_handed_out:
            continue
        successors = [offer for offer in offers if offer.device.hardware == old.device.hardware]
        if not any(_is_held(successor, held) for successor in successors):
            others = [offer for offer in offers if offer not in successors]
            offers = [*others, old]
    return offers


# Withholding devices that are in use although no hold has their IDs


def _withhold_if_kept(offer: Offer, ids_kept_by_ended_pods: frozenset[KubeletKey]) -> Offer:
    """Withholds a device that an ended pod's claim keeps. One with replicas may still have room for others."""
    if offer.device.row.replicas or ids_kept_by_ended_pods.isdisjoint(offer.by_id):
        return offer
    return offer.limit_to(0)


def _find_paths_held_under_foreign_ids(
    holds: Mapping[KubeletKey, Hold], served: Collection[str], by_id: Mapping[KubeletKey, Offer], resolver: Resolver
) -> set[tuple[str, str]]:
    """Returns the resource and host path of each device that a pod holds under an ID which no offer has.

    Such a pod got its device from the plugin that served the resource before devledger did.
    """
    taken_paths: set[tuple[str, str]] = set()
    for key, hold in holds.items():
        resource, kubelet_id = key
        if resource in served and key not in by_id:
            taken_paths.update((resource, path) for path in _list_held_paths(resource, kubelet_id, hold, resolver))
    return taken_paths


def _list_held_paths(resource: str, kubelet_id: str, hold: Hold, resolver: Resolver) -> Iterator[str]:
    """Yields the paths of the device behind the ID or, if it cannot be identified, every path of the hold."""
    if device := resolver.resolve(resource, kubelet_id, hold):
        yield from device.row.paths
        return
    yield from hold.device_paths
    yield from hold.mount_paths
    for shown_device in hold.assignment.devices:
        yield from shown_device.paths


def _withhold_if_taken(offer: Offer, taken_paths: Collection[tuple[str, str]]) -> Offer:
    main_paths = (*offer.device.row.paths[:1], *_list_host_paths(offer.device)[:1])
    if any((offer.resource.name, path) in taken_paths for path in main_paths):
        return offer.limit_to(0)
    return offer
