"""Files the changes that were recorded without a hardware ID under the right one. history/tenures.py has the rule."""

from collections.abc import Iterable, Sequence

from sqlalchemy import Connection, bindparam, func, select

from devledger.archive.store.rows import DeviceKey
from devledger.archive.store.schema import IS_INFERRED_CHANGE, RUNNING, changes, devices, uses
from devledger.history.tenures import Tenure, find_hardware_id_at

_SELECT_INFERRED_NAMES = (
    select(changes.c.resource, changes.c.device)
    .where(changes.c.node == bindparam("node"), IS_INFERRED_CHANGE)
    .distinct()
)


def adopt_assigned_ids(connection: Connection, node: str, identified: Iterable[DeviceKey]) -> None:
    """Settles the hardware IDs in the changes of these devices. Their rows in `devices` must be settled first."""
    inferred_names = connection.execute(_SELECT_INFERRED_NAMES, {"node": node}).all()
    if not inferred_names:
        return
    assigned_id_by_name: dict[tuple[str, str], str] = {}
    for key in identified:
        assigned_id_by_name.setdefault((key.facts.resource, key.facts.id), key.hardware_id)

    for resource, device in inferred_names:
        assigned_id = assigned_id_by_name.get((resource or "", device))
        if assigned_id:
            tenures = _read_tenures(connection, node, resource, device)
            tenures.append(Tenure(RUNNING, RUNNING, assigned_id))
            _settle_changes(connection, node, resource, device, tenures)


def _read_tenures(connection: Connection, node: str, resource: str | None, device: str) -> list[Tenure]:
    query = (
        select(func.min(uses.c.hold_started_at), func.max(uses.c.ended_at), devices.c.hardware_id)
        .join_from(devices, uses, uses.c.device_id == devices.c.id)
        .where(devices.c.node == node, devices.c.resource == resource, devices.c.device == device)
        .group_by(devices.c.hardware_id)
    )
    return [Tenure(*row) for row in connection.execute(query)]


def _settle_changes(
    connection: Connection, node: str, resource: str | None, device: str, tenures: Sequence[Tenure]
) -> None:
    of_name = changes.c.node == node, changes.c.resource == resource, changes.c.device == device, IS_INFERRED_CHANGE
    for time in connection.scalars(select(changes.c.time).where(*of_name).distinct()).all():
        update = changes.update().where(*of_name, changes.c.time == time).values(inferred=False)
        hardware_id = find_hardware_id_at(time, tenures)
        if hardware_id:
            update = update.values(hardware_id=hardware_id)
        connection.execute(update)
