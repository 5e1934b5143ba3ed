"""The rows of `devices`. Each is one device under one name on one node, and `hardware_id` ties them together."""

from collections.abc import Iterable

from sqlalchemy import Connection, bindparam, select

from devledger.archive.store import rows
from devledger.archive.store.rows import DeviceKey
from devledger.archive.store.schema import devices
from devledger.history.records import HoldRecord
from devledger.history.stored import DeviceFacts

_OF_NODE = select(devices).where(devices.c.node == bindparam("node")).order_by(devices.c.id)


class NodeDeviceRows:
    """One node's rows, for the length of a writer's transaction."""

    def __init__(self, connection: Connection, node: str) -> None:
        self.row_ids: dict[DeviceKey, int] = {}
        """The primary key of each row, oldest first."""
        self._connection = connection
        self._node = node
        self._read()

    def _read(self) -> None:
        self.row_ids = {}
        for row in self._connection.execute(_OF_NODE, {"node": self._node}):
            facts = DeviceFacts(row.resource, row.device, row.model, row.serial, row.parent)
            self.row_ids[DeviceKey(facts, row.hardware_id)] = row.id

    def adopt(self, identified: Iterable[DeviceKey]) -> None:
        """Gives the hardware ID that the agent has assigned to the rows of that device whose ID was only inferred."""
        assigned_ids: dict[tuple[str, str, str | None], str] = {}
        for key in identified:
            if key not in self.row_ids:
                assigned_ids.setdefault(key.facts.name_and_serial, key.hardware_id)

        changed = False
        for (facts, hardware_id), row_id in self.row_ids.items():
            assigned_id = assigned_ids.get(facts.name_and_serial, hardware_id)
            if assigned_id != hardware_id and hardware_id in facts.inferred_hardware_ids(self._node):
                self._connection.execute(devices.update().where(devices.c.id == row_id).values(hardware_id=assigned_id))
                changed = True
        if changed:
            self._read()

    def add_missing(self, records: Iterable[HoldRecord]) -> None:
        """Inserts a row for each device of the records that has none yet."""
        used = dict.fromkeys(DeviceKey.of(use) for record in records for use in record.uses)
        missing = [key for key in used if key not in self.row_ids]
        if not missing:
            return
        new_rows = []
        for row_id, key in enumerate(missing, rows.next_id(self._connection, devices)):
            self.row_ids[key] = row_id
            own_columns = {"id": row_id, "node": self._node, "device": key.facts.id, "hardware_id": key.hardware_id}
            new_rows.append(key.facts._asdict() | own_columns)
        rows.insert(self._connection, devices, new_rows)
