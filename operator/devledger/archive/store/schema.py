"""The tables and their indexes. A change here needs a migration, and a test checks that the two agree.

    holds       one row for each `HoldRecord`, which is all that one pod held on one node
    uses        one row for each stretch of time in which a hold had a device
    adjustments what is taken off a use while it shares its device with others
    devices     the devices that `uses` and `listings` refer to
    listings    the times in which an inventory listed a device
    labels      the pod labels that were copied to each hold
    label_keys  the keys of all labels that agents have copied
    changes     hardware changes
    cursors     how far each node's history has been copied
    lapses      periods whose holds may be missing

Times are stored as seconds since the epoch.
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
"""The stored end of a hold or use that has not ended. Unlike NULL, it compares as later than any real time."""
INDEXED_CHARACTERS = 253
"""How much of a text an index has, since PostgreSQL refuses a long index entry."""

# A database refuses NUL and lone surrogates. Each is stored as the marker and four hex digits, and so is the marker.
_ESCAPE_MARKER = "\x01"
_NEEDS_ESCAPE = re.compile("[\x00\x01\ud800-\udfff]")
_ESCAPE_SEQUENCE = re.compile("\x01(?P<code>[0-9a-f]{4})")


def to_seconds(time: datetime | None) -> int:
    """Converts a time to its stored form. None stands for an end that has not come."""
    return int(time.timestamp()) if time else RUNNING


def to_datetime(stored: int | None) -> datetime | None:
    if stored is None or stored == RUNNING:
        return None
    return datetime.fromtimestamp(stored, UTC)


def escape(text: str) -> str:
    """Returns the text in a form that both databases accept."""
    if text.isprintable():  # Nearly every text is, and this is quicker than the regular expression.
        return text
    return _NEEDS_ESCAPE.sub(lambda match: f"{_ESCAPE_MARKER}{ord(match.group()):04x}", text)


def _unescape(stored: str) -> str:
    if _ESCAPE_MARKER not in stored:
        return stored
    return _ESCAPE_SEQUENCE.sub(lambda match: chr(int(match["code"], 16)), stored)


class AnyText(TypeDecorator[str]):
    """A column type for text with any characters, even NUL. Both databases sort it as Python does."""

    impl = Text().with_variant(Text(collation="C"), "postgresql")
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return None if value is None else escape(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return None if value is None else _unescape(value)


def indexed_prefix(text: ColumnElement[str]) -> ColumnElement[str]:
    """Returns the expression by which a text column is indexed. Only a query with this expression uses the index."""
    return func.substr(text, literal_column("1"), literal_column(str(INDEXED_CHARACTERS)), type_=Text)


def indexed_prefix_of(text: str) -> str:
    """Returns the value of `indexed_prefix` for a column that has this text."""
    return escape(text)[:INDEXED_CHARACTERS]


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
    # A hash of the ended assignments that the hold was last copied from, so that a repeat of them can be skipped.
    Column("digest", BigInteger),
    Column("failed", Boolean, nullable=False),
    Column("start_estimated", Boolean, nullable=False),
    Column("end_estimated", Boolean, nullable=False),
    # The hold left its inventory without an end, so its end is the archive's own guess.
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
    Column("errors", AnyText),  # A JSON list, or NULL if there were none.
    Column("health_changes", AnyText),  # Likewise.
    Column("disturbances", AnyText),  # Likewise.
    Column("kernel_log", AnyText),
    Column("preempted_by", AnyText),
    Column("lacks_files", Boolean),  # NULL in the rows that were stored before containers were inspected.
)
_period = holds.c.started_at, holds.c.ended_at
_has_workload = holds.c.workload.is_not(None)
_is_bare = holds.c.pod_created_at.is_(None)  # An early release recorded the hold, without its pod's labels.
Index("holds_by_uid", indexed_prefix(holds.c.pod_uid), holds.c.node, unique=True)
Index("holds_by_pod", indexed_prefix(holds.c.pod))
Index("holds_by_owner", indexed_prefix(holds.c.owner), *_period)
Index(
    "holds_by_workload",
    indexed_prefix(holds.c.workload),
    *_period,
    sqlite_where=_has_workload,
    postgresql_where=_has_workload,
)
Index("holds_by_namespace", indexed_prefix(holds.c.namespace), *_period)
Index("holds_by_node", indexed_prefix(holds.c.node), *_period)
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
    Column("inferred", Boolean),  # The hardware ID is the archive's own guess, which the agent's ID may replace.
    Column("details", AnyText),  # A JSON object with the other facts of its row. NULL if no row was ever copied.
)
Index("devices_by_node", devices.c.node)
Index("devices_by_device", indexed_prefix(devices.c.device))
Index("devices_by_hardware", indexed_prefix(devices.c.hardware_id))
Index("devices_by_serial", indexed_prefix(devices.c.serial))
Index("devices_by_parent", indexed_prefix(devices.c.parent))

uses = Table(
    "uses",
    metadata,
    Column("hold_id", BigInteger, primary_key=True),
    Column("device_id", BigInteger, nullable=False),
    Column("hold_started_at", BigInteger, nullable=False),  # Repeated here, so that an index sorts a device's holds.
    Column("started_at", BigInteger, nullable=False),
    Column("ended_at", BigInteger, nullable=False),
    Column("share", Double, nullable=False),
    Column("memory_mib", BigInteger),
    Column("position", Integer, primary_key=True),
    Column("estimated", Boolean, nullable=False),
    Column("containers", AnyText),  # A JSON list, or NULL where they are all of the hold's.
    Column("claims", AnyText),  # A JSON object, or NULL if the device did not come from a claim.
    # Each of these is NULL if it was not measured. A record's totals follow from them.
    Column("idle_since", BigInteger),
    Column("counted_until", BigInteger),
    Column("last_idle_start", BigInteger),  # What `find_last_idle_start` gives, so that a bill need not compute it.
    Column("active_seconds", BigInteger),
    Column("idle_seconds", BigInteger),
    Column("peak_memory_mib", BigInteger),
    Column("energy_wh", Double),
    Index("uses_by_device", "device_id", "hold_started_at", "ended_at"),
    Index("uses_by_device_and_end", "device_id", "ended_at"),
    Index("uses_by_end", "ended_at", "started_at"),
    sqlite_with_rowid=False,
)

adjustments = Table(
    "adjustments",
    metadata,
    Column("hold_id", BigInteger, primary_key=True),
    Column("position", BigInteger, primary_key=True),  # That of the use.
    Column("started_at", BigInteger, primary_key=True),
    Column("device_id", BigInteger, nullable=False),
    Column("ended_at", BigInteger, nullable=False),
    Column("rate", BigInteger, nullable=False),
    Column("estimated_rate", BigInteger, nullable=False),
    # The use's seconds within this row's time, so that a bill need not compute them. NULL while the use runs.
    Column("measured_seconds", BigInteger),
    Column("idle_seconds", BigInteger),
    Index("adjustments_by_device", "device_id", "ended_at"),
    Index("adjustments_by_end", "ended_at", "started_at"),
    sqlite_with_rowid=False,
)

listings = Table(
    "listings",
    metadata,
    Column("node", AnyText, nullable=False),
    Column("device_id", BigInteger, nullable=False),
    Column("since", BigInteger),  # NULL if the first inventory that was copied of the node listed the device already.
    Column("until", BigInteger, nullable=False),
    Index("listings_by_node", "node"),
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
    Column("sequence", BigInteger, primary_key=True),  # It starts again when the inventory is recreated.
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
    Column("code", AnyText),
    Column("skipped", BigInteger),
    Column("inferred", Boolean),  # As in `devices`.
    Index("changes_by_time", "time"),
)
IS_INFERRED_CHANGE = changes.c.inferred.is_(True)
"""Only a query with this condition uses the index `inferred_changes`."""
Index("inferred_changes", changes.c.node, sqlite_where=IS_INFERRED_CHANGE, postgresql_where=IS_INFERRED_CHANGE)
Index("changes_by_device", indexed_prefix(changes.c.device), changes.c.time)
Index("changes_by_hardware", indexed_prefix(changes.c.hardware_id), changes.c.time)
for _replaced in changes.c.replaced, changes.c.replaced_hardware_id:
    _is_set = _replaced.is_not(None)
    Index(f"changes_by_{_replaced.name}", indexed_prefix(_replaced), sqlite_where=_is_set, postgresql_where=_is_set)

cursors = Table(
    "cursors",
    metadata,
    Column("node", AnyText, primary_key=True),
    Column("history_uid", AnyText),
    Column("sequence", BigInteger),
    Column("complete_since", BigInteger),
    Column("last_end", BigInteger),
    Column("last_pod_uid", AnyText),
    Column("label_keys", AnyText),  # The node's `LabelKeys` as JSON.
)

lapses = Table(
    "lapses",
    metadata,
    Column("node", AnyText),  # NULL where the retention has deleted the holds of all nodes.
    Column("since", BigInteger),
    Column("until", BigInteger, nullable=False),
    Column("node_joined_at", BigInteger),
    Column("is_outage", Boolean),
    Index("lapses_by_node", "node", "until"),
)
