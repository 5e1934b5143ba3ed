"""Keeps the rows of `devices`. A row is one device under one name on one node.

A device that was renamed or moved has several rows, which share a `hardware_id`. The rows from before agents assigned
hardware IDs have one that was inferred from their other columns, and are marked as `inferred`. Such a row takes over
the agent's ID when the device is next seen, so that a device's past does not break in two at the upgrade. An ID that
the agent has assigned is never replaced.
"""

from collections.abc import Iterable, Mapping

from sqlalchemy import Connection, bindparam, select

from devledger.archive.store import rows
from devledger.archive.store.rows import DeviceKey
from devledger.archive.store.schema import devices
from devledger.history.records import HoldRecord
from devledger.history.stored import DeviceFacts

_SELECT_NODE_DEVICES = select(devices).where(devices.c.node == bindparam("node")).order_by(devices.c.id)


class NodeDeviceRows:
    """One node's rows. An instance is valid only within the write transaction that made it."""

    def __init__(self, connection: Connection, node: str) -> None:
        self.row_ids: dict[DeviceKey, int] = {}
        """The primary key of each row, oldest first."""
        self._connection = connection
        self._node = node
        self._inferred_rows: dict[int, DeviceFacts] = {}
        self._details: dict[int, str | None] = {}
        self._assigned_ids: set[str] = set()
        """The hardware IDs that are known to come from the agent."""
        self._read_rows()

    def _read_rows(self) -> None:
        self.row_ids = {}
        self._inferred_rows = {}
        for row in self._connection.execute(_SELECT_NODE_DEVICES, {"node": self._node}):
            facts = DeviceFacts(row.resource, row.device, row.model, row.serial, row.parent)
            self.row_ids[DeviceKey(facts, row.hardware_id)] = row.id
            self._details[row.id] = row.details
            if row.inferred:
                self._inferred_rows[row.id] = facts
            else:
                self._assigned_ids.add(row.hardware_id)

    def adopt_assigned_ids(self, identified: Iterable[DeviceKey]) -> None:
        """Replaces the inferred hardware IDs in the rows of these devices with those that the agent has assigned."""
        assigned_id_by_name: dict[tuple[str, str, str | None], str] = {}
        for key in identified:
            self._assigned_ids.add(key.hardware_id)
            assigned_id_by_name.setdefault(key.facts.name_and_serial, key.hardware_id)

        changed = False
        for row_id, facts in self._inferred_rows.items():
            assigned_id = assigned_id_by_name.get(facts.name_and_serial)
            if assigned_id:
                update = devices.update().where(devices.c.id == row_id)
                self._connection.execute(update.values(hardware_id=assigned_id, inferred=False))
                changed = True
        if changed:
            self._read_rows()

    def add_missing(self, records: Iterable[HoldRecord]) -> None:
        """Inserts a row for each device of the records that has none yet. `adopt_assigned_ids` must come first."""
        self.add_keys(DeviceKey.of(use) for record in records for use in record.uses)

    def set_details(self, details_by_device: Mapping[tuple[str | None, str | None], str]) -> None:
        """Stores the details that have changed. They are given by resource and hardware ID."""
        changed = []
        for key, row_id in self.row_ids.items():
            details = details_by_device.get((key.facts.resource, key.hardware_id))
            if details is not None and details != self._details.get(row_id):
                changed.append({"row_id": row_id, "details": details})
        if changed:
            self._connection.execute(devices.update().where(devices.c.id == bindparam("row_id")), changed)

    def add_keys(self, keys: Iterable[DeviceKey]) -> None:
        missing = dict.fromkeys(key for key in keys if key not in self.row_ids)  # A set that keeps its order.
        if not missing:
            return
        new_rows = []
        for row_id, key in enumerate(missing, rows.next_id(self._connection, devices)):
            self.row_ids[key] = row_id
            own_columns = {
                "id": row_id,
                "node": self._node,
                "device": key.facts.id,
                "hardware_id": key.hardware_id,
                "inferred": key.hardware_id not in self._assigned_ids,
            }
            new_rows.append(key.facts._asdict() | own_columns)
        rows.insert(self._connection, devices, new_rows)
