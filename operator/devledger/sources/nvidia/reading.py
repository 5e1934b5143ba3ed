"""Takes a reading of the node's NVIDIA GPUs.

NVML is called in a child process, which has ended by the time `read_gpus` returns. There are two reasons: an open NVML
handle would block the reset of a GPU, and any NVML call may hang or crash its process.

A GPU that stops answering must stay in the inventory under its UUID, since a pod may hold it. So each reading builds on
the previous one, and forgets a GPU only when it has left the PCI bus or another GPU has taken its address.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple, cast

from devledger.api.model import Json
from devledger.api.status import Device, Health, Problem, Source, SourceState
from devledger.devices.device import BOUND_TO_VFIO, GPU_LOST, HostDevice
from devledger.devices.survey import Reading
from devledger.sources import numa
from devledger.sources.host import Host, describe_os_error
from devledger.sources.nvidia import links, unlisted
from devledger.sources.nvidia.driver import LIBRARY_NAME, find_library
from devledger.sources.nvidia.probe import Probe, ProbeError, UseQuestion, start_probe
from devledger.sources.nvidia.rows import Diagnosis, GpuAnswers, describe_gpu

ANSWER_SECONDS = 10.0
VISIBLE_DEVICES_VARIABLES = ("NVIDIA_VISIBLE_DEVICES",)
# Starting NVML gets more time than one answer, since without persistence mode it wakes every GPU.
_START_TIMEOUT_FACTOR = 3

_NO_UUID = Diagnosis("ProbeFailed", "NVML does not tell this GPU's UUID")
_NO_LONGER_LISTED = Diagnosis(GPU_LOST, "NVML no longer lists this GPU")
_ON_VFIO = Diagnosis(BOUND_TO_VFIO, "it is bound to vfio-pci, so only a virtual machine can use it")


class _NvmlUnavailableError(Exception):
    """NVML is absent or does not start, so nothing is known about any GPU."""

    def __init__(self, state: SourceState, message: str) -> None:
        self.source_status = Source(name="nvml", state=state, message=message)


class _NvmlAnswers(NamedTuple):
    driver_version: str | None
    gpus: list[GpuAnswers]


async def read_gpus(
    host: Host, last: Reading | None, timeout: float, *, with_links: bool, use_question: UseQuestion | None = None
) -> Reading:
    """Returns a new reading. `timeout` is how long NVML may stay silent about one GPU.

    Without `with_links`, NVML is asked how the GPUs are connected only if that is not known yet. The child
    also answers `use_question`, unless it fails before that.
    """
    previous = last or Reading(Source(name="nvml", state=SourceState.ABSENT))
    # These are the GPUs' addresses that sysfs had. A GPU whose address has gone was taken out, and is not merely lost.
    previously_on_bus = cast(list[str], previous.memory.get("onBus", []))
    removed_addresses = {address for address in previously_on_bus if _has_left_bus(host, address)}
    previous_devices = [device for device in previous.devices if device.row.pci_bus_id not in removed_addresses]
    with_links = with_links or not _are_links_known(previous_devices)

    gpus: list[GpuAnswers] = []
    problems: list[Problem] = []
    try:
        driver_version, gpus = await _query_nvml(host, timeout, use_question, with_links=with_links)
    except _NvmlUnavailableError as error:
        source_status = error.source_status
        devices = [device.replace_in_row(stale=True) for device in previous_devices]
    else:
        source_status = Source(name="nvml", state=SourceState.READY)
        devices, problems = _build_devices(host, driver_version, gpus, previous_devices)
        problems += _list_warnings(devices, gpus)
        problems += await asyncio.to_thread(unlisted.report_unlisted_gpus, host, devices)
        devices = links.assign_places(devices, gpus if with_links else None, previous_devices)

    on_bus = []
    for address in {device.row.pci_bus_id for device in devices if device.row.pci_bus_id}:
        if address in previously_on_bus or host.exists(f"{numa.PCI_DEVICES}/{address}"):
            on_bus.append(address)
    return Reading(
        source=source_status,
        devices=tuple(device.replace(variables=VISIBLE_DEVICES_VARIABLES) for device in devices),
        problems=tuple(problems),
        memory={"onBus": [*sorted(on_bus)]},
    )


def _has_left_bus(host: Host, address: str) -> bool:
    return host.exists(numa.PCI_DEVICES) and not host.exists(f"{numa.PCI_DEVICES}/{address}")


def _are_links_known(devices: Sequence[HostDevice]) -> bool:
    if not devices:
        return False
    # A MIG device, which has a parent, never has places.
    return all(device.places or device.row.parent for device in devices)


async def _query_nvml(
    host: Host, timeout: float, use_question: UseQuestion | None, *, with_links: bool
) -> _NvmlAnswers:
    """Asks about every GPU. If one GPU hangs or crashes the child, a new child continues with the next GPU."""
    task_suffix = "+links" if with_links else ""
    gpus: list[GpuAnswers] = []
    try:
        library = find_library(host)
        if library is None:
            raise _NvmlUnavailableError(SourceState.ABSENT, f"{LIBRARY_NAME} is in none of the driver roots")
        while True:
            async with start_probe(library, f"{len(gpus)}{task_suffix}", use_question) as probe:
                header = await probe.read_message(timeout * _START_TIMEOUT_FACTOR)
                if "error" in header:
                    state = SourceState.ABSENT if header["absent"] else SourceState.FAILED
                    raise _NvmlUnavailableError(state, f"NVML: {header['error']}")
                while len(gpus) < header["count"]:
                    gpu = await _receive_gpu(probe, len(gpus), timeout)
                    gpus.append(gpu)
                    if gpu.probe_error:
                        use_question = None
                        break
                if use_question:
                    await use_question.receive(probe)
            if len(gpus) >= header["count"]:
                return _NvmlAnswers(header.get("driver"), gpus)
    except ProbeError as error:
        raise _NvmlUnavailableError(SourceState.FAILED, f"NVML {error} while starting") from None
    except OSError as error:
        raise _NvmlUnavailableError(SourceState.FAILED, describe_os_error(error)) from None


async def _receive_gpu(probe: Probe, index: int, timeout: float) -> GpuAnswers:
    """Merges the child's messages about one GPU, as far as they arrive."""
    fields: Json = {"index": index}
    try:
        while "done" not in fields:
            fields |= await probe.read_message(timeout)
    except ProbeError as error:
        fields["probe_error"] = str(error)
    return GpuAnswers.model_validate(fields)


