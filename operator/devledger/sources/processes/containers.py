"""Looks for device nodes inside running containers, through /proc/PID/root.

It reads only the names and the numbers of nodes, and opens none. A file counts as missing only if the process is sure
to see the file system that the workload sees. That is not so under a sandboxed runtime, whose processes on the host
merely emulate the container. Whatever is in doubt is unknown.

A container may have mounted a file system that hangs, so each is read with a deadline.
"""

import os
import re
import stat
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from devledger.devices.container_files import ContainerCheck, Inspection, NodeNumber, Presence, WantedFile
from devledger.devices.processes import Process
from devledger.sources.deadline import attempt_all
from devledger.sources.host import Host, ResolvedFile
from devledger.sources.nvidia.driver import GPU_OPERATOR_ROOT
from devledger.sources.processes.table import ProcessTable

# The names under which gVisor, Kata and libkrun run on the host, and runc's name until it has set the container up.
_RUNTIME_COMMAND = re.compile(r"exe$|runsc|gvisor|containerd-shim|kata-|virtiofsd|libkrun|runc:")
_NULL_DEVICE = NodeNumber("1:3")
_MEMORY_DEVICES_PREFIX = "1:"
_FOLDERS_WITHOUT_DEVICES = ("shm", "mqueue", "pts", "hugepages")
_MAX_ENTRIES_IN_DEV = 10_000


class _FoundFile(NamedTuple):
    path: str
    """Its path below /proc/PID/root."""
    numbers: tuple[NodeNumber, ...]


def _describe_node(status: os.stat_result) -> NodeNumber | None:
    if not stat.S_ISCHR(status.st_mode) and not stat.S_ISBLK(status.st_mode):
        return None
    return NodeNumber(f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}", stat.S_ISBLK(status.st_mode))


def _read_number(path: str) -> NodeNumber | None:
    return _describe_node(os.lstat(path))


def _get_number(file: ResolvedFile | None) -> NodeNumber | None:
    if file is None or file.device_number is None:
        return None
    return NodeNumber(file.device_number, stat.S_ISBLK(file.status.mode))


def _list_numbers(dev: str) -> set[NodeNumber] | None:
    """Returns the numbers of all nodes below a container's /dev, or None if it has too many entries."""
    numbers = set()
    entry_count = 0
    folders = deque([dev])
    while folders:
        with os.scandir(folders.popleft()) as entries:
            for entry in entries:
                entry_count += 1
                if entry_count > _MAX_ENTRIES_IN_DEV:
                    return None
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode) and entry.name not in _FOLDERS_WITHOUT_DEVICES:
                    folders.append(entry.path)
                elif number := _describe_node(status):
                    numbers.add(number)
    return numbers


def _find_file(container: Host, dev: ResolvedFile, file: WantedFile) -> Presence:
    if not file.numbers:
        return Presence.UNKNOWN
    numbers_in_place = [_get_number(container.find_or_none(path)) for path in file.container_paths]
    if any(number in file.numbers for number in numbers_in_place):
        return Presence.PRESENT

    all_numbers = _list_numbers(container.to_local_path(dev.path))
    if all_numbers is None:
        return Presence.UNKNOWN
    for wanted in file.numbers:
        # Every container has /dev/null and its kin, so a card that one of them simulates counts only in its own place.
        if wanted in all_numbers and not wanted.number.startswith(_MEMORY_DEVICES_PREFIX):
            return Presence.PRESENT
    return Presence.OTHER_DEVICE if numbers_in_place[0] else Presence.MISSING


@dataclass(frozen=True)
class _Search:
    """A search in one container. Equal searches are one lookup, so one that hangs is not begun again."""

    files: tuple[WantedFile, ...]
    host_dev_inode: tuple[int, int] | None

    def __call__(self, root: str) -> tuple[Presence, ...] | None:
        """Returns None if the file system tells nothing about the container's devices."""
        container = Host(Path(root), node_name="")
        dev = container.find("/dev")
        if dev.status.inode == self.host_dev_inode:
            return None  # The host's /dev has every node, also those that the container may not open.
        presences = tuple(_find_file(container, dev, file) for file in self.files)
        # Every runtime creates /dev/null. This comes last, since all files vanish when the process exits.
        if _get_number(container.find("/dev/null")) != _NULL_DEVICE:
            return None
        return presences


