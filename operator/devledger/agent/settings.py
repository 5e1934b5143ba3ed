"""The agent's flags."""

import re
from pathlib import Path

from pydantic import DirectoryPath, Field, field_validator

from devledger.api import kai
from devledger.ledger.observations import IDLE_AFTER_SECONDS
from devledger.runtime.settings import COPIED_LABELS, Address, CopiedLabels, Seconds, Settings, Words

_PROCESS_PATTERN = re.compile(r"([a-z0-9-]+/)?[^/]+")


class AgentSettings(Settings):
    """Reports one node's devices and their holders, and serves the devices that its spec lists.

    Each flag is also a variable: --node-name is DEVLEDGER_NODE_NAME.
    """

    node_name: str = Field(min_length=1)
    """The name of this node."""
    host_root: DirectoryPath = Path("/")
    """Where the host's /dev, /sys and drivers are found."""
    device_plugin_dir: Path = Path("/var/lib/kubelet/device-plugins")
    """The kubelet's plugin sockets and checkpoint. It does not follow the kubelet's --root-dir."""
    kubelet_root: Path = Path("/var/lib/kubelet")
    """The kubelet's --root-dir, which holds pod-resources/ and plugins_registry/."""
    cdi_dir: Path = Path("/run/cdi")
    """Where the container runtime looks for CDI specs. Only `via: DRA` writes there."""
    state_dir: Path = Path("/var/lib/devledger")
    """Where the agent keeps its last good spec and what it knows."""
    allow_path: Words = Field(default_factory=list)
    """A further prefix from which a spec may serve, beside /dev. May be repeated."""
    driver_root: Words = Field(default_factory=list)
    """A further host directory in which NVIDIA's driver may be installed. May be repeated."""
    kernel_log: str | None = None
    """The file from which to read the errors of devices. By default /dev/kmsg below --host-root. Empty turns it off."""
    proc_dir: str | None = None
    """The host's /proc, by default below --host-root. Empty turns off all inspection of processes and containers."""
    use_period: Seconds = 24
    """About how often the agent reads what uses the devices, like 24s. Each period varies by up to 15%."""
    idle_after: Seconds = IDLE_AFTER_SECONDS
    """For how long a held device must do no work to be reported as idle, like 30m."""
    allow_process: Words = Field(default_factory=list)
    """A process that may use devices without a hold: NAME on the host, or NAMESPACE/NAME in a pod. May be repeated."""
    lease_period: Seconds = 60
    """How often the agent renews its Lease, like 60s. Three missed make the inventory AgentSilent."""
    history_period: Seconds = 60
    """The time between two writes of the node's DeviceHistory, but in a burst."""
    copy_label: CopiedLabels = COPIED_LABELS
    """A pod label to keep with its holds, beside the default ones. KEY- leaves one of those out. May be repeated."""
    kai_namespace: str = kai.RESERVATION_NAMESPACE
    """The namespace of KAI Scheduler's reservation pods. They are not billed, so no tenant may create pods there."""
    listen: Address = ":9410"
    """HOST:PORT for /healthz, /readyz and /metrics. Empty turns them off."""

    @property
    def proc(self) -> Path | None:
        """The host's /proc, or None if the agent must not look at processes."""
        if self.proc_dir is None:
            return self.host_root / "proc"
        return Path(self.proc_dir) if self.proc_dir else None

    @field_validator("allow_path", "driver_root")
    @classmethod
    def _require_absolute_paths(cls, paths: list[str]) -> list[str]:
        for path in paths:
            if not path.startswith("/"):
                raise ValueError(f'"{path}" must be an absolute path')
        return paths

    @field_validator("allow_process")
    @classmethod
    def _require_process_names(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            if not _PROCESS_PATTERN.fullmatch(pattern):
                raise ValueError(f'"{pattern}" must be NAME or NAMESPACE/NAME, where NAME is a name and not a path')
        return patterns
