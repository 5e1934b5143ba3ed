"""The archive with millions of holds, on one database: its queries, its usage, its copying and its memory."""

import asyncio
import math
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks import past, usage
from benchmarks.bare import BenchmarkError
from benchmarks.figures import Figure, milliseconds, progress
from benchmarks.sightings import until
from benchmarks.stage import staged
from devledger.api.status import Assignment
from devledger.archive.store import rows, schema
from devledger.archive.store.database import Database
from devledger.archive.store.devices import NodeDeviceRows
from devledger.archive.store.store import Store
from devledger.cluster import kinds
from devledger.history.buffer import with_holds
from devledger.history.filters import Filter
from devledger.history.merge import build_records
from devledger.history.ticks import WHOLE_DEVICE
from devledger.history.trials import MAX_TRIALS
from devledger.history.usage import UsageOptions
from devledger.sandbox.options import Options
from tests.support.postgres import running_postgres

_PAGE = 100
_HISTORIES = 20
_TURNS = 3
_MONTH = past.END - timedelta(days=33), past.END - timedelta(days=3)
_SERVER = {"shared_buffers": "1GB", "max_wal_size": "4GB", "wal_level": "minimal", "max_wal_senders": "0"}

# These know that no hold of the month still runs, and that all idle time is at the end of a hold. They add up floats,
# and leave out the estimated hours. They read the archive's own adjustments, which is far quicker than dividing the
# shared cards in SQL. Each runs for both tables, and `{use}` is the use that a row belongs to.
_HELD = "({least}(u.ended_at, {until}) - {greatest}(u.started_at, {since}))"
_MEASURED = f"CASE WHEN {{use}}.active_seconds IS NOT NULL THEN {_HELD} END"
_IDLE = (
    "CASE WHEN {use}.idle_since IS NOT NULL THEN "
    "{greatest}({least}(u.ended_at, {until}) - {greatest}(u.started_at, {use}.idle_since, {since}), 0) ELSE 0 END"
)
_HOURS = (
    f"sum({_HELD} * {{share}}) / 3600 AS held, sum({_MEASURED} * {{share}}) / 3600 AS measured, "
    f"sum({_IDLE} * {{share}}) / 3600 AS idle"
)
_IN_MONTH = "u.ended_at >= {since} AND u.started_at < {until}"
_WITH_HOLDS = "JOIN holds h ON h.id = u.hold_id AND h.ended_at >= {since} AND h.started_at < {until}"
_WITH_LABELS = "LEFT JOIN labels l ON l.hold_id = u.hold_id AND l.key = 'project'"
_WITH_DEVICES = "JOIN devices d ON d.id = u.device_id + 0"
_TABLES = (
    {"table": "uses u", "use": "u", "share": "u.share"},
    {
        "table": "adjustments u LEFT JOIN uses a ON a.hold_id = u.hold_id AND a.position = u.position",
        "use": "a",
        "share": f"CAST(u.rate AS double precision) / {WHOLE_DEVICE}",
    },
)
_BY_HAND = {
    "namespace": f"SELECT h.namespace, {_HOURS} FROM {{table}} {_WITH_HOLDS} WHERE {_IN_MONTH} GROUP BY 1",
    "device": f"SELECT device, held, measured, idle FROM (SELECT u.device_id + 0 AS id, {_HOURS} FROM {{table}} "
    f"WHERE {_IN_MONTH} GROUP BY 1) AS used JOIN devices USING (id)",
    "label:project": f"SELECT l.value, {_HOURS} FROM {{table}} {_WITH_LABELS} WHERE {_IN_MONTH} GROUP BY 1",
    "namespace,resource": f"SELECT h.namespace, d.resource, {_HOURS} FROM {{table}} {_WITH_HOLDS} {_WITH_DEVICES} "
    f"WHERE {_IN_MONTH} GROUP BY 1, 2",
    "label:project,model": f"SELECT l.value, d.model, {_HOURS} FROM {{table}} {_WITH_LABELS} {_WITH_DEVICES} "
    f"WHERE {_IN_MONTH} GROUP BY 1, 2",
}


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _medians(rounds: Iterator[Sequence[Callable[[], object]]]) -> list[float]:
    """The rivals take turns, so that a busy machine slows them alike."""
    return [statistics.median(each) for each in zip(*([*map(_timed, rivals)] for rivals in rounds), strict=True)]


