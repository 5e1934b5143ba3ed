"""Asks NVML what uses each of NVIDIA's GPUs and MIG devices.

As for the `nvml` source, a short-lived child makes the calls, so NVML is closed between readings. Starting it is most
of the cost. So if that source's own reading is due soon, it is taken now, and its child answers both.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from devledger.devices.device import BOUND_TO_VFIO, GPU_LOST, HostDevice
from devledger.devices.processes import Process, ProcessId
from devledger.devices.use import DeviceUse, Method
from devledger.sources.host import Host, describe_os_error
from devledger.sources.nvidia.driver import LIBRARY_NAME, find_library
from devledger.sources.nvidia.probe import Probe, ProbeError, UseQuestion, start_probe
from devledger.sources.use.identify import identify_processes, read_ticks
from devledger.sources.use.nvml_answers import UseAnswers, compute_use

ANSWER_SECONDS = 5.0
_START_SECONDS = 30
_UNREACHABLE_REASONS = (GPU_LOST, BOUND_TO_VFIO, "ProbeFailed")

ShareChild = Callable[[UseQuestion], Awaitable[None]]
"""Puts a question to the child of the `nvml` source's reading, if it is a good time for one."""


class NvmlReader:
    def __init__(self, host: Host, proc: Path, share_child: ShareChild | None = None) -> None:
        self.answer_seconds = ANSWER_SECONDS
        """How long NVML may stay silent about one device."""
        self._host = host
        self._proc = proc
        self._share_child = share_child
        self._answers: dict[str, UseAnswers] = {}
        """The last answer about each device, unless its last reading has failed."""
        self._owners: dict[str, dict[int, ProcessId | None]] = {}
        """For each device, the process that had each listed PID when the driver began to list it."""

    async def read(self, devices: Mapping[str, HostDevice], uses: dict[str, DeviceUse]) -> None:
        """Adds each device to `uses` once it is read, so that a caller which stops waiting has the first ones."""
        self._answers = {hardware: self._answers[hardware] for hardware in devices if hardware in self._answers}
        self._owners = {hardware: self._owners[hardware] for hardware in devices if hardware in self._owners}
        pending = {}
        # A device that failed last time may hang again, so it comes last.
        for hardware in sorted(devices, key=lambda hardware: hardware not in self._answers):
            row = devices[hardware].row
            if row.reason in _UNREACHABLE_REASONS:
                self._fail(hardware, f"NVML cannot reach the GPU ({row.reason})", uses)
            else:
                pending[hardware] = devices[hardware]

        if pending and self._share_child:
            await self._share_child(self._build_question(pending, uses))
        while pending:
            failure = await self._ask_own_child(self._build_question(pending, uses))
            if failure:
                for hardware in pending:
                    self._fail(hardware, failure, uses)
                return

    async def _ask_own_child(self, question: UseQuestion) -> str | None:
        """Returns why NVML did not start, if it did not."""
        try:
            library = await asyncio.to_thread(find_library, self._host)
            if library is None:
                return f"{LIBRARY_NAME} is in none of the driver roots"
            async with start_probe(library, "none", question) as probe:
                header = await probe.read_message(_START_SECONDS)
                if "error" in header:
                    return f"NVML: {header['error']}"
                await question.receive(probe)
        except ProbeError as error:
            return f"NVML {error} while starting"
        except OSError as error:
            return describe_os_error(error)
        return None

    def _build_question(self, pending: dict[str, HostDevice], uses: dict[str, DeviceUse]) -> UseQuestion:
        """Its `receive` moves devices from `pending` to `uses`, up to the first that hangs or crashes the child."""
        words = []
        for hardware in pending:
            earlier = self._answers.get(hardware)
            words.append(f"{hardware.removeprefix('nvml:')}={earlier.clock if earlier else ''}")
        asked_at_ticks = read_ticks()

        async def receive(probe: Probe) -> None:
            for hardware in list(pending):
                device = pending.pop(hardware)
                try:
                    answers = UseAnswers(**await probe.read_message(self.answer_seconds))
                except ProbeError as error:
                    self._fail(hardware, f"NVML {error} when asked what uses the GPU", uses)
                    return
                if answers.failure:
                    self._fail(hardware, answers.failure, uses)
                    continue
                processes = await self._identify(hardware, answers, asked_at_ticks)
                uses[hardware] = compute_use(device.row, self._answers.get(hardware), answers, processes)
                self._answers[hardware] = answers

        return UseQuestion(" ".join(words), receive)

    def _fail(self, hardware: str, failure: str, uses: dict[str, DeviceUse]) -> None:
        self._answers.pop(hardware, None)
        uses[hardware] = DeviceUse(Method.NVML, failure=failure)

    async def _identify(self, hardware: str, answers: UseAnswers, asked_at_ticks: int) -> dict[int, Process]:
        """Returns the listed processes.

        The driver may go on listing a process that has died without freeing its context. Whichever process gets that
        PID later is not on the GPU, so a PID counts only for the process that had it when it was first listed.
        """
        pids = list(answers.list_memory_by_pid())
        present = await asyncio.to_thread(identify_processes, self._proc, pids, asked_at_ticks) if pids else {}
        earlier_owners = self._owners.get(hardware, {})
        owners = {}
        processes = {}
        for pid in pids:
            if pid in present:
                owners[pid] = earlier_owners.get(pid, present[pid].id)
                if owners[pid] == present[pid].id:
                    processes[pid] = present[pid]
            elif pid in earlier_owners or not (self._proc / str(pid)).exists():
                owners[pid] = earlier_owners.get(pid)
            # Otherwise the process has started since the question, and the next reading tells whose the PID is.
        self._owners[hardware] = owners
        return processes
