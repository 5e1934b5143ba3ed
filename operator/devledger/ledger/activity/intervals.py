"""Tells what a reading says about one holder of one device, for the interval since the reading before."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from devledger.devices.device import HostDevice
from devledger.devices.use import Access, DeviceProcess, DeviceUse
from devledger.ledger.attribution import Attributor, Origin


class Verdict(Enum):
    WORKED = auto()
    QUIET = auto()
    """The pod did no work."""
    MAY_HAVE_WORKED = auto()
    """Somebody worked, and it may have been the pod. The time is not counted, but no idle period runs through it."""
    UNMEASURED = auto()
    """The reading tells nothing. The time is not counted, and an idle period goes on after it."""


class Interval(NamedTuple):
    """One holder's part of one reading of a device."""

    verdict: Verdict
    seconds: float = 0
    busy_seconds: float | None = None
    """For about how long the pod kept the device busy."""
    memory_mib: int | None = None
    """How much of the device's memory the pod has at the end of the interval."""
    energy_joules: float | None = None
    """What the entire device consumed."""
    is_shared: bool = False
    """Whether somebody else had a part in that energy."""


class DeviceUsers:
    """The processes in one reading of a device, each with the holder that it belongs to."""

    def __init__(
        self, device: HostDevice, use: DeviceUse, previous_use: DeviceUse | None, attributor: Attributor
    ) -> None:
        self._use = use
        self.holder_uids: set[str] = set()
        """The pods that hold the device. The caller adds all of them before it asks about any."""
        self._processes: list[tuple[DeviceProcess, str | None]] = []
        """Each process with its holder's UID, or with None for a stranger."""
        self._unplaced: list[DeviceProcess] = []
        """The processes that may be anybody's, because the agent's knowledge of the pods is too old."""
        for process in use.processes or ():
            attribution = attributor.attribute(process, device)
            if attribution.origin is Origin.UNKNOWN:
                self._unplaced.append(process)
            else:
                self._processes.append((process, attribution.pod_uid if attribution.holds else None))

        self._departed_owners: set[str | None] = set()
        """The pods, or None for the host, of the processes that have left the device during the interval."""
        for process in _list_departed(previous_use, use):
            self._departed_owners.add(attributor.attribute(process, device).pod_uid)

    def describe_interval(self, pod_uid: str, held_for_seconds: float) -> Interval:
        """Returns the pod's part of the reading. Its hold may have begun during the interval."""
        use = self._use
        own = [process for process, holder_uid in self._processes if holder_uid == pod_uid]
        others = [process for process, holder_uid in self._processes if holder_uid != pod_uid]
        memory_mib = self._sum_memory(own)
        if use.seconds is None or held_for_seconds <= 0:
            return Interval(Verdict.UNMEASURED, memory_mib=memory_mib)

        verdict = self._judge(pod_uid, own, others)
        busy_seconds = None
        if verdict is Verdict.WORKED:
            busy_seconds = sum(process.busy_seconds or 0 for process in own) or use.busy_seconds
        elif verdict is Verdict.QUIET:
            busy_seconds = 0
        if held_for_seconds < use.seconds:  # A part of the energy may be that of the device's previous holder.
            return Interval(verdict, held_for_seconds, busy_seconds, memory_mib)
        is_shared = len(self.holder_uids) > 1 or any(process.worked for process in others)
        return Interval(verdict, use.seconds, busy_seconds, memory_mib, use.energy_joules, is_shared)

    def _judge(self, pod_uid: str, own: Sequence[DeviceProcess], others: Sequence[DeviceProcess]) -> Verdict:
        use = self._use
        if any(process.worked for process in own):
            return Verdict.WORKED
        if use.worked is None:
            return Verdict.UNMEASURED
        if not use.worked:
            return Verdict.QUIET

        # The device has worked, but none of the pod's processes is known to have.
        is_mps_client = any(process.access is Access.MPS_CLIENT for process in own)
        own_are_quiet = use.processes is not None and not is_mps_client and not _may_have_worked(own)
        if _may_have_worked(self._unplaced):
            return Verdict.MAY_HAVE_WORKED
        if own_are_quiet and not use.unattributed_work:
            return Verdict.QUIET
        if own_are_quiet and self._departed_owners and pod_uid not in self._departed_owners:
            return Verdict.UNMEASURED  # A neighbour's process has ended, and its last work can no longer be traced.

        # The driver attributes the work of an MPS client to the server, which is no rival for it.
        is_alone = len(self.holder_uids) == 1 and (is_mps_client or not _may_have_worked(others))
        return Verdict.WORKED if is_alone else Verdict.MAY_HAVE_WORKED

    def _sum_memory(self, own: Sequence[DeviceProcess]) -> int | None:
        amounts = [process.memory_mib for process in own if process.memory_mib is not None]
        if amounts:
            return sum(amounts)
        use = self._use
        knows_every_process = use.processes is not None and not use.unnamed_processes and not self._unplaced
        has_no_context = all(process.access is Access.OPEN for process in own)
        if knows_every_process and has_no_context and use.memory_mib is not None:
            return 0
        return None


def _may_have_worked(processes: Sequence[DeviceProcess]) -> bool:
    """A process that only has a GPU's file open, as a monitor does, has no context to work in."""
    return any(process.worked is not False and process.access is not Access.OPEN for process in processes)


def _list_departed(previous_use: DeviceUse | None, use: DeviceUse) -> list[DeviceProcess]:
    if previous_use is None or not previous_use.processes or use.processes is None:
        return []
    present = {(process.pid, process.start_ticks) for process in use.processes}
    departed = []
    for process in previous_use.processes:
        if process.access is not Access.OPEN and (process.pid, process.start_ticks) not in present:
            departed.append(process)
    return departed
