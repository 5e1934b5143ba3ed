"""Reads every device that NVML does not, starting from one scan for open files. Its methods block."""

import posixpath
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from devledger.devices.device import HostDevice
from devledger.devices.processes import Process
from devledger.devices.use import OPEN_FILES_ABILITIES, Access, DeviceUse, Method
from devledger.sources.deadline import READ_SECONDS, attempt_all
from devledger.sources.drm import kfd
from devledger.sources.host import Host, describe_os_error
from devledger.sources.processes.table import read_proc_file
from devledger.sources.source import ScanContext
from devledger.sources.use import drm, drm_sysfs
from devledger.sources.use.drm_sysfs import CardFiles, CardValues
from devledger.sources.use.fdinfo import parse_client
from devledger.sources.use.identify import describe_process, find_own_pid, identify_processes, read_ticks
from devledger.sources.use.open_files import NotPermittedError, OpenFile, OpenFileScanner
from devledger.sources.use.targets import Targets

_NOT_PERMITTED = "the agent may not read other processes' open files; it must be privileged"
_CARD_HUNG = f"the GPU's driver did not answer within {READ_SECONDS:g}s"


def list_cards(targets: Targets) -> dict[str, HostDevice]:
    """Returns the GPUs and partitions whose driver tells more than who has a file open."""
    cards = {}
    for hardware, device in targets.drm.items():
        if device.row.attributes.get("driver") in drm.DRIVERS:
            cards[hardware] = device
    return cards


def build_failures(targets: Targets, failure: str) -> dict[str, DeviceUse]:
    """Returns a failed reading for each device that a `FileReader` reads."""
    uses = dict.fromkeys(targets.files, DeviceUse(Method.OPEN_FILES, failure=failure))
    return uses | dict.fromkeys(list_cards(targets), DeviceUse(Method.DRM, failure=failure))


