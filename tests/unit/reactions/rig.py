"""The reactions and the handlers' controller, wired as in the operator, on an API server in memory and a manual clock.

The test plays the agents, by writing inventories. Nothing waits for real time.
"""

import asyncio
from contextlib import asynccontextmanager

from devledger.api import names
from devledger.api.handler import HandlerStatus
from devledger.api.model import format_time
from devledger.api.status import InventoryStatus
from devledger.cluster import kinds
from devledger.cluster.queue import QueueMetrics, WorkQueue
from devledger.cluster.watch import Watch
from devledger.controller.bindings.digests import BindingDigests
from devledger.controller.caches import Caches
from devledger.controller.cordons.store import CordonStore
from devledger.controller.handlers.apply import HandlerController
from devledger.controller.inventories.liveness import AgentLiveness
from devledger.controller.inventories.packed import PackedInventories
from devledger.controller.node_cache import NodeCache
from devledger.controller.settings import OperatorSettings
from devledger.reactions.event import EventReaction
from devledger.reactions.evict import EvictReaction
from devledger.reactions.runner import Runner
from devledger.reactions.taint import TaintReaction
from tests.support.clock import ManualClock
from tests.support.memory_client import MemoryClient, merge_patch
from tests.unit.placement.builders import GPU, hold
from tests.unit.reactions.builders import BROKEN, gpus

HOME = names.DEFAULT_NAMESPACE
SWEEP_SECONDS = 60
_TURNS_TO_SETTLE = 150


async def settle():
    """Lets every task run until it waits for the clock. Nothing here does I/O, so turns of the loop are enough."""
    for _ in range(_TURNS_TO_SETTLE):
        await asyncio.sleep(0)


def nodes_charged(runner):
    """Returns, for each resource, the nodes that count against its budget or have a device that does."""
    nodes_by_resource = {}
    for limit, charges in runner.budget.collect_charges().items():
        nodes_by_resource.setdefault(limit.resource, set()).update(charge.node for charge in charges)
    return nodes_by_resource


class _InventoryStore:
    """Feeds the cache from a watch, as kopf does in the operator."""

    def __init__(self, inventories):
        self._inventories = inventories

    def put(self, key, obj):
        self._inventories.put(obj)

    def drop(self, key, last):
        self._inventories.drop(key, last["metadata"]["uid"])

    def keys(self):
        return self._inventories.items.keys()


class Replica:
    """One operator, which is the leader for as long as it runs."""

    def __init__(self, cluster, budget):
        client, clock, meter = cluster.client, cluster.clock, QueueMetrics()
        self._changed_nodes = WorkQueue("reconciling", meter)
        nodes = NodeCache(self._node_changed)
        inventories = PackedInventories(client, self._node_changed)
        bindings = BindingDigests((), self._node_changed)
        cordons = CordonStore(self._node_changed)
        self._caches = Caches(nodes.items, inventories, bindings, AgentLiveness(), cordons)
        reactions = [EventReaction(), TaintReaction(), EvictReaction()]
        self.runner = Runner(client, reactions, self._caches, budget, meter, clock)
        self.handlers = HandlerController(
            client, OperatorSettings(), self._caches, self.runner, self, meter, clock, cluster.find_suspects
        )
        stores = {
            kinds.NODES: nodes,
            kinds.INVENTORIES: _InventoryStore(inventories),
            kinds.BINDINGS: bindings,
            kinds.CORDONS: cordons,
        }
        self._watches = [Watch(client, kind, store, idle_timeout=90) for kind, store in stores.items()]
        self._watches += self.handlers.watches
        self._listed = asyncio.Event()

    def is_leader(self):
        return self._listed.is_set()

    def _node_changed(self, name, *_):
        self._changed_nodes.add(name)

    async def _reconcile(self, name):
        if node := await self._caches.facts(name):
            self.runner.enqueue_if_needed(node)

    async def run(self):
        async with asyncio.TaskGroup() as tasks:
            for watch in self._watches:
                tasks.create_task(watch.run())
            for watch in self._watches:
                await watch.synced_or_forbidden.wait()
            self._listed.set()
            tasks.create_task(self._changed_nodes.run(self._reconcile, self._listed.wait))
            tasks.create_task(self.runner.run(self._listed.wait))
            tasks.create_task(self.handlers.run(self._listed.wait, SWEEP_SECONDS))

    async def sweep(self):
        self.runner.requeue_unfinished()
        await settle()

    def metrics(self, name):
        """Returns the values of one of the handlers' metrics, by the values of their labels."""
        samples = [sample for family in self.handlers.metrics() for sample in family.samples]
        return {tuple(sample.labels.values()): sample.value for sample in samples if sample.name == name}


