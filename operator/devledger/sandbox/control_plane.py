"""Starts etcd, the API server, the scheduler and the controller manager.

They run in the sandbox's folder, so the relative paths in their flags start there.
"""

import secrets
import sys

import yaml

from devledger.api import names
from devledger.sandbox import control, credentials
from devledger.sandbox.api import Api
from devledger.sandbox.control import Launch
from devledger.sandbox.options import CLUSTER_ADDRESS, CLUSTER_NAMESPACES, State, gates_flag
from devledger.sandbox.processes import Process

AUDIT_LOG = "audit.jsonl"

# etcd listens on Unix sockets, which other users cannot reach. It wants HOST:PORT even so, and names the file that.
_ETCD = "unix://etcd.sock:0"
_ETCD_PEER = "unix://etcd-peer.sock:0"
_ALPHA_DRA = "--runtime-config=resource.k8s.io/v1alpha3=true"
_CLIENT_LIMITS = ("--kube-api-qps=500", "--kube-api-burst=1000")


def _start(state: State, name: str, command: list[str]) -> None:
    Process(state, name).launch(Launch(command=command, within=state.namespace_holder))


def write_credentials(state: State) -> None:
    """Writes the certificates, the API server's file of static tokens, and a kubeconfig for each of those tokens."""
    credentials.write_pki(state.pki)
    authority = state.pki / "ca.crt"
    credentials.write_kubeconfig(state.folder / "kubeconfig", state.server, authority, state.admin_token)
    token_lines = []

    def add_user(kubeconfig_name: str, token: str, user: str, group: str) -> None:
        kubeconfig = state.folder / "kubeconfigs" / kubeconfig_name
        credentials.write_kubeconfig(kubeconfig, state.inner_server, authority, token)
        token_lines.append(f"{token},{user},{user},{group}\n")  # The user's name is its UID too.

    add_user("admin", state.admin_token, "admin", "system:masters")
    for node in state.options.node_names:
        add_user(node, secrets.token_hex(16), f"system:node:{node}", "system:nodes")
    (state.pki / "tokens.csv").write_text("".join(token_lines))


def isolate(state: State) -> None:
    """Makes the namespaces that hold the whole cluster, and lets the host's loopback reach the API server."""
    unshare = ["unshare", "--net", "--mount", "--cgroup", "--pid", "--fork", "--kill-child", "--mount-proc"]
    first_process = [sys.executable, "-m", "devledger.sandbox.namespaces", "cluster", CLUSTER_ADDRESS]
    holder = Process(state, CLUSTER_NAMESPACES)
    holder.launch(Launch(command=[*unshare, *first_process], restart=False))
    holder.wait_for("the cluster's namespaces", (state.folder / "ready").exists, 30)
    control.call(state.folder, "delegate")
    listen = ("127.0.0.1", state.ports["api-server"])
    control.call(state.folder, "relay", listen=listen, targets=[(CLUSTER_ADDRESS, 443)], inward=True)


def _set_up_audit_log(state: State) -> list[str]:
    """Writes a policy that logs devledger's writes, and returns the API server's flags for it."""
    rule = {
        "level": "Metadata",
        "verbs": ["create", "update", "patch", "delete", "deletecollection"],
        "userGroups": [f"system:serviceaccounts:{names.DEFAULT_NAMESPACE}"],
    }
    # A review is sent as a `create`, but stores nothing.
    skip_reviews = {
        "level": "None",
        "resources": [{"group": "authentication.k8s.io"}, {"group": "authorization.k8s.io"}],
    }
    rules = [skip_reviews, rule]
    policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules}
    (state.folder / "audit-policy.yaml").write_text(yaml.safe_dump(policy))
    return ["--audit-policy-file=audit-policy.yaml", f"--audit-log-path={AUDIT_LOG}", "--audit-log-maxsize=10000"]


def _start_etcd(state: State) -> None:
    command = [
        "etcd",
        "--data-dir=etcd",
        "--unsafe-no-fsync",
        "--quota-backend-bytes=8000000000",
        "--enable-grpc-gateway=false",
        "--heartbeat-interval=20",
        "--election-timeout=100",
        f"--listen-client-urls={_ETCD}",
        f"--advertise-client-urls={_ETCD}",
        f"--listen-peer-urls={_ETCD_PEER}",
        f"--initial-advertise-peer-urls={_ETCD_PEER}",
        f"--initial-cluster=default={_ETCD_PEER}",
    ]
    _start(state, "etcd", command)
    Process(state, "etcd").wait_for("etcd to listen", (state.folder / _ETCD.removeprefix("unix://")).exists)


