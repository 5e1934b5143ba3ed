import json
import random
from pathlib import Path

import pytest

from devledger.api import limits
from devledger.api.kinds import DeviceHistory, DeviceInventory
from devledger.api.model import Metadata
from devledger.api.status import Device, HeldDevice
from devledger.archive.store.copying import CopyResult
from devledger.controller.inventories.plan import end_holds_of_lost_node, undo_node_loss
from devledger.history.buffer import with_holds
from devledger.history.filters import Filter
from devledger.history.merge import build_records
from devledger.history.recent import RecentTier
from devledger.history.usage import UsageOptions
from devledger.ledger.changes import truncate_changes
from tests.unit.archive.store.builders import (
    NODE,
    as_released,
    at,
    change,
    history,
    hold,
    inventory,
    lapses,
    numbered,
    stored,
)

RELEASED = Path(__file__).parents[3] / "upgrade/released/31d9ff5"
BOTH_FORMS = pytest.mark.parametrize("form", [as_released, lambda written: written], ids=["released", "numbered"])


def ends(store):
    return [(each.pod, each.ended_at, each.outcome, each.end_estimated) for each in stored(store)]


@BOTH_FORMS
def test_each_hold_is_copied_once_however_often_it_is_seen(store, form):
    first = history(*numbered(0, 3), changes=[change(1, 2)])
    second = with_holds(first, numbered(3, 5))
    assert store.copy_history(form(first)).holds == 3
    assert store.copy_history(form(second)) == CopyResult(holds=2)
    assert store.copy_history(form(second)) == CopyResult()
    assert store.copy_inventory(inventory(*numbered(0, 5), changes=[change(1, 2)]), at(9)) == CopyResult()
    assert stored(store) == build_records(NODE, numbered(0, 5))[::-1]
    assert len(store.changes(Filter(), 10)) == 1


def test_what_the_released_version_wrote_is_copied_whole(store):
    def read(kind, name):
        return [kind.model_validate(each) for each in json.loads((RELEASED / name).read_text())["items"]]

    held = {each.metadata.name: each.status.assignments for each in read(DeviceInventory, "deviceinventories.json")}
    for each in read(DeviceHistory, "devicehistories.json"):
        store.copy_history(each)
        held[each.metadata.name] = each.holds + held[each.metadata.name]
    for each in read(DeviceInventory, "deviceinventories.json"):
        store.copy_inventory(each, at(0))
    expected = {(record.node, record.pod_uid): record for node in held for record in build_records(node, held[node])}
    assert {(record.node, record.pod_uid): record for record in stored(store)} == expected
    assert {bool(record.ended_at) for record in expected.values()} == {True, False}


def test_a_running_hold_ends_once_and_an_older_inventory_does_not_bring_it_back(store):
    running = inventory(hold("train"))
    assert store.copy_inventory(running, at(1)) == CopyResult(holds=1)
    assert store.copy_inventory(running, at(2)) == CopyResult()
    assert (ends(store), store.read_busy_nodes()) == ([("train", None, None, False)], {NODE})
    store.copy_history(history(hold("train", 0, 5)))
    assert store.copy_inventory(running, at(6)) == CopyResult()
    assert (ends(store), store.read_busy_nodes()) == ([("train", at(5), "Succeeded", False)], set())


def test_containers_that_come_one_by_one_make_one_record(store):
    first, second = hold("train", 0, 5, container="a"), hold("train", 1, 5, "GPU-1", container="b")
    store.copy_history(history(first))
    store.copy_history(history(second, uid="second"))
    assert [(each.devices, sorted(each.containers)) for each in stored(store)] == [(["GPU-0", "GPU-1"], ["a", "b"])]


def test_an_estimated_end_is_corrected(store):
    guessed = history(hold("train", 0, 9, end_estimated=True, outcome="Unknown"))
    store.copy_history(guessed)
    assert store.copy_history(with_holds(guessed, [hold("train", 0, 5)])) == CopyResult(holds=1)
    assert ends(store) == [("train", at(5), "Succeeded", False)]


def test_a_reservation_pod_that_was_archived_as_a_holder_stops_being_billed(store):
    as_holder = hold("gpu-reservation")
    store.copy_inventory(inventory(as_holder), at(1))
    for_others = as_holder.replace(devices=[device.replace(share=0) for device in as_holder.devices])
    store.copy_inventory(inventory(for_others), at(5))
    store.copy_inventory(inventory(for_others), at(9))
    assert ends(store) == [("gpu-reservation", at(5), "Unknown", True)]


