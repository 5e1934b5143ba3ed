"""Every device of the node, whoever serves it, and which one a kubelet ID means."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from devledger.agent import offers, others
from devledger.agent.claims import SliceDevice
from devledger.agent.hardware import Hardware
from devledger.agent.holds import Hold
from devledger.agent.offers import KubeletKey, Offer
from devledger.agent.others import Other
from devledger.api import limits
from devledger.api.spec import ResourceSpec
from devledger.api.status import Problem
from devledger.discovery.device import Found
from devledger.discovery.overview import apply_ignore
from devledger.discovery.survey import Survey
from devledger.kubelet.allocation import Offered

SILENCE_SECONDS = 60
_ECHO_SECONDS = 5


@dataclass(frozen=True)
class KubeletView:
    offered: Mapping[str, Collection[str]]
    numa: Offered
    capacity: Mapping[str, int] | None
    unhealthy: Collection[KubeletKey]
    slices: Mapping[str, Mapping[str, SliceDevice]]


class Catalog:
    def __init__(self, hardware: Hardware, offered: Sequence[Offer] = (), seen: Sequence[Other] = ()) -> None:
        self.offers = list(offered)
        self.others: dict[str, list[Other]] = {}
        for other in seen:
            self.others.setdefault(other.device.row.resource or "", []).append(other)
        self.devices: list[Found] = []
        """One for each row of the inventory, with `ignore` applied."""
        self.problems: list[Problem] = []
        self.capacity: dict[str, int] = {}
        """What other plugins offer."""
        self.served: dict[KubeletKey, Offer] = {}
        self.served_resources: set[str] = set()
        self._hardware = hardware
        self._foreign: dict[KubeletKey, Other] = {}
        self._withdrawn: list[tuple[Offer, float]] = []
        self._wanted: tuple[Survey | None, list[Offer]] = None, []
        self._asked: dict[str, tuple[object, ...]] = {}
        self._quiet_since: dict[str, float] = {}
        self._served_until: dict[str, float] = {}
        self._rows_of: tuple[object, ...] = ()

    @property
    def waiting(self) -> bool:
        """Whether the passing of time alone may still change it."""
        now = time.monotonic()
        quiet = any(now - since < SILENCE_SECONDS + 2 for since in self._quiet_since.values())
        return quiet or bool(self._served_until.keys() - self.served_resources)

    def remembered(self) -> list[Found]:
        seen = (other.device for devices in self.others.values() for other in devices)
        return [*self._hardware.survey.devices, *seen, *(offer.device for offer in self.offers)]

    def update(self, live: Sequence[Hold], in_passing: Collection[KubeletKey], kubelet: KubeletView) -> None:
        """`in_passing` are IDs that the kubelet has handed out to a pod that is not known yet."""
        held = {(hold.assignment.resource, each): hold for hold in live for each in hold.kubelet_ids}
        self._update_offers(held, in_passing)
        self._update_others(held, kubelet)
        self._update_rows()

    def find(self, hold: Hold, kubelet_id: str) -> tuple[Found, bool]:
        """The device, and whether its ID is all that is known of it."""
        key = hold.assignment.resource, kubelet_id
        if offer := self.served.get(key):
            return offer.device, False
        if other := self._foreign.get(key):
            return other.device, other.opaque
        found = self._resolve(*key, hold)
        return (found, False) if found else (others.opaque_device(*key), True)

    def reinstate(self, key: KubeletKey, held: Collection[KubeletKey]) -> None:
        """Takes back an offer that has just given way to a new one, which the kubelet had not heard of in time.

        A waiting pod is admitted the moment that the last holder ends, which is also when the IDs change.
        """
        taken = {self.served[each].device.hardware for each in held if each in self.served}
        for offer, at in reversed(self._withdrawn):
            just_now = time.monotonic() - at < _ECHO_SECONDS
            if (
                just_now
                and offer.resource.name == key[0]
                and key[1] in offer.ids
                and offer.device.hardware not in taken
            ):
                self._index([*(each for each in self.offers if each.device.hardware != offer.device.hardware), offer])
                return

    def named(self, resource: str, device_id: str) -> Found | None:
        rows = [device for device in self.devices if device.row.id == device_id]
        return next((device for device in rows if device.row.resource == resource), rows[0] if rows else None)

    def _resolve(self, resource: str, kubelet_id: str, hold: Hold | None) -> Found | None:
        paths = (hold.device_paths, hold.mount_paths, len(hold.assignment.devices)) if hold else ((), (), 1)
        return self._hardware.resolver.resolve(resource, kubelet_id, *paths)

    def _update_offers(self, held: Mapping[KubeletKey, Hold], in_passing: Collection[KubeletKey]) -> None:
        survey = self._hardware.survey
        if self._wanted[0] is not survey:
            self._wanted = survey, offers.wanted_offers(survey.resources, survey.devices)
        handed_over = {resource.name for resource in survey.resources if not resource.serve}
        previous = [offer for offer in self.offers if offer.resource.name not in handed_over]

        def devices_of(resource: ResourceSpec) -> list[Found]:
            return self._hardware.devices_of(resource, (each.device for each in previous if each.resource == resource))

        settled = offers.settle(previous, self._wanted[1], {*held, *in_passing}, devices_of)
        self.served_resources = {resource.name for resource in survey.resources if resource.serve}
        self.served_resources.update(offer.resource.name for offer in settled)
        self._index(settled)
        taken = {
            (key[0], path)
            for key, hold in held.items()
            if key[0] in self.served_resources and key not in self.served
            for path in self._paths_of(hold, key[1])
        }
        if taken:
            self._index(offers.withhold_taken(settled, taken))

    def _paths_of(self, hold: Hold, kubelet_id: str) -> Sequence[str]:
        found = self._resolve(hold.assignment.resource, kubelet_id, hold)
        if found:
            return found.row.paths
        shown = (path for device in hold.assignment.devices[: limits.IDS_SHOWN_PER_ASSIGNMENT] for path in device.paths)
        return (*hold.device_paths, *hold.mount_paths, *shown)

    def _index(self, settled: list[Offer]) -> None:
        if settled != self.offers or not self.served:
            now, staying = time.monotonic(), {(offer.resource.name, offer.ids[0]) for offer in settled}
            self._withdrawn = [each for each in self._withdrawn if now - each[1] < _ECHO_SECONDS] + [
                (offer, now)
                for offer in self.offers
                if offer.room and (offer.resource.name, offer.ids[0]) not in staying
            ]
            self.offers = settled
            self.served = {(offer.resource.name, each): offer for offer in settled for each in offer.ids}

    def _foreign_names(self, held: Collection[KubeletKey], kubelet: KubeletView) -> set[str]:
        # The kubelet goes on listing a resource for a moment after devledger has stopped serving it.
        now = time.monotonic()
        self._served_until |= dict.fromkeys(self.served_resources, now + _ECHO_SECONDS)
        self._served_until = {
            name: until for name, until in self._served_until.items() if until > now and kubelet.offered.get(name)
        }
        names = {*kubelet.offered, *kubelet.slices, *self.others} - self._served_until.keys()
        return (names | {resource for resource, _ in held}) - self.served_resources

    def _update_others(self, held: Mapping[KubeletKey, Hold], kubelet: KubeletView) -> None:
        now, found = time.monotonic(), {}
        names = self._foreign_names(held, kubelet)
        offered = {name: kubelet.slices.get(name, kubelet.offered.get(name)) for name in sorted(names)}
        quiet = (name for name, ids in offered.items() if not ids and name in self.others)
        self._quiet_since = {name: self._quiet_since.get(name, now) for name in quiet}
        for name, ids in offered.items():
            report = others.Report(
                name=name,
                offered=ids,
                held={each: hold for (resource, each), hold in held.items() if resource == name},
                unhealthy={each for resource, each in kubelet.unhealthy if resource == name},
                capacity=None if kubelet.capacity is None else kubelet.capacity.get(name, 0),
                numa=kubelet.numa.get(name, {}),
                silent=now - self._quiet_since.get(name, now) > SILENCE_SECONDS,
            )
            question = report, self._hardware.resolver
            if question == self._asked.get(name):
                found[name] = self.others.get(name, [])
            else:
                lookup = self._lookup(kubelet.slices.get(name, {}))
                found[name] = others.devices_of(report, self.others.get(name, ()), lookup)
            self._asked[name] = question
        self._asked = {name: self._asked[name] for name in found}
        self.capacity = {name: len(ids or ()) for name, ids in offered.items() if found[name]}
        found = {name: devices for name, devices in found.items() if devices}
        if found != self.others or not self._foreign:
            self.others = found
            self._foreign = others.by_kubelet_id([other for devices in found.values() for other in devices])

    def _lookup(self, slice_devices: Mapping[str, SliceDevice]) -> others.Lookup:
        def resolve(resource: str, kubelet_id: str, hold: Hold | None) -> Found | None:
            device = slice_devices.get(kubelet_id)
            if device is None:
                return None if hold and hold.assignment.claim else self._resolve(resource, kubelet_id, hold)
            gpu = self._resolve(resource, device.uuid, None) if device.uuid else None
            return gpu or others.opaque_device(resource, kubelet_id, device.uuid or device.name).with_row(
                model=device.model
            )

        present = {device.hardware for device in self._hardware.survey.devices}
        return others.Lookup(resolve, present, self._hardware.host.exists)

    def _update_rows(self) -> None:
        survey, ignore = self._hardware.survey, self._hardware.configuration.spec.ignore
        if self._rows_of == (inputs := (self.offers, self.others, survey, ignore)):
            return
        self._rows_of = inputs
        foreign = [device for devices in self.others.values() for device in others.listed(devices)]
        claimed = [offer.device for offer in self.offers] + foreign
        keys, hardware = {device.key for device in claimed}, {device.hardware for device in claimed}
        rest = [
            device
            for device in survey.devices
            if device.row.resource not in self.served_resources
            and (device.key not in keys if device.row.resource else device.hardware not in hardware)
        ]
        devices = sorted(claimed + rest, key=_position)
        rows, self.problems = apply_ignore([device.row for device in devices], ignore)
        self.devices = [device.replace(row=row) for device, row in zip(devices, rows, strict=True)]


def _position(device: Found) -> tuple[str, bool, int, str]:
    row = device.row
    return row.resource or "", row.index is None, row.index or 0, row.id
