"""Which devices devledger offers to the kubelet, and under which IDs. Pure.

A held device keeps its resource and kubelet IDs until its last holder ends. The kubelet counts IDs, not hardware,
so a held card under a new ID would look free. Under DRA a device's one ID is its name in the slice, and the same goes
for the scheduler.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

from devledger.api.reasons import DegradedReason
from devledger.api.spec import ResourceSpec
from devledger.api.status import Health
from devledger.devices import dra
from devledger.devices.device import HostDevice
from devledger.devices.ids import make_kubelet_ids
from devledger.devices.survey import Survey
from devledger.kubelet.allocation import Listing
from devledger.ledger.holds import Hold, KubeletKey
from devledger.ledger.missing import removed
from devledger.ledger.plugin_ids.resolve import Resolver

ECHO_SECONDS = 5
"""For so long the kubelet may go on using a list that has been replaced."""
_BINDING_SECONDS = 600  # The scheduler may take so long from allocating a claim to binding its pod.


@dataclass(frozen=True)
class Offer:
    resource: ResourceSpec
    """The spec that the device was found under. For a held device it may be one that is no longer in force."""
    device: HostDevice
    ids: tuple[str, ...]
    room: int
    """How many of `ids` the kubelet may see."""

    @classmethod
    def of(cls, resource: ResourceSpec, device: HostDevice) -> "Offer":
        via_dra = resource.via == "DRA"
        ids = (dra.device_name(resource.name, device.row.id),) if via_dra else tuple(make_kubelet_ids(device, resource))
        return cls(resource, device, ids, 0 if device.row.withheld else len(ids))

    @property
    def via_dra(self) -> bool:
        return self.resource.via == "DRA"

    @property
    def memory_mib(self) -> int | None:
        """What its holders divide."""
        return dra.memory_mib(self.device.row) if self.resource.share_memory else None

    @property
    def sharers(self) -> int:
        """How many holders it may have."""
        return self.device.row.replicas or (dra.FULL_SHARE if self.memory_mib else 1)

    @property
    def terms(self) -> object:
        """What the kubelet or the scheduler counts its holders by."""
        return self.ids, self.sharers, bool(self.memory_mib)

    def room_beside(self, held: "Offer") -> int:
        """How many IDs of an earlier offer for this device can stay on offer without going against this one."""
        alike = (self.resource.name, self.via_dra) == (held.resource.name, held.via_dra)
        stricter = self.via_dra and (self.sharers < held.sharers or self.memory_mib != held.memory_mib)
        return min(self.room, len(held.ids)) if alike and not stricter else 0

    def withheld(self, room: int = 0) -> "Offer":
        return replace(self, room=room, device=self.device.with_row(withheld=room < len(self.ids)))

    @cached_property
    def whole(self) -> Listing:
        return Listing(self.ids, self.device.row.health is not Health.UNHEALTHY, self.device.row.numa_node)

    @cached_property
    def by_id(self) -> Mapping[KubeletKey, "Offer"]:
        return {(self.resource.name, each): self for each in self.ids}


@dataclass(frozen=True)
class Offers:
    current: Sequence[Offer] = ()
    by_id: Mapping[KubeletKey, Offer] = field(default_factory=dict)
    resources: frozenset[str] = frozenset()
    """Those that devledger serves: the spec's, and earlier ones whose devices are still held."""
    via_plugin: frozenset[str] = frozenset()
    via_dra: frozenset[str] = frozenset()
    """Those of them that it serves each way. One that changes its way under running pods is in both."""
    held: Collection[KubeletKey] = ()
    wanted: Sequence[Offer] = ()
    """What `survey` would offer if nothing were held."""
    survey: Survey | None = None
    withdrawn: Sequence[tuple[Offer, float]] = ()
    """Those that have just given way, with the clock's reading until which they may yet be handed out."""

    @cached_property
    def by_name(self) -> dict[str, Offer]:
        """Those through DRA, by their name in the slice."""
        return {offer.ids[0]: offer for offer in self.current if offer.via_dra} if self.via_dra else {}


