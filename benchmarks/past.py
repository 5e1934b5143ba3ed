"""A fleet's past: millions of holds that a database makes up itself, and further ones as agents write them.

Whatever the number of holds, the fleet and its pace are the same: a larger archive reaches further back.
"""

import hashlib
import uuid
from collections.abc import Iterator
from datetime import timedelta

from sqlalchemy import Connection, text

from devledger.api.activity import DeviceActivity
from devledger.api.kinds import DeviceHistory
from devledger.api.model import Metadata, now
from devledger.api.status import Assignment, EndedBy, HeldDevice
from devledger.archive.store import adjusting, rows, schema
from devledger.archive.store.database import Database
from devledger.history.buffer import with_holds

NODES, CARDS = 256, 8
HOLDS_A_YEAR = 10_000_000
PODS_A_JOB = 4
END = now()
_RESOURCE, _MODEL = "nvidia.com/gpu", "NVIDIA H100 80GB HBM3"
_OTHER_MODELS = ("NVIDIA A100-SXM4-80GB", "NVIDIA L40S")
_PRIME = 4294967291
_BLOCK, _CARDS_A_BLOCK = 40, 52
"""Each block of so many holds takes the next so many cards."""
_SHARING = range(4, 8)
"""The positions in a block of the holds that share a card. They are the pods of one Job."""
_HOLD_COLUMNS = (
    "id, started_at, ended_at, pod_created_at, exit_code, digest, failed, start_estimated, end_estimated, vanished, "
    "node, namespace, pod, pod_uid, owner, workload, outcome, containers, ended_by, restarts"
)
_USE_COLUMNS = (
    "hold_id, device_id, hold_started_at, started_at, ended_at, share, memory_mib, position, estimated, claims, "
    "active_seconds, idle_seconds, idle_since, last_idle_start, peak_memory_mib, energy_wh"
)

_NUMBERS = {
    "sqlite": "(WITH RECURSIVE up(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM up WHERE n < {0}) SELECT n FROM up)",
    "postgresql": "(SELECT generate_series(1, CAST({0} AS bigint)) AS n) AS up",
}
_IN_A_HURRY = {
    "sqlite": [
        "PRAGMA journal_mode = OFF",
        "PRAGMA synchronous = OFF",
        "PRAGMA cache_size = -200000",
        "PRAGMA threads = 2",
    ],
    "postgresql": ["SET maintenance_work_mem = '1GB'"],
}


def _mixed(number: str, factor: int = 2654435761) -> str:
    """Ten digits that look random, and differ for each number."""
    return f"(1000000000 + ({number}) * {factor} % {_PRIME})"


def _digits(number: int, factor: int = 2654435761) -> int:
    return 1000000000 + number * factor % _PRIME


def owner(number: int) -> str:
    """Of the hold with this number, unless that is one of a Deployment."""
    return f"Job/train-{_digits(number // PODS_A_JOB)}"


def pod(number: int) -> str:
    return f"train-{_digits(number // PODS_A_JOB)}-{number % PODS_A_JOB}"


def card(number: int) -> str:
    return f"GPU-{uuid.UUID(bytes=hashlib.sha256(str(number).encode()).digest()[:16])}"


def _place_of(number: int) -> int:
    """Returns the first card of a hold, counted from its block's first. Those of four cards are on one node."""
    position = number % _BLOCK
    if position % 10 == 0:
        return position // 10 * 4
    if position in _SHARING:
        return 16
    return 17 + [other for other in range(_BLOCK) if other % 10 and other not in _SHARING].index(position)


def _statements(count: int, numbers: str, nodes: int) -> Iterator[str]:
    """Of ten holds, one has four cards, one shares a card, one fails and one is a Deployment's.

    Each lasts up to 78 minutes, which is less than the blocks take to go round the fleet. The four sharing holds of a
    block have one card, in turn through one claim and as memory shares that add up to more than the card. So all of
    them need adjustments, which replicas would not. Every hold was measured, and one in three ended idle.
    """
    start = f"{schema.to_seconds(END) - 7200} - ({count} - n) * {365 * 86400} / {HOLDS_A_YEAR}"
    length = "(60 + n * 7919 % 4600)"
    end = f"{start} + {length}"
    idle = f"CASE WHEN n % 3 = 0 THEN {length} / 2 ELSE 0 END"
    idle_since = f"CASE WHEN n % 3 = 0 THEN {end} - {length} / 2 END"
    places = " ".join(f"WHEN {position} THEN {_place_of(position)}" for position in range(_BLOCK))
    first_card = f"(n / {_BLOCK} * {_CARDS_A_BLOCK} + CASE n % {_BLOCK} {places} END) % {nodes * CARDS}"
    is_sharing = f"n % {_BLOCK} BETWEEN {_SHARING[0]} AND {_SHARING[-1]}"
    has_claim = f"{is_sharing} AND n / {_BLOCK} % 2 = 0"
    has_memory = f"{is_sharing} AND n / {_BLOCK} % 2 = 1"
    job, node = _mixed(f"n / {PODS_A_JOB}"), f"{first_card} / {CARDS}"
    team = f"n / {PODS_A_JOB} % 47"
    yield f"""
        INSERT INTO holds ({_HOLD_COLUMNS})
        SELECT n, {start}, {end}, {start} - 5, CASE WHEN n % 10 = 3 THEN 1 ELSE 0 END, n * {_PRIME},
            n % 10 = 3, false, false, false, 'gpu-node-' || ({node}), 'team-' || ({team}),
            'train-' || {job} || '-' || (n % {PODS_A_JOB}),
            {_mixed("n", 40503 * 40507)} || '-4000-8000-0000-' || {_mixed("n")},
            CASE WHEN n % 10 = 7 THEN 'ReplicaSet/serve-' || (n % 97) || '-5d9c7b' ELSE 'Job/train-' || {job} END,
            CASE WHEN n % 10 = 7 THEN 'Deployment/serve-' || (n % 97) END,
            CASE WHEN n % 10 = 3 THEN 'Failed: Error, exit code 1' ELSE 'Succeeded' END, '["main"]', 'Workload', 0
        FROM {numbers}"""
    yield f"""
        INSERT INTO uses ({_USE_COLUMNS})
        SELECT n, 1 + {first_card} + place, {start}, {start}, {end}, CASE WHEN {has_memory} THEN 0.375 ELSE 1 END,
            CASE WHEN {has_memory} THEN 30720 END, place, false, CASE WHEN {has_claim} THEN '{{"shared": 1}}' END,
            {length} - {idle}, {idle}, {idle_since}, {idle_since}, 1024 + n % 29000,
            CASE WHEN NOT ({is_sharing}) THEN {length} * 0.125 END
        FROM {numbers} CROSS JOIN (SELECT 0 AS place UNION SELECT 1 UNION SELECT 2 UNION SELECT 3) AS places
        WHERE place <= CASE WHEN n % 10 = 0 THEN 3 ELSE 0 END"""
    yield f"INSERT INTO labels SELECT n, 0, 'project', 'project-' || (n / {PODS_A_JOB} % 199) FROM {numbers}"


