"""A device as the node knows it: its row in the inventory, and what a container needs to use it."""

from typing import Literal

from pydantic import Field

from devledger.api.model import Model
from devledger.api.status import Device


class Attachment(Model):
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


class Found(Model):
    """The agent saves these to disk, so a field may be added but not changed."""

    row: Device
    hardware: str
    """Tells the hardware apart whatever the spec calls it: equal under any `id`, `count` or resource."""
    attachments: list[Attachment] = Field(default_factory=list)
    """The device's own files, the main one first."""
    control: list[Attachment] = Field(default_factory=list)
    """Files that it shares with the other devices of its group. They are looked up again at each allocation."""
    hashed: str | None = None
    """What generic-device-plugin hashes, after the replica's number, to make its ID for this device."""
    instance: tuple[int, int] | None = None
    """A MIG device's GPU instance and compute instance."""

    @property
    def key(self) -> tuple[str | None, str]:
        return self.row.resource, self.row.id

    def with_row(self, **changes: object) -> "Found":
        return self.replace(row=self.row.replace(**changes))
