"""Applies the actions that the reactions plan, within the disruption budget and in the order of each node's changes.

Each reaction has a lane: a queue of node names with its own workers. A slow or failing reaction therefore holds up
no other reaction, and no binding. A queue holds names and not actions. When a node's turn comes, the reaction plans
from the node's present facts, so an action that is no longer called for is never applied.

A reaction that follows changes has its actions applied one by one, and its cursor stops at the first that is not done.
The actions of any other reaction are applied concurrently.

`Runner.run` owns the tasks of all queues, and ends when it is cancelled.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from devledger.api.status import Change
from devledger.cluster.client import Client
from devledger.cluster.queue import QueueMetrics, run_all
from devledger.reactions.budget import Budget
from devledger.reactions.cursors import Cursors
from devledger.reactions.facts import NodeFacts
from devledger.reactions.held_back import HeldBackWriter
from devledger.reactions.reaction import Action, Reaction, RetryLaterError
from devledger.reactions.state import ClusterState
from devledger.reactions.timed_queue import TimedQueue
from devledger.runtime.clock import Clock

_MAX_CHANGES_PER_TURN = 200  # After this many, the node goes to the back of the queue so that others get their turn.


class _Backlog(NamedTuple):
    """The actions for a node's changes that were still waiting after its last turn."""

    inventory_uid: str
    actions: list[Action]


@dataclass(frozen=True)
class _Lane:
    """The work of one reaction."""

    reaction: Reaction
    queue: TimedQueue
    unfinished: dict[str, set[Action]] = field(default_factory=dict)
    """The keys are the nodes that had work at their last turn, which every sweep queues again.

    A node's value has the `apply_once` actions that have been applied there, and that must not be repeated.
    """
    backlogs: dict[str, _Backlog] = field(default_factory=dict)
    """A node's changes vanish with its inventory. This remembers what is lost then, so that it can be counted."""


