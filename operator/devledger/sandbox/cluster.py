"""A handle on a running sandbox. `lifecycle.running` and `lifecycle.attach` return one."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import orjson

from devledger.api import archive
from devledger.api.model import Json
from devledger.sandbox import control, credentials, installation
from devledger.sandbox.api import Api
from devledger.sandbox.control import Launch
from devledger.sandbox.control_plane import AUDIT_LOG
from devledger.sandbox.nodes import Node, run_in
from devledger.sandbox.options import CLUSTER_NAMESPACES, State
from devledger.sandbox.processes import Component, Process


@dataclass(frozen=True)
class Write:
    """One write by an agent or an operator, from the API server's audit log."""

    account: str
    verb: str
    resource: str
    """The resource with any subresource, such as `deviceinventories/status`."""
    namespace: str | None
    name: str | None
    code: int


def _parse_audit_event(line: bytes) -> Write:
    event = orjson.loads(line)
    target = event.get("objectRef", {})
    resource = target.get("resource", "")
    if target.get("subresource"):
        resource += "/" + target["subresource"]
    _, _, account = event["user"]["username"].rpartition(":")  # The name is system:serviceaccount:NAMESPACE:ACCOUNT.
    return Write(
        account=account,
        verb=event["verb"],
        resource=resource,
        namespace=target.get("namespace"),
        name=target.get("name"),
        code=event["responseStatus"]["code"],
    )


class Sandbox:
    """A running sandbox. The handle keeps no state of its own, so several processes may each have one."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.folder = state.folder
        self.kind = state.kind
        self.server = state.server
        self.kubeconfig = state.folder / "kubeconfig"
        self.authority = state.pki / "ca.crt"
        self.api = self.api_as(state.admin_token)
        self.api_server = self.process("api-server")
        self.nodes = [Node(state, name) for name in state.options.node_names]
        self.archive = Component(state, "archive")
        self.operators = [Component(state, name) for name in state.options.operator_names]

    def node(self, name: str) -> Node:
        return self.nodes[self.state.options.node_names.index(name)]

    def process(self, name: str) -> Process:
        """Returns any supervised process by the name of its log, such as `scheduler` or `node-1-kubelet`."""
        return Process(self.state, name)

    @property
    def supervisor_pid(self) -> int:
        return int(control.call(self.folder, "status")["pid"])

    def api_as(self, token: str) -> Api:
        return Api(self.server, self.authority, token)

    def write_kubeconfig(self, path: Path, token: str) -> Path:
        return credentials.write_kubeconfig(path, self.server, self.authority, token)

    def environment(self) -> dict[str, str]:
        """Returns the variables with which kubectl and devledger reach this cluster and leave ~/.kube alone."""
        return {
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.folder / "kubectl-cache"),
            "PATH": os.pathsep.join([str(self.folder / "bin"), os.environ.get("PATH", os.defpath)]),
        }

    def kubectl(self, *arguments: str | Path, stdin: str | None = None) -> subprocess.CompletedProcess[str]:
        command = [self.folder / "bin/kubectl", *arguments]
        env = os.environ | self.environment()
        return subprocess.run(command, env=env, input=stdin or "", capture_output=True, text=True, check=False)

    def run(self, *command: str | Path, check: bool = True) -> str:
        """Runs a command in the cluster's network namespace, where pods' addresses can be reached."""
        holder = self.process(CLUSTER_NAMESPACES) if self.state.isolated else None
        return run_in(holder, self.state, command, check=check)

    def spawn(self, name: str, command: Sequence[str], env: Mapping[str, str] | None = None) -> Process:
        """Starts a supervised process in the cluster's network namespace."""
        process = self.process(name)
        process.launch(Launch(command=list(command), env=dict(env or {}), within=self.state.namespace_holder))
        return process

    def start_devledger(self, *, wait: bool = True) -> None:
        """Starts the operators and the agents, and by default waits until they are ready."""
        for operator in self.operators:
            installation.start_operator(self.state, self.api, operator)
        for node in self.nodes:
            installation.start_agent(self.state, self.api, node)
        if not wait:
            return
        for operator in self.operators:
            operator.wait_until_ready()
        for node in self.nodes:
            node.agent.wait_until_ready()
        if self.operators and self.state.options.pins:
            self.wait_for_webhook()

    def start_archive(self, *flags: str) -> list[Json]:
        """Applies manifests/archive, runs the archive with these flags, and returns the objects that this made."""
        objects = installation.render_archive(self.state)
        installation.apply_manifests(self.state, self.api, objects)
        installation.start_archive(self.state, self.api, self.archive, flags)
        self.wait_for_archive()
        registered = {"kind": "APIService", "metadata": {"name": archive.API_SERVICE}}
        return [*objects, registered]

    def wait_for_archive(self) -> None:
        """Waits until the archive answers through the API server."""
        self.archive.wait_until_ready()
        self.archive.wait_for("the archive to answer", lambda: installation.archive_answers(self.api))

    def wait_for_webhook(self) -> None:
        """Waits until pinned pods can be created."""
        self.operators[0].wait_for("the webhook to answer", lambda: installation.webhook_answers(self.api))

    def writes(self) -> list[Write]:
        """Returns every write so far by an agent or an operator, oldest first. It needs the option `audit`."""
        *complete_lines, _partial_line = (self.folder / AUDIT_LOG).read_bytes().split(b"\n")
        return [_parse_audit_event(line) for line in complete_lines]

    def detach(self) -> None:
        """Lets the sandbox outlive the process that started it."""
        control.call(self.folder, "detach")
