"""One node with 8 stand-in GPUs that devledger serves, shared by the scenarios that need a real kubelet."""

import asyncio
import shutil
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from benchmarks import bare, objects
from benchmarks.bare import Json
from benchmarks.figures import progress
from benchmarks.sightings import Sightings, until
from benchmarks.stage import WITH_DRA, Stage, staged
from benchmarks.usage import Writes
from devledger.api import names
from devledger.sandbox import installation
from devledger.sandbox.nodes import Node
from devledger.sandbox.options import Options
from tests.support.nvml import Nvml

_REPLICAS = 32
_FIRST_MINOR = 200
_QUIET_SECONDS = 0.6  # With few devices, the agent holds a write back for less than that.
_PATIENCE = 50


def install_gpus(node: Node) -> list[str]:
    """Returns their UUIDs."""
    nvml = Nvml(node.path("/"), gpus=objects.GPUS_A_NODE)  # type: ignore[no-untyped-call]
    files = ["nvidiactl", "nvidia-uvm", *(f"nvidia{gpu['minor']}" for gpu in nvml.gpus)]
    for minor, name in enumerate(files, _FIRST_MINOR):
        node.add_device(f"/dev/{name}", minor)
    return [gpu["uuid"] for gpu in nvml.gpus]


async def wait_for_allocatable(stage: Stage, node: Node, resource: str, count: int) -> None:
    def offered() -> bool:
        found = stage.sandbox.api.get("nodes", node.name) or {}
        return bool(found["status"]["allocatable"].get(resource) == str(count))

    await until(f"{node.name} to offer {count} of {resource}", offered)


@dataclass
class GpuNode:
    stage: Stage
    node: Node
    uuids: Sequence[str]
    pods: Sightings = field(default_factory=Sightings)
    bindings: Sightings = field(default_factory=Sightings)
    running: list[str] = field(default_factory=list)
    """The pods that have been started, and stay."""

    async def start_agent(self, *, in_pod: bool) -> None:
        """Only a real node has a /run of its own, in which a pod's service account can lie."""
        sandbox, node = self.stage.sandbox, self.node
        if in_pod and node.real:
            account = node.path("/run/secrets/kubernetes.io/serviceaccount")
            account.mkdir(parents=True, exist_ok=True)
            (account / "token").write_text(self.stage.token("devledger-agent", node.name))
            shutil.copy(sandbox.authority, account / "ca.crt")
            flags = [f"--node-name={node.name}", f"--listen={node.agent.url.removeprefix('http://')}"]
            port = str(sandbox.state.ports["api-server"])
            env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": port, "HOME": str(node.folder)}
            node.agent.launch(node.launch([sys.executable, "-m", "devledger", "agent", *flags], env, host_network=True))
        else:
            installation.start_agent(sandbox.state, sandbox.api, node)
        await until("the agent to be ready", lambda: node.agent.fetch("/readyz")[0] == 200)

    def serve(self, profile: str, resource: Json) -> None:
        kind = {"apiVersion": names.API_VERSION, "kind": "DeviceProfile"}
        self.stage.sandbox.api.create(kind | {"metadata": {"name": profile}, "spec": {"resources": [resource]}})

    async def quiet(self) -> None:
        for _ in range(_PATIENCE):
            writes = Writes(self.stage.sandbox)
            await asyncio.sleep(_QUIET_SECONDS)
            if not writes.but_leases():
                return
        raise bare.BenchmarkError("the agent or the operator does not stop writing")

    async def create(self, pods: Sequence[str], command: str = "sleep inf") -> None:
        """All at once, and through the scheduler."""
        await bare.for_each(
            pods, lambda name: self.stage.admin.send("POST", bare.PODS, objects.pod(name, None, command))
        )

    async def fill(self, count: int) -> None:
        """Starts pods that each hold a share of a GPU, until that many run."""
        added = [f"steady-{number}" for number in range(len(self.running), count)]
        progress(f"starting {len(added)} pods")
        await self.create(added)
        self.running += [await self._running_or_replaced(name) for name in added]
        await self.bindings.of_all(self.running, "Bound")
        await self.wait_until_verified(self.running)

    async def wait_until_verified(self, pods: Sequence[str]) -> None:
        """That is the last write for a pod's start. A simulated node has no containers to look into."""

        def all_are_verified() -> bool:
            bindings = self.stage.sandbox.api.items("devicebindings", bare.NAMESPACE)
            verified = {binding["metadata"]["name"] for binding in bindings if binding["status"].get("verified")}
            return verified.issuperset(pods)

        if self.node.real:
            await until("the bindings to be verified", all_are_verified, pause=0.25)

    async def _running_or_replaced(self, name: str) -> str:
        """Under DRA the scheduler of 1.34 may overfill a card in a burst."""
        await until(
            f"{name} to run", lambda: (name, "Running") in self.pods.at or (name, "Degraded") in self.bindings.at
        )
        if (name, "Running") in self.pods.at:
            return name
        binding = self.stage.sandbox.api.get("devicebindings", name, bare.NAMESPACE) or {}
        progress(f"replacing {name}: {binding['status'].get('message')}")
        self.stage.sandbox.api.delete("pods", name, bare.NAMESPACE)
        await self.create([replacement := f"{name}-again"])
        return await self._running_or_replaced(replacement)


@asynccontextmanager
async def gpu_node(*, via_dra: bool = False, replicas: int = _REPLICAS) -> AsyncIterator[GpuNode]:
    options = Options(nodes=1, kind="real", feature_gates=WITH_DRA) if via_dra else Options(nodes=1)
    async with staged(options) as stage:
        shared = GpuNode(stage, node := stage.sandbox.nodes[0], install_gpus(node))
        progress(f"the node is {stage.sandbox.kind}: {stage.sandbox.state.why}")
        gpus = {"name": objects.GPU, "groups": [{"nvml": {}, "count": replicas}]}
        shared.serve("gpus", gpus | ({"via": "DRA"} if via_dra else {}))
        await asyncio.gather(stage.start_operator(), shared.start_agent(in_pod=True))
        if via_dra:
            for kind in ("resourceslices", "deviceclasses"):
                await until(kind, partial(stage.sandbox.api.items, kind))
        else:
            await wait_for_allocatable(stage, shared.node, objects.GPU, objects.GPUS_A_NODE * replicas)
        async with (
            stage.admin.watching(bare.PODS, shared.pods.on_event),
            stage.admin.watching(bare.BINDINGS, shared.bindings.on_event),
        ):
            yield shared