def _wanted(survey: Survey, before: Offers) -> Sequence[Offer]:
    if survey is before.survey:
        return before.wanted
    served = {resource.name: resource for resource in survey.resources if resource.serve}
    then = before.survey
    if then and survey.resources is then.resources and survey.devices[: len(then.devices)] == then.devices:
        new = survey.devices[len(then.devices) :]
        return [*before.wanted, *(Offer.of(served[it.row.resource], it) for it in new if it.row.resource in served)]
    known = {id(offer.device): offer for offer in before.wanted}
    return [
        offer if (offer := known.get(id(device))) and offer.resource is resource else Offer.of(resource, device)
        for device in survey.devices
        if (resource := served.get(device.row.resource or ""))
    ]


def _host_paths(device: HostDevice) -> list[str]:
    return [attachment.host_path for attachment in device.attachments]


def _share_a_main_file(new: HostDevice, old: HostDevice) -> bool:
    """As when a spec names the same card through a link, or lists its paths in another order."""
    ours, theirs = _host_paths(new), _host_paths(old)
    return old.row.reason != DegradedReason.DEVICE_REMOVED and bool({*ours[:1]} & {*theirs} or {*theirs[:1]} & {*ours})


def _carry_over(old: Offer, wanted: Sequence[Offer], present: Sequence[HostDevice]) -> Offer | None:
    """What becomes of a held offer, given what its own spec finds now. None where the wanted one is the same."""
    now = next((each for each in present if each.key == old.device.key), None) or next(
        (each for each in present if each.hardware == old.device.hardware), None
    )
    if now is None:
        return replace(old, device=removed(old.device))
    heirs = [offer for offer in wanted if offer.device.hardware == now.hardware]
    unchanged = old.device.key, old.terms, _host_paths(now)
    if any((heir.device.key, heir.terms, _host_paths(heir.device)) == unchanged for heir in heirs):
        return None
    resource, room = old.resource, 0
    if heir := max((it for it in heirs if it.room_beside(old)), key=lambda it: it.room_beside(old), default=None):
        # It takes new holders, who get what the spec says now. Only the files that the others restart with must stay.
        resource, room = resource.replace(env=heir.resource.env), heir.room_beside(old)
        now = heir.device if _host_paths(heir.device) == _host_paths(now) else now.replace(control=heir.device.control)
    kept = now.with_row(id=old.device.row.id, replicas=old.device.row.replicas).replace(hashed=old.device.hashed)
    return replace(old, resource=resource, device=kept).withheld(room)


def _settle(
    previous: Sequence[Offer],
    wanted: Sequence[Offer],
    held: Collection[KubeletKey],
    devices_of: Callable[[ResourceSpec], Sequence[HostDevice]],
) -> list[Offer]:
    """The wanted offers, but with each held device as it was offered when its holders got it."""
    still_wanted = set(map(id, wanted))
    kept = [
        carried
        for old in previous
        if id(old) not in still_wanted
        and any((old.resource.name, each) in held for each in old.ids)
        and (carried := _carry_over(old, wanted, devices_of(old.resource)))
    ]
    if not kept:
        return list(wanted)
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


def _reinstated(before: Offers, held: Collection[KubeletKey], clock: float) -> Sequence[Offer]:
    """Takes back an offer that had given way to a new one, which the kubelet had not heard of in time.

    A waiting pod is admitted the moment that the last holder ends, which is also when the IDs change.
    """
    offers = before.current
    for old, until in reversed(before.withdrawn):
        if until > clock and any(key in held and key not in before.by_id for key in old.by_id):
            heirs = [offer for offer in offers if offer.device.hardware == old.device.hardware]
            if not any(key in held for heir in heirs for key in heir.by_id):
                offers = [*(offer for offer in offers if offer not in heirs), old]
    return offers


def _taken_paths(key: KubeletKey, hold: Hold, resolver: Resolver) -> Iterator[str]:
    if device := resolver.resolve(*key, hold):
        yield from device.row.paths
    else:
        yield from (*hold.device_paths, *hold.mount_paths)
        yield from (path for shown in hold.assignment.devices for path in shown.paths)


def _unless_taken(offer: Offer, taken: Collection[tuple[str, str]]) -> Offer:
    main = (*offer.device.row.paths[:1], *_host_paths(offer.device)[:1])
    return offer.withheld() if any((offer.resource.name, path) in taken for path in main) else offer


