"""The interface of a reaction: from a node's facts to what is to be done."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import ClassVar, Protocol

from devledger.api.status import Change
from devledger.cluster.client import Client
from devledger.reactions.facts import NodeFacts


@dataclass(frozen=True, slots=True)
class Disruption:
    """What makes an action count against the budget."""

    devices: tuple[str, ...]
    """The failed devices that call for it, as far as they are listed."""
    evicts: bool = False
    """It leaves no mark to count, so the runner notes its time in the inventory."""
    resource: str | None = None
    """Whose budget it spends. Devices that are in no resource have one together."""


class RetryLaterError(Exception):
    """Raised by an action that is to be planned and tried again after so many seconds."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


@dataclass(frozen=True, kw_only=True)
class Action(ABC):
    """A value. It may be applied again after a failure or by the next leader, and must do no harm then."""

    once: ClassVar[bool] = False
    """The facts do not show that it was done, so the runner remembers that for as long as an equal one is planned."""
    sequence: int | None = field(default=None, compare=False)
    """The change that it answers. Later actions wait for it."""
    disruption: Disruption | None = field(default=None, compare=False)
    due: datetime | None = field(default=None, compare=False)
    """Until then it is not applied and spends no budget. The runner then plans anew."""

    @abstractmethod
    async def apply(self, client: Client) -> bool:
        """False is "not now": it is tried again at the next sweep. An ApiError is tried again with backoff."""


class Reaction(Protocol):
    follows_changes: bool
    """It gets each change at least once and in order. The agent keeps a change until all such reactions have had it."""

    @property
    def name(self) -> str:
        """Tells it from the others, also in an inventory's `cursors`."""

    def plan(self, node: NodeFacts, new: Sequence[Change]) -> Sequence[Action]:
        """Pure, and quick where there is nothing to do: it is asked at any news of the node."""
