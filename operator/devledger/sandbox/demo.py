"""A tour of devledger in a running sandbox.

It really runs each command that it shows, and waits for the cluster between them. `Demo.run` lists the chapters.
"""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

from devledger.api import bundled
from devledger.api.kinds import DeviceBinding, Phase
from devledger.api.model import format_time, now
from devledger.sandbox.cluster import Sandbox
from devledger.sandbox.errors import SandboxError
from devledger.sandbox.nodes import CARDS, Node, is_condition_true
from devledger.sandbox.options import DRA_GATES
from devledger.sandbox.waiting import wait_for

T = TypeVar("T")

_NAMESPACE = "default"
_RESOURCE = "example.com/sim-gpu"
_VARIABLE = "SIM_VISIBLE_DEVICES"
_WAIT_SECONDS = 60
_SHARING_NAMESPACE = "sharing"
# The two tables of cards give the minor number of each device file.
_SHARED_CARDS = {"/dev/sim-l4": 20, "/dev/sim-h100": 21}
_RESEARCH_NAMESPACE = "research"
_OLD_RESOURCE = "example.com/old-gpu"
_OLD_CARDS = {f"/dev/sim-v100-{index}": 30 + index for index in range(3)}
_BAD_CARD = "V100-2"
_FAILURES_NEEDED = 5
"""How many pods must fail on the bad card for it to stand out among all the sandbox's cards, as `why` ranks them."""
_MAX_JOB_RUNS = 3


