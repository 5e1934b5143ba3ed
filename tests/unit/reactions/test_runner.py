"""The runner, with reactions of the test's own that need no API server."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta

import pytest

from devledger.api.model import format_time, now
from devledger.api.status import InventoryStatus
from devledger.cluster.errors import ApiError, ServerUnavailableError
from devledger.cluster.kinds import EVENTS
from devledger.cluster.queue import QueueMetrics
from devledger.controller.inventories.packed import PackedInventories
from devledger.reactions.budget import compute_budget_size
from devledger.reactions.reaction import Action, Disruption, DisruptionKind, RetryLaterError
from devledger.reactions.runner import Runner
from tests.support.clock import START, ManualClock
from tests.support.memory_client import MemoryClient, merge_patch
from tests.unit.reactions.builders import facts
from tests.unit.reactions.rig import nodes_charged, settle

GPU, STICK = "example.com/gpu", "example.com/stick"


class State:
    def __init__(self, *nodes):
        self.known = {node.name: node for node in nodes}
        self.nodes = {node.name: node.node for node in nodes}
        self.writes, self.written = 0, asyncio.Event()

    @property
    def inventories(self):
        packed = PackedInventories(None, lambda *_: None)
        for name, node in self.known.items():
            metadata = {"name": name, "uid": node.uid, "resourceVersion": "1", "generation": 1}
            packed.put({"metadata": metadata, "status": node.status.to_json()})
        return packed

    @property
    def status(self):
        return self.known["node-1"].status

    async def facts(self, name):
        return self.known.get(name)

    async def patch_status(self, node, status):
        self.writes += 1
        self.written.set()
        patched = merge_patch(self.known[node.name].status.to_json(), status)
        self.known[node.name] = replace(node, status=InventoryStatus.model_validate(patched))


@dataclass(frozen=True)
class Note(Action):
    apply_once = True
    what: object
    by: "Noting" = field(compare=False)

    async def apply(self, client):
        self.by.attempts += 1
        if self.what == self.by.fails_at:
            raise self.by.error
        self.by.noted.append(self.what)
        self.by.has_noted.set()
        return True


class Noting:
    follows_changes = True

    def __init__(self, name="note", fails_at=None, due=None):
        self.name, self.fails_at, self.due = name, fails_at, due
        self.error = ServerUnavailableError("away")
        self.noted, self.has_noted, self.attempts = [], asyncio.Event(), 0

    def plan(self, node, new):
        return [Note(change.sequence, self, sequence=change.sequence) for change in new]


class Evicting(Noting):
    follows_changes, resource = False, GPU

    def plan(self, node, new):
        disruption = Disruption(DisruptionKind.EVICTION, ("SIM-0",), self.resource)
        return [Note(node.name, self, disruption=disruption, due=self.due)]


def changes(count):
    common = {"time": "2026-01-01T00:00:00Z", "type": "DeviceChanged", "device": "SIM-0", "message": ""}
    return [{"sequence": sequence, **common} for sequence in range(1, count + 1)]


def having(name, *resources, **fields):
    return facts(name=name, resources=[{"name": each, "servedBy": "Devledger"} for each in resources], **fields)


@asynccontextmanager
async def running(runner):
    async with asyncio.timeout(10), asyncio.TaskGroup() as tasks:
        task = tasks.create_task(runner.run(lambda: asyncio.sleep(0)))
        yield
        task.cancel()


@pytest.mark.parametrize(
    ("setting", "total", "budget"),
    [("10%", 3, 3), ("10%", 49, 4), ("100%", 7, 7), ("0%", 50, 0), ("0", 50, 0), ("4", 2, 4), ("1", 50, 1)],
)
def test_the_disruption_budget(setting, total, budget):
    assert compute_budget_size(setting, total, minimum=3) == budget


async def test_the_cursor_waits_for_the_slowest_and_a_new_leader_repeats_nothing_for_the_others():
    state, quick, slow = State(facts(changes=changes(450), handledSequence=10)), Noting("quick"), Noting("slow", 30)
    runner = Runner(None, [quick, slow], state, "1", QueueMetrics())
    for _ in range(3):
        await runner.react(quick, "node-1")
        with pytest.raises(ApiError):
            await runner.react(slow, "node-1")
    await runner.cursors.save("node-1")
    assert (len(quick.noted), state.status.handled_sequence, state.status.cursors) == (440, 29, {"quick": 450})

    runner, slow.fails_at = Runner(None, [quick, slow], state, "1", QueueMetrics()), None
    for reaction in (quick, slow) * 3:
        await runner.react(reaction, "node-1")
    await runner.cursors.save("node-1")
    assert quick.noted == slow.noted == list(range(11, 451))
    assert (state.status.handled_sequence, state.status.cursors) == (450, {})


async def test_a_reaction_that_is_removed_holds_nothing_back():
    state, quick, dead = State(facts(changes=changes(5))), Noting("quick"), Noting("dead", 1)
    dead.error = RetryLaterError(3600)
    runner = Runner(None, [quick], state, "1", QueueMetrics())
    async with running(runner):
        runner.add(dead)
        runner.enqueue_if_needed(state.known["node-1"])
        await quick.has_noted.wait()
        assert state.status.handled_sequence is None
        runner.remove(dead)
        await state.written.wait()
    assert (state.status.handled_sequence, state.writes, dead.attempts) == (5, 1, 1)


async def test_a_node_with_nothing_to_do_is_not_queued():
    node = facts(changes=changes(3), handledSequence=3)
    runner = Runner(None, [Noting()], State(node), "1", QueueMetrics())
    runner.enqueue_if_needed(node)
    assert runner.count_queued() == 0
    runner.enqueue_if_needed(facts(changes=changes(4), handledSequence=3))
    assert runner.count_queued() == 1


async def test_an_action_spends_nothing_before_it_is_due_and_is_then_applied_unasked():
    state, reaction, clock = State(facts()), Evicting(due=START + timedelta(seconds=3)), ManualClock()
    runner = Runner(None, [reaction], state, "1", QueueMetrics(), clock)
    await runner.react(reaction, "node-1")
    assert (reaction.noted, nodes_charged(runner), state.writes) == ([], {}, 0)
    async with running(runner):
        clock.advance(2)
        await settle()
        assert reaction.noted == []
        clock.advance(1)
        await reaction.has_noted.wait()
    assert nodes_charged(runner) == {GPU: {"node-1"}}


async def test_disruptions_stay_within_the_budget_and_are_done_once():
    state, reaction = State(having("a", GPU), having("b", GPU), having("c", GPU)), Evicting()
    client = MemoryClient()
    runner = Runner(client, [reaction], state, "2", QueueMetrics())
    for name in "bacbca":
        await runner.react(reaction, name)
    assert (reaction.noted, nodes_charged(runner)[GPU]) == (["b", "a"], {"a", "b"})
    warned = [(event["involvedObject"]["name"], event["reason"]) for event in client.every(EVENTS)]
    assert (list(runner.budget.list_blocked()), warned) == (
        [("c", "SIM-0", "note")],
        [("c", "DisruptionBudgetExceeded")],
    )

    del state.known["b"]
    for name in "bc":
        await runner.react(reaction, name)
    assert (reaction.noted, list(runner.budget.list_blocked())) == (["b", "a", "c"], [])


async def test_evicting_for_a_stick_leaves_the_budget_of_gpus_also_under_a_new_leader():
    state, reaction = State(*(having(name, GPU, STICK) for name in "abc")), Evicting()
    for name, resource in (("a", STICK), ("b", STICK), ("b", GPU), ("c", GPU), ("a", GPU)):
        runner, reaction.resource = Runner(MemoryClient(), [reaction], state, "1", QueueMetrics()), resource
        await runner.react(reaction, name)
    assert (reaction.noted, nodes_charged(runner)) == (["a", "b"], {STICK: {"a"}, GPU: {"b"}})


@pytest.mark.parametrize(
    ("fields", "counts"),
    [
        ({"tainted": True}, {"", GPU}),
        ({"tainted": True, "expect": [{"resource": STICK, "count": 1}]}, {"", GPU, STICK}),
        ({"evictedFor": {"=SIM-0": 59, f"{GPU}=SIM-0": 59}}, {"", GPU}),
        ({"evictedFor": {f"{GPU}=SIM-0": 61}}, set()),
        ({"evictedFor": {STICK: 5, GPU: 61}}, {STICK}),
        ({"lastEvictionTime": 5}, set()),
    ],
)
def test_whose_budget_a_node_counts_against(fields, counts):
    def times(value):
        if isinstance(value, dict):
            return {key: times(each) for key, each in value.items()}
        return format_time(now() - timedelta(minutes=value)) if type(value) is int else value

    runner = Runner(None, [], State(having("a", GPU, **times(fields))), "1", QueueMetrics())
    assert nodes_charged(runner) == {resource: {"a"} for resource in counts}
