"""Builds the agent's parts and runs them. One task group owns every task, so any failure ends the process."""

import asyncio
import gc
import logging
import time
from collections.abc import Iterator

from prometheus_client.core import Metric

from devledger.agent import activity_metrics, heartbeat, metrics
from devledger.agent.history import HistoryWriter
from devledger.agent.loop import NodeLoop
from devledger.agent.metrics_access import MetricsAccess
from devledger.agent.observers.node import Observers
from devledger.agent.publisher import Publisher
from devledger.agent.recovery import Recovery
from devledger.agent.settings import AgentSettings
from devledger.agent.state import file, saver
from devledger.api import names
from devledger.api.model import now
from devledger.cluster.client import Client, connect
from devledger.runtime import logs, probes, process, settings
from devledger.serving.allocator import Allocator
from devledger.serving.device_plugin import DevicePluginFrontend
from devledger.serving.dra.frontend import DraFrontend, DraSettings
from devledger.serving.frontend import Frontend
from devledger.sources.host import Host

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, options: AgentSettings, client: Client) -> None:
        self._options = options
        self._client = client
        host = Host(options.host_root, options.node_name, tuple(options.allow_path), tuple(options.driver_root))
        saved = file.load(options.state_dir, options.node_name)

        self.observers = Observers(options, client, host, saved.seen)
        self.loop = NodeLoop(self.observers, saved)
        self.allocator = Allocator(self.loop, host, self.observers.pod_resources)
        self.recovery = Recovery(client, self.loop, self.observers, options)
        self.history = HistoryWriter(client, self.loop, self.observers, options)
        self.publisher = Publisher(client, self.loop, self.observers, self.history.queue_published_changes)

        dra_settings = DraSettings(options.node_name, options.kubelet_root, options.cdi_dir, options.watch_timeout)
        self.dra = DraFrontend(dra_settings, client, self.observers.set_driver_state)
        device_plugins = DevicePluginFrontend(options.device_plugin_dir, self.observers.inbox.report_source)
        self._frontends: list[Frontend] = [device_plugins, self.dra]

    def _check_liveness(self) -> str | None:
        """Returns why the agent needs a restart, or None if it does not."""
        for kind, watch in self.observers.watches.items():
            if watch.is_stuck:
                return f"the watch on {kind.plural} is stuck"
        return None

    def _check_readiness(self) -> str | None:
        """Returns why the agent is not ready, or None if it is."""
        watches = self.observers.watches.values()
        unlisted_kinds = [watch.kind.plural for watch in watches if not watch.synced.is_set()]
        if unlisted_kinds:
            return f"not listed yet: {', '.join(unlisted_kinds)}"

        watch_refusals = [watch.refusal for watch in watches]
        for refusal in [self.publisher.refusal, *watch_refusals]:
            if refusal:
                return f"the API server refuses the agent: {refusal}"

        if self._is_api_server_unreachable():
            return "the API server is out of reach"
        if not self.loop.started.is_set():
            return "the node's devices are not read yet"
        return None

    def _is_api_server_unreachable(self) -> bool:
        """Whether every watch has been disconnected for as long as the agent's Lease lasts."""
        lease_duration = heartbeat.PERIODS_UNTIL_EXPIRY * self._options.lease_period
        for watch in self.observers.watches.values():
            if watch.connected or time.monotonic() - watch.connection_changed_at <= lease_duration:
                return False
        return True

    def _collect_metrics(self) -> Iterator[Metric]:
        if self.loop.started.is_set():
            yield from metrics.collect(self.loop.snapshot, self.allocator.refusals)
            yield from activity_metrics.collect(self.loop.snapshot, now())
        yield probes.build_api_request_counter(self._client.requests)

    async def record_history(self) -> None:
        """Writes the history, once it is known what was missed before this start.

        The order matters. The ledger forgets the holds that the history has, and recovery needs them. And the last
        run's note is replaced only once its outages are recorded, so that an agent which dies earlier loses none.
        """
        outages = await self.recovery.recover_from_restart()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.history.run())
            await self.history.record_outages(outages)
            await self.recovery.run(self.history.record_outages)

    async def run(self) -> None:
        options = self._options
        check_token = MetricsAccess(self._client).check_token
        endpoints = probes.Probes(self._check_liveness, self._check_readiness, self._collect_metrics, check_token)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.observers.run())
            tasks.create_task(self.loop.run())
            for frontend in self._frontends:
                tasks.create_task(frontend.run(self.loop.snapshots(), self.allocator))
            tasks.create_task(self.publisher.run())
            tasks.create_task(saver.run(self.loop, options.state_dir, self.observers.inbox))
            tasks.create_task(self.record_history())
            tasks.create_task(
                heartbeat.run(self._client, self.observers, self.publisher, options.namespace, options.lease_period)
            )
            tasks.create_task(probes.serve(options.listen, endpoints))


def main(arguments: list[str]) -> None:
    options = settings.load(AgentSettings, "devledger agent", arguments)
    logs.configure(options)

    async def run_agent(_: process.ClaimSignals) -> None:
        async with connect(options.kubeconfig, manager=names.AGENT_MANAGER) as client:
            log.info("starting on %s", options.node_name)
            agent = Agent(options, client)
            gc.collect()
            gc.freeze()  # Everything loaded so far is permanent, so later garbage collections can skip it.
            await agent.run()

    process.run("devledger agent", run_agent)
