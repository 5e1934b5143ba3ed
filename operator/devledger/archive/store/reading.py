"""The archive's queries. Each function reads within one transaction.

The pure functions of `history/` define what each answer must be, and a test compares both databases with them. Lists
are paged by keyset: a page continues after the place of the previous page's last row, so rows that are written between
two pages move no other row.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    RowMapping,
    Select,
    bindparam,
    func,
    select,
    tuple_,
)

from devledger.api import names
from devledger.api.device_errors import DeviceError
from devledger.api.status import ChangeType
from devledger.api.unheld import Disturbance
from devledger.archive.store import rows, selecting
from devledger.archive.store.schema import (
    RUNNING,
    changes,
    cursors,
    devices,
    holds,
    label_keys,
    labels,
    lapses,
    to_datetime,
    uses,
)
from devledger.history.filters import Filter
from devledger.history.label_keys import LabelKeys, find_unrecorded_labels
from devledger.history.records import HoldRecord, NodeChange
from devledger.history.tier import Coverage, MissingPeriod
from devledger.history.trials import (
    MAX_ERROR_CHANGES,
    MAX_TRIALS,
    Card,
    Trial,
    admits_error_changes,
    select_hardware_errors,
)

_Query = Select[*tuple[Any, ...]]

MOST_LAPSES_IN_BRIEF = 50
_CACHED_CARDS = 50_000
# A card's first field, `id`, is the column `device`. Its other fields and their columns have the same names.
_CARD_COLUMNS = [devices.c[name] for name in ("device", *Card._fields[1:])]
_SELECT_CARD = select(*_CARD_COLUMNS).where(devices.c.id == bindparam("id"))
_SELECT_USED_DEVICES = (
    select(uses.c.hold_id, uses.c.device_id).where(uses.c.hold_id.in_(rows.HOLD_IDS)).order_by(*uses.primary_key)
)


class HoldPlace(NamedTuple):
    """Where a record stands in a list, which has the latest start first and is then sorted by node and pod UID."""

    started_at: int
    node: str
    pod_uid: str

    @classmethod
    def of(cls, record: HoldRecord) -> "HoldPlace":
        return cls(int(record.started_at.timestamp()), record.node, record.pod_uid)


class ChangePlace(NamedTuple):
    """Where a change stands in a list, which has the latest time first, then the node, then the latest number first."""

    time: int
    node: str
    sequence: int

    @classmethod
    def of(cls, change: NodeChange) -> "ChangePlace":
        return cls(int(change.time.timestamp()), change.node, change.sequence)


class _RangeQuery(NamedTuple):
    """A query that reads one range of an index, and selects each hold's start, node, pod UID and ID."""

    query: _Query
    start: ColumnElement[int]
    """The column with the hold's start by which that index is sorted."""


class _PageCandidate(NamedTuple):
    """A hold that may be on the page. These tuples sort in the order of the list."""

    negated_start: int
    node: str
    pod_uid: str
    hold_id: int


def _build_range_queries(connection: Connection, wanted: Filter) -> Iterator[_RangeQuery]:
    """Yields queries that together find all admitted holds."""
    identity = holds.c.node, holds.c.pod_uid, holds.c.id
    if wanted.devices and wanted.pod is None:
        by_use = (
            select(uses.c.hold_started_at, *identity)
            .distinct()
            .join_from(uses, holds, holds.c.id == uses.c.hold_id)
            .where(*selecting.period_conditions(uses, wanted))
            .where(*selecting.pod_conditions(wanted, has_index_range=False))
        )
        for device_id in connection.scalars(selecting.select_device_ids(wanted)).all():
            yield _RangeQuery(by_use.where(uses.c.device_id == device_id), uses.c.hold_started_at)
        return

    by_hold = select(holds.c.started_at, *identity).where(
        *selecting.pod_conditions(wanted), *selecting.has_use_conditions(wanted)
    )
    index_ranges = selecting.index_ranges(wanted)
    if not index_ranges:
        yield _RangeQuery(by_hold, holds.c.started_at)
    for index_range in index_ranges:
        yield _RangeQuery(by_hold.where(index_range), holds.c.started_at)


