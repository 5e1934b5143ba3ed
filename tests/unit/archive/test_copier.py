"""What the copier puts into the archive and takes out of it, as the archive's API then shows it."""

import asyncio
from datetime import timedelta

import pytest

from devledger.api import limits
from devledger.api.model import format_time
from devledger.api.status import Device
from devledger.archive.store.rows import BATCH_SIZE
from devledger.cluster import kinds
from devledger.cluster.errors import NoAnswerError
from devledger.history.buffer import with_holds
from tests.support.clock import ManualClock, settle
from tests.unit.archive.store.builders import NODE, at, change, history, hold, inventory, numbered
from tests.unit.archive.world import DAY, START

BEHIND = "The archive is behind"


async def ends(world):
    items = (await world.list(kinds.HOLDS)).body["items"]
    return {item["pod"]: (item.get("endedAt"), item.get("endEstimated", False)) for item in items}


async def is_shown_as_behind(world):
    return any(BEHIND in warning for warning in (await world.list(kinds.HOLDS)).warnings)


async def test_holds_and_changes_from_before_and_after_the_start_are_copied(world):
    first = history(hold("early", 0, 5), changes=[change(1, 2)])
    await world.put(first)
    await world.start()
    assert await world.pods() == ["early"]

    await world.put(with_holds(first, [hold("late", 6, 9)]))
    await world.put(inventory(hold("running", 10)))
    assert await world.pods() == ["running", "late", "early"]
    assert (await world.list(kinds.CHANGES)).values("message") == ["it fell off the bus"]
    assert (world.copier.counts["holds"], world.copier.counts["changes"], world.copier.counts["gaps"]) == (3, 1, 0)
    assert not await is_shown_as_behind(world)


async def test_holds_outlive_their_deleted_history(world):
    await world.start()
    await world.put(history(hold("done", 0, 5)))
    await world.delete(kinds.HISTORIES, NODE)
    assert await ends(world) == {"done": (format_time(at(5)), False)}
    assert world.copier.counts["unreadable"] == 0


async def test_a_deleted_inventory_ends_its_own_running_holds_at_that_time(world):
    await world.start()
    await world.put(inventory(hold("here")))
    await world.put(inventory(hold("elsewhere"), node="node-2"))
    await world.clock.run_for(30)
    await world.delete(kinds.INVENTORIES, NODE)
    assert await ends(world) == {"here": (format_time(at(START + 30)), True), "elsewhere": (None, False)}


async def test_an_inventory_that_was_deleted_while_no_archive_ran_ends_its_holds_at_the_next_start(world):
    await world.start()
    await world.put(inventory(hold("here")))
    await world.put(inventory(hold("elsewhere"), node="node-2"))
    await world.stop()
    await world.delete(kinds.INVENTORIES, NODE)
    await world.clock.run_for(60)
    await world.start()
    assert await ends(world) == {"here": (format_time(at(START + 60)), True), "elsewhere": (None, False)}


async def test_a_database_that_refuses_writes_shows_as_behind_until_a_retry_succeeds(world):
    await world.start()
    world.database_state = "read-only"
    await world.put(history(hold("waiting", 0, 5)))
    await world.clock.run_for(300)
    assert await world.pods() == []
    assert await is_shown_as_behind(world)
    assert "cannot write the database" in (await world.status())["problem"]

    world.database_state = "up"
    await world.clock.run_for(3)
    assert await world.pods() == ["waiting"]
    assert not await is_shown_as_behind(world)
    assert "problem" not in await world.status()


async def test_an_outage_longer_than_the_historys_buffer_loses_no_hold_and_logs_few_lines(world, monkeypatch, caplog):
    monkeypatch.setattr(limits, "HISTORY_HOLDS", 2)
    await world.start()
    world.database_state = "down"
    written = history()
    for ended in numbered(0, 6):
        written = with_holds(written, [ended])
        await world.put(written)
        await world.clock.run_for(20)
    world.database_state = "up"
    await world.clock.run_for(3)
    assert len(written.holds) == 2
    assert len(await world.pods()) == 6
    assert 1 <= caplog.text.count("cannot write the database") <= 6


async def test_an_archive_that_starts_without_its_database_says_so_and_starts_copying_later(world):
    world.database_state = "down"
    await world.put(history(hold("done", 0, 5)))
    await world.start()
    assert (await world.list(kinds.HOLDS)).status == 503
    assert "cannot write the database" in (await world.status())["problem"]

    world.database_state = "up"
    await world.clock.run_for(3)
    assert await world.pods() == ["done"]


async def test_a_node_is_named_as_lagging_only_if_it_is_not_copied_within_seconds(world):
    await world.start()
    await world.put(history(node="copied", uid="other"))
    world.database_state = "read-only"
    await world.put(history(hold("waiting", 0, 5)))
    lagging = asyncio.create_task(world.copier.find_lagging_nodes())
    await world.clock.run_for(4)
    assert lagging.result() == [NODE]

    lagging = asyncio.create_task(world.copier.find_lagging_nodes())
    await world.clock.run_for(0.5)
    world.database_state = "up"
    await world.clock.run_for(4, step=0.1)
    assert lagging.result() == []


async def test_an_unreadable_object_is_counted_and_holds_up_no_other(world):
    world.client.put(kinds.HISTORIES, {"metadata": {"name": "a-broken-node"}, "holds": "not a list"})
    await world.put(history(hold("done", 0, 5)))
    await world.start()
    assert await world.pods() == ["done"]
    assert world.copier.counts["unreadable"] == 1
    assert not (await world.status()).get("behind")


