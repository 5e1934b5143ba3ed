"""Merges the devices from every origin into the rows that the inventory lists.

The rows are computed only when something asks for them, so that the kubelet's list of IDs need not wait for that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from devledger.api.status import Problem
from devledger.devices.cordons import Cordoned, Cordons
from devledger.devices.device import HostDevice
from devledger.devices.identity import hardware_id_in_inventory
from devledger.devices.overview import apply_ignore
from devledger.ledger.device_errors.faults import Mark, apply_marks
from devledger.ledger.missing import Missing
from devledger.ledger.offers import DeviceKey, Offer


class _FinishedRows(NamedTuple):
    devices: Sequence[HostDevice]
    problems: Sequence[Problem]


@dataclass(frozen=True)
class Rows:
    """The fields are the inputs, and the properties are the results."""

    offers: Sequence[Offer] = ()
    served: frozenset[str] = frozenset()
    """The names of the resources that devledger serves."""
    observed: Sequence[HostDevice] = ()
    """The devices of other plugins and DRA drivers."""
    surveyed: Sequence[HostDevice] = ()
    """The devices that the scan of the host has found."""
    missing: Sequence[Missing] = ()
    ignore: Sequence[str] = ()
    """The spec's `ignore`."""
    cordons: Cordons = field(default_factory=dict)
    stand_ins: Mapping[str, Sequence[HostDevice]] = field(default_factory=dict)
    """By hardware ID, the rows to show for devices that change too fast to be shown as they are. See flapping.py."""
    taints: Mapping[DeviceKey, Sequence[str]] = field(default_factory=dict)
    """The taints that DeviceTaintRules put on each device."""
    marks: Sequence[Mark] = ()
    """The hardware errors that make devices unhealthy, whoever serves them."""

    @cached_property
    def merged(self) -> Sequence[HostDevice]:
        """One device for each row, as it was found. An offered or observed device hides its surveyed twin."""
        devices = [offer.device for offer in self.offers]
        devices.extend(self.observed)
        candidates = [device for device in self.surveyed if device.row.resource not in self.served]
        candidates.extend(entry.device for entry in self.missing)
        if not candidates:
            return devices

        listed_keys = {device.key for device in devices}
        listed_hardware = {device.hardware for device in devices}
        for device in candidates:
            # A device in no resource is listed only to show that it exists, which any other row of it does too.
            is_listed = device.key in listed_keys if device.row.resource else device.hardware in listed_hardware
            if not is_listed:
                devices.append(device)
        return devices

    @cached_property
    def cordoned(self) -> Cordoned:
        """Tells which cordon applies to a device."""
        known = (*self.surveyed, *self.merged) if self.cordons else ()
        return Cordoned(self.cordons, (device.row for device in known))

    @property
    def devices(self) -> Sequence[HostDevice]:
        """One device for each row, sorted, with stand-ins, marks, cordons, taints and `ignore` applied."""
        return self._finished.devices

    @property
    def problems(self) -> Sequence[Problem]:
        """What is wrong with the entries of `ignore`."""
        return self._finished.problems

    @cached_property
    def present(self) -> Sequence[HostDevice]:
        """`devices` without those that are missing."""
        return [device for device in self.devices if not device.row.missing_since]

    @cached_property
    def closed(self) -> frozenset[DeviceKey]:
        """The devices that no new holder is to get: ignored ones, cordoned ones, and those with a stand-in."""
        keys = {device.key for device in self._list_stand_ins()}
        if self.ignore or self.cordons:  # Otherwise `devices` need not be computed.
            keys.update(device.key for device in self.devices if device.row.ignored or device.row.cordoned)
        return frozenset(keys)

    @cached_property
    def marked(self) -> frozenset[DeviceKey]:
        """The devices that are unhealthy because of a hardware error."""
        if not self.marks:
            return frozenset()
        return frozenset(device.key for device in self.merged if apply_marks(device, self.marks) is not device)

    def get_shown_device(self, device: HostDevice) -> HostDevice:
        """Returns the device's stand-in if it has one, and otherwise the device with any mark."""
        for stand_in in self.stand_ins.get(hardware_id_in_inventory(device.row), ()):
            if stand_in.key == device.key:
                return stand_in
        return apply_marks(device, self.marks)

    @cached_property
    def _finished(self) -> _FinishedRows:
        devices = self._apply_stand_ins(self.merged) if self.stand_ins else self.merged
        if self.marks:
            devices = [apply_marks(device, self.marks) for device in devices]
        if self.cordons:
            devices = [self.cordoned.marked(device) for device in devices]
        if self.taints:
            devices = [self._with_taints(device) for device in devices]
        devices = sorted(devices, key=_make_sort_key)
        rows, problems = apply_ignore([device.row for device in devices], self.ignore)
        finished = []
        for device, row in zip(devices, rows, strict=True):
            finished.append(device if row is device.row else device.replace(row=row))
        return _FinishedRows(finished, problems)

    def _with_taints(self, device: HostDevice) -> HostDevice:
        taints = self.taints.get(device.key)
        return device.replace_in_row(taints=taints) if taints else device

    def _apply_stand_ins(self, devices: Sequence[HostDevice]) -> list[HostDevice]:
        stand_ins = self._list_stand_ins()
        # A stand-in also keeps its ID from any other device that has taken that ID meanwhile.
        reserved_keys = {device.key for device in stand_ins}
        steady = []
        for device in devices:
            if hardware_id_in_inventory(device.row) not in self.stand_ins and device.key not in reserved_keys:
                steady.append(device)
        return steady + stand_ins

    def _list_stand_ins(self) -> list[HostDevice]:
        return list(chain.from_iterable(self.stand_ins.values()))


def _make_sort_key(device: HostDevice) -> tuple[str, bool, int, str]:
    """Sorts by resource, index and ID. Devices without an index come last in their resource."""
    row = device.row
    return row.resource or "", row.index is None, row.index or 0, row.id
