"""The archives that the release cdd74c7 wrote, on both databases, open with every hold and with corrected outcomes."""

import asyncio
import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psycopg
import pytest

from devledger.api.kinds import DeviceHistory, DeviceInventory
from devledger.api.status import Device, HeldDevice
from devledger.archive.store.store import Store
from devledger.history.filters import Filter
from devledger.history.usage import UsageOptions
from devledger.queries.recent import LoadedHistories
from tests.unit.archive.store.builders import at, history, hold, inventory, stored
from tools.manifests import ROOT

RELEASED = ROOT / "tests/upgrade/released/cdd74c7"
ANSWERS = json.loads((RELEASED / "answers.json").read_text())
STICK = "usb-10c4-ea60-0001A7"
CORRECTED = {"rebooted", "wrong-device"}


def released_answer(command):
    (rows,) = (rows for line, rows in ANSWERS.items() if line.startswith(command))
    assert rows
    return rows


def released_objects(model, plural):
    return [model.model_validate(item) for item in json.loads((RELEASED / f"{plural}.json").read_text())["items"]]


def load(url, *statements):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(";".join([(RELEASED / "archive-sqlite.sql").read_text(), *statements]))
    else:
        with psycopg.connect(url) as connection:
            connection.execute(";".join([(RELEASED / "archive-postgresql.sql").read_text(), *statements]))


@pytest.fixture
def migrated(url):
    load(url)
    with closing(Store(url)) as store:
        store.migrate()
        yield store


def hours(store, by):
    row = released_answer("devledger usage -A --by namespace")[0]
    wanted = Filter(since=row["since"], until=row["until"])
    return store.usage(wanted, UsageOptions(by=(by,)), datetime.fromisoformat(row["until"])).totals


def test_every_hold_keeps_all_that_the_release_told_of_it(migrated):
    records = {record.pod_uid: record.to_json() for record in stored(migrated)}
    told = released_answer("devledger history -A -o json")
    assert len(records) == len(told) == 25
    for before in told:
        after = records[before["podUID"]]
        assert all(use.pop("hardwareID") for use in after["uses"])
        assert bool(after.pop("endedBy", None)) == ("endedAt" in before)
        dropped = {"incomplete", "completeSince"} | ({"failed"} if before["pod"] in CORRECTED else set())
        assert after == {name: value for name, value in before.items() if name not in dropped}


def test_holds_that_the_cluster_ended_no_longer_count_as_failed(migrated):
    ended_by = {record.pod: record.ended_by for record in stored(migrated, namespace="team-a")}
    assert {ended_by[pod] for pod in (*CORRECTED, "evicted")} == {"Cluster"}
    assert (ended_by["deleted"], ended_by["exits-3"], ended_by["before-swap"]) == ("User", "Workload", "Workload")
    failed_before = {row["pod"] for row in released_answer("devledger history -A --failed")}
    assert failed_before > CORRECTED
    assert {record.pod for record in stored(migrated, failed=True)} == failed_before - CORRECTED


@pytest.mark.parametrize("change", ["exit_code = 137", "ended_at = ended_at + 3600"])
def test_a_pod_that_overran_its_own_deadline_has_still_failed(url, change):
    load(url, f"UPDATE holds SET {change} WHERE pod = 'wrong-device'")
    with closing(Store(url)) as store:
        store.migrate()
        assert [record.failed for record in stored(store, pod="wrong-device")] == [True]


def test_the_bill_is_the_same(migrated):
    before = {row["key"]: row["deviceHours"] for row in released_answer("devledger usage -A --by namespace")}
    assert {total.key: total.device_hours for total in hours(migrated, "namespace")} == pytest.approx(before)


def test_stored_holds_that_had_one_device_at_the_same_time_divide_it(url):
    load(url, "UPDATE uses SET device_id = (SELECT min(id) FROM devices), started_at = 3600, ended_at = 7200")
    with closing(Store(url)) as store:
        store.migrate()
        (total,) = store.usage(Filter(), UsageOptions(by=("device",)), datetime.now(UTC)).totals
    assert (total.device_hours, total.estimated_hours) == (1, 1)


def test_a_card_that_moved_is_one_device_and_two_that_were_swapped_are_two(migrated):
    before = {row["key"]: row["deviceHours"] for row in released_answer("devledger usage -A --by device")}
    after = {total.key: total for total in hours(migrated, "device")}
    assert f"node-1/{STICK}" not in after
    assert after[f"node-2/{STICK}"].device_hours == pytest.approx(before[f"node-1/{STICK}"] + before[f"node-2/{STICK}"])
    (gone,) = (total for total in after.values() if total.gone)
    assert (gone.key[-6:], after["node-1/radio-1-2"].hardware_id[-6:]) == ("OLD111", "NEW222")
    assert gone.device_hours + after["node-1/radio-1-2"].device_hours == pytest.approx(before["node-1/radio-1-2"])


def test_every_change_is_kept_and_gets_a_hardware_id(migrated):
    changes = {(change.node, change.sequence): change.to_json() for change in migrated.changes(Filter(), 1000)}
    told = released_answer("kubectl get devicechanges")
    assert len(changes) == len(told)
    for before in told:
        after = changes[before["node"], before["sequence"]]
        assert after.pop("hardwareID")
        assert after == {
            name: value for name, value in before.items() if name not in ("apiVersion", "kind", "metadata")
        }


def test_a_stored_replacement_is_found_under_both_cards(url):
    message = "GPU-new has replaced GPU-old at 0000:3b:00.0"
    load(url, f"INSERT INTO changes VALUES ('n', 1, 1, 'DeviceReplaced', 'GPU-new', NULL, NULL, '[]', '{message}', 0)")
    with closing(Store(url)) as store:
        store.migrate()
        for card in ("GPU-old", "GPU-new"):
            assert [change.message for change in store.changes(Filter(devices=(card,)), 10)] == [message]


