"""Creates and removes the cgroups that contain a sandbox.

The sandbox's cgroup namespace is rooted in these, so its kubelets and containerd cannot see or rearrange the host's
cgroups. A host with cgroup v1 needs one cgroup in each hierarchy, and a host with v2 needs only one.
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import tenacity

ROOT = Path("/sys/fs/cgroup")
_NEEDED_CONTROLLERS = frozenset({"cpu", "cpuset", "memory", "pids"})
_LEAF = "processes"


def _is_v2() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def _find_own_cgroups() -> list[Path]:
    """Returns this process's cgroup in each hierarchy."""
    own_cgroups = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not _is_v2():
            hierarchy = controllers.removeprefix("name=") or "unified"
            own_cgroups.append(ROOT / hierarchy / path.lstrip("/"))
        elif not controllers:  # The line for v2 names no controllers.
            own_cgroups.append(ROOT / path.lstrip("/"))
    return own_cgroups


def _find_delegating_ancestor(cgroup: Path) -> Path | None:
    """Returns the nearest v2 cgroup that gives its children the needed controllers. One with processes cannot."""
    for candidate in (cgroup, *cgroup.parents):
        subtree_control = candidate / "cgroup.subtree_control"
        if subtree_control.exists() and set(subtree_control.read_text().split()) >= _NEEDED_CONTROLLERS:
            return candidate
    return None


def parents() -> list[Path]:
    """Returns the cgroups below which the sandbox's own are made. It is empty if this host has no writable ones."""
    candidates = _find_own_cgroups()
    if _is_v2():
        ancestor = _find_delegating_ancestor(candidates[0])
        candidates = [ancestor] if ancestor else []
    mounted = [cgroup for cgroup in candidates if cgroup.is_dir()]
    if all(os.access(cgroup, os.W_OK) for cgroup in mounted):
        return mounted
    return []


def create(groups: Sequence[Path]) -> None:
    for group in groups:
        group.mkdir()
        if _is_v2():
            continue
        # A new v1 cpuset is empty, and accepts no process until it has CPUs and memory nodes.
        for name in ("cpuset.cpus", "cpuset.mems"):
            if (group / name).exists():
                (group / name).write_text((group.parent / name).read_text())


def join(groups: Sequence[Path]) -> None:
    """Moves the calling process into the cgroups, or into their leaf once `delegate` has made one."""
    for group in groups:
        leaf = group / _LEAF
        target = leaf if leaf.is_dir() else group
        (target / "cgroup.procs").write_text("0")  # 0 stands for the process that writes.


def delegate(groups: Sequence[Path]) -> None:
    """On v2, moves the processes into a leaf, so that the namespace's root can give controllers to containers."""
    if not _is_v2():
        return
    for group in groups:
        leaf = group / _LEAF
        leaf.mkdir()
        for pid in (group / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (leaf / "cgroup.procs").write_text(pid)
        controllers = (group / "cgroup.controllers").read_text().split()
        (group / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in controllers))


# This retries, because a cgroup is busy until the kernel has finished killing its last process.
@tenacity.retry(wait=tenacity.wait_fixed(0.05), stop=tenacity.stop_after_delay(30), reraise=True)
def remove(groups: Sequence[Path]) -> None:
    for group in groups:
        for folder, _, _ in os.walk(group, topdown=False):
            with contextlib.suppress(FileNotFoundError):
                os.rmdir(folder)
