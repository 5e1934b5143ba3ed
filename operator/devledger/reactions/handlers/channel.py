"""The interface of a handler's action. A channel carries out one message: as a webhook, a Job or a cordon."""

from abc import ABC, abstractmethod
from datetime import datetime
from enum import Enum, auto
from typing import ClassVar

from devledger.api.model import Json
from devledger.api.status import Change
from devledger.cluster.client import Client
from devledger.cluster.kinds import Kind
from devledger.reactions.facts import NodeFacts
from devledger.reactions.handlers.message import Message
from devledger.reactions.reaction import Disruption


class Refusal(Enum):
    """How final a receiver's answer is. A failure that is neither of these is retried until the message expires."""

    MESSAGE_REJECTED = auto()
    """The fault lies with this one message. It is given up early, since the next may succeed."""
    RECEIVER_GONE = auto()
    """The receiver says that it will never accept a message again, so this one is given up at once."""


class DeliveryError(Exception):
    """An attempt to deliver a message failed.

    The error's text goes into logs and into the handler's status, so it must never contain anything from a Secret.
    """

    def __init__(self, text: str, *, retry_after: float = 0, refusal: Refusal | None = None) -> None:
        super().__init__(text)
        self.retry_after = retry_after
        """How many seconds the receiver asked the sender to wait."""
        self.refusal = refusal


class Channel(ABC):
    """Only `deliver` must be implemented. It and `check_references` fail with a DeliveryError or an ApiError."""

    reports_lost_changes: ClassVar[bool] = False
    """Whether the channel also delivers the entry that stands for lost changes, which names no device."""

    def wants(self, node: NodeFacts, change: Change) -> bool:
        """Returns False for a change that the channel has nothing to do about. Such a change is skipped."""
        return True

    def find_obstacle(self, node: NodeFacts, change: Change) -> str | None:
        """Returns why the channel must not act on the change yet. The change waits, and counts as a failed attempt."""
        return None

    def compute_default_due_time(self, node: NodeFacts, change: Change) -> datetime | None:
        """Returns when the channel may act on the change if the handler has no `for`. None means immediately."""
        return None

    def describe_disruption(self, change: Change) -> Disruption | None:
        """Returns what acting on the change spends of the disruption budget, if anything."""
        return None

    async def check_references(self, client: Client) -> None:
        """Reads the objects that the spec refers to, so that a mistake shows before a device fails."""
        return

    @abstractmethod
    async def deliver(self, client: Client, message: Message) -> str:
        """Carries out the message, and returns the result in words, for `devledger handler test` to show.

        A message may be delivered more than once. A test message must change nothing in the cluster.
        """


async def read_referenced_object(client: Client, kind: Kind, name: str, namespace: str | None) -> Json:
    """Reads an object that a handler's spec names, and raises a DeliveryError if it does not exist."""
    obj = await client.get(kind, name, namespace)
    if not obj:
        raise DeliveryError(f"{namespace} has no {kind.kind} {name}")
    return obj
