"""Wires the agent together. One task group owns every task, so a failure of any ends the process."""

import asyncio
import gc
import logging
from collections.abc import Iterator

from prometheus_client.core import Metric

from devledger.agent import heartbeat, history, metrics, specs, state
from devledger.agent.picture import Picture
from devledger.agent.publisher import Publisher
from devledger.agent.saver import Saver
from devledger.agent.serving import Serving
from devledger.agent.settings import AgentSettings
from devledger.api import names
from devledger.api.core import Node
from devledger.api.model import Json
from devledger.api.status import Source
from devledger.cluster import kinds
from devledger.cluster.client import Client, connect
from devledger.cluster.watch import Cache, Store, Watch
from devledger.runtime import logs, probes, process, settings

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, options: AgentSettings, client: Client) -> None:
        self._options = options
        self._client = client
        self._own: tuple[Json, int] | None = None
        self._configured_from: object = None
        self._profiles: Cache[Json] = Cache(lambda obj: obj.get("spec", {}), lambda *_: self._configure())
        self.picture = picture = Picture(options, state.load(options.state_dir, options.node_name))
        self.serving = Serving(picture, options.device_plugin_dir)
        self.saver = Saver(picture, options.state_dir)
        self.publisher = Publisher(client, picture, self._failures, self._own_spec_seen)

        named, here = f"metadata.name={options.node_name}", f"spec.nodeName={options.node_name}"
        self._node = self._watch(kinds.NODES, Cache(Node.model_validate, self._node_changed), named)
        self._profile_watch = self._watch(kinds.PROFILES, self._profiles, None)
        self._slices = self._watch(kinds.SLICES, picture.claims.slices, here)
        picture.pod_watch = self._watch(kinds.PODS, picture.pods, here)
        inventory = self._watch(kinds.INVENTORIES, self.publisher, named)
        self._watches = [self._node, self._profile_watch, self._slices, picture.pod_watch, inventory]
        picture.spec_listed = lambda: all(each.synced.is_set() for each in (self._node, self._profile_watch, inventory))

    def _watch(self, kind: kinds.Kind, store: Store, fields: str | None) -> Watch:
        silence, optional = self._options.watch_timeout, kind is kinds.SLICES
        return Watch(
            self._client, kind, store, silence=silence, fields=fields, optional=optional, on_listed=self._listed
        )

    def _listed(self) -> None:
        self._configure()
        self.picture.touch()

    def _failures(self) -> list[Source | None]:
        return [self.serving.failure, self.saver.failure]

    def _node_changed(self, name: str, old: Node | None, new: Node | None) -> None:
        self.picture.node = new
        self._listed()

    def _own_spec_seen(self, spec: Json, generation: int) -> None:
        self._own = spec, generation
        self._configure()

    def _configure(self) -> None:
        """Only from a whole picture: a profile that is not listed yet must not look deleted."""
        node, hardware = self.picture.node, self.picture.hardware
        if self._own and node and self._profile_watch.synced.is_set():
            inputs = *self._own, dict(self._profiles.items), node.labels
            if inputs != self._configured_from:
                self._configured_from = inputs
                hardware.configure(specs.configure(*inputs, hardware.configuration.spec))

    def _dead(self) -> str | None:
        return next((f"the watch on {watch.kind.plural} is stuck" for watch in self._watches if watch.stuck), None)

    def _unready(self) -> str | None:
        waiting = [watch.kind.plural for watch in self._watches if not watch.synced.is_set()]
        if waiting:
            return f"not listed yet: {', '.join(waiting)}"
        return None if self.picture.drawn.is_set() else "the node's devices are not read yet"

    def _metrics(self) -> Iterator[Metric]:
        yield from metrics.collect(self.picture, self._failures(), self.serving.gatekeeper.refusals)
        yield probes.api_requests(self._client.requests)

    async def run(self) -> None:
        options, client, picture = self._options, self._client, self.picture
        async with asyncio.TaskGroup() as tasks:
            for work in (
                self.serving.run(),
                self.saver.run(),
                self.publisher.run([watch.synced for watch in self._watches]),
                history.run(client, picture, options.history_period),
                heartbeat.run(client, picture, options.namespace, options.lease_period, self._node.synced),
                picture.hardware.run(),
                picture.records.run(),
                picture.claims.run(client, self._slices.synced),
                picture.run(),
                probes.serve(options.listen, probes.Probes(self._dead, self._unready, self._metrics)),
                *(watch.run() for watch in self._watches),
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
