"""The adapter to kopf, which watches the inventories and serves the webhook. No other module imports kopf.

Only kopf's event handlers are used. Its other handlers put finalizers or annotations on the objects, and its indexes
take quadratic time to start. The handler here only updates the cache; the work queue does the work and retries it.

Much of this module works around what kopf does not expose: whether its watch is alive, when its first list is complete,
and which deletions it has missed.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, MutableSequence
from typing import Any, cast

import aiohttp
import kopf
import tenacity

from devledger.api import names
from devledger.api.model import Json
from devledger.cluster.certificate import Certificate
from devledger.cluster.client import PAGE_SIZE, Client
from devledger.cluster.errors import ApiError, ServerUnavailableError, error_for_status
from devledger.cluster.kinds import INVENTORIES
from devledger.cluster.patches import compute_merge_patch
from devledger.cluster.retry import retry_until_done
from devledger.cluster.session import open_session
from devledger.cluster.watch import seconds_until_stuck, version_of
from devledger.controller.inventories.packed import PackedInventories
from devledger.controller.pins.webhook import Webhook
from devledger.controller.settings import OperatorSettings
from devledger.runtime.clock import SYSTEM_CLOCK, Clock
from devledger.runtime.settings import split_address

log = logging.getLogger(__name__)

_LIST_STALLED_SECONDS = 3
"""After this long without progress, kopf is assumed to have finished listing."""
_LIST_POLL_SECONDS = 0.1
_SHUTDOWN_SECONDS = 5


class _NoDiffBase(kopf.DiffBaseStorage):
    """Stores nothing. By default kopf copies each object to compare it with the next, even if no handler needs that."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


