"""Adds up device time in SQL, as `history/recent_usage.py` defines it.

The database groups the uses by just the columns that the question tells apart, so few rows reach the `Tally`.
"""

from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, FromClause, func, select

from devledger.archive.store import selecting
from devledger.archive.store.schema import devices, holds, labels, uses
from devledger.history.filters import Filter
from devledger.history.ticks import to_rate
from devledger.history.usage import BY_LABEL, BilledDevice, Period, Tally, UsageOptions, UsageReport


def read_usage(connection: Connection, wanted: Filter, options: UsageOptions, now: datetime) -> UsageReport:
    options.check_filter(wanted)
    period = Period.of_bill(wanted, now)
    least, greatest = (func.min, func.max) if connection.dialect.name == "sqlite" else (func.least, func.greatest)
    seconds = greatest(least(uses.c.ended_at, period.end) - greatest(uses.c.started_at, period.start), 0)
    source: FromClause = uses.join(holds, holds.c.id == uses.c.hold_id).join(devices, devices.c.id == uses.c.device_id)
    pod_columns: list[ColumnElement[Any]] = []
    for grouping in options.pod_groupings:
        if grouping == "namespace":
            pod_columns.append(holds.c.namespace)
        else:
            label = labels.alias()
            is_wanted = (label.c.hold_id == uses.c.hold_id) & (label.c.key == grouping.removeprefix(BY_LABEL))
            source = source.outerjoin(label, is_wanted)
            pod_columns.append(label.c.value)
    keys = [*pod_columns, *devices.c, uses.c.share, uses.c.estimated]
    query = (
        select(*keys, func.sum(seconds).label("seconds"), func.max(uses.c.started_at).label("last_start"))
        .select_from(source)
        .where(*selecting.all_pod_conditions(wanted), *selecting.use_conditions(wanted))
        .group_by(*keys)
    )
    tally = Tally(options)
    for row in connection.execute(query):
        facts = {
            "id": row.device,
            "resource": row.resource,
            "model": row.model,
            "serial": row.serial,
            "parent": row.parent,
        }
        known_facts = {key: value for key, value in facts.items() if value is not None}
        device = BilledDevice(row.node, row.hardware_id, known_facts, described=False)
        pod_values = {grouping: value or "" for grouping, value in zip(options.pod_groupings, row, strict=False)}
        ticks = int(row.seconds) * to_rate(row.share)
        tally.add(pod_values, device, ticks, ticks if row.estimated else 0)
        tally.note_name(device, row.last_start)
    return tally.build_report()
