"""The answers, each read in one transaction. `history/` defines what they must be."""

import json
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    FromClause,
    Select,
    bindparam,
    case,
    func,
    literal_column,
    or_,
    select,
    tuple_,
)

from devledger.archive.store import rows, selecting
from devledger.archive.store.schema import (
    RUNNING,
    changes,
    devices,
    holds,
    label_keys,
    labels,
    lapses,
    moment,
    seconds,
    uses,
)
from devledger.archive.store.selecting import Condition
from devledger.history.filters import Filter
from devledger.history.records import HoldRecord, NodeChange
from devledger.history.tier import Coverage, Lapse
from devledger.history.trials import MOST_TRIALS, Card, Trial
from devledger.history.usage import BY_LABEL, LastUse, Tally, Total

_CARD = select(*(devices.c[name] for name in ("device", *Card._fields[1:]))).where(devices.c.id == bindparam("id"))
_USED = select(uses.c.hold_id, uses.c.device_id).where(uses.c.hold_id.in_(rows.IDS)).order_by(*uses.primary_key)


class HoldPlace(NamedTuple):
    """Where a record stands in the order of an answer. A page goes on after the last one of the page before."""

    started_at: int
    node: str
    pod_uid: str

    @classmethod
    def of(cls, record: HoldRecord) -> "HoldPlace":
        return cls(int(record.started_at.timestamp()), record.node, record.pod_uid)


class ChangePlace(NamedTuple):
    time: int
    node: str
    sequence: int

    @classmethod
    def of(cls, change: NodeChange) -> "ChangePlace":
        return cls(int(change.time.timestamp()), change.node, change.sequence)


def _admitted(wanted: Filter) -> list[Condition]:
    """Of a row of `holds`, what the filter asks of the pod."""
    leads = selecting.leads(wanted)
    return [*([or_(*leads)] if leads else []), *selecting.of_hold(wanted)]


def _ranges(connection: Connection, wanted: Filter) -> Iterator[tuple[Select[*tuple[Any, ...]], ColumnElement[int]]]:
    """Queries that together find the admitted holds. Each comes with the start by which its index is sorted."""
    places = holds.c.node, holds.c.pod_uid, holds.c.id
    if wanted.devices and wanted.pod is None:
        start = uses.c.hold_started_at
        used = select(start, *places).distinct().join_from(uses, holds, holds.c.id == uses.c.hold_id)
        used = used.where(*selecting.in_period(uses, wanted), *selecting.of_hold(wanted, led=False))
        for device_id in connection.scalars(selecting.device_ids(wanted)).all():
            yield used.where(uses.c.device_id == device_id), start
        return
    held = select(holds.c.started_at, *places).where(*selecting.of_hold(wanted), *selecting.has_use(wanted))
    for each in [held.where(lead) for lead in selecting.leads(wanted)] or [held]:
        yield each, holds.c.started_at


def holds_page(connection: Connection, wanted: Filter, limit: int, after: HoldPlace | None) -> list[HoldRecord]:
    page: list[tuple[int, str, str, int]] = []
    name = holds.c.node, holds.c.pod_uid
    for query, start in _ranges(connection, wanted):
        if after:
            query = query.where(start <= after.started_at, (start < after.started_at) | (tuple_(*name) > after[1:]))
        if page and len(page) == limit:
            query = query.where(start >= -page[-1][0])
        found = connection.execute(query.order_by(start.desc(), *name).limit(limit))
        page = sorted({*page, *((-started_at, node, uid, hold_id) for started_at, node, uid, hold_id in found)})[:limit]
    ids = [hold_id for *_, hold_id in page]
    records = rows.read(connection, ids)
    return [records[hold_id] for hold_id in ids]


def changes_page(connection: Connection, wanted: Filter, limit: int, after: ChangePlace | None) -> list[NodeChange]:
    node, time, sequence = changes.primary_key
    query = select(changes).where(*selecting.of_change(wanted))
    if after:
        on_node = (node == after.node) & (sequence < after.sequence)
        query = query.where(time <= after.time, (time < after.time) | (node > after.node) | on_node)
    found = connection.execute(query.order_by(time.desc(), node, sequence.desc()).limit(limit)).mappings()
    return [NodeChange.model_validate({**row, "holders": json.loads(row["holders"])}) for row in found]


def _exact(time: datetime) -> float:
    """A database computes faster with whole numbers."""
    return time.timestamp() if time.microsecond else seconds(time)


