"""What kopf does: watch inventories and pinned pods, and serve the webhook.

Only event handlers are used. kopf's other kinds put finalizers or annotations on the objects, and its indexes take
quadratic time to start. A handler only notes what has changed; the queue does the work and retries it.
`run` owns kopf's tasks, and ends when it is cancelled.
"""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any, cast

import kopf
import tenacity
from pydantic import ValidationError

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.errors import describe
from devledger.api.kinds import DeviceInventory
from devledger.api.model import Json
from devledger.cluster.client import PAGE_SIZE, ApiError, Client, open_session
from devledger.cluster.kinds import INVENTORIES
from devledger.cluster.retry import until_done
from devledger.controller import gates
from devledger.controller.certificate import Certificate
from devledger.controller.inventories import Inventories
from devledger.controller.pinned import PENDING, PinnedPods
from devledger.controller.settings import OperatorSettings
from devledger.controller.watchdog import Watchdog
from devledger.placement.admission import refusal
from devledger.placement.pins import read_pin
from devledger.runtime.settings import split_address

log = logging.getLogger(__name__)


class _NoDiffBase(kopf.DiffBaseStorage):
    """kopf copies each object to compare it with the last one, even where no handler wants the difference."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


class Handlers:
    def __init__(self, options: OperatorSettings, client: Client, inventories: Inventories) -> None:
        self.webhook_listens = False
        self.watchdog = Watchdog(options.watch_timeout)
        self.watchdog.expect(INVENTORIES.plural)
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
        settings.watching.client_timeout = options.watch_timeout  # A busy watch too shows the watchdog that it lives.
        settings.watching.reconnect_backoff = 0.5
        settings.queueing.idle_timeout = 0.1
        settings.networking.connect_timeout = 5
        settings.networking.request_timeout = 120  # To list pinned pods, a busy server goes through all others.
        settings.networking.error_backoffs = itertools.repeat(2)  # Once they run out, kopf exits.

        @kopf.on.login(registry=registry)
        async def log_in(**_: Any) -> kopf.AiohttpSession:
            session = open_session(client.identity, names.OPERATOR_MANAGER, self.watchdog.note)
            return kopf.AiohttpSession(server=client.identity.endpoint.server, aiohttp_session=session)

        @kopf.on.event(names.GROUP, names.VERSION, INVENTORIES.plural, registry=registry)
        async def inventory_changed(event: kopf.RawEvent, **_: Any) -> None:
            obj = cast(Json, event["object"])
            if event["type"] == "DELETED":
                inventories.drop(obj["metadata"]["name"], obj["metadata"]["uid"])
            else:
                inventories.put(obj, urgent=event["type"] is not None)

    def add_pins(self, pods: PinnedPods, certificate: Certificate) -> None:
        self._settings.watching.label_selectors["v1", "pods"] = names.PINNED_LABEL
        self._settings.watching.field_selectors["v1", "pods"] = PENDING  # One that starts looks deleted.
        self.watchdog.expect("pods")

        @kopf.on.event("v1", "pods", registry=self._registry)
        async def pinned_pod_changed(event: kopf.RawEvent, **_: Any) -> None:
            obj = cast(Json, event["object"])
            if event["type"] == "DELETED":
                pods.drop(obj["metadata"]["uid"])
            else:
                pods.put(obj)

        @kopf.on.mutate("v1", "pods", id=names.WEBHOOK_PATH, operations=["CREATE"], registry=self._registry)
        async def pod_created(body: kopf.Body, patch: kopf.Patch, **_: Any) -> None:
            patch.update(await self._admit(dict(body)))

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

    async def _admit(self, obj: Json) -> Json:
        try:
            pod = Pod.model_validate(obj)
            stored = await self._client.get(INVENTORIES, pod.node_name) if pod.node_name else None
            # The spec adds nothing to the status, and may be one that the agent has refused.
            inventory = DeviceInventory.model_validate(stored | {"spec": {}}) if stored else None
        except ValidationError as error:
            raise kopf.AdmissionError(describe(error), code=422) from None
        except ApiError as error:
            raise kopf.AdmissionError(f"cannot read the node's inventory: {error}", code=503) from None
        if message := refusal(pod, inventory):
            raise kopf.AdmissionError(message, code=403)
        return gates.closing(pod) if read_pin(pod.annotations) else {}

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
