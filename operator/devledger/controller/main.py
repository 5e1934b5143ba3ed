"""Wires the operator together. One task group owns every task, so a failure of any ends the process.

Every replica watches and serves the webhook, so that a standby takes over with nothing to load. Only the leader's
writes pass the client's fence.
"""

import asyncio
import logging
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from prometheus_client.core import Metric

from devledger.api import names
from devledger.cluster import kinds
from devledger.cluster.certificate import WEBHOOK, Certificate
from devledger.cluster.client import Client, connect
from devledger.cluster.queue import Meter, WorkQueue
from devledger.cluster.watch import Watch
from devledger.controller.bindings.apply import BindingWriter
from devledger.controller.bindings.digests import NO_NODE, BindingDigests
from devledger.controller.bindings.per_node import NodeBindings
from devledger.controller.caches import Caches
from devledger.controller.collector import Collector
from devledger.controller.cordons.apply import CordonWriter
from devledger.controller.cordons.store import CordonStore
from devledger.controller.device_classes import DeviceClasses
from devledger.controller.handlers.apply import Handlers
from devledger.controller.inventories.apply import InventoryWriter
from devledger.controller.inventories.histories import Histories
from devledger.controller.inventories.leases import LeaseReader
from devledger.controller.inventories.liveness import AgentLiveness
from devledger.controller.inventories.packed import PackedInventories
from devledger.controller.kopf_app import KopfApp
from devledger.controller.leader import Leadership
from devledger.controller.metrics import fleet_metrics
from devledger.controller.node_cache import NodeCache
from devledger.controller.pins.claims import ClaimWriter
from devledger.controller.pins.pin_scheduler import PinScheduler
from devledger.controller.pins.pods import PinnedPods, Rivals
from devledger.controller.pins.views import Views
from devledger.controller.pins.webhook import Webhook
from devledger.controller.profiles.apply import ProfileStatuses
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
        self._options = options
        self._client = client
        self._listed = asyncio.Event()
        self._collector = collector = Collector()
        self._meter = meter = Meter()
        self._queue = WorkQueue[str]("reconciling", meter)
        self._leadership = Leadership(client, options.namespace, options.identity)
        self._pinned = pinned = PinnedPods(client, options.watch_timeout)
        writer = client.fenced(self._leadership.leads)
        in_time = partial(self._queue.add, urgent=False)

        nodes = NodeCache(lambda name, old, _: self._node_changed(name, old is not None))
        digests = BindingDigests(options.copy_label, self._changed)
        packed, cordons = PackedInventories(writer, self._changed), CordonStore(self._changed)
        self._caches = caches = Caches(nodes.items, packed, digests, AgentLiveness(), cordons)
        self._cordons = CordonWriter(writer, caches, meter)
        self._certificate = Certificate(client, WEBHOOK, options.namespace, options.certificate_lifetime, scratch)
        self._profiles = ProfileStatuses(writer, caches, options.watch_timeout)
        views = Views(caches, collector)
        webhook = Webhook(client, caches.inventories, views, self._listed)
        self._kopf = KopfApp(options, client, caches.inventories, self._certificate, webhook)
        self._watches = [
            Watch(client, kinds.NODES, nodes, silence=options.watch_timeout),
            Watch(client, kinds.BINDINGS, digests, silence=options.watch_timeout),
            # A cluster that is half upgraded may lack the kind or the right.
            Watch(client, kinds.CORDONS, cordons, silence=options.watch_timeout, optional=True),
        ]

        reactions: list[Reaction] = [EventReaction(), TaintReaction(), EvictReaction()]
        bindings = BindingWriter(writer, digests)
        histories = Histories(writer, caches, in_time)
        self._leases = leases = LeaseReader(client, options.namespace, caches, in_time)
        self._reactions = Runner(writer, reactions, caches, options.disruption_budget, meter)
        self._handlers = Handlers(writer, options, caches, self._reactions, self._leadership, meter)
        self._watches += self._handlers.watches
        self._bindings = NodeBindings(writer, options, caches, bindings, pinned.by_uid, meter)
        self._classes = DeviceClasses(writer, caches.inventories)
        rivals = Rivals(client, options.watch_timeout, pinned.touch)
        claims = ClaimWriter(writer, options.sweep_period)
        self._scheduler = PinScheduler(writer, caches, views, pinned, rivals, bindings, claims, collector)
        inventories = InventoryWriter(writer, caches, leases, histories, options.pins)
        self._reconciler = reconciler = NodeReconciler(caches, self._bindings, inventories, self._reactions)
        self._sweep = Sweep(caches, self._kopf, leases, histories, reconciler, self._queue, self._leadership, collector)

    def _node_changed(self, name: str, known: bool) -> None:
        self._profiles.touch()
        self._changed(name, known)

    def _changed(self, name: str, urgent: bool = True) -> None:
        self._pinned.touch()
        self._cordons.notice(name)
        if name != NO_NODE:
            self._queue.add(name, urgent=urgent and self._listed.is_set())

    def _dead(self) -> str | None:
        watches = [*self._watches, self._pinned.watch] if self._options.pins else self._watches
        stuck = [watch.kind for watch in watches if watch.stuck] + [kinds.INVENTORIES] * self._kopf.stuck
        return f"the watch on {stuck[0].plural} is stuck" if stuck else None

    def _unready(self) -> str | None:
        if not self._listed.is_set():
            return "nodes, inventories and bindings are not listed yet"
        return "the webhook does not listen yet" if self._options.pins and not self._kopf.webhook_listens else None

    def _metrics(self) -> Iterator[Metric]:
        leads, requests = self._leadership.leads(), self._client.requests
        yield gauge("devledger_leader", "1 on the replica that writes.", "", {(): leads})
        yield probes.api_requests(requests)
        yield from self._meter.errors.collect()
        yield from self._meter.durations.collect()
        evicted = sum(requests["evict", kinds.PODS.plural, code] for code in (200, 201))
        yield counter("devledger_evictions_total", "Pods that were evicted.", "", {(): evicted})
        if serving := self._certificate.serving:
            expiry = serving.certificate.not_valid_after_utc.timestamp()
            yield gauge("devledger_webhook_certificate_expiry_timestamp_seconds", "When it expires.", "", {(): expiry})
        if leads:  # So that a sum over the replicas counts everything once.
            depth = len(self._queue) + len(self._bindings.refused) + len(self._reactions)
            yield gauge("devledger_queue_depth", "Nodes that wait to be reconciled.", "", {(): depth})
            yield from fleet_metrics(self._caches, self._reactions)
            yield from self._handlers.metrics()

    async def run(self, claim_signals: process.ClaimSignals) -> None:
        options, caches, leading = self._options, self._caches, self._leadership.wait
        async with asyncio.TaskGroup() as tasks:
            with self._collector.starting():
                answers = probes.Probes(self._dead, self._unready, self._metrics)
                tasks.create_task(probes.serve(options.listen, answers))
                tasks.create_task(self._kopf.run(claim_signals))
                if options.pins:
                    tasks.create_task(self._certificate.run())
                    tasks.create_task(self._pinned.watch.run())
                for watch in self._watches:
                    tasks.create_task(watch.run())
                for watch in self._watches:
                    await watch.known.wait()
                await self._sweep.look()
            self._listed.set()
            log.info("listed %d inventories and %d bindings", len(caches.inventories.items), len(caches.bindings.items))
            # Only a replica that could do the work asks to lead.
            tasks.create_task(self._leadership.run())
            tasks.create_task(self._sweep.run(options.sweep_period))
            tasks.create_task(self._leases.run())
            tasks.create_task(self._queue.run(self._reconciler.reconcile, leading))
            tasks.create_task(self._bindings.run(leading))
            tasks.create_task(self._cordons.run(leading))
            tasks.create_task(self._reactions.run(leading))
            tasks.create_task(self._handlers.run(leading, options.sweep_period))
            tasks.create_task(self._profiles.run(leading))
            tasks.create_task(self._classes.run(leading, options.sweep_period))
            if options.pins:
                tasks.create_task(self._scheduler.run(leading, options.sweep_period))


def main(arguments: list[str]) -> None:
    options = settings.load(OperatorSettings, "devledger operator", arguments)
    logs.configure(options)

    async def work(claim_signals: process.ClaimSignals) -> None:
        with tempfile.TemporaryDirectory(prefix="devledger-") as scratch:
            async with connect(options.kubeconfig, manager=names.OPERATOR_MANAGER) as client:
                await Operator(options, client, Path(scratch)).run(claim_signals)

    process.run("devledger operator", work)
