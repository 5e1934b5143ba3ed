"""What the agent reports is right, or says that it is not whole."""

import asyncio
import logging
from datetime import timedelta

import pytest

from devledger.agent.publisher import find_changed_fields
from devledger.api import limits
from devledger.api.model import now
from devledger.api.status import Change
from devledger.ledger import missing, report
from devledger.ledger.changes import truncate_changes
from devledger.ledger.observations import Recorded
from tests.unit.agent.lab import CARD, cards, uid
from tests.unit.kubelet.checkpoints import entry


async def test_a_removal_outlasts_any_number_of_later_changes(lab):
    await lab.apply(cards())
    lab.status()
    lab.machine.at("/dev/sim2").unlink()
    for number in range(22):
        await lab.apply(cards(path="/dev/sim[0-9]*", attributes={"firmware": number}))
        changes = lab.status().changes
    assert len(changes) > limits.CHANGES
    assert [each.device for each in changes if each.type == "DeviceRemoved"] == ["SIM-2"]


def test_changes_past_the_limit_become_one_that_counts_them():
    changes = [
        Change(sequence=n, time=now(), type="DeviceRemoved", device="A", message="A is gone") for n in range(1, 10)
    ]
    kept = truncate_changes([*truncate_changes(changes[:6], 3), *changes[6:]], 3)
    assert [(each.sequence, each.lost) for each in kept] == [(7, 7), (8, 0), (9, 0)]


async def test_a_dead_device_that_is_also_given_twice_shows_both(lab):
    await lab.apply(cards())
    lab.admit("first", CARD, ["SIM-1"])
    lab.admit("second", CARD, ["SIM-1"])
    lab.machine.at("/dev/sim1").unlink()
    await lab.rescan()
    assert [each.reasons for each in lab.status().assignments] == [["DoubleAllocated", "DeviceRemoved"]] * 2


async def test_each_bind_and_release_is_one_log_line_also_where_a_container_is_allocated_anew(lab, caplog):
    caplog.set_level(logging.INFO, "devledger.agent.ledger")
    await lab.apply(cards())
    lab.admit("job", CARD, ["SIM-0"], age=600)
    lab.entries = [entry(uid("job"), CARD, ["SIM-2"])]
    lab.refresh()
    earlier, later = lab.status().assignments
    assert (earlier.ended_at, earlier.outcome) == (later.started_at, "Reallocated")
    assert lab.shown("job") == ("SIM-2", "Bound", None)
    lab.finish("job")
    lines = [(each.fields["event"], *each.fields["devices"]) for each in caplog.records if hasattr(each, "fields")]
    assert lines == [("bind", "SIM-0"), ("release", "SIM-0"), ("bind", "SIM-2"), ("release", "SIM-2")]


async def test_a_container_with_more_devices_than_are_listed_names_the_rest(lab):
    lab.machine.touch(*(f"/dev/sim{number}" for number in range(131)))
    await lab.apply(cards())
    lab.admit("job", CARD, ids := [f"SIM-{number}" for number in range(130)])
    for _ in ("before a restart", "after it"):
        [shown] = lab.status().assignments
        assert (len(shown.devices), shown.omitted, sorted(shown.replicas)) == (128, 2, sorted(ids))
        assert (lab.status().summary.in_use, lab.status().resources[0].allocated) == (130, 130)
        await lab.allocator.check(CARD, ids)
        await lab.restart()


async def test_an_idle_card_that_vanishes_stays_listed_for_a_day_and_is_not_offered(lab, monkeypatch):
    await lab.apply(cards())
    lab.status()
    lab.machine.at("/dev/sim1").unlink()
    await lab.rescan()
    gone = lab.status()
    await lab.restart()
    row = lab.rows()["SIM-1"]
    assert (row.health, row.reason, now() - row.missing_since < timedelta(minutes=1)) == (
        "Unhealthy",
        "DeviceRemoved",
        True,
    )
    assert (gone.summary.devices, gone.summary.healthy, lab.offered()) == (3, 2, ["SIM-0", "SIM-2"])
    monkeypatch.setattr("devledger.agent.loop.now", lambda: now() + missing.LISTED_FOR)
    lab.refresh()
    assert (list(lab.rows()), lab.status().fingerprint) == (["SIM-0", "SIM-2"], gone.fingerprint)


@pytest.mark.parametrize("edit", [cards(path="/dev/sim[02]"), None], ids=["the spec leaves it out", "it is back"])
async def test_a_vanished_card_is_no_longer_missed(lab, edit):
    await lab.apply(cards())
    lab.machine.at("/dev/sim1").unlink()
    await lab.rescan()
    if edit is None:
        lab.machine.touch("/dev/sim1")
    await lab.apply(edit or cards())
    assert {row.health for row in lab.rows().values()} == {"Healthy"}


async def test_a_status_that_is_too_large_loses_long_attributes_and_says_so_but_keeps_its_assignments(lab):
    lab.machine.touch(*(f"/dev/sim{number}" for number in range(800)))
    await lab.apply(cards(attributes={"notes": "x" * 2500, "memoryMiB": 1024}))
    lab.admit("job", CARD, ["SIM-799"])
    whole = lab.status()
    for room, attributes, rows in ((1_400_000, {"memoryMiB": 1024}, 800), (100_000, {}, 400)):
        status = report.shrink_to_fit(whole, room)
        assert len(status.model_dump_json(exclude_defaults=True)) <= room
        assert (status.devices[0].attributes, status.devices[0].abridged, len(status.devices)) == (
            attributes,
            True,
            rows,
        )
        assert [problem.reason for problem in status.problems] == ["StatusTooLarge"]
        assert (status.assignments, status.fingerprint) == (whole.assignments, whole.fingerprint)


async def test_a_deleted_pod_is_shown_with_its_outcome_until_the_history_has_it_and_leaving_costs_no_write(lab):
    await lab.apply(cards())
    lab.admit("job", CARD, ["SIM-1"])
    running = lab.status()
    lab.set_status("job", phase="Failed", reason="Evicted")
    lab.delete("job")
    ended = lab.status()
    assert [each.outcome for each in ended.assignments] == ["Evicted"]
    lab.agent.loop.tell(Recorded({hold.order: hold.assignment for hold in lab.node.ledger.ended}))
    lab.refresh()
    assert (lab.status().assignments, find_changed_fields(ended, lab.status())) == ([], set())
    assert "assignments" in find_changed_fields(running, lab.status())


async def test_a_listed_inventory_is_believed_though_its_version_has_gone_back(lab):
    await lab.apply(cards())
    inventory = lab.observers.inventory
    answer = {"metadata": {"uid": lab.inventory["uid"], "resourceVersion": "1000"}, "status": lab.status().to_json()}
    await inventory.track_write(lab.status(), asyncio.sleep(0, answer))
    lab.put_inventory(version=900, fingerprint="of the backup")
    assert inventory.published == lab.status()
    inventory.on_listed()
    assert inventory.published.fingerprint == "of the backup"