class Demo:
    def __init__(self, sandbox: Sandbox, heading: Callable[[str], None], show: Callable[[str], None]) -> None:
        """`heading` prints the narration, and `show` prints commands and their output."""
        self._sandbox = sandbox
        self._api = sandbox.api
        self._heading = heading
        self._show = show
        self._examples = bundled.find_bundled_folder("examples")

    def _wait(self, what: str, check: Callable[[], T | None]) -> T:
        return wait_for(what, check, _WAIT_SECONDS, lambda: f"the logs are in {self._sandbox.folder / 'logs'}")

    def _run_kubectl(self, *arguments: str) -> str:
        result = self._sandbox.kubectl(*arguments)
        if result.returncode:
            raise SandboxError(f"kubectl {shlex.join(arguments)}: {result.stderr.strip()}")
        return result.stdout.rstrip()

    def _show_kubectl(self, *arguments: str) -> None:
        self._show(f"$ kubectl {shlex.join(arguments)}".replace(str(self._examples), "examples"))
        self._show(self._run_kubectl(*arguments))

    def _show_devledger(self, *arguments: str) -> None:
        self._show(f"$ devledger {shlex.join(arguments)}")
        command = [sys.executable, "-m", "devledger", *arguments]
        env = os.environ | self._sandbox.environment()
        result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        if result.returncode:
            raise SandboxError(f"devledger {shlex.join(arguments)}: {result.stderr.strip()}")
        self._show((result.stderr + result.stdout).rstrip())

    def _wait_for_binding(self, pod: str, phase: Phase, namespace: str = _NAMESPACE) -> DeviceBinding:
        def check() -> DeviceBinding | None:
            binding = self._api.get("devicebindings", pod, namespace)
            if binding and binding["status"]["phase"] == phase:
                return DeviceBinding.model_validate(binding)
            return None

        return self._wait(f"the binding of {pod} to be {phase}", check)

    def _wait_until_running(self, pod: str, namespace: str = _NAMESPACE) -> None:
        def is_running() -> bool:
            stored_pod = self._api.get("pods", pod, namespace)
            return stored_pod is not None and stored_pod["status"]["phase"] == "Running"

        self._wait_for_binding(pod, Phase.BOUND, namespace)
        self._wait(f"the pod {pod} to run", is_running)

    def _is_offering(self, node: Node, resource: str, count: int) -> bool:
        stored_node = self._api.get("nodes", node.name) or {}
        allocatable = stored_node.get("status", {}).get("allocatable", {})
        return bool(allocatable.get(resource) == str(count))

    def _is_serving_all_cards(self, node: Node) -> bool:
        inventory = self._api.get("deviceinventories", node.name) or {}
        status = inventory.get("status", {})
        healthy_count = status.get("summary", {}).get("healthy", 0)
        is_ready = is_condition_true(status, "Ready")
        return is_ready and self._is_offering(node, _RESOURCE, CARDS) and healthy_count >= CARDS

    def _clear_earlier_run(self) -> None:
        """Removes the pods and bindings of an earlier tour in the same sandbox, and brings its cards back."""
        files = [f"--filename={self._examples / name}" for name in ("pods.yaml", "pinned-pods.yaml")]
        deleted_pods = self._run_kubectl("delete", "--ignore-not-found", "--output=name", *files).split()
        for deleted in deleted_pods:
            name = deleted.removeprefix("pod/")
            self._api.delete("devicebindings", name, _NAMESPACE)
        self._run_kubectl("delete", "--namespace", _SHARING_NAMESPACE, "pods,devicebindings", "--all")
        for node in self._sandbox.nodes:
            node.reset_cards()

    def _serve_cards(self) -> None:
        self._heading(f"Each node has {CARDS} simulated cards. A profile names them and serves them to pods.")
        self._show_kubectl("apply", "-f", str(self._examples / "profile.yaml"))
        self._wait("the nodes to offer their cards", lambda: all(map(self._is_serving_all_cards, self._sandbox.nodes)))
        self._show_kubectl("get", "deviceinventories")

    def _pin_pods(self) -> None:
        self._heading("A pod can choose its card. One that asks for SIM-5 gets it; one that asks for SIM-55 waits.")
        self._show_kubectl("apply", "-f", str(self._examples / "pinned-pods.yaml"))
        self._wait_until_running("pinned")
        waiting = self._wait_for_binding("mistyped", Phase.PENDING).status
        self._show_kubectl("get", "devicebindings", "pinned", "mistyped", "-o", "wide")
        self._show(f"mistyped: {waiting.reason}: {waiting.message}")

    def _run_unpinned_pods(self) -> None:
        self._heading("Other pods take whichever cards are free. Each gets a binding, which outlasts its run.")
        self._show_kubectl("apply", "-f", str(self._examples / "pods.yaml"))
        self._wait_until_running("render")
        self._wait_until_running("train")
        self._wait_for_binding("quick", Phase.RELEASED)
        self._show_kubectl("get", "devicebindings")

    def _look_inside(self, binding: DeviceBinding, node: Node) -> None:
        device = binding.status.devices[0]
        self._heading(f"The binding of render says {device.id} on {node.name}. Inside the pod:")
        if node.real:
            self._show_kubectl("exec", "render", "--", "sh", "-c", f"echo ${_VARIABLE}; ls -l /dev/sim*")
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
            self._wait_for_binding("render", Phase.DEGRADED)
            self._wait("an Event on the pod", lambda: self._api.items("events", _NAMESPACE, fields=warnings))
            self._show_kubectl("get", "devicebindings", "render", "-o", "wide")
            self._show_kubectl("events", "--for", "pod/render", "--types", "Warning")
        finally:
            node.restore_card(index)
        self._heading("The card is back.")
        self._wait_for_binding("render", Phase.BOUND)
        self._show_kubectl("get", "devicebindings", "render")

    def _share_a_card(self) -> None:
        node = self._sandbox.nodes[0]
        gates = self._sandbox.state.options.feature_gates
        has_dra_gates = all(gates.get(gate) for gate in DRA_GATES)
        if not node.real or not has_dra_gates:
            self._heading(f"Sharing a card is left out: it needs real nodes and the gates {', '.join(DRA_GATES)}.")
            return
        self._heading(f"{node.name} gets an L4 and an H100. They are served through DRA, and shared by memory.")
        for path, minor in _SHARED_CARDS.items():
            node.add_device(path, minor)
        self._run_kubectl("label", "--overwrite", "node", node.name, "example.com/cards=shared")
        self._show_kubectl("apply", "-f", str(self._examples / "shared-cards.yaml"))
        self._wait("the cards' DeviceClass", lambda: self._api.get("deviceclasses", "shared-gpu.example.com"))
        self._wait("the cards' ResourceSlice", lambda: self._api.items("resourceslices"))
        self._wait("the namespace's account", lambda: self._api.get("serviceaccounts", "default", _SHARING_NAMESPACE))
        self._heading("Two pods choose the H100 by its model, and take 50Gi and 20Gi of it.")
        self._show_kubectl("apply", "-f", str(self._examples / "sharing-pods.yaml"))
        for pod in ("chat", "embed"):
            self._wait_until_running(pod, _SHARING_NAMESPACE)
        columns = "POD:.spec.podName,DEVICE:.status.deviceIDs,MEMORY_MIB:.status.devices[*].memoryMiB"
        self._show_kubectl("get", "devicebindings", "-n", _SHARING_NAMESPACE, "-o", f"custom-columns={columns}")
        self._show_kubectl("exec", "-n", _SHARING_NAMESPACE, "chat", "--", "sh", "-c", "env | grep DEVLEDGER")

    def _run_job(self) -> int:
        """Runs the Job anew, and returns how many of its pods failed."""

        def read_final_outcomes() -> list[str] | None:
            (job,) = self._api.items("jobs", _RESEARCH_NAMESPACE)
            bindings = self._api.items("devicebindings", _RESEARCH_NAMESPACE)
            outcomes = [binding["status"].get("outcome") for binding in bindings]
            if all(outcomes) and len(outcomes) >= job["spec"]["completions"]:
                return outcomes
            return None

        self._run_kubectl("delete", "--namespace", _RESEARCH_NAMESPACE, "jobs,pods,devicebindings", "--all")
        self._show_kubectl("apply", "-f", str(self._examples / "sweep.yaml"))
        outcomes = self._wait("the Job's pods to end", read_final_outcomes)
        return len(outcomes) - outcomes.count("Succeeded")

    def _run_job_until_enough_pods_fail(self) -> None:
        """Repeats the Job if need be. The kubelet chooses the cards, so one run may rarely meet the bad one."""
        failed_count = 0
        for _ in range(_MAX_JOB_RUNS):
            failed_count += self._run_job()
            if failed_count >= _FAILURES_NEEDED:
                return
        raise SandboxError(
            f"the Jobs' pods did not fail on {_BAD_CARD}; see `kubectl get pods -n {_RESEARCH_NAMESPACE}`"
        )

    def _find_the_bad_card(self) -> None:
        node = self._sandbox.nodes[-1]
        self._heading(f"{node.name} gets three old cards. All look healthy, but some pods of a Job fail on them.")
        for path, minor in _OLD_CARDS.items():
            node.add_device(path, minor)
        self._run_kubectl("label", "--overwrite", "node", node.name, "example.com/old-cards=true")
        self._show_kubectl("apply", "-f", str(self._examples / "old-cards.yaml"))
        self._wait("the node to offer them", lambda: self._is_offering(node, _OLD_RESOURCE, len(_OLD_CARDS)))
        self._wait("the namespace's account", lambda: self._api.get("serviceaccounts", "default", _RESEARCH_NAMESPACE))
        scope_flags = ("-n", _RESEARCH_NAMESPACE, "--since", format_time(now()))
        self._run_job_until_enough_pods_fail()
        self._show_devledger("history", *scope_flags)
        self._heading("Is it the Job, bad luck, or a card?")
        self._show_devledger("suspects", *scope_flags)
        self._heading("The Job's owner asks the same about this one Job, and is told what to do next.")
        self._show_devledger("why", "Job/sweep", "-n", _RESEARCH_NAMESPACE)
        self._heading("All of this is on a page, with a timeline for each card. This command prints its address:")
        program = self._sandbox.folder / "bin/devledger"
        self._show(shlex.join([str(program), "ui", "--kubeconfig", str(self._sandbox.kubeconfig)]))

    def run(self) -> None:
        self._clear_earlier_run()
        self._serve_cards()
        # The pinned pod comes first, so that no other has taken its card.
        self._pin_pods()
        self._run_unpinned_pods()
        binding = self._wait_for_binding("render", Phase.BOUND)
        node = self._sandbox.node(binding.spec.node_name or "")
        self._look_inside(binding, node)
        self._fail_and_recover(binding, node)
        self._share_a_card()
        self._find_the_bad_card()