class Runner:
    def __init__(
        self,
        client: Client,
        reactions: Sequence[Reaction],
        state: ClusterState,
        budget_setting: str,
        queue_metrics: QueueMetrics,
        clock: Clock | None = None,
    ) -> None:
        """`budget_setting` is the value of `--disruption-budget`."""
        self._clock = clock or Clock()
        self.budget = Budget(client, state, budget_setting, self._clock)
        self.cursors = Cursors(state, queue_metrics, self._clock)
        self._held_back = HeldBackWriter(state, self.budget, queue_metrics, self._clock)
        self._client = client
        self._state = state
        self._queue_metrics = queue_metrics
        self._lanes: dict[Reaction, _Lane] = {}
        self._lanes_changed = asyncio.Event()
        for reaction in reactions:
            self.add(reaction)

    def count_queued(self) -> int:
        """Returns how many entries all the queues have, including those that are being worked on."""
        return len(self.cursors.save_queue) + sum(len(lane.queue) for lane in self._lanes.values())

    def add(self, reaction: Reaction, workers: int = 32) -> None:
        """Adds a reaction that works on `workers` nodes at a time.

        Cursors go by name, so the reaction continues where an earlier one of the same name has stopped.
        """
        queue = TimedQueue(f"the {reaction.name} reaction on", self._queue_metrics, self._clock, workers)
        self._lanes[reaction] = _Lane(reaction, queue)
        self._announce_changed_lanes()
        for node_name in self.list_unfinished_nodes():
            queue.add(node_name)

    def remove(self, reaction: Reaction) -> None:
        """Stops a reaction. The budget that it was granted and the changes that it held back are released."""
        lane = self._lanes.pop(reaction)
        for node_name in lane.unfinished:
            self.budget.forget_request(reaction.name, node_name)
            self.cursors.save_queue.add(node_name)
        self._announce_changed_lanes()

    def list_unfinished_nodes(self, reaction: Reaction | None = None) -> set[str]:
        """Returns the nodes where this reaction has work, or without an argument, where any reaction has."""
        node_names: set[str] = set()
        for lane in self._lanes.values():
            if reaction is None or lane.reaction == reaction:
                node_names.update(lane.unfinished)
        return node_names

    def enqueue_if_needed(self, node: NodeFacts) -> None:
        """Queues the node for each reaction that may have work on it. Call this whenever the node's facts change."""
        # Handlers go first, because somebody is waiting for their messages. They were added last.
        for lane in reversed(self._lanes.values()):
            new_changes = self._list_new_changes(lane.reaction, node)
            if new_changes or node.name in lane.unfinished or lane.reaction.plan(node, new_changes):
                lane.queue.add(node.name)
        self.cursors.schedule_save(node)
        self._held_back.schedule_save(node)

    def requeue_unfinished(self) -> None:
        """Queues all unfinished work again. Each sweep calls this.

        That finishes work whose obstacle passes without an update of the node, such as a PodDisruptionBudget or a
        spent disruption budget. It also forgets the nodes that have gone.
        """
        self.budget.forget_exhaustion()
        for lane in self._lanes.values():
            for node_name in lane.unfinished:
                lane.queue.add(node_name, urgent=False)
        self.cursors.requeue_all()

    async def run(self, wait_for_leadership: Callable[[], Awaitable[None]]) -> None:
        """Keeps one task running for each lane. A lane works only while this replica is the leader."""
        task_by_queue: dict[TimedQueue, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.cursors.save_queue.run(self.cursors.save, wait_for_leadership))
            tasks.create_task(self._held_back.save_queue.run(self._held_back.save, wait_for_leadership))
            while True:
                await self._lanes_changed.wait()
                self._lanes_changed.clear()
                wanted_queues = {lane.queue for lane in self._lanes.values()}
                for queue in task_by_queue.keys() - wanted_queues:
                    task_by_queue.pop(queue).cancel()
                for lane in self._lanes.values():
                    if lane.queue not in task_by_queue:
                        work = partial(self.react, lane.reaction)
                        task_by_queue[lane.queue] = tasks.create_task(lane.queue.run(work, wait_for_leadership))

    async def react(self, reaction: Reaction, node_name: str) -> None:
        """Takes one turn of a reaction on a node: plans from the present facts, and applies what is due."""
        node = await self._state.facts(node_name)
        lane = self._lanes.get(reaction)
        if lane is None:  # The reaction was removed while the facts were read.
            return
        self._abandon_backlog_of_deleted_inventory(lane, node_name, node)
        if node is None:
            self._mark_finished(lane, node_name)
            return

        new_changes = self._list_new_changes(reaction, node)
        planned = reaction.plan(node, new_changes[:_MAX_CHANGES_PER_TURN])
        if not new_changes and not planned:
            self._mark_finished(lane, node_name)
            return

        # An applied action is remembered only for as long as it is planned, so that a later fault is acted on again.
        previously_applied = lane.unfinished.pop(node_name, set())
        applied = {action for action in planned if action.apply_once and action in previously_applied}
        lane.unfinished[node_name] = applied
        pending = [action for action in planned if action not in applied]

        if not reaction.follows_changes:
            await self._apply_concurrently(lane, node, pending)
            return
        try:
            if await self._apply_in_order(lane, node, pending):
                self._complete_turn(lane, node, new_changes)
        finally:
            self._remember_backlog(lane, node)
            self.cursors.schedule_save(node)

    def _remember_backlog(self, lane: _Lane, node: NodeFacts) -> None:
        waiting_changes = self._list_new_changes(lane.reaction, node)
        if waiting_changes:
            lane.backlogs[node.name] = _Backlog(node.uid, list(lane.reaction.plan(node, waiting_changes)))
        else:
            lane.backlogs.pop(node.name, None)

    def _abandon_backlog_of_deleted_inventory(self, lane: _Lane, node_name: str, node: NodeFacts | None) -> None:
        backlog = lane.backlogs.get(node_name)
        if backlog is None:
            return
        if node is not None and node.uid == backlog.inventory_uid:
            return
        del lane.backlogs[node_name]
        present = self._clock.precise_now()
        for action in backlog.actions:
            # An action that is not due waits to see whether its fault lasts. Nobody was owed it yet.
            if action.due is None or action.due <= present:
                action.abandon()

    def _announce_changed_lanes(self) -> None:
        self.cursors.reaction_names = [reaction.name for reaction in self._lanes if reaction.follows_changes]
        self._lanes_changed.set()

    def _list_new_changes(self, reaction: Reaction, node: NodeFacts) -> list[Change]:
        if not reaction.follows_changes:
            return []
        cursor = self.cursors.get(reaction.name, node)
        return [change for change in node.status.changes if change.sequence > cursor]

    def _mark_finished(self, lane: _Lane, node_name: str) -> None:
        lane.unfinished.pop(node_name, None)
        lane.backlogs.pop(node_name, None)
        self.budget.forget_request(lane.reaction.name, node_name)

    def _defer_early_actions(self, lane: _Lane, node_name: str, actions: list[Action]) -> list[Action]:
        """Returns the actions that are due, and queues the node again for the time of the first one that is not."""
        present = self._clock.precise_now()  # In whole seconds, actions would be late.
        due_actions = []
        later_times = []
        for action in actions:
            if action.due and action.due > present:
                later_times.append(action.due)
            else:
                due_actions.append(action)
        if later_times:
            lane.queue.add_within(node_name, (min(later_times) - present).total_seconds())
        return due_actions

    async def _apply_concurrently(self, lane: _Lane, node: NodeFacts, actions: list[Action]) -> None:
        due_actions = self._defer_early_actions(lane, node.name, actions)
        admitted = await self.budget.admit(lane.reaction.name, node, due_actions)
        attempts = [self._apply(lane, node.name, action) for action in admitted]
        await run_all(*attempts)

    async def _apply_in_order(self, lane: _Lane, node: NodeFacts, actions: list[Action]) -> bool:
        """Applies the actions up to the first that has to wait, and returns whether all of them are done."""
        reaction_name = lane.reaction.name
        due_actions = self._defer_early_actions(lane, node.name, actions)
        for action in actions:
            # All changes before this action's are handled, including those that called for no action.
            if action.sequence:
                self.cursors.advance(reaction_name, node, action.sequence - 1)
            if action not in due_actions:
                self.budget.forget_request(reaction_name, node.name)
                return False
            due_actions.remove(action)
            if not await self.budget.admit(reaction_name, node, [action], queued_behind=due_actions):
                return False
            if not await self._apply(lane, node.name, action):
                return False
        return True

    def _complete_turn(self, lane: _Lane, node: NodeFacts, new_changes: list[Change]) -> None:
        """Moves the cursor past the changes of this turn, and queues the node again if it has more."""
        self.budget.forget_request(lane.reaction.name, node.name)
        handled_changes = new_changes[:_MAX_CHANGES_PER_TURN]
        if handled_changes:
            self.cursors.advance(lane.reaction.name, node, handled_changes[-1].sequence)
        if len(new_changes) > len(handled_changes):
            lane.queue.add(node.name)

    async def _apply(self, lane: _Lane, node_name: str, action: Action) -> bool:
        """Applies one action, and returns whether it is done."""
        try:
            is_done = await action.apply(self._client)
        except RetryLaterError as error:
            lane.queue.add_within(node_name, error.seconds)
            return False
        if is_done and action.apply_once:
            lane.unfinished[node_name].add(action)
        return is_done