def test_the_releases_histories_read_as_its_migrated_archive_does_and_add_no_hold_to_it(migrated):
    inventories = {found.metadata.name: found for found in released_objects(DeviceInventory, "deviceinventories")}
    reading = LoadedHistories.for_filter(Filter())
    before, gaps_before = stored(migrated), migrated.coverage(Filter(), datetime.now().astimezone()).lapses
    for node_history in released_objects(DeviceHistory, "devicehistories"):
        reading.add(node_history.metadata.name, [node_history], inventories[node_history.metadata.name])
        migrated.copy_history(node_history)
        migrated.copy_inventory(inventories[node_history.metadata.name], datetime.now(UTC))
    after = stored(migrated)
    assert asyncio.run(reading.tier.holds(Filter())) == after
    # The stored rows lack the kubelet IDs, which show that a pod had replicas of a number that nobody recorded.
    (with_replicas,) = (record for record in after if record not in before)
    assert (with_replicas.pod, [use.estimated for use in with_replicas.uses]) == ("replicas", [True, True])
    assert migrated.coverage(Filter(), datetime.now().astimezone()).lapses == gaps_before


def test_a_cards_past_joins_the_hardware_id_that_the_agent_gives_it_after_the_upgrade(migrated):
    slot = "node-1/path:/dev/card0"
    card = HeldDevice(id="CARD-0", hardware_id=slot, kubelet_id="CARD-0", model="Simulated A100")
    earlier = {record.pod for record in stored(migrated, devices=("CARD-0",), node="node-1")}
    assert len(earlier) == 3
    migrated.copy_history(history(hold("later", 0, 1, resource="example.com/card", devices=[card])))
    assert {record.pod for record in stored(migrated, devices=(slot,))} == earlier | {"later"}


def test_a_cards_past_joins_its_hardware_id_also_on_a_node_where_nothing_runs(migrated):
    slot = "node-1/path:/dev/card0"
    facts = {"resource": "example.com/card", "model": "Simulated A100", "source": "paths", "health": "Healthy"}
    earlier = {record.pod for record in stored(migrated, devices=("CARD-0",), node="node-1")}
    migrated.copy_inventory(inventory(devices=[Device(id="CARD-0", hardware_id=slot, **facts)]), at(0))
    assert {record.pod for record in stored(migrated, devices=(slot,))} == earlier


def changes_of(store, hardware_id):
    return [(change.node, change.sequence) for change in store.changes(Filter(devices=(hardware_id,)), 100)]


def test_a_cards_changes_join_the_hardware_id_that_the_agent_gives_it_after_the_upgrade(migrated):
    slot = "node-1/path:/dev/card0"
    facts = {"resource": "example.com/card", "model": "Simulated A100", "source": "paths", "health": "Healthy"}
    earlier = [place for place in changes_of(migrated, "CARD-0") if place[0] == "node-1"]
    assert earlier
    for hardware_id in (slot, "node-1/path:/dev/another"):
        migrated.copy_inventory(inventory(devices=[Device(id="CARD-0", hardware_id=hardware_id, **facts)]), at(0))
        assert changes_of(migrated, slot) == earlier


def test_the_changes_of_a_stick_that_moved_are_found_by_its_hardware_id_on_both_nodes(migrated):
    (hardware_id,) = {use.hardware_id for record in stored(migrated, devices=(STICK,)) for use in record.uses}
    assert changes_of(migrated, hardware_id) == changes_of(migrated, STICK)
    assert {node for node, _ in changes_of(migrated, hardware_id)} == {"node-1", "node-2"}


def read_migrated_columns(store):
    """Returns each column that the migration 0002 fills or corrects, as one line for each row."""
    queries = {
        "holds": "SELECT node, pod, outcome, ended_by, failed, exit_code, restarts FROM holds",
        "devices": "SELECT node, resource, device, serial, hardware_id, inferred FROM devices",
        "changes": "SELECT node, sequence, type, device, hardware_id, replaced, replaced_hardware_id, inferred "
        "FROM changes",
        "cursors": "SELECT node, history_uid, sequence FROM cursors",
    }
    lines = []
    with store._database.reading() as connection:
        for table, query in queries.items():
            for row in connection.exec_driver_sql(query):
                values = [int(value) if isinstance(value, bool) else value for value in row]  # As SQLite gives them.
                lines.append(f"{table} {json.dumps(values)}")
    return sorted(lines)


def test_the_migration_0002_keeps_writing_the_same_values_although_it_calls_live_code(migrated):
    """If this fails, give the migration its own copy of the function that changed. Do not record the file again."""
    recorded = Path(__file__).with_name("migrated_by_0002.txt").read_text().splitlines()
    assert read_migrated_columns(migrated) == recorded


def test_a_horizon_that_the_release_stored_with_a_wrong_clock_is_moved_back(url):
    now = datetime(2027, 6, 1, tzinfo=UTC)
    load(url, f"INSERT INTO lapses VALUES (NULL, NULL, {int((now + timedelta(days=35)).timestamp())})")
    ended = history(hold("later", started_at=now, ended_at=now + timedelta(seconds=9), outcome="Succeeded"), node="n")
    with closing(Store(url)) as store:
        store.migrate()
        assert store.copy_history(ended).holds == 0
        assert [store.move_horizon_back(now - timedelta(days=365), now) for _ in range(2)] == [True, False]
        assert store.copy_history(ended).holds == 1
        assert store.coverage(Filter(), now).lapses[0].until == now
