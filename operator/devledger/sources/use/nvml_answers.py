"""Interprets what NVML says about the use of one GPU or MIG device. It does no I/O.

The driver's samples may reach back only 12 s, which is less than an interval. They are taken to stand for all of it.
Work in the rest of the interval still shows in the energy counter, although not whose it was.
"""

from collections.abc import Mapping
from typing import NamedTuple

from devledger.api.measuring import Measure
from devledger.api.status import Device
from devledger.devices.processes import Process
from devledger.devices.use import Abilities, Access, DeviceUse, Method
from devledger.sources.nvidia.rows import is_on_wsl
from devledger.sources.use.identify import describe_process, to_mebibytes

_MPS_SERVER = "nvidia-cuda-mps"  # The kernel cuts the name nvidia-cuda-mps-server to this.
# An idle GPU's power varies a little. Energy counts as work if it is above the present draw by both of these.
_WORK_ENERGY_RATIO = 1.25
_WORK_JOULES = 50

_ListedProcesses = list[tuple[int, int | None]]


class UseAnswers(NamedTuple):
    """What the child process has reported about one device. An answer is None if the device does not give it."""

    clock: float = 0
    failure: str | None = None
    is_divided: bool = False
    """Whether this is a GPU in MIG mode, whose processes are those of its MIG devices."""
    compute: _ListedProcesses | None = None
    """Each process's PID and its memory in bytes, as in the next two lists."""
    graphics: _ListedProcesses | None = None
    mps: _ListedProcesses | None = None
    samples: list[int] | None = None
    """The GPU's utilisation in percent, at moments since the last answer."""
    process_samples: list[tuple[int, int]] | None = None
    """PIDs with their utilisation in percent since the last answer. An idle process is absent."""
    memory_used: int | None = None
    energy: int | None = None
    """A counter of millijoules since the driver was loaded."""
    power: int | None = None
    """The present draw in milliwatts."""

    def list_memory_by_pid(self) -> dict[int, int | None]:
        """Merges the three lists. A process that is on several has all of its memory on each."""
        memory_by_pid: dict[int, int | None] = {}
        for listed in (self.compute, self.graphics, self.mps):
            for pid, memory_bytes in listed or ():
                memory_by_pid[pid] = memory_by_pid.get(pid) or memory_bytes
        return memory_by_pid


class _Work(NamedTuple):
    device_seconds: float | None = None
    seconds_by_pid: Mapping[int, float | None] | None = None
    """A process that is absent did no work. None means that the work of a process, or of all, is unknown."""
    unattributed: bool = False


def compute_use(
    row: Device, earlier: UseAnswers | None, answers: UseAnswers, processes: Mapping[int, Process]
) -> DeviceUse:
    """`processes` has those of the listed PIDs that could be identified."""
    if answers.failure:
        return DeviceUse(Method.NVML, failure=answers.failure)
    abilities = _find_abilities(row, answers)
    joules = _compute_joules(earlier, answers)
    seconds = answers.clock - earlier.clock if earlier else None
    work = _compute_work(row, answers, seconds, joules, processes) if seconds else _Work()

    memory_by_pid = answers.list_memory_by_pid()
    mps_pids = {pid for pid, _ in answers.mps or ()}
    found = []
    for pid in sorted(memory_by_pid.keys() & processes.keys()):
        access = Access.MPS_CLIENT if pid in mps_pids else Access.CONTEXT
        busy_seconds = None if work.seconds_by_pid is None else work.seconds_by_pid.get(pid, 0.0)
        found.append(describe_process(processes[pid], access, memory_by_pid[pid], busy_seconds))
    return DeviceUse(
        method=Method.NVML,
        abilities=abilities,
        processes=tuple(found) if Measure.PROCESSES in abilities.measured else None,
        unnamed_processes=len(memory_by_pid) - len(found),
        seconds=seconds,
        busy_seconds=work.device_seconds,
        unattributed_work=work.unattributed,
        memory_mib=to_mebibytes(answers.memory_used),
        energy_joules=joules,
    )


