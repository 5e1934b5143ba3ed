"""Registers the archive's API with the API server, for as long as the archive can answer.

An APIService without a backend keeps every namespace in the cluster from being deleted. So the manifests list none,
and three things remove this one:

- The operator withdraws it while it is unavailable (see `controller/archive_api.py`).
- The archive's ClusterRole owns it, so the garbage collector deletes it after an uninstall.
- The archive withdraws it when it is stopped, since the operator may be stopped at the same time.

A running archive may be out of the API server's reach, for example behind a firewall. Its APIService is then withdrawn
without ever having been available, and it waits longer each time before it tries again.
"""

import asyncio
import base64
import logging
from collections.abc import Callable
from contextlib import suppress

from devledger.api import archive
from devledger.api.model import Json
from devledger.cluster import kinds
from devledger.cluster.api_service import is_available
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.retry import retry_until_done
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

_CHECK_SECONDS = 5
_STARTUP_CHECK_SECONDS = 0.1
_FIRST_PAUSE_SECONDS = 90  # Kubernetes retries the deletion of a namespace at least once a minute.
_LONGEST_PAUSE_SECONDS = 3600
_WITHDRAW_SECONDS = 5


class Registration:
    def __init__(
        self,
        client: Client,
        namespace: str,
        service_port: int,
        get_ca_bundle: Callable[[], bytes | None],
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        """`get_ca_bundle` returns what the API server must trust, or None while the archive is not listening."""
        self._client = client
        self._namespace = namespace
        self._service_port = service_port
        self._get_ca_bundle = get_ca_bundle
        self._clock = clock
        self._is_unconfirmed = False
        """Whether this process has created an APIService that it has not seen available yet."""
        self._pause_seconds = _FIRST_PAUSE_SECONDS

    async def run(self) -> None:
        """Keeps the API registered until the task is cancelled."""
        while self._get_ca_bundle() is None:
            await self._clock.sleep(_STARTUP_CHECK_SECONDS)
        while True:
            await retry_until_done("registering the archive's API").copy(sleep=self._clock.sleep)(self._reconcile)
            await self._clock.sleep(_CHECK_SECONDS)

    async def withdraw(self) -> None:
        """Removes the APIService as the archive stops. If that fails, the operator removes it later."""
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_WITHDRAW_SECONDS):
                await self._client.delete(kinds.API_SERVICES, archive.API_SERVICE)
                log.info("withdrew the APIService %s", archive.API_SERVICE)

    async def _reconcile(self) -> None:
        api_service = await self._client.get(kinds.API_SERVICES, archive.API_SERVICE)
        if api_service is None:
            if self._is_unconfirmed:
                await self._pause()
            await self._register()
            return
        if is_available(api_service):
            self._is_unconfirmed = False
            self._pause_seconds = _FIRST_PAUSE_SECONDS
        if not api_service["metadata"].get("ownerReferences"):  # It was applied from a manifest.
            adoption = {"metadata": {"ownerReferences": await self._read_owners()}}
            await self._client.patch(kinds.API_SERVICES, archive.API_SERVICE, adoption)

    async def _pause(self) -> None:
        log.error(
            "the API server did not reach the archive; let it connect to this pod's port `archive`. Next try in %d s",
            self._pause_seconds,
        )
        await self._clock.sleep(self._pause_seconds)
        self._pause_seconds = min(2 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)
        self._is_unconfirmed = False

    async def _register(self) -> None:
        ca_bundle = self._get_ca_bundle()
        owners = await self._read_owners()
        if ca_bundle is None or not owners:
            return
        group, version = archive.API_VERSION.split("/")
        labels = {"app.kubernetes.io/name": "devledger", "app.kubernetes.io/component": "archive"}
        api_service = {
            "metadata": {"name": archive.API_SERVICE, "labels": labels, "ownerReferences": owners},
            "spec": {
                "group": group,
                "version": version,
                "groupPriorityMinimum": 100,
                "versionPriority": 10,
                "service": {"name": archive.NAME, "namespace": self._namespace, "port": self._service_port},
                "caBundle": base64.b64encode(ca_bundle).decode(),
            },
        }
        await self._client.create(kinds.API_SERVICES, api_service)
        self._is_unconfirmed = True
        log.info("registered the APIService %s", archive.API_SERVICE)

    async def _read_owners(self) -> list[Json]:
        """Returns a reference to the archive's ClusterRole, or none if the archive has been uninstalled."""
        kind = kinds.CLUSTER_ROLES
        role = await self._client.get(kind, archive.NAME)
        if role is None:
            return []
        return [
            {"apiVersion": kind.api_version, "kind": kind.kind, "name": archive.NAME, "uid": role["metadata"]["uid"]}
        ]
