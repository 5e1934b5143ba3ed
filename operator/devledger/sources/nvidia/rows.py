"""Parses NVML's answers about one GPU, and turns them into devices with the inventory's names and units."""

from typing import NamedTuple

from pydantic import Field

from devledger.api.model import Model
from devledger.api.spec import Attributes
from devledger.api.status import Device, Health
from devledger.devices.device import HostDevice
from devledger.devices.identity import gpu_hardware
from devledger.sources import numa
from devledger.sources.host import Host
from devledger.sources.nvidia.driver import WSL_NODE

_LANE_MBPS_BY_PCIE_GENERATION = {1: 250, 2: 500, 3: 985, 4: 1969, 5: 3938, 6: 7563}
# These numbers are values of nvmlDeviceGpuRecoveryAction_t.
_URGENT_RECOVERY_ACTIONS = {1: "reset it", 2: "reboot the node", 6: "reset its bus", 7: "reboot the system"}
_DRAIN_AND_RESET = 4


class Diagnosis(NamedTuple):
    """What is wrong with a GPU, as its row or a problem reports it."""

    reason: str
    message: str


class MigAnswers(Model):
    """What the child process has reported about one MIG device."""

    uuid: str
    name: str | None = None
    memory: int | None = None
    gpu_instance: int | None = None
    compute_instance: int | None = None


class GpuAnswers(Model):
    """What the child process has reported about one GPU, in bytes, milliwatts and MHz. Any answer may be missing."""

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
    """The number of uncorrected memory errors since the last reset."""
    on_switch: bool = False
    """Whether the GPU is connected to an NVSwitch."""
    nvlinks: list[int] = Field(default_factory=list)
    """The indexes of the earlier GPUs that this one reaches over NVLink."""
    ancestors: dict[int, int | None] = Field(default_factory=dict)
    """The PCIe distance to each earlier GPU, by its index, as an nvmlGpuTopologyLevel_t."""
    lost: str | None = None
    """NVML's error message, if it cannot reach the GPU."""
    failed_check: str | None = None
    """NVML's error message, if a query about the GPU's health or its device nodes has failed."""
    probe_error: str | None = None
    """How the child process hung or died while it asked about this GPU. The parent fills this in."""

    @property
    def is_incomplete(self) -> bool:
        """Whether answers are missing because of a fault."""
        return bool(self.lost or self.failed_check or self.probe_error)

    @property
    def fault(self) -> Diagnosis | None:
        """What makes the GPU unhealthy, if anything does."""
        if self.probe_error:
            return Diagnosis("ProbeFailed", f"NVML {self.probe_error} when asked about this GPU")
        if self.lost:
            return Diagnosis("GpuLost", f"NVML cannot reach this GPU: {self.lost}")
        if self.remap_failed:
            return Diagnosis("RowRemapFailed", "a faulty memory row could not be remapped; have the GPU replaced")
        if remedy := _URGENT_RECOVERY_ACTIONS.get(self.recovery_action):
            return Diagnosis("ResetRequired", f"the driver cannot use this GPU any more; {remedy}")
        if self.failed_check:
            return Diagnosis("ProbeFailed", f"NVML cannot check this GPU: {self.failed_check}; reset the GPU")
        # A single error whose row waits to be remapped is contained: the GPU keeps new work away from that row.
        contained_errors = 1 if self.remap_pending else 0
        if self.uncorrected_errors > contained_errors:
            message = f"it has had uncorrected memory errors ({self.uncorrected_errors}); reset the GPU"
            return Diagnosis("UncorrectedMemoryErrors", message)
        return None

    @property
    def warning(self) -> Diagnosis | None:
        """Something that needs repair but harms no running work, if there is such a thing."""
        if self.remap_pending:
            message = "a faulty memory row waits to be remapped; reset the GPU when it is idle"
            return Diagnosis("RowRemapPending", message)
        if self.recovery_action == _DRAIN_AND_RESET:
            return Diagnosis("ResetAdvised", "the driver asks for a reset once its work has ended")
        return None

    @property
    def shows_damage(self) -> bool:
        """Whether the GPU reports anything that a reset would clear."""
        return bool(self.remap_pending or self.recovery_action or self.uncorrected_errors)


