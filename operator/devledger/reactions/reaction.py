"""The interface of a reaction, which turns the facts of a node into actions for the runner to apply."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto
from typing import ClassVar, Protocol

from devledger.api.status import Change
from devledger.cluster.client import Client
from devledger.reactions.facts import NodeFacts


class DisruptionKind(Enum):
    TAINT = auto()
    EVICTION = auto()
    CORDON = auto()


@dataclass(frozen=True, slots=True)
class Disruption:
    """Describes how an action disrupts a node, which makes the action count against the disruption budget."""

    kind: DisruptionKind
    devices: tuple[str, ...]
    """The IDs of the failed devices that call for the action. A device that the inventory does not list is left out."""
    resource: str | None = None
    """The resource whose budget the action spends. Devices that are in no resource share one budget."""


class RetryLaterError(Exception):
    """Raised by an action to have the runner plan for the node again after this many seconds."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


@dataclass(frozen=True, kw_only=True)
class Action(ABC):
    """One thing to do in the cluster, as an immutable value.

    An action must be idempotent, because it may be applied again after a failure or by the next leader.
    """

    apply_once: ClassVar[bool] = False
    """Set this where the node's facts do not show that the action was applied, so that it is planned again.

    The runner then remembers the action, and skips it for as long as the reaction keeps planning an equal one.
    """
    sequence: int | None = field(default=None, compare=False)
    """The sequence number of the change that the action responds to. Actions for later changes wait for this one."""
    disruption: Disruption | None = field(default=None, compare=False)
    """Set where the action must fit into the disruption budget."""
    due: datetime | None = field(default=None, compare=False)
    """Before this time the action is not applied and spends no budget. At this time the runner plans again."""

    @abstractmethod
    async def apply(self, client: Client) -> bool:
        """Carries out the action, and returns whether it is done.

        There are three ways to be tried again: return False for the next sweep, raise an ApiError for a retry with
        backoff, or raise RetryLaterError for a retry at a chosen time.
        """

    def abandon(self) -> None:
        """Is called for a change's action that will never be applied, because the node's inventory was deleted."""
        return


class Reaction(Protocol):
    follows_changes: bool
    """Whether the reaction responds to the entries of `status.changes`, as opposed to the node's present state.

    Such a reaction gets each change at least once and in order. The agent keeps a change in the inventory until all
    such reactions have handled it.
    """

    @property
    def name(self) -> str:
        """A unique name, which is also the reaction's key in an inventory's `status.cursors`."""

    def plan(self, node: NodeFacts, new_changes: Sequence[Change]) -> Sequence[Action]:
        """Returns the actions that the node calls for. `new_changes` is empty unless `follows_changes` is set.

        This must be pure. It must also be quick where there is nothing to do, because it runs on every update of
        every node.
        """