def _model_of(node: int) -> str:
    return _MODEL if node < NODES // 2 else _OTHER_MODELS[node % len(_OTHER_MODELS)]


def _add_cards(connection: Connection, nodes: int) -> None:
    cards = []
    for number in range(nodes * CARDS):
        node = number // CARDS
        names = {"id": number + 1, "node": f"gpu-node-{node}", "device": card(number), "hardware_id": card(number)}
        cards.append(names | {"resource": _RESOURCE, "model": _model_of(node)})
    rows.insert(connection, schema.devices, cards)
    rows.add_label_keys(connection, ["project"])


def fill(url: str, count: int, nodes: int = NODES) -> None:
    """The indexes are built last, so they are denser than those of an archive that has grown hold by hold."""
    database = Database(url)
    database.migrate()
    kind, large = database.engine.name, (schema.holds, schema.uses, schema.labels)
    indexes = [index for table in large for index in table.indexes]
    with database.engine.begin() as connection:
        for setting in _IN_A_HURRY[kind]:
            connection.execute(text(setting))
        _add_cards(connection, nodes)
        for index in indexes:
            index.drop(connection)
        if kind == "postgresql":  # It then keeps no log of them.
            connection.execute(text("TRUNCATE holds, uses, labels"))
        for statement in _statements(count, _NUMBERS[kind].format(count), nodes):
            connection.execute(text(statement))
        for index in indexes:
            index.create(connection)
    with database.engine.begin() as connection:
        if kind == "postgresql":
            connection.execute(text("ANALYZE"))
        adjusting.adjust_all(connection)
    if kind == "postgresql":  # As its autovacuum would have.
        with database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.execute(text("VACUUM ANALYZE"))
            connection.execute(text("CHECKPOINT"))
    database.close()


def new_holds(node: int, first: int, count: int, after: int = -1000) -> list[Assignment]:
    """Like those of `fill`, all on one node. One begins each second, from so many seconds after `END` on."""

    def new(number: int) -> Assignment:
        is_sharing = number % _BLOCK in _SHARING
        first_card = number - number % PODS_A_JOB if is_sharing else number
        held = [card(node * CARDS + (first_card + place) % CARDS) for place in range(1 if number % 10 else 4)]
        seconds = 1 + number - first_card
        used = {"active_seconds": seconds, "idle_seconds": 0, "peak_memory_mib": 1024, "energy_wh": seconds * 0.125}
        start = END + timedelta(seconds=after + first_card - first)
        return Assignment(
            namespace=f"team-{number // PODS_A_JOB % 47}",
            pod=pod(number),
            pod_uid=f"{_digits(number, 40503 * 40507)}-4000-8000-0000-{_digits(number)}",
            container="main",
            resource=_RESOURCE,
            claim="shared" if is_sharing else None,
            devices=[HeldDevice(id=each, hardware_id=each, kubelet_id=each, model=_model_of(node)) for each in held],
            started_at=start,
            ended_at=start + timedelta(seconds=seconds),
            owner=owner(number),
            outcome="Succeeded",
            ended_by=EndedBy.WORKLOAD,
            exit_code=0,
            labels={"project": f"project-{number // PODS_A_JOB % 199}"},
            pod_created_at=start,
            activity=[DeviceActivity(device=device_id, **used) for device_id in held],
        )

    return list(map(new, range(first, first + count)))


def history(node: int, holds: list[Assignment]) -> DeviceHistory:
    return with_holds(DeviceHistory(metadata=Metadata(name=f"gpu-node-{node}"), complete_since=END), holds)
