"""The operator's pin machinery, wired to an API server in memory and a clock that the test moves.

The test plays the user, the agents and the Kubernetes scheduler.
"""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager

from devledger.api import names
from devledger.cluster.kinds import BINDINGS, CLAIMS, INVENTORIES, NODES, PODS
from devledger.cluster.queue import QueueMetrics
from devledger.cluster.watch import Watch
from devledger.controller.bindings.apply import BindingWriter
from devledger.controller.bindings.digests import BindingDigests
from devledger.controller.caches import Caches
from devledger.controller.garbage_collector import GarbageCollector
from devledger.controller.inventories.liveness import AgentLiveness
from devledger.controller.inventories.packed import PackedInventories
from devledger.controller.node_cache import NodeCache
from devledger.controller.pins.claims import ClaimWriter
from devledger.controller.pins.keeper import Keeper
from devledger.controller.pins.pin_scheduler import PinScheduler
from devledger.controller.pins.pods import PinnedPods
from devledger.controller.pins.views import NodeViewCache
from devledger.controller.pins.webhook import Webhook
from devledger.controller.settings import OperatorSettings
from tests.support.clock import ManualClock
from tests.support.memory_client import MemoryClient, merge_patch
from tests.unit.placement.builders import GPU, cards, inventory

NAMESPACE = "default"
SWEEP_SECONDS = 300
_IDLE_TIMEOUT = 90
_LOOP_TURNS_TO_SETTLE = 300


def manifest(name="pod", devices=1, *, cpu=None, spec=None, **pins):
    """Returns a pod as its author would write it. Each of `pins` is an annotation of devledger's."""
    resources = {"limits": {GPU: str(devices)}}
    if cpu:
        resources["requests"] = {"cpu": cpu}
    annotations = {f"devledger.io/{key}": value for key, value in pins.items()}
    return {
        "metadata": {"name": name, "namespace": NAMESPACE, "annotations": annotations},
        "spec": {"containers": [{"name": "main", "resources": resources}], **(spec or {})},
    }