def _indexed(offers: Sequence[Offer], before: Offers) -> tuple[Sequence[Offer], Mapping[KubeletKey, Offer]]:
    if offers == before.current and before.by_id:
        return before.current, before.by_id
    known = set(map(id, before.current if before.by_id else ()))
    only_more = known.issubset(map(id, offers))
    by_id = dict(before.by_id) if only_more else {}
    for offer in [offer for offer in offers if id(offer) not in known] if only_more else offers:
        by_id.update(offer.by_id)
    return offers, by_id


def _withdrawn(
    before: Offers, current: Sequence[Offer], by_id: Mapping[KubeletKey, Offer], clock: float
) -> list[tuple[Offer, float]]:
    def is_gone(offer: Offer) -> bool:
        return (offer.resource.name, offer.ids[0]) not in by_id

    withdrawn = [(offer, until) for offer, until in before.withdrawn if until > clock and is_gone(offer)]
    if current is before.current:
        return withdrawn
    staying = set(map(id, current))
    for offer in (offer for offer in before.current if id(offer) not in staying and is_gone(offer)):
        if offer.room or offer.via_dra:
            withdrawn.append((offer, clock + (_BINDING_SECONDS if offer.via_dra else ECHO_SECONDS)))
    return withdrawn


def settle(
    before: Offers,
    survey: Survey,
    holds: Mapping[KubeletKey, Hold],
    passing: frozenset[KubeletKey],
    resolver: Resolver,
    clock: float,
    outliving: frozenset[KubeletKey] = frozenset(),
) -> Offers:
    """`passing` count as held though no hold has them. `outliving` are kept by the claims of ended pods."""

    def devices_of(resource: ResourceSpec) -> Sequence[HostDevice]:
        return (
            resolver.list_devices(resource.name)
            if resource in survey.resources
            else resolver.inquiry.devices_of(resource)
        )

    held, wanted = passing.union(holds), _wanted(survey, before)
    previous = _reinstated(before, held, clock)
    if handed_over := {resource.name for resource in survey.resources if not resource.serve}:
        previous = [offer for offer in previous if offer.via_dra or offer.resource.name not in handed_over]
    settled = _settle(previous, wanted, held, devices_of)
    if outliving:
        settled = [
            offer.withheld() if not offer.device.row.replicas and not outliving.isdisjoint(offer.by_id) else offer
            for offer in settled
        ]
    ways = {(resource.name, resource.via) for resource in survey.resources if resource.serve}
    ways.update((offer.resource.name, offer.resource.via) for offer in settled)
    via_plugin, via_dra = (frozenset(name for name, via in ways if via == way) for way in ("DevicePlugin", "DRA"))
    resources = via_plugin | via_dra

    current, by_id = _indexed(settled, before)
    # Pods may hold a served resource under IDs that no offer has, as after another plugin.
    strange = ((key, hold) for key, hold in holds.items() if key[0] in resources and key not in by_id)
    if taken := {(key[0], path) for key, hold in strange for path in _taken_paths(key, hold, resolver)}:
        current, by_id = _indexed([_unless_taken(offer, taken) for offer in settled], before)

    withdrawn = _withdrawn(before, current, by_id, clock)
    return Offers(current, by_id, resources, via_plugin, via_dra, held, wanted, survey, withdrawn)


def _listing(offer: Offer, room: int, held: Collection[KubeletKey]) -> Listing:
    # The held ones come first, so that what is withdrawn is what the kubelet could still hand out.
    ids = islice(sorted(offer.ids, key=lambda each: (offer.resource.name, each) not in held), room)
    return offer.whole._replace(ids=tuple(ids))


def listings(
    offers: Offers, *, closed: Collection[tuple[str | None, str]], exclusive: Collection[tuple[str | None, str]]
) -> Mapping[str, Sequence[Listing]]:
    """`closed` and `exclusive` have the resource and ID of devices."""
    listed: dict[str, list[Listing]] = {resource: [] for resource in offers.via_plugin}
    for offer in (offer for offer in offers.current if not offer.via_dra) if offers.via_dra else offers.current:
        room = offer.room
        if closed or exclusive:
            room = 0 if offer.device.key in closed else min(room, 1) if offer.device.key in exclusive else room
        listed[offer.resource.name].append(
            offer.whole if room == len(offer.ids) else _listing(offer, room, offers.held)
        )
    return listed
