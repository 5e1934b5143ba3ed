"""Turns a `Filter` into SQL conditions that admit exactly what `Filter.admits` does.

The form of a condition decides which index the database can use. A text column is indexed only by its prefix, so
`column = text` uses no index, and `_is_one_of_by_index` does. A query on holds gets the indexed form for one name of
the filter alone, the most selective one, because the filter tells that better than the database's statistics do.
"""

import math
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import ColumnElement, Select, Table, Text, exists, func, or_, select

from devledger.archive.store.schema import (
    INDEXED_CHARACTERS,
    changes,
    devices,
    escape,
    holds,
    indexed_prefix,
    indexed_prefix_of,
    labels,
    uses,
)
from devledger.history.filters import Filter, LabelTerm, is_pattern

Condition = ColumnElement[bool]

_LIKE_BY_PATTERN_CHARACTER = str.maketrans({"*": "%", "?": "_", "%": "/%", "_": "/_", "/": "//"})


class _NameMatch(NamedTuple):
    """One way for a hold to match a name of the filter: this column has this text."""

    column: ColumnElement[str]
    text: str


def _ceil_seconds(time: datetime) -> int:
    """Stored times are whole seconds, so rounding up keeps both `>=` and `<` exact."""
    return math.ceil(time.timestamp())


def _is_one_of_by_index(column: ColumnElement[str], *texts: str) -> Condition:
    """Returns the condition that the column has one of the texts, in the form that uses the column's index."""
    prefixes = [indexed_prefix_of(text) for text in texts]
    has_prefix = indexed_prefix(column).in_(prefixes)
    if all(len(prefix) < INDEXED_CHARACTERS for prefix in prefixes):
        # The prefixes are the complete texts. An index that leaves out NULL is used only by a query that does so too.
        return has_prefix & column.is_not(None)
    return has_prefix & column.in_(texts)


def _equality_conditions(table: Table, **text_by_column: str | None) -> Iterator[Condition]:
    for column_name, text in text_by_column.items():
        if text is not None:
            yield table.c[column_name] == text


def _kind_conditions(table: Table, wanted: Filter) -> Iterator[Condition]:
    """Yields the conditions on the resource and the model of a row of `devices` or `changes`."""
    yield from _equality_conditions(table, resource=wanted.resource)
    if wanted.model is None or not is_pattern(wanted.model):
        yield from _equality_conditions(table, model=wanted.model)
        return
    # On these columns, `lower` changes only ASCII letters in both databases. So does that of `bytes`.
    pattern = escape(wanted.model).encode().lower().decode().translate(_LIKE_BY_PATTERN_CHARACTER)
    yield func.lower(table.c.model, type_=Text).like(pattern, escape="/")


def period_conditions(table: Table, wanted: Filter) -> Iterator[Condition]:
    """Yields the conditions that a row of `holds` or `uses` overlaps the filter's period."""
    if wanted.since:
        yield table.c.ended_at >= _ceil_seconds(wanted.since)
    if wanted.until:
        yield table.c.started_at < _ceil_seconds(wanted.until)


def _label_condition(term: LabelTerm) -> Condition:
    has_label = exists().where(labels.c.hold_id == holds.c.id, labels.c.key == term.key).correlate(holds)
    if term.operator in ("In", "NotIn"):
        has_label = has_label.where(labels.c.value.in_(term.values))
    if term.operator in ("In", "Exists"):
        return has_label
    return ~has_label


def _name_matches(wanted: Filter) -> list[list[_NameMatch]]:
    """Returns the ways to match each name in the filter, with the most selective name first.

    A hold must match every name, in at least one of its ways.
    """
    matches_by_name = []
    if wanted.pod is not None:
        matches_by_name.append([_NameMatch(holds.c.pod, wanted.pod), _NameMatch(holds.c.pod_uid, wanted.pod)])
    if wanted.owners:
        as_owner = [_NameMatch(holds.c.owner, owner) for owner in wanted.owners]
        as_workload = [_NameMatch(holds.c.workload, owner) for owner in wanted.owners]
        matches_by_name.append(as_owner + as_workload)
    if wanted.node is not None:
        matches_by_name.append([_NameMatch(holds.c.node, wanted.node)])
    if wanted.namespace is not None:
        matches_by_name.append([_NameMatch(holds.c.namespace, wanted.namespace)])
    return matches_by_name


