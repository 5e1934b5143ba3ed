"""Hardware IDs for devices and changes, and typed outcomes for holds.

The stored rows get both from the functions that read stored histories, so the two tiers agree. That also corrects the
holds that were marked as failed although the cluster or the node had ended them.
"""

from collections import defaultdict
from datetime import UTC, datetime

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Connection, Text, bindparam, case, column, func, select, table, text

from devledger.api.status import Change
from devledger.archive.store.schema import AnyText
from devledger.history.stored import DeviceFacts, HardwareGuesser, Sighting, parse_outcome, with_hardware_ids

revision = "0002"
down_revision = "0001"

_TEXT = Text().with_variant(Text(collation="C"), "postgresql")
_WRONG_DEVICE_SECONDS = 30
_LAST_SECOND = 2**37  # Before the year 10000, with which Python's times end.


def _texts(*names: str) -> list[Column[str]]:
    return [Column(name, AnyText) for name in names]


_holds = table(
    "holds",
    *_texts("outcome", "ended_by"),
    column("failed", Boolean),
    *(column(name, BigInteger) for name in ("exit_code", "started_at", "ended_at", "pod_created_at")),
)
_devices = table(
    "devices", column("id"), *_texts("node", "resource", "device", "model", "serial", "parent", "hardware_id")
)
_uses = table("uses", column("device_id"), column("hold_started_at"), column("ended_at"))
_changes = table(
    "changes",
    column("time"),
    column("sequence"),
    *_texts("node", "type", "device", "resource", "message", "hardware_id", "replaced", "replaced_hardware_id"),
)


def upgrade() -> None:
    op.add_column("holds", Column("ended_by", _TEXT))
    op.add_column("holds", Column("restarts", BigInteger))
    op.add_column("uses", Column("containers", _TEXT))
    op.add_column("devices", Column("hardware_id", _TEXT))
    for name in ("hardware_id", "replaced", "replaced_hardware_id"):
        op.add_column("changes", Column(name, _TEXT))

    connection = op.get_bind()
    _type_outcomes(connection)
    _identify_devices(connection)
    _identify_changes(connection)
    # Each history is copied once more, since its holds say more than their rows do, such as why one was degraded.
    connection.execute(text("UPDATE cursors SET history_uid = NULL"))

    op.create_index("devices_by_hardware", "devices", [text("substr(hardware_id, 1, 253)")])
    op.create_index("changes_by_hardware", "changes", [text("substr(hardware_id, 1, 253)"), "time"])
    for name in ("replaced", "replaced_hardware_id"):
        is_set = text(f"{name} IS NOT NULL")
        head = text(f"substr({name}, 1, 253)")
        op.create_index(f"changes_by_{name}", "changes", [head], sqlite_where=is_set, postgresql_where=is_set)


def _type_outcomes(connection: Connection) -> None:
    """There are few different outcomes, so one pass over the holds sets them all."""
    outcomes = connection.scalars(select(_holds.c.outcome).distinct().where(_holds.c.outcome.is_not(None))).all()
    if not outcomes:
        return
    endings = [parse_outcome(outcome, None) for outcome in outcomes]
    ended_by = case(*((_holds.c.outcome == ending.outcome, str(ending.ended_by)) for ending in endings))
    has_failed = _holds.c.outcome.in_([ending.outcome for ending in endings if ending.failed])
    # The exit code of a pod that failed through no fault of its own is one that the kubelet or the runtime made up.
    not_at_fault = [ending.outcome for ending in endings if ending.outcome.startswith("Failed") and not ending.failed]
    exit_code = case((_holds.c.outcome.in_(not_at_fault), None), else_=_holds.c.exit_code)
    update = _holds.update().where(_holds.c.outcome.is_not(None))
    connection.execute(update.values(ended_by=ended_by, failed=has_failed, exit_code=exit_code))

    # The operator ended a pod that got a wrong device by giving it a deadline of one second. Its row does not say so,
    # but unlike a pod that overran its own deadline, it was over at once and its container never ran.
    wrong_device = _holds.update().where(
        _holds.c.outcome == "Failed: DeadlineExceeded",
        _holds.c.exit_code.is_(None),
        _holds.c.pod_created_at.is_not(None),  # Without that, the hold is from before exit codes were kept.
        _holds.c.ended_at - _holds.c.started_at <= _WRONG_DEVICE_SECONDS,
    )
    connection.execute(wrong_device.values(ended_by="Cluster", failed=False))


def _moment(seconds: int) -> datetime:
    return datetime.fromtimestamp(min(seconds, _LAST_SECOND), UTC)


def _identify_devices(connection: Connection) -> None:
    spans = select(_uses.c.device_id, func.min(_uses.c.hold_started_at), func.max(_uses.c.ended_at))
    span_by_row = {row_id: (start, end) for row_id, start, end in connection.execute(spans.group_by(_uses.c.device_id))}

    facts_by_node: defaultdict[str, dict[int, DeviceFacts]] = defaultdict(dict)
    for row in connection.execute(select(_devices)):
        facts_by_node[row.node][row.id] = DeviceFacts(row.resource, row.device, row.model, row.serial, row.parent)

    identified = []
    for node, facts_by_row in facts_by_node.items():
        sightings = []
        for row_id in facts_by_row.keys() & span_by_row.keys():
            start, end = span_by_row[row_id]
            sightings.append(Sighting(facts_by_row[row_id], _moment(start), _moment(end)))
        guesser = HardwareGuesser(node, (), sightings)
        identified += [
            {"row_id": row_id, "hardware_id": guesser.guess(facts)} for row_id, facts in facts_by_row.items()
        ]
    if identified:
        connection.execute(_devices.update().where(_devices.c.id == bindparam("row_id")), identified)


def _identify_changes(connection: Connection) -> None:
    identified = []
    for row in connection.execute(select(_changes).where(_changes.c.device != "")).mappings():
        change = with_hardware_ids(row["node"], Change.model_validate(row))
        ids = change.model_dump(include={"hardware_id", "replaced", "replaced_hardware_id"}, by_alias=False)
        identified.append(ids | {"of_node": row["node"], "of_time": row["time"], "of_sequence": row["sequence"]})
    if identified:
        same_row = (
            _changes.c.node == bindparam("of_node"),
            _changes.c.time == bindparam("of_time"),
            _changes.c.sequence == bindparam("of_sequence"),
        )
        connection.execute(_changes.update().where(*same_row), identified)
