"""Finds out what this host allows: whether real nodes can run, and which ports are free."""

import os
import random
import shutil
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from devledger.sandbox import cgroups
from devledger.sandbox.errors import SandboxError
from devledger.sandbox.namespaces import COVERED_FOLDERS

_PACKAGE_BY_TOOL = {"unshare": "util-linux", "nsenter": "util-linux", "mount": "mount", "ip": "iproute2"}
# Below the range from which the kernel numbers outgoing connections, so a port stays free while its owner restarts.
_PORTS = range(20000, 32768)


def find_obstacle_to_real_nodes(*folders: Path) -> str | None:
    """Returns why real nodes cannot run here, or None if they can. `folders` must be visible inside a node."""
    if os.geteuid() != 0:
        return "real nodes need root"
    for tool, package in _PACKAGE_BY_TOOL.items():
        if not shutil.which(tool, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"):
            return f"real nodes need `{tool}`, from the package {package}"
    trial = ["unshare", "--net", "--mount", "--cgroup", "--pid", "--fork", "--mount-proc", "true"]
    if subprocess.run(trial, capture_output=True, check=False).returncode:
        return "real nodes need to make namespaces, which a container may do only if it is privileged"
    if not cgroups.parents():
        return "real nodes need a writable cgroup with the cpu, cpuset, memory and pids controllers delegated"
    for folder in folders:
        for covered in COVERED_FOLDERS:
            if folder.is_relative_to(covered):
                return f"a real node has its own {covered}, which would hide {folder}"
    return None


def _is_free(port: int) -> bool:
    with socket.socket() as trial:
        try:
            trial.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def find_free_ports(names: Sequence[str]) -> dict[str, int]:
    """Chooses a port for each name. It chooses at random, so that sandboxes that start together rarely collide."""
    candidates = random.SystemRandom().sample(_PORTS, 1000)
    available = (port for port in candidates if _is_free(port))  # Only as many are tried as are needed.
    ports = dict(zip(names, available, strict=False))
    if len(ports) < len(names):
        raise SandboxError(f"too few ports from {_PORTS.start} to {_PORTS.stop - 1} are free on 127.0.0.1")
    return ports
