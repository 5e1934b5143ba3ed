"""Taints and evictions, within a budget for the whole cluster: one bad driver must not take every node out."""

import logging
import time
from collections.abc import Mapping
from datetime import timedelta

from devledger.api import names
from devledger.api.core import Node
from devledger.api.model import format_time, now
from devledger.api.reasons import InventoryReason, Trouble
from devledger.api.status import Assignment, InventoryStatus
from devledger.cluster import events
from devledger.cluster.client import ApiError, Client
from devledger.cluster.kinds import INVENTORIES, NODES, PODS
from devledger.controller import conditions
from devledger.controller.bindings import Bindings
from devledger.controller.inventories import Inventories, Stored

log = logging.getLogger(__name__)

_EVICTION_COUNTS = timedelta(hours=1)
_CLAIM_SECONDS = 30  # Until the watch shows a write that has spent budget.
_FAILURES = (Trouble.DEVICE_REMOVED, Trouble.DEVICE_UNHEALTHY, Trouble.DEVICE_MOVED)


def budget_of(setting: str, nodes: int) -> int:
    if not setting.endswith("%"):
        return int(setting)
    share = int(setting[:-1])
    return max(1, nodes * share // 100) if share else 0


def is_tainted(node: Node) -> bool:
    return any(taint.key == names.TAINT_KEY for taint in node.taints)


class Disruptions:
    def __init__(
        self, client: Client, setting: str, nodes: Mapping[str, Node], inventories: Inventories, bindings: Bindings
    ) -> None:
        self.evictions = 0
        self._client = client
        self._setting = setting
        self._nodes = nodes
        self._inventories = inventories
        self._bindings = bindings
        self._claimed: dict[str, float] = {}
        self._evicted: dict[str, set[str]] = {}
        self._warned: dict[str, str | None] = {}

    @property
    def budget(self) -> int:
        return budget_of(self._setting, len(self._nodes))

    def disrupted(self) -> set[str]:
        since, recently = now() - _EVICTION_COUNTS, time.monotonic() - _CLAIM_SECONDS
        self._claimed = {name: at for name, at in self._claimed.items() if at > recently}
        evicted = (each.name for each in self._inventories.items.values() if (each.last_eviction or since) > since)
        return {*self._claimed, *evicted, *(name for name, node in self._nodes.items() if is_tainted(node))}

    async def reconcile(self, node: Node, stored: Stored, status: InventoryStatus, *, blind: bool) -> bool:
        """Says whether all is done. What the budget or a PodDisruptionBudget holds back is tried at each sweep."""
        taint = conditions.wants_taint(status)
        if is_tainted(node) and not taint and status.fingerprint:
            await self._set_taint(node.name, tainted=False)
            self._claimed.pop(node.name, None)
        if blind:
            return True
        victims = self._victims(node.name, status)
        if not victims and (not taint or is_tainted(node)):
            self._warned.pop(node.name, None)
            return True
        if not self._claim(node.name):
            await self._warn(stored, status)
            return False
        if taint and not is_tainted(node):
            await self._set_taint(node.name, tainted=True)
        if victims and (stored.last_eviction is None or now() - stored.last_eviction > _EVICTION_COUNTS / 2):
            await self._inventories.patch_status(stored, {"lastEvictionTime": format_time(now())})
        return all([await self._evict(node.name, victim) for victim in victims])

    def forget(self, name: str) -> None:
        self._evicted.pop(name, None)
        self._warned.pop(name, None)

    def _victims(self, name: str, status: InventoryStatus) -> list[Assignment]:
        failed = {
            each.pod_uid: each
            for each in status.assignments
            if each.reason in _FAILURES and each.ended_at is None and conditions.policy(status, each.resource).evict
        }
        if done := self._evicted.pop(name, set()) & failed.keys():
            self._evicted[name] = done
        # Only a binding proves that the pod is on this node.
        bound = {record.pod_uid for _, record in self._bindings.on_node(name)} if failed else set()
        return [each for uid, each in failed.items() if uid in bound and uid not in done]

    def _claim(self, name: str) -> bool:
        disrupted = self.disrupted()
        if name not in disrupted and len(disrupted) >= self.budget:
            return False
        self._claimed[name] = time.monotonic()
        return True

    async def _warn(self, stored: Stored, status: InventoryStatus) -> None:
        if self._warned.get(stored.name) != status.fingerprint:
            message = f"not tainting or evicting here: the budget of {self.budget} disrupted nodes is used up"
            log.warning("%s: %s", stored.name, message)
            event = events.Event(InventoryReason.BUDGET_EXCEEDED, message, str(status.handled_sequence), warning=True)
            await events.post(self._client, events.Subject(INVENTORIES, stored.name, stored.uid), event)
            self._warned[stored.name] = status.fingerprint

    async def _set_taint(self, name: str, *, tainted: bool) -> None:
        if (node := await self._client.get(NODES, name)) is None:
            return
        before = node["spec"].get("taints", [])
        taints = [taint for taint in before if taint["key"] != names.TAINT_KEY]
        if tainted == (len(taints) == len(before)):
            if tainted:
                taints.append(
                    {"key": names.TAINT_KEY, "value": InventoryReason.DEVICES_MISSING, "effect": "NoSchedule"}
                )
            patch = {"metadata": {"resourceVersion": node["metadata"]["resourceVersion"]}, "spec": {"taints": taints}}
            await self._client.patch(NODES, name, patch)
            log.info("%s %s", "tainted" if tainted else "removed the taint from", name)

    async def _evict(self, name: str, victim: Assignment) -> bool:
        try:
            await self._client.evict(PODS, victim.pod, victim.namespace, victim.pod_uid)
        except ApiError as error:
            if error.status == 429:
                log.warning("cannot evict %s/%s yet: %s", victim.namespace, victim.pod, error)
                return False
            if error.status not in (404, 409) and not events.namespace_is_going(error):
                raise
        else:
            self.evictions += 1
            log.info("evicted %s/%s: %s", victim.namespace, victim.pod, victim.message)
        self._evicted.setdefault(name, set()).add(victim.pod_uid)
        return True
