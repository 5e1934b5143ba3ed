"""The interface of a handler's action: a webhook, a Job or a cordon."""

from abc import ABC, abstractmethod
from typing import ClassVar

from devledger.api.model import Json
from devledger.api.status import Change
from devledger.cluster.client import Client
from devledger.cluster.kinds import Kind
from devledger.reactions.facts import NodeFacts
from devledger.reactions.handlers.message import Message
from devledger.reactions.reaction import Disruption


class DeliveryError(Exception):
    """Its words go into logs and statuses, so they never hold what came from a Secret."""

    def __init__(self, words: str, *, retry_after: float = 0, refused: bool = False) -> None:
        super().__init__(words)
        self.retry_after = retry_after
        self.refused = refused
        """The fault lies with this one message, so the next may well be taken."""


class Channel(ABC):
    """Its methods fail with a DeliveryError or an ApiError."""

    tells_of_losses: ClassVar[bool] = False
    """It has a use for the entry that stands for lost changes, which names no device."""

    def wants(self, node: NodeFacts, change: Change) -> bool:
        return True

    def obstacle(self, node: NodeFacts, change: Change) -> str | None:
        """Why it must not act on the change yet."""
        return None

    def disruption(self, change: Change) -> Disruption | None:
        return None

    async def check(self, client: Client) -> None:
        """Reads what the spec refers to, so that a mistake shows before a device fails."""
        return

    @abstractmethod
    async def deliver(self, client: Client, message: Message) -> str:
        """Says in words what came of it. A test changes nothing in the cluster."""


async def referred(client: Client, kind: Kind, name: str, namespace: str | None) -> Json:
    if found := await client.get(kind, name, namespace):
        return found
    raise DeliveryError(f"{namespace} has no {kind.kind} {name}")
