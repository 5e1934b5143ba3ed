"""From NVML's answers about one GPU, in NVML's units, to rows of the inventory."""

from pydantic import Field

from devledger.api.model import Model
from devledger.api.spec import Attributes
from devledger.api.status import Device, Health
from devledger.devices.device import HostDevice
from devledger.devices.identity import gpu_hardware
from devledger.sources import numa
from devledger.sources.host import Host

_LANE_MBPS = {1: 250, 2: 500, 3: 985, 4: 1969, 5: 3938, 6: 7563}
# By nvmlDeviceGpuRecoveryAction_t.
_RECOVERY_NOW = {1: "reset it", 2: "reboot the node", 6: "reset its bus", 7: "reboot the system"}
_DRAIN_AND_RESET = 4


class MigAnswers(Model):
    uuid: str
    name: str | None = None
    memory: int | None = None
    gpu_instance: int | None = None
    compute_instance: int | None = None


class GpuAnswers(Model):
    index: int
    uuid: str | None = None
    bus_id: str = ""
    name: str | None = None
    serial: str = ""
    minor: int | None = None
    memory: int | None = None
    bar1: int | None = None
    power_limit: int | None = None
    link_generation: int = 0
    link_width: int = 0
    cores_clock: int | None = None
    memory_clock: int | None = None
    display_mode: int | None = None
    persistence_mode: int | None = None
    mig_mode: int | None = None
    pending_mig_mode: int | None = None
    mig_devices: list[MigAnswers] = Field(default_factory=list)
    remap_pending: bool = False
    remap_failed: bool = False
    recovery_action: int = 0
    uncorrected_errors: int = 0
    """Since the last reset."""
    on_switch: bool = False
    nvlinks: list[int] = Field(default_factory=list)
    """The earlier GPUs that it reaches over NVLink."""
    ancestors: dict[int, int | None] = Field(default_factory=dict)
    """How far each earlier GPU is over PCIe, as an nvmlGpuTopologyLevel_t."""
    lost: str | None = None
    """NVML's words for why the GPU cannot be reached."""
    broken: str | None = None
    """How asking about it ended the probe."""

    @property
    def fault(self) -> tuple[str, str] | None:
        """The reason and the message of a GPU that is unhealthy."""
        if self.broken:
            return "ProbeFailed", f"NVML {self.broken} when asked about this GPU"
        if self.lost:
            return "GpuLost", f"NVML cannot reach this GPU: {self.lost}"
        if self.remap_failed:
            return "RowRemapFailed", "a faulty memory row could not be remapped; have the GPU replaced"
        if remedy := _RECOVERY_NOW.get(self.recovery_action):
            return "ResetRequired", f"the driver cannot use this GPU any more; {remedy}"
        return None

    @property
    def warning(self) -> tuple[str, str] | None:
        """The reason and the message of something to mend that harms no running work."""
        if self.remap_pending:
            return "RowRemapPending", "a faulty memory row waits to be remapped; reset the GPU when it is idle"
        if self.recovery_action == _DRAIN_AND_RESET:
            return "ResetAdvised", "the driver asks for a reset once its work has ended"
        return None

    @property
    def damaged(self) -> bool:
        """Whether it shows anything that a reset takes away."""
        return bool(self.remap_pending or self.recovery_action or self.uncorrected_errors)


def _switch(value: int | None) -> str | None:
    return None if value is None else "Enabled" if value else "Disabled"


def _known(**attributes: int | str | None) -> Attributes:
    return {name: value for name, value in attributes.items() if value}


def _attributes(gpu: GpuAnswers, driver: str | None) -> Attributes:
    return _known(
        memoryMiB=(gpu.memory or 0) // 2**20,
        powerLimitW=round((gpu.power_limit or 0) / 1000),
        bar1MiB=(gpu.bar1 or 0) // 2**20,
        pciBandwidthMBps=gpu.link_width * _LANE_MBPS.get(gpu.link_generation, 0),
        coresClockMHz=gpu.cores_clock,
        memoryClockMHz=gpu.memory_clock,
        displayState=_switch(gpu.display_mode),
        persistenceMode=_switch(gpu.persistence_mode),
        driverVersion=driver,
        migMode=_switch(gpu.mig_mode),
        pendingMigMode=_switch(gpu.pending_mig_mode) if gpu.pending_mig_mode != gpu.mig_mode else None,
    )


def profile_of(mig: Device) -> str | None:
    """NVML names a MIG device like "NVIDIA A100-SXM4-40GB MIG 1g.5gb"."""
    return (mig.model or "").partition(" MIG ")[2] or None


def describe_gpu(host: Host, uuid: str, gpu: GpuAnswers, driver: str | None) -> list[HostDevice]:
    """The GPU, then its MIG devices, which share its health."""
    address = numa.pci_address(gpu.bus_id)
    node, numa_trouble = numa.numa_node(host, address) if address else (None, None)
    reason, message = gpu.fault or (None, numa_trouble)
    shared = Device(
        id=uuid,
        source="nvml",
        vendor="nvidia",
        health=Health.UNHEALTHY if reason else Health.HEALTHY,
        reason=reason,
        message=message,
        pci_bus_id=address,
        numa_node=node,
    )
    path = None if gpu.minor is None else f"/dev/nvidia{gpu.minor}"
    row = shared.replace(
        type="gpu",
        model=gpu.name or None,
        # A virtual machine's GPU has a serial of zeros.
        serial=gpu.serial if gpu.serial.strip("0") else None,
        index=gpu.index,
        minor=gpu.minor,
        paths=[path] if path else [],
        attributes=_attributes(gpu, driver),
    )
    found = [HostDevice(row=row, hardware=gpu_hardware(uuid), hashed=path)]
    for mig in gpu.mig_devices:
        memory = _known(memoryMiB=(mig.memory or 0) // 2**20)
        row = shared.replace(id=mig.uuid, type="mig", model=mig.name or None, parent=uuid, attributes=memory)
        instance = None if mig.gpu_instance is None else (mig.gpu_instance, mig.compute_instance or 0)
        found.append(HostDevice(row=row, hardware=gpu_hardware(mig.uuid), instance=instance))
    return found
