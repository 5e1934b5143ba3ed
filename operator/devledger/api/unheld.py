"""What the inventory says about processes that use a device without holding it, and what the holders learn of that."""

from devledger.api.model import Model, OpenEnum, Time


class UseKind(OpenEnum):
    USES = "Uses"
    HOST_PROCESS = "HostProcess"
    LEFTOVER = "Leftover"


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
    since: Time
    """When the agent first saw the use."""
    namespace: str | None = None
    """The pod's namespace. It is absent for a host process, and for a leftover whose pod the agent has never seen."""
    pod: str | None = None
    """The pod's name."""
    pod_uid: str | None = None
    """The pod's UID."""
    container: str | None = None
    """The container in which the process runs."""
    process: str
    """The name of the process, as the kernel has it. A process can choose its name."""
    pid: int
    """The process's ID on the host. If the pod or program has several processes on the device, this is one of them."""
    announced: bool = False
    """Whether the use is also an `UnheldUse` change. It is not yet if the node has had too many of those lately."""

    @property
    def user(self) -> str:
        """Who uses the device, in words for people."""
        process = f"{self.process} (PID {self.pid})"
        pod = f"{self.namespace}/{self.pod}" if self.pod else f"with the UID {self.pod_uid}"
        if self.kind is UseKind.HOST_PROCESS:
            return f"the host process {process}"
        if self.kind is UseKind.LEFTOVER:
            return f"the leftover process {process} of the ended pod {pod}"
        return f"the process {process} of the pod {pod}"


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
