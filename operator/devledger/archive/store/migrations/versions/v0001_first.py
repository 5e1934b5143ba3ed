"""Creates the first schema: holds with their uses and labels, hardware changes, and the state of the copying.

The tables are spelled out here and not taken from `schema.py`, which describes only the newest schema.
"""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, PrimaryKeyConstraint, Text, text

revision = "0001"
down_revision = None

_TEXT = Text().with_variant(Text(collation="C"), "postgresql")


def _required(column_type: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, column_type, nullable=False) for name in names]


def _optional(column_type: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, column_type) for name in names]


def _id_column() -> Column[int]:
    return Column("id", BigInteger().with_variant(Integer(), "sqlite"), primary_key=True, autoincrement=False)


def _prefix_of(column: str) -> str:
    return f"substr({column}, 1, 253)"


def _create_index(name: str, table: str, *parts: str, where: str | None = None, unique: bool = False) -> None:
    condition = text(where) if where else None
    expressions = [text(part) for part in parts]
    op.create_index(name, table, expressions, unique=unique, sqlite_where=condition, postgresql_where=condition)


def upgrade() -> None:
    _create_holds()
    _create_devices()
    _create_uses()
    _create_labels()
    _create_changes()
    _create_cursors_and_lapses()


def _create_holds() -> None:
    op.create_table(
        "holds",
        _id_column(),
        *_required(BigInteger, "started_at", "ended_at"),
        *_optional(BigInteger, "pod_created_at", "exit_code", "digest"),
        *_required(Boolean, "failed", "start_estimated", "end_estimated", "vanished"),
        *_required(_TEXT, "node", "namespace", "pod", "pod_uid"),
        *_optional(_TEXT, "owner", "workload", "outcome"),
        *_required(_TEXT, "containers"),
    )
    period = "started_at", "ended_at"
    _create_index("holds_by_uid", "holds", _prefix_of("pod_uid"), "node", unique=True)
    _create_index("holds_by_pod", "holds", _prefix_of("pod"))
    _create_index("holds_by_owner", "holds", _prefix_of("owner"), *period)
    _create_index("holds_by_workload", "holds", _prefix_of("workload"), *period, where="workload IS NOT NULL")
    _create_index("holds_by_namespace", "holds", _prefix_of("namespace"), *period)
    _create_index("holds_by_node", "holds", _prefix_of("node"), *period)
    _create_index("holds_by_start", "holds", *period)
    _create_index("holds_by_end", "holds", "ended_at", "node")
    _create_index("bare_holds", "holds", "ended_at", where="pod_created_at IS NULL")


def _create_devices() -> None:
    op.create_table(
        "devices",
        _id_column(),
        *_required(_TEXT, "node", "resource", "device"),
        *_optional(_TEXT, "model", "serial", "parent"),
    )
    _create_index("devices_by_node", "devices", "node")
    for column in "device", "serial", "parent":
        _create_index(f"devices_by_{column}", "devices", _prefix_of(column))


def _create_uses() -> None:
    op.create_table(
        "uses",
        *_required(BigInteger, "hold_id", "device_id", "hold_started_at", "started_at", "ended_at"),
        *_required(Double, "share"),
        *_optional(BigInteger, "memory_mib"),
        *_required(Integer, "position"),
        *_required(Boolean, "estimated"),
        PrimaryKeyConstraint("hold_id", "position"),
        sqlite_with_rowid=False,
    )
    _create_index("uses_by_device", "uses", "device_id", "hold_started_at", "ended_at")
    _create_index("uses_by_end", "uses", "ended_at", "started_at")


def _create_labels() -> None:
    op.create_table(
        "labels",
        *_required(BigInteger, "hold_id"),
        *_required(Integer, "position"),
        *_required(_TEXT, "key", "value"),
        PrimaryKeyConstraint("hold_id", "position"),
        sqlite_with_rowid=False,
    )
    op.create_table("label_keys", *_required(_TEXT, "key"))


def _create_changes() -> None:
    op.create_table(
        "changes",
        *_required(_TEXT, "node"),
        *_required(BigInteger, "time", "sequence"),
        *_required(_TEXT, "type", "device"),
        *_optional(_TEXT, "resource", "model"),
        *_required(_TEXT, "holders", "message"),
        *_required(BigInteger, "lost"),
        PrimaryKeyConstraint("node", "time", "sequence"),
    )
    _create_index("changes_by_time", "changes", "time")
    _create_index("changes_by_device", "changes", _prefix_of("device"), "time")


def _create_cursors_and_lapses() -> None:
    op.create_table(
        "cursors",
        Column("node", _TEXT, primary_key=True),
        *_optional(_TEXT, "history_uid"),
        *_optional(BigInteger, "sequence", "complete_since", "last_end"),
        *_optional(_TEXT, "last_pod_uid"),
    )
    op.create_table(
        "lapses", *_optional(_TEXT, "node"), *_optional(BigInteger, "since"), *_required(BigInteger, "until")
    )
    _create_index("lapses_by_node", "lapses", "node", "until")