def test_a_hold_that_vanishes_ends_as_an_estimate_until_more_is_known(store):
    store.copy_inventory(inventory(hold("train")), at(1))
    store.copy_inventory(DeviceInventory(metadata=Metadata(name=NODE)), at(2))
    assert ends(store) == [("train", None, None, False)]
    store.close_running(NODE, at(3))
    assert ends(store) == [("train", at(3), "Unknown", True)]
    store.copy_inventory(inventory(hold("train")), at(4))
    assert stored(store) == build_records(NODE, [hold("train")])
    store.copy_inventory(inventory(), at(9))
    assert ends(store) == [("train", at(9), "Unknown", True)]
    store.copy_history(history(hold("train", 0, 7)))
    assert stored(store) == build_records(NODE, [hold("train", 0, 7)])


@BOTH_FORMS
def test_a_lost_node_ends_its_holds_until_it_returns(store, form):
    running = inventory(hold("train"))
    store.copy_inventory(running, at(1))
    lost = history(*end_holds_of_lost_node(running.status, at(5)))
    store.copy_history(form(lost))
    for reason in "AgentSilent", "NodeNotFound":
        store.copy_inventory(inventory(hold("train"), reason=reason), at(60))
        assert ends(store) == [("train", at(5), "NodeLost", True)]
    store.copy_inventory(running, at(70))
    assert store.copy_history(form(lost)) == CopyResult()
    returned = undo_node_loss(lost, running.status)
    assert store.copy_history(form(returned)).holds == 0
    assert stored(store) == build_records(NODE, [hold("train")])
    store.copy_history(form(with_holds(returned, [hold("train", 0, 80)])))
    assert stored(store) == build_records(NODE, [hold("train", 0, 80)])


def test_a_history_that_is_made_anew_is_read_from_its_start(store):
    store.copy_history(history(*numbered(0, 5)))
    store.copy_history(history(*numbered(8, 15), uid="second", whole_from=8))
    assert len(stored(store)) == 12
    assert lapses(store) == [(NODE, at(-1), at(8)), (NODE, None, at(-1))]
    assert lapses(store, since=at(0)) == [(NODE, at(-1), at(8))]
    assert lapses(store, since=at(9)) == lapses(store, node="another") == []


def test_every_hold_of_bursts_is_there_once_or_in_a_lapse(store, monkeypatch):
    monkeypatch.setattr(limits, "HISTORY_HOLDS", 10)
    draw, written, ended = random.Random(0), history(), numbered(0, 300)
    store.copy_history(written)
    for start in range(0, len(ended), 5):
        written = with_holds(written, ended[start : start + 5])
        for _ in range(draw.choice([0, 0, 1, 2])):
            store.copy_history(written)
    store.copy_history(written)
    pods, gaps = [each.pod for each in stored(store)], lapses(store, since=at(0))
    missing = [each for each in ended if each.pod not in pods]
    assert len(pods) + len(missing) == len(ended)
    assert missing
    assert all(any(since <= each.ended_at <= until for _, since, until in gaps) for each in missing)


def test_changes_that_were_missed_are_counted(store):
    changes = [change(number, number) for number in range(1, 10)]
    store.copy_inventory(inventory(changes=changes[:2]), at(3))
    store.copy_inventory(inventory(changes=truncate_changes(changes[:3], 2)), at(4))
    for _ in range(2):
        store.copy_history(history(changes=changes[7:]))
    store.copy_inventory(inventory(changes=[change(1, 20)]), at(21))  # An inventory that was made anew.
    listed = [(each.sequence, each.lost) for each in store.changes(Filter(), 20)]
    assert listed == [(1, 0), (9, 0), (8, 0), (7, 4), (3, 0), (2, 0), (1, 0)]


def test_a_number_that_no_column_takes_is_not_worth_a_retry(store):
    with pytest.raises(ValueError, match="does not fit"):
        store.copy_history(history(hold("odd", 0, 1, exit_code=2**70)))
    assert stored(store) == lapses(store) == []


