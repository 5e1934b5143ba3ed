"""Finds NVIDIA's management library (NVML) on the host."""

import os
import platform
from pathlib import Path

from devledger.sources.host import Host

LIBRARY_NAME = "libnvidia-ml.so.1"
GPU_OPERATOR_ROOT = "/run/nvidia/driver"
GKE_ROOT = "/home/kubernetes/bin/nvidia"
WSL_ROOT = "/usr/lib/wsl"
WSL_NODE = "/dev/dxg"
"""Under WSL2 the driver runs in Windows, and this one node leads to all GPUs."""
# WSL2's library comes before a distribution's, which cannot work there but is often installed along with CUDA.
_DEFAULT_DRIVER_ROOTS = (GPU_OPERATOR_ROOT, GKE_ROOT, WSL_ROOT, "/", "/usr/local", "/usr/local/glibc")


def find_library(host: Host) -> str | None:
    """Returns the library's local path. The result is not cached, since a driver may be installed after the agent."""
    for directory in os.environ.get("LD_LIBRARY_PATH", "").split(":"):
        if not directory:
            continue
        path = os.path.abspath(f"{directory}/{LIBRARY_NAME}")
        if os.path.isfile(path):
            return path

    triplet = f"{platform.machine()}-linux-gnu"
    library_directories = (
        f"usr/lib/{triplet}",
        f"usr/lib/{triplet}/nvidia/current",
        "usr/lib64",
        "usr/lib",
        "usr/lib/nvidia/tesla",
        "lib64",
        "lib",
        "",
    )
    for root in (*host.driver_roots, *_DEFAULT_DRIVER_ROOTS):
        root_directory = host.find_or_none(root)
        if root_directory is None:
            continue
        # An absolute link in a driver container's tree means a path in that tree, so that is tried before the host.
        driver_tree = Host(Path(host.to_local_path(root_directory.path)), host.node_name)
        for directory in library_directories:
            if library := driver_tree.find_or_none(f"/{directory}/{LIBRARY_NAME}"):
                return driver_tree.to_local_path(library.path)
            if library := host.find_or_none(f"{root}/{directory}/{LIBRARY_NAME}"):
                return host.to_local_path(library.path)
    return None