def _compute_joules(earlier: UseAnswers | None, answers: UseAnswers) -> float | None:
    if earlier is None or earlier.energy is None or answers.energy is None:
        return None
    if answers.energy < earlier.energy:
        return None  # The driver has been loaded again.
    return (answers.energy - earlier.energy) / 1000


def _compute_work(
    row: Device, answers: UseAnswers, seconds: float, joules: float | None, processes: Mapping[int, Process]
) -> _Work:
    if answers.samples is None and answers.process_samples is None:
        return _Work()
    seconds_by_pid = _compute_process_seconds(answers, seconds)
    process_seconds = sum(busy or 0 for busy in seconds_by_pid.values())
    has_garbage = None in seconds_by_pid.values()
    percents = [percent for percent in answers.samples or () if percent <= 100]
    sampled_seconds = _scale(seconds, percents) if percents else 0.0
    # The GPU's own samples leave out its encoders and decoders.
    device_seconds = min(max(sampled_seconds, process_seconds), seconds)
    if not device_seconds:
        device_seconds = _estimate_unsampled_seconds(row, answers, seconds, joules)
    if not device_seconds:
        if not percents and (has_garbage or answers.samples):
            return _Work()  # Every sample is garbage.
        return _Work(0.0, {})

    if answers.process_samples is None or not process_seconds:
        return _Work(device_seconds, None, unattributed=True)
    unattributed = has_garbage
    for pid in list(seconds_by_pid):
        if pid not in processes:
            unattributed = True
        elif processes[pid].command == _MPS_SERVER:
            unattributed = True
            for client_pid, _ in answers.mps or ():
                seconds_by_pid.setdefault(client_pid, None)
    return _Work(device_seconds, seconds_by_pid, unattributed)


def _scale(seconds: float, percents: list[int]) -> float:
    """Returns the part of the seconds that the mean of the percentages stands for."""
    return seconds * sum(percents) / len(percents) / 100


def _compute_process_seconds(answers: UseAnswers, seconds: float) -> dict[int, float | None]:
    """Returns the busy time of each process that has worked. It is None for one whose samples are all garbage."""
    percents_by_pid: dict[int, list[int]] = {}
    for pid, percent in answers.process_samples or ():
        percents_by_pid.setdefault(pid, []).append(percent)
    seconds_by_pid: dict[int, float | None] = {}
    for pid, percents in percents_by_pid.items():
        valid_percents = [percent for percent in percents if percent <= 100]
        if not valid_percents:
            seconds_by_pid[pid] = None
        elif any(valid_percents):
            seconds_by_pid[pid] = _scale(seconds, valid_percents)
    return seconds_by_pid


def _estimate_unsampled_seconds(row: Device, answers: UseAnswers, seconds: float, joules: float | None) -> float:
    """Returns for how long at least a GPU that is idle now has worked before its oldest sample."""
    if joules is None or not answers.power:
        return 0.0
    idle_watts = answers.power / 1000
    idle_joules = idle_watts * seconds
    if joules < max(idle_joules * _WORK_ENERGY_RATIO, idle_joules + _WORK_JOULES):
        return 0.0
    limit_watts = float(row.attributes.get("powerLimitW", 0))
    return min((joules - idle_joules) / max(limit_watts - idle_watts, idle_watts), seconds)


def _find_abilities(row: Device, answers: UseAnswers) -> Abilities:
    # Under WSL2 the driver runs in Windows, and its lists say nothing of Linux's processes.
    has_processes = answers.compute is not None and not is_on_wsl(row)
    is_measured = {
        Measure.PROCESSES: has_processes,
        Measure.ACTIVITY: answers.samples is not None or answers.process_samples is not None,
        Measure.PROCESS_ACTIVITY: has_processes and answers.process_samples is not None,
        Measure.MEMORY: answers.memory_used is not None,
        Measure.ENERGY: answers.energy is not None,
    }
    measured = frozenset(measure for measure in Measure if is_measured[measure])
    if answers.is_divided:
        return Abilities(measured, "the GPU is in MIG mode, so its processes are on its MIG devices")
    if row.parent:
        return Abilities(measured, "NVML has no samples and no energy counter for a MIG device")
    return Abilities(measured, "" if all(is_measured.values()) else "NVML does not support the rest for this GPU")
