"""The cgroups in which a sandbox's cgroup namespace is rooted, one in each hierarchy."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import tenacity

ROOT = Path("/sys/fs/cgroup")
_NEEDED = frozenset({"cpu", "cpuset", "memory", "pids"})
_LEAF = "processes"


def _is_v2() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def parents() -> list[Path]:
    """Where the sandbox's cgroups go. Empty if this host offers no such place."""
    own = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        hierarchy = "" if _is_v2() else controllers.removeprefix("name=") or "unified"
        if not (_is_v2() and controllers):
            own.append(ROOT / hierarchy / path.lstrip("/"))
    if _is_v2():
        # A v2 cgroup that has processes cannot hand controllers down, so the nearest one that does is taken.
        lists = [folder / "cgroup.subtree_control" for folder in (own[0], *own[0].parents)]
        own = [each.parent for each in lists if each.exists() and set(each.read_text().split()) >= _NEEDED][:1]
    own = [folder for folder in own if folder.is_dir()]
    return own if all(os.access(folder, os.W_OK) for folder in own) else []


def create(groups: Sequence[Path]) -> None:
    for group in groups:
        group.mkdir()
        for name in ("cpuset.cpus", "cpuset.mems"):
            if not _is_v2() and (group / name).exists():
                (group / name).write_text((group.parent / name).read_text())


def join(groups: Sequence[Path]) -> None:
    for group in groups:
        ((group / _LEAF if (group / _LEAF).is_dir() else group) / "cgroup.procs").write_text("0")


def delegate(groups: Sequence[Path]) -> None:
    """On v2, moves the processes into a leaf, so that the namespace's root can give controllers to containers."""
    for group in groups if _is_v2() else ():
        (group / _LEAF).mkdir()
        for pid in (group / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (group / _LEAF / "cgroup.procs").write_text(pid)
        controllers = (group / "cgroup.controllers").read_text().split()
        (group / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in controllers))


# A cgroup is busy until the kernel has ended its last process.
@tenacity.retry(wait=tenacity.wait_fixed(0.05), stop=tenacity.stop_after_delay(30), reraise=True)
def remove(groups: Sequence[Path]) -> None:
    for group in groups:
        for folder, _, _ in os.walk(group, topdown=False):
            with contextlib.suppress(FileNotFoundError):
                os.rmdir(folder)