def get_mig_profile(row: Device) -> str | None:
    """Returns the profile in a MIG device's model, such as `1g.5gb` in "NVIDIA A100-SXM4-40GB MIG 1g.5gb"."""
    _, _, profile = (row.model or "").partition(" MIG ")
    return profile or None


def is_mig_enabled(row: Device) -> bool:
    return row.attributes.get("migMode") == "Enabled"


def is_on_wsl(row: Device) -> bool:
    return WSL_NODE in row.paths


def describe_gpu(host: Host, uuid: str, gpu: GpuAnswers, driver: str | None) -> list[HostDevice]:
    """Returns the GPU, followed by its MIG devices, which share its health. `driver` is the driver's version."""
    address = numa.parse_pci_address(gpu.bus_id)
    numa_node = numa.read_numa_node(host, address)
    fault = gpu.fault
    common_row = Device(
        id=uuid,
        source="nvml",
        vendor="nvidia",
        health=Health.UNHEALTHY if fault else Health.HEALTHY,
        reason=fault.reason if fault else None,
        message=fault.message if fault else numa_node.error,
        pci_bus_id=address,
        numa_node=numa_node.number,
    )
    node_path = None if gpu.minor is None else f"/dev/nvidia{gpu.minor}"
    paths = [node_path] if node_path else []
    if not paths and host.exists(WSL_NODE):
        paths = [WSL_NODE]
    gpu_row = common_row.replace(
        type="gpu",
        model=gpu.name or None,
        # A virtual machine's GPU has a serial number of zeros.
        serial=gpu.serial if gpu.serial.strip("0") else None,
        index=gpu.index,
        minor=gpu.minor,
        paths=paths,
        attributes=_build_gpu_attributes(gpu, driver),
    )
    devices = [HostDevice(row=gpu_row, hardware=gpu_hardware(uuid), hashed=node_path)]
    for mig in gpu.mig_devices:
        attributes = _drop_unknown_values(memoryMiB=_to_mebibytes(mig.memory))
        mig_row = common_row.replace(
            id=mig.uuid, type="mig", model=mig.name or None, parent=uuid, attributes=attributes
        )
        instance = None if mig.gpu_instance is None else (mig.gpu_instance, mig.compute_instance or 0)
        devices.append(HostDevice(row=mig_row, hardware=gpu_hardware(mig.uuid), instance=instance))
    return [device.replace(shows_damage=gpu.shows_damage) for device in devices]


def _build_gpu_attributes(gpu: GpuAnswers, driver_version: str | None) -> Attributes:
    return _drop_unknown_values(
        memoryMiB=_to_mebibytes(gpu.memory),
        powerLimitW=round((gpu.power_limit or 0) / 1000),
        bar1MiB=_to_mebibytes(gpu.bar1),
        pciBandwidthMBps=gpu.link_width * _LANE_MBPS_BY_PCIE_GENERATION.get(gpu.link_generation, 0),
        coresClockMHz=gpu.cores_clock,
        memoryClockMHz=gpu.memory_clock,
        displayState=_format_mode(gpu.display_mode),
        persistenceMode=_format_mode(gpu.persistence_mode),
        driverVersion=driver_version,
        migMode=_format_mode(gpu.mig_mode),
        pendingMigMode=_format_mode(gpu.pending_mig_mode) if gpu.pending_mig_mode != gpu.mig_mode else None,
    )


def _drop_unknown_values(**attributes: int | str | None) -> Attributes:
    """Leaves out the attributes that are None, empty or zero."""
    return {name: value for name, value in attributes.items() if value}


def _to_mebibytes(size_bytes: int | None) -> int:
    return (size_bytes or 0) // 2**20


def _format_mode(mode: int | None) -> str | None:
    if mode is None:
        return None
    return "Enabled" if mode else "Disabled"
