"""`describe`: which device a name stands for, what its life consists of, and what may be missing."""

import asyncio
import json
from contextlib import closing

import pytest

from devledger.api.errors import InputError
from devledger.api.kinds import CordonEvent
from devledger.api.status import Device
from devledger.archive.store.store import Store
from devledger.history.filters import Filter
from devledger.history.recent import RecentTier
from devledger.history.usage import UsageOptions
from devledger.queries.describe import Describe
from tests.support.commands import run
from tests.support.manual import PAGES, blocks
from tests.unit.archive.store.builders import at, change, history, inventory
from tests.unit.history.builders import GPU, UUID, held
from tests.unit.queries.builders import ask

HOUR = 3600
SERIAL = "1650123"
CARD = {"id": UUID, "hardwareID": UUID, "serial": SERIAL, "model": "H100"}
SPARE = "GPU-51c70000-0000-4000-8000-000000000002"
CRASHED = {"outcome": "Failed: Error, exit code 1", "endedBy": "Workload", "failed": True}
XID_48 = {"device": UUID, "code": "Xid 48", "cause": "Hardware", "time": at(2 * HOUR - 3)}
XID_31 = {
    "device": UUID,
    "code": "Xid 31",
    "cause": "Application",
    "time": at(60),
    "count": 2,
    "message": "a page fault",
}
FELL_ILL = {"device": UUID, "health": "Unhealthy", "time": at(2 * HOUR - 2)}


def row(**fields):
    return Device.model_validate({"source": "nvml", "health": "Healthy", "resource": GPU} | fields)


def card_change(sequence, time, change_type, words, **fields):
    about_card = {"device": UUID, "hardware_id": UUID, "resource": GPU, "message": f"{UUID} {words}"}
    return change(sequence, time, type=change_type, **about_card | fields)


def cordon_event(hours, change_type, **fields):
    facts = {"device": UUID, "hardware_id": UUID, "cordon_uid": "rma", "by": "alice", "reason": "RMA-123"}
    return CordonEvent(time=at(hours * HOUR), type=change_type, **facts | fields)


FIRST = history(
    held(CARD, pod="eval", errors=[XID_31], kernelLog="Complete", namespace="team-b"),
    held(CARD, start=0.5, end=2, errors=[XID_48], healthChanges=[FELL_ILL], kernelLog="Complete", **CRASHED),
    held({"id": SPARE, "hardwareID": SPARE}, pod="neighbour", **CRASHED),
    changes=[
        card_change(1, 2 * HOUR - 3, "DeviceError", "had a hardware error, Xid 48", code="Xid 48"),
        card_change(2, 2 * HOUR - 2, "DeviceUnhealthy", "is unhealthy: Xid 48"),
        card_change(3, 4 * HOUR, "DeviceRemoved", "is gone"),
    ],
    cordon_log=[cordon_event(3, "DeviceCordoned"), cordon_event(7, "DeviceUncordoned")],
)
SECOND = history(
    node="node-2",
    changes=[card_change(1, 5 * HOUR, "DeviceAdded", "has appeared")],
    cordon_log=[
        cordon_event(5, "DeviceCordoned", message="the cordon has followed it from node-1"),
        cordon_event(7, "DeviceTested", job="burn-1", message="the test burn passed"),
        cordon_event(7, "DeviceUncordoned"),
    ],
)
INVENTORIES = [
    inventory(devices=[row(id=SPARE, hardwareID=SPARE)]),
    inventory(node="node-2", devices=[row(**CARD, pciBusID="0000:3b:00.0", paths=["/dev/nvidia3"])]),
]


def describe(name, inventories=INVENTORIES, histories=(FIRST, SECOND)):
    return ask(Describe(name), inventories, histories)


@pytest.mark.parametrize("name", [SERIAL, UUID, "gpu-8a", f"node-1/{UUID}", "3b:00.0", "node-2/dev/nvidia3"])
def test_every_name_of_a_card_gives_its_whole_life(name):
    (life,) = describe(name).rows
    assert [(event.node, event.type) for event in life.events] == [
        ("node-1", "ApplicationError"),
        ("node-1", "DeviceError"),
        ("node-1", "DeviceUnhealthy"),
        ("node-1", "DeviceCordoned"),
        ("node-1", "DeviceRemoved"),
        ("node-2", "DeviceAdded"),
        ("node-2", "DeviceCordoned"),
        ("node-2", "DeviceTested"),
        ("node-2", "DeviceUncordoned"),
    ]
    assert [(place.node, place.slot, place.first_seen, place.last_seen) for place in life.places] == [
        ("node-1", None, at(0), at(4 * HOUR)),
        ("node-2", "0000:3b:00.0", at(5 * HOUR), None),
    ]
    totals = life.holds
    assert (life.hardware_id, life.serial, totals.count, totals.failed, totals.hours) == (UUID, SERIAL, 2, 1, 2)


def test_a_card_that_no_node_has_is_found_by_its_serial_number():
    (life,) = describe(SERIAL, inventories=[], histories=[FIRST]).rows
    assert (life.health, life.model, life.events[-1].type) == (None, "H100", "DeviceUncordoned")


def test_a_stick_that_was_never_held_is_found_by_its_serial_number_after_it_has_left():
    gone = change(1, 5, type="DeviceRemoved", device="radio", hardware_id="serial:FT232R:A10KZP45")
    (life,) = describe("A10KZP45", inventories=[], histories=[history(changes=[gone])]).rows
    assert (life.serial, [event.type for event in life.events]) == ("A10KZP45", ["DeviceRemoved"])