def _build_devices(
    host: Host, driver_version: str | None, gpus: Sequence[GpuAnswers], previous_devices: Sequence[HostDevice]
) -> tuple[list[HostDevice], list[Problem]]:
    """Returns the devices to list, and a problem for each GPU that cannot be listed because its UUID is unknown."""
    missing_rows = _find_missing_gpus(gpus, previous_devices)
    devices: list[HostDevice] = []
    problems = []
    for gpu in gpus:
        fault = gpu.fault or _NO_UUID
        if gpu.uuid:
            # The previous description of a GPU is better than incomplete answers.
            recalled = _recall_as_unhealthy(previous_devices, gpu.uuid, fault) if gpu.is_incomplete else []
            devices += recalled or describe_gpu(host, gpu.uuid, gpu, driver_version)
        elif previous_row := _find_row_in_same_position(gpu, missing_rows):
            missing_rows.remove(previous_row)
            devices += _recall_as_unhealthy(previous_devices, previous_row.id, fault)
        else:
            problems.append(Problem(reason=fault.reason, message=f"GPU {gpu.index} is not listed. {fault.message}"))
    for row in missing_rows:
        devices += _recall_as_unhealthy(previous_devices, row.id, _diagnose_missing_gpu(host, row))
    return devices, problems


def _diagnose_missing_gpu(host: Host, row: Device) -> Diagnosis:
    try:
        directory = host.find_or_none(f"{numa.PCI_DEVICES}/{row.pci_bus_id}")
        driver = host.read_link_name(directory.path, "driver") if directory else None
    except OSError:
        return _NO_LONGER_LISTED
    return _ON_VFIO if "vfio" in (driver or "") else _NO_LONGER_LISTED


def _find_missing_gpus(gpus: Sequence[GpuAnswers], previous_devices: Sequence[HostDevice]) -> list[Device]:
    """Returns the rows of the previous GPUs whose UUID NVML did not report.

    A GPU whose address belongs to another UUID has been replaced. It is left out, and so forgotten.
    """
    reported_uuids = {gpu.uuid for gpu in gpus}
    occupied_addresses = {numa.parse_pci_address(gpu.bus_id) for gpu in gpus if gpu.uuid}
    occupied_addresses.discard(None)
    missing_rows = []
    for device in previous_devices:
        row = device.row
        if row.type == "gpu" and row.id not in reported_uuids and row.pci_bus_id not in occupied_addresses:
            missing_rows.append(row)
    return missing_rows


def _find_row_in_same_position(gpu: GpuAnswers, rows: Sequence[Device]) -> Device | None:
    """Recognises a GPU that does not tell its UUID by its PCI address, or by its index if it tells neither."""
    address = numa.parse_pci_address(gpu.bus_id)
    for row in rows:
        is_same = row.pci_bus_id == address if address else row.index == gpu.index
        if is_same:
            return row
    return None


def _recall_as_unhealthy(previous_devices: Sequence[HostDevice], uuid: str, fault: Diagnosis) -> list[HostDevice]:
    """Returns a GPU and its MIG devices as they were last seen, but unhealthy."""
    recalled = []
    for device in previous_devices:
        if uuid in (device.row.id, device.row.parent):
            recalled.append(
                device.replace_in_row(health=Health.UNHEALTHY, reason=fault.reason, message=fault.message, stale=False)
            )
    return recalled


def _list_warnings(devices: Sequence[HostDevice], gpus: Sequence[GpuAnswers]) -> list[Problem]:
    """Returns the problems of GPUs that are still healthy."""
    problems = []
    for device in devices:
        row = device.row
        # The only message that a healthy GPU can have says why its NUMA node is unknown.
        if row.type == "gpu" and row.health == Health.HEALTHY and row.message:
            problems.append(Problem(reason="NumaUnreadable", message=f"{row.id}: {row.message}"))
    for gpu in gpus:
        warning = gpu.warning
        if gpu.uuid and warning and not gpu.fault:
            problems.append(Problem(reason=warning.reason, message=f"{gpu.uuid}: {warning.message}"))
    return problems
