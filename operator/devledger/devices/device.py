"""A device as the node knows it: its row in the inventory, and what a container needs to use it."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, Self

from devledger.api.status import Device

FLAPPING = "Flapping"
"""The `reason` of a row whose device keeps coming and going. The rest of the row is as it was when that began."""
GPU_LOST = "GpuLost"
"""The `reason` of a GPU that NVML cannot reach, or no longer lists."""
BOUND_TO_VFIO = "BoundToVfio"
"""The `reason` of a GPU that NVML no longer lists because it is set up for a VM. No container can use it."""


@dataclass(frozen=True, slots=True)
class Attachment:
    """One file or directory that goes into a container."""

    host_path: str
    """The path with symbolic links resolved, and without the `--host-root` prefix."""
    container_path: str
    type: Literal["Device", "Mount"] = "Device"
    permissions: str = "mrw"
    read_only: bool = False
    number: str | None = None
    """A device node's `major:minor`. A container keeps the number that the node had when it started."""
    is_block: bool = False
    """Whether `number` is that of a block device. Character devices are numbered separately."""
    optional: bool = False
    """Whether this is a control path that a container gets only if it exists."""
    root: str = ""
    """The host directory below which a control path is looked up. It is set for a containerised driver."""

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True, slots=True)
class HostDevice:
    row: Device
    hardware: str
    """Identifies the hardware on this node. It stays the same under any `id`, `count` or resource in the spec."""
    attachments: tuple[Attachment, ...] = ()
    """The device's own files, the main one first."""
    control: tuple[Attachment, ...] = ()
    """Files that all devices of the group share. They are looked up again at each allocation."""
    hashed: str | None = None
    """What generic-device-plugin hashes, after the replica's number, to make its ID for this device."""
    instance: tuple[int, int] | None = None
    """A MIG device's GPU instance and compute instance."""
    variables: tuple[str, ...] = ()
    """Additional environment variables in which a container finds this device's ID."""
    values: tuple[tuple[str, str], ...] = ()
    """Environment variables as (name, value). The values of a container's devices are joined with commas."""
    cdi_name: str | None = None
    """The device's `KIND=NAME` in a vendor's CDI spec, which a container gets instead of `attachments`."""
    places: tuple[str, ...] = ()
    """What the device is connected to, nearest first: a fabric, a PCIe switch, a host bridge and a processor.

    Two devices share a level if they have the same text at that position. An empty text matches no other device.
    """
    shows_damage: bool = False
    """Whether the driver reports anything that a reset of the device would clear."""

    @property
    def key(self) -> tuple[str | None, str]:
        return self.row.resource, self.row.id

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def replace_in_row(self, **changes: object) -> Self:
        return self.replace(row=self.row.replace(**changes))
