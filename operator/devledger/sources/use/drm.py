"""Computes the use of one of AMD's or Intel's GPUs from two looks at it. It does no I/O.

The clients' counters are exact, but they miss two kinds of work: ROCm's, which bypasses them, and that of a client
which has closed its file. The card's own figures show such work, although not whose it was.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from devledger.api.measuring import Measure
from devledger.devices.processes import Process
from devledger.devices.use import Abilities, Access, DeviceProcess, DeviceUse, Method
from devledger.sources.use.drm_sysfs import CardFiles, CardValues
from devledger.sources.use.fdinfo import Client, compute_busy_seconds
from devledger.sources.use.identify import describe_process, to_mebibytes

DRIVERS = ("amdgpu", "i915", "xe")
"""The drivers whose statistics are understood."""

# A reading wakes the GPU for a moment, and so does the driver's housekeeping.
_LEAST_AWAKE_SECONDS = 1.0


@dataclass
class Look:
    """What one reading has found of one GPU or partition."""

    clock: float
    files: CardFiles
    values: CardValues
    is_partition: bool = False
    is_divided: bool = False
    """Whether this is a GPU whose processes are those of its partitions."""
    busy_percents: Sequence[int] = ()
    """The card's utilisation at several moments since the look before."""
    clients: dict[int, Client] = field(default_factory=dict)
    """The clients by their ID."""
    client_ids: dict[int, set[int]] = field(default_factory=dict)
    """For each PID that has one of the GPU's nodes open, the IDs of its clients."""
    lacks_statistics: bool = False
    """Whether the kernel has been seen to keep no statistics for the GPU's clients."""
    kfd_bytes: Mapping[int, int] = field(default_factory=dict)
    """By PID, the memory of ROCm's processes."""


def compute_use(earlier: Look | None, look: Look, processes: Mapping[int, Process]) -> DeviceUse:
    """`processes` has those of the look's PIDs that could be identified."""
    pids = sorted({*look.client_ids, *look.kfd_bytes})
    clients_by_pid = _assign_clients(look, processes)
    work = _compute_work(earlier, look, clients_by_pid) if earlier else _Work()

    found = []
    for pid in pids:
        if pid in processes:
            found.append(_describe(processes[pid], look, clients_by_pid.get(pid, []), work))
    return DeviceUse(
        method=Method.DRM,
        abilities=_find_abilities(look),
        processes=None if look.is_divided else tuple(found),
        unnamed_processes=len(pids) - len(found),
        seconds=look.clock - earlier.clock if earlier else None,
        busy_seconds=work.device_seconds,
        unattributed_work=work.unattributed or any(work.seconds_by_pid.get(pid) for pid in pids - processes.keys()),
        memory_mib=to_mebibytes(_sum_memory(look)),
        energy_joules=_compute_joules(earlier, look) if earlier and not look.is_partition else None,
    )


@dataclass(frozen=True)
class _Work:
    device_seconds: float | None = None
    seconds_by_pid: Mapping[int, float] = field(default_factory=dict)
    """It lacks the processes whose work is unknown."""
    unattributed: bool = False


def _assign_clients(look: Look, processes: Mapping[int, Process]) -> dict[int, list[Client]]:
    """Gives each client to one process, so that it counts once. A file is passed on to the newer process."""

    def get_start(pid: int) -> tuple[int, int]:
        return processes[pid].id.start_ticks if pid in processes else 0, pid

    owners = {}
    for pid in sorted(look.client_ids, key=get_start):
        for client_id in look.client_ids[pid]:
            owners[client_id] = pid
    clients_by_pid: dict[int, list[Client]] = {}
    for client_id, pid in owners.items():
        clients_by_pid.setdefault(pid, []).append(look.clients[client_id])
    return clients_by_pid


