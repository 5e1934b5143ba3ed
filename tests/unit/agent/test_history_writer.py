"""The agent's writer of the history, against an API server in memory."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import timedelta

import pytest

from devledger.agent import history_copy
from devledger.agent.history import HistoryWriter
from devledger.api.model import now
from devledger.cluster.kinds import HISTORIES
from devledger.ledger.observations import Published
from tests.support.memory_client import MemoryClient
from tests.unit.agent.lab import CARD, NAME, ago, cards

HOUR = timedelta(hours=1)


@pytest.fixture
def api():
    return MemoryClient()


@asynccontextmanager
async def writing(lab, api):
    settings = lab.settings.model_copy(update={"history_period": 0})
    writer = HistoryWriter(api, lab.agent.loop, lab.observers, settings)
    async with asyncio.TaskGroup() as tasks:
        running = [tasks.create_task(part.run()) for part in (lab.agent.loop, writer)]
        await until(lambda: api.stored(HISTORIES, NAME))
        yield
        for task in running:
            task.cancel()


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


def list_recorded(api):
    return [(hold["pod"], hold["sequence"]) for hold in api.stored(HISTORIES, NAME).get("holds", ())]


async def run_and_delete(lab, name):
    lab.admit(name, CARD, ["SIM-0"])
    lab.finish(name)
    await until(lambda: not lab.node.ledger.unrecorded)
    lab.delete(name)


def create_node(lab, created_at):
    lab.observers.nodes.put(NAME, {"metadata": {"name": NAME, "creationTimestamp": created_at}})


@pytest.mark.parametrize("agent_runs", [True, False], ids=["while the agent runs", "while the agent is down"])
async def test_the_holds_that_a_restored_history_lacks_are_written_again(lab, api, agent_runs):
    await lab.apply(cards())
    async with writing(lab, api):
        await run_and_delete(lab, "before")
        backup = api.stored(HISTORIES, NAME)
        await run_and_delete(lab, "after")
        if agent_runs:
            api.put(HISTORIES, backup)
            await until(lambda: len(list_recorded(api)) == 2)
    if not agent_runs:
        api.put(HISTORIES, backup)
        async with writing(lab, api):
            await until(lambda: len(list_recorded(api)) == 2)
    assert list_recorded(api) == [("before", 1), ("after", 2)]
    assert api.stored(HISTORIES, NAME)["completeSince"] == backup["completeSince"]


def lose_copy(lab):
    (lab.settings.state_dir / history_copy.FILE_NAME).unlink()


async def test_without_its_copy_the_agent_restores_the_holds_that_it_has_and_marks_the_rest(lab, api):
    await lab.apply(cards())
    lab.agent.loop.snapshot = replace(lab.node, ledger=replace(lab.node.ledger, complete_since=now() - HOUR))
    async with writing(lab, api):
        backup = api.stored(HISTORIES, NAME)
        await run_and_delete(lab, "forgotten")
        lab.agent.loop.tell(Published())
        await run_and_delete(lab, "remembered")
        forgotten_end = api.stored(HISTORIES, NAME)["holds"][0]["endedAt"]
    api.put(HISTORIES, backup)
    lose_copy(lab)
    async with writing(lab, api):
        await until(lambda: list_recorded(api))
    assert list_recorded(api) == [("remembered", 1)]
    assert api.stored(HISTORIES, NAME)["outages"] == [{"since": backup["completeSince"], "until": forgotten_end}]


async def test_a_lost_copy_alone_changes_nothing(lab, api):
    await lab.apply(cards())
    async with writing(lab, api):
        await run_and_delete(lab, "forgotten")
        lab.agent.loop.tell(Published())
        await run_and_delete(lab, "remembered")
    before = api.stored(HISTORIES, NAME)
    lose_copy(lab)
    async with writing(lab, api):
        await until((lab.settings.state_dir / history_copy.FILE_NAME).exists)
    assert api.stored(HISTORIES, NAME) == before


@pytest.mark.parametrize("content", [b"{", b'{"metadata": {"name": "other"}, "sequence": 9}'])
async def test_a_copy_that_is_corrupt_or_of_another_node_is_not_used(lab, api, content):
    await lab.apply(cards())
    lab.settings.state_dir.mkdir(exist_ok=True)
    (lab.settings.state_dir / history_copy.FILE_NAME).write_bytes(content)
    async with writing(lab, api):
        await run_and_delete(lab, "first")
    assert list_recorded(api) == [("first", 1)]


async def test_a_node_that_comes_back_keeps_the_time_at_which_it_first_joined(lab, api):
    await lab.apply(cards())
    first_joined_at = ago(3600)
    create_node(lab, first_joined_at)
    async with writing(lab, api):
        await run_and_delete(lab, "first")
    api.remove(HISTORIES, NAME)
    create_node(lab, ago(60))
    async with writing(lab, api):
        assert api.stored(HISTORIES, NAME)["nodeJoinedAt"] == first_joined_at


async def test_a_node_with_holds_from_before_its_creation_has_no_time_of_joining(lab, api):
    await lab.apply(cards())
    lab.admit("old", CARD, ["SIM-0"], age=3600)
    create_node(lab, ago(60))
    async with writing(lab, api):
        assert "nodeJoinedAt" not in api.stored(HISTORIES, NAME)
