"""All that is kopf's, with the workarounds that it needs: it watches inventories, and serves the webhook.

Only event handlers are used. kopf's other kinds put finalizers or annotations on the objects, and its indexes take
quadratic time to start. A handler only notes what has changed; the queue does the work and retries it.
`run` owns kopf's tasks, and ends when it is cancelled.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable, MutableSequence
from typing import Any, cast

import aiohttp
import kopf
import tenacity

from devledger.api import names
from devledger.api.model import Json
from devledger.cluster.certificate import Certificate
from devledger.cluster.client import PAGE_SIZE, Client, open_session
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import INVENTORIES
from devledger.cluster.patches import difference
from devledger.cluster.retry import until_done
from devledger.cluster.watch import SERVER_AWAY, stuck_after, version_of
from devledger.controller.inventories.packed import PackedInventories
from devledger.controller.pins.webhook import Webhook
from devledger.controller.settings import OperatorSettings
from devledger.runtime.settings import split_address

log = logging.getLogger(__name__)

_LISTING_SECONDS = 3


class _NoDiffBase(kopf.DiffBaseStorage):
    """kopf copies each object to compare it with the last one, even where no handler wants the difference."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


class _Requests:
    """Sees each request of kopf's, which tells nothing of its watch and never lists again after an outage."""

    def __init__(self) -> None:
        self.asked_at = time.monotonic()
        self._outage = False

    async def __call__(self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        self.asked_at = time.monotonic()
        if self._outage and "watch" in request.url.query:
            # The server may have been restored. A version that is too old is the one way to make kopf list.
            request.url = request.url.update_query(resourceVersion="1")
        try:
            response = await send(request)
        except (aiohttp.ClientError, TimeoutError):
            self._outage = True
            raise
        self._outage = response.status in SERVER_AWAY or (self._outage and not response.ok)
        return response


class KopfApp:
    def __init__(
        self,
        options: OperatorSettings,
        client: Client,
        inventories: PackedInventories,
        certificate: Certificate,
        webhook: Webhook,
    ) -> None:
        self.webhook_listens = False
        self._requests = _Requests()
        self._inventories = inventories
        self._listed = False
        self._options = options
        self._client = client
        self._registry = registry = kopf.OperatorRegistry()
        self._settings = settings = kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True
        settings.persistence.diffbase_storage = _NoDiffBase()
        settings.process.ultimate_exiting_timeout = None
        settings.watching.chunk_size = PAGE_SIZE
        settings.watching.inactivity_timeout = options.watch_timeout
        settings.watching.client_timeout = options.watch_timeout  # So that a busy watch too shows that it lives.
        settings.watching.reconnect_backoff = 0.5
        settings.queueing.idle_timeout = 0.1
        settings.networking.connect_timeout = 5
        settings.networking.request_timeout = 120
        settings.networking.error_backoffs = itertools.repeat(2)  # Once they run out, kopf exits.

        @kopf.on.login(registry=registry)
        async def log_in(**_: Any) -> kopf.AiohttpSession:
            session = open_session(client.identity, names.OPERATOR_MANAGER, self._requests)
            return kopf.AiohttpSession(server=client.identity.endpoint.server, aiohttp_session=session)

        @kopf.on.event(names.GROUP, names.VERSION, INVENTORIES.plural, registry=registry)
        async def inventory_changed(event: kopf.RawEvent, **_: Any) -> None:
            obj = cast(Json, event["object"])
            if event["type"] == "DELETED":
                inventories.drop(obj["metadata"]["name"], obj["metadata"]["uid"])
            else:
                inventories.put(obj, urgent=event["type"] is not None)

        if options.pins:
            self._serve_webhook(webhook, certificate)

    @property
    def stuck(self) -> bool:
        """An API server that is away does not count, since a failed attempt is still one."""
        return time.monotonic() - self._requests.asked_at > stuck_after(self._options.watch_timeout)

    def _serve_webhook(self, webhook: Webhook, certificate: Certificate) -> None:
        @kopf.on.mutate("v1", "pods", id=names.WEBHOOK_PATH, operations=["CREATE"], registry=self._registry)
        async def pod_created(body: kopf.Body, patch: kopf.Patch, warnings: MutableSequence[str], **_: Any) -> None:
            try:
                admitted, remarks = await webhook.admit(dict(body))
            except ApiError as refusal:
                raise kopf.AdmissionError(str(refusal), code=refusal.status) from None
            patch.update(difference(dict(body), admitted))
            warnings.extend(remarks)

        async def serve(review: kopf.WebhookFn) -> AsyncIterator[kopf.WebhookClientConfig]:
            await certificate.loaded.wait()
            host, port = split_address(self._options.webhook_listen)
            server = kopf.WebhookServer(
                addr=host,
                port=port,
                context=certificate.context,
                certfile=certificate.certificate_file,
                pkeyfile=certificate.key_file,
                file_check_interval=float("inf"),  # A renewal goes into the live context, with no gap in service.
            )
            try:
                async for configuration in server(review):
                    self.webhook_listens = True
                    yield configuration
            finally:
                self.webhook_listens = False

        # `admission.managed` stays unset: kopf would remove the configuration at shutdown, which fails open.
        self._settings.admission.server = serve

    async def catch_up(self) -> None:
        """kopf tells neither when its list is complete, nor of a deletion that it has missed. The server does."""
        items = self._inventories.items
        known = dict(items)
        listed: dict[str, int] = {}
        async for page in self._client.pages(INVENTORIES, metadata_only=True):
            listed |= {obj["metadata"]["name"]: version_of(obj) for obj in page["items"]}
            # At the start kopf has missed nothing, so a count tells that its list is complete, and spares the rest.
            remaining = page["metadata"].get("remainingItemCount")
            if remaining and not self._listed and len(listed) + remaining == len(items):
                self._listed = True
                return

        def behind() -> list[str]:
            return [name for name, version in listed.items() if name not in items or items[name].version < version]

        # kopf may still be listing. Only what it stops catching up on is fetched one by one.
        late, progress_at = behind(), time.monotonic()
        while late and time.monotonic() - progress_at < _LISTING_SECONDS:
            await asyncio.sleep(0.1)
            if len(still := behind()) < len(late):
                late, progress_at = still, time.monotonic()
        undone = (name for name, packed in known.items() if listed.get(name, -1) < packed.version)
        for name in (*late, *undone):  # Deleted, or taken back by a restore.
            self._inventories.doubt(name)
        self._listed = True

    async def run(self, claim_signals: Callable[[], None]) -> None:
        """kopf gives up on some errors of a watch, such as those of an API server that is restarting."""
        logging.getLogger("kopf.objects").setLevel(logging.CRITICAL)  # A refused pod is no error of the operator's.
        await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Exception),
            wait=tenacity.wait_fixed(1),
            before_sleep=tenacity.before_sleep_log(log, logging.WARNING),
        )(self._run_kopf, claim_signals)

    async def _find_inventories(self) -> None:
        async for _ in self._client.pages(INVENTORIES, fields="metadata.name=-"):
            pass

    async def _run_kopf(self, claim_signals: Callable[[], None]) -> None:
        # kopf looks for its kinds once, and would watch nothing if it started before the CRDs are served.
        await until_done("finding the CRDs")(self._find_inventories)
        # Without an identity it would look up the user's name, which a container's arbitrary UID lacks.
        tasks = await kopf.spawn_tasks(
            registry=self._registry,
            settings=self._settings,
            clusterwide=True,
            standalone=True,
            identity=cast(Any, self._options.identity),
        )
        claim_signals()
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=5)
        causes = (task.exception() for task in done if not task.cancelled())
        raise next(filter(None, causes), RuntimeError("kopf has stopped"))
