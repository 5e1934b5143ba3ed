"""The demo, which tells the story of one card in a running sandbox. `Demo.run` lists the chapters."""

import json
import shlex
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from devledger.api.kinds import DeviceBinding, DeviceInventory, Phase
from devledger.api.model import Json, format_time, now
from devledger.api.status import ChangeType, Device
from devledger.history.why.case import Verdict
from devledger.sandbox import hardware
from devledger.sandbox.cluster import Sandbox
from devledger.sandbox.demo_terminal import Terminal
from devledger.sandbox.errors import SandboxError
from devledger.sandbox.nodes import CARDS, Node, is_condition_true
from devledger.sandbox.waiting import wait_for

T = TypeVar("T")

# These names are those of the files in examples/.
_RESOURCE = "example.com/sim-gpu"
_VARIABLE = "SIM_VISIBLE_DEVICES"
_JOB = "finetune"
_JOB_NAMESPACE = "vision"
_SWEEP_NAMESPACE = "research"
_TEST = "gpu-burn"

_PAGE_FILE = "demo.html"
_WAIT_SECONDS = 60


class _Card(NamedTuple):
    """The card that the story is about."""

    node: Node
    id: str
    path: str
    pod: str
    """The Job's first pod, under which the card fails."""

    @property
    def name(self) -> str:
        return f"{self.node.name}/{self.id}"


