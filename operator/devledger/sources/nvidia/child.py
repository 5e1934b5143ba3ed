"""The child process that talks to NVML. Its arguments are the library's path and one of these tasks:

    N           Describe the GPUs from index N on.
    N+links     The same, and also how each GPU is connected to those before it.
    none        Describe no GPU.

A third argument asks what uses some GPUs and MIG devices. It has a word UUID=CLOCK for each, with the `clock` of the
last answer about it, if there is one. After the task, the child answers with one message for each, which `child_use`
makes.

It prints one message on a line after each step, so that its parent knows how far it came if a call hangs or crashes.
A message is a dict, marshalled and in hexadecimal. The first has `count` and `driver`, or `error` and `absent`. The
messages about a GPU have the fields of `rows.GpuAnswers`, and the last of them has `done`.

A new child starts for every reading, and that start is most of an idle agent's CPU time. Its memory adds to the
agent's too. So this module imports as little as it can: only `child_use` from devledger, and not even `typing`.
It also does without `json` and `signal`, which would load `re` and `enum`.
"""

from __future__ import annotations

import _thread
import ctypes
import marshal
import os
import resource
import sys
import types

# Type checkers treat this name as true, so it does the job of `typing.TYPE_CHECKING` without the import.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _stub_module(name: str, **members: object) -> None:
    module = types.ModuleType(name)
    vars(module).update(members)
    sys.modules.setdefault(name, module)


# pynvml uses only one function of each of these modules. Importing the real ones would cost memory and time.
_stub_module("ctypes.util", find_library=lambda _: None)  # It is handed its library, and never looks for one.
_stub_module("functools", wraps=lambda _: lambda function: function)
_stub_module("string", capwords=lambda text, separator: separator.join(map(str.capitalize, text.split(separator))))
_stub_module("threading", Lock=_thread.allocate_lock)

import pynvml  # noqa: E402

from devledger.sources.nvidia.child_use import read_use  # noqa: E402

# An alarm ends the child if one step takes this long. That cleans up a child that hangs after its parent was killed.
_WATCHDOG_SECONDS = 120
_LIBC = ctypes.CDLL(None)
_RECOVERY_ACTION_FIELD = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
_P2P_OVER_NVLINK = 2  # NVML_P2P_CAPS_INDEX_NVLINK
_MAX_NVLINKS = 36
_UNCORRECTED_SINCE_RESET = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
_GPU_LOST_ERRORS = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
# These errors say that a GPU, its mode or its driver has no answer to a query. A sound GPU gives them too.
_NOT_APPLICABLE_ERRORS = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    26,  # NVML_ERROR_DEPRECATED, which older releases of pynvml lack
)


def _send(**fields: object) -> None:
    """Prints one message for the parent, without the fields that are None."""
    message = {name: value for name, value in fields.items() if value is not None}
    print(marshal.dumps(message).hex(), flush=True)


def _restart_watchdog() -> None:
    _LIBC.alarm(_WATCHDOG_SECONDS)


class _NvmlCaller:
    """Calls NVML functions, any of which may fail, and notes the failures that tell something about the GPU."""

    def __init__(self) -> None:
        self.lost: str | None = None
        """NVML's error message, once a call has shown that the GPU is lost."""
        self.failed_check: str | None = None
        """NVML's error message for the first essential query that has failed."""

    def call(self, function: Callable[..., Any], *arguments: object, essential: bool = False) -> Any:
        """Returns the function's result, or None if it fails.

        An `essential` query tells the GPU's health, or what a container must be given. If one fails, the GPU is not
        known to be usable. Any other failure costs only that one answer.
        """
        try:
            return function(*arguments)
        except UnicodeDecodeError as error:
            return error.object.decode(errors="replace")
        except pynvml.NVMLError as error:
            if error.value in _GPU_LOST_ERRORS:
                self.lost = str(error)
            elif essential and error.value not in _NOT_APPLICABLE_ERRORS and not self.failed_check:
                self.failed_check = f"{error} (error {error.value})"
            return None


