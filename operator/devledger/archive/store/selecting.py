"""A `Filter` as conditions in SQL."""

import math
from collections.abc import Iterator
from datetime import datetime

from sqlalchemy import ColumnElement, Select, Table, exists, func, or_, select

from devledger.archive.store.schema import INDEXED_CHARACTERS, changes, devices, head, head_of, holds, labels, uses
from devledger.history.filters import Filter, LabelTerm

Condition = ColumnElement[bool]


def _next_second(time: datetime) -> int:
    return math.ceil(time.timestamp())


def _looked_up(column: ColumnElement[str], *texts: str) -> Condition:
    """Whether the column has one of the texts, through its index."""
    heads = list(map(head_of, texts))
    whole = max(map(len, heads)) < INDEXED_CHARACTERS
    # An index that leaves out NULL is used only by a query that does so too.
    return head(column).in_(heads) & (column.is_not(None) if whole else column.in_(texts))


def _equal(table: Table, **wanted: str | None) -> Iterator[Condition]:
    return (table.c[name] == text for name, text in wanted.items() if text is not None)


def in_period(table: Table, wanted: Filter) -> Iterator[Condition]:
    if wanted.since:
        yield table.c.ended_at >= _next_second(wanted.since)
    if wanted.until:
        yield table.c.started_at < _next_second(wanted.until)


def _labelled(term: LabelTerm) -> Condition:
    found = exists().where(labels.c.hold_id == holds.c.id, labels.c.key == term.key).correlate(holds)
    if term.operator in ("In", "NotIn"):
        found = found.where(labels.c.value.in_(term.values))
    return found if term.operator in ("In", "Exists") else ~found


def _alternatives(wanted: Filter) -> list[list[tuple[ColumnElement[str], str]]]:
    """For each name in the filter, the columns that may have it. What tells most comes first."""
    named: list[list[tuple[ColumnElement[str], str]]] = [
        [(column, wanted.pod) for column in (holds.c.pod, holds.c.pod_uid) if wanted.pod is not None],
        [(column, owner) for column in (holds.c.owner, holds.c.workload) for owner in wanted.owners],
        [(holds.c.node, wanted.node)] if wanted.node is not None else [],
        [(holds.c.namespace, wanted.namespace)] if wanted.namespace is not None else [],
    ]
    return [each for each in named if each]


def leads(wanted: Filter) -> list[Condition]:
    """Ranges of indexes that together have every admitted hold. Empty where the filter names nothing of a pod.

    The filter tells better than a database's statistics which index is the narrowest, so only that one is offered.
    """
    narrowest = _alternatives(wanted)[:1]
    return [_looked_up(column, text) for each in narrowest for column, text in each]


def of_hold(wanted: Filter, *, led: bool = True) -> Iterator[Condition]:
    """What the filter asks of the pod. Where the query is `led` by `leads`, without what those say."""
    for alternatives in _alternatives(wanted)[led:]:
        yield or_(*(column == text for column, text in alternatives))
    yield from map(_labelled, wanted.labels)
    if wanted.failed:
        yield holds.c.failed
    if wanted.created_since:
        yield func.coalesce(holds.c.pod_created_at, holds.c.started_at) >= _next_second(wanted.created_since)


def device_ids(wanted: Filter) -> Select[int]:
    found = select(devices.c.id).where(*_equal(devices, node=wanted.node, resource=wanted.resource, model=wanted.model))
    columns = devices.c.device, devices.c.hardware_id, devices.c.serial, devices.c.parent
    if wanted.devices:
        found = found.where(or_(*(_looked_up(column, *wanted.devices) for column in columns)))
    return found.correlate(None)


def of_use(wanted: Filter) -> Iterator[Condition]:
    yield from in_period(uses, wanted)
    if wanted.devices:
        yield uses.c.device_id.in_(device_ids(wanted))
    elif facts := list(_equal(devices, resource=wanted.resource, model=wanted.model)):
        yield exists().where(devices.c.id == uses.c.device_id, *facts).correlate(uses)


def has_use(wanted: Filter) -> Iterator[Condition]:
    """What the filter asks of a hold's time and devices."""
    yield from in_period(holds, wanted)
    conditions = list(of_use(wanted))
    if wanted.devices:  # A device has few holds, so it is quicker to start from them.
        yield holds.c.id.in_(select(uses.c.hold_id).where(*conditions).correlate(None))
    elif conditions:
        yield exists().where(uses.c.hold_id == holds.c.id, *conditions).correlate(holds)


def of_change(wanted: Filter) -> Iterator[Condition]:
    yield from _equal(changes, node=wanted.node, resource=wanted.resource, model=wanted.model)
    if wanted.devices:
        columns = changes.c.device, changes.c.hardware_id, changes.c.replaced, changes.c.replaced_hardware_id
        yield or_(*(_looked_up(column, *wanted.devices) for column in columns))
    if wanted.since:
        yield changes.c.time >= _next_second(wanted.since)
    if wanted.until:
        yield changes.c.time < _next_second(wanted.until)