def _compute_work(earlier: Look, look: Look, clients_by_pid: Mapping[int, list[Client]]) -> _Work:
    seconds = look.clock - earlier.clock
    card_seconds = _compute_card_seconds(earlier, look)
    seconds_by_pid = dict.fromkeys([*look.client_ids, *look.kfd_bytes], 0.0)
    for pid, clients in clients_by_pid.items():
        busy = sum(compute_busy_seconds(earlier.clients.get(client.id), client, seconds) for client in clients)
        seconds_by_pid[pid] = min(busy, seconds)
    counted_seconds = min(sum(seconds_by_pid.values()), seconds)

    uncounted_pids = set(seconds_by_pid) if look.lacks_statistics else set(look.kfd_bytes)
    has_lost_clients = bool(earlier.clients.keys() - look.clients.keys() or earlier.kfd_bytes.keys() - look.kfd_bytes)
    if card_seconds == 0:
        return _Work(counted_seconds, seconds_by_pid)

    # From here on the card has worked, or it does not tell.
    certain_seconds = {pid: busy for pid, busy in seconds_by_pid.items() if busy or pid not in uncounted_pids}
    may_hide_work = bool(uncounted_pids) or has_lost_clients
    if card_seconds is None or look.is_partition:
        # No figure of this device's own would show work that the counters miss.
        return _Work(counted_seconds or None, certain_seconds, may_hide_work)

    device_seconds = counted_seconds if counted_seconds and not may_hide_work else max(card_seconds, counted_seconds)
    if len(uncounted_pids) == 1 and not counted_seconds and not has_lost_clients:
        return _Work(device_seconds, seconds_by_pid | dict.fromkeys(uncounted_pids, card_seconds))
    return _Work(device_seconds, certain_seconds, may_hide_work or not counted_seconds)


def _compute_card_seconds(earlier: Look, look: Look) -> float | None:
    """Returns for how long the whole card was busy by its own figures, or None if it has none."""
    seconds = look.clock - earlier.clock
    if look.busy_percents:
        return seconds * min(sum(look.busy_percents) / len(look.busy_percents), 100) / 100
    if earlier.values.suspended and look.values.suspended:
        return 0.0
    slept_before, slept = earlier.values.sleep_milliseconds, look.values.sleep_milliseconds
    if slept_before is None or slept is None or slept < slept_before:
        return None
    awake_seconds = seconds - (slept - slept_before) / 1000
    return awake_seconds if awake_seconds >= _LEAST_AWAKE_SECONDS else 0.0


def _describe(process: Process, look: Look, clients: Sequence[Client], work: _Work) -> DeviceProcess:
    pid = process.id.pid
    sizes = [client.memory_bytes for client in clients if client.memory_bytes is not None]
    memory_bytes = sum(sizes) if sizes else None
    if pid in look.kfd_bytes:
        # Newer kernels count ROCm's memory for the DRM client too.
        memory_bytes = max(look.kfd_bytes[pid], memory_bytes or 0)
    # Opening a node alone allocates a few pages, which round to no MiB.
    has_context = pid in look.kfd_bytes or to_mebibytes(memory_bytes) or any(client.has_worked for client in clients)
    access = Access.CONTEXT if has_context or look.lacks_statistics else Access.OPEN
    return describe_process(process, access, memory_bytes, work.seconds_by_pid.get(pid))


def _sum_memory(look: Look) -> int | None:
    if not look.is_partition and look.values.memory_used is not None:
        return look.values.memory_used
    sizes = [client.memory_bytes for client in look.clients.values() if client.memory_bytes is not None]
    if not sizes and not look.kfd_bytes:
        return None
    return max(sum(sizes), sum(look.kfd_bytes.values()))


def _compute_joules(earlier: Look, look: Look) -> float | None:
    before, now = earlier.values.energy_microjoules, look.values.energy_microjoules
    if before is None or now is None or now < before:
        return None
    return (now - before) / 1e6


def _find_abilities(look: Look) -> Abilities:
    measured = set() if look.is_divided else {Measure.PROCESSES}
    limits = []
    if look.files.busy_percent or look.files.sleep_milliseconds:
        measured.add(Measure.ACTIVITY)
    else:
        limits.append("the driver does not tell when the card is idle")
    if look.is_divided:
        limits.append("the GPU is divided, so its processes are on its partitions")
    elif look.lacks_statistics:
        limits.append("this kernel keeps no statistics for each process")
    else:
        measured |= {Measure.PROCESS_ACTIVITY, Measure.MEMORY}
    if look.files.memory_used:
        measured.add(Measure.MEMORY)
        limits.append("ROCm's work is known only for the whole card")
    if look.is_partition:
        limits.append("a partition has no energy counter")
    elif look.files.energy_microjoules:
        measured.add(Measure.ENERGY)
    else:
        limits.append("the driver has no energy counter")
    return Abilities(frozenset(measured), "; ".join(limits))
