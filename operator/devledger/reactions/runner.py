"""Carries out what the reactions plan, within the budget and in the order of each node's changes.

Each reaction has a queue of its own, so a slow or failing one holds up no other, and no binding.
`run` owns the queues' tasks, and ends when it is cancelled.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

from devledger.api.status import Change
from devledger.cluster.client import Client
from devledger.cluster.queue import Meter, all_of
from devledger.reactions.budget import Budget
from devledger.reactions.cursors import Cursors
from devledger.reactions.facts import NodeFacts
from devledger.reactions.reaction import Action, Reaction, RetryLaterError
from devledger.reactions.state import ClusterState
from devledger.reactions.timed_queue import TimedQueue

_CHANGES_A_TURN = 200  # Then other nodes get their turn.


@dataclass(frozen=True)
class _Lane:
    """One reaction's work."""

    queue: TimedQueue
    done: dict[str, set[Action]] = field(default_factory=dict)
    """For each node that has something planned, those of its `once` actions that have been applied."""


class Runner:
    def __init__(
        self, client: Client, reactions: Sequence[Reaction], state: ClusterState, budget: str, meter: Meter
    ) -> None:
        self.budget = Budget(client, state, budget)
        self.cursors = Cursors(state, meter)
        self._client = client
        self._state = state
        self._meter = meter
        self._lanes: dict[Reaction, _Lane] = {}
        self._lanes_changed = asyncio.Event()
        for reaction in reactions:
            self.add(reaction)

    def __len__(self) -> int:
        return len(self.cursors.queue) + sum(len(lane.queue) for lane in self._lanes.values())

    def add(self, reaction: Reaction, workers: int = 32) -> None:
        """It goes on from where an earlier one of its name has stopped, on so many nodes at a time."""
        self._lanes[reaction] = _Lane(TimedQueue(f"the {reaction.name} reaction on", self._meter, workers))
        self._note_lanes()
        for name in self.unfinished():
            self._lanes[reaction].queue.add(name)

    def remove(self, reaction: Reaction) -> None:
        for name in self._lanes.pop(reaction).done:
            self.budget.forget(reaction.name, name)
            self.cursors.queue.add(name)
        self._note_lanes()

    def unfinished(self, reaction: Reaction | None = None) -> set[str]:
        """The nodes where it, or any reaction, has work."""
        lanes = (lane for each, lane in self._lanes.items() if reaction in (None, each))
        return {name for lane in lanes for name in lane.done}

    def _note_lanes(self) -> None:
        self.cursors.reactions = [reaction.name for reaction in self._lanes if reaction.follows_changes]
        self._lanes_changed.set()

    def notice(self, node: NodeFacts) -> None:
        """Queues the reactions that may have work. They look at the node anew when their turn comes."""
        for reaction, lane in reversed(self._lanes.items()):  # Handlers were added last, and somebody waits for them.
            new = self._new(reaction, node)
            if new or node.name in lane.done or reaction.plan(node, new):
                lane.queue.add(node.name)
        self.cursors.notice(node)

    def retry(self) -> None:
        """For what only time can finish, and for nodes that have gone."""
        for lane in self._lanes.values():
            for name in lane.done:
                lane.queue.add(name, urgent=False)
        self.cursors.retry()

    async def run(self, permitted: Callable[[], Awaitable[None]]) -> None:
        running: dict[TimedQueue, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.cursors.queue.run(self.cursors.save, permitted))
            while await self._lanes_changed.wait():
                self._lanes_changed.clear()
                wanted = {lane.queue: reaction for reaction, lane in self._lanes.items()}
                for queue in running.keys() - wanted.keys():
                    running.pop(queue).cancel()
                for queue, reaction in wanted.items():
                    if queue not in running:
                        running[queue] = tasks.create_task(queue.run(partial(self.react, reaction), permitted))

    async def react(self, reaction: Reaction, name: str) -> None:
        node = await self._state.facts(name)
        if (lane := self._lanes.get(reaction)) is None:
            return
        new = self._new(reaction, node) if node else []
        turn = new[:_CHANGES_A_TURN]
        planned = reaction.plan(node, turn) if node else []
        done = lane.done.pop(name, set())
        if node is None or not (new or planned):
            self.budget.forget(reaction.name, name)
            return
        lane.done[name] = done = {action for action in planned if action.once and action in done}
        left = [action for action in planned if action not in done]
        due = self._due(lane, name, left)
        if not reaction.follows_changes:
            allowed = await self.budget.allowed(reaction.name, node, due)
            await all_of(*(self._apply(lane, name, action) for action in allowed))
            return
        try:
            for action in left:
                self.cursors.advance(reaction.name, node, (action.sequence or 0) - 1)
                allowed = await self.budget.allowed(reaction.name, node, [action] if action in due else [])
                if not (allowed and await self._apply(lane, name, action)):
                    return
            self.budget.forget(reaction.name, name)
            if turn:
                self.cursors.advance(reaction.name, node, turn[-1].sequence)
            if len(new) > len(turn):
                lane.queue.add(name)
        finally:
            self.cursors.notice(node)

    def _new(self, reaction: Reaction, node: NodeFacts) -> list[Change]:
        if not reaction.follows_changes:
            return []
        cursor = self.cursors.of(reaction.name, node)
        return [change for change in node.status.changes if change.sequence > cursor]

    def _due(self, lane: _Lane, name: str, actions: list[Action]) -> list[Action]:
        """Those whose time has come. The node is queued again for the next of the others."""
        present = datetime.now(UTC)
        if later := [action.due for action in actions if action.due and action.due > present]:
            lane.queue.add_within(name, (min(later) - present).total_seconds())
        return [action for action in actions if not action.due or action.due <= present]

    async def _apply(self, lane: _Lane, name: str, action: Action) -> bool:
        try:
            done = await action.apply(self._client)
        except RetryLaterError as error:
            lane.queue.add_within(name, error.seconds)
            return False
        if done and action.once:
            lane.done[name].add(action)
        return done