class FileReader:
    def __init__(self, host: Host, proc: Path) -> None:
        self._host = host
        self._proc = proc
        self._own_pid = find_own_pid(proc)
        self._scanner = OpenFileScanner(proc)
        self._cards: Mapping[str, HostDevice] = {}
        self._card_files: dict[str, CardFiles] = {}
        self._kfd_gpu_ids: dict[str, str] = {}
        self._looks: dict[str, drm.Look] = {}
        """The last look at each card."""
        self._busy_percents: defaultdict[str, list[int]] = defaultdict(list)
        """What `poll` has read since then, by the local path of the file."""
        self._read_at: dict[str, float] = {}
        """The clock at the last reading of each other device."""

    @property
    def needs_polling(self) -> bool:
        return any(files.busy_percent for files in self._card_files.values())

    def poll(self) -> None:
        """Notes the utilisation of AMD's GPUs, which keep no record of it."""
        polled = [CardFiles(files.power_state, files.busy_percent) for files in self._card_files.values()]
        self._note_busy_percents(drm_sysfs.read_cards(files for files in polled if files.busy_percent))

    def read(self, targets: Targets) -> dict[str, DeviceUse]:
        earlier_looks, self._looks = self._looks, {}
        earlier_read_at, self._read_at = self._read_at, {}
        asked_at_ticks = read_ticks()
        try:
            open_files = self._find_open_files(targets)
            self._looks = self._look_at_cards(list_cards(targets), open_files, earlier_looks)
        except NotPermittedError:
            return build_failures(targets, _NOT_PERMITTED)
        except OSError as error:
            return build_failures(targets, describe_os_error(error))
        finally:
            self._busy_percents.clear()

        pids = {file.pid for files in open_files.values() for file in files}
        for look in self._looks.values():
            pids.update(look.kfd_bytes)
        processes = identify_processes(self._proc, pids, asked_at_ticks)

        uses = dict.fromkeys(self._cards, DeviceUse(Method.DRM, failure=_CARD_HUNG))
        for hardware, look in self._looks.items():
            uses[hardware] = drm.compute_use(earlier_looks.get(hardware), look, processes)
        clock = time.monotonic()
        for hardware in targets.files.keys() - uses.keys():
            seconds = clock - earlier_read_at[hardware] if hardware in earlier_read_at else None
            uses[hardware] = self._describe_openers(open_files.get(hardware, ()), processes, seconds)
            self._read_at[hardware] = clock
        return uses

    def _find_open_files(self, targets: Targets) -> dict[str, list[OpenFile]]:
        """Returns the open files of each device that has any."""
        devices_by_file = defaultdict(list)
        for hardware, identities in targets.files.items():
            for identity in identities:
                devices_by_file[identity].append(hardware)
        open_files: dict[str, list[OpenFile]] = {}
        if devices_by_file:
            for file in self._scanner.scan(frozenset(devices_by_file), targets.file_names):
                for hardware in devices_by_file[file.identity]:
                    open_files.setdefault(hardware, []).append(file)
        return open_files

    def _describe_openers(
        self, open_files: Sequence[OpenFile], processes: Mapping[int, Process], seconds: float | None
    ) -> DeviceUse:
        found = []
        unnamed_count = 0
        for pid in sorted({file.pid for file in open_files}):
            if pid not in processes:
                unnamed_count += 1
            elif processes[pid].parent_pid != self._own_pid:
                found.append(describe_process(processes[pid], Access.OPEN))
        return DeviceUse(Method.OPEN_FILES, tuple(found), unnamed_count, seconds, abilities=OPEN_FILES_ABILITIES)

    def _look_at_cards(
        self,
        cards: Mapping[str, HostDevice],
        open_files: Mapping[str, Sequence[OpenFile]],
        earlier_looks: Mapping[str, drm.Look],
    ) -> dict[str, drm.Look]:
        """Returns a look at each card whose driver answers."""
        if cards != self._cards:
            self._find_card_files(cards)
        values = drm_sysfs.read_cards(self._card_files.values())
        self._note_busy_percents(values)
        clock = time.monotonic()
        kfd_bytes = drm_sysfs.read_kfd_memory(self._host, self._kfd_gpu_ids) if self._kfd_gpu_ids else {}

        looks = {}
        for hardware, card in cards.items():
            files = self._card_files[hardware]
            if values[files].hung:
                continue
            earlier = earlier_looks.get(hardware)
            look = drm.Look(
                clock,
                files,
                values[files],
                is_partition=card.row.type == "partition",
                is_divided=not card.row.paths,
                busy_percents=self._busy_percents.get(files.busy_percent or "", ()),
                lacks_statistics=earlier is not None and earlier.lacks_statistics,
                kfd_bytes=kfd_bytes.get(hardware, {}),
            )
            if self._add_clients(look, open_files.get(hardware, ())):
                looks[hardware] = look
        return looks

    def _find_card_files(self, cards: Mapping[str, HostDevice]) -> None:
        self._card_files = {hardware: drm_sysfs.find_card_files(self._host, card) for hardware, card in cards.items()}
        gpu_ids = kfd.read_gpu_ids(ScanContext(self._host)) if cards else {}
        self._kfd_gpu_ids = {}
        for hardware, card in cards.items():
            for path in card.row.paths:
                if gpu_id := gpu_ids.get(posixpath.basename(path)):
                    self._kfd_gpu_ids[hardware] = gpu_id
        self._cards = cards

    def _note_busy_percents(self, values: Mapping[CardFiles, CardValues]) -> None:
        for files, card_values in values.items():
            if files.busy_percent and card_values.busy_percent is not None:
                self._busy_percents[files.busy_percent].append(card_values.busy_percent)

    def _add_clients(self, look: drm.Look, open_files: Sequence[OpenFile]) -> bool:
        """Reads the statistics of a card's open files into the look. Returns False if the driver hangs."""
        lookups = [(read_proc_file, f"{self._proc}/{file.pid}/fdinfo/{file.descriptor}") for file in open_files]
        has_file_without_statistics = False
        for file, text in zip(open_files, attempt_all(lookups), strict=True):
            if isinstance(text, TimeoutError):
                return False
            if not isinstance(text, str):
                continue  # The file has been closed.
            client_ids = look.client_ids.setdefault(file.pid, set())
            if client := parse_client(text):
                look.clients[client.id] = client
                client_ids.add(client.id)
            else:
                has_file_without_statistics = True
        if look.clients:
            look.lacks_statistics = False
        elif has_file_without_statistics:
            look.lacks_statistics = True
        return True
