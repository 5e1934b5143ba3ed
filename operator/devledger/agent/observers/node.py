"""Combines all observers into the one `Observations` that the ledger takes.

`run` owns the observers' tasks, and ends when it is cancelled.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from pydantic import AliasPath, Field

from devledger.agent.observers.allocations import AllocationObserver
from devledger.agent.observers.claims import ClaimObserver
from devledger.agent.observers.clock import ClockObserver
from devledger.agent.observers.containers import ContainerObserver
from devledger.agent.observers.cordons import CordonObserver
from devledger.agent.observers.device_use import DeviceUseObserver
from devledger.agent.observers.host import HostObserver
from devledger.agent.observers.inbox import Inbox
from devledger.agent.observers.inventory import InventoryObserver
from devledger.agent.observers.jobs import JobObserver
from devledger.agent.observers.kernel_log import KernelLogObserver
from devledger.agent.observers.pods import PodObserver
from devledger.agent.observers.taint_rules import TaintRuleObserver
from devledger.agent.settings import AgentSettings
from devledger.api.core import Node
from devledger.api.model import Json, Time
from devledger.cluster import kinds
from devledger.cluster.client import Client
from devledger.cluster.watch import Cache, Store, Watch
from devledger.devices.dra import DRIVER
from devledger.kubelet.podresources import PodResources
from devledger.ledger.configuration import configure
from devledger.ledger.observations import DraDriverState, NodePods, Observations, Questions
from devledger.ledger.snapshot import NodeSnapshot
from devledger.ledger.strangers.allowances import Allowances
from devledger.sources.host import Host

_BACKLOG_SECONDS = 2  # A watch that reconnects gets the events that it missed within this time.
_SPEC_KINDS = (kinds.NODES, kinds.PROFILES, kinds.INVENTORIES)


class OwnNode(Node):
    """The Node that the agent runs on."""

    kubelet_version: str = Field(default="", validation_alias=AliasPath("status", "nodeInfo", "kubeletVersion"))
    container_runtime: str = Field(
        default="", validation_alias=AliasPath("status", "nodeInfo", "containerRuntimeVersion")
    )
    created_at: Time | None = Field(default=None, validation_alias=AliasPath("metadata", "creationTimestamp"))


class _Profile(NamedTuple):
    spec: Json
    version: str
    """`UID/GENERATION`, as the inventory reports it in `profileVersions`."""


def _parse_profile(obj: Json) -> _Profile:
    return _Profile(obj.get("spec") or {}, f"{obj['metadata']['uid']}/{obj['metadata']['generation']}")


class Observers:
    def __init__(self, options: AgentSettings, client: Client, host: Host, saved: Observations) -> None:
        inbox = Inbox()
        self.inbox = inbox
        self.clock = ClockObserver(inbox, saved.boot)
        self.host = HostObserver(host, saved, inbox)
        self.kernel_log = KernelLogObserver(options, saved.kernel_log, self.clock.boot.id, inbox)
        self.containers = ContainerObserver(options.proc, host, inbox)
        self.device_use = DeviceUseObserver(options, self.host.watcher, inbox)
        self.pod_resources = PodResources(options.kubelet_root)
        self.allocations = AllocationObserver(options.device_plugin_dir, self.pod_resources, inbox)
        self.claims = ClaimObserver(inbox)
        self.cordons = CordonObserver(client, options, saved, inbox)
        self.taint_rules = TaintRuleObserver(client, inbox, options.watch_timeout)
        self._driver = DraDriverState()
        self._idle_after_seconds = options.idle_after
        self._allowances = Allowances(options.namespace, tuple(options.allow_process))
        self._copied_labels = tuple(options.copy_label)
        self.jobs = JobObserver(inbox)
        self.pods = PodObserver(inbox, self.jobs, self._copied_labels, options.kai_namespace, options.namespace)
        self.inventory = InventoryObserver(inbox)
        self.nodes = Cache(OwnNode.model_validate, inbox.wake_loop)
        self.profiles = Cache(_parse_profile, inbox.wake_loop)
        self._client = client
        self._name = options.node_name
        self._configuration_inputs: object = None

        def make_watch(
            kind: kinds.Kind,
            store: Store,
            fields: str | None,
            *,
            optional: bool = False,
            on_listed: Callable[[], None] = inbox.wake_loop,
        ) -> Watch:
            timeout = options.watch_timeout
            return Watch(
                client, kind, store, idle_timeout=timeout, fields=fields, optional=optional, on_listed=on_listed
            )

        named_like_node = f"metadata.name={self._name}"
        on_node = f"spec.nodeName={self._name}"
        watches = [
            make_watch(kinds.NODES, self.nodes, named_like_node),
            make_watch(kinds.PROFILES, self.profiles, None),
            make_watch(kinds.SLICES, self.claims.slices, f"{on_node},spec.driver!={DRIVER}", optional=True),
            make_watch(kinds.PODS, self.pods, on_node),
            make_watch(kinds.INVENTORIES, self.inventory, named_like_node, on_listed=self.inventory.on_listed),
        ]
        self.watches = {watch.kind: watch for watch in watches}

    @property
    def node(self) -> OwnNode | None:
        return self.nodes.items.get(self._name)

    def set_driver_state(self, driver: DraDriverState, failure: str | None) -> None:
        """Takes the state of devledger's own DRA driver."""
        self.inbox.report_source("draDriver", failure)
        if driver != self._driver:
            self._driver = driver
            self.inbox.wake_loop()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.cordons.run())
            tasks.create_task(self.host.watcher.run())
            tasks.create_task(self.kernel_log.run())
            tasks.create_task(self.containers.run())
            tasks.create_task(self.device_use.run())
            tasks.create_task(self.allocations.run())
            tasks.create_task(self.claims.run(self._client, self.watches[kinds.SLICES].synced))
            tasks.create_task(self.taint_rules.run())
            tasks.create_task(self.jobs.run(self._client))
            for watch in self.watches.values():
                tasks.create_task(watch.run())

    def observe(self, previous: NodeSnapshot) -> Observations | None:
        """Returns the current inputs, or None while the cordons or the spec are unknown.

        Without the spec, a device that the agent serves would look like another plugin's.
        """
        self.clock.check()
        if self.node:
            self.host.watcher.set_container_runtime(self.node.container_runtime)
        spec_is_listed = all(self.watches[kind].synced.is_set() for kind in _SPEC_KINDS)
        if spec_is_listed:  # A profile that is not listed yet must not look deleted.
            self._update_configuration()
        has_spec = self.host.configuration.generation is not None  # It may come from the state file.
        scanned_with_spec = has_spec and self.host.watcher.first_scan_done.is_set()
        scanned_with_latest = spec_is_listed and self.host.is_current
        if self.cordons.awaiting_list or not (scanned_with_spec or scanned_with_latest):
            return None

        pods = self._observe_pods()
        kernel_log = self.kernel_log.observe(drain=bool(previous.ledger.list_holds_to_end(pods)))
        observations = Observations(
            node=self._name,
            configuration=self.host.configuration,
            survey=self.host.watcher.survey,
            kubelet=self.allocations.seen,
            pods=pods,
            job_failures=self.jobs.failure_reasons,
            copied_labels=self._copied_labels,
            capacity=self.node.capacity if self.node else None,
            kubelet_version=self.node.kubelet_version if self.node else "",
            claims=self.claims.allocations,
            admin_claims=self.claims.admin_allocations,
            uses=self.claims.uses,
            driver=self._driver,
            slices=self.claims.devices,
            taint_rules=self.taint_rules.rules,
            reservations=self.inventory.reservations,
            kept=self.inventory.kept,
            cordons=self.cordons.cordons,
            under_test=self.cordons.under_test,
            sources=self.inbox.sources,
            boot=self.clock.boot,
            kernel_log=kernel_log,
            idle_after_seconds=self._idle_after_seconds,
            allowances=self._allowances,
            inspections=self.containers.inspections,
            device_use=self.device_use.reading,
            news=self.inbox.take_news(),
        )
        return self.add_answers(observations, previous.questions, previous)

    def _observe_pods(self) -> NodePods:
        watch = self.watches[kinds.PODS]
        caught_up = watch.connected and time.monotonic() - watch.connection_changed_at > _BACKLOG_SECONDS
        return NodePods(
            by_uid=dict(self.pods.by_uid),
            mirrors=dict(self.pods.mirrors),
            listed=watch.synced.is_set(),
            current=watch.connected,
            watch_caught_up=caught_up,
            directory=self.pods.all_pods.directory,
        )

    def add_answers(self, observations: Observations, questions: Questions, previous: NodeSnapshot) -> Observations:
        """Returns the observations with the host's answers to the ledger's questions."""
        offered = []
        if questions.earlier:
            offered = [offer.device for offer in previous.index.offers.current]
        return replace(observations, answers=self.host.answer_questions(questions, offered))

    def follow_up(self, before: NodeSnapshot, after: NodeSnapshot) -> None:
        """Starts the look-ups that a new snapshot calls for."""
        self.device_use.follow_up(after)
        if after.index.drivers or after.index.offers.via_dra:
            self.taint_rules.needed.set()
        if after.errors.marks != before.errors.marks:
            self.host.watcher.request_readings()  # The damage that a reading shows now is what a reset will clear.
        if after.seen.pods.listed:
            self.containers.follow_up(after)
            self.claims.follow_up(after.seen.pods)
            self.allocations.follow_up(after)

        # When another plugin's list changes, it may have seen hardware come or go. The list of a resource that the
        # agent serves only repeats the last scan.
        old_lists = before.seen.kubelet.registered
        new_lists = after.seen.kubelet.registered
        other_resources = {*old_lists, *new_lists} - after.index.offers.resources
        if any(old_lists.get(name) != new_lists.get(name) for name in other_resources):
            self.host.watcher.rescan()

    def _update_configuration(self) -> None:
        """Merges the inventory's spec with the matching profiles, if any of them or the node's labels have changed."""
        node = self.node
        if self.inventory.spec_and_generation is None or node is None:
            return
        own_spec, generation = self.inventory.spec_and_generation
        profiles = dict(self.profiles.items)
        inputs = (own_spec, generation, profiles, node.labels)
        if inputs == self._configuration_inputs:
            return
        self._configuration_inputs = inputs

        profile_specs = {name: profile.spec for name, profile in profiles.items()}
        configuration = configure(own_spec, generation, profile_specs, node.labels, self.host.configuration.spec)
        versions = {name: profiles[name].version for name in configuration.spec.profiles if name in profiles}
        self.host.configure(replace(configuration, profile_versions=versions))
