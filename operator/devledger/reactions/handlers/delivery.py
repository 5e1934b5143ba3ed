"""One action of a handler as a reaction: what it is to deliver, how that is tried again, and how it has gone."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from time import monotonic

import tenacity

from devledger.api.model import now
from devledger.api.status import Change
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.reactions.facts import NodeFacts
from devledger.reactions.handlers.channel import Channel, DeliveryError
from devledger.reactions.handlers.choice import Choice
from devledger.reactions.handlers.message import Message
from devledger.reactions.reaction import Action, RetryLaterError

log = logging.getLogger(__name__)

_FEWEST_ATTEMPTS = 5


def _pause(attempt: int, nodes_waiting: int) -> float:
    """The runner does the waiting, since a task for each of 5,000 nodes would keep their inventories in memory."""
    state = tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
    state.attempt_number = attempt
    longest = max(30, nodes_waiting / 10)  # A dead receiver costs some 20 attempts a second at most.
    return tenacity.wait_random_exponential(multiplier=0.5, min=0.25, max=longest)(state)


@dataclass
class Tally:
    """What a handler's actions have done since its status was last written."""

    changed: Callable[[], None]
    counts: Counter[str] = field(default_factory=Counter)
    last_dropped: str | None = None

    def add(self, outcome: str, count: int = 1) -> None:
        self.counts[outcome] += count
        self.changed()


@dataclass
class _Retry:
    """The message that holds up one node."""

    message_id: str
    failures: int = 0
    at: float = 0
    error: str = ""


@dataclass(frozen=True)
class Deliver(Action):
    message: Message
    by: "Delivery" = field(compare=False)
    obstacle: str | None = field(compare=False)

    async def apply(self, client: Client) -> bool:
        return await self.by.attempt(client, self.message, self.obstacle)


@dataclass(eq=False)
class Delivery:
    follows_changes = True
    handler: str
    action: str
    channel: Channel
    choice: Choice
    tally: Tally
    leads: Callable[[], bool]
    invalid: str | None = None
    """What is wrong with the spec. Changes wait for that to be mended."""
    outcome: str | None = field(default=None, init=False)
    """None before the first attempt. Empty after a success, and else why the last message was given up."""
    _retries: dict[str, _Retry] = field(default_factory=dict, init=False)
    _quiet_until: float = field(default=0, init=False)

    @property
    def name(self) -> str:
        return f"handler/{self.handler}/{self.action}"

    def plan(self, node: NodeFacts, new: Sequence[Change]) -> list[Deliver]:
        actions = []
        for change in new:
            if self.choice.takes(node, change) and (change.lost or self.channel.wants(node, change)):
                obstacle = self.invalid or (None if change.lost else self.channel.obstacle(node, change))
                disruption = None if obstacle or change.lost else self.channel.disruption(change)
                message, due = Message.of(node, change), self.choice.due(change)
                actions.append(
                    Deliver(message, self, obstacle, sequence=change.sequence, due=due, disruption=disruption)
                )
        return actions

    def errors(self, unfinished: Collection[str]) -> dict[str, str]:
        """By node, why its changes wait. Those that are no longer `unfinished` have gone, or were passed over."""
        self._retries = {node: retry for node, retry in self._retries.items() if node in unfinished}
        return {node: retry.error for node, retry in self._retries.items()}

    async def attempt(self, client: Client, message: Message, obstacle: str | None) -> bool:
        retry = self._retries.get(message.node)
        if retry is None or retry.message_id != message.id:
            retry = _Retry(message.id)
        if (pause := max(retry.at, self._quiet_until) - monotonic()) > 0:
            raise RetryLaterError(pause)
        if not self.leads():  # The client's fence does not cover a webhook.
            raise RetryLaterError(0)
        try:
            if obstacle:
                raise DeliveryError(obstacle)
            if not message.lost or self.channel.tells_of_losses:
                await self.channel.deliver(client, message)
                self.tally.add("delivered")
        except DeliveryError as error:
            self._fail(message, retry, error)
        except ApiError as error:
            self._fail(message, retry, DeliveryError(str(error), retry_after=error.retry_after))
        else:
            self.outcome = ""
        if message.lost:
            self._drop(message, message.message, message.lost)
        self._retries.pop(message.node, None)
        return True

    def _fail(self, message: Message, retry: _Retry, error: DeliveryError) -> None:
        """Returns only if the message is given up."""
        self.tally.add("failed")
        if error.retry_after:  # A receiver limits the sender, whichever node a message is about.
            self._quiet_until = monotonic() + error.retry_after
        retry.failures, retry.error = retry.failures + 1, f"{self.action}: {error}"
        if (error.refused or now() > self.choice.expiry(message.time)) and retry.failures >= _FEWEST_ATTEMPTS:
            self.outcome = retry.error
            self._drop(message, str(error), 1)
            return
        if retry.failures.bit_count() == 1:
            log.warning("%s on %s failed (attempt %d): %s", self.name, message.node, retry.failures, error)
        pause = max(_pause(retry.failures, len(self._retries)), error.retry_after)
        retry.at = monotonic() + pause
        self._retries[message.node] = retry
        raise RetryLaterError(pause)

    def _drop(self, message: Message, why: str, count: int) -> None:
        what = f"{message.change} of {message.device}" if message.device else "changes"
        self.tally.last_dropped = f"{self.action}: {what} on {message.node}: {why}"
        log.error("the handler %s gave up: %s", self.handler, self.tally.last_dropped)
        self.tally.add("dropped", count)
