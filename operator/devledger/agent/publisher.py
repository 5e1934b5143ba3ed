"""Writes the agent's part of the inventory's status, on a difference only. `run` ends when it is cancelled."""

import asyncio
import time
from collections.abc import Callable, Sequence

from devledger.agent.loop import NodeLoop
from devledger.agent.observers.node import Observers
from devledger.api.model import now
from devledger.api.status import AgentStatus, Change
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import INVENTORIES
from devledger.cluster.patches import compute_merge_patch
from devledger.cluster.retry import retry_until_done
from devledger.history.buffer import key_of
from devledger.ledger import report
from devledger.ledger.changes import ChangeLog
from devledger.ledger.observations import Published
from devledger.ledger.shown import is_past
from devledger.ledger.snapshot import NodeSnapshot
from devledger.runtime.process import wait_and_clear

_LINGER_SECONDS = 0.25
_GATHER_SECONDS = 0.5
_YIELD_SECONDS = 0.02  # The kubelet hears of a new device first.
_OBJECT_BYTES = 1_400_000  # etcd takes 1.5 MiB, and the operator's fields need some of that.
_REFUSALS = (400, 403, 413, 422, 500)
_REFUSED_SECONDS = 3


def changed_fields(shown: AgentStatus, wanted: AgentStatus) -> set[str]:
    """None where only what is over and dealt with would go. That waits for a write with a better reason."""
    fields = {name for name in AgentStatus.model_fields if getattr(wanted, name) != getattr(shown, name)}
    if fields - {"assignments", "changes"} or shown.changes[-1:] != wanted.changes[-1:]:
        return fields
    staying = set(map(key_of, wanted.assignments))
    needed = [each for each in shown.assignments if each.ended_at is None or key_of(each) in staying]
    return set() if needed == wanted.assignments else fields


class Publisher:
    def __init__(
        self, client: Client, loop: NodeLoop, observers: Observers, published: Callable[[Sequence[Change]], None]
    ) -> None:
        """`published` gets the changes that the inventory shows, after each attempt to bring it up to date."""
        self.refusal: str | None = None
        """The API server's words, once it has been refusing the status for a while."""
        self.refusal_changed = asyncio.Event()
        self._client = client
        self._loop = loop
        self._observers = observers
        self._inventory = observers.inventory
        self._published = published
        self._log = ChangeLog()
        self._remembered = loop.snapshot.remembered()
        self._refused_since: float | None = None
        self._calm_from = 0.0
        """The clock's reading from which a fault is not part of a burst that has been written of."""

    async def run(self) -> None:
        loop, observers = self._loop, self._observers
        for event in (*(watch.synced for watch in observers.watches.values()), observers.allocations.probed):
            await event.wait()
        await loop.started.wait()
        loop.step()
        await loop.until(
            lambda node: observers.host.current and node.seen.configuration is observers.host.configuration, 30
        )
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._log_changes())
            with loop.reading() as stepped:
                while True:
                    node, revision = loop.snapshot, self._inventory.revision
                    await retry_until_done("writing the inventory's status")(self._write)
                    while node is loop.snapshot and revision == self._inventory.revision:
                        await wait_and_clear(stepped, None)
                    await self._gather(stepped)

    async def _log_changes(self) -> None:
        """Apart from the writes, so that a change is noted while they fail."""
        async for _ in self._loop.snapshots():
            await asyncio.sleep(_YIELD_SECONDS)
            self.logged(self._loop.snapshot)

    def logged(self, node: NodeSnapshot) -> ChangeLog:
        inventory = self._inventory
        if inventory.unresumed:
            self._log = self._log.resumed(inventory.unresumed, [*node.index.rows.devices, *self._remembered])
            inventory.unresumed, self._remembered = None, []
        self._log = self._log.after(
            node.index.rows.present, node.ledger.live.values(), inventory.handled_sequence, now()
        )
        return self._log

    async def _gather(self, stepped: asyncio.Event) -> None:
        """A new assignment goes out at once, with all its pod's containers, and so does the first of several faults.

        Anything else may ride with the next.
        """
        shown = {
            (each.pod_uid, each.container, each.resource, each.claim) for each in self._inventory.shown.assignments
        }
        started = time.monotonic()
        linger = self._loop.lingering(_LINGER_SECONDS)
        while True:
            node = self._loop.snapshot
            new = {key[0] for key, hold in node.ledger.live.items() if key not in shown and hold.has_devices}
            pods = filter(None, map(node.seen.pods.by_uid.get, new))
            unfinished = any(next(node.unallocated(pod), None) for pod in pods)
            urgent = new or node.index.flaps.fell_at > self._calm_from
            patience = _GATHER_SECONDS if unfinished else 0 if urgent else linger
            if (left := started + patience - time.monotonic()) <= 0:
                return
            await wait_and_clear(stepped, left)

    async def _write(self) -> None:
        node, inventory = self._loop.snapshot, self._inventory
        if node.index.flaps.fell_at > self._calm_from:
            self._calm_from = node.index.flaps.fell_at + self._loop.lingering(_LINGER_SECONDS)
        if inventory.uid is None:
            return
        wanted = report.fitted(report.status(node, self.logged(node)), _OBJECT_BYTES - inventory.other_bytes)
        if fields := changed_fields(inventory.shown, wanted):
            # Lists are replaced whole, so of what is shown only the mappings matter, for the keys that they lose.
            mappings = fields & {"summary", "on_change", "profile_versions"}
            shown = inventory.shown.model_dump(mode="json", exclude_defaults=True, include=mappings)
            status = wanted.model_dump(mode="json", exclude_defaults=True, include=fields)
            emptied = {AgentStatus.model_fields[name].alias: None for name in fields}
            patch = {"metadata": {"uid": inventory.uid}, "status": emptied | compute_merge_patch(shown, status)}
            try:
                await inventory.write(
                    wanted, self._client.patch(INVENTORIES, node.seen.node, patch, subresource="status")
                )
            except ApiError as error:
                if error.status in _REFUSALS:
                    self._note_refusal(str(error))
                raise
            if any(map(is_past, node.ledger.ended)):
                self._loop.tell(Published())
        self._note_refusal(None)
        self._published(wanted.changes)

    def _note_refusal(self, words: str | None) -> None:
        self._refused_since = (self._refused_since or time.monotonic()) if words else None
        lasting = self._refused_since is not None and time.monotonic() - self._refused_since > _REFUSED_SECONDS
        if lasting != bool(self.refusal):
            self.refusal = words[:1024] if words and lasting else None
            self.refusal_changed.set()
