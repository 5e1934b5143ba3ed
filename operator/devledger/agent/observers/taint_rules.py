"""Observes the cluster's DeviceTaintRules.

Only a node with DRA devices needs them, so no other node makes a request. The kind has a different version in nearly
every Kubernetes release, and the newest one that the server has is watched. `run` ends when it is cancelled.
"""

import asyncio
from dataclasses import replace

from devledger.agent.observers.dra_objects import parse_taint_rule
from devledger.agent.observers.inbox import Inbox
from devledger.cluster.client import Client
from devledger.cluster.kinds import TAINT_RULES, Kind
from devledger.cluster.watch import Cache, Watch
from devledger.ledger.observations import TaintRule

_API_VERSIONS = (TAINT_RULES.api_version, "resource.k8s.io/v1beta2", "resource.k8s.io/v1alpha3")
_ABSENT_API_SECONDS = 600  # Only an upgrade of the cluster, or a change of its feature gates, adds the kind.


class TaintRuleObserver:
    def __init__(self, client: Client, inbox: Inbox, watch_timeout: float) -> None:
        self.store = Cache(parse_taint_rule, self._update_rules)
        self.rules: tuple[TaintRule, ...] = ()
        """The rules that keep claims off the devices that they select, by name."""
        self.needed = asyncio.Event()
        """Set once the node has DRA devices."""
        self._client = client
        self._inbox = inbox
        self._watch_timeout = watch_timeout

    async def run(self) -> None:
        await self.needed.wait()
        while True:
            for api_version in _API_VERSIONS:
                await self._watch_while_served(replace(TAINT_RULES, api_version=api_version))
            for name in list(self.store.keys()):
                self.store.drop(name, None)
            await asyncio.sleep(_ABSENT_API_SECONDS)

    async def _watch_while_served(self, kind: Kind) -> None:
        watch = Watch(self._client, kind, self.store, idle_timeout=self._watch_timeout, optional=True)
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(watch.run())
            await watch.absent.wait()
            watching.cancel()

    def _update_rules(self, *_: object) -> None:
        self.rules = tuple(rule for _name, rule in sorted(self.store.items.items()) if rule)
        self._inbox.wake_loop()
