"""A handle on one node: its processes, its files and its simulated cards."""

import os
import shutil
import stat
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from devledger.api.model import Json
from devledger.sandbox import control, kernel_log
from devledger.sandbox.control import Launch
from devledger.sandbox.errors import SandboxError
from devledger.sandbox.inside import Inside, parse_report
from devledger.sandbox.options import State
from devledger.sandbox.processes import Component, Process

CARDS = 8
"""How many simulated cards each node has, as /dev/sim0 and up."""
CDI_DIR = "/run/cdi"
DEVICE_PLUGIN_DIR = "/var/lib/kubelet/device-plugins"
STATE_DIR = "/var/lib/devledger"
SHELF = "/dev/.pulled"
"""Where the files of pulled devices wait to be plugged in again."""

# Linux keeps this major number for local experiments, so no driver answers to it.
_MAJOR = 120
_MINORS_PER_NODE = 1000
_CONTROL_MINOR = 99
_MOVED_MINOR_OFFSET = 50
# This leaves room for a socket's name within the 108 bytes that its path may have.
_LONGEST_ROOT_BYTES = 45


def run_in(holder: Process | None, state: State, command: Sequence[str | Path], *, check: bool) -> str:
    """Runs a command in the namespaces of `holder`, or without one on the host, and returns its output."""
    prefix = []
    if holder:
        pid = holder.pid
        if pid is None:
            raise SandboxError(f"{holder.name} has ended; see {holder.log_path}")
        # The holder is `unshare`, which stays outside the PID namespace that it made for its children.
        prefix = [*control.nsenter_prefix(pid, state.folder), f"--pid=/proc/{pid}/ns/pid_for_children"]
    env = os.environ | {"PATH": search_path(state)}
    result = subprocess.run([*prefix, *command], env=env, capture_output=True, text=True, check=False)
    if check and result.returncode:
        command_line = " ".join(str(word) for word in command)
        raise SandboxError(f"{command_line} ended with {result.returncode}: {result.stderr.strip()}")
    return result.stdout


