"""Decides from the agents' Leases which agents have gone silent. Nothing here does I/O.

An agent is silent once the operator itself has seen no renewal for the Lease's duration, measured on the operator's
monotonic clock. A node whose clock is wrong is therefore not taken for dead. The Lease's own timestamp only helps to
estimate when, between two reads, a renewal happened.

There is a third state besides alive and silent. After the operator has started, or the API server has been down, an
agent that has not renewed is undecided until it has had a full duration in which to do so.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

_DEFAULT_DURATION_SECONDS = 180
_LONG_AGO = -1e9
"""A monotonic time that stands for "never". Zero would not do, since it may be only moments ago."""


@dataclass(frozen=True, slots=True)
class Renewal:
    """What an agent's Lease says."""

    renewed_at: datetime | None = None
    """The time by the agent's clock, or None if no Lease has been seen."""
    duration_seconds: float = _DEFAULT_DURATION_SECONDS
    write_error: str | None = None
    """The API server's message, for as long as it refuses the agent's status."""


_NO_RENEWAL = Renewal()


class _Observation(NamedTuple):
    renewal: Renewal
    quiet_since: float
    """The monotonic time from which the agent's silence is counted."""
    seen_alive: bool
    """False while the operator has seen only an expired Lease, or none."""


class AgentLiveness:
    def __init__(self) -> None:
        self._silent_by_node: dict[str, bool] = {}
        """An undecided agent has no entry."""
        self._observations: dict[str, _Observation] = {}
        self._last_full_read_at = _LONG_AGO
        self._last_outage_at = _LONG_AGO

    def is_silent(self, node_name: str) -> bool | None:
        """Returns None while the agent has not been observed for long enough to tell."""
        return self._silent_by_node.get(node_name)

    def last_renewal(self, node_name: str) -> Renewal:
        """Returns the last renewal that was seen. It outlasts the Lease, should that be deleted."""
        observation = self._observations.get(node_name)
        return observation.renewal if observation else _NO_RENEWAL

    def record_outage(self, monotonic_now: float) -> None:
        """Restarts every agent's count: if the operator cannot reach the API server, agents cannot renew either."""
        self._last_outage_at = monotonic_now

    def observe_all(
        self, node_names: Collection[str], renewals: Mapping[str, Renewal], now: datetime, monotonic_now: float
    ) -> list[str]:
        """Takes in a list of all Leases, forgets other nodes, and returns the nodes whose agent's state has changed."""
        for removed_node in self._observations.keys() - node_names:
            del self._observations[removed_node]
            self._silent_by_node.pop(removed_node, None)
        changed_nodes = []
        for node_name in node_names:
            if self.observe_one(node_name, renewals.get(node_name), now, monotonic_now):
                changed_nodes.append(node_name)
        self._last_full_read_at = monotonic_now
        return changed_nodes

    def observe_one(self, node_name: str, renewal: Renewal | None, now: datetime, monotonic_now: float) -> bool:
        """Takes in one Lease, and returns whether the agent has a new verdict or a different write error."""
        previous = self._observations.get(node_name)
        if previous is None:
            current = _observe_first(renewal or _NO_RENEWAL, now, monotonic_now)
        elif renewal and renewal != previous.renewal:
            # Whatever the agent's clock says, the renewal happened after the last list, which did not show it.
            renewed_at = max(monotonic_now - _compute_age(renewal, now), self._last_full_read_at)
            current = _Observation(renewal, renewed_at, seen_alive=True)
        else:
            current = previous
        self._observations[node_name] = current

        was_silent = self._silent_by_node.pop(node_name, None)
        is_silent = self._decide_if_silent(current, monotonic_now)
        if is_silent is not None:
            self._silent_by_node[node_name] = is_silent

        has_new_verdict = is_silent is not None and is_silent != was_silent
        previous_write_error = previous.renewal.write_error if previous else None
        return has_new_verdict or current.renewal.write_error != previous_write_error

    def _decide_if_silent(self, observation: _Observation, monotonic_now: float) -> bool | None:
        duration = observation.renewal.duration_seconds
        if monotonic_now - max(observation.quiet_since, self._last_outage_at) > duration:
            return True
        if observation.seen_alive and monotonic_now - observation.quiet_since <= duration:
            return False
        return None


def _compute_age(renewal: Renewal, now: datetime) -> float:
    """Returns the seconds since the renewal, on the assumption that the agent's clock agrees with the operator's."""
    if renewal.renewed_at is None:
        return float("inf")
    return max(0, (now - renewal.renewed_at).total_seconds())


def _observe_first(renewal: Renewal, now: datetime, monotonic_now: float) -> _Observation:
    age = _compute_age(renewal, now)
    if age < renewal.duration_seconds:
        return _Observation(renewal, monotonic_now - age, seen_alive=True)
    # The Lease looks expired, but the agent's clock may just be slow. Its silence is counted from this moment.
    return _Observation(renewal, monotonic_now, seen_alive=False)
