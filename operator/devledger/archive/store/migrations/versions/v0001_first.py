"""Holds with their uses and labels, hardware changes, and how far each node is copied."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, PrimaryKeyConstraint, Text, text

revision = "0001"
down_revision = None

_TEXT = Text().with_variant(Text(collation="C"), "postgresql")


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def _id() -> Column[int]:
    return Column("id", BigInteger().with_variant(Integer(), "sqlite"), primary_key=True, autoincrement=False)


def _head(column: str) -> str:
    return f"substr({column}, 1, 253)"


def _index(name: str, table: str, *parts: str, where: str | None = None, unique: bool = False) -> None:
    only = text(where) if where else None
    op.create_index(name, table, list(map(text, parts)), unique=unique, sqlite_where=only, postgresql_where=only)


def upgrade() -> None:
    op.create_table(
        "holds",
        _id(),
        *_required(BigInteger, "started_at", "ended_at"),
        *_optional(BigInteger, "pod_created_at", "exit_code", "digest"),
        *_required(Boolean, "failed", "start_estimated", "end_estimated", "vanished"),
        *_required(_TEXT, "node", "namespace", "pod", "pod_uid"),
        *_optional(_TEXT, "owner", "workload", "outcome"),
        *_required(_TEXT, "containers"),
    )
    period = "started_at", "ended_at"
    _index("holds_by_uid", "holds", _head("pod_uid"), "node", unique=True)
    _index("holds_by_pod", "holds", _head("pod"))
    _index("holds_by_owner", "holds", _head("owner"), *period)
    _index("holds_by_workload", "holds", _head("workload"), *period, where="workload IS NOT NULL")
    _index("holds_by_namespace", "holds", _head("namespace"), *period)
    _index("holds_by_node", "holds", _head("node"), *period)
    _index("holds_by_start", "holds", *period)
    _index("holds_by_end", "holds", "ended_at", "node")
    _index("bare_holds", "holds", "ended_at", where="pod_created_at IS NULL")

    op.create_table(
        "devices",
        _id(),
        *_required(_TEXT, "node", "resource", "device"),
        *_optional(_TEXT, "model", "serial", "parent"),
    )
    _index("devices_by_node", "devices", "node")
    for column in "device", "serial", "parent":
        _index(f"devices_by_{column}", "devices", _head(column))

    op.create_table(
        "uses",
        *_required(BigInteger, "hold_id", "device_id", "hold_started_at", *period),
        *_required(Double, "share"),
        *_optional(BigInteger, "memory_mib"),
        *_required(Integer, "position"),
        *_required(Boolean, "estimated"),
        PrimaryKeyConstraint("hold_id", "position"),
        sqlite_with_rowid=False,
    )
    _index("uses_by_device", "uses", "device_id", "hold_started_at", "ended_at")
    _index("uses_by_end", "uses", "ended_at", "started_at")

    op.create_table(
        "labels",
        *_required(BigInteger, "hold_id"),
        *_required(Integer, "position"),
        *_required(_TEXT, "key", "value"),
        PrimaryKeyConstraint("hold_id", "position"),
        sqlite_with_rowid=False,
    )
    op.create_table("label_keys", *_required(_TEXT, "key"))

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
    _index("changes_by_time", "changes", "time")
    _index("changes_by_device", "changes", _head("device"), "time")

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
    _index("lapses_by_node", "lapses", "node", "until")