class ContainerInspector:
    def __init__(self, processes: ProcessTable, host: Host) -> None:
        self._processes = processes
        self._host = host
        self._main_processes: dict[str, Process] = {}
        """By container ID, the oldest process of each container that was last listed."""
        self._found_files: dict[ContainerCheck, list[_FoundFile]] = {}
        """For each check that has found all its files, where they should still be."""

    def inspect(self, checks: Sequence[ContainerCheck]) -> list[Inspection | None]:
        """Returns a result for each check, which is None for a container that has no process on the host.

        This blocks. It raises OSError if the host's /proc or /dev cannot be read.
        """
        results: dict[ContainerCheck, Inspection | None] = {}
        for check in self._select_unchanged(checks):
            results[check] = Inspection(check, (Presence.PRESENT,) * len(check.files))
        if to_search := [check for check in checks if check not in results]:
            results.update(zip(to_search, self._search(to_search), strict=True))
        return [results[check] for check in checks]

    def _select_unchanged(self, checks: Sequence[ContainerCheck]) -> set[ContainerCheck]:
        """Returns the checks whose files are still where they were. That costs far less than another search."""
        self._found_files = {
            check: nodes for check, nodes in self._found_files.items() if check.container_id in self._main_processes
        }
        unchanged = {check for check in checks if check in self._found_files}
        expected = [(check, node) for check in unchanged for node in self._found_files[check]]
        numbers = attempt_all([(_read_number, node.path) for _, node in expected])
        for (check, node), number in zip(expected, numbers, strict=True):
            if number not in node.numbers:
                unchanged.discard(check)
                self._found_files.pop(check, None)
        return unchanged

    def _search(self, checks: Sequence[ContainerCheck]) -> list[Inspection | None]:
        processes = self._find_main_processes(checks)
        host_dev = self._host.find_or_none("/dev")
        host_dev_inode = host_dev.status.inode if host_dev else None
        lookups = {}
        for check in checks:
            process = processes.get(check.container_id)
            if process and not _RUNTIME_COMMAND.match(process.command):
                search = _Search(tuple(self._add_number(file) for file in check.files), host_dev_inode)
                lookups[check] = search, f"{self._processes.proc}/{process.id.pid}/root"
        outcomes = dict(zip(lookups, attempt_all(list(lookups.values())), strict=True))

        inspections: list[Inspection | None] = []
        for check in checks:
            process = processes.get(check.container_id)
            outcome = outcomes.get(check)
            if process is None or not self._processes.is_running(process.id):
                inspections.append(None)
            elif isinstance(outcome, tuple):
                inspections.append(Inspection(check, outcome))
                if all(presence is Presence.PRESENT for presence in outcome):
                    search, root = lookups[check]
                    nodes = [_FoundFile(root + file.container_paths[0], file.numbers) for file in search.files]
                    self._found_files[check] = nodes
            elif isinstance(outcome, FileNotFoundError) and not os.path.exists(lookups[check][1]):
                inspections.append(None)  # The process is exiting.
            else:
                inspections.append(Inspection(check, (Presence.UNKNOWN,) * len(check.files)))
        return inspections

    def _find_main_processes(self, checks: Sequence[ContainerCheck]) -> dict[str, Process]:
        """The host's processes are listed only if some container's main process is not known."""
        if any(check.container_id not in self._main_processes for check in checks):
            by_container = defaultdict(list)
            for listed in self._processes.list_processes():
                if listed.cgroup.container_id:
                    by_container[listed.cgroup.container_id].append(listed)
            self._main_processes = {}
            for container_id, members in by_container.items():
                self._main_processes[container_id] = min(members, key=lambda member: member.id[::-1])

        found = {}
        for check in checks:
            known = self._main_processes.get(check.container_id)
            process = self._processes.read(known.id.pid) if known else None
            if known and process and process.id == known.id:
                found[check.container_id] = process
            else:
                self._main_processes.pop(check.container_id, None)
        return found

    def _add_number(self, file: WantedFile) -> WantedFile:
        """Looks the number up on the host, and then below each driver root, where a driver container has its /dev."""
        if file.numbers or file.host_path is None:
            return file
        for root in ("", *self._host.driver_roots, GPU_OPERATOR_ROOT):
            if number := _get_number(self._host.find_or_none(root.rstrip("/") + file.host_path)):
                return file._replace(numbers=(number,))
        return file
