"""Keeps what inventories say of their devices: the facts that a bill can select by, and the table `listings`.

A listing is a time in which a node's inventory listed a device. history/presence.py reads the unheld hours from them.
"""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import Connection, bindparam, select

from devledger.api.status import Device
from devledger.archive.store import rows
from devledger.archive.store.devices import NodeDeviceRows
from devledger.archive.store.rows import DeviceKey
from devledger.archive.store.schema import RUNNING, listings, to_seconds
from devledger.devices.partitions import name_billed_model, select_fleet_rows
from devledger.history.presence import encode_details
from devledger.history.stored import DeviceFacts

_OF_NODE = listings.c.node == bindparam("of", type_=listings.c.node.type)
_SELECT_LISTINGS = select(listings.c.device_id, listings.c.until).where(_OF_NODE)


def _build_key(row: Device) -> DeviceKey:
    facts = DeviceFacts.of(row.resource, row)._replace(model=name_billed_model(row))
    return DeviceKey(facts, row.hardware_id or "")


def copy_rows(connection: Connection, node: str, inventory_rows: Sequence[Device], now: datetime) -> None:
    """Stores the rows' details, and makes the node's open listings those of these rows."""
    inventory_rows = [row for row in inventory_rows if row.hardware_id]  # An agent before 0.2.0 gives none.
    key_by_hardware: dict[str, DeviceKey] = {}
    for row in select_fleet_rows(inventory_rows):
        key = _build_key(row)
        key_by_hardware.setdefault(key.hardware_id, key)

    device_rows = NodeDeviceRows(connection, node)
    device_rows.adopt_assigned_ids(_build_key(row) for row in inventory_rows)
    device_rows.add_keys(key_by_hardware.values())
    device_rows.set_details({(row.resource, row.hardware_id): encode_details(row) for row in inventory_rows})

    stored = connection.execute(_SELECT_LISTINGS, {"of": node}).all()
    open_ids = {device_id for device_id, until in stored if until == RUNNING}
    listed_ids = {device_rows.row_ids[key] for key in key_by_hardware.values()}
    if open_ids - listed_ids:
        has_left = (listings.c.until == RUNNING) & listings.c.device_id.in_(open_ids - listed_ids)
        connection.execute(listings.update().where(_OF_NODE, has_left).values(until=to_seconds(now)), {"of": node})
    since = to_seconds(now) if stored else None
    new_rows = [
        {"node": node, "device_id": row_id, "since": since, "until": RUNNING} for row_id in listed_ids - open_ids
    ]
    rows.insert(connection, listings, new_rows)


def close_listings(connection: Connection, node: str, gone_at: datetime) -> None:
    """Ends the listings of a node that has gone. An earlier time corrects one that the archive noted late."""
    time = to_seconds(gone_at)
    spans_the_time = (listings.c.since.is_(None) | (listings.c.since <= time)) & (listings.c.until > time)
    connection.execute(listings.update().where(_OF_NODE, spans_the_time).values(until=time), {"of": node})