def _sums(dialect: str, wanted: Filter, now: datetime) -> list[ColumnElement[float]]:
    """Device-seconds: all of them, and those that are estimated."""
    least, greatest = (func.min, func.max) if dialect == "sqlite" else (func.least, func.greatest)
    start = greatest(uses.c.started_at, _exact(wanted.since)) if wanted.since else uses.c.started_at
    end: ColumnElement[Any] = uses.c.ended_at
    if not wanted.until or wanted.until > now:
        end = case((end == RUNNING, _exact(now)), else_=end)
    if wanted.until:
        end = least(end, _exact(wanted.until))
    amount = greatest(end - start, 0) * uses.c.share
    total = func.sum(amount, type_=Double)
    return [total.label("total"), func.coalesce(total.filter(uses.c.estimated), 0).label("estimated")]


def usage(connection: Connection, wanted: Filter, by: str, now: datetime) -> list[Total]:
    source: FromClause = uses
    conditions = _admitted(wanted)
    if conditions or by == "namespace":
        source = uses.join(holds, holds.c.id == uses.c.hold_id)
        conditions += selecting.in_period(holds, wanted)
    key: ColumnElement[Any]
    if by.startswith(BY_LABEL):
        key = labels.c.value
        source = source.outerjoin(labels, (labels.c.hold_id == uses.c.hold_id) & (labels.c.key == by[len(BY_LABEL) :]))
    else:
        # To save a sort, SQLite would read all uses in the order of their devices. A sum has no index.
        key = holds.c.namespace if by == "namespace" else uses.c.device_id + literal_column("0")
    query = select(key.label("key"), *_sums(connection.dialect.name, wanted, now)).select_from(source)
    query = query.where(*conditions, *selecting.of_use(wanted)).group_by(key)

    tally = Tally()
    if by == "device":
        sums = query.add_columns(func.max(uses.c.started_at).label("last_start")).subquery()
        for row in connection.execute(select(devices, sums).where(devices.c.id == sums.c.key)):
            last_use = LastUse(row.last_start, row.node, row.resource, row.device)
            tally.add(row.hardware_id, row.total, row.estimated, last_use)
        return tally.totals()

    if by != "namespace" and not by.startswith(BY_LABEL):  # The sums are by row of `devices`, which has the key.
        sums = query.subquery()
        query = select(devices.c[by], sums.c.total, sums.c.estimated).where(devices.c.id == sums.c.key)
    for name, total, estimated in connection.execute(query):
        tally.add(name or "", total, estimated)
    return tally.totals()


def trials(connection: Connection, wanted: Filter) -> Iterator[Trial]:
    """The latest end first, and one more than the search reads."""
    fields = (holds.c[name] for name in Trial._fields if name != "cards")
    admitted = select(holds.c.id, *fields).where(*_admitted(wanted), *selecting.has_use(wanted))
    latest = admitted.where(holds.c.ended_at < RUNNING).order_by(holds.c.ended_at.desc()).limit(MOST_TRIALS + 1)

    @lru_cache(50_000)
    def card(device_id: int) -> Card:
        return Card(*connection.execute(_CARD, {"id": device_id}).one())

    with connection.execute(latest.execution_options(yield_per=rows.BATCH)) as found:
        for batch in found.partitions(rows.BATCH):
            used = connection.execute(_USED, {"ids": [row.id for row in batch]}).all()
            cards = {hold_id: tuple(card(use[1]) for use in each) for hold_id, each in groupby(used, itemgetter(0))}
            yield from (Trial._make((*row, cards[hold_id])) for hold_id, *row in batch)


def coverage(connection: Connection, wanted: Filter, now: datetime) -> Coverage:
    query = select(lapses).order_by(lapses.c.until.desc(), lapses.c.node.nulls_first())
    if wanted.node is not None:
        query = query.where(lapses.c.node.is_(None) | (lapses.c.node == wanted.node))
    if wanted.since:
        query = query.where(lapses.c.until >= wanted.since.timestamp())
    bare = connection.scalar(select(func.max(holds.c.ended_at)).where(holds.c.pod_created_at.is_(None)))
    return Coverage(
        lapses=[Lapse.model_validate(row) for row in connection.execute(query).mappings()],
        copied_labels=sorted(connection.scalars(select(label_keys))),
        bare_until=now if bare == RUNNING else moment(bare),
    )
