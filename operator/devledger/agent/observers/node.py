"""All observers together, as the one `Observations` that the ledger takes. `run` owns their tasks."""

import asyncio
import time
from dataclasses import replace
from typing import NamedTuple

from pydantic import AliasPath, Field

from devledger.agent.observers.allocations import Allocations
from devledger.agent.observers.claims import Claims
from devledger.agent.observers.cordons import CordonObserver
from devledger.agent.observers.host import HostObserver
from devledger.agent.observers.inbox import Inbox
from devledger.agent.observers.inventory import OwnInventory
from devledger.agent.observers.jobs import JobObserver
from devledger.agent.observers.pods import Pods
from devledger.agent.settings import AgentSettings
from devledger.api.core import Node
from devledger.api.model import Json
from devledger.cluster import kinds
from devledger.cluster.client import Client
from devledger.cluster.watch import Cache, Store, Watch
from devledger.devices.dra import DRIVER
from devledger.kubelet.podresources import PodResources
from devledger.ledger.configuration import configure
from devledger.ledger.observations import Driver, NodePods, Observations, Questions
from devledger.ledger.snapshot import NodeSnapshot
from devledger.sources.host import Host

_BACKLOG_SECONDS = 2  # What a watch has missed, it gets within this time of coming back.


class OwnNode(Node):
    kubelet_version: str = Field(default="", validation_alias=AliasPath("status", "nodeInfo", "kubeletVersion"))


class _Profile(NamedTuple):
    spec: Json
    version: str


def _profile(obj: Json) -> _Profile:
    return _Profile(obj.get("spec") or {}, f"{obj['metadata']['uid']}/{obj['metadata']['generation']}")


class Observers:
    def __init__(self, options: AgentSettings, client: Client, host: Host, saved: Observations) -> None:
        self.inbox = inbox = Inbox()
        self.host = HostObserver(host, saved, inbox, xids=options.watch_xids)
        self.pod_resources = PodResources(options.kubelet_root)
        self.allocations = Allocations(options.device_plugin_dir, self.pod_resources, inbox)
        self.claims = Claims(inbox)
        self.cordons = CordonObserver(client, options, saved, inbox)
        self._driver = Driver()
        self._copied_labels = tuple(options.copy_label)
        self.jobs = JobObserver(inbox)
        self.pods = Pods(inbox, self.jobs, self._copied_labels)
        self.inventory = OwnInventory(inbox)
        self.nodes = Cache(OwnNode.model_validate, inbox.touch)
        self.profiles = Cache(_profile, inbox.touch)
        self._client = client
        self._name = options.node_name
        self._configured_from: object = None

        def watch(kind: kinds.Kind, store: Store, fields: str | None) -> Watch:
            listed = self.inventory.listed if store is self.inventory else inbox.touch
            silence, optional = options.watch_timeout, kind is kinds.SLICES
            return Watch(client, kind, store, silence=silence, fields=fields, optional=optional, on_listed=listed)

        named, here = f"metadata.name={self._name}", f"spec.nodeName={self._name}"
        self.watches = {
            kind: watch(kind, store, fields)
            for kind, store, fields in (
                (kinds.NODES, self.nodes, named),
                (kinds.PROFILES, self.profiles, None),
                (kinds.SLICES, self.claims.slices, f"{here},spec.driver!={DRIVER}"),
                (kinds.PODS, self.pods, here),
                (kinds.INVENTORIES, self.inventory, named),
            )
        }

    @property
    def node(self) -> OwnNode | None:
        return self.nodes.items.get(self._name)

    def see_driver(self, driver: Driver, failure: str | None) -> None:
        self.inbox.report("draDriver", failure)
        if driver != self._driver:
            self._driver = driver
            self.inbox.touch()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.cordons.run())
            tasks.create_task(self.host.watcher.run())
            tasks.create_task(self.allocations.run())
            tasks.create_task(self.claims.run(self._client, self.watches[kinds.SLICES].synced))
            tasks.create_task(self.jobs.run(self._client))
            for watch in self.watches.values():
                tasks.create_task(watch.run())

    def look(self, before: NodeSnapshot) -> Observations | None:
        """None until the cordons are known, and the spec, without which a served device passes for another plugin's."""
        spec_listed = all(
            self.watches[kind].synced.is_set() for kind in (kinds.NODES, kinds.PROFILES, kinds.INVENTORIES)
        )
        if spec_listed:  # A profile that is not listed yet must not look deleted.
            self._configure()
        was_saved = self.host.configuration.generation is not None and self.host.watcher.first_scan_done.is_set()
        if self.cordons.awaited or not (was_saved or (spec_listed and self.host.current)):
            return None
        pods = self.watches[kinds.PODS]
        first_hand = pods.connected and time.monotonic() - pods.connection_changed_at > _BACKLOG_SECONDS
        seen = Observations(
            node=self._name,
            configuration=self.host.configuration,
            survey=self.host.watcher.survey,
            kubelet=self.allocations.seen,
            pods=NodePods(
                dict(self.pods.by_uid), dict(self.pods.mirrors), pods.synced.is_set(), pods.connected, first_hand
            ),
            job_failures=self.jobs.failure_reasons,
            copied_labels=self._copied_labels,
            capacity=self.node.capacity if self.node else None,
            kubelet_version=self.node.kubelet_version if self.node else "",
            claims=self.claims.allocations,
            uses=self.claims.uses,
            driver=self._driver,
            slices=self.claims.devices,
            reservations=self.inventory.reservations,
            cordons=self.cordons.cordons,
            sources=self.inbox.sources,
            news=self.inbox.take(),
        )
        return self.answered(seen, before.questions, before)

    def answered(self, seen: Observations, questions: Questions, before: NodeSnapshot) -> Observations:
        offered = [offer.device for offer in before.index.offers.current] if questions.earlier else []
        return replace(seen, answers=self.host.answers(questions, offered))

    def follow_up(self, before: NodeSnapshot, after: NodeSnapshot) -> None:
        """Looks closer at what the new snapshot leaves open."""
        if after.seen.pods.listed:
            self.claims.follow_up(after.seen.pods)
            self.allocations.follow_up(after)
        # Another plugin may have seen hardware come or go. A served resource only echoes the last scan.
        then, now = before.seen.kubelet.registered, after.seen.kubelet.registered
        if any(then.get(name) != now.get(name) for name in {*then, *now} - after.index.offers.resources):
            self.host.watcher.rescan()

    def _configure(self) -> None:
        if self.inventory.spec and self.node:
            profiles = dict(self.profiles.items)
            inputs = self.inventory.spec, profiles, self.node.labels
            if inputs != self._configured_from:
                self._configured_from = inputs
                specs = {name: profile.spec for name, profile in profiles.items()}
                made = configure(*self.inventory.spec, specs, self.node.labels, self.host.configuration.spec)
                versions = {name: profiles[name].version for name in made.spec.profiles if name in profiles}
                self.host.configure(replace(made, profile_versions=versions))
