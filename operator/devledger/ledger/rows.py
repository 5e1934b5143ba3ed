"""The devices as an inventory lists them. They are worked out only when asked for, so the kubelet need not wait."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from devledger.api.status import Problem
from devledger.devices.cordons import Cordoned, Cordons
from devledger.devices.device import HostDevice
from devledger.devices.identity import hardware_id_in_inventory
from devledger.devices.overview import apply_ignore
from devledger.ledger.missing import Missing
from devledger.ledger.offers import Offer


def _position(device: HostDevice) -> tuple[str, bool, int, str]:
    row = device.row
    return row.resource or "", row.index is None, row.index or 0, row.id


@dataclass(frozen=True)
class Rows:
    offers: Sequence[Offer] = ()
    served: frozenset[str] = frozenset()
    observed: Sequence[HostDevice] = ()
    surveyed: Sequence[HostDevice] = ()
    missing: Sequence[Missing] = ()
    ignore: Sequence[str] = ()
    cordons: Cordons = field(default_factory=dict)
    stand_ins: Mapping[str, Sequence[HostDevice]] = field(default_factory=dict)
    """For devices that change too fast to be shown as they are."""

    @cached_property
    def merged(self) -> Sequence[HostDevice]:
        """One for each row, as it was found."""
        claimed = [*(offer.device for offer in self.offers), *self.observed]
        rest = [device for device in self.surveyed if device.row.resource not in self.served]
        if not (rest := rest + [each.device for each in self.missing]):
            return claimed
        keys, hardware = {device.key for device in claimed}, {device.hardware for device in claimed}
        return claimed + [it for it in rest if (it.key not in keys if it.row.resource else it.hardware not in hardware)]

    @cached_property
    def cordoned(self) -> Cordoned:
        return Cordoned(self.cordons, (*self.surveyed, *self.merged) if self.cordons else ())

    def stand_in(self, device: HostDevice) -> HostDevice:
        return next(
            (each for each in self.stand_ins.get(hardware_id_in_inventory(device.row), ()) if each.key == device.key),
            device,
        )

    @cached_property
    def _listed(self) -> tuple[Sequence[HostDevice], Sequence[Problem]]:
        devices = self.merged
        if self.stand_ins:
            # A stand-in also keeps its name from any other device that has taken it meanwhile.
            taken = {device.key for device in chain(*self.stand_ins.values())}
            steady = [device for device in devices if hardware_id_in_inventory(device.row) not in self.stand_ins]
            steady = [device for device in steady if device.key not in taken]
            devices = list(chain(steady, *self.stand_ins.values()))
        devices = sorted(map(self.cordoned.marked, devices) if self.cordons else devices, key=_position)
        rows, problems = apply_ignore([device.row for device in devices], self.ignore)
        return [it if row is it.row else it.replace(row=row) for it, row in zip(devices, rows, strict=True)], problems

    @property
    def devices(self) -> Sequence[HostDevice]:
        """One for each row, with stand-ins, cordons and `ignore` applied."""
        return self._listed[0]

    @property
    def problems(self) -> Sequence[Problem]:
        return self._listed[1]

    @cached_property
    def present(self) -> Sequence[HostDevice]:
        """Without the rows that only remember a device."""
        return [each for each in self.devices if not each.row.missing_since]

    @cached_property
    def closed(self) -> frozenset[tuple[str | None, str]]:
        """The resource and ID of each device that no new holder is to get."""
        marked = (it for it in self.devices if it.row.ignored or it.row.cordoned) if self.ignore or self.cordons else ()
        return frozenset(device.key for device in chain(marked, *self.stand_ins.values()))
