"""The questions that both tiers answer: the DeviceHistories with the inventories, and the archive."""

from datetime import datetime
from typing import Protocol

from pydantic import Field

from devledger.api.model import Model, Time
from devledger.history.filters import Filter
from devledger.history.records import HoldRecord, NodeChange
from devledger.history.trials import Suspect
from devledger.history.usage import Total


class Lapse(Model):
    """Holds that ended in this time may be missing."""

    node: str | None = None
    """Absent where it concerns every node, as the archive's retention does."""
    since: Time | None = None
    """Absent where it reaches back for good."""
    until: Time

    def concerns(self, wanted: Filter) -> bool:
        """One after the period does too: a hold that ended then may have begun within it."""
        on_node = self.node is None or wanted.node in (None, self.node)
        return on_node and (wanted.since is None or self.until >= wanted.since)


class Coverage(Model):
    """What the answers to a filter may lack."""

    lapses: list[Lapse] = Field(default_factory=list)
    """Those that concern the filter."""
    copied_labels: list[str] = Field(default_factory=list)
    """The keys of every label that some node's holds keep, or have kept."""
    bare_until: Time | None = None
    """The last end, or else the present, of a record that has no `pod_created_at`."""
    behind: bool = False
    """The archive cannot write, or has yet to read every node."""
    unready: dict[str, str] = Field(default_factory=dict)
    """From the archive: by node, why its inventory is not `Ready`. Its running holds may have ended."""


class Ranking(Model):
    devices: list[Suspect]
    """Worst first."""
    cut_at: Time | None = None
    """Where there were more than `MOST_TRIALS`, the end of the latest that was not read."""


class Tier(Protocol):
    async def holds(self, wanted: Filter, limit: int | None = None) -> list[HoldRecord]:
        """The admitted records, each with all its uses. The latest start comes first; then by node and UID."""

    async def usage(self, wanted: Filter, by: str, now: datetime) -> list[Total]:
        """As `usage.add_up`."""

    async def changes(self, wanted: Filter, limit: int | None = None) -> list[NodeChange]:
        """The admitted hardware changes, the latest first."""

    async def suspects(self, wanted: Filter) -> Ranking:
        """As `suspects.rank`, of the admitted records that have ended."""

    async def coverage(self, wanted: Filter) -> Coverage: ...
