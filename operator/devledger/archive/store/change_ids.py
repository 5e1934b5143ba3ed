"""Files the changes that were recorded without a hardware ID under the ID that their device's holds have.

Such a change names its device, but has no serial number, and two cards may have had that name in turn. So it belongs to
the card that had the name both before and after it. A change between two cards keeps an ID made from the name alone.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select

from devledger.archive.store.rows import DeviceKey
from devledger.archive.store.schema import IS_INFERRED_CHANGE, RUNNING, changes, devices, uses

_SELECT_INFERRED_NAMES = (
    select(changes.c.resource, changes.c.device)
    .where(changes.c.node == bindparam("node"), IS_INFERRED_CHANGE)
    .distinct()
)


class Tenure(NamedTuple):
    """A time in which a card is known to have had a name, in seconds since the epoch."""

    since: int
    until: int
    hardware_id: str


def find_hardware_id_at(time: int, tenures: Sequence[Tenure]) -> str | None:
    """Returns the card that had the name at that time, or None if the tenures do not tell."""
    candidates = set()
    earlier = [tenure for tenure in tenures if tenure.since <= time]
    if earlier:
        candidates.add(max(earlier, key=lambda tenure: tenure.since).hardware_id)
    later = [tenure for tenure in tenures if tenure.until >= time]
    if later:
        candidates.add(min(later, key=lambda tenure: tenure.until).hardware_id)
    return candidates.pop() if len(candidates) == 1 else None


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
