"""The operator's entry point, which wires its parts together.

Watches fill the caches, and each change puts the name of a node into a work queue, from which `NodeReconciler` takes
it. One task group owns every task, so the failure of any task ends the process.

Every replica watches and serves the webhook, so a standby can take over without loading anything. The parts that write
share a fenced client, which sends a write only while this replica holds the leader Lease. The one exception is the
stand-in pod that the webhook creates before a pinned workload's pod is deleted.
"""

import asyncio
import logging
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from prometheus_client.core import Metric

from devledger.api import names
from devledger.api.core import Node
from devledger.cluster import kinds
from devledger.cluster.certificate import WEBHOOK, Certificate
from devledger.cluster.client import Client, connect
from devledger.cluster.queue import QueueMetrics, WorkQueue
from devledger.cluster.watch import Watch
from devledger.controller.archive_api import ArchiveApiGuard
from devledger.controller.bindings.apply import BindingWriter
from devledger.controller.bindings.digests import NO_NODE, BindingDigests
from devledger.controller.bindings.per_node import NodeBindings
from devledger.controller.caches import Caches
from devledger.controller.cordons.apply import CordonWriter
from devledger.controller.cordons.store import CordonStore
from devledger.controller.device_classes import DeviceClasses
from devledger.controller.garbage_collector import GarbageCollector
from devledger.controller.handlers.apply import HandlerController
from devledger.controller.inventories.apply import InventoryWriter
from devledger.controller.inventories.histories import Histories
from devledger.controller.inventories.leases import LeaseReader
from devledger.controller.inventories.liveness import AgentLiveness
from devledger.controller.inventories.packed import PackedInventories
from devledger.controller.kopf_app import KopfApp
from devledger.controller.leader import Leadership
from devledger.controller.metrics import collect_fleet_metrics
from devledger.controller.node_cache import NodeCache
from devledger.controller.pins.claims import ClaimWriter
from devledger.controller.pins.keeper import Keeper
from devledger.controller.pins.pin_scheduler import PinScheduler
from devledger.controller.pins.pods import PinnedPods
from devledger.controller.pins.views import NodeViewCache
from devledger.controller.pins.webhook import Webhook
from devledger.controller.profiles.apply import ProfileStatusWriter
from devledger.controller.reconciler import NodeReconciler
from devledger.controller.settings import OperatorSettings
from devledger.controller.sweep import Sweep
from devledger.reactions.event import EventReaction
from devledger.reactions.evict import EvictReaction
from devledger.reactions.reaction import Reaction
from devledger.reactions.runner import Runner
from devledger.reactions.taint import TaintReaction
from devledger.runtime import logs, probes, process, settings
from devledger.runtime.probes import counter, gauge

log = logging.getLogger(__name__)


