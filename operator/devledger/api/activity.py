"""What a pod has done with a device that it holds: for how long it worked on it, and for how long it left it idle."""

from pydantic import Field

from devledger.api.model import Model, Time, format_time
from devledger.api.wording import format_short_list


class DeviceActivity(Model):
    """One pod's use of one device. A figure that was not measured is absent.

    While the pod runs, the figures are those of the last time that the device became idle or stopped being so.
    """

    device: str
    """The device's ID."""
    idle_since: Time | None = None
    """When the pod last worked on the device, if that is at least the agent's `--idle-after` ago. For a pod that has
    not worked on it, when the measuring began. An ended hold keeps it if the device was idle at the end.
    """
    idle_seconds: int | None = None
    """The measured time in idle periods. Such a period counts from the last work, if it lasts for `--idle-after` or for
    the entire hold.
    """
    counted_until: Time | None = None
    """While the device is idle and the pod runs, the time up to which `idleSeconds` counts. It has been idle since."""
    active_seconds: int | None = None
    """The measured time in which the pod worked on the device, including pauses that are shorter than `--idle-after`.
    Time that was not measured is neither active nor idle.
    """
    peak_memory_mib: int | None = None
    """The most memory that the pod had on the device in any reading."""
    energy_wh: float | None = None
    """The energy that the device consumed, in watt-hours. Only an ended hold has it, and only if the pod had the device
    to itself and the readings cover nearly all of the hold.
    """


class IdleHold(Model):
    """A pod that has left devices idle."""

    namespace: str
    """The pod's namespace."""
    pod: str
    """The pod's name."""
    pod_uid: str
    """The pod's UID."""
    owner: str | None = None
    """The pod's controller, as KIND/NAME."""
    labels: dict[str, str] = Field(default_factory=dict)
    """The pod labels that `--copy-label` names."""
    devices: list[str]
    """The IDs of the devices that have become idle."""
    held_devices: int
    """How many devices of that resource the pod holds in all."""
    idle_since: Time
    """When the pod last worked on any of `devices`."""

    def __hash__(self) -> int:
        """The reactions keep their messages in sets, and the default hash fails on a list or a dict."""
        return hash((self.pod_uid, self.idle_since))

    @property
    def anonymous_description(self) -> str:
        """The text for places that other tenants may read. It does not tell whose pod it is."""
        return f"a pod has done no work on {format_short_list(self.devices)} since {format_time(self.idle_since)}"
