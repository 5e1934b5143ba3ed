"""Adds up device time in SQL, as `history/recent_usage.py` defines it.

A bill is the sum of the uses and of their adjustments. The database groups each of the two tables by just the columns
that the question tells apart, so few rows reach the `Tally`. `unheld.py` adds the time that no pod had.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, FromClause, Select, Table, and_, func, literal_column, select

from devledger.archive.store import rows, selecting, unheld
from devledger.archive.store.idle_sums import IS_ADJUSTED_USE
from devledger.archive.store.schema import adjustments, devices, holds, labels, to_seconds, uses
from devledger.archive.store.tick_sums import TickSums
from devledger.history.filters import Filter
from devledger.history.presence import describe_device
from devledger.history.stored import DeviceFacts
from devledger.history.usage import BY_LABEL, RECORDED_FACTS, Period, Tally, UsageOptions

MAX_USAGE_ROWS = 100_000
"""A larger bill is refused, since its sums would not fit the archive's memory."""

_COLUMNS_WITH_FEW_VALUES = {"model", "resource"}
_COLUMNS_OF_ONE_DEVICE = ("node", "hardware_id", "resource", "device")


def tally_usage(connection: Connection, wanted: Filter, options: UsageOptions, now: datetime) -> Tally:
    options.check_filter(wanted)
    period = Period.of_bill(wanted, now)
    tally = Tally(options, MAX_USAGE_ROWS)
    for table in (uses, adjustments):
        sums = TickSums(connection.dialect.name, table, period)
        sums.add_idle_time(to_seconds(now))
        _add_table(connection, tally, table, wanted, options, sums)
    if options.unheld:
        unheld.add_unheld_time(connection, tally, wanted, period)
    return tally


def _add_table(
    connection: Connection, tally: Tally, table: Table, wanted: Filter, options: UsageOptions, sums: TickSums
) -> None:
    query = _build_query(table, sums, wanted, options)
    if options.pod_groupings and not _COLUMNS_WITH_FEW_VALUES.issuperset(_list_device_columns(options)):
        # Only an answer that may be very long is streamed, because PostgreSQL runs no such query in parallel.
        query = query.execution_options(yield_per=rows.BATCH_SIZE)
    column_by_grouping = {grouping: f"pod_{number}" for number, grouping in enumerate(options.pod_groupings)}
    with connection.execute(query) as result:
        names = list(result.keys())
        for values in result:
            row = dict(zip(names, values, strict=True))
            pod_values = {grouping: row[column] or "" for grouping, column in column_by_grouping.items()}
            facts = DeviceFacts(
                row.get("resource", ""), row.get("device", ""), row.get("model"), row.get("serial"), row.get("parent")
            )
            device = describe_device(row.get("node", ""), row.get("hardware_id", ""), facts, row.get("details"))
            tally.add(pod_values, device, *sums.read_ticks(row), sums.read_idle_ticks(row))
            if "last_start" in row:
                tally.note_name(device, row["last_start"])


def _list_device_columns(options: UsageOptions) -> Iterator[str]:
    """Yields the names of the columns of `devices` that the question looks at."""
    if "device" in options.by:
        yield from _COLUMNS_OF_ONE_DEVICE
    yield from (grouping for grouping in options.by if grouping in ("node", "model", "resource"))
    for fact in sorted(options.tested_facts):
        if fact not in RECORDED_FACTS:
            yield "details"
        else:
            yield "device" if fact == "id" else fact


def _build_query(table: Table, sums: TickSums, wanted: Filter, options: UsageOptions) -> Select[*tuple[Any, ...]]:
    """Returns a query for the sums, the pod groupings as `pod_0` and so on, and the needed columns of `devices`."""
    source: FromClause = table
    if table is adjustments:
        # The period rules out no use that has an adjustment in it, and spares PostgreSQL reading all the others.
        # The join is an outer one only so that SQLite starts from the adjustments, which are far fewer.
        source = source.outerjoin(uses, and_(IS_ADJUSTED_USE, *selecting.period_conditions(uses, wanted)))
    conditions = selecting.all_pod_conditions(wanted)
    if conditions or "namespace" in options.by:
        source = source.join(holds, holds.c.id == table.c.hold_id)
        conditions += selecting.period_conditions(holds, wanted)
    conditions += selecting.use_conditions(wanted, table)

    keys: list[ColumnElement[Any]] = []
    for number, grouping in enumerate(options.pod_groupings):
        if grouping == "namespace":
            value = holds.c.namespace
        else:
            label = labels.alias()
            is_wanted_label = (label.c.hold_id == table.c.hold_id) & (label.c.key == grouping.removeprefix(BY_LABEL))
            source = source.outerjoin(label, is_wanted_label)
            value = label.c.value
        keys.append(value.label(f"pod_{number}"))

    device_columns = [devices.c[name] for name in dict.fromkeys(_list_device_columns(options))]
    # Adding 0 hides the indexes on this column. SQLite would otherwise read all uses through one, to save a sort.
    device_id = table.c.device_id + literal_column("0")
    if keys and "device" not in options.by:
        if device_columns:
            source = source.join(devices, devices.c.id == device_id)
        keys += device_columns
        return select(*keys, *sums.columns).select_from(source).where(*conditions).group_by(*keys)

    # There is a row for each device anyway, or there are few rows, so the devices are looked up after the grouping.
    keys.append(device_id.label("device_row"))
    by_device = select(*keys, *sums.columns).select_from(source).where(*conditions).group_by(*keys)
    if "device" in options.by and table is uses:
        by_device = by_device.add_columns(func.max(uses.c.started_at).label("last_start"))
    grouped = by_device.subquery()
    return select(grouped, *device_columns).where(devices.c.id == grouped.c.device_row)
