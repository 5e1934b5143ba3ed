"""The device files that a container should have, and what a look inside it has found."""

from enum import Enum, auto
from typing import NamedTuple


class NodeNumber(NamedTuple):
    """What a device node stands for, whatever its name."""

    number: str
    """Its `major:minor`."""
    is_block: bool = False


class WantedFile(NamedTuple):
    """A container has this file if it has a device node with any of the numbers."""

    device: str
    """The ID of the device that the file belongs to."""
    container_paths: tuple[str, ...]
    """Where the node is expected, the most likely place first. It also counts anywhere else below /dev."""
    numbers: tuple[NodeNumber, ...] = ()
    host_path: str | None = None
    """Where the number is not known, the host's node that has it."""


class Presence(Enum):
    PRESENT = auto()
    MISSING = auto()
    OTHER_DEVICE = auto()
    """The file is missing, and a node of another device is in its place."""
    UNKNOWN = auto()


class ContainerCheck(NamedTuple):
    """The files to look for in one running container."""

    container_id: str
    """It is without the runtime's prefix."""
    files: tuple[WantedFile, ...]


class Inspection(NamedTuple):
    """The result of a check."""

    check: ContainerCheck
    presences: tuple[Presence, ...]
    """One for each of the check's files."""

    def list_absent_files(self) -> list[tuple[WantedFile, Presence]]:
        pairs = zip(self.check.files, self.presences, strict=True)
        return [(file, presence) for file, presence in pairs if presence in (Presence.MISSING, Presence.OTHER_DEVICE)]
