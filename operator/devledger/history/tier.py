"""The interface through which queries read the past.

A tier is a place where the past is kept. There are two: the DeviceHistories with the inventories (`recent.py`), and the
archive. Both must give the same answers for the same holds.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Protocol

from pydantic import Field

from devledger.api import names
from devledger.api.model import Model, Time
from devledger.history.filters import Filter
from devledger.history.known_names import KnownNames
from devledger.history.records import HoldRecord, NodeChange
from devledger.history.trials import Suspect
from devledger.history.usage import UsageOptions, UsageReport


class MissingPeriod(Model):
    """A period in which holds may have ended without being kept."""

    node: str | None = None
    """Absent if the period applies to every node, as the archive's retention limit does.

    `names.EXPIRED_HISTORIES` stands for the deleted nodes whose histories have expired. Any name may be among them.
    """
    since: Time | None = None
    """Absent if the period includes all time before `until`."""
    until: Time
    node_joined_at: Time | None = None
    """When the node first joined the cluster, if that is known. None of the missing holds began earlier."""
    is_outage: bool = False
    """Whether the missing holds also began in the period, as those of a history's `outages` did."""

    def affects_filter(self, wanted: Filter) -> bool:
        """Returns whether holds that match the filter may be missing because of this period.

        A period after `wanted.until` counts too, unless it is an outage, because a hold that ended in it may have
        started before.
        """
        if self.node_joined_at and wanted.until and wanted.until <= self.node_joined_at:
            return False
        if self.is_outage and self.since and wanted.until and wanted.until <= self.since:
            return False
        on_node = self.node in (None, names.EXPIRED_HISTORIES) or wanted.node in (None, self.node)
        return on_node and (wanted.since is None or self.until >= wanted.since)


class Coverage(Model):
    """Describes what may be missing from the answers for a filter."""

    lapses: list[MissingPeriod] = Field(default_factory=list)
    """The periods from which holds that match the filter may be missing."""
    copied_labels: list[str] = Field(default_factory=list)
    """The keys of every label that some node's holds keep, or have kept."""
    unrecorded_labels: dict[str, Time] = Field(default_factory=dict)
    """For those of the keys that some holds of the period were recorded without, the end of the last such hold."""
    bare_until: Time | None = None
    """The last end of a hold that was stored before holds kept labels, or the present time if one still runs."""
    behind: bool = False
    """Whether the archive is out of date, because it cannot write or has not read every node yet."""
    unready: dict[str, str] = Field(default_factory=dict)
    """By node, why its inventory is not `Ready`, so that its running holds may have ended. Only the archive sets it."""


class Ranking(Model):
    """The devices, ordered by the evidence that they make jobs fail."""

    devices: list[Suspect]
    """The most suspect device comes first."""
    cut_at: Time | None = None
    """If there were too many holds to rank, the end of the latest one that was left out."""


class Tier(Protocol):
    """A place where the past is kept."""

    async def holds(self, wanted: Filter, limit: int | None = None) -> Sequence[HoldRecord]:
        """Returns the matching records with all their uses, ordered by latest start, then by node and pod UID."""

    async def usage(self, wanted: Filter, options: UsageOptions, now: datetime) -> UsageReport:
        """Returns the device-hours in each group, as `recent_usage.py` defines them. Nothing after `now` counts."""

    async def changes(self, wanted: Filter, limit: int | None = None) -> list[NodeChange]:
        """Returns the matching hardware changes, the latest first."""

    async def suspects(self, wanted: Filter) -> Ranking:
        """Returns the result of `suspects.rank` for the matching records and hardware errors."""

    async def coverage(self, wanted: Filter) -> Coverage:
        """Returns what may be missing from the other methods' answers for this filter."""

    async def names(self, namespace: str | None) -> KnownNames:
        """Returns all names that the user may see. A tenant gets those of its own holds, which are in `namespace`."""