def _read_mig_devices(nvml: _NvmlCaller, gpu: object) -> list[dict[str, object]]:
    devices = []
    max_count = nvml.call(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu, essential=True) or 0
    for index in range(max_count):
        handle = nvml.call(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, index, essential=True)
        if handle is None:
            continue
        uuid = nvml.call(pynvml.nvmlDeviceGetUUID, handle, essential=True)
        if not uuid:
            continue
        devices.append(
            {
                "uuid": uuid,
                "name": nvml.call(pynvml.nvmlDeviceGetName, handle),
                "memory": getattr(nvml.call(pynvml.nvmlDeviceGetMemoryInfo, handle), "total", None),
                "gpu_instance": nvml.call(pynvml.nvmlDeviceGetGpuInstanceId, handle),
                "compute_instance": nvml.call(pynvml.nvmlDeviceGetComputeInstanceId, handle),
            }
        )
    return devices


def _is_on_nvswitch(nvml: _NvmlCaller, gpu: object) -> bool:
    for link in range(_MAX_NVLINKS):
        is_active = nvml.call(pynvml.nvmlDeviceGetNvLinkState, gpu, link)
        if is_active is None:
            break  # The GPU has no NVLink, or no more links.
        if not is_active:
            continue
        if nvml.call(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, gpu, link) == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            return True
    return False


def _read_links(gpu: object, earlier_gpus: dict[int, object]) -> dict[str, object]:
    """Returns how the GPU is connected to each earlier one."""
    # These calls have their own caller, since the GPU that they report as lost may be the other one.
    nvml = _NvmlCaller()
    on_switch = _is_on_nvswitch(nvml, gpu)
    nvlink_peers = []
    if not on_switch:  # The GPUs on a switch all reach each other, so the pairs need not be asked about.
        for index, other_gpu in earlier_gpus.items():
            if nvml.call(pynvml.nvmlDeviceGetP2PStatus, gpu, other_gpu, _P2P_OVER_NVLINK) == pynvml.NVML_P2P_STATUS_OK:
                nvlink_peers.append(index)
    ancestors = {}
    for index, other_gpu in earlier_gpus.items():
        ancestors[index] = nvml.call(pynvml.nvmlDeviceGetTopologyCommonAncestor, gpu, other_gpu)
    return {"on_switch": on_switch, "nvlinks": nvlink_peers, "ancestors": ancestors}


def _read_bus_id(nvml: _NvmlCaller, gpu: object) -> object:
    bus_id = getattr(nvml.call(pynvml.nvmlDeviceGetPciInfo, gpu), "busId", None)
    return bus_id.decode(errors="replace") if isinstance(bus_id, bytes) else bus_id


def _read_recovery_action(gpu: object) -> object:
    """Raises `NVMLError` like any other query, although NVML reports a field's error inside the field."""
    (field,) = pynvml.nvmlDeviceGetFieldValues(gpu, [_RECOVERY_ACTION_FIELD])
    if field.nvmlReturn != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(field.nvmlReturn)
    return field.value.uiVal