def index_ranges(wanted: Filter) -> list[Condition]:
    """Returns conditions for the filter's most selective name, each of which is one range of an index on `holds`.

    Every admitted hold is in one of the ranges. The list is empty if the filter names no pod, owner, node or namespace.
    """
    matches_by_name = _name_matches(wanted)
    if not matches_by_name:
        return []
    return [_is_one_of_by_index(match.column, match.text) for match in matches_by_name[0]]


def pod_conditions(wanted: Filter, *, has_index_range: bool = True) -> Iterator[Condition]:
    """Yields what the filter asks of a hold's pod. A query that has `index_ranges` needs only the other names."""
    matches_by_name = _name_matches(wanted)
    if has_index_range:
        matches_by_name = matches_by_name[1:]
    for matches in matches_by_name:
        alternatives = [match.column == match.text for match in matches]
        yield or_(*alternatives)
    for term in wanted.labels:
        yield _label_condition(term)
    if wanted.failed:
        yield holds.c.failed
    if wanted.created_since:
        yield func.coalesce(holds.c.pod_created_at, holds.c.started_at) >= _ceil_seconds(wanted.created_since)


def all_pod_conditions(wanted: Filter) -> list[Condition]:
    """Returns all that the filter asks of a hold's pod, with the index ranges joined into one condition."""
    conditions = []
    ranges = index_ranges(wanted)
    if ranges:
        conditions.append(or_(*ranges))
    conditions += pod_conditions(wanted)
    return conditions


def _names_a_wanted_device(columns: list[ColumnElement[str]], wanted: Filter) -> Condition:
    alternatives = [_is_one_of_by_index(column, *wanted.devices) for column in columns]
    return or_(*alternatives)


def select_device_ids(wanted: Filter) -> Select[int]:
    """Returns a query for the primary keys of the rows of `devices` that the filter admits."""
    on_node = _equality_conditions(devices, node=wanted.node)
    query = select(devices.c.id).where(*on_node, *_kind_conditions(devices, wanted))
    if wanted.devices:
        columns: list[ColumnElement[str]] = [
            devices.c.device,
            devices.c.hardware_id,
            devices.c.serial,
            devices.c.parent,
        ]
        query = query.where(_names_a_wanted_device(columns, wanted))
    return query.correlate(None)


def use_conditions(wanted: Filter, table: Table = uses) -> Iterator[Condition]:
    """Yields what the filter asks of a row of `uses`, or of `adjustments`: its time and its device."""
    yield from period_conditions(table, wanted)
    if wanted.devices:
        yield table.c.device_id.in_(select_device_ids(wanted))
        return
    device_conditions = list(_kind_conditions(devices, wanted))
    if device_conditions:
        yield exists().where(devices.c.id == table.c.device_id, *device_conditions).correlate(table)


def has_use_conditions(wanted: Filter) -> Iterator[Condition]:
    """Yields the conditions that a row of `holds` is in the period and has a use that the filter admits."""
    yield from period_conditions(holds, wanted)
    conditions = list(use_conditions(wanted))
    if wanted.devices:  # A device has few holds, so it is quicker to start from its uses.
        yield holds.c.id.in_(select(uses.c.hold_id).where(*conditions).correlate(None))
    elif conditions:
        yield exists().where(uses.c.hold_id == holds.c.id, *conditions).correlate(holds)


def change_conditions(wanted: Filter) -> Iterator[Condition]:
    """Yields what the filter asks of a row of `changes`. A replacement is found under both of its devices."""
    yield from _equality_conditions(changes, node=wanted.node)
    yield from _kind_conditions(changes, wanted)
    if wanted.devices:
        new_device: list[ColumnElement[str]] = [changes.c.device, changes.c.hardware_id]
        old_device: list[ColumnElement[str]] = [changes.c.replaced, changes.c.replaced_hardware_id]
        yield _names_a_wanted_device(new_device + old_device, wanted)
    if wanted.since:
        yield changes.c.time >= _ceil_seconds(wanted.since)
    if wanted.until:
        yield changes.c.time < _ceil_seconds(wanted.until)
