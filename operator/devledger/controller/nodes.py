"""The reconciler of one node: its inventory, its bindings, and the handlers of its fingerprint's changes."""

import logging
import time
from collections.abc import Awaitable, Container, Iterator, Mapping
from dataclasses import dataclass, field

from devledger.api.core import Node
from devledger.api.kinds import Phase
from devledger.api.model import Json, now
from devledger.api.reasons import ConditionType, InventoryReason, Trouble
from devledger.api.status import Assignment, ChangeType, InventoryStatus
from devledger.cluster import events
from devledger.cluster.client import ApiError, Client
from devledger.cluster.kinds import INVENTORIES, NODES, PODS
from devledger.controller import conditions, wanted_bindings
from devledger.controller.bindings import NO_NODE, Bindings
from devledger.controller.disruptions import Disruptions
from devledger.controller.inventories import Inventories, Stored
from devledger.controller.queue import all_of
from devledger.controller.settings import OperatorSettings
from devledger.controller.silence import Silence
from devledger.controller.wanted_bindings import Wanted

log = logging.getLogger(__name__)

_BAD_NEWS = (ChangeType.REMOVED, ChangeType.UNHEALTHY)


@dataclass
class NodeReconciler:
    client: Client
    settings: OperatorSettings
    nodes: Mapping[str, Node]
    inventories: Inventories
    bindings: Bindings
    disruptions: Disruptions
    silence: Silence
    waiting: Container[str]
    """The UIDs of the pinned pods that have not started."""
    unsettled: set[str] = field(default_factory=set)
    """Nodes with work that only time can finish. Each sweep comes back to them."""
    _closed: dict[str, set[str]] = field(default_factory=dict)
    """By node, the pods that its assignments name but that are not there."""
    _ended: dict[str, set[str]] = field(default_factory=dict)
    """By node, the pods that were ended for having a wrong device."""

    async def reconcile(self, name: str) -> None:
        if name == NO_NODE:
            await self._check_pending()
            return
        self.unsettled.add(name)
        stored = await self.inventories.current(name)
        status = stored.status() if stored else InventoryStatus()
        silent = self._is_silent(name, status)
        pods = wanted_bindings.by_pod(status.assignments)
        try:
            await all_of(*self._binding_work(name, pods, silent=silent))
        finally:  # One binding that cannot be written must not hide the node's condition.
            done = await self._reconcile_inventory(name, stored, status, silent=silent)
        unspoken = (record for _, record in self.bindings.on_node(name) if record.pod_uid not in pods)
        if done and all(record.phase == Phase.RELEASED for record in unspoken):
            self.unsettled.discard(name)

    async def _check_pending(self) -> None:
        """A pod that fails before it gets any device leaves no assignment to end its `Pending` binding."""
        pending = [(key, record) for key, record in self.bindings.on_node(NO_NODE) if record.phase == Phase.PENDING]
        await all_of(*(self.bindings.check_pod(*each) for each in pending if each[1].pod_uid not in self.waiting))

    def _is_silent(self, name: str, status: InventoryStatus) -> bool:
        ready = status.condition(ConditionType.READY)
        return self.silence.verdicts.get(name, ready is not None and ready.reason == InventoryReason.AGENT_SILENT)

    def _binding_work(
        self, name: str, pods: Mapping[str, list[Assignment]], *, silent: bool
    ) -> Iterator[Awaitable[None]]:
        for memory in (self._closed, self._ended):
            if kept := memory.pop(name, set()) & pods.keys():
                memory[name] = kept
        for uid, assignments in pods.items():
            if uid not in self._closed.get(name, ()) and (wanted := self._unmet(name, assignments)):
                yield self._bind(name, wanted)
        due = time.monotonic() - self.settings.sweep_period / 2
        for key, record in self.bindings.on_node(name):
            if record.phase != Phase.RELEASED and (silent or record.pod_uid not in pods) and record.checked_at < due:
                yield self.bindings.check_pod(key, record)

    def _unmet(self, name: str, assignments: list[Assignment]) -> Wanted | None:
        """One pod's news comes with all its node's assignments, so those that have not changed cost only a hash."""
        first = assignments[0]
        record = self.bindings.of_pod(f"{first.namespace}/{first.pod}", first.pod_uid)
        shows = hash((name, *(each.model_dump_json() for each in assignments))) if record else None
        if record and record.shows == shows:
            return None
        wanted = wanted_bindings.bound(name, assignments)
        if record is None or not self.bindings.is_settled(wanted) or self._must_end(name, wanted):
            return wanted
        record.shows = shows
        return None

    def _must_end(self, name: str, wanted: Wanted) -> bool:
        refused = (wanted.status.phase, wanted.status.reason) == (Phase.DEGRADED, Trouble.WRONG_DEVICE)
        return refused and self.settings.pins and wanted.spec.pod_uid not in self._ended.get(name, ())

    async def _bind(self, name: str, wanted: Wanted) -> None:
        spec = wanted.spec
        if not await self.bindings.ensure(wanted):
            self._closed.setdefault(name, set()).add(spec.pod_uid)
        elif self._must_end(name, wanted):
            # The kubelet would retry with the same devices for ever. A failed pod frees them, and gets replaced.
            patch = {"metadata": {"uid": spec.pod_uid}, "spec": {"activeDeadlineSeconds": 1}}
            try:
                await self.client.patch(PODS, spec.pod_name, patch, wanted.namespace)
                log.info("ended %s: %s", wanted.key, wanted.status.message)
            except ApiError as error:
                if error.status not in (404, 409, 422):  # The pod is gone, or another has its name.
                    raise
            self._ended.setdefault(name, set()).add(spec.pod_uid)

    async def _reconcile_inventory(
        self, name: str, stored: Stored | None, status: InventoryStatus, *, silent: bool
    ) -> bool:
        node = self.nodes.get(name)
        if node is None:
            self.disruptions.forget(name)
        if stored is None:
            if node:
                await self._create(name)
            return True
        # The watch on nodes may lag behind that on inventories.
        if node is None and stored.only_ours:
            if await self.client.get(NODES, name) is None:
                await self._delete(stored)
            return True

        blind = conditions.blindness(status, node_exists=node is not None, silent=silent)
        patch: Json = {}
        if (wanted := conditions.conditions(status, blind, stored.generation, now())) != status.conditions:
            patch["conditions"] = [condition.to_json() for condition in wanted]
        if status.reservations and not self.settings.pins:
            patch["reservations"] = None
        try:
            for change in status.changes:
                if change.sequence > (status.handled_sequence or 0):
                    event = events.Event(change.type, change.message, str(change.sequence), change.type in _BAD_NEWS)
                    await events.post(self.client, events.Subject(INVENTORIES, name, stored.uid), event)
                    patch["handledSequence"] = change.sequence
        finally:  # An Event that fails is tried again, and holds up neither conditions nor remedies.
            if patch:
                await self.inventories.patch_status(stored, patch)
            done = node is None or await self.disruptions.reconcile(node, stored, status, blind=blind is not None)
        return done

    async def _create(self, name: str) -> None:
        try:
            self.inventories.put(await self.client.create(INVENTORIES, {"metadata": {"name": name}}))
        except ApiError as error:
            if error.status != 409:
                raise
            self.inventories.doubt(name)

    async def _delete(self, stored: Stored) -> None:
        try:
            await self.client.delete(INVENTORIES, stored.name, preconditions={"resourceVersion": str(stored.version)})
        except ApiError:
            self.inventories.doubted.add(stored.name)
            raise
        self.inventories.drop(stored.name, stored.uid)