class _RequestMonitor:
    """An aiohttp middleware that sees each of kopf's requests.

    It records when kopf last sent one, which is the only sign that its watch is alive. It also makes kopf list again
    after an outage, which kopf never does by itself, although the server may have been restored from a backup.
    """

    def __init__(self) -> None:
        self.last_request_at = time.monotonic()
        self._in_outage = False

    async def __call__(self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        self.last_request_at = time.monotonic()
        if self._in_outage and "watch" in request.url.query:
            # The only way to make kopf list is to have the server reject the watch's version as too old.
            request.url = request.url.update_query(resourceVersion="1")
        try:
            response = await send(request)
        except (aiohttp.ClientError, TimeoutError):
            self._in_outage = True
            raise
        if response.ok:
            self._in_outage = False
        elif isinstance(error_for_status(response.status, ""), ServerUnavailableError):
            self._in_outage = True
        return response


def _build_kopf_settings(watch_timeout: float) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.persistence.diffbase_storage = _NoDiffBase()
    settings.process.ultimate_exiting_timeout = None
    settings.watching.chunk_size = PAGE_SIZE
    settings.watching.inactivity_timeout = watch_timeout
    # A busy watch must reconnect too, because only a new request shows `_RequestMonitor` that it is alive.
    settings.watching.client_timeout = watch_timeout
    settings.watching.reconnect_backoff = 0.5
    settings.queueing.idle_timeout = 0.1
    settings.networking.connect_timeout = 5
    settings.networking.request_timeout = 120
    settings.networking.error_backoffs = itertools.repeat(2)  # kopf exits when it runs out of backoffs.
    return settings


class KopfApp:
    def __init__(
        self,
        options: OperatorSettings,
        client: Client,
        inventories: PackedInventories,
        certificate: Certificate,
        webhook: Webhook,
        on_pod_deletion: Callable[[Json], Awaitable[None]],
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.webhook_is_listening = False
        self._options = options
        self._client = client
        self._clock = clock
        self._inventories = inventories
        self._request_monitor = _RequestMonitor()
        self._has_caught_up = False
        self._registry = kopf.OperatorRegistry()
        self._settings = _build_kopf_settings(options.watch_timeout)
        self._register_login()
        self._register_inventory_handler()
        if options.pins:
            self._register_webhook(webhook, certificate)
            self._register_deletion_webhook(on_pod_deletion)

    @property
    def is_stuck(self) -> bool:
        """Whether kopf has stopped sending requests. An outage does not count, since failed requests are sent too."""
        idle_seconds = time.monotonic() - self._request_monitor.last_request_at
        return idle_seconds > seconds_until_stuck(self._options.watch_timeout)

    def _register_login(self) -> None:
        @kopf.on.login(registry=self._registry)
        async def log_in(**_: Any) -> kopf.AiohttpSession:
            identity = self._client.identity
            session = open_session(identity, names.OPERATOR_MANAGER, self._request_monitor)
            return kopf.AiohttpSession(server=identity.endpoint.server, aiohttp_session=session)

    def _register_inventory_handler(self) -> None:
        @kopf.on.event(names.GROUP, names.VERSION, INVENTORIES.plural, registry=self._registry)
        async def on_inventory_event(event: kopf.RawEvent, **_: Any) -> None:
            inventory = cast(Json, event["object"])
            if event["type"] == "DELETED":
                self._inventories.drop(inventory["metadata"]["name"], inventory["metadata"]["uid"])
            else:
                comes_from_list = event["type"] is None
                self._inventories.put(inventory, urgent=not comes_from_list)

    def _register_deletion_webhook(self, on_pod_deletion: Callable[[Json], Awaitable[None]]) -> None:
        @kopf.on.validate("v1", "pods", id=names.DELETION_WEBHOOK_PATH, operations=["DELETE"], registry=self._registry)
        async def admit_deletion(body: kopf.Body, dryrun: bool, **_: Any) -> None:
            try:
                if not dryrun:
                    await on_pod_deletion(dict(body))
            except Exception as error:  # kopf would answer any error by refusing the deletion.
                log.warning(
                    "cannot keep the devices of %s/%s ahead of its deletion: %s",
                    body.meta.namespace,
                    body.meta.name,
                    error,
                )

    def _register_webhook(self, webhook: Webhook, certificate: Certificate) -> None:
        @kopf.on.mutate("v1", "pods", id=names.WEBHOOK_PATH, operations=["CREATE"], registry=self._registry)
        async def admit_pod(body: kopf.Body, patch: kopf.Patch, warnings: MutableSequence[str], **_: Any) -> None:
            try:
                admitted_pod, pod_warnings = await webhook.admit(dict(body))
            except ApiError as refusal:
                raise kopf.AdmissionError(str(refusal), code=refusal.status) from None
            patch.update(compute_merge_patch(dict(body), admitted_pod))
            warnings.extend(pod_warnings)

        # A scheduler binds a pod through its subresource, or through the older resource `bindings`.
        @kopf.on.mutate(
            "v1", "pods", subresource="binding", id=names.NODE_BINDING_WEBHOOK_PATH, registry=self._registry
        )
        @kopf.on.mutate("v1", "bindings", id=names.NODE_BINDING_WEBHOOK_PATH, registry=self._registry)
        async def admit_node_binding(body: kopf.Body, patch: kopf.Patch, **_: Any) -> None:
            try:
                admitted_binding = await webhook.admit_node_binding(dict(body))
            except ApiError as refusal:
                raise kopf.AdmissionError(str(refusal), code=refusal.status) from None
            patch.update(compute_merge_patch(dict(body), admitted_binding))

        async def serve(review: kopf.WebhookFn) -> AsyncIterator[kopf.WebhookClientConfig]:
            await certificate.loaded.wait()
            host, port = split_address(self._options.webhook_listen)
            server = kopf.WebhookServer(
                addr=host,
                port=port,
                context=certificate.context,
                certfile=certificate.certificate_file,
                pkeyfile=certificate.key_file,
                # A renewed certificate is loaded into the live TLS context, so kopf need not restart the server.
                file_check_interval=float("inf"),
            )
            try:
                async for configuration in server(review):
                    self.webhook_is_listening = True
                    yield configuration
            finally:
                self.webhook_is_listening = False

        # `admission.managed` stays unset. With it, kopf would remove the webhook's configuration at shutdown, and
        # pinned pods would then be admitted unchecked.
        self._settings.admission.server = serve

    async def catch_up(self) -> None:
        """Compares the cache with the server's list of inventories, and marks as stale whatever kopf has missed.

        kopf reports neither the end of its list nor a deletion that happened while it was not watching.
        """
        cached_before_list = dict(self._inventories.items)
        server_versions: dict[str, int] = {}
        async for page in self._client.pages(INVENTORIES, metadata_only=True):
            for inventory in page["items"]:
                server_versions[inventory["metadata"]["name"]] = version_of(inventory)
            # At startup kopf cannot have missed anything. If the cache has as many inventories as the server, kopf's
            # list is complete, and the remaining pages need not be read.
            remaining_count = page["metadata"].get("remainingItemCount")
            may_skip_pages = remaining_count and not self._has_caught_up
            if may_skip_pages and len(server_versions) + remaining_count == len(self._inventories.items):
                self._has_caught_up = True
                return

        for name in await self._wait_for_kopf(server_versions):
            self._inventories.mark_stale(name)
        for name, cached in cached_before_list.items():
            if server_versions.get(name, -1) < cached.version:  # It was deleted, or a restore has rolled it back.
                self._inventories.mark_stale(name)
        self._has_caught_up = True

    async def _wait_for_kopf(self, server_versions: Mapping[str, int]) -> list[str]:
        """Waits for as long as kopf keeps catching up, and returns the inventories on which it is still behind.

        kopf may be in the middle of a list, and waiting for that costs less than fetching each inventory separately.
        """
        outdated = self._find_outdated(server_versions)
        last_progress_at = self._clock.monotonic()
        while outdated and self._clock.monotonic() - last_progress_at < _LIST_STALLED_SECONDS:
            await self._clock.sleep(_LIST_POLL_SECONDS)
            still_outdated = self._find_outdated(server_versions)
            if len(still_outdated) < len(outdated):
                outdated = still_outdated
                last_progress_at = self._clock.monotonic()
        return outdated

    def _find_outdated(self, server_versions: Mapping[str, int]) -> list[str]:
        outdated = []
        for name, server_version in server_versions.items():
            cached = self._inventories.items.get(name)
            if cached is None or cached.version < server_version:
                outdated.append(name)
        return outdated

    async def run(self, claim_signals: Callable[[], None]) -> None:
        """Runs kopf until this task is cancelled.

        kopf is started again whenever it stops. It gives up on some watch errors, such as those of an API server that
        is restarting.
        """
        logging.getLogger("kopf.objects").setLevel(logging.CRITICAL)  # kopf would log each refused pod as an error.
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Exception),
            wait=tenacity.wait_fixed(1),
            before_sleep=tenacity.before_sleep_log(log, logging.WARNING),
        )
        await retrying(self._run_kopf, claim_signals)

    async def _check_crd_is_served(self) -> None:
        """Raises unless inventories can be listed. The selector matches none, since no object can be named `-`."""
        async for _ in self._client.pages(INVENTORIES, fields="metadata.name=-"):
            pass

    async def _run_kopf(self, claim_signals: Callable[[], None]) -> None:
        """Runs kopf's tasks until one of them ends, and raises its error."""
        # kopf discovers its kinds only once, so it would watch nothing if it started before the CRDs are served.
        await retry_until_done("finding the CRDs")(self._check_crd_is_served)
        tasks = await kopf.spawn_tasks(
            registry=self._registry,
            settings=self._settings,
            clusterwide=True,
            standalone=True,
            # Without an identity kopf would look up the user's name, and a container's arbitrary UID has none.
            identity=cast(Any, self._options.identity),
        )
        claim_signals()  # kopf has just installed its own signal handlers.
        try:
            ended_tasks, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=_SHUTDOWN_SECONDS)
        for task in ended_tasks:
            error = None if task.cancelled() else task.exception()
            if error:
                raise error
        raise RuntimeError("kopf has stopped")
