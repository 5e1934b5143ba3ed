"""Watches the handlers, writes their status, and sends the samples that are asked for.

`run` ends when it is cancelled.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from http import HTTPStatus

from prometheus_client.core import Metric

from devledger.api.handler import HandlerTest, TestResult
from devledger.api.model import Metadata, now
from devledger.api.status import ChangeType
from devledger.cluster import kinds
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.queue import Meter
from devledger.cluster.watch import Watch
from devledger.controller.caches import Caches
from devledger.controller.handlers.plan import Findings, wanted_status
from devledger.controller.handlers.registry import Entry, Registry
from devledger.controller.leader import Leadership
from devledger.controller.settings import OperatorSettings
from devledger.reactions.handlers import webhook
from devledger.reactions.handlers.channel import DeliveryError
from devledger.reactions.handlers.choice import Place
from devledger.reactions.handlers.cordon import CordonLog
from devledger.reactions.handlers.delivery import Delivery
from devledger.reactions.handlers.message import Message
from devledger.reactions.runner import Runner
from devledger.reactions.timed_queue import TimedQueue
from devledger.runtime.probes import counter, gauge

_GATHER_SECONDS = 0.2
_RECHECK_SECONDS = 5


class Handlers:
    def __init__(
        self,
        writer: Client,
        options: OperatorSettings,
        caches: Caches,
        runner: Runner,
        leadership: Leadership,
        meter: Meter,
    ) -> None:
        def place_of(node: str) -> Place | None:
            packed = caches.inventories.items.get(node)
            return Place.at_end(caches.facts_of(packed)) if packed else None

        self._client = writer
        self._runner = runner
        self._queue = TimedQueue("writing the status of the handler", meter)
        self._session = webhook.open_session()
        cordons = CordonLog(place_of)
        caches.cordons.followers.append(cordons)
        runner.budget.marks = cordons.marks
        self._registry = Registry(runner, self._session, cordons, place_of, leadership.leads, self._changed)
        silence, namespace = options.watch_timeout, options.namespace
        self.watches = [
            Watch(writer, kinds.HANDLERS, self._registry, silence=silence, namespace=namespace, optional=True),
        ]
        """They must have listed before the runner starts, or it would pass the handlers' changes by."""

    def _changed(self, key: str) -> None:
        self._queue.add_within(key, _GATHER_SECONDS)

    async def run(self, permitted: Callable[[], Awaitable[None]], period: float) -> None:
        async with self._session, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._queue.run(self._report, permitted))
            while True:
                await asyncio.sleep(period)
                for key, entry in self._registry.entries.items():
                    entry.checked = False
                    self._queue.add(key, urgent=False)

    async def _report(self, key: str) -> None:
        if (entry := self._registry.entries.get(key)) is None:
            return
        if entry.broken or not entry.checked:
            entry.broken, entry.checked = await self._check(entry), True
        if entry.broken:  # Nothing watches Secrets and CronJobs, and they are often applied just after the handler.
            self._queue.add_within(key, _RECHECK_SECONDS)
        asked = entry.handler.status.test
        answered = await self._test(entry, asked) if asked and not asked.results else None
        handler, counts = entry.handler, entry.tally.counts.copy()
        errors = [error for each in entry.deliveries for error in each.errors(self._runner.unfinished(each)).items()]
        outcomes = {each.action: each.outcome for each in entry.deliveries}
        found = Findings(entry.invalid, entry.broken, errors, outcomes, entry.tally.last_dropped)
        status = wanted_status(handler, found, counts, now())
        if answered and status.test == asked:
            status = status.replace(test=answered)
        if status != handler.status:
            metadata = handler.metadata
            patch = {
                "metadata": {"resourceVersion": metadata.resource_version},  # The counts are added to that version's.
                "status": status.model_dump(mode="json", exclude_none=True),
            }
            written = await self._client.patch(
                kinds.HANDLERS, metadata.name, patch, metadata.namespace, subresource="status"
            )
            entry.tally.counts -= counts
            if entry.handler is handler:  # The next turn may come before the watch's news.
                entry.handler = handler.replace(metadata=Metadata.model_validate(written["metadata"]), status=status)

    async def _check(self, entry: Entry) -> str | None:
        for delivery in entry.deliveries:
            try:
                await delivery.channel.check(self._client)
            except (DeliveryError, ApiError) as error:
                if isinstance(error, ApiError) and error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.BAD_REQUEST):
                    raise
                return f"{delivery.action}: {error}"
        return None

    async def _test(self, entry: Entry, asked: HandlerTest) -> HandlerTest:
        async def result(delivery: Delivery) -> TestResult:
            try:
                answer = await delivery.channel.deliver(self._client, sample)
            except (DeliveryError, ApiError) as error:
                return TestResult(action=delivery.action, passed=False, answer=str(error))
            return TestResult(action=delivery.action, passed=True, answer=answer)

        if entry.invalid:
            return asked.replace(results=[TestResult(action="spec", passed=False, answer=entry.invalid)])
        sample = Message.sample(asked.id, next(iter(entry.handler.spec.changes), ChangeType.UNHEALTHY))
        return asked.replace(results=[await result(each) for each in entry.deliveries])

    def metrics(self) -> Iterator[Metric]:
        statuses = {entry.handler.metadata.name: entry.handler.status for entry in self._registry.entries.values()}
        yield counter(
            "devledger_handler_attempts_total",
            "The counts in a handler's status.",
            "handler outcome",
            {
                (name, outcome): getattr(status, outcome)
                for name, status in statuses.items()
                for outcome in ("delivered", "failed", "dropped")
            },
        )
        yield gauge(
            "devledger_handler_failing",
            "1 for each handler that is not ready.",
            "handler reason",
            {(name, it.ready.reason): 1 for name, it in statuses.items() if it.ready and it.ready.status != "True"},
        )
