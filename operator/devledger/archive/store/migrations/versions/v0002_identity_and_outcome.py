"""Adds hardware IDs to devices and changes, typed outcomes and device errors to holds, and measurements to uses.

The stored rows get IDs and outcomes from the functions that read stored histories, so the two tiers agree. That also
corrects the holds that were marked as failed although the cluster or the node had ended them. Devices
that several stored holds had at the same time are divided among them.

Those functions may change after this migration is released. A test therefore compares all that it writes into the
archives of the release before it with recorded values.
"""

from collections import defaultdict
from datetime import UTC, datetime

from alembic import op
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    Text,
    bindparam,
    case,
    column,
    func,
    select,
    table,
    text,
)

from devledger.api.status import Change
from devledger.archive.store.adjusting import adjust_all
from devledger.archive.store.schema import AnyText
from devledger.history.stored import DeviceFacts, HardwareGuesser, Sighting, parse_outcome, with_hardware_ids
from devledger.history.tenures import Tenure, find_hardware_id_at

revision = "0002"
down_revision = "0001"

_TEXT = Text().with_variant(Text(collation="C"), "postgresql")
_WRONG_DEVICE_SECONDS = 30
_LAST_SECOND = 2**37  # It stands in for the end of a running use, which is too late for a `datetime`.

_TenuresByName = defaultdict[tuple[str, str | None, str], list[Tenure]]
"""By node, resource and device name, the cards that were held under that name."""


def _text_columns(*names: str) -> list[Column[str]]:
    return [Column(name, AnyText) for name in names]


_holds = table(
    "holds",
    *_text_columns("outcome", "ended_by"),
    column("failed", Boolean),
    *(column(name, BigInteger) for name in ("exit_code", "started_at", "ended_at", "pod_created_at")),
)
_devices = table(
    "devices",
    column("id"),
    column("inferred", Boolean),
    *_text_columns("node", "resource", "device", "model", "serial", "parent", "hardware_id"),
)
_uses = table("uses", column("device_id"), column("hold_started_at"), column("ended_at"))
_changes = table(
    "changes",
    column("time"),
    column("sequence"),
    column("inferred", Boolean),
    *_text_columns("node", "type", "device", "resource", "message", "hardware_id", "replaced", "replaced_hardware_id"),
)


def upgrade() -> None:
    op.add_column("lapses", Column("node_joined_at", BigInteger))
    op.add_column("lapses", Column("is_outage", Boolean))
    op.add_column("cursors", Column("label_keys", _TEXT))
    op.add_column("holds", Column("ended_by", _TEXT))
    op.add_column("holds", Column("restarts", BigInteger))
    for name in ("errors", "health_changes", "disturbances", "kernel_log", "preempted_by"):
        op.add_column("holds", Column(name, _TEXT))
    op.add_column("holds", Column("lacks_files", Boolean))
    op.add_column("uses", Column("containers", _TEXT))
    op.add_column("uses", Column("claims", _TEXT))
    for name in ("idle_since", "counted_until", "last_idle_start", "active_seconds", "idle_seconds", "peak_memory_mib"):
        op.add_column("uses", Column(name, BigInteger))
    op.add_column("uses", Column("energy_wh", Double))
    op.add_column("devices", Column("hardware_id", _TEXT))
    for name in ("hardware_id", "replaced", "replaced_hardware_id", "code"):
        op.add_column("changes", Column(name, _TEXT))
    op.add_column("changes", Column("skipped", BigInteger))
    for name in ("devices", "changes"):
        op.add_column(name, Column("inferred", Boolean))
    op.add_column("devices", Column("details", _TEXT))

    connection = op.get_bind()
    _set_typed_outcomes(connection)
    tenures_by_name = _identify_devices(connection)
    _identify_changes(connection, tenures_by_name)
    # This makes the archive copy each history once more. A history says more than the rows do, such as why a hold was
    # degraded.
    connection.execute(text("UPDATE cursors SET history_uid = NULL"))

    op.create_index("devices_by_hardware", "devices", [text("substr(hardware_id, 1, 253)")])
    op.create_index("changes_by_hardware", "changes", [text("substr(hardware_id, 1, 253)"), "time"])
    for name in ("replaced", "replaced_hardware_id"):
        is_set = text(f"{name} IS NOT NULL")
        prefix = text(f"substr({name}, 1, 253)")
        op.create_index(f"changes_by_{name}", "changes", [prefix], sqlite_where=is_set, postgresql_where=is_set)
    is_inferred = column("inferred", Boolean).is_(True)
    op.create_index("inferred_changes", "changes", ["node"], sqlite_where=is_inferred, postgresql_where=is_inferred)

    _create_billing_tables()
    adjust_all(connection)


def _create_billing_tables() -> None:
    op.create_index("uses_by_device_and_end", "uses", ["device_id", "ended_at"])
    op.create_table(
        "adjustments",
        *(Column(name, BigInteger, primary_key=True) for name in ("hold_id", "position", "started_at")),
        *(Column(name, BigInteger, nullable=False) for name in ("device_id", "ended_at", "rate", "estimated_rate")),
        *(Column(name, BigInteger) for name in ("measured_seconds", "idle_seconds")),
        sqlite_with_rowid=False,
    )
    op.create_index("adjustments_by_device", "adjustments", ["device_id", "ended_at"])
    op.create_index("adjustments_by_end", "adjustments", ["ended_at", "started_at"])
    op.create_table(
        "listings",
        Column("node", _TEXT, nullable=False),
        Column("device_id", BigInteger, nullable=False),
        Column("since", BigInteger),
        Column("until", BigInteger, nullable=False),
    )
    op.create_index("listings_by_node", "listings", ["node"])