def _ask(store: Store, wanted: Filter) -> None:
    if not store.holds(wanted, _PAGE):
        raise BenchmarkError(f"the archive has no hold for {wanted.to_json()}")


def _queries(large: Store, small: Store, holds: int) -> Iterator[Figure]:
    """Each is asked once, of names from all over the archive's time."""
    questions: dict[str, Callable[[int], Filter]] = {
        f"the last {_PAGE} holds of a device": lambda at: Filter(devices=(past.card(at % (past.NODES * past.CARDS)),)),
        "the hold of a pod": lambda at: Filter(pod=past.pod(at)),
        "the holds of an owner": lambda at: Filter(owners=(past.owner(at),)),
    }
    for what, wanted in questions.items():
        stores = (large, holds), (small, holds // 10)
        now, floor = _medians(
            [partial(_ask, store, wanted(size * turn // 211)) for store, size in stores] for turn in range(1, 211)
        )
        tenth = f"{milliseconds(floor)} at {holds // 10:,}"
        yield Figure(f"  {what}", f"{milliseconds(now)} ({now / floor:.2f}x)", tenth, "<= 2x", now <= 2 * floor)


def _usage(store: Store, database: Database) -> Iterator[Figure]:
    start, end = _MONTH
    least, greatest = ("min", "max") if database.engine.name == "sqlite" else ("least", "greatest")
    words = {"least": least, "greatest": greatest, "since": schema.to_seconds(start), "until": schema.to_seconds(end)}

    def by_hand(query: str) -> dict[tuple[str, ...], float]:
        """Returns the hours by the values of the keys, followed by which hours they are."""
        hours: defaultdict[tuple[str, ...], float] = defaultdict(float)
        with database.reading() as connection:
            for table in _TABLES:
                for *keys, held, measured, idle in connection.exec_driver_sql(query.format(**table, **words)):
                    hours[*keys, "device_hours"] += held
                    hours[*keys, "measured_hours"] += measured
                    hours[*keys, "idle_hours"] += idle
        return hours

    for by, query in _BY_HAND.items():
        split_by = ("model",) if "model" in by else None  # As for an invoice with a price for each model.
        options = UsageOptions(by=tuple(by.split(",")), split_by=split_by)
        ask, rival = partial(store.usage, Filter(since=start, until=end), options, past.END), partial(by_hand, query)
        ours = {}
        for total in ask().totals:
            for name in ("device_hours", "measured_hours", "idle_hours"):
                ours[*total.keys.values(), name] = getattr(total, name)
        theirs = rival()
        if ours.keys() != theirs.keys() or not all(math.isclose(ours[key], theirs[key], abs_tol=1e-9) for key in ours):
            raise BenchmarkError(f"usage by {by} differs from that of the hand-written SQL")
        took, floor = _medians([ask, rival] for _ in range(3))
        value, hand = f"{milliseconds(took)} ({took / floor:.2f}x)", f"{milliseconds(floor)} by hand"
        yield Figure(f"  a month's usage by {by}", value, hand, "<= 1.5x", took <= 1.5 * floor)


def _bare_insert(database: Database, node: int, first: int, size: int) -> Callable[[], None]:
    """The driver's `executemany` of finished rows, into the same tables and indexes, and a commit."""
    name = f"gpu-node-{node}"
    entries = [
        rows.ArchivedRecord(record, first) for record in build_records(name, past.new_holds(node, first, size, first))
    ]
    with database.reading() as reading:
        new = rows.build_rows(entries, rows.next_id(reading, schema.holds), NodeDeviceRows(reading, name).row_ids)
    mark = "?" if database.engine.name == "sqlite" else "%s"
    batches = {
        f"INSERT INTO {table.name} VALUES ({', '.join([mark] * len(table.c))})": [
            tuple(row[column.name] for column in table.c) for row in of_table
        ]
        for table, of_table in new.items()
    }

    def insert() -> None:
        with closing(database.engine.raw_connection()) as connection:
            cursor = connection.cursor()
            if database.engine.name == "sqlite":
                cursor.execute("BEGIN")
            for statement, values in batches.items():
                cursor.executemany(statement, values)
            connection.commit()

    return insert


def _copying(store: Store, database: Database, holds: int) -> Iterator[Figure]:
    """Of full histories that have got so many holds since they were last copied."""
    numbers, nodes = count(holds + 1, 1000), range(_HISTORIES)

    def make_holds(node: int, size: int) -> list[Assignment]:
        first = next(numbers)
        return past.new_holds(node, first, size, after=first)  # No two calls have holds at the same time.

    histories = [past.history(node, make_holds(node, 500)) for node in nodes]
    for history in histories:
        store.copy_history(history)
    for size in 250, 25:
        took = took_bare = 0.0
        # In long turns, so that each pays for its own checkpoints.
        for _ in range(_TURNS):
            histories = [with_holds(histories[node], make_holds(node, size)) for node in nodes]
            took += sum(_timed(partial(store.copy_history, history)) for history in histories)
            took_bare += sum(_timed(_bare_insert(database, node, next(numbers), size)) for node in nodes)
        rate, floor = (size * _HISTORIES * _TURNS / seconds for seconds in (took, took_bare))
        value, bare = f"{rate:,.0f} holds/s ({rate / floor:.2f}x)", f"{floor:,.0f} holds/s bare"
        yield Figure(f"  copying, {size} holds at a time", value, bare, ">= 0.5x", rate >= floor / 2)


def _bytes(database: Database) -> int:
    queries = {
        "sqlite": "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size",
        "postgresql": "SELECT pg_database_size(current_database())",
    }
    with database.reading() as connection:
        return int(connection.exec_driver_sql(queries[database.engine.name]).scalar_one())


def _urls(stack: ExitStack, kind: str) -> list[str]:
    if kind == "sqlite":
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="devledger-archive-"))
        return [f"sqlite:///{Path(folder, name)}" for name in ("large.db", "small.db")]
    server = stack.enter_context(running_postgres(**_SERVER))
    return [server.new_database(), server.new_database()]


def _of_the_store(large_url: str, small_url: str, holds: int) -> list[Figure]:
    for url, size in (large_url, holds), (small_url, holds // 10):
        progress(f"making up {size:,} holds")
        past.fill(url, size)
    with closing(Store(large_url)) as large, closing(Store(small_url)) as small, closing(Database(large_url)) as bare:
        room = Figure(f"Archive on {bare.engine.name}, {holds:,} holds", f"{_bytes(bare) / holds:.0f} bytes a hold")
        progress("asking and copying")
        return [room, *_queries(large, small, holds), *_usage(large, bare), *_copying(large, bare, holds)]


async def _of_the_process(url: str, holds: int) -> list[Figure]:
    """It copies full histories while it answers its largest questions, all through the API server."""
    async with staged(Options(nodes=0)) as stage:
        process, admin = stage.sandbox.archive, stage.admin
        await asyncio.to_thread(stage.sandbox.start_archive, f"--database-url={url}", "--retention=3650d")
        progress("running the archive")

        async def copy() -> None:
            for node in range(_HISTORIES):
                history = past.history(past.NODES + node, past.new_holds(node, 2 * holds + 10**6 + 500 * node, 500))
                kind = {"apiVersion": kinds.HISTORIES.api_version, "kind": kinds.HISTORIES.kind}
                await admin.send("POST", kinds.HISTORIES.path(), kind | history.to_json())
            await until("the copies", lambda: process.metric("devledger_archive_holds_total") == 500 * _HISTORIES)

        async def page() -> None:
            query = {"limit": "1000"}
            for _ in range(10):
                query["continue"] = (await admin.send("GET", kinds.HOLDS.path(), None, **query))["metadata"]["continue"]

        start, end = _MONTH
        month_filter = Filter(since=start, until=end).model_dump_json(exclude_defaults=True)
        month = admin.send("GET", kinds.USAGES.path(), fieldSelector="since=30d,by=device")
        invoice = admin.send("GET", kinds.USAGES.path(), by="label:project,model", splitBy="model", filter=month_filter)
        await asyncio.gather(copy(), page(), month, invoice)
        await admin.send("GET", kinds.USAGES.path(), by="namespace,device", splitBy="model", filter=month_filter)
        started = time.monotonic()
        await admin.send("GET", kinds.SUSPECTS.path())
        took, peak = time.monotonic() - started, usage.peak_mib(usage.pid_of(process))
    return [
        Figure(f"  suspects among the last {min(holds, MAX_TRIALS):,} holds", f"{took:.1f} s"),
        Figure("  its process's peak memory", f"{peak:.1f} MiB", "", "< 200 MiB", peak < 200),
    ]


async def measure(holds: int, kind: str) -> list[Figure]:
    with ExitStack() as stack:
        large, small = _urls(stack, kind)
        return _of_the_store(large, small, holds) + await _of_the_process(large, holds)
