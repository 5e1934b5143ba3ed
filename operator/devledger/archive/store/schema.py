"""The tables. A change here needs a migration, and a test holds the two together.

Times are seconds since the epoch. `holds`, `uses` and `labels` are the parts of a `HoldRecord`.
"""

import re
from datetime import UTC, datetime

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Dialect,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    func,
    literal_column,
)

RUNNING = 2**40
"""The end of what has not ended. Unlike NULL, it is later than any other."""
INDEXED_CHARACTERS = 253

_UNSTORABLE = re.compile("[\x00\x01\ud800-\udfff]")
_ESCAPED = re.compile("\x01([0-9a-f]{4})")


def seconds(time: datetime | None) -> int:
    return int(time.timestamp()) if time else RUNNING


def moment(stored: int | None) -> datetime | None:
    return None if stored is None or stored == RUNNING else datetime.fromtimestamp(stored, UTC)


def escaped(text: str) -> str:
    return text if text.isprintable() else _UNSTORABLE.sub(lambda found: f"\x01{ord(found[0]):04x}", text)


class AnyText(TypeDecorator[str]):
    """Text that may have what a database refuses, such as NUL. Both databases sort it as Python does."""

    impl = Text().with_variant(Text(collation="C"), "postgresql")
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and escaped(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        if value is None or "\x01" not in value:
            return value
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)


def head(text: ColumnElement[str]) -> ColumnElement[str]:
    """What an index has of a text, since PostgreSQL refuses a long entry. Only a query that says so uses the index."""
    return func.substr(text, literal_column("1"), literal_column(str(INDEXED_CHARACTERS)), type_=Text)


def head_of(text: str) -> str:
    """The `head` of a column that has this text."""
    return escaped(text)[:INDEXED_CHARACTERS]


# SQLite keeps rows in the order of their key only if that is declared as INTEGER.
_Id = BigInteger().with_variant(Integer(), "sqlite")

metadata = MetaData()

holds = Table(
    "holds",
    metadata,
    Column("id", _Id, primary_key=True, autoincrement=False),
    Column("started_at", BigInteger, nullable=False),
    Column("ended_at", BigInteger, nullable=False),
    Column("pod_created_at", BigInteger),
    Column("exit_code", BigInteger),
    # Of the ended assignments that it was last copied from, so that they need not be read again.
    Column("digest", BigInteger),
    Column("failed", Boolean, nullable=False),
    Column("start_estimated", Boolean, nullable=False),
    Column("end_estimated", Boolean, nullable=False),
    # It left its inventory without a word, and its end is the archive's own guess.
    Column("vanished", Boolean, nullable=False),
    Column("node", AnyText, nullable=False),
    Column("namespace", AnyText, nullable=False),
    Column("pod", AnyText, nullable=False),
    Column("pod_uid", AnyText, nullable=False),
    Column("owner", AnyText),
    Column("workload", AnyText),
    Column("outcome", AnyText),
    Column("containers", AnyText, nullable=False),  # A JSON list.
    Column("ended_by", AnyText),
    Column("restarts", BigInteger),  # NULL in the rows that were stored before restarts were counted.
)
_period = holds.c.started_at, holds.c.ended_at
_has_workload, _is_bare = holds.c.workload.is_not(None), holds.c.pod_created_at.is_(None)
Index("holds_by_uid", head(holds.c.pod_uid), holds.c.node, unique=True)
Index("holds_by_pod", head(holds.c.pod))
Index("holds_by_owner", head(holds.c.owner), *_period)
Index("holds_by_workload", head(holds.c.workload), *_period, sqlite_where=_has_workload, postgresql_where=_has_workload)
Index("holds_by_namespace", head(holds.c.namespace), *_period)
Index("holds_by_node", head(holds.c.node), *_period)
Index("holds_by_start", *_period)
Index("holds_by_end", holds.c.ended_at, holds.c.node)
Index("bare_holds", holds.c.ended_at, sqlite_where=_is_bare, postgresql_where=_is_bare)

devices = Table(
    "devices",
    metadata,
    Column("id", _Id, primary_key=True, autoincrement=False),
    Column("node", AnyText, nullable=False),
    Column("resource", AnyText, nullable=False),
    Column("device", AnyText, nullable=False),
    Column("model", AnyText),
    Column("serial", AnyText),
    Column("parent", AnyText),
    Column("hardware_id", AnyText),
)
Index("devices_by_node", devices.c.node)
Index("devices_by_device", head(devices.c.device))
Index("devices_by_hardware", head(devices.c.hardware_id))
Index("devices_by_serial", head(devices.c.serial))
Index("devices_by_parent", head(devices.c.parent))

uses = Table(
    "uses",
    metadata,
    Column("hold_id", BigInteger, primary_key=True),
    Column("device_id", BigInteger, nullable=False),
    Column("hold_started_at", BigInteger, nullable=False),  # So that an index has a device's holds in their order.
    Column("started_at", BigInteger, nullable=False),
    Column("ended_at", BigInteger, nullable=False),
    Column("share", Double, nullable=False),
    Column("memory_mib", BigInteger),
    Column("position", Integer, primary_key=True),
    Column("estimated", Boolean, nullable=False),
    Column("containers", AnyText),  # A JSON list, or NULL where they are all of the hold's.
    Index("uses_by_device", "device_id", "hold_started_at", "ended_at"),
    Index("uses_by_end", "ended_at", "started_at"),
    sqlite_with_rowid=False,
)

labels = Table(
    "labels",
    metadata,
    Column("hold_id", BigInteger, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("key", AnyText, nullable=False),
    Column("value", AnyText, nullable=False),
    sqlite_with_rowid=False,
)

label_keys = Table("label_keys", metadata, Column("key", AnyText, nullable=False))

changes = Table(
    "changes",
    metadata,
    Column("node", AnyText, primary_key=True),
    Column("time", BigInteger, primary_key=True),
    Column("sequence", BigInteger, primary_key=True),  # It starts anew with an inventory.
    Column("type", AnyText, nullable=False),
    Column("device", AnyText, nullable=False),
    Column("resource", AnyText),
    Column("model", AnyText),
    Column("holders", AnyText, nullable=False),  # A JSON list.
    Column("message", AnyText, nullable=False),
    Column("lost", BigInteger, nullable=False),
    Column("hardware_id", AnyText),
    Column("replaced", AnyText),
    Column("replaced_hardware_id", AnyText),
    Index("changes_by_time", "time"),
)
Index("changes_by_device", head(changes.c.device), changes.c.time)
Index("changes_by_hardware", head(changes.c.hardware_id), changes.c.time)
for _replaced in changes.c.replaced, changes.c.replaced_hardware_id:
    _is_set = _replaced.is_not(None)
    Index(f"changes_by_{_replaced.name}", head(_replaced), sqlite_where=_is_set, postgresql_where=_is_set)

cursors = Table(
    "cursors",
    metadata,
    Column("node", AnyText, primary_key=True),
    Column("history_uid", AnyText),
    Column("sequence", BigInteger),
    Column("complete_since", BigInteger),
    Column("last_end", BigInteger),
    Column("last_pod_uid", AnyText),
)

lapses = Table(
    "lapses",
    metadata,
    Column("node", AnyText),  # NULL in the one row that says how far retention has come.
    Column("since", BigInteger),
    Column("until", BigInteger, nullable=False),
    Index("lapses_by_node", "node", "until"),
)