def search_path(state: State) -> str:
    """Returns the $PATH for the sandbox's processes, in which its own programs come first."""
    folders = [str(folder) for folder in state.programs]
    folders += [os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"]
    return os.pathsep.join(folders)


def is_condition_true(status: Json, condition_type: str) -> bool:
    """Tells whether a condition is True in the status of a Node or of its inventory."""
    conditions = status.get("conditions", [])
    return any(condition["type"] == condition_type and condition["status"] == "True" for condition in conditions)


class Node:
    def __init__(self, state: State, name: str) -> None:
        self.name = name
        self.number = int(name.removeprefix("node-"))
        self.real = state.kind == "real"
        self.folder = state.folder / name
        self.namespaces = Process(state, f"{name}-namespaces")
        self.containerd = Process(state, f"{name}-containerd")
        self.kubelet = Process(state, f"{name}-kubelet")
        self.agent = Component(state, f"{name}-agent")
        self._state = state

    def path(self, path: str) -> Path:
        """Returns where a file of the node can be reached from the host.

        A real node shares everything with the host except /dev, /run, /var/lib and /var/log.
        """
        if self.real and not path.startswith(("/var/lib", "/var/log")):
            return Path(f"/proc/{self.namespaces.pid}/root{path}")
        return self.folder / "root" / path.lstrip("/")

    @property
    def kernel_log(self) -> kernel_log.KernelLog:
        return kernel_log.KernelLog(self.path(kernel_log.PATH))

    def inner_path(self, path: str) -> str:
        """Returns the path by which a process from `launch` or `spawn` reaches a file of the node."""
        if self.real:
            return path
        root = str(self.folder / "root")
        if len(root.encode()) > _LONGEST_ROOT_BYTES:
            root = "/proc/self/cwd/root"  # Such a process runs in the node's folder.
        return root + path

    def launch(self, command: Sequence[str], env: Mapping[str, str], *, host_network: bool = False) -> Launch:
        """Describes how to run a command on this node. It starts nothing."""
        within = self.namespaces.name if self.real else None
        cwd = str(self.folder)
        return Launch(command=list(command), env=dict(env), cwd=cwd, within=within, host_network=host_network)

    def spawn(self, name: str, command: Sequence[str], env: Mapping[str, str] | None = None) -> Process:
        """Starts a supervised process on the node."""
        process = Process(self._state, f"{self.name}-{name}")
        process.launch(self.launch(command, env or {}))
        return process

    def run(self, *command: str | Path, check: bool = True) -> str:
        """Runs a command in the node's namespaces, and returns its output."""
        return run_in(self.namespaces if self.real else None, self._state, command, check=check)

    def import_image(self, archive: Path) -> None:
        self.run("ctr", "--namespace=k8s.io", "images", "import", archive.absolute())

    def add_device(self, path: str, minor: int) -> None:
        """Makes a device file whose number no other node has. A simulated node gets a plain file that holds it."""
        number = os.makedev(_MAJOR, self.number * _MINORS_PER_NODE + minor)
        file = self.path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        # The file is renamed into place, so that a watcher sees it complete or not at all.
        draft = self.path("/dev/.draft")
        if self.real:
            os.mknod(draft, stat.S_IFCHR, number)
        else:
            draft.write_text(str(number))
        draft.chmod(0o666)
        draft.replace(file)

    def device_number(self, path: str) -> str:
        """Returns `major:minor`, as a container that has this device reports it."""
        file = self.path(path)
        number = file.stat().st_rdev if self.real else int(file.read_text())
        return f"{os.major(number)}:{os.minor(number)}"

    def card_numbers(self, index: int) -> tuple[str, str]:
        """Returns a card's original `major:minor`, and the one that it has after `restore_card(moved=True)`."""
        minor = self.number * _MINORS_PER_NODE + index
        return f"{_MAJOR}:{minor}", f"{_MAJOR}:{minor + _MOVED_MINOR_OFFSET}"

    def remove_card(self, index: int) -> None:
        self.path(f"/dev/sim{index}").unlink()

    def restore_card(self, index: int, *, moved: bool = False) -> None:
        """Brings a card back. With `moved` it has another device number, as after a replug."""
        minor = index + _MOVED_MINOR_OFFSET if moved else index
        self.add_device(f"/dev/sim{index}", minor)

    def reset_cards(self) -> None:
        """Brings /dev/sim0 to /dev/sim7 and /dev/simctl back to their original state, touching only what differs."""
        wanted = {f"/dev/sim{index}": index for index in range(CARDS)} | {"/dev/simctl": _CONTROL_MINOR}
        shutil.rmtree(self.path(SHELF), ignore_errors=True)
        dev = self.path("/dev")
        for file in dev.glob("sim*"):
            if f"/dev/{file.name}" not in wanted and not file.is_dir():
                file.unlink()
        for path, minor in wanted.items():
            original_number, _ = self.card_numbers(minor)
            if not self.path(path).exists() or self.device_number(path) != original_number:
                self.add_device(path, minor)
        if self.kernel_log.path.is_file() and self.kernel_log.path.stat().st_size:
            self.kernel_log.reload_driver()

    def container_log(self, pod: Json, container: str) -> str:
        """Returns what the container's latest run has printed. It reads the disk, so no kubelet needs to be up."""
        logs = list(self.path("/var/log/pods").glob(f"*{pod['metadata']['uid']}/{container}/*.log"))
        if not logs:
            return ""
        latest_log = max(logs, key=lambda file: int(file.stem))  # A log is named after the restart count.
        *complete_lines, _partial_line = latest_log.read_text(errors="replace").split("\n")
        pieces = []
        for line in complete_lines:
            # In the CRI's format, the tag F marks the end of a line and P marks a part of one.
            _time, _stream, tag, text = line.split(" ", 3)
            pieces.append(text + "\n" if tag == "F" else text)
        return "".join(pieces)

    def inside(self, pod: Json, container: str) -> Inside | None:
        """Returns what a container whose command is from `inside.reporting` saw at its start."""
        return parse_report(self.container_log(pod, container))