def test_retention_forgets_in_batches_and_says_from_when_answers_are_whole(store):
    old = [hold(f"old-{number}", 0, 10, "GPU-gone", labels={"team": "a"}) for number in range(5)]
    store.copy_history(written := history(*old, hold("long", 0, 50), changes=[change(1, 5), change(2, 60)]))
    store.copy_inventory(inventory(hold("running")), at(60))
    assert store.prune(at(-5)) == 0
    assert lapses(store) == [(NODE, None, at(-1))]
    assert store.prune(at(50), 4) == 4
    assert lapses(store) == [(None, None, at(50))]
    assert [store.prune(at(50), 4), store.prune(at(50), 4), store.prune(at(20))] == [2, 0, 0]
    assert store.copy_history(as_released(written)) == CopyResult()
    assert lapses(store, node=NODE) == [(None, None, at(50))]
    assert [each.pod for each in stored(store)] == ["long", "running"]
    assert [each.sequence for each in store.changes(Filter(), 10)] == [2]
    assert [each.key for each in store.usage(Filter(), UsageOptions(by=("device",)), at(60)).totals] == [
        f"{NODE}/GPU-0"
    ]


def stick(hardware_id, serial="S"):
    return HeldDevice(id="stick", kubelet_id="stick", model="M", serial=serial, hardware_id=hardware_id)


@pytest.mark.parametrize("first_id", ["serial:M:S", None], ids=["assigned", "inferred, then confirmed"])
def test_holds_keep_their_assigned_id_while_a_twin_gives_the_stick_another(store, first_id):
    slot = f"{NODE}/usb:1-2"
    written = history()
    for number, hardware_id in enumerate([first_id, "serial:M:S", slot, "serial:M:S"]):
        written = with_holds(written, [hold(f"pod-{number}", 2 * number, 2 * number + 1, devices=[stick(hardware_id)])])
        store.copy_history(written)
    assert [record.pod for record in stored(store, devices=("serial:M:S",))] == ["pod-3", "pod-1", "pod-0"]
    assert [record.pod for record in stored(store, devices=(slot,))] == ["pod-2"]


async def test_changes_without_a_hardware_id_go_to_the_card_that_had_the_name_then(store):
    old = hold("old", 10, 20, devices=[stick(None, "OLD")])
    new = hold("new", 40, 50, devices=[stick(None, "NEW")])
    changes = [change(time, time, device="stick", resource="example.com/gpu") for time in (5, 15, 30, 45, 60)]
    store.copy_history(history(old, new, changes=changes))
    facts = {"resource": "example.com/gpu", "model": "M", "serial": "NEW", "source": "usb", "health": "Healthy"}
    rows = [Device(id="stick", hardware_id="serial:M:NEW", **facts)]
    store.copy_inventory(inventory(devices=rows), at(70))

    def sequences(device):
        return [listed.sequence for listed in store.changes(Filter(devices=(device,)), 10)]

    assert (sequences("serial:M:OLD"), sequences("serial:M:NEW")) == ([15, 5], [60, 45])
    assert sequences("stick") == [60, 45, 30, 15, 5]

    without_archive = RecentTier(Filter())
    without_archive.add(NODE, [history(old, new, changes=changes)], rows=rows)
    assert await without_archive.changes(Filter()) == store.changes(Filter(), 10)


def test_two_archives_record_no_gap_however_far_one_falls_behind(store, monkeypatch):
    monkeypatch.setattr(limits, "HISTORY_HOLDS", 10)
    versions = [history()]
    for start in range(0, 100, 5):
        versions.append(with_holds(versions[-1], numbered(start, start + 5)))
    unread_by_archive = [list(versions), list(versions)]
    turns = [0] * 3 + [1] * 3 + [0] * 8 + [1, 0] * 10 + [1] * 8  # The second one freezes for eight versions.
    for archive in turns:
        store.copy_history(unread_by_archive[archive].pop(0))
    assert unread_by_archive == [[], []]
    assert (len(stored(store)), lapses(store, since=at(0))) == (100, [])


@pytest.mark.parametrize("new_holds", [1, 5, 8])
def test_the_holds_of_a_restored_history_are_copied_although_their_numbers_were_used_before(store, new_holds):
    backup = history(*numbered(0, 5))
    store.copy_history(with_holds(backup, numbered(5, 10)))
    store.copy_history(backup)
    store.copy_history(with_holds(backup, numbered(20, 20 + new_holds)))
    assert len(stored(store)) == 10 + new_holds