def read_holds(connection: Connection, wanted: Filter, limit: int, after: HoldPlace | None) -> list[HoldRecord]:
    """Returns one page of holds.

    Each index range is asked for a page of its own, and the pages are merged here. With one query for all the ranges,
    the database would have to sort every admitted hold.
    """
    page: list[_PageCandidate] = []
    for query, start in _build_range_queries(connection, wanted):
        if after:
            follows_in_same_second = tuple_(holds.c.node, holds.c.pod_uid) > (after.node, after.pod_uid)
            # The first condition is implied by the second, but it is the one that bounds the index range.
            query = query.where(start <= after.started_at, (start < after.started_at) | follows_in_same_second)
        if page and len(page) == limit:  # A hold that started before all those on a full page cannot get on it.
            query = query.where(start >= -page[-1].negated_start)
        query = query.order_by(start.desc(), holds.c.node, holds.c.pod_uid).limit(limit)

        candidates = set(page)  # A hold can be in several ranges.
        for started_at, node, pod_uid, hold_id in connection.execute(query):
            candidates.add(_PageCandidate(-started_at, node, pod_uid, hold_id))
        page = sorted(candidates)[:limit]

    hold_ids = [candidate.hold_id for candidate in page]
    records = rows.read_records(connection, hold_ids)
    return [records[hold_id] for hold_id in hold_ids]


def read_changes(connection: Connection, wanted: Filter, limit: int, after: ChangePlace | None) -> list[NodeChange]:
    """Returns one page of hardware changes."""
    node, time, sequence = changes.c.node, changes.c.time, changes.c.sequence
    query = select(changes).where(*selecting.change_conditions(wanted))
    if after:
        follows_on_same_node = (node == after.node) & (sequence < after.sequence)
        query = query.where(time <= after.time, (time < after.time) | (node > after.node) | follows_on_same_node)
    query = query.order_by(time.desc(), node, sequence.desc()).limit(limit)
    return [_parse_change(row) for row in connection.execute(query).mappings()]


def _parse_change(row: RowMapping) -> NodeChange:
    return NodeChange.model_validate({**row, "holders": json.loads(row["holders"]), "skipped": row["skipped"] or 0})


def read_error_changes(connection: Connection, wanted: Filter) -> list[NodeChange]:
    """Returns the latest hardware errors that a ranking with this filter may use."""
    if not admits_error_changes(wanted):
        return []
    query = (
        select(changes)
        .where(*selecting.change_conditions(wanted), changes.c.type == ChangeType.ERROR.value)
        .order_by(changes.c.time.desc())
        .limit(MAX_ERROR_CHANGES)
    )
    return [_parse_change(row) for row in connection.execute(query).mappings()]


def read_trials(connection: Connection, wanted: Filter) -> Iterator[Trial]:
    """Yields the running holds, then the latest end first. They are streamed, since there may be too many to keep."""
    trial_columns = [holds.c[name] for name in Trial._fields if name != "cards"]
    query = (
        select(holds.c.id, *trial_columns)
        .where(*selecting.all_pod_conditions(wanted), *selecting.has_use_conditions(wanted))
        .order_by(holds.c.ended_at.desc())
        .limit(MAX_TRIALS + 1)  # The extra one tells the ranking that it has not read everything.
    )

    @lru_cache(_CACHED_CARDS)  # All the trials of a device share one object, which saves memory as well as queries.
    def read_card(device_id: int) -> Card:
        return Card(*connection.execute(_SELECT_CARD, {"id": device_id}).one())

    with connection.execute(query.execution_options(yield_per=rows.BATCH_SIZE)) as result:
        for batch in result.partitions(rows.BATCH_SIZE):
            hold_ids = [row.id for row in batch]
            cards_by_hold: defaultdict[int, list[Card]] = defaultdict(list)
            for hold_id, device_id in connection.execute(_SELECT_USED_DEVICES, {"ids": hold_ids}).all():
                cards_by_hold[hold_id].append(read_card(device_id))
            for row in batch:
                if not names.is_retest_owner(row.owner):
                    yield _parse_trial(row, cards_by_hold[row.id])


