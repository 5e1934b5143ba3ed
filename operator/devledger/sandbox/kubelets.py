"""Starts a node: namespaces, containerd and a kubelet for a real one, or the stand-in for a simulated one."""

import json
import sys
from pathlib import Path

import yaml

from devledger.sandbox.control import CLUSTER_NAMESPACES, Launch
from devledger.sandbox.errors import SandboxError
from devledger.sandbox.image import IMAGE
from devledger.sandbox.namespaces import SHIELDED_SYSCTLS
from devledger.sandbox.nodes import DEVICE_PLUGIN_DIR, STATE_DIR, Node
from devledger.sandbox.options import CLUSTER_ADDRESS, State, gates_flag

_CONTAINERD_SOCKET = "/run/containerd/containerd.sock"


def _write_runtime_config(node: Node, cni_plugins: Path) -> None:
    addresses = {
        "type": "host-local",
        "subnet": f"10.244.{node.number}.0/24",
        "dataDir": str(node.folder / "cni-state"),
        "routes": [{"dst": "10.0.0.0/8"}],
    }
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]}
    (node.folder / "cni").mkdir()
    (node.folder / "cni/10-pods.conflist").write_text(json.dumps(network))
    # A JSON string is a TOML string too.
    root, plugins, networks = (
        json.dumps(str(path), ensure_ascii=False)
        for path in (node.folder / "containerd", cni_plugins, node.folder / "cni")
    )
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
        # A plugin's devices reach the Node object only with the next of these looks, by default 10s apart.
        "nodeStatusUpdateFrequency": "500ms",
        "nodeStatusReportFrequency": "5m",
        "authentication": {
            "anonymous": {"enabled": False},
            "webhook": {"enabled": False},
            "x509": {"clientCAFile": str(state.pki / "ca.crt")},
        },
        # The authority has signed one client certificate, the API server's.
        "authorization": {"mode": "AlwaysAllow"},
    }
    (node.folder / "kubelet.yaml").write_text(yaml.safe_dump(config))


def make_folders(state: State, node: Node) -> None:
    for folder in ("/dev", "/sys", "/var/log", DEVICE_PLUGIN_DIR, STATE_DIR, state.options.kubelet_root):
        (node.folder / "root" / folder.lstrip("/")).mkdir(parents=True, exist_ok=True)


def start_runtime(state: State, node: Node, cni_plugins: Path, image: Path) -> None:
    """All of a real node that needs no API server."""
    unshare = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [*unshare, sys.executable, "-m", "devledger.sandbox.namespaces", "node"]
    node.namespaces.launch(Launch(command=command, cwd=str(node.folder), within=CLUSTER_NAMESPACES, restart=False))
    node.namespaces.wait_for(f"the namespaces of {node.name}", (node.folder / "ready").exists, 30)
    _write_runtime_config(node, cni_plugins)
    node.containerd.launch(node.launch(["containerd", "--config=containerd.toml"], {}))
    node.containerd.wait_for(f"containerd on {node.name}", node.path(_CONTAINERD_SOCKET).exists, 30)
    node.import_image(image)


def _check_isolation(node: Node) -> None:
    """An unshielded kubelet makes the host panic on an oops, and rearranges the host's cgroups."""
    process = Path(f"/proc/{node.namespaces.pid}")
    mounted = {line.split()[1] for line in (process / "mounts").read_text().splitlines()}
    shielded = all(f"/proc/sys/{name}" in mounted for name in SHIELDED_SYSCTLS)
    if not shielded or (process / "ns/cgroup").readlink() == Path("/proc/self/ns/cgroup").readlink():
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
