"""The operator's loops on an API server in memory, with a manual clock. The test plays the agents and the users."""

import asyncio
from contextlib import suppress
from functools import partial

from devledger.api import names
from devledger.cluster import kinds
from devledger.cluster.queue import QueueMetrics, WorkQueue
from devledger.cluster.watch import Watch
from devledger.controller.bindings.apply import BindingWriter
from devledger.controller.bindings.digests import NO_NODE, BindingDigests
from devledger.controller.bindings.per_node import NodeBindings
from devledger.controller.caches import Caches
from devledger.controller.cordons.apply import CordonWriter
from devledger.controller.cordons.store import CordonStore
from devledger.controller.device_classes import DeviceClasses
from devledger.controller.garbage_collector import GarbageCollector
from devledger.controller.inventories.apply import InventoryWriter
from devledger.controller.inventories.histories import Histories
from devledger.controller.inventories.leases import LeaseReader
from devledger.controller.inventories.liveness import AgentLiveness
from devledger.controller.inventories.packed import PackedInventories
from devledger.controller.kopf_app import KopfApp
from devledger.controller.leader import Leadership
from devledger.controller.node_cache import NodeCache
from devledger.controller.profiles.apply import ProfileStatusWriter
from devledger.controller.reconciler import NodeReconciler
from devledger.controller.settings import OperatorSettings
from devledger.controller.sweep import Sweep
from devledger.reactions.runner import Runner
from tests.support.clock import ManualClock, settle
from tests.support.memory_client import MemoryClient, merge_patch
from tests.unit.placement.builders import GPU, cards

NODE = "node-1"
SWEEP_SECONDS = 60
LEASE_SECONDS = 180


class _InventoryFeed:
    """Passes the events of a watch to the cache, as kopf's handler does. While `deaf`, it loses them."""

    def __init__(self, inventories):
        self.deaf = False
        self._inventories = inventories

    def put(self, key, obj):
        if not self.deaf:
            self._inventories.put(obj)

    def drop(self, key, last):
        if not self.deaf:
            self._inventories.drop(key, last["metadata"]["uid"])

    def keys(self):
        return ()


class Replica:
    """One operator, wired as in `controller/main.py`, but without kopf's watch, the pins and the reactions."""

    def __init__(self, client, clock, **settings):
        options = OperatorSettings(sweep_period=SWEEP_SECONDS, **settings)
        meter, collector = QueueMetrics(), GarbageCollector()
        self.waiting_pod_uids = set()
        self.leadership = Leadership(client, options.namespace, options.identity, clock)
        self.queue = WorkQueue("reconciling", meter)
        fenced = client.fenced(self.leadership.is_leader)
        queue_in_background = partial(self.queue.add, urgent=False)

        nodes = NodeCache(self._on_node_changed)
        digests = BindingDigests(options.copy_label, self._queue_node)
        inventories = PackedInventories(fenced, self._queue_node)
        cordons = CordonStore(self._queue_node)
        self.caches = caches = Caches(nodes.items, inventories, digests, AgentLiveness(), cordons)
        self.inventory_feed = _InventoryFeed(inventories)
        stores = {
            kinds.NODES: nodes,
            kinds.BINDINGS: digests,
            kinds.CORDONS: cordons,
            kinds.INVENTORIES: self.inventory_feed,
        }
        self._watches = [Watch(client, kind, store, idle_timeout=60) for kind, store in stores.items()]

        self.binding_writer = BindingWriter(fenced, digests, clock)
        self._bindings = NodeBindings(fenced, options, caches, self.binding_writer, self.waiting_pod_uids, meter, clock)
        self._leases = LeaseReader(client, options.namespace, caches, queue_in_background, clock)
        histories = Histories(fenced, caches, queue_in_background, clock)
        inventory_writer = InventoryWriter(fenced, caches, self._leases, histories, options.pins, clock)
        reactions = Runner(fenced, [], caches, options.disruption_budget, meter)
        self.reconciler = NodeReconciler(caches, self._bindings, inventory_writer, reactions)
        kopf = KopfApp(OperatorSettings(), client, inventories, None, None, None, clock)
        self._sweep = Sweep(
            caches, kopf, self._leases, histories, self.reconciler, self.queue, self.leadership, collector, clock
        )
        self._cordons = CordonWriter(fenced, options, caches, meter, clock)
        self._profiles = ProfileStatusWriter(fenced, caches, 60, clock)
        self._device_classes = DeviceClasses(fenced, inventories, clock)

    def _on_node_changed(self, name, old, new):
        self._profiles.request_reconcile()
        self._queue_node(name)

    def _queue_node(self, name, urgent=True):
        self._cordons.queue_node(name)
        if name != NO_NODE:
            self.queue.add(name, urgent=urgent)

    async def run(self):
        wait_for_leadership = self.leadership.wait_until_leader
        async with asyncio.TaskGroup() as tasks:
            for watch in self._watches:
                tasks.create_task(watch.run())
            for watch in self._watches:
                await watch.synced.wait()
            await self._sweep.load_caches()
            tasks.create_task(self.leadership.run())
            tasks.create_task(self._sweep.run(SWEEP_SECONDS))
            tasks.create_task(self._leases.run())
            tasks.create_task(self.queue.run(self.reconciler.reconcile, wait_for_leadership))
            tasks.create_task(self._bindings.run(wait_for_leadership))
            tasks.create_task(self._cordons.run(wait_for_leadership))
            tasks.create_task(self._profiles.run(wait_for_leadership))
            tasks.create_task(self._device_classes.run(wait_for_leadership, SWEEP_SECONDS))


