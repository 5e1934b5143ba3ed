"""Elects the one replica that may write, through the leader Lease.

Every replica tries to acquire or renew the Lease every 2 s. The leader stops writing 8 s after the start of its last
successful renewal. A standby takes over once it has seen the Lease unchanged for 12 s. Each replica measures those
times on its own monotonic clock, so the replicas' clocks need not agree, and the 4 s in between keep two replicas from
writing at once.
"""

import asyncio
import logging
from contextlib import suppress

from devledger.api import names
from devledger.api.model import Json, format_lease_time_now
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import LEASES
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

_RETRY_PERIOD_SECONDS = 2
_RENEW_DEADLINE_SECONDS = 8
_LEASE_DURATION_SECONDS = 12
_ATTEMPT_TIMEOUT_SECONDS = _RENEW_DEADLINE_SECONDS / 2
_RELEASE_TIMEOUT_SECONDS = 2
_NO_HOLDER = ""


class Leadership:
    def __init__(self, client: Client, namespace: str, identity: str, clock: Clock = SYSTEM_CLOCK) -> None:
        self._client = client
        self._clock = clock
        self._namespace = namespace
        self._identity = identity
        self._lease: Json | None = None
        """The Lease as this replica last read or wrote it."""
        self._lease_changed_at = 0.0
        """When this replica last read a Lease that differed from the one before."""
        self._leader_until = 0.0
        self._renewed = asyncio.Event()

    def is_leader(self) -> bool:
        """Returns whether this replica may write at this moment."""
        return self._clock.monotonic() < self._leader_until

    async def wait_until_leader(self) -> None:
        while not self.is_leader():
            self._renewed.clear()
            await self._renewed.wait()

    async def run(self) -> None:
        """Takes part in the election until it is cancelled, and then releases the Lease if it holds it."""
        was_leader = False
        try:
            while True:
                await self._try_to_lead()
                is_leader = self.is_leader()
                if is_leader != was_leader:
                    log.info("%s %s the leader Lease", self._identity, "holds" if is_leader else "has lost")
                was_leader = is_leader
                await self._clock.sleep(_RETRY_PERIOD_SECONDS)
        finally:
            if self.is_leader():
                await self._release()

    @property
    def _holder(self) -> str:
        if not self._lease:
            return _NO_HOLDER
        return str(self._lease["spec"].get("holderIdentity", _NO_HOLDER))

    async def _try_to_lead(self) -> None:
        try:
            async with asyncio.timeout(_ATTEMPT_TIMEOUT_SECONDS):
                await self._acquire_or_renew()
        except (ApiError, TimeoutError) as error:
            level = logging.WARNING if self.is_leader() else logging.DEBUG
            log.log(level, "cannot write the leader Lease: %r", error)
            if self._holder == self._identity:
                self._lease = None  # Another replica may have taken it, so the next attempt reads it first.

    async def _acquire_or_renew(self) -> None:
        started_at = self._clock.monotonic()
        # The holder renews without reading. If the Lease has changed, its resourceVersion makes the write fail.
        if self._holder != self._identity:
            await self._read_lease()
            if self._is_held_by_another_replica():
                self._leader_until = 0
                return
        self._lease = await self._write_lease(self._lease, self._identity)
        self._leader_until = started_at + _RENEW_DEADLINE_SECONDS
        self._renewed.set()

    async def _read_lease(self) -> None:
        lease = await self._client.get(LEASES, names.OPERATOR_LEASE, self._namespace)
        if lease != self._lease:
            self._lease = lease
            self._lease_changed_at = self._clock.monotonic()

    def _is_held_by_another_replica(self) -> bool:
        if self._holder in (_NO_HOLDER, self._identity):
            return False
        return self._clock.monotonic() - self._lease_changed_at < _LEASE_DURATION_SECONDS

    async def _release(self) -> None:
        """Clears the holder, so that a standby takes over at its next attempt and need not wait for the expiry."""
        self._leader_until = 0
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_RELEASE_TIMEOUT_SECONDS):
                lease = await self._client.get(LEASES, names.OPERATOR_LEASE, self._namespace)
                await self._write_lease(lease, _NO_HOLDER)

    async def _write_lease(self, lease: Json | None, holder: str) -> Json:
        """Updates the Lease so that it names this holder, or creates it if there is none."""
        timestamp = format_lease_time_now()
        spec = dict(lease["spec"]) if lease else {}
        if holder != _NO_HOLDER and spec.get("holderIdentity") != holder:
            spec["acquireTime"] = timestamp
            spec["leaseTransitions"] = spec.get("leaseTransitions", -1) + 1
        spec |= {"holderIdentity": holder, "leaseDurationSeconds": _LEASE_DURATION_SECONDS, "renewTime": timestamp}
        if lease:
            return await self._client.replace(LEASES, lease | {"spec": spec})
        metadata = {"name": names.OPERATOR_LEASE, "namespace": self._namespace}
        return await self._client.create(LEASES, {"metadata": metadata, "spec": spec})
