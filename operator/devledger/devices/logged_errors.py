"""What the agent has read in the kernel log, before the ledger ties it to devices and holds."""

from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from devledger.api.device_errors import ErrorCause
from devledger.devices.processes import Cgroup


class Effect(StrEnum):
    """For how long an error makes its device unhealthy."""

    NONE = "None"
    UNTIL_QUIET = "UntilQuiet"
    UNTIL_RESET = "UntilReset"


class ErrorKind(NamedTuple):
    code: str
    cause: ErrorCause
    description: str
    """The project's own words. The logged text may name another tenant's process, so it is never passed on."""
    effect: Effect = Effect.NONE
    is_xid: bool = False


class Place(NamedTuple):
    """How a record of the log names its device. Any one field is enough."""

    pci_address: str | None = None
    gpu_uuid: str | None = None
    gpu_instance: int | None = None
    """The MIG GPU instance that the error is confined to."""
    number: str | None = None
    """A device node's `major:minor`."""
    is_block: bool = False
    """Whether `number` is that of a block device. Character devices are numbered separately."""
    usb_port: str | None = None
    name: str | None = None
    """The kernel's name for the device, such as `ttyUSB0`."""


class LoggedError(NamedTuple):
    """An error, with its repeats."""

    kind: ErrorKind
    place: Place
    cgroup: Cgroup | None
    """The cgroup of the process that the driver named. None if it named none, or if the process was gone."""
    time: datetime
    last_time: datetime
    repeats: int = 1


class DriverLoaded(NamedTuple):
    """NVIDIA's driver was loaded, which initialises every GPU anew."""


LogEntry = LoggedError | DriverLoaded


class LogCursor(NamedTuple):
    """How far the log has been read. The state file stores these fields by name."""

    boot_id: str
    """Sequence numbers and monotonic times start again with each boot."""
    complete_since: datetime
    """No record since this time has been missed."""
    sequence: int | None = None
    """The number of the last record that was read."""
    read_until: float = 0
    """Every later record was logged after this monotonic time."""
    drift: float = 0
    """How many seconds the log's own clock is behind the monotonic clock."""


class LogStatus(NamedTuple):
    cursor: LogCursor | None = None
    is_read: bool = False
    """False if the log is turned off, absent or unreadable."""