class World:
    def __init__(self):
        self.clock = ManualClock()
        self.api = MemoryClient(self.clock)
        self.running_agents = set()
        """The nodes whose agents renew their Leases."""
        self._tasks = {}

    def spawn(self, runner):
        """Runs anything that has a `run` method, until `stop` or the end of the test."""
        self._tasks[runner] = asyncio.create_task(runner.run())
        return runner

    async def start(self, runner):
        """Spawns the runner, and returns once it has done all that it can do without time passing."""
        self.spawn(runner)
        await settle()
        return runner

    async def start_operator(self, identity="operator-0", **settings):
        return await self.start(Replica(self.api, self.clock, identity=identity, **settings))

    async def stop(self, runner):
        """Also raises whatever has ended the runner early."""
        task = self._tasks.pop(runner)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def close(self):
        for runner in list(self._tasks):
            await self.stop(runner)

    async def run_for(self, seconds):
        """Lets time pass, in which the running agents renew their Leases once a minute."""
        await settle()
        while seconds > 0:
            for node in self.running_agents:
                self.renew_lease(node)
            await self.clock.run_for(min(seconds, 60))
            seconds -= 60

    def take_writes(self):
        """Returns the operator's writes since the last call, like `patch pods/train`, except those of its Lease."""
        writes = [f"{write.verb} {write.plural}/{write.name}" for write in self.api.writes if write.plural != "leases"]
        self.api.writes.clear()
        return writes

    def edit(self, kind, name, patch, namespace=None):
        """Changes an object as somebody other than the operator, or creates it."""
        metadata = {"name": name, "namespace": namespace} if namespace else {"name": name}
        stored = self.api.stored(kind, name, namespace) or {"metadata": metadata}
        return self.api.put(kind, merge_patch(stored, patch))

    def add_node(self, name=NODE, **status):
        """Adds a Node whose agent runs, and has reported two healthy devices and these further fields."""
        self.edit(kinds.NODES, name, {})
        served = {"devices": cards(2), "resources": [{"name": GPU, "servedBy": "Devledger"}]}
        self.edit(kinds.INVENTORIES, name, {"status": {"fingerprint": "f", "observedGeneration": 1} | served | status})
        self.running_agents.add(name)
        self.renew_lease(name)

    async def report(self, node=NODE, **status):
        """Changes fields of the agent's report, and lets the operator react."""
        self.edit(kinds.INVENTORIES, node, {"status": status})
        await settle()

    def renew_lease(self, node=NODE, **metadata):
        spec = {"renewTime": self.clock.precise_now().isoformat(), "leaseDurationSeconds": LEASE_SECONDS}
        patch = {"metadata": metadata, "spec": spec}
        self.edit(kinds.LEASES, names.AGENT_LEASE_PREFIX + node, patch, names.DEFAULT_NAMESPACE)

    def add_pod(self, name="holder", node=NODE, **metadata):
        """Adds a running pod. By default its UID is its name, as in the assignments that `hold` builds."""
        pod = {"metadata": {"uid": name} | metadata, "spec": {"nodeName": node}, "status": {"phase": "Running"}}
        self.edit(kinds.PODS, name, pod, "default")

    def binding(self, pod="holder"):
        return self.api.stored(kinds.BINDINGS, pod, "default")

    def inventory(self, node=NODE):
        return self.api.stored(kinds.INVENTORIES, node)

    def ready(self, node=NODE):
        """Returns the `Ready` condition of an inventory."""
        return self.inventory(node)["status"]["conditions"][0]

    def event_reasons(self):
        return [event["reason"] for event in self.api.every(kinds.EVENTS)]
