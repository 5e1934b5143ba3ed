"""Wires the operator together. One task group owns every task, so a failure of any ends the process.

Every replica watches and serves the webhook, so that a standby takes over with nothing to load. Only the leader's
writes pass the client's fence.
"""

import asyncio
import gc
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from prometheus_client.core import Metric

from devledger.api import names
from devledger.cluster import kinds
from devledger.cluster.client import Client, connect
from devledger.cluster.watch import Watch
from devledger.controller.bindings import NO_NODE, Bindings
from devledger.controller.certificate import Certificate
from devledger.controller.dispatch import Dispatcher
from devledger.controller.disruptions import Disruptions
from devledger.controller.handlers import Handlers
from devledger.controller.inventories import Inventories
from devledger.controller.leader import Leadership
from devledger.controller.node_cache import NodeCache
from devledger.controller.nodes import NodeReconciler
from devledger.controller.queue import WorkQueue
from devledger.controller.settings import OperatorSettings
from devledger.controller.silence import Silence
from devledger.controller.sweep import Sweep
from devledger.runtime import logs, probes, process, settings
from devledger.runtime.probes import counter, gauge

log = logging.getLogger(__name__)


class Operator:
    def __init__(self, options: OperatorSettings, client: Client, scratch: Path) -> None:
        self._options = options
        self._client = client
        self._leadership = Leadership(client, options.namespace, options.identity)
        self._queue = WorkQueue()
        writer = client.fenced(self._leadership.leads)
        nodes = NodeCache(lambda name, old, _: self._changed(name, old is not None))
        self._inventories = inventories = Inventories(writer, self._changed)
        self._bindings = bindings = Bindings(writer, options.copy_label, self._changed)
        self._disruptions = Disruptions(writer, options.disruption_budget, nodes.items, inventories, bindings)
        self._dispatcher = Dispatcher(writer, nodes.items, inventories, bindings, options.watch_timeout)
        self._reconciler = NodeReconciler(
            writer,
            options,
            nodes.items,
            inventories,
            bindings,
            self._disruptions,
            Silence(),
            self._dispatcher.pods.by_uid,
        )
        self._sweep = Sweep(self._reconciler, self._queue, self._leadership)
        self._certificate = Certificate(client, options.namespace, options.certificate_lifetime, scratch)
        self._handlers = Handlers(options, client, inventories)
        if options.pins:
            self._handlers.add_pins(self._dispatcher.pods, self._certificate)
        self._watches = [
            Watch(client, kinds.NODES, nodes, silence=options.watch_timeout),
            Watch(client, kinds.BINDINGS, bindings, silence=options.watch_timeout),
        ]

    def _changed(self, name: str, urgent: bool = True) -> None:
        self._dispatcher.touch()
        if name != NO_NODE:
            self._queue.add(name, urgent=urgent and self._sweep.done_once.is_set())

    def _dead(self) -> str | None:
        stuck = [watch.kind.plural for watch in self._watches if watch.stuck] + self._handlers.watchdog.stuck()
        return f"the watch on {stuck[0]} is stuck" if stuck else None

    def _unready(self) -> str | None:
        if not self._sweep.done_once.is_set():
            return "nodes, inventories and bindings are not listed yet"
        return "the webhook does not listen yet" if self._options.pins and not self._handlers.webhook_listens else None

    def _metrics(self) -> Iterator[Metric]:
        leads = self._leadership.leads()
        yield gauge("devledger_leader", "1 on the replica that writes.", "", {(): leads})
        yield probes.api_requests(self._client.requests)
        yield from self._queue.errors.collect()
        yield from self._queue.durations.collect()
        yield counter("devledger_evictions_total", "Pods that were evicted.", "", {(): self._disruptions.evictions})
        if serving := self._certificate.serving:
            expiry = serving.certificate.not_valid_after_utc.timestamp()
            yield gauge("devledger_webhook_certificate_expiry_timestamp_seconds", "When it expires.", "", {(): expiry})
        if not leads:
            return  # So that a sum over the replicas counts everything once.
        bindings = Counter((record.phase, record.reason or "") for record in self._bindings.records.values())
        conditions = Counter(each for stored in self._inventories.items.values() for each in stored.conditions)
        disrupted = len(self._disruptions.disrupted())
        yield gauge("devledger_queue_depth", "Nodes that wait to be reconciled.", "", {(): len(self._queue)})
        yield gauge("devledger_bindings", "Bindings.", "phase reason", dict(bindings.items()))
        yield gauge("devledger_inventories", "Inventories.", "condition status reason", dict(conditions.items()))
        yield gauge("devledger_disruption_budget", "Nodes that may be disrupted.", "", {(): self._disruptions.budget})
        yield gauge("devledger_disruption_used", "Nodes that are tainted or were evicted from.", "", {(): disrupted})

    async def run(self, claim_signals: process.ClaimSignals) -> None:
        options = self._options
        usual = gc.get_threshold()
        gc.set_threshold(20_000, 20, 100)  # A page of a list makes many objects, and none of them are in cycles.
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(probes.serve(options.listen, probes.Probes(self._dead, self._unready, self._metrics)))
            tasks.create_task(self._handlers.run(claim_signals))
            if options.pins:
                tasks.create_task(self._certificate.run())
            for watch in self._watches:
                tasks.create_task(watch.run())
            for watch in self._watches:
                await watch.synced.wait()
            tasks.create_task(self._sweep.run())
            await self._sweep.done_once.wait()
            gc.set_threshold(*usual)  # Failures and closed connections do leave cycles, which would pile up.
            log.info("listed %d inventories and %d bindings", len(self._inventories.items), len(self._bindings.records))
            # Only a replica that could do the work asks to lead.
            tasks.create_task(self._leadership.run())
            tasks.create_task(self._queue.run(self._reconciler.reconcile, self._leadership.wait))
            if options.pins:
                tasks.create_task(self._dispatcher.run(self._leadership, options.sweep_period))


def main(arguments: list[str]) -> None:
    options = settings.load(OperatorSettings, "devledger operator", arguments)
    logs.configure(options)
    gc.freeze()  # What is loaded by now stays, so no collection need walk it again.

    async def work(claim_signals: process.ClaimSignals) -> None:
        with tempfile.TemporaryDirectory(prefix="devledger-") as scratch:
            async with connect(options.kubeconfig, manager=names.OPERATOR_MANAGER) as client:
                await Operator(options, client, Path(scratch)).run(claim_signals)

    process.run("devledger operator", work)