class _InlineExecutor(ThreadPoolExecutor):
    """Runs the work of `asyncio.to_thread` at once, so that a test need not wait for a thread."""

    def submit(self, function, /, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


class PinCluster:
    def __init__(self):
        self.clock = ManualClock()
        self.client = MemoryClient(self.clock)
        self.listed = asyncio.Event()
        self.listed.set()
        self.leading = asyncio.Event()
        self.leading.set()
        self._build_operator()

    def _build_operator(self):
        self._pods = PinnedPods(self.client, _IDLE_TIMEOUT)
        self._inventories = PackedInventories(self.client, self._on_inventory_changed)
        options = OperatorSettings(namespace=names.DEFAULT_NAMESPACE)
        self._keeper = Keeper(self.client, options, self._inventories, self._pods, QueueMetrics(), self.clock)
        digests = BindingDigests([], lambda _: self._pods.notify_change())
        nodes = NodeCache(lambda *_: self._pods.notify_change())
        self._node_watch = Watch(self.client, NODES, nodes, idle_timeout=_IDLE_TIMEOUT)
        caches = Caches(nodes.items, self._inventories, digests, AgentLiveness())
        collector = GarbageCollector()
        views = NodeViewCache(caches, collector)
        self.webhook = Webhook(self.client, self._inventories, views, self.listed)
        self._binding_watch = Watch(self.client, BINDINGS, digests, idle_timeout=_IDLE_TIMEOUT)
        bindings = BindingWriter(self.client, digests)
        claims = ClaimWriter(self.client, SWEEP_SECONDS, self.clock)
        self._scheduler = PinScheduler(
            self.client, caches, views, self._pods, self._keeper, bindings, claims, collector, self.clock
        )
        for stored in self.client.every(INVENTORIES):
            self._inventories.put(stored)

    def _on_inventory_changed(self, node, _urgent):
        self._pods.notify_change()
        self._keeper.notify_inventory_change(node)

    @asynccontextmanager
    async def running(self):
        asyncio.get_running_loop().set_default_executor(_InlineExecutor())
        self._start_operator()
        try:
            yield self
        finally:
            await self._stop_operator()

    def _start_operator(self):
        loops = [
            self._pods.watch.run(),
            self._binding_watch.run(),
            self._node_watch.run(),
            *(watch.run() for watch in self._keeper.watches),
            self._keeper.run(self.leading.wait),
            self._scheduler.run(self.leading.wait, SWEEP_SECONDS),
        ]
        self._tasks = [asyncio.create_task(loop) for loop in loops]

    async def _stop_operator(self):
        for task in self._tasks:
            task.cancel()
        for outcome in await asyncio.gather(*self._tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    async def restart_operator(self):
        await self._stop_operator()
        self._build_operator()
        self._start_operator()
        await self.settle()

    async def settle(self):
        """Lets the operator do all that it can without time passing."""
        for _ in range(_LOOP_TURNS_TO_SETTLE):
            await asyncio.sleep(0)

    async def pass_time(self, seconds):
        self.clock.advance(seconds)
        await self.settle()

    # What others do in the cluster.

    async def add_node(self, name="node-1", *, devices=2, cpu="4", **inventory_fields):
        """`devices` is a number of cards, or their rows."""
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        self.client.put(NODES, {"metadata": metadata, "status": {"allocatable": {"cpu": cpu}}})
        await self.report_devices(name, devices, **inventory_fields)

    async def report_devices(self, name, devices, **inventory_fields):
        rows = cards(devices) if isinstance(devices, int) else devices
        status = inventory(name, rows, **inventory_fields).status.to_json()
        self._inventories.put(self.client.put(INVENTORIES, {"metadata": {"name": name}, "status": status}))
        await self.settle()

    async def report_holds(self, node, *holds):
        """Replaces the node's assignments, as its agent would."""
        changed = merge_patch(self.client.stored(INVENTORIES, node), {"status": {"assignments": list(holds)}})
        self._inventories.put(self.client.put(INVENTORIES, changed))
        await self.settle()

    async def create_pod(self, pod, phase="Pending"):
        """Passes the pod through the webhook and stores it. Its UID is its name."""
        admitted, _ = await self.webhook.admit(pod)
        added = {"metadata": {"uid": pod["metadata"]["name"]}, "status": {"phase": phase}}
        self.client.put(PODS, merge_patch(admitted, added))
        await self.settle()

    async def change_pod(self, name, patch):
        self.client.put(PODS, merge_patch(self.pod(name), patch))
        await self.settle()

    async def announce_deletion(self, name):
        """Calls the webhook as the API server does before it deletes a pod."""
        await self._keeper.prepare_for_deletion(self.client, self.pod(name))
        await self.settle()

    async def delete_pod(self, name):
        self.client.remove(PODS, name, NAMESPACE)
        await self.settle()

    # What a user can see.

    def pod(self, name="pod"):
        return self.client.stored(PODS, name, NAMESPACE)

    def is_gated(self, name="pod"):
        return {"name": names.SCHEDULING_GATE} in self.pod(name)["spec"]["schedulingGates"]

    def node_sent_to(self, name="pod"):
        """Returns the node that the pod's affinity demands, or None while the pod is gated."""
        if self.is_gated(name):
            return None
        affinity = self.pod(name)["spec"]["affinity"]["nodeAffinity"]
        (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
        (requirement,) = term["matchFields"]
        assert requirement["operator"] == "In"
        return requirement["values"][0]

    def nominated_node(self, name="pod"):
        return self.pod(name)["status"].get("nominatedNodeName")

    def reserved(self, node="node-1"):
        """Returns the device IDs that the node's inventory reserves, by pod."""
        reservations = self.client.stored(INVENTORIES, node)["status"].get("reservations", [])
        return {reservation["podUID"]: reservation["ids"] for reservation in reservations}

    def why_pending(self, name="pod"):
        """Returns the reason and the message of the pod's binding, or None if it has no binding."""
        binding = self.client.stored(BINDINGS, name, NAMESPACE)
        if binding is None:
            return None
        assert binding["status"]["phase"] == "Pending"
        return f"{binding['status']['reason']}: {binding['status']['message']}"

    def claim(self, name="pod"):
        """Returns the ResourceClaim that the pod names, or None if it does not exist."""
        (reference,) = self.pod(name)["spec"]["resourceClaims"]
        return self.client.stored(CLAIMS, reference["resourceClaimName"], NAMESPACE)