class Demo:
    def __init__(self, sandbox: Sandbox, heading: Callable[[str], None], show: Callable[[str], None]) -> None:
        """`heading` prints the narration, and `show` prints commands and their output."""
        self._sandbox = sandbox
        self._api = sandbox.api
        self._heading = heading
        self._terminal = Terminal(sandbox, show)

    def run(self) -> None:
        self._clear_earlier_run()
        started_at = format_time(now())
        self._start_pods()
        card = self._show_which_card()
        self._show_why_it_failed(card)
        self._keep_it_out(card)
        self._test_it(card)
        self._show_the_cost(started_at)
        self._leave_a_page()

    def _clear_earlier_run(self) -> None:
        """Removes what an earlier demo has left in the same sandbox, also one that was interrupted."""
        run_kubectl = self._terminal.run_kubectl
        pinned_pods = self._terminal.find_example("pinned-pods.yaml")
        for deleted in run_kubectl("delete", "--ignore-not-found", "--output=name", "-f", pinned_pods).split():
            self._api.delete("devicebindings", deleted.removeprefix("pod/"), "default")
        for namespace in (_JOB_NAMESPACE, _SWEEP_NAMESPACE):
            run_kubectl("delete", "--namespace", namespace, "jobs,pods,devicebindings", "--all")
        run_kubectl("delete", "devicecordons", "--all")
        for node in self._sandbox.nodes:
            node.reset_cards()

    def _start_pods(self) -> None:
        self._heading(f"Each node has {CARDS} simulated cards. A profile serves them, as a vendor's plugin would.")
        self._apply("profile.yaml")
        self._wait("the nodes to offer their cards", lambda: all(map(self._is_serving_all_cards, self._sandbox.nodes)))
        self._heading("One pod asks for SIM-5, one mistypes that, and two teams' Jobs take whichever cards are free.")
        self._apply("pinned-pods.yaml")
        self._wait_until_running("pinned", "default")  # It comes first, so that no other pod has taken its card.
        self._apply("finetune.yaml", "sweep.yaml")

    def _show_which_card(self) -> _Card:
        binding = self._wait_for_attempt(Phase.BOUND)
        self._wait_until_running(binding.spec.pod_name, _JOB_NAMESPACE)
        device = binding.status.devices[0]
        node = self._sandbox.node(binding.spec.node_name or "")
        card = _Card(node, device.id, device.paths[0], binding.spec.pod_name)

        self._heading("1. Which card? Kubernetes says that each pod has one GPU. Its binding says which.")
        self._terminal.show_kubectl("get", "devicebindings", "-A")
        self._heading(f"The binding of {card.pod} says {card.id} on {node.name}. Inside the pod:")
        self._look_inside(card)
        return card

    def _look_inside(self, card: _Card) -> None:
        node = card.node
        if node.real:
            script = f"echo ${_VARIABLE}; ls -l /dev/sim*"
            self._terminal.show_kubectl("exec", "-n", _JOB_NAMESPACE, card.pod, "--", "sh", "-c", script)
            self._terminal.show(f"On {node.name}, {card.path} is device {node.device_number(card.path)}.")
            return
        inside = node.inside(self._api.get("pods", card.pod, _JOB_NAMESPACE) or {}, "main")
        if inside is None:
            raise SandboxError(f"{node.name} has no record of the pod {card.pod}; see {node.kubelet.log_path}")
        self._terminal.show("(No container runs on a simulated node. This is what one would have been given.)")
        self._terminal.show("\n".join([f"{_VARIABLE}={inside.env[_VARIABLE]}", *sorted(inside.devices)]))

    def _show_why_it_failed(self, card: _Card) -> None:
        self._heading("2. Why did it fail? The card gets a memory error, and the Job's owner sees only a dead pod.")
        self._terminal.show_sandbox("fail", card.name)
        self._wait_for_attempt(Phase.RELEASED)
        question = ("why", f"Job/{_JOB}", "-n", _JOB_NAMESPACE)
        self._wait("the history to have the failure", lambda: self._ask(*question)["verdict"] == Verdict.HARDWARE)
        self._terminal.show_devledger(*question)

    def _keep_it_out(self, card: _Card) -> None:
        self._heading("3. Keep it out. The node's other cards stay in service, and the Job retries on another card.")
        self._terminal.show_devledger("cordon", card.name, "--reason", f"Xid {hardware.MEMORY_ERROR_XID}")
        self._wait_for_attempt(Phase.BOUND)
        self._terminal.show_kubectl("get", "devicebindings", "-n", _JOB_NAMESPACE)
        self._terminal.show_devledger("devices", "--node", card.node.name)

    def _test_it(self, card: _Card) -> None:
        self._heading("4. Test it. The card is reseated, and returns to service only if a test passes on it.")
        self._terminal.show_sandbox("pull", card.name)
        self._wait("the node to miss the card", lambda: self._read_row(card).missing_since)
        self._terminal.show_sandbox("plug", card.name)
        self._apply(f"{_TEST}.yaml")
        self._terminal.show_devledger("uncordon", card.name, "--after-test", _TEST)
        self._wait("the history to have the end of the cordon", lambda: self._is_uncordon_recorded(card))
        self._heading("The card's story stays with it.")
        self._terminal.show_devledger("describe", card.name)

    def _show_the_cost(self, started_at: str) -> None:
        self._heading("5. What did it all cost? The test is billed to nobody.")
        prices = self._terminal.find_example("prices.yaml")
        grouping = ("--by", "namespace,model")
        self._terminal.show_devledger("usage", "-A", "--since", started_at, *grouping, "--prices", prices)

    def _leave_a_page(self) -> None:
        page = self._sandbox.folder / _PAGE_FILE
        prices = ("--prices", self._terminal.find_example("prices.yaml"))
        self._terminal.run_devledger("ui", *prices, "--export", str(page))
        self._heading("All of this is on a page. Open this copy in a browser:")
        self._terminal.show(page.as_uri())
        self._heading("Or serve the live page. This command prints its address:")
        program = self._sandbox.folder / "bin/devledger"
        self._terminal.show(shlex.join([str(program), "ui", "--kubeconfig", str(self._sandbox.kubeconfig), *prices]))

    def _apply(self, *examples: str) -> None:
        flags = []
        for name in examples:
            flags += ["-f", self._terminal.find_example(name)]
        self._terminal.show_kubectl("apply", *flags)

    def _wait(self, what: str, check: Callable[[], T | None]) -> T:
        return wait_for(what, check, _WAIT_SECONDS, lambda: f"the logs are in {self._sandbox.folder / 'logs'}")

    def _wait_for_attempt(self, phase: Phase) -> DeviceBinding:
        """Waits until a pod of the Job has a binding in this phase, and returns that binding."""

        def find_binding() -> DeviceBinding | None:
            for binding in self._api.items("devicebindings", _JOB_NAMESPACE):
                if binding["status"]["phase"] == phase:
                    return DeviceBinding.model_validate(binding)
            return None

        return self._wait(f"a binding of the Job {_JOB} to be {phase}", find_binding)

    def _wait_until_running(self, pod: str, namespace: str) -> None:
        def is_running() -> bool:
            stored_pod = self._api.get("pods", pod, namespace)
            return stored_pod is not None and stored_pod["status"]["phase"] == "Running"

        self._wait(f"the pod {pod} to run", is_running)

    def _ask(self, *arguments: str) -> Json:
        answer: Json = json.loads(self._terminal.run_devledger(*arguments, "-o", "json", with_stderr=False))
        return answer

    def _is_uncordon_recorded(self, card: _Card) -> bool:
        events = self._ask("describe", card.name)["events"]
        return bool(events[-1]["type"] == ChangeType.UNCORDONED)

    def _read_row(self, card: _Card) -> Device:
        inventory = DeviceInventory.model_validate(self._api.get("deviceinventories", card.node.name))
        for row in inventory.status.devices:
            if row.id == card.id:
                return row
        raise SandboxError(f"the inventory of {card.node.name} does not list {card.id}")

    def _is_serving_all_cards(self, node: Node) -> bool:
        status = (self._api.get("deviceinventories", node.name) or {}).get("status", {})
        healthy_count = status.get("summary", {}).get("healthy", 0)
        allocatable = (self._api.get("nodes", node.name) or {}).get("status", {}).get("allocatable", {})
        is_offering = allocatable.get(_RESOURCE) == str(CARDS)
        return is_condition_true(status, "Ready") and is_offering and healthy_count >= CARDS