class Operator:
    def __init__(self, options: OperatorSettings, client: Client, scratch: Path) -> None:
        """`scratch` is a private directory for the files of the webhook's certificate."""
        self._options = options
        self._client = client
        self._caches_loaded = asyncio.Event()
        self._garbage_collector = GarbageCollector()
        self._queue_metrics = QueueMetrics()
        self._node_queue = WorkQueue[str]("reconciling", self._queue_metrics)
        self._leadership = Leadership(client, options.namespace, options.identity)
        fenced_client = client.fenced(self._leadership.is_leader)
        queue_in_background = partial(self._node_queue.add, urgent=False)

        # The caches, and the watches that fill them. kopf watches the inventories.
        nodes = NodeCache(self._on_node_changed)
        binding_digests = BindingDigests(options.copy_label, self._queue_node)
        inventories = PackedInventories(fenced_client, self._queue_node)
        cordons = CordonStore(self._queue_node)
        caches = Caches(nodes.items, inventories, binding_digests, AgentLiveness(), cordons)
        self._caches = caches
        self._pinned_pods = PinnedPods(client, options.watch_timeout)
        self._keeper = Keeper(fenced_client, options, inventories, self._pinned_pods, self._queue_metrics)
        self._leases = LeaseReader(client, options.namespace, caches, queue_in_background)
        self._watches = [
            Watch(client, kinds.NODES, nodes, idle_timeout=options.watch_timeout),
            Watch(client, kinds.BINDINGS, binding_digests, idle_timeout=options.watch_timeout),
            Watch(client, kinds.CORDONS, cordons, idle_timeout=options.watch_timeout),
        ]

        # The webhook, which kopf serves.
        views = NodeViewCache(caches, self._garbage_collector)
        webhook = Webhook(client, inventories, views, self._caches_loaded)
        self._certificate = Certificate(client, WEBHOOK, options.namespace, options.certificate_lifetime, scratch)
        on_pod_deletion = partial(self._keeper.prepare_for_deletion, client)
        self._kopf = KopfApp(options, client, inventories, self._certificate, webhook, on_pod_deletion)

        # The built-in reactions to changes of devices, and the users' own handlers.
        reactions: list[Reaction] = [EventReaction(), TaintReaction(), EvictReaction()]
        self._reactions = Runner(fenced_client, reactions, caches, options.disruption_budget, self._queue_metrics)
        self._handlers = HandlerController(
            fenced_client, options, caches, self._reactions, self._leadership, self._queue_metrics
        )
        self._watches += self._handlers.watches

        # The reconciler of a node, and the sweep that feeds it.
        binding_writer = BindingWriter(fenced_client, binding_digests)
        waiting_pod_uids = self._pinned_pods.by_uid
        self._bindings = NodeBindings(
            fenced_client, options, caches, binding_writer, waiting_pod_uids, self._queue_metrics
        )
        histories = Histories(fenced_client, caches, queue_in_background)
        inventory_writer = InventoryWriter(fenced_client, caches, self._leases, histories, options.pins)
        self._reconciler = NodeReconciler(caches, self._bindings, inventory_writer, self._reactions)
        self._sweep = Sweep(
            caches=caches,
            kopf=self._kopf,
            leases=self._leases,
            histories=histories,
            reconciler=self._reconciler,
            queue=self._node_queue,
            leadership=self._leadership,
            collector=self._garbage_collector,
        )

        # The loops that run beside the reconciler.
        self._cordons = CordonWriter(fenced_client, options, caches, self._queue_metrics)
        self._profiles = ProfileStatusWriter(fenced_client, caches, options.watch_timeout)
        self._device_classes = DeviceClasses(fenced_client, inventories)
        self._archive_api = ArchiveApiGuard(fenced_client)
        claim_writer = ClaimWriter(fenced_client, options.sweep_period)
        self._pin_scheduler = PinScheduler(
            fenced_client,
            caches,
            views,
            self._pinned_pods,
            self._keeper,
            binding_writer,
            claim_writer,
            self._garbage_collector,
        )

    def _on_node_changed(self, node_name: str, old: Node | None, _new: Node | None) -> None:
        self._profiles.request_reconcile()  # The node's labels decide which profiles match it.
        self._queue_node(node_name, urgent=old is not None)

    def _queue_node(self, node_name: str, urgent: bool = True) -> None:
        """Wakes every loop that depends on this node. What the first lists bring is never urgent."""
        self._pinned_pods.notify_change()
        self._cordons.queue_node(node_name)
        if self._options.pins:
            self._keeper.notify_inventory_change(node_name)
        if node_name != NO_NODE:
            self._node_queue.add(node_name, urgent=urgent and self._caches_loaded.is_set())

    def _check_liveness(self) -> str | None:
        """Returns why the process should be restarted, or None if it is healthy."""
        watches = list(self._watches)
        if self._options.pins:
            watches += [self._pinned_pods.watch, *self._keeper.watches]
        for watch in watches:
            if watch.is_stuck:
                return f"the watch on {watch.kind.plural} is stuck"
        if self._kopf.is_stuck:
            return f"the watch on {kinds.INVENTORIES.plural} is stuck"
        return None

    def _check_readiness(self) -> str | None:
        """Returns why this replica is not ready, or None if it is."""
        if not self._caches_loaded.is_set():
            return "nodes, inventories and bindings are not listed yet"
        if self._options.pins and not self._kopf.webhook_is_listening:
            return "the webhook is not listening yet"
        return None

    def _collect_metrics(self) -> Iterator[Metric]:
        is_leader = self._leadership.is_leader()
        requests = self._client.requests
        yield gauge("devledger_leader", "1 on the replica that writes.", "", {(): is_leader})
        yield probes.build_api_request_counter(requests)
        yield from self._queue_metrics.errors.collect()
        yield from self._queue_metrics.durations.collect()
        eviction_count = sum(requests["evict", kinds.PODS.plural, code] for code in (200, 201))
        yield counter("devledger_evictions_total", "Pods that were evicted.", "", {(): eviction_count})
        if serving := self._certificate.serving:
            expiry = serving.certificate.not_valid_after_utc.timestamp()
            yield gauge("devledger_webhook_certificate_expiry_timestamp_seconds", "When it expires.", "", {(): expiry})
        if is_leader:  # Only the leader reports these, so that a sum over the replicas counts everything once.
            queue_depth = len(self._node_queue) + len(self._bindings.retry_queue) + self._reactions.count_queued()
            yield gauge("devledger_queue_depth", "Nodes that wait to be reconciled.", "", {(): queue_depth})
            yield from collect_fleet_metrics(self._caches, self._reactions)
            yield from self._handlers.metrics()

    async def run(self, claim_signals: process.ClaimSignals) -> None:
        """Runs the operator until it is cancelled, or until one of its tasks fails."""
        async with asyncio.TaskGroup() as tasks:
            with self._garbage_collector.tuned_for_startup():
                self._start_servers_and_watches(tasks, claim_signals)
                for watch in self._watches:
                    await watch.synced_or_forbidden.wait()
                await self._sweep.load_caches()
            self._caches_loaded.set()
            inventory_count = len(self._caches.inventories.items)
            log.info("listed %d inventories and %d bindings", inventory_count, len(self._caches.bindings.items))
            # The election starts only here, so that a replica cannot become the leader before it can do the work.
            tasks.create_task(self._leadership.run())
            self._start_loops(tasks)

    def _start_servers_and_watches(self, tasks: asyncio.TaskGroup, claim_signals: process.ClaimSignals) -> None:
        endpoints = probes.Probes(self._check_liveness, self._check_readiness, self._collect_metrics)
        tasks.create_task(probes.serve(self._options.listen, endpoints))
        tasks.create_task(self._kopf.run(claim_signals))
        if self._options.pins:
            tasks.create_task(self._certificate.run())
            for watch in (self._pinned_pods.watch, *self._keeper.watches):
                tasks.create_task(watch.run())
        for watch in self._watches:
            tasks.create_task(watch.run())

    def _start_loops(self, tasks: asyncio.TaskGroup) -> None:
        """Starts the loops on every replica. Those that write wait until this replica is the leader."""
        wait_for_leadership = self._leadership.wait_until_leader
        sweep_period = self._options.sweep_period
        tasks.create_task(self._sweep.run(sweep_period))
        tasks.create_task(self._leases.run())
        tasks.create_task(self._node_queue.run(self._reconciler.reconcile, wait_for_leadership))
        tasks.create_task(self._bindings.run(wait_for_leadership))
        tasks.create_task(self._cordons.run(wait_for_leadership))
        tasks.create_task(self._reactions.run(wait_for_leadership))
        tasks.create_task(self._handlers.run(wait_for_leadership, sweep_period))
        tasks.create_task(self._profiles.run(wait_for_leadership))
        tasks.create_task(self._device_classes.run(wait_for_leadership, sweep_period))
        tasks.create_task(self._archive_api.run(wait_for_leadership))
        if self._options.pins:
            tasks.create_task(self._keeper.run(wait_for_leadership))
            tasks.create_task(self._pin_scheduler.run(wait_for_leadership, sweep_period))


def main(arguments: list[str]) -> None:
    options = settings.load(OperatorSettings, "devledger operator", arguments)
    logs.configure(options)

    async def run_operator(claim_signals: process.ClaimSignals) -> None:
        with tempfile.TemporaryDirectory(prefix="devledger-") as scratch:
            async with connect(options.kubeconfig, manager=names.OPERATOR_MANAGER) as client:
                await Operator(options, client, Path(scratch)).run(claim_signals)

    process.run("devledger operator", run_operator)
