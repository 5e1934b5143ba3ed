"""Observes the cluster's DeviceTaintRules.

Only a node with DRA devices needs them, so no other node makes a request. The kind has a different version in nearly
every Kubernetes release, and the newest one that the server has is watched. `run` ends when it is cancelled.
"""

import asyncio

from devledger.agent.observers.dra_objects import parse_taint_rule
from devledger.agent.observers.inbox import Inbox
from devledger.cluster.client import Client
from devledger.cluster.kinds import TAINT_RULE_VERSIONS
from devledger.cluster.versioned_watch import VersionedWatch
from devledger.cluster.watch import Cache
from devledger.ledger.observations import TaintRule


class TaintRuleObserver:
    def __init__(self, client: Client, inbox: Inbox, watch_timeout: float) -> None:
        self.store = Cache(parse_taint_rule, self._update_rules)
        self.rules: tuple[TaintRule, ...] = ()
        """The rules that keep claims off the devices that they select, by name."""
        self.needed = asyncio.Event()
        """Set once the node has DRA devices."""
        self._inbox = inbox
        self._watch = VersionedWatch(client, TAINT_RULE_VERSIONS, self.store, idle_timeout=watch_timeout)

    async def run(self) -> None:
        await self.needed.wait()
        await self._watch.run()

    def _update_rules(self, *_: object) -> None:
        self.rules = tuple(rule for _name, rule in sorted(self.store.items.items()) if rule)
        self._inbox.wake_loop()