@pytest.mark.parametrize(("name", "serial", "count"), [("radio", "NEW222", 0), ("OLD111", "OLD111", 1)])
def test_a_card_and_the_replacement_that_took_its_name_have_separate_lives(name, serial, count):
    old, new = ({"id": "radio", "serial": text, "hardwareID": f"serial:x:{text}"} for text in ("OLD111", "NEW222"))
    (life,) = describe(name, [inventory(devices=[row(**new)])], [history(held(old))]).rows
    assert (life.serial, life.holds.count) == (serial, count)


@pytest.mark.parametrize("is_card_listed", [True, False])
@pytest.mark.parametrize(("name", "hardware_id", "count"), [(UUID, UUID, 2), ("MIG-1", "node-1/MIG-1", 1)])
def test_the_holds_of_its_partitions_count_for_a_card(name, hardware_id, count, is_card_listed):
    parts = [{"id": f"MIG-{number}", "hardwareID": f"node-1/MIG-{number}", "parent": UUID} for number in range(2)]
    rows = [row(**part) for part in parts] + ([row(**CARD)] if is_card_listed else [])
    holds = [held(part, pod=part["id"]) for part in parts]
    (life,) = describe(name, [inventory(devices=rows)], [history(*holds)]).rows
    assert (life.hardware_id, life.holds.count, life.holds.hours) == (hardware_id, count, 1)


def test_a_name_of_several_devices_is_refused_and_an_unknown_one_is_not_found():
    with pytest.raises(InputError, match=f"matches 2 devices; name one of node-1/{SPARE}, node-2/{UUID}"):
        describe("GPU-")
    assert not describe("nothing").found


def test_the_answer_says_that_changes_and_errors_may_be_missing():
    def list_warnings(first):
        return [gap.message for gap in describe(SERIAL, histories=[first, SECOND]).gaps if "rrors" in gap.message]

    assert list_warnings(FIRST) == []
    assert list_warnings(history(held(CARD), changes=FIRST.changes[2:])) == [
        "Errors and changes of the hardware on node-1 before 2026-03-01T04:00:00Z may be missing.",
        "The kernel log was not fully read for 1 of 1 holds, so errors may be missing.",
    ]


def test_neither_tier_keeps_idle_notices_or_takes_their_numbers_for_missing_changes(tmp_path):
    added = card_change(1, HOUR, "DeviceAdded", "has appeared")
    idle = card_change(2, 2 * HOUR, "HoldIdle", "is idle")
    failed = card_change(3, 3 * HOUR, "DeviceUnhealthy", "is unhealthy", skipped=1)
    gaps = describe(SERIAL, histories=[history(held(CARD), changes=[added, failed]), SECOND]).gaps
    assert not any("changes of the hardware" in gap.message for gap in gaps)

    tier = RecentTier(Filter())
    tier.add("node-1", [], changes=[added, idle, failed])
    with closing(Store(f"sqlite:///{tmp_path}/archive.db")) as store:
        store.migrate()
        store.copy_inventory(inventory(changes=[added, idle]), at(2 * HOUR))
        store.copy_history(history(changes=[failed]))
        archived = store.changes(Filter(), 100)
    assert archived == asyncio.run(tier.changes(Filter()))
    assert [(kept.sequence, kept.previous_sequence) for kept in archived] == [(3, 1), (1, 0)]


def test_both_tiers_have_the_cordons_once_and_they_hide_no_unheld_hours(tmp_path):
    options = UsageOptions(by=("node",), unheld=True)
    period = Filter(since=at(0), until=at(9 * HOUR))

    def load(saved):
        tier = RecentTier(Filter())
        tier.add("node-1", [saved, saved], rows=INVENTORIES[0].status.devices)
        return tier

    with closing(Store(f"sqlite:///{tmp_path}/archive.db")) as store:
        store.migrate()
        store.copy_history(FIRST.replace(changes=[], cordon_log=[cordon_event(1, "DeviceCordoned", cordon_uid="old")]))
        for _ in range(2):
            store.copy_history(FIRST)
        *archived, oldest = store.changes(Filter(), 100)
    assert (archived, oldest.time) == (asyncio.run(load(FIRST).changes(Filter())), at(HOUR))

    bills = [
        asyncio.run(load(saved).usage(period, options, at(9 * HOUR))) for saved in (FIRST, FIRST.replace(cordon_log=[]))
    ]
    assert bills[0] == bills[1]


def test_the_command_prints_the_life_from_saved_files(tmp_path):
    items = [{"kind": type(saved).__name__} | saved.to_json() for saved in (FIRST, SECOND, *INVENTORIES)]
    file = tmp_path / "saved.json"
    file.write_text(json.dumps({"kind": "List", "items": items}))
    done = run("describe", SERIAL, "--histories", file)
    (shown,) = blocks(PAGES["reference/describe.md"], "text")
    assert done.stdout == shown

    life = json.loads(run("describe", SERIAL, "--histories", file, "-o", "json").stdout)
    assert life["hardwareID"] == UUID
    assert life["events"][3] == {
        "time": "2026-03-01T03:00:00Z",
        "type": "DeviceCordoned",
        "node": "node-1",
        "message": f"{UUID} is cordoned by alice (RMA-123)",
    }
    unknown = run("describe", "nothing", "--histories", file)
    assert (unknown.returncode, 'no device matches "nothing"' in unknown.stderr) == (1, True)