def _read_properties(nvml: _NvmlCaller, gpu: object) -> dict[str, object]:
    mig_mode, pending_mig_mode = nvml.call(pynvml.nvmlDeviceGetMigMode, gpu, essential=True) or (None, None)
    remapped_rows = nvml.call(pynvml.nvmlDeviceGetRemappedRows, gpu, essential=True)
    _, _, remap_pending, remap_failed = remapped_rows or (0, 0, 0, 0)
    recovery_action = nvml.call(_read_recovery_action, gpu, essential=True)
    uncorrected_errors = nvml.call(pynvml.nvmlDeviceGetTotalEccErrors, gpu, *_UNCORRECTED_SINCE_RESET, essential=True)
    # A desktop GPU supports none of the queries above, so this one is its only sign of life.
    memory = nvml.call(pynvml.nvmlDeviceGetMemoryInfo, gpu, essential=True)
    return {
        "name": nvml.call(pynvml.nvmlDeviceGetName, gpu),
        "serial": nvml.call(pynvml.nvmlDeviceGetSerial, gpu),
        "minor": nvml.call(pynvml.nvmlDeviceGetMinorNumber, gpu, essential=True),
        "memory": getattr(memory, "total", None),
        "bar1": getattr(nvml.call(pynvml.nvmlDeviceGetBAR1MemoryInfo, gpu), "bar1Total", None),
        "power_limit": nvml.call(pynvml.nvmlDeviceGetPowerManagementLimit, gpu),
        "link_generation": nvml.call(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, gpu),
        "link_width": nvml.call(pynvml.nvmlDeviceGetMaxPcieLinkWidth, gpu),
        "cores_clock": nvml.call(pynvml.nvmlDeviceGetMaxClockInfo, gpu, pynvml.NVML_CLOCK_GRAPHICS),
        "memory_clock": nvml.call(pynvml.nvmlDeviceGetMaxClockInfo, gpu, pynvml.NVML_CLOCK_MEM),
        "display_mode": nvml.call(pynvml.nvmlDeviceGetDisplayMode, gpu),
        "persistence_mode": nvml.call(pynvml.nvmlDeviceGetPersistenceMode, gpu),
        "mig_mode": mig_mode,
        "pending_mig_mode": pending_mig_mode,
        "mig_devices": _read_mig_devices(nvml, gpu) if mig_mode else None,
        "remap_pending": bool(remap_pending),
        "remap_failed": bool(remap_failed),
        "recovery_action": recovery_action,
        "uncorrected_errors": uncorrected_errors,
    }


def _report_gpu(index: int, earlier_gpus: dict[int, object] | None) -> None:
    """Sends the messages about one GPU.

    `earlier_gpus` is None if links are not wanted. Otherwise it holds the handles of the GPUs that have answered, by
    their index, and this GPU is added to it.
    """
    try:
        gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        _send(lost=str(error), done=True)
        return
    nvml = _NvmlCaller()
    # What identifies the GPU is sent at once, so that the parent knows which GPU it was if a later call hangs.
    _send(uuid=nvml.call(pynvml.nvmlDeviceGetUUID, gpu))
    _send(bus_id=_read_bus_id(nvml, gpu))
    properties = _read_properties(nvml, gpu)
    if earlier_gpus is not None and not nvml.lost:
        properties |= _read_links(gpu, earlier_gpus)
        earlier_gpus[index] = gpu
    _send(**properties, lost=nvml.lost, failed_check=nvml.failed_check, done=True)


def _run_task(library: str, task: str, use_question: str = "") -> None:
    # A driver that crashes at every probe would otherwise fill the disk with core files.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _restart_watchdog()
    try:
        pynvml.nvmlLib = ctypes.CDLL(library)
        pynvml.nvmlInit()
        gpu_count = pynvml.nvmlDeviceGetCount()
        _send(count=gpu_count, driver=_NvmlCaller().call(pynvml.nvmlSystemGetDriverVersion))
    except (OSError, pynvml.NVMLError) as error:
        _send(error=str(error), absent=isinstance(error, pynvml.NVMLError_DriverNotLoaded))
        return

    if task != "none":
        first_index, _, links_option = task.partition("+")
        earlier_gpus: dict[int, object] | None = {} if links_option else None
        for index in range(int(first_index), gpu_count):
            _restart_watchdog()
            _report_gpu(index, earlier_gpus)
    for word in use_question.split():
        uuid, _, last_clock = word.partition("=")
        _restart_watchdog()
        _send(**read_use(uuid, float(last_clock) if last_clock else None))


def main() -> None:
    _run_task(*sys.argv[1:])
    os._exit(0)  # Every message is flushed, and tearing the interpreter down only costs time.