def _set_typed_outcomes(connection: Connection) -> None:
    """Sets `ended_by`, `failed` and `exit_code` from the outcome. There are few outcomes, so one UPDATE does it."""
    outcomes = connection.scalars(select(_holds.c.outcome).distinct().where(_holds.c.outcome.is_not(None))).all()
    if not outcomes:
        return
    endings = [parse_outcome(outcome, None) for outcome in outcomes]
    ended_by_cases = [(_holds.c.outcome == ending.outcome, str(ending.ended_by)) for ending in endings]
    ended_by = case(*ended_by_cases)
    has_failed = _holds.c.outcome.in_([ending.outcome for ending in endings if ending.failed])
    # The exit code of a pod that failed through no fault of its own is one that the kubelet or the runtime made up.
    not_at_fault = [ending.outcome for ending in endings if ending.outcome.startswith("Failed") and not ending.failed]
    exit_code = case((_holds.c.outcome.in_(not_at_fault), None), else_=_holds.c.exit_code)
    update = _holds.update().where(_holds.c.outcome.is_not(None))
    connection.execute(update.values(ended_by=ended_by, failed=has_failed, exit_code=exit_code))
    _excuse_wrong_device_holds(connection)


def _excuse_wrong_device_holds(connection: Connection) -> None:
    """Marks the holds of pods that got a wrong device as ended by the cluster, and not as failed.

    The operator ended such a pod by giving it a deadline of one second. The row does not say so. But unlike a pod that
    overran its own deadline, this one was over at once, and its container never ran.
    """
    wrong_device = _holds.update().where(
        _holds.c.outcome == "Failed: DeadlineExceeded",
        _holds.c.exit_code.is_(None),
        _holds.c.pod_created_at.is_not(None),  # Without that, the hold is from before exit codes were kept.
        _holds.c.ended_at - _holds.c.started_at <= _WRONG_DEVICE_SECONDS,
    )
    connection.execute(wrong_device.values(ended_by="Cluster", failed=False))


def _to_datetime(seconds: int) -> datetime:
    return datetime.fromtimestamp(min(seconds, _LAST_SECOND), UTC)


def _identify_devices(connection: Connection) -> _TenuresByName:
    """Infers each device's hardware ID. The times of its uses tell a renamed device from two with one serial number."""
    first_start, last_end = func.min(_uses.c.hold_started_at), func.max(_uses.c.ended_at)
    spans = select(_uses.c.device_id, first_start, last_end).group_by(_uses.c.device_id)
    span_by_row = {row_id: (start, end) for row_id, start, end in connection.execute(spans)}

    facts_by_node: defaultdict[str, dict[int, DeviceFacts]] = defaultdict(dict)
    for row in connection.execute(select(_devices)):
        facts_by_node[row.node][row.id] = DeviceFacts(row.resource, row.device, row.model, row.serial, row.parent)

    identified = []
    tenures_by_name: _TenuresByName = defaultdict(list)
    for node, facts_by_row in facts_by_node.items():
        sightings = []
        for row_id in facts_by_row.keys() & span_by_row.keys():
            start, end = span_by_row[row_id]
            sightings.append(Sighting(facts_by_row[row_id], _to_datetime(start), _to_datetime(end)))
        guesser = HardwareGuesser(node, (), sightings)
        for row_id, facts in facts_by_row.items():
            hardware_id = guesser.guess(facts)
            identified.append({"row_id": row_id, "hardware_id": hardware_id, "inferred": True})
            if row_id in span_by_row:
                start, end = span_by_row[row_id]
                tenures_by_name[node, facts.resource, facts.id].append(Tenure(start, end, hardware_id))
    if identified:
        connection.execute(_devices.update().where(_devices.c.id == bindparam("row_id")), identified)
    return tenures_by_name


def _identify_changes(connection: Connection, tenures_by_name: _TenuresByName) -> None:
    """Infers the hardware IDs of each change that is about a device."""
    identified = []
    for row in connection.execute(select(_changes).where(_changes.c.device != "")).mappings():
        change = with_hardware_ids(row["node"], Change.model_validate(row))
        ids = change.model_dump(include={"hardware_id", "replaced", "replaced_hardware_id"}, by_alias=False)
        tenures = tenures_by_name[row["node"], change.resource, change.device]
        ids["hardware_id"] = find_hardware_id_at(row["time"], tenures) or change.hardware_id
        ids["inferred"] = True
        identified.append(ids | {"of_node": row["node"], "of_time": row["time"], "of_sequence": row["sequence"]})
    if identified:
        same_row = (
            _changes.c.node == bindparam("of_node"),
            _changes.c.time == bindparam("of_time"),
            _changes.c.sequence == bindparam("of_sequence"),
        )
        connection.execute(_changes.update().where(*same_row), identified)