def _parse_trial(row: Row[*tuple[Any, ...]], cards: list[Card]) -> Trial:
    errors = [DeviceError.model_validate(error) for error in json.loads(row.errors)] if row.errors else []
    disturbances = [Disturbance.model_validate(period) for period in json.loads(row.disturbances or "[]")]
    return Trial(
        node=row.node,
        namespace=row.namespace,
        pod=row.pod,
        owner=row.owner,
        started_at=row.started_at,
        ended_at=None if row.ended_at == RUNNING else row.ended_at,
        ended_by=row.ended_by,
        failed=row.failed,
        exit_code=row.exit_code,
        cards=tuple(cards),
        restarts=row.restarts or 0,
        errors=select_hardware_errors(errors),
        disturbances=tuple(disturbances),
        lacks_files=bool(row.lacks_files),
    )


def read_coverage(connection: Connection, wanted: Filter, now: datetime, *, brief: bool = False) -> Coverage:
    """Returns what the stored rows may lack for this filter.

    A large fleet has a lapse for each node, and those take long to read. So a `brief` answer has one period that covers
    them all if there are many. It also does not tell which labels were recorded.
    """
    # Early releases recorded neither the pod's creation time nor its labels. `Coverage` calls such a hold bare.
    last_bare_end = connection.scalar(select(func.max(holds.c.ended_at)).where(holds.c.pod_created_at.is_(None)))

    query = select(lapses).order_by(lapses.c.until.desc(), lapses.c.node.nulls_first())
    if wanted.node is not None:
        query = query.where(lapses.c.node.is_(None) | lapses.c.node.in_([wanted.node, names.EXPIRED_HISTORIES]))
    if wanted.until:
        query = query.where(lapses.c.node_joined_at.is_(None) | (lapses.c.node_joined_at < wanted.until.timestamp()))
        query = query.where(lapses.c.is_outage.is_not(True) | (lapses.c.since < wanted.until.timestamp()))
    if wanted.since:
        query = query.where(lapses.c.until >= wanted.since.timestamp())
    if brief:
        query = query.limit(MOST_LAPSES_IN_BRIEF + 1)
    periods = []
    for row in connection.execute(query).mappings():
        periods.append(MissingPeriod.model_validate({**row, "is_outage": bool(row["is_outage"])}))
    if brief and len(periods) > MOST_LAPSES_IN_BRIEF:
        periods = [MissingPeriod(until=periods[0].until)]
    copied_labels = sorted(connection.scalars(select(label_keys)))
    keys_of_nodes = [] if brief else _read_keys_of_nodes(connection, wanted)
    return Coverage(
        lapses=periods,
        copied_labels=copied_labels,
        unrecorded_labels=find_unrecorded_labels(keys_of_nodes, copied_labels, wanted.since),
        bare_until=now if last_bare_end == RUNNING else to_datetime(last_bare_end),
    )


def _read_keys_of_nodes(connection: Connection, wanted: Filter) -> list[LabelKeys]:
    query = select(cursors.c.label_keys).where(cursors.c.label_keys.is_not(None))
    if wanted.node is not None:
        query = query.where(cursors.c.node == wanted.node)
    return [LabelKeys.model_validate_json(stored) for stored in connection.scalars(query)]


def read_label_keys(connection: Connection, wanted: Filter) -> list[str]:
    query = select(labels.c.key).distinct().join_from(holds, labels, labels.c.hold_id == holds.c.id)
    return list(connection.scalars(query.where(*selecting.all_pod_conditions(wanted))))
