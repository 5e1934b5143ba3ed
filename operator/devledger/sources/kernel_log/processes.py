"""Finds the pod or container of a process on the host, from the path of its cgroup."""

import re
from pathlib import Path

from devledger.devices.logged_errors import Cgroup

# Under systemd a pod's UID has underscores in place of its hyphens. A static pod's UID has neither.
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})")
_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")


def read_cgroup(proc: Path, pid: int) -> Cgroup | None:
    """Returns None if the process is gone, or if `proc`, the host's /proc, is not mounted."""
    try:
        paths = (proc / str(pid) / "cgroup").read_text(errors="replace")
    except OSError:
        return None
    # The first match counts, because a container may create cgroups of any name below its own.
    pod = _POD_UID.search(paths)
    container = _CONTAINER_ID.search(paths)
    return Cgroup(pod[1].replace("_", "-") if pod else None, container[0] if container else None)
