"""The devices as an inventory lists them. They are worked out only when asked for, so the kubelet need not wait."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from devledger.api.status import Problem
from devledger.devices.device import HostDevice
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
    def _listed(self) -> tuple[Sequence[HostDevice], Sequence[Problem]]:
        devices = sorted(self.merged, key=_position)
        rows, problems = apply_ignore([device.row for device in devices], self.ignore)
        return [it if row is it.row else it.replace(row=row) for it, row in zip(devices, rows, strict=True)], problems

    @property
    def devices(self) -> Sequence[HostDevice]:
        """One for each row, with `ignore` applied."""
        return self._listed[0]

    @property
    def problems(self) -> Sequence[Problem]:
        return self._listed[1]

    @cached_property
    def present(self) -> Sequence[HostDevice]:
        """Without the rows that only remember a device."""
        return [each for each in self.devices if not each.row.missing_since] if self.missing else self.devices

    @cached_property
    def ignored(self) -> frozenset[tuple[str | None, str]]:
        return frozenset(device.key for device in self.devices if device.row.ignored) if self.ignore else frozenset()