class Cluster:
    def __init__(self):
        self.clock = ManualClock()
        self.client = MemoryClient(self.clock)
        self.ranking = []
        """The suspects that the operator's child would print, or its error."""
        self.ranking_count = 0

    async def find_suspects(self):
        self.ranking_count += 1
        if isinstance(self.ranking, Exception):
            raise self.ranking
        return self.ranking

    @asynccontextmanager
    async def operator(self, budget="100%"):
        """Runs a new leader, which knows only what is stored."""
        replica = Replica(self, budget)
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(replica.run())
            await settle()
            yield replica
            task.cancel()

    async def pass_time(self, seconds, step=None):
        """Moves the clock in one jump, or in steps for work that sets one timer after another."""
        await settle()
        end = self.clock.monotonic() + seconds
        while self.clock.monotonic() < end:
            self.clock.advance(min(step or seconds, end - self.clock.monotonic()))
            await settle()

    def edit(self, kind, name, patch, namespace=None):
        self.client.put(kind, merge_patch(self.client.stored(kind, name, namespace), patch))

    def add_node(self, name, taints=(), **status):
        """Adds a node whose agent reports two healthy GPUs."""
        self.client.put(kinds.NODES, {"metadata": {"name": name}, "spec": {"taints": list(taints)}})
        status = {"fingerprint": "3f9a", "devices": gpus(), **status}
        self.client.put(kinds.INVENTORIES, {"metadata": {"name": name}, "status": status})

    def add_holder(self, node, pod):
        """Adds a pod that holds SIM-0, with its binding."""
        metadata = {"name": pod, "namespace": "default"}
        self.client.put(kinds.PODS, {"metadata": metadata | {"uid": pod}})
        binding = {"metadata": metadata, "spec": {"podName": pod, "podUID": pod, "nodeName": node}, "status": {}}
        self.client.put(kinds.BINDINGS, binding)
        self.edit(kinds.INVENTORIES, node, {"status": {"assignments": [hold("SIM-0", pod=pod)]}})

    async def break_card(self, node):
        await self._report(node, "DeviceUnhealthy", gpus(changed={0: BROKEN}), "DeviceUnhealthy")

    async def mend_card(self, node):
        await self._report(node, "DeviceRecovered", gpus(), None)

    async def _report(self, node, change_type, devices, degraded_reason):
        status = self.client.stored(kinds.INVENTORIES, node)["status"]
        changes = status.get("changes", [])
        change = {
            "sequence": len(changes) + 1,
            "time": format_time(self.clock.now()),
            "type": change_type,
            "device": "SIM-0",
            "resource": GPU,
            "message": f"news of SIM-0 on {node}",
        }
        holds = [merge_patch(held, {"reason": degraded_reason}) for held in status.get("assignments", [])]
        patch = {"devices": devices, "changes": [*changes, change], "assignments": holds}
        self.edit(kinds.INVENTORIES, node, {"status": patch})
        await settle()

    def status_of(self, node):
        return InventoryStatus.model_validate(self.client.stored(kinds.INVENTORIES, node)["status"])

    def taint_keys(self, node):
        return [taint["key"] for taint in self.client.stored(kinds.NODES, node)["spec"]["taints"]]

    def pod_names(self):
        return [pod["metadata"]["name"] for pod in self.client.every(kinds.PODS)]

    def events(self, reason):
        return [event for event in self.client.every(kinds.EVENTS) if event["reason"] == reason]

    async def add_handler(self, name="look", **spec):
        self.client.put(kinds.HANDLERS, {"metadata": {"name": name, "namespace": HOME}, "spec": spec})
        await self.pass_time(1)

    def handler_status(self, name="look"):
        return HandlerStatus.model_validate(self.client.stored(kinds.HANDLERS, name, HOME)["status"])