async def test_holds_that_left_a_history_uncopied_are_reported_as_a_gap(world, caplog):
    await world.start()
    await world.put(history(*numbered(0, 2)))
    await world.delete(kinds.HISTORIES, NODE)
    await world.put(history(*numbered(50, 52), uid="second", whole_from=50))
    gaps = await world.list(kinds.ARCHIVE_GAPS, fieldSelector=f"since={format_time(at(0))}")
    assert (gaps.values("node"), gaps.values("until")) == ([NODE], [format_time(at(50))])
    assert world.copier.counts["gaps"] == 1
    assert f"holds of {NODE} that ended from" in caplog.text


async def test_answers_warn_of_a_silent_agent_until_it_reports_again_or_its_inventory_is_deleted(world):
    async def warned_of_node(**query):
        return any(NODE in warning for warning in (await world.list(kinds.HOLDS, **query)).warnings)

    await world.start()
    await world.put(inventory(reason="AgentSilent"))
    assert await warned_of_node()
    assert not await warned_of_node(fieldSelector="node=node-2")
    await world.put(inventory())
    assert not await warned_of_node()
    await world.put(inventory(reason="AgentSilent"))
    await world.delete(kinds.INVENTORIES, NODE)
    assert not await warned_of_node()


async def test_what_ended_before_the_retention_is_pruned_as_time_passes(world):
    await world.start(retention=DAY)
    await world.put(history(hold("old", 0, 10), hold("recent", 1, 5000), changes=[change(1, 5), change(2, 5000)]))
    await world.put(inventory(hold("running", 2)))
    await world.clock.run_for(DAY - 600, step=DAY)
    assert await world.pods() == ["running", "recent", "old"]

    await world.clock.run_for(600, step=600)
    assert await world.pods() == ["running", "recent"]
    assert (await world.list(kinds.CHANGES)).values("sequence") == [2]
    assert (await world.status())["keptSince"] == format_time(at(START))
    assert (await world.list(kinds.ARCHIVE_GAPS)).values("until") == [format_time(at(START))]


async def test_more_old_rows_than_one_batch_are_pruned_in_one_round(world):
    await world.start(retention=DAY)
    await world.put(inventory(changes=[change(number, 5) for number in range(1, BATCH_SIZE + 2)]))
    assert world.copier.counts["changes"] > BATCH_SIZE
    await world.clock.run_for(DAY, step=DAY)
    assert (await world.list(kinds.CHANGES)).values("sequence") == []


async def test_a_new_archive_files_an_upgraded_nodes_past_under_the_agents_hardware_ids(world):
    slot = "node-1/path:/dev/card0"
    card = Device(id="card0", hardware_id=slot, resource="example.com/gpu", source="paths", health="Healthy")
    await world.put(inventory(devices=[card]))
    await world.put(history(hold("old", 0, 5, "card0"), changes=[change(1, 2, device="card0", resource=card.resource)]))
    world.client.fail("list", kinds.HISTORIES, NoAnswerError("the histories arrive late"))
    await world.start()
    await asyncio.wait_for(world.copier.watches[0].synced.wait(), 10)
    await settle()
    assert await world.pods(fieldSelector=f"device={slot}") == ["old"]
    assert (await world.list(kinds.CHANGES)).values("hardwareID") == [slot]


async def test_an_archive_whose_clock_is_400_days_ahead_prunes_nothing_and_keeps_the_clusters_time(world, caplog):
    await world.put(history(hold("done", 0, 5), changes=[change(1, 2)]))
    await world.put(inventory(hold("running", 10)))
    own_clock = ManualClock(at(START + 400 * DAY))
    await world.start(retention=365 * DAY, own_clock=own_clock)
    assert await world.pods() == ["running", "done"]
    assert (await world.list(kinds.CHANGES)).values("sequence") == [1]
    assert (await world.list(kinds.USAGES)).values("deviceHours") == [pytest.approx(95 / 3600, abs=1e-4)]
    assert "nothing is pruned, since this machine's time is 2027-04-05" in caplog.text

    await world.delete(kinds.INVENTORIES, NODE)
    assert (await ends(world))["running"] == (format_time(at(START)), True)


async def test_nothing_is_pruned_while_the_api_servers_clock_is_ahead(world):
    await world.put(history(hold("done", 0, 5)))
    world.clock.advance(400 * DAY)
    await world.start(retention=365 * DAY, own_clock=ManualClock(at(START)))
    assert await world.pods() == ["done"]


async def test_after_a_pruning_with_a_wrong_clock_holds_are_copied_again_and_the_loss_is_marked(world):
    written = history(hold("still-listed", 0, 5), changes=[change(1, 2)])
    world.store.migrate()
    world.store.copy_history(written)
    assert world.store.prune(at(START) + timedelta(days=400 - 365)) == 2
    await world.put(written)
    await world.start(retention=365 * DAY)
    assert await world.pods() == ["still-listed"]
    assert (await world.list(kinds.CHANGES)).values("sequence") == [1]

    await world.put(with_holds(written, [hold("new", START, START + 5)]))
    await world.clock.run_for(1200, step=600)
    assert await world.pods() == ["new", "still-listed"]
    gaps = await world.list(kinds.ARCHIVE_GAPS, fieldSelector=f"since={format_time(at(0))}")
    assert gaps.values("until") == [format_time(at(START))]
