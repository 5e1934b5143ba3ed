"""What a hold records about trouble on its devices: their errors, their health, and whether the kernel log was read."""

from datetime import datetime

from devledger.api.model import Model, OpenEnum, Time


class ErrorCause(OpenEnum):
    HARDWARE = "Hardware"
    APPLICATION = "Application"
    UNKNOWN = "Unknown"


class ErrorProcess(OpenEnum):
    OWN = "Own"
    PRESUMED_OWN = "PresumedOwn"
    OTHER = "Other"
    UNKNOWN = "Unknown"


class LogCoverage(OpenEnum):
    COMPLETE = "Complete"
    PARTIAL = "Partial"


class HoldHealth(OpenEnum):
    HEALTHY = "Healthy"
    UNHEALTHY = "Unhealthy"
    REMOVED = "Removed"


class DeviceError(Model):
    """An error of a device while a pod held it. Repeats of one error are counted in one entry."""

    device: str
    """The device's ID."""
    hardware_id: str | None = None
    """The device's `hardwareID`."""
    code: str
    """The kind of error, such as `Xid 48`."""
    cause: ErrorCause
    """Whether the error is the fault of the hardware or of an application, if its code tells."""
    time: Time
    """When the error first occurred."""
    last_time: Time | None = None
    """When the error last occurred. It is absent if that is the same as `time`."""
    count: int = 1
    """How many times the error occurred."""
    process: ErrorProcess = ErrorProcess.UNKNOWN
    """Whose process the driver named: one of this pod's (`Own`), or one from outside it (`Other`). `PresumedOwn` is
    an application's error whose process is not known, on a device that no other pod held.
    """
    message: str = ""
    """A human-readable description of the error. It never names a process."""

    @property
    def latest_time(self) -> datetime:
        return self.last_time or self.time


class HealthChange(Model):
    """A held device has become unhealthy, has vanished, or has recovered."""

    device: str
    """The device's ID."""
    hardware_id: str | None = None
    """The device's `hardwareID`."""
    time: Time
    """When the agent noticed the change."""
    health: HoldHealth
    """The device's state from then on."""
    message: str = ""
    """What is wrong with the device."""
