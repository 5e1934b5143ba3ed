"""Starts a node.

A real node gets mount and PID namespaces of its own, with containerd and a kubelet inside. A simulated node is one
process, from the package `simulated`.
"""

import json
import sys
from pathlib import Path

import yaml

from devledger.sandbox.control import Launch
from devledger.sandbox.errors import SandboxError
from devledger.sandbox.image import IMAGE
from devledger.sandbox.namespaces import SHIELDED_SYSCTLS
from devledger.sandbox.nodes import DEVICE_PLUGIN_DIR, STATE_DIR, Node
from devledger.sandbox.options import CLUSTER_ADDRESS, CLUSTER_NAMESPACES, State, gates_flag

_CONTAINERD_SOCKET = "/run/containerd/containerd.sock"


def _write_cni_config(node: Node) -> None:
    """Gives the node's pods addresses from a subnet of their own."""
    addresses = {
        "type": "host-local",
        "subnet": f"10.244.{node.number}.0/24",
        "dataDir": str(node.folder / "cni-state"),
        "routes": [{"dst": "10.0.0.0/8"}],
    }
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]}
    (node.folder / "cni").mkdir()
    (node.folder / "cni/10-pods.conflist").write_text(json.dumps(network))


def _toml_string(path: Path) -> str:
    return json.dumps(str(path), ensure_ascii=False)  # A JSON string is a TOML string too.


def _write_containerd_config(node: Node, cni_plugins: Path) -> None:
    root = _toml_string(node.folder / "containerd")
    plugins = _toml_string(cni_plugins)
    networks = _toml_string(node.folder / "cni")
    (node.folder / "containerd.toml").write_text(
        f"version = 2\nroot = {root}\n"
        'disabled_plugins = ["io.containerd.internal.v1.opt"]\n'
        '[plugins."io.containerd.grpc.v1.cri"]\n'
        f'sandbox_image = "docker.io/{IMAGE}:latest"\n'
        "enable_cdi = true\nrestrict_oom_score_adj = true\ndisable_apparmor = true\n"
        f"cni = {{bin_dir = {plugins}, conf_dir = {networks}}}\n"
    )


def _write_kubelet_config(state: State, node: Node) -> None:
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "port": 10250 + node.number,
        "healthzPort": 0,
        "containerRuntimeEndpoint": f"unix://{_CONTAINERD_SOCKET}",
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "resolvConf": "",
        "makeIPTablesUtilChains": False,
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
        "volumePluginDir": "/var/lib/volume-plugins",
        "oomScoreAdj": 0,
        "maxPods": 250,
        "kubeAPIQPS": 500,
        "kubeAPIBurst": 1000,
        "eventRecordQPS": 0,
        # A plugin's devices reach the Node object only with the next status update, by default 10s later.
        "nodeStatusUpdateFrequency": "500ms",
        "nodeStatusReportFrequency": "5m",
        "authentication": {
            "anonymous": {"enabled": False},
            "webhook": {"enabled": False},
            "x509": {"clientCAFile": str(state.pki / "ca.crt")},
        },
        # This lets only the API server in, since the authority has signed no other client certificate.
        "authorization": {"mode": "AlwaysAllow"},
    }
    (node.folder / "kubelet.yaml").write_text(yaml.safe_dump(config))


def make_folders(state: State, node: Node) -> None:
    for folder in ("/dev", "/sys", "/var/log", DEVICE_PLUGIN_DIR, STATE_DIR, state.options.kubelet_root):
        (node.folder / "root" / folder.lstrip("/")).mkdir(parents=True, exist_ok=True)
    if not node.real:
        node.kernel_log.path.touch()


def start_runtime(state: State, node: Node, cni_plugins: Path, image: Path) -> None:
    """Starts the parts of a real node that need no API server: its namespaces and containerd, with the image."""
    unshare = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [*unshare, sys.executable, "-m", "devledger.sandbox.namespaces", "node"]
    node.namespaces.launch(Launch(command=command, cwd=str(node.folder), within=CLUSTER_NAMESPACES, restart=False))
    node.namespaces.wait_for(f"the namespaces of {node.name}", (node.folder / "ready").exists, 30)
    _write_cni_config(node)
    _write_containerd_config(node, cni_plugins)
    node.containerd.launch(node.launch(["containerd", "--config=containerd.toml"], {}))
    node.containerd.wait_for(f"containerd on {node.name}", node.path(_CONTAINERD_SOCKET).exists, 30)
    node.import_image(image)


def _check_isolation(node: Node) -> None:
    """Refuses to go on unless the node has its own copies of the sysctls, its own cgroups and its own kernel log.

    Without those, a kubelet would set the host to panic on a kernel oops, rearrange its cgroups, and read its log.
    """
    process = Path(f"/proc/{node.namespaces.pid}")
    mount_points = {line.split()[1] for line in (process / "mounts").read_text().splitlines()}
    has_own_sysctls = all(f"/proc/sys/{name}" in mount_points for name in SHIELDED_SYSCTLS)
    has_own_cgroups = (process / "ns/cgroup").readlink() != Path("/proc/self/ns/cgroup").readlink()
    if not (has_own_sysctls and has_own_cgroups and node.kernel_log.path.is_file()):
        raise SandboxError(f"{node.name} is not shielded from the host, so no kubelet was started; use --simulated")


def start_kubelet(state: State, node: Node) -> None:
    options = state.options
    gates = options.feature_gates | options.node_feature_gates.get(node.name, {})
    kubeconfig = f"--kubeconfig={state.folder / 'kubeconfigs' / node.name}"
    if node.real:
        _check_isolation(node)
        _write_kubelet_config(state, node)
        command = ["kubelet", "--config=kubelet.yaml", f"--node-ip={CLUSTER_ADDRESS}"]
    else:
        command = [sys.executable, "-m", "devledger.sandbox.simulated", f"--host-root={node.inner_path('')}"]
        command += [f"--server={state.server}", f"--authority={state.pki / 'ca.crt'}"]
    command += [kubeconfig, f"--hostname-override={node.name}", f"--root-dir={options.kubelet_root}"]
    node.kubelet.launch(node.launch([*command, *gates_flag(gates)], {}))
