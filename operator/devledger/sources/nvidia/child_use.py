"""The part of the child process that asks NVML what uses a GPU. Like `child`, it imports as little as it can."""

from __future__ import annotations

import time

import pynvml

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_UNSUPPORTED_ERRORS = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)
# pynvml raises an error for NVML_SUCCESS too, if the call that asks for a buffer's size finds nothing to put there.
_NO_SAMPLES_ERRORS = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS)
_GPU_LOST_ERRORS = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


def _ask(function: Callable[..., Any], *arguments: object, if_no_samples: object = None) -> Any:
    """Returns None if the call fails, since the other answers are still good. Only a lost GPU raises an error."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _GPU_LOST_ERRORS:
            raise
        return if_no_samples if error.value in _NO_SAMPLES_ERRORS else None


def _list_processes(function: Callable[..., Any], device: object) -> list[tuple[int, int | None]] | None:
    """Returns each process's PID and memory, or None if the device has no such list."""
    try:
        return [(process.pid, process.usedGpuMemory) for process in function(device)]
    except pynvml.NVMLError as error:
        if error.value in _UNSUPPORTED_ERRORS:
            return None
        raise


def _read_memory_used(device: object) -> object:
    # The first version of this call counts what the driver has reserved for itself as used.
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, device, pynvml.nvmlMemory_v2)
    return getattr(memory or _ask(pynvml.nvmlDeviceGetMemoryInfo, device), "used", None)


def _read_samples(device: object, seconds: float) -> dict[str, object]:
    """Returns the utilisation of the last seconds, as far as the driver's buffers reach back."""
    since = max(int((time.time() - seconds) * 1e6), 0)
    answers: dict[str, object] = {}
    typed_samples = _ask(
        pynvml.nvmlDeviceGetSamples, device, pynvml.NVML_GPU_UTILIZATION_SAMPLES, since, if_no_samples=(None, [])
    )
    if typed_samples is not None:
        answers["samples"] = [sample.sampleValue.uiVal for sample in typed_samples[1] if sample.timeStamp > since]
    process_samples = _ask(pynvml.nvmlDeviceGetProcessUtilization, device, since, if_no_samples=[])
    if process_samples is not None:
        answers["process_samples"] = [
            (sample.pid, max(sample.smUtil, sample.encUtil, sample.decUtil))
            for sample in process_samples
            if sample.timeStamp > since
        ]
    return answers


def read_use(uuid: str, last_clock: float | None) -> dict[str, object]:
    """Returns the fields of `use.nvml_answers.UseAnswers`. `last_clock` is the `clock` of the answer before."""
    try:
        device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        clock = time.monotonic()
        answers: dict[str, object] = {"clock": clock, "memory_used": _read_memory_used(device)}
        if not uuid.startswith("MIG-"):
            answers["energy"] = _ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, device)
            answers["power"] = _ask(pynvml.nvmlDeviceGetPowerUsage, device)
            mig_mode, _ = _ask(pynvml.nvmlDeviceGetMigMode, device) or (0, 0)
            if mig_mode:
                return answers | {"is_divided": True}
            # The first reading has no interval. It asks all the same, to learn whether the GPU has such samples.
            answers |= _read_samples(device, 0 if last_clock is None else clock - last_clock)
        answers["compute"] = _list_processes(pynvml.nvmlDeviceGetComputeRunningProcesses_v3, device)
        answers["graphics"] = _list_processes(pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3, device)
        answers["mps"] = _list_processes(pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v3, device)
    except pynvml.NVMLError as error:
        return {"failure": f"NVML: {error} (error {error.value})"}
    return answers
