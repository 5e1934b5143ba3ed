"""The processes that may use a device without holding it, and the device files that anybody may open.

A process chooses its own name. So a name counts only where no tenant could have started the process: on the host, in a
namespace that the admin has named, or in a pod that has root's powers over the node anyway.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from devledger.devices.device import HostDevice
from devledger.ledger.pod_directory import PodEntry

_MAX_NAME_LENGTH = 15  # The kernel cuts the name of a process to this length.
_SYSTEM_NAMESPACE = "kube-system"

_MPS_DAEMONS = ("nvidia-cuda-mps-server", "nvidia-cuda-mps-control")
_SYSTEM_PROGRAMS = (
    *_MPS_DAEMONS,
    "dcgm-exporter",
    "dcgmi",
    "nv-fabricmanager",
    "nv-hostengine",
    "nvidia-gridd",
    "nvidia-imex",
    "nvidia-persistenced",
    "nvidia-powerd",
    "nvidia-smi",
    "nvidia-vgpu-mgr",
    "nvtop",
    "amd-smi",
    "gpuagent",
    "rdcd",
    "rocm-smi",
    "hl-smi",
    "intel_gpu_top",
    "xpu-smi",
    "xpumd",
    "systemd-logind",
    "systemd-udevd",
    "(udev-worker)",
)

# Each process that opens one of these gets a service of its own from the kernel, and takes nothing from the others.
_FILES_FOR_EVERYONE = frozenset(
    {
        "/dev/full",
        "/dev/fuse",
        "/dev/infiniband/rdma_cm",
        "/dev/kfd",
        "/dev/kmsg",
        "/dev/kvm",
        "/dev/loop-control",
        "/dev/mapper/control",
        "/dev/net/tun",
        "/dev/null",
        "/dev/nvidia-modeset",
        "/dev/nvidia-uvm",
        "/dev/nvidia-uvm-tools",
        "/dev/nvidiactl",
        "/dev/ppp",
        "/dev/ptmx",
        "/dev/random",
        "/dev/sgx_enclave",
        "/dev/sgx_provision",
        "/dev/snd/seq",
        "/dev/snd/timer",
        "/dev/tty",
        "/dev/uinput",
        "/dev/urandom",
        "/dev/vfio/vfio",
        "/dev/vhost-net",
        "/dev/vhost-vsock",
        "/dev/zero",
    }
)


def is_for_everyone(device: HostDevice) -> bool:
    return bool(device.row.paths) and _FILES_FOR_EVERYONE.issuperset(device.row.paths)


def is_node_daemon(pod: PodEntry) -> bool:
    """Tells whether the pod is part of the node's system, as vendors' monitors, drivers and plugins are."""
    return pod.namespace == _SYSTEM_NAMESPACE or (pod.privileged and pod.of_daemon_set)


@dataclass(frozen=True)
class Allowances:
    own_namespace: str | None = None
    """devledger's namespace. Its pods are the agent, tests, blockers and the Jobs of handlers."""
    patterns: tuple[str, ...] = ()
    """The values of `--allow-process`: NAME for the host's processes, and NAMESPACE/NAME for those of pods."""

    def allows_on_host(self, process_name: str) -> bool:
        host_patterns = [pattern for pattern in self.patterns if "/" not in pattern]
        return _matches_any(process_name, (*_SYSTEM_PROGRAMS, *host_patterns))

    def allows_in_pod(self, process_name: str, pod: PodEntry) -> bool:
        if pod.namespace == self.own_namespace:
            return True
        if is_node_daemon(pod) and _matches_any(process_name, _SYSTEM_PROGRAMS):
            return True
        if pod.privileged and _matches_any(process_name, _MPS_DAEMONS):  # NVIDIA's DRA driver runs them as Deployments.
            return True
        prefix = f"{pod.namespace}/"
        pod_patterns = [pattern.removeprefix(prefix) for pattern in self.patterns if pattern.startswith(prefix)]
        return _matches_any(process_name, tuple(pod_patterns))


def _matches_any(process_name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(process_name, pattern[:_MAX_NAME_LENGTH]) for pattern in patterns)
