"""A tour of devledger in a running sandbox. It runs the commands that it shows."""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

from devledger.api import bundled
from devledger.api.kinds import DeviceBinding, Phase
from devledger.api.model import format_time, now
from devledger.sandbox.cluster import Sandbox
from devledger.sandbox.errors import SandboxError
from devledger.sandbox.nodes import CARDS, Node
from devledger.sandbox.options import DRA_GATES
from devledger.sandbox.waiting import wait_for

T = TypeVar("T")

_NAMESPACE = "default"
_RESOURCE = "example.com/sim-gpu"
_VARIABLE = "SIM_VISIBLE_DEVICES"
_PATIENCE = 60
_SHARING = "sharing"
_SHARED_CARDS = {"/dev/sim-l4": 20, "/dev/sim-h100": 21}
_RESEARCH = "research"
_OLD_RESOURCE = "example.com/old-gpu"
_OLD_CARDS = {f"/dev/sim-v100-{index}": 30 + index for index in range(3)}
_BAD_CARD = "V100-2"
_FAILURES = 3


class Demo:
    def __init__(self, sandbox: Sandbox, heading: Callable[[str], None], show: Callable[[str], None]) -> None:
        self._sandbox = sandbox
        self._api = sandbox.api
        self._heading = heading
        self._show = show
        self._examples = bundled.folder("examples")

    def _wait(self, what: str, look: Callable[[], T | None]) -> T:
        return wait_for(what, look, _PATIENCE, lambda: f"the logs are in {self._sandbox.folder / 'logs'}")

    def _quietly(self, *arguments: str) -> str:
        done = self._sandbox.kubectl(*arguments)
        if done.returncode:
            raise SandboxError(f"kubectl {shlex.join(arguments)}: {done.stderr.strip()}")
        return done.stdout.rstrip()

    def _kubectl(self, *arguments: str) -> None:
        self._show(f"$ kubectl {shlex.join(arguments)}".replace(str(self._examples), "examples"))
        self._show(self._quietly(*arguments))

    def _devledger(self, *arguments: str) -> None:
        self._show(f"$ devledger {shlex.join(arguments)}")
        command, env = [sys.executable, "-m", "devledger", *arguments], os.environ | self._sandbox.environment()
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SandboxError(f"devledger {shlex.join(arguments)}: {done.stderr.strip()}")
        self._show((done.stderr + done.stdout).rstrip())

    def _binding(self, pod: str, phase: Phase, namespace: str = _NAMESPACE) -> DeviceBinding:
        def look() -> DeviceBinding | None:
            found = self._api.get("devicebindings", pod, namespace)
            return DeviceBinding.model_validate(found) if found and found["status"]["phase"] == phase else None

        return self._wait(f"the binding of {pod} to be {phase}", look)

    def _wait_until_running(self, pod: str, namespace: str = _NAMESPACE) -> None:
        def running() -> bool:
            found = self._api.get("pods", pod, namespace)
            return found is not None and found["status"]["phase"] == "Running"

        self._binding(pod, Phase.BOUND, namespace)
        self._wait(f"the pod {pod} to run", running)

    def _offers(self, node: Node, resource: str, count: int) -> bool:
        allocatable = (self._api.get("nodes", node.name) or {}).get("status", {}).get("allocatable", {})
        return bool(allocatable.get(resource) == str(count))

    def _serves_all_cards(self, node: Node) -> bool:
        status = (self._api.get("deviceinventories", node.name) or {}).get("status", {})
        ready = any(each["type"] == "Ready" and each["status"] == "True" for each in status.get("conditions", []))
        return ready and self._offers(node, _RESOURCE, CARDS) and status.get("summary", {}).get("healthy", 0) >= CARDS

    def _clear_earlier_run(self) -> None:
        files = (f"--filename={self._examples / name}" for name in ("pods.yaml", "pinned-pods.yaml"))
        for deleted in self._quietly("delete", "--ignore-not-found", "--output=name", *files).split():
            name = deleted.removeprefix("pod/")
            self._api.delete("devicebindings", name, _NAMESPACE)
        self._quietly("delete", "--namespace", _SHARING, "pods,devicebindings", "--all")
        for node in self._sandbox.nodes:
            node.reset_cards()

    def _serve(self) -> None:
        self._heading(f"Each node has {CARDS} simulated cards. A profile names them and serves them to pods.")
        self._kubectl("apply", "-f", str(self._examples / "profile.yaml"))
        self._wait("the nodes to offer their cards", lambda: all(map(self._serves_all_cards, self._sandbox.nodes)))
        self._kubectl("get", "deviceinventories")

    def _pin(self) -> None:
        self._heading("A pod can choose its card. One that asks for SIM-5 gets it; one that asks for SIM-55 waits.")
        self._kubectl("apply", "-f", str(self._examples / "pinned-pods.yaml"))
        self._wait_until_running("pinned")
        waiting = self._binding("mistyped", Phase.PENDING).status
        self._kubectl("get", "devicebindings", "pinned", "mistyped", "-o", "wide")
        self._show(f"mistyped: {waiting.reason}: {waiting.message}")

    def _bind(self) -> None:
        self._heading("Other pods take whichever cards are free. Each gets a binding, which outlasts its run.")
        self._kubectl("apply", "-f", str(self._examples / "pods.yaml"))
        self._wait_until_running("render")
        self._wait_until_running("train")
        self._binding("quick", Phase.RELEASED)
        self._kubectl("get", "devicebindings")

    def _look_inside(self, binding: DeviceBinding, node: Node) -> None:
        device = binding.status.devices[0]
        self._heading(f"The binding of render says {device.id} on {node.name}. Inside the pod:")
        if node.real:
            self._kubectl("exec", "render", "--", "sh", "-c", f"echo ${_VARIABLE}; ls -l /dev/sim*")
            self._show(f"On {node.name}, {device.paths[0]} is device {node.device_number(device.paths[0])}.")
            return
        inside = node.inside(self._api.get("pods", "render", _NAMESPACE) or {}, "main")
        if inside is None:
            raise SandboxError(f"{node.name} has no record of the pod render; see {node.kubelet.log_path}")
        self._show("(No container runs on a simulated node. This is what one would have been given.)")
        self._show("\n".join([f"{_VARIABLE}={inside.env[_VARIABLE]}", *sorted(inside.devices)]))

    def _fail_and_recover(self, binding: DeviceBinding, node: Node) -> None:
        path = binding.status.devices[0].paths[0]
        index = int(path.removeprefix("/dev/sim"))
        warnings = f"involvedObject.uid={binding.spec.pod_uid},type=Warning"
        self._heading(f"The card fails: {path} vanishes from {node.name}.")
        node.remove_card(index)
        try:
            self._binding("render", Phase.DEGRADED)
            self._wait("an Event on the pod", lambda: self._api.items("events", _NAMESPACE, fields=warnings))
            self._kubectl("get", "devicebindings", "render", "-o", "wide")
            self._kubectl("events", "--for", "pod/render", "--types", "Warning")
        finally:
            node.restore_card(index)
        self._heading("The card is back.")
        self._binding("render", Phase.BOUND)
        self._kubectl("get", "devicebindings", "render")

    def _share(self) -> None:
        node, gates = self._sandbox.nodes[0], self._sandbox.state.options.feature_gates
        if not node.real or not all(map(gates.get, DRA_GATES)):
            self._heading(f"Sharing a card is left out: it needs real nodes and the gates {', '.join(DRA_GATES)}.")
            return
        self._heading(f"{node.name} gets an L4 and an H100. They are served through DRA, and shared by memory.")
        for path, minor in _SHARED_CARDS.items():
            node.add_device(path, minor)
        self._quietly("label", "--overwrite", "node", node.name, "example.com/cards=shared")
        self._kubectl("apply", "-f", str(self._examples / "shared-cards.yaml"))
        self._wait("the cards' DeviceClass", lambda: self._api.get("deviceclasses", "shared-gpu.example.com"))
        self._wait("the cards' ResourceSlice", lambda: self._api.items("resourceslices"))
        self._wait("the namespace's account", lambda: self._api.get("serviceaccounts", "default", _SHARING))
        self._heading("Two pods choose the H100 by its model, and take 50Gi and 20Gi of it.")
        self._kubectl("apply", "-f", str(self._examples / "sharing-pods.yaml"))
        for pod in ("chat", "embed"):
            self._wait_until_running(pod, _SHARING)
        columns = "POD:.spec.podName,DEVICE:.status.deviceIDs,MEMORY_MIB:.status.devices[*].memoryMiB"
        self._kubectl("get", "devicebindings", "-n", _SHARING, "-o", f"custom-columns={columns}")
        self._kubectl("exec", "-n", _SHARING, "chat", "--", "sh", "-c", "env | grep DEVLEDGER")

    def _sweep(self) -> int:
        """Runs the Job anew, and returns how many of its pods failed."""

        def outcomes() -> list[str] | None:
            (job,) = self._api.items("jobs", _RESEARCH)
            ended = [each["status"].get("outcome") for each in self._api.items("devicebindings", _RESEARCH)]
            return ended if all(ended) and len(ended) >= job["spec"]["completions"] else None

        self._quietly("delete", "--namespace", _RESEARCH, "jobs,pods,devicebindings", "--all")
        self._kubectl("apply", "-f", str(self._examples / "sweep.yaml"))
        return sum(outcome != "Succeeded" for outcome in self._wait("the Job's pods to end", outcomes))

    def _find_the_bad_card(self) -> None:
        node = self._sandbox.nodes[-1]
        self._heading(f"{node.name} gets three old cards. All look healthy, but some pods of a Job fail on them.")
        for path, minor in _OLD_CARDS.items():
            node.add_device(path, minor)
        self._quietly("label", "--overwrite", "node", node.name, "example.com/old-cards=true")
        self._kubectl("apply", "-f", str(self._examples / "old-cards.yaml"))
        self._wait("the node to offer them", lambda: self._offers(node, _OLD_RESOURCE, len(_OLD_CARDS)))
        self._wait("the namespace's account", lambda: self._api.get("serviceaccounts", "default", _RESEARCH))
        period = "-n", _RESEARCH, "--since", format_time(now())
        # The kubelet chooses the cards, so one Job may not meet the bad one often enough.
        if not any(failed >= _FAILURES for failed in accumulate(self._sweep() for _ in range(3))):
            raise SandboxError(f"the Jobs' pods did not fail on {_BAD_CARD}; see `kubectl get pods -n {_RESEARCH}`")
        self._devledger("history", *period)
        self._heading("Is it the Job, bad luck, or a card?")
        self._devledger("suspects", *period)
        self._heading("All of this is on a page, with a timeline for each card. This command prints its address:")
        self._show(
            shlex.join(
                map(str, (self._sandbox.folder / "bin/devledger", "ui", "--kubeconfig", self._sandbox.kubeconfig))
            )
        )

    def run(self) -> None:
        self._clear_earlier_run()
        self._serve()
        # The pinned pod comes first, so that no other has taken its card.
        self._pin()
        self._bind()
        binding = self._binding("render", Phase.BOUND)
        node = self._sandbox.node(binding.spec.node_name or "")
        self._look_inside(binding, node)
        self._fail_and_recover(binding, node)
        self._share()
        self._find_the_bad_card()
