"""Tracks the node's own DeviceInventory as the API server has it.

The publisher needs to know which status the API server has. Two things tell it: the responses to its own writes, and
the watch, which lags behind them. A watch event is therefore applied only if it is newer than the last write, and one
that arrives during a write is deferred until the write's resourceVersion is known.
"""

from collections.abc import Awaitable, Collection

import orjson

from devledger.agent.observers.inbox import Inbox
from devledger.api.model import Json
from devledger.api.status import AgentStatus, InventoryStatus, KeptDevices, NamedSuspect, Reservation
from devledger.cluster.watch import version_of
from devledger.history.use_activity import find_silent_since
from devledger.ledger.observations import Adopted


def _hash_agent_status(obj: Json) -> int:
    """Hashes the agent's part of the status. Most events leave that part unchanged, and parsing it is slow."""
    status = obj.get("status") or {}
    return hash(orjson.dumps([status.get(field.alias) for field in AgentStatus.model_fields.values()]))


class InventoryObserver:
    """The `Store` of the watch on the node's inventory."""

    def __init__(self, inbox: Inbox) -> None:
        self.uid: str | None = None
        """None while there is no inventory."""
        self.spec_and_generation: tuple[Json, int] | None = None
        """The last spec stays in force while the inventory is deleted."""
        self.reservations: tuple[Reservation, ...] = ()
        self.kept: tuple[KeptDevices, ...] = ()
        self.suspects: tuple[NamedSuspect, ...] = ()
        self.handled_sequence = 0
        self.bytes_without_status = 0
        self.published = AgentStatus()
        """The agent's part of the status, as the API server has it."""
        self.status_to_resume: InventoryStatus | None = None
        """The status of an inventory that this process sees for the first time. The change log continues from it."""
        self.revision = 0
        """Increases whenever someone else has changed `published` or `suspects`."""
        self._inbox = inbox
        self._key = ""
        self._resource_version = 0
        self._status_hash = 0
        self._is_writing = False
        self._deferred: Json | None = None
        """The watch's latest object, if its status was not applied."""

    def put(self, key: str, obj: Json) -> None:
        self._key = key
        metadata = obj["metadata"]
        status = obj.get("status") or {}
        version = version_of(obj)
        previous_inputs = (self.spec_and_generation, self.reservations, self.kept)

        if metadata["uid"] != self.uid:
            self._adopt(obj)
        elif version > self._resource_version and not self._is_writing:  # Otherwise it may be the agent's own write.
            self._apply_status(obj)
        self._deferred = None if version == self._resource_version else obj

        self.spec_and_generation = (obj.get("spec") or {}, metadata["generation"])
        self.reservations = tuple(Reservation.model_validate(entry) for entry in status.get("reservations", ()))
        self.kept = tuple(KeptDevices.model_validate(entry) for entry in status.get("kept", ()))
        self.handled_sequence = status.get("handledSequence", 0)
        self.bytes_without_status = len(orjson.dumps(obj | {"status": None}))
        suspects = tuple(NamedSuspect.model_validate(entry) for entry in status.get("suspects", ()))
        if suspects != self.suspects:
            self.suspects = suspects
            self.revision += 1
            self._inbox.wake_loop()
        # The operator's conditions and `handledSequence` are no reason for a new snapshot.
        if previous_inputs != (self.spec_and_generation, self.reservations, self.kept):
            self._inbox.wake_loop()

    def drop(self, key: str, last: Json | None) -> None:
        self.uid = None
        self._deferred = None

    def keys(self) -> Collection[str]:
        return [self._key] if self.uid else []

    def on_listed(self) -> None:
        """Trusts a list even if it is older than the agent's last write, as it is after a restore of etcd."""
        if self._deferred:
            self._apply_status(self._deferred)
        self._inbox.wake_loop()

    async def track_write(self, status: AgentStatus, request: Awaitable[Json]) -> None:
        """Awaits the request that writes `status`, and then takes `status` as published."""
        self._is_writing = True
        try:
            response = await request
            if self.uid == response["metadata"]["uid"] and self._resource_version <= version_of(response):
                self.published = status
                self._resource_version = version_of(response)
                self._status_hash = _hash_agent_status(response)
        finally:
            self._is_writing = False
            if self._deferred and version_of(self._deferred) >= self._resource_version:
                self._apply_status(self._deferred)

    def _adopt(self, obj: Json) -> None:
        """Starts to track an inventory with a new UID, and hands its assignments to the ledger."""
        status = InventoryStatus.model_validate(obj.get("status") or {})
        self.published = status
        self.status_to_resume = status
        self.uid = obj["metadata"]["uid"]
        self._resource_version = version_of(obj)
        self._status_hash = _hash_agent_status(obj)
        self.revision += 1
        self._inbox.tell(Adopted(tuple(status.assignments), find_silent_since(status), tuple(status.unheld_uses)))

    def _apply_status(self, obj: Json) -> None:
        self._resource_version = version_of(obj)
        self._deferred = None
        status_hash = _hash_agent_status(obj)
        if status_hash != self._status_hash:
            self.published = AgentStatus.model_validate(obj.get("status") or {})
            self._status_hash = status_hash
            self.revision += 1
            self._inbox.wake_loop()
