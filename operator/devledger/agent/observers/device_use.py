"""Takes a reading of what uses the node's devices, once a period.

A driver's samples may cover only a part of the period. So the period varies at random, and work that repeats at a fixed
rate cannot always fall into the rest.
"""

import asyncio
import itertools
import random
import time
from collections.abc import Sequence
from pathlib import Path

from devledger.agent.observers.inbox import Inbox
from devledger.agent.settings import AgentSettings
from devledger.api.measuring import Measuring
from devledger.api.model import now
from devledger.devices.device import HostDevice
from devledger.devices.use import UseReading
from devledger.ledger import measuring
from devledger.ledger.snapshot import NodeSnapshot
from devledger.sources.nvidia.probe import UseQuestion
from devledger.sources.processes.table import ProcessTable
from devledger.sources.use.sampler import Sampler
from devledger.sources.watcher import HostWatcher

_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.85, 1.15  # These are multiples of --use-period.
_POLL_SECONDS = 4  # Work that lasts longer than this is seen on a GPU that tells only its present utilisation.
_TURNED_OFF = "the inspection of processes is turned off"
_NO_HOST_PID = "the agent does not see the host's processes; it needs hostPID"


class DeviceUseObserver:
    def __init__(self, options: AgentSettings, watcher: HostWatcher, inbox: Inbox) -> None:
        self.reading: UseReading | None = None
        self._proc = options.proc
        self._period = options.use_period
        self._watcher = watcher
        self._inbox = inbox
        self._snapshot: NodeSnapshot | None = None
        self._has_snapshot = asyncio.Event()
        self._why_unavailable: str | None = None
        if self._proc is None:
            self._why_unavailable = _TURNED_OFF
        elif not ProcessTable(self._proc).can_see_host():
            self._why_unavailable = _NO_HOST_PID

    def follow_up(self, snapshot: NodeSnapshot) -> None:
        """Takes the latest snapshot, whose devices the next reading covers."""
        self._snapshot = snapshot
        self._has_snapshot.set()

    def list_measuring(self, snapshot: NodeSnapshot) -> list[Measuring] | None:
        """Returns what the node can measure, or None while the first reading has yet to tell."""
        devices = snapshot.index.rows.present
        if self._why_unavailable:
            return measuring.list_unmeasured(devices, self._why_unavailable)
        reading = snapshot.seen.device_use
        return measuring.list_measuring(devices, reading) if reading else None

    async def run(self) -> None:
        """Runs until it is cancelled. Where the host's processes cannot be seen, it returns at once."""
        if self._proc and not self._why_unavailable:
            await self._has_snapshot.wait()
            await self._read_periodically(self._proc)

    async def _read_periodically(self, proc: Path) -> None:
        async with asyncio.TaskGroup() as tasks:
            sampler = Sampler(self._watcher.host, proc, tasks, self._share_nvml_child)
            for sequence in itertools.count(1):
                next_at = time.monotonic() + self._period * random.uniform(_SHORTEST_PERIOD, _LONGEST_PERIOD)
                uses = await sampler.read(self._list_devices())
                self.reading = UseReading(sequence, now(), time.monotonic(), uses)
                self._inbox.wake_loop()

                while sampler.needs_polling and next_at - time.monotonic() > _POLL_SECONDS:
                    await asyncio.sleep(_POLL_SECONDS)
                    await sampler.poll()
                # A reading that took all of its period is not followed by the next at once.
                await asyncio.sleep(max(next_at - time.monotonic(), self._period / 20))

    def _list_devices(self) -> Sequence[HostDevice]:
        assert self._snapshot
        survey = self._snapshot.seen.survey
        return [*self._snapshot.list_known_devices(), *survey.detected]

    async def _share_nvml_child(self, question: UseQuestion) -> None:
        await self._watcher.read_gpus_early(question, within_seconds=self._period * _LONGEST_PERIOD)
