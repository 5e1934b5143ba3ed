"""Elects one replica by a Lease. `run` ends when it is cancelled, and gives the Lease up then."""

import asyncio
import logging
import time
from contextlib import suppress

from devledger.api import names
from devledger.api.model import Json, lease_time
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import LEASES

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 2
_LEADS_SECONDS = 8  # The leader stops writing well before another may take over, by its own clock alone.
_LEASE_SECONDS = 12


class Leadership:
    def __init__(self, client: Client, namespace: str, identity: str) -> None:
        self._client = client
        self._namespace = namespace
        self._identity = identity
        self._lease: Json | None = None
        self._seen_at = 0.0
        self._until = 0.0
        self._renewed = asyncio.Event()

    def leads(self) -> bool:
        return time.monotonic() < self._until

    async def wait(self) -> None:
        while not self.leads():
            self._renewed.clear()
            await self._renewed.wait()

    async def run(self) -> None:
        led = False
        try:
            while True:
                try:
                    async with asyncio.timeout(_LEADS_SECONDS / 2):
                        await self._contend()
                except (ApiError, TimeoutError) as error:
                    log.log(logging.WARNING if self.leads() else logging.DEBUG, "cannot write the Lease: %r", error)
                    self._forget_own()
                if led != self.leads():
                    led = not led
                    log.info("%s %s", self._identity, "leads" if led else "no longer leads")
                await asyncio.sleep(_PERIOD_SECONDS)
        finally:
            if self.leads():
                self._until = 0
                with suppress(ApiError, TimeoutError):
                    async with asyncio.timeout(2):
                        await self._write(await self._client.get(LEASES, names.OPERATOR_LEASE, self._namespace), "")

    def _holder(self) -> str:
        return str(self._lease["spec"].get("holderIdentity", "")) if self._lease else ""

    def _forget_own(self) -> None:
        if self._holder() == self._identity:
            self._lease = None

    async def _contend(self) -> None:
        started = time.monotonic()
        if self._holder() != self._identity:
            lease = await self._client.get(LEASES, names.OPERATOR_LEASE, self._namespace)
            if lease != self._lease:
                # Expiry counts from when this replica saw the last change, so that clocks need not agree.
                self._lease, self._seen_at = lease, time.monotonic()
            if self._holder() not in ("", self._identity) and time.monotonic() - self._seen_at < _LEASE_SECONDS:
                self._until = 0
                return
        self._lease = await self._write(self._lease, self._identity)
        self._until = started + _LEADS_SECONDS
        self._renewed.set()

    async def _write(self, lease: Json | None, holder: str) -> Json:
        now = lease_time()
        spec = dict(lease["spec"]) if lease else {}
        if holder and spec.get("holderIdentity") != holder:
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec |= {"holderIdentity": holder, "leaseDurationSeconds": _LEASE_SECONDS, "renewTime": now}
        if lease:
            return await self._client.replace(LEASES, lease | {"spec": spec})
        metadata = {"name": names.OPERATOR_LEASE, "namespace": self._namespace}
        return await self._client.create(LEASES, {"metadata": metadata, "spec": spec})
