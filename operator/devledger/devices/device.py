"""A device as the node knows it: its row in the inventory, and what a container needs to use it."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, Self

from devledger.api.status import Device

FLAPPING = "Flapping"
"""The `reason` of a row whose device keeps coming and going. The rest of the row is as it was when that began."""


@dataclass(frozen=True, slots=True)
class Attachment:
    """One file or directory that goes into a container."""

    host_path: str
    """With links resolved, and without the host root."""
    container_path: str
    type: Literal["Device", "Mount"] = "Device"
    permissions: str = "mrw"
    read_only: bool = False
    number: str | None = None
    """A device node's `major:minor`. A container keeps the number that the node had when it started."""
    optional: bool = False
    """A control path that is given only where it exists."""
    root: str = ""
    """The host directory below which a control path is looked up: that of a driver in a container."""

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True, slots=True)
class HostDevice:
    row: Device
    hardware: str
    """Tells the hardware apart whatever the spec calls it: equal under any `id`, `count` or resource."""
    attachments: tuple[Attachment, ...] = ()
    """The device's own files, the main one first."""
    control: tuple[Attachment, ...] = ()
    """Files that it shares with the other devices of its group. They are looked up again at each allocation."""
    hashed: str | None = None
    """What generic-device-plugin hashes, after the replica's number, to make its ID for this device."""
    instance: tuple[int, int] | None = None
    """A MIG device's GPU instance and compute instance."""
    variables: tuple[str, ...] = ()
    """Further variables in which a container finds this device's ID."""
    values: tuple[tuple[str, str], ...] = ()
    """Variables with a value of their own. Those of a container's devices are joined by commas."""
    cdi_name: str | None = None
    """Its `KIND=NAME` in a vendor's CDI spec, which a container gets instead of `attachments`."""
    places: tuple[str, ...] = ()
    """What it shares with its neighbours, nearest first: a fabric, a PCIe switch, a host bridge, a processor.

    Two devices are that near if they have the same text there. An empty one is shared with none.
    """

    @property
    def key(self) -> tuple[str | None, str]:
        return self.row.resource, self.row.id

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_row(self, **changes: object) -> Self:
        return self.replace(row=self.row.replace(**changes))
