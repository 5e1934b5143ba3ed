"""One action of a handler as a reaction: which messages it delivers, how it retries them, and how that has gone.

A node's messages go out in order, so one that fails holds up the node's later ones, but no other node. It is retried
with exponential backoff. It is given up once it has failed five times and is either rejected by the receiver or older
than the handler's `giveUpAfter`. It is given up at once if the receiver says that it is gone for good, or if the node's
inventory is deleted.

Nothing here sleeps. An attempt that must wait raises RetryLaterError, and the runner queues the node again. A sleeping
task for each of 5,000 nodes would keep all their parsed inventories in memory.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import tenacity

from devledger.api.status import Change
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.reactions.facts import NodeFacts
from devledger.reactions.handlers.channel import Channel, DeliveryError, Refusal
from devledger.reactions.handlers.message import Message
from devledger.reactions.handlers.selection import ChangeFilter
from devledger.reactions.reaction import Action, RetryLaterError
from devledger.runtime.clock import Clock

log = logging.getLogger(__name__)

_MIN_ATTEMPTS = 5


class Outcome(StrEnum):
    """The names of the counters in a handler's status, which are also the values of a metric's `outcome` label."""

    DELIVERED = "delivered"
    FAILED = "failed"
    DROPPED = "dropped"


@dataclass
class UnreportedOutcomes:
    """What all the actions of one handler have done since its status was last written."""

    on_change: Callable[[], None]
    """Asks for the status to be written."""
    counts: Counter[str] = field(default_factory=Counter)
    last_dropped: str | None = None
    """Which message was given up last, and why."""

    def add(self, outcome: Outcome, count: int = 1) -> None:
        self.counts[outcome.value] += count
        self.on_change()


@dataclass
class _Retry:
    """The state of the failing message that holds up one node."""

    message_id: str
    failures: int = 0
    not_before: float = 0
    """The time of the next attempt, on the monotonic clock."""
    error: str = ""


@dataclass(frozen=True)
class DeliverMessage(Action):
    message: Message
    delivery: "Delivery" = field(compare=False)
    obstacle: str | None = field(compare=False)
    """Why the message must not be delivered yet."""

    async def apply(self, client: Client) -> bool:
        return await self.delivery.attempt(client, self.message, self.obstacle)

    def abandon(self) -> None:
        self.delivery.abandon(self.message)


@dataclass(eq=False)  # The runner keys its lanes by the reaction, so two deliveries are never equal.
class Delivery:
    """The reaction that sends the changes that a handler selects through one of its channels."""

    follows_changes = True
    handler_name: str
    action_name: str
    """`webhook`, `job` or `cordon`."""
    channel: Channel
    change_filter: ChangeFilter
    outcomes: UnreportedOutcomes
    is_leader: Callable[[], bool]
    clock: Clock
    spec_error: str | None = None
    """What is wrong with the handler's spec. Changes wait until that is corrected."""
    has_finished_a_message: bool = field(default=False, init=False)
    """Whether any message has been delivered or given up."""
    give_up_error: str | None = field(default=None, init=False)
    """Why the last finished message was given up, or None if it was not."""
    _retry_by_node: dict[str, _Retry] = field(default_factory=dict, init=False)
    _paused_until: float = field(default=0, init=False)
    """The end of the last Retry-After, on the monotonic clock. It holds for all nodes."""

    @property
    def name(self) -> str:
        return f"handler/{self.handler_name}/{self.action_name}"

    def plan(self, node: NodeFacts, new_changes: Sequence[Change]) -> list[DeliverMessage]:
        actions = []
        for change in new_changes:
            if not self.change_filter.accepts(node, change):
                continue
            # Lost changes are always planned, because each action counts them as dropped.
            if change.lost or self.channel.wants(node, change):
                actions.append(self._plan_message(node, change))
        return actions

    def collect_errors(self, unfinished_nodes: Collection[str]) -> dict[str, str]:
        """Returns why the changes of each node are waiting.

        This also forgets the retries of all other nodes. Such a node has gone, or its change is no longer wanted.
        """
        for node_name in list(self._retry_by_node):
            if node_name not in unfinished_nodes:
                del self._retry_by_node[node_name]
        return {node_name: retry.error for node_name, retry in self._retry_by_node.items()}

    async def attempt(self, client: Client, message: Message, obstacle: str | None) -> bool:
        """Tries to deliver a message. Returns True once it is delivered or given up, or raises RetryLaterError."""
        retry = self._retry_by_node.get(message.node)
        if retry is None or retry.message_id != message.id:
            retry = _Retry(message.id)

        # An update of the node brings it back before its pause has ended.
        remaining_pause = max(retry.not_before, self._paused_until) - self.clock.monotonic()
        if remaining_pause > 0:
            raise RetryLaterError(remaining_pause)
        # The client refuses to write once this replica has lost the leader Lease, but a webhook does not go through it.
        if not self.is_leader():
            raise RetryLaterError(0)

        error = await self._send(client, message, obstacle)
        if error is None:
            self.give_up_error = None
        else:
            self._record_failure(retry, error)
            if not self._should_give_up(message, retry, error):
                raise RetryLaterError(self._schedule_retry(message, retry, error))
            self.give_up_error = retry.error
            self._record_drop(message, str(error), count=1)

        self.has_finished_a_message = True
        if message.lost:
            self._record_drop(message, message.message, count=message.lost)
        self._retry_by_node.pop(message.node, None)
        return True

    def abandon(self, message: Message) -> None:
        """Counts a message as dropped, because its node's inventory was deleted before it could be delivered."""
        self._retry_by_node.pop(message.node, None)
        self._record_drop(message, "the node's inventory was deleted", count=message.lost or 1)

    def _plan_message(self, node: NodeFacts, change: Change) -> DeliverMessage:
        obstacle = self.spec_error
        disruption = None
        if not obstacle and not change.lost:
            obstacle = self.channel.find_obstacle(node, change)
            if not obstacle:  # A message that cannot go out spends no budget.
                disruption = self.channel.describe_disruption(change)
        due = self.change_filter.compute_due_time(change)
        if self.change_filter.spec.lasting is None:
            due = self.channel.compute_default_due_time(node, change)
        return DeliverMessage(
            Message.from_change(node, change),
            self,
            obstacle,
            sequence=change.sequence,
            due=due,
            disruption=disruption,
        )

    async def _send(self, client: Client, message: Message, obstacle: str | None) -> DeliveryError | None:
        """Hands the message to the channel, and returns the error if that fails."""
        if obstacle:
            return DeliveryError(obstacle)
        if message.lost and not self.channel.reports_lost_changes:
            return None
        try:
            await self.channel.deliver(client, message)
        except DeliveryError as error:
            return error
        except ApiError as error:
            return DeliveryError(str(error), retry_after=error.retry_after)
        self.outcomes.add(Outcome.DELIVERED)
        return None

    def _record_failure(self, retry: _Retry, error: DeliveryError) -> None:
        self.outcomes.add(Outcome.FAILED)
        if error.retry_after:  # A receiver limits the sender, whichever node a message is about.
            self._paused_until = self.clock.monotonic() + error.retry_after
        retry.failures += 1
        retry.error = f"{self.action_name}: {error}"

    def _should_give_up(self, message: Message, retry: _Retry, error: DeliveryError) -> bool:
        if error.refusal is Refusal.RECEIVER_GONE:
            return True
        if retry.failures < _MIN_ATTEMPTS:
            return False
        if error.refusal is Refusal.MESSAGE_REJECTED:
            return True
        return self.clock.now() > self.change_filter.compute_expiry(message.time)

    def _schedule_retry(self, message: Message, retry: _Retry, error: DeliveryError) -> float:
        """Records when the next attempt may be made, and returns the seconds until then."""
        is_power_of_two = retry.failures.bit_count() == 1
        if is_power_of_two:  # Logs attempts 1, 2, 4, 8 and so on, so that a long outage does not flood the log.
            log.warning("%s on %s failed (attempt %d): %s", self.name, message.node, retry.failures, error)
        backoff = _compute_backoff(retry.failures, waiting_nodes=len(self._retry_by_node))
        pause = max(backoff, error.retry_after)
        retry.not_before = self.clock.monotonic() + pause
        self._retry_by_node[message.node] = retry
        return pause

    def _record_drop(self, message: Message, cause: str, count: int) -> None:
        subject = f"{message.change} of {message.device}" if message.device else "changes"
        self.outcomes.last_dropped = f"{self.action_name}: {subject} on {message.node}: {cause}"
        log.error("the handler %s gave up: %s", self.handler_name, self.outcomes.last_dropped)
        self.outcomes.add(Outcome.DROPPED, count)


def _compute_backoff(failures: int, waiting_nodes: int) -> float:
    """Returns a random pause in seconds, whose upper limit doubles with each failure.

    The ceiling rises with the number of waiting nodes, so that a dead receiver costs about 20 attempts a second at
    most. tenacity only computes the pause here, from a state that is filled in by hand.
    """
    ceiling = max(30, waiting_nodes / 10)
    backoff = tenacity.wait_random_exponential(multiplier=0.5, min=0.25, max=ceiling)
    state = tenacity.RetryCallState(tenacity.Retrying(), fn=None, args=(), kwargs={})
    state.attempt_number = failures
    return backoff(state)
