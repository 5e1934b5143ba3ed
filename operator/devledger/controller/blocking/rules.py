"""Writes the DeviceTaintRules that `rule_plan.py` chooses."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from devledger.api.blocking import Blocking
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, ConflictError, NotLeaderError, ServerUnavailableError
from devledger.cluster.kinds import TAINT_RULE_VERSIONS, Kind
from devledger.cluster.versioned_watch import VersionedWatch
from devledger.cluster.watch import Cache
from devledger.controller.blocking.owner import fetch_owner_reference
from devledger.controller.blocking.rule_plan import Rule, build_rule, choose_rules, parse_rule
from devledger.controller.device_classes import MANAGED_BY_LABEL

log = logging.getLogger(__name__)

_NO_API = "the cluster has no DeviceTaintRules, which need the feature gate DRADeviceTaints and their API version"


class RuleWriter:
    """The owner of the object must run its `watch`."""

    def __init__(self, client: Client, watch_timeout: float, on_change: Callable[[str], None]) -> None:
        """`on_change` is called with the name of each node whose rules have changed."""
        self._client = client
        self._on_change = on_change
        self._rules_by_node: defaultdict[str, dict[str, Rule]] = defaultdict(dict)
        self._cache = Cache(parse_rule, self._on_rule_changed)
        labels = ",".join(f"{key}={value}" for key, value in MANAGED_BY_LABEL.items())
        self.watch = VersionedWatch(client, TAINT_RULE_VERSIONS, self._cache, idle_timeout=watch_timeout, labels=labels)

    def get_rules(self, node: str) -> dict[str, Rule]:
        """Returns the node's rules by name."""
        return dict(self._rules_by_node.get(node, {}))

    def _on_rule_changed(self, name: str, old: Rule | None, new: Rule | None) -> None:
        if old:
            del self._rules_by_node[old.node][name]
            if not self._rules_by_node[old.node]:
                del self._rules_by_node[old.node]
        if new:
            self._rules_by_node[new.node][name] = new
        for rule in filter(None, (old, new)):
            self._on_change(rule.node)

    async def reconcile(self, node: str, reports: Sequence[Blocking], cordoned_ids: Collection[str]) -> str | None:
        """Returns why a rule cannot be made, or None if nothing stands in the way."""
        kind = self.watch.kind
        if kind is None:
            return _NO_API
        existing = self.get_rules(node)
        wanted = choose_rules(node, reports, cordoned_ids, existing.values())
        obstacle = None
        try:
            for name in sorted(wanted.keys() - existing.keys()):
                await self._create(kind, wanted[name])
        except (ServerUnavailableError, NotLeaderError):
            raise  # These say nothing about the rule. The queue retries the node.
        except ApiError as error:
            obstacle = f"its DeviceTaintRule is refused: {error}"
        for name in sorted(existing.keys() - wanted.keys()):
            await self._client.delete(kind, name)
            self._cache.drop(name, None)
            log.info("deleted the DeviceTaintRule for %s on %s", existing[name].device, node)
        return obstacle

    async def _create(self, kind: Kind, rule: Rule) -> None:
        body = build_rule(rule, await fetch_owner_reference(self._client))
        with suppress(ConflictError):  # An earlier attempt has created it, and the watch has yet to tell.
            self._cache.put(rule.name, await self._client.create(kind, body))
            log.info("created a DeviceTaintRule for %s on %s", rule.device, rule.node)
