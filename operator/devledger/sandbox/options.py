"""What a caller can ask of a sandbox, and what a running sandbox records so that another process can attach to it."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from devledger.api.model import Model

MAX_NODES = 20
DRA_GATES = ("DRAExtendedResource", "DRAConsumableCapacity", "DRADeviceTaints")
NodeKind = Literal["real", "simulated"]

# The first Service address. With the API server there on 443, pods reach it without kube-proxy.
CLUSTER_ADDRESS = "10.96.0.1"

CLUSTER_NAMESPACES = "namespaces"
"""The name of the supervised process that keeps the cluster's Linux namespaces alive."""


class Options(Model):
    nodes: int = Field(default=2, ge=0, le=MAX_NODES)
    """With 0, only etcd and the API server run, and no root is needed."""
    kind: NodeKind | None = None
    """By default real where this host allows it, and simulated otherwise."""
    feature_gates: dict[str, bool] = Field(default_factory=dict)
    node_feature_gates: dict[str, dict[str, bool]] = Field(default_factory=dict)
    """By node name: the gates in which that node's kubelet differs."""
    manifests: bool = True
    """Whether the CRDs and manifests are applied. Their workloads never are, since processes stand in for them."""
    manifests_from: Path | None = None
    """A checkout of another version, whose CRDs and manifests are applied in place of this one's."""
    devledger: bool = True
    """Whether operators and agents run. `Sandbox.start_devledger` starts them later."""
    pins: bool = True
    archive: bool = False
    """Whether the archive is installed and runs, on SQLite. `Sandbox.start_archive` does that later.

    `devledger sandbox up` and `demo` turn it on.
    """
    operators: int = Field(default=1, ge=0, le=9)
    agent_flags: list[str] = Field(default_factory=list)
    agent_env: dict[str, str] = Field(default_factory=dict)
    operator_flags: list[str] = Field(default_factory=list)
    operator_env: dict[str, str] = Field(default_factory=dict)
    api_server_flags: list[str] = Field(default_factory=list)
    servers: dict[str, str] = Field(default_factory=dict)
    """By process name (`operator-1`, `node-1-agent`): a URL to use in place of the API server's, such as a proxy's."""
    kubelet_root: str = Field(default="/var/lib/kubelet", pattern=r"^/var/lib(/[\w-]+)+$")
    """The kubelet's `--root-dir`. It lies below /var/lib, which is each node's own."""
    audit: bool = False
    """Whether the API server logs devledger's writes, for `Sandbox.writes`."""

    @property
    def node_names(self) -> list[str]:
        return [f"node-{number}" for number in range(1, self.nodes + 1)]

    @property
    def operator_names(self) -> list[str]:
        return [f"operator-{number}" for number in range(1, self.operators + 1)]


class State(Model):
    """What was decided when the sandbox started. It is saved in `state_file`, and does not change."""

    folder: Path
    options: Options
    kind: NodeKind
    why: str
    """Why the nodes are of this kind."""
    programs: list[Path]
    """The folders that hold the programs, the control plane's first."""
    ports: dict[str, int]
    """The ports on the host's loopback, by what listens there."""
    admin_token: str

    @property
    def isolated(self) -> bool:
        """Whether the cluster has namespaces and cgroups of its own, as a real kubelet needs."""
        return self.kind == "real" and self.options.nodes > 0

    @property
    def namespace_holder(self) -> str | None:
        """The value of `Launch.within` that puts a process on the cluster's network."""
        return CLUSTER_NAMESPACES if self.isolated else None

    @property
    def server(self) -> str:
        """The API server's URL for processes on the host."""
        return f"https://127.0.0.1:{self.ports['api-server']}"

    @property
    def inner_server(self) -> str:
        """The API server's URL for processes in the cluster's network namespace."""
        return f"https://{CLUSTER_ADDRESS}" if self.isolated else self.server

    @property
    def pki(self) -> Path:
        return self.folder / "pki"


def state_file(folder: Path) -> Path:
    return folder / "sandbox.json"


def gates_flag(gates: dict[str, bool]) -> list[str]:
    """Returns the arguments that set these feature gates: one flag, or none."""
    if not gates:
        return []
    settings = [f"{name}={str(enabled).lower()}" for name, enabled in gates.items()]
    return ["--feature-gates=" + ",".join(settings)]