def _listening_flags(state: State) -> list[str]:
    if state.isolated:
        # Without kube-proxy a Service's address leads nowhere, so the API server must call its endpoints directly.
        return ["--secure-port=443", "--enable-aggregator-routing"]
    port = state.ports["api-server"]
    return [f"--secure-port={port}", "--bind-address=127.0.0.1", "--endpoint-reconciler-type=none"]


def start_api_server(state: State) -> None:
    """Starts etcd and then the API server. It does not wait for the API server to be ready."""
    options = state.options
    _start_etcd(state)
    command = [
        "kube-apiserver",
        *_listening_flags(state),
        f"--etcd-servers={_ETCD}",
        f"--advertise-address={CLUSTER_ADDRESS}",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--tls-cert-file=pki/serving.crt",
        "--tls-private-key-file=pki/serving.key",
        "--token-auth-file=pki/tokens.csv",
        "--authorization-mode=Node,RBAC",
        "--enable-admission-plugins=NodeRestriction",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=pki/service-accounts.key",
        "--service-account-signing-key-file=pki/service-accounts.key",
        "--kubelet-client-certificate=pki/kubelet-client.crt",
        "--kubelet-client-key=pki/kubelet-client.key",
        "--kubelet-preferred-address-types=InternalIP",
        "--proxy-client-cert-file=pki/front-proxy.crt",
        "--proxy-client-key-file=pki/front-proxy.key",
        "--requestheader-client-ca-file=pki/front-proxy-ca.crt",
        f"--requestheader-allowed-names={credentials.FRONT_PROXY}",
        "--requestheader-username-headers=X-Remote-User",
        "--requestheader-group-headers=X-Remote-Group",
        "--requestheader-extra-headers-prefix=X-Remote-Extra-",
        "--allow-privileged",
        "--shutdown-watch-termination-grace-period=1s",
    ]
    if not options.nodes:
        # Without a controller manager nobody makes a namespace's default account, which this plugin demands.
        command.append("--disable-admission-plugins=ServiceAccount")
    if options.audit:
        command += _set_up_audit_log(state)
    command += gates_flag(options.feature_gates)
    if options.feature_gates.get("DRADeviceTaints"):
        # With this gate, the scheduler places no pod at all until it can list DeviceTaintRules.
        command.append(_ALPHA_DRA)
    command += options.api_server_flags
    _start(state, "api-server", command)


def let_kubelets_read_pods_and_claims(api: Api) -> None:
    """Grants through RBAC what the Node authorizer would grant a moment later.

    A kubelet may hear of its pod before the Node authorizer does, and is then refused the pod and its claims. It tries
    the pod's status again after 10 seconds, but the claims only after a minute or more.
    """
    group = "rbac.authorization.k8s.io"
    name = "sandbox-kubelets"
    common = {"apiVersion": f"{group}/v1", "metadata": {"name": name}}
    rules = [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]},
        {"apiGroups": ["resource.k8s.io"], "resources": ["resourceclaims"], "verbs": ["get"]},
    ]
    role = {"apiGroup": group, "kind": "ClusterRole", "name": name}
    subjects = [{"apiGroup": group, "kind": "Group", "name": "system:nodes"}]
    api.apply({**common, "kind": "ClusterRole", "rules": rules})
    api.apply({**common, "kind": "ClusterRoleBinding", "roleRef": role, "subjects": subjects})


def start_controllers(state: State) -> None:
    """Starts the scheduler and the controller manager."""
    common = ["--kubeconfig=kubeconfigs/admin", "--leader-elect=false", "--secure-port=0", *_CLIENT_LIMITS]
    common += gates_flag(state.options.feature_gates)
    _start(state, "scheduler", ["kube-scheduler", *common])
    manager = [
        "kube-controller-manager",
        *common,
        "--root-ca-file=pki/ca.crt",
        "--service-account-private-key-file=pki/service-accounts.key",
        "--flex-volume-plugin-dir=volume-plugins",
    ]
    _start(state, "controller-manager", manager)
