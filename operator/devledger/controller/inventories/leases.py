"""Reads the agents' Leases: all at each sweep, and in between those of the agents that are missed.

A watch would bring every renewal of every agent, which alone would keep the operator of a large fleet busy.
`run` ends when it is cancelled.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import islice

from devledger.api import names
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import LEASES
from devledger.cluster.retry import until_done
from devledger.controller.caches import Caches
from devledger.controller.inventories.liveness import Renewal

_LOOK_SECONDS = 2
_LEASES_A_LOOK = 8


def _renewal(lease: Json | None) -> Renewal | None:
    if not (lease and (spec := lease.get("spec")) and spec.get("renewTime") and spec.get("leaseDurationSeconds")):
        return None
    try:
        at = datetime.fromisoformat(spec["renewTime"])
    except ValueError:
        return None
    unwritten = lease["metadata"].get("annotations", {}).get(names.UNWRITTEN_ANNOTATION)
    return Renewal(at, spec["leaseDurationSeconds"], unwritten)


class LeaseReader:
    def __init__(self, client: Client, namespace: str, caches: Caches, changed: Callable[[str], None]) -> None:
        self._client = client
        self._namespace = namespace
        self._caches = caches
        self._changed = changed
        self._missed: OrderedDict[str, None] = OrderedDict()

    def miss(self, node: str, *, missed: bool) -> None:
        if missed:
            self._missed.setdefault(node)
        else:
            self._missed.pop(node, None)

    async def read_all(self) -> None:
        leases = {}
        async for lease in self._client.items(LEASES, self._namespace):
            name = lease["metadata"]["name"]
            if name.startswith(names.AGENT_LEASE_PREFIX) and (renewal := _renewal(lease)):
                leases[name.removeprefix(names.AGENT_LEASE_PREFIX)] = renewal
        for node in self._caches.liveness.observe(self._caches.names(), leases, datetime.now(UTC), time.monotonic()):
            self._changed(node)

    async def read(self, node: str) -> bool:
        """Says whether there is news."""
        renewal = _renewal(await self._client.get(LEASES, names.AGENT_LEASE_PREFIX + node, self._namespace))
        if news := self._caches.liveness.observe_one(node, renewal, datetime.now(UTC), time.monotonic()):
            self._changed(node)
        return news

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if self._missed:
                await until_done("looking for silent agents")(self._look)

    async def _look(self) -> None:
        due, many = list(islice(self._missed, _LEASES_A_LOOK)), len(self._missed) > _LEASES_A_LOOK
        for node in due:
            self._missed.move_to_end(node)
        try:
            if any([await self.read(node) for node in due]) and many:
                await self.read_all()  # Agents that fell silent together tend to return together.
        except ApiError:
            self._caches.liveness.interrupted(time.monotonic())
            raise
