"""What the inventory says about processes that use a device without holding it, and what the holders learn of that."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from devledger.api.model import Model, OpenEnum, Time

DEVICE_DISTURBED = "DeviceDisturbed"
"""The reason of the Event that tells a holder of a stranger on its device."""


class UseKind(OpenEnum):
    USES = "Uses"
    HOST_PROCESS = "HostProcess"
    LEFTOVER = "Leftover"


class UseKey(NamedTuple):
    """Tells one pod or host program on one device from all others."""

    hardware_id: str | None
    kind: UseKind
    user: str


class UnheldUse(Model):
    """A pod, or a program on the host, that has a process on a device which it does not hold."""

    kind: UseKind
    """`Uses` is a running pod that does not hold the device. `HostProcess` belongs to no pod. `Leftover` has outlived
    its pod.
    """
    device: str
    """The device's ID."""
    hardware_id: str | None = None
    """The device's `hardwareID`."""
    resource: str | None = None
    """The device's resource."""
    model: str | None = None
    """The device's model."""
    since: Time
    """When the agent first saw the use."""
    namespace: str | None = None
    """The pod's namespace. It is absent for a host process, and for a leftover whose pod the agent has never seen."""
    pod: str | None = None
    """The pod's name."""
    pod_uid: str | None = None
    """The pod's UID."""
    container: str | None = None
    """The name of the pod's container. For a host process in a container of its own, the start of that one's ID."""
    process: str
    """The name of the process, as the kernel has it. A process can choose its name."""
    pid: int | None = None
    """The process's ID on the host, or that of one of several. It is absent if the processes keep changing."""
    announced: bool = False
    """Whether the use is also an `UnheldUse` change. It is not yet if the node has had too many of those lately."""

    def is_same_episode(self, other: "UnheldUse") -> bool:
        return self.key == other.key and self.since == other.since

    @property
    def key(self) -> UseKey:
        return UseKey(self.hardware_id, self.kind, self.pod_uid or f"{self.container or ''}/{self.process}")

    @property
    def user(self) -> str:
        """Who uses the device, in words for people."""
        process = f"{self.process} (PID {self.pid})" if self.pid else self.process
        pod = f"{self.namespace}/{self.pod}" if self.pod else f"with the UID {self.pod_uid}"
        if self.kind is UseKind.HOST_PROCESS:
            return f"the host process {process}"
        if self.kind is UseKind.LEFTOVER:
            return f"the leftover process {process} of the ended pod {pod}"
        return f"the process {process} of the pod {pod}"

    @property
    def description(self) -> str:
        """A sentence that names the user, and so is for admins only."""
        return f"{self.device} is used by {self.user}, which does not hold it"

    @property
    def anonymous_description(self) -> str:
        """A sentence for places that tenants may read."""
        return f"{self.device} is used by a process that does not hold it; `devledger who` tells an admin whose it is"


class Disturbance(Model):
    """A period in which a process that did not hold a device used it. It never says whose process that was."""

    device: str
    """The device's ID."""
    hardware_id: str | None = None
    """The device's `hardwareID`."""
    since: Time
    """When the agent first saw such a process during the hold."""
    until: Time | None = None
    """When the agent saw that the last such process had gone. It is absent if one is still there, or was when the hold
    ended.
    """


def find_disturbed_since(disturbances: Iterable[Disturbance]) -> datetime | None:
    """Returns the start of the oldest disturbance that is still going on."""
    return min((disturbance.since for disturbance in disturbances if disturbance.until is None), default=None)
