"""Reads the agents' Leases, and passes them to `AgentLiveness`.

The Leases are not watched. A watch would deliver every renewal of every agent, which alone would keep the operator of a
large fleet busy. Each sweep lists them instead. Between sweeps, the Leases of agents that are silent or cannot write
their status are polled, a few at a time, so that a recovery shows within seconds.
"""

from collections import OrderedDict
from collections.abc import Callable
from datetime import datetime
from itertools import islice

from devledger.api import names
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import LEASES
from devledger.cluster.retry import retry_until_done
from devledger.controller.caches import Caches
from devledger.controller.inventories.liveness import Renewal
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

_POLL_SECONDS = 2
_LEASES_PER_POLL = 8


def _parse_renewal(lease: Json | None) -> Renewal | None:
    """Returns None if the Lease is missing, incomplete or malformed."""
    if not lease:
        return None
    spec = lease.get("spec") or {}
    if not spec.get("renewTime") or not spec.get("leaseDurationSeconds"):
        return None
    try:
        renewed_at = datetime.fromisoformat(spec["renewTime"])
    except ValueError:
        return None
    write_error = lease["metadata"].get("annotations", {}).get(names.UNWRITTEN_ANNOTATION)
    return Renewal(renewed_at, spec["leaseDurationSeconds"], write_error)


class LeaseReader:
    def __init__(
        self,
        client: Client,
        namespace: str,
        caches: Caches,
        queue_node: Callable[[str], None],
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        """`queue_node` is called with the name of each node whose agent's state has changed."""
        self._client = client
        self._clock = clock
        self._namespace = namespace
        self._caches = caches
        self._queue_node = queue_node
        self._polled_nodes: OrderedDict[str, None] = OrderedDict()
        """An ordered set. The node that has waited longest for a poll comes first."""

    def start_polling(self, node_name: str) -> None:
        self._polled_nodes.setdefault(node_name)

    def stop_polling(self, node_name: str) -> None:
        self._polled_nodes.pop(node_name, None)

    async def read_all(self) -> None:
        renewals = {}
        async for lease in self._client.items(LEASES, self._namespace):
            lease_name = lease["metadata"]["name"]
            if not lease_name.startswith(names.AGENT_LEASE_PREFIX):
                continue
            renewal = _parse_renewal(lease)
            if renewal:
                renewals[lease_name.removeprefix(names.AGENT_LEASE_PREFIX)] = renewal
        node_names = self._caches.node_names()
        changed_nodes = self._caches.liveness.observe_all(
            node_names, renewals, self._clock.precise_now(), self._clock.monotonic()
        )
        for node_name in changed_nodes:
            self._queue_node(node_name)

    async def read_one(self, node_name: str) -> bool:
        """Reads one agent's Lease, and returns whether the agent's state has changed."""
        lease = await self._client.get(LEASES, names.AGENT_LEASE_PREFIX + node_name, self._namespace)
        renewal = _parse_renewal(lease)
        changed = self._caches.liveness.observe_one(
            node_name, renewal, self._clock.precise_now(), self._clock.monotonic()
        )
        if changed:
            self._queue_node(node_name)
        return changed

    async def run(self) -> None:
        """Polls until it is cancelled."""
        while True:
            await self._clock.sleep(_POLL_SECONDS)
            if self._polled_nodes:
                retrying = retry_until_done("polling the Leases of silent agents").copy(sleep=self._clock.sleep)
                await retrying(self._poll)

    async def _poll(self) -> None:
        batch = list(islice(self._polled_nodes, _LEASES_PER_POLL))
        more_are_waiting = len(self._polled_nodes) > _LEASES_PER_POLL
        for node_name in batch:
            self._polled_nodes.move_to_end(node_name)
        try:
            any_changed = False
            for node_name in batch:
                if await self.read_one(node_name):
                    any_changed = True
            if any_changed and more_are_waiting:
                await self.read_all()  # Agents that fell silent together tend to return together.
        except ApiError:
            self._caches.liveness.record_outage(self._clock.monotonic())
            raise
