"""Wires the agent together. One task group owns every task, so a failure of any ends the process."""

import asyncio
import gc
import logging
import time
from collections.abc import Iterator

from prometheus_client.core import Metric

from devledger.agent import heartbeat, metrics
from devledger.agent.history import HistoryWriter
from devledger.agent.loop import NodeLoop
from devledger.agent.observers.node import Observers
from devledger.agent.publisher import Publisher
from devledger.agent.settings import AgentSettings
from devledger.agent.state import file, saver
from devledger.api import names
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
        self.history = HistoryWriter(client, self.loop, options)
        self.publisher = Publisher(client, self.loop, self.observers, self.history.note)
        places = DraSettings(options.node_name, options.kubelet_root, options.cdi_dir, options.watch_timeout)
        self.dra = DraFrontend(places, client, self.observers.see_driver)
        plugins = DevicePluginFrontend(options.device_plugin_dir, self.observers.inbox.report)
        self._frontends: list[Frontend] = [plugins, self.dra]

    def _dead(self) -> str | None:
        stuck = (kind.plural for kind, watch in self.observers.watches.items() if watch.is_stuck)
        return next((f"the watch on {plural} is stuck" for plural in stuck), None)

    def _unready(self) -> str | None:
        watches, silent = self.observers.watches.values(), heartbeat.MISSED * self._options.lease_period
        if waiting := [watch.kind.plural for watch in watches if not watch.synced.is_set()]:
            return f"not listed yet: {', '.join(waiting)}"
        if refusal := next(filter(None, (self.publisher.refusal, *(watch.refusal for watch in watches))), None):
            return f"the API server refuses the agent: {refusal}"
        if all(not watch.connected and time.monotonic() - watch.connection_changed_at > silent for watch in watches):
            return "the API server is out of reach"
        return None if self.loop.started.is_set() else "the node's devices are not read yet"

    def _metrics(self) -> Iterator[Metric]:
        if self.loop.started.is_set():
            yield from metrics.collect(self.loop.snapshot, self.allocator.refusals)
        yield probes.build_api_request_counter(self._client.requests)

    async def run(self) -> None:
        options, client, loop = self._options, self._client, self.loop
        async with asyncio.TaskGroup() as tasks:
            for work in (
                self.observers.run(),
                loop.run(),
                *(frontend.run(loop.snapshots(), self.allocator) for frontend in self._frontends),
                self.publisher.run(),
                saver.run(loop, options.state_dir, self.observers.inbox),
                self.history.run(),
                heartbeat.run(client, self.observers, self.publisher, options.namespace, options.lease_period),
                probes.serve(options.listen, probes.Probes(self._dead, self._unready, self._metrics)),
            ):
                tasks.create_task(work)


def main(arguments: list[str]) -> None:
    options = settings.load(AgentSettings, "devledger agent", arguments)
    logs.configure(options)

    async def work(_: process.ClaimSignals) -> None:
        async with connect(options.kubeconfig, manager=names.AGENT_MANAGER) as client:
            log.info("starting on %s", options.node_name)
            agent = Agent(options, client)
            gc.collect()
            gc.freeze()  # What is loaded by now stays, so no collection need walk it again.
            await agent.run()

    process.run("devledger agent", work)
