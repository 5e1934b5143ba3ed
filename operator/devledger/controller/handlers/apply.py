"""Watches the DeviceHandlers, and reconciles the status of each.

The runner delivers the handlers' messages. This module does the rest: it checks the Secrets and CronJobs that a handler
refers to, sends the sample that `devledger handler test` asks for, and writes the outcomes to the status.

The `run` method owns every task, and ends when it is cancelled.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from prometheus_client.core import Metric

from devledger.api.handler import DeviceHandler, HandlerStatus, HandlerTest, TestResult
from devledger.api.model import Metadata
from devledger.api.status import ChangeType
from devledger.cluster import kinds
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, BadRequestError, ForbiddenError
from devledger.cluster.queue import QueueMetrics
from devledger.cluster.watch import Watch
from devledger.controller.caches import Caches
from devledger.controller.handlers.plan import HandlerHealth, WaitingNode, plan_status
from devledger.controller.handlers.registry import HandlerRegistry, RegisteredHandler
from devledger.controller.handlers.suspects import FindSuspects, SuspectFinder, find_suspects_in_child
from devledger.controller.leader import Leadership
from devledger.controller.settings import OperatorSettings
from devledger.reactions.handlers import webhook
from devledger.reactions.handlers.channel import DeliveryError
from devledger.reactions.handlers.cordon import CordonTracker
from devledger.reactions.handlers.delivery import Delivery, Outcome
from devledger.reactions.handlers.message import Message
from devledger.reactions.handlers.selection import ChangePosition
from devledger.reactions.runner import Runner
from devledger.reactions.timed_queue import TimedQueue
from devledger.runtime.clock import Clock
from devledger.runtime.probes import counter, gauge

_STATUS_DELAY_SECONDS = 0.2  # Lets one write of the status cover a burst of deliveries.
_BROKEN_REFERENCE_RECHECK_SECONDS = 5


class HandlerController:
    def __init__(
        self,
        client: Client,
        options: OperatorSettings,
        caches: Caches,
        runner: Runner,
        leadership: Leadership,
        queue_metrics: QueueMetrics,
        clock: Clock | None = None,
        find_suspects: FindSuspects | None = None,
    ) -> None:
        self._client = client
        self._clock = clock or Clock()
        self._caches = caches
        self._runner = runner
        self._queue = TimedQueue("writing the status of the handler", queue_metrics, self._clock)
        self._session = webhook.open_session()
        find_suspects = find_suspects or partial(find_suspects_in_child, options.kubeconfig)
        self._suspect_finder = SuspectFinder(caches, find_suspects, self._schedule_reconcile_of_all, self._clock)
        self._suspect_period = options.suspect_period

        cordon_tracker = CordonTracker(self._find_position)
        caches.cordons.followers.append(cordon_tracker)
        runner.budget.stored_charges.list_handler_cordons = cordon_tracker.list_handler_cordons
        runner.budget.blocked_listeners.append(self._on_blocked_changed)

        self._registry = HandlerRegistry(
            runner=runner,
            session=self._session,
            cordon_tracker=cordon_tracker,
            find_position=self._find_position,
            is_leader=leadership.is_leader,
            on_change=self._schedule_reconcile,
            clock=self._clock,
        )
        watch = Watch(
            client,
            kinds.HANDLERS,
            self._registry,
            idle_timeout=options.watch_timeout,
            namespace=options.namespace,
            optional=True,
        )
        self.watches = [watch]
        """The caller runs these, and must wait for their first list before it starts the runner.

        A runner that knew no handlers yet would mark changes as handled that the handlers have not had.
        """

    async def run(self, wait_for_leadership: Callable[[], Awaitable[None]], period: float) -> None:
        """Reconciles a handler when it changes, and checks the references of all handlers every `period` seconds."""
        async with self._session, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._queue.run(self._reconcile, wait_for_leadership))
            tasks.create_task(self._suspect_finder.run(wait_for_leadership, self._suspect_period))
            while True:
                await self._clock.sleep(period)
                for key, registered in self._registry.handlers.items():
                    registered.references_checked = False
                    self._queue.add(key, urgent=False)

    def metrics(self) -> Iterator[Metric]:
        """Reports the handlers' statuses, so the counters carry on across a change of leader."""
        attempts: dict[tuple[str, ...], float] = {}
        failing: dict[tuple[str, ...], float] = {}
        for registered in self._registry.handlers.values():
            name = registered.handler.metadata.name
            status = registered.handler.status
            attempts[name, Outcome.DELIVERED.value] = status.delivered
            attempts[name, Outcome.FAILED.value] = status.failed
            attempts[name, Outcome.DROPPED.value] = status.dropped
            if status.ready and status.ready.status != "True":
                failing[name, status.ready.reason] = 1
        yield counter(
            "devledger_handler_attempts_total", "The counts in a handler's status.", "handler outcome", attempts
        )
        yield gauge("devledger_handler_failing", "1 for each handler that is not ready.", "handler reason", failing)

    def _find_position(self, node_name: str) -> ChangePosition | None:
        inventory = self._caches.inventories.items.get(node_name)
        if inventory is None:
            return None
        return ChangePosition.at_last_change(self._caches.build_facts(inventory))

    def _schedule_reconcile(self, key: str) -> None:
        self._queue.add_within(key, _STATUS_DELAY_SECONDS)

    def _schedule_reconcile_of_all(self) -> None:
        for key in self._registry.handlers:
            self._schedule_reconcile(key)

    def _update_demand_for_suspects(self) -> None:
        if any(registered.asks_for_suspects for registered in self._registry.handlers.values()):
            self._suspect_finder.is_wanted.set()
        else:
            self._suspect_finder.is_wanted.clear()

    def _on_blocked_changed(self, reaction_name: str, _node_name: str) -> None:
        for key, registered in self._registry.handlers.items():
            if any(delivery.name == reaction_name for delivery in registered.deliveries):
                self._schedule_reconcile(key)

    async def _reconcile(self, key: str) -> None:
        self._update_demand_for_suspects()
        registered = self._registry.handlers.get(key)
        if registered is None:
            return
        await self._reconcile_references(key, registered)

        requested_test = registered.handler.status.test
        answered_test = None
        if requested_test and not requested_test.results:
            answered_test = await self._run_test(registered, requested_test)

        # The watch and the deliveries go on during each await, so the write works from a snapshot of both.
        handler = registered.handler
        new_counts = registered.outcomes.counts.copy()
        status = plan_status(handler, self._observe_health(registered), new_counts, self._clock.now())
        if answered_test and status.test == requested_test:  # Somebody may have asked for another test meanwhile.
            status = status.replace(test=answered_test)
        if status == handler.status:
            return

        updated_handler = await self._write_status(handler, status)
        registered.outcomes.counts -= new_counts
        if registered.handler is handler:  # The next reconcile may come before the watch reports this write.
            registered.handler = updated_handler

    async def _reconcile_references(self, key: str, registered: RegisteredHandler) -> None:
        if registered.reference_error or not registered.references_checked:
            registered.reference_error = await self._find_reference_error(registered)
            registered.references_checked = True
        if registered.reference_error:
            # Nothing watches Secrets and CronJobs, and they are often applied just after the handler.
            self._queue.add_within(key, _BROKEN_REFERENCE_RECHECK_SECONDS)

    async def _find_reference_error(self, registered: RegisteredHandler) -> str | None:
        """Returns the first error that needs a person. Any other ApiError is raised, and the queue retries."""
        for delivery in registered.deliveries:
            try:
                await delivery.channel.check_references(self._client)
            except (DeliveryError, ForbiddenError, BadRequestError) as error:
                return f"{delivery.action_name}: {error}"
        return None

    async def _run_test(self, registered: RegisteredHandler, test: HandlerTest) -> HandlerTest:
        """Sends a sample through each of the handler's actions, and returns the test with its results."""
        if registered.spec_error:
            return test.replace(results=[TestResult(action="spec", passed=False, answer=registered.spec_error)])
        wanted_types = registered.handler.spec.changes
        sample = Message.sample(test.id, wanted_types[0] if wanted_types else ChangeType.UNHEALTHY)
        results = []
        for delivery in registered.deliveries:
            results.append(await self._deliver_sample(delivery, sample))
        return test.replace(results=results)

    async def _deliver_sample(self, delivery: Delivery, sample: Message) -> TestResult:
        try:
            answer = await delivery.channel.deliver(self._client, sample)
        except (DeliveryError, ApiError) as error:
            return TestResult(action=delivery.action_name, passed=False, answer=str(error))
        return TestResult(action=delivery.action_name, passed=True, answer=answer)

    def _observe_health(self, registered: RegisteredHandler) -> HandlerHealth:
        waiting_nodes = []
        give_up_errors = []
        untried_actions = []
        for delivery in registered.deliveries:
            unfinished_nodes = self._runner.list_unfinished_nodes(delivery)
            for node_name, error in delivery.collect_errors(unfinished_nodes).items():
                waiting_nodes.append(WaitingNode(node_name, error))
            if delivery.give_up_error:
                give_up_errors.append(delivery.give_up_error)
            if not delivery.has_finished_a_message:
                untried_actions.append(delivery.action_name)
        reaction_names = {delivery.name for delivery in registered.deliveries}
        held_back = [blocked for blocked in self._runner.budget.list_blocked() if blocked.reaction in reaction_names]
        return HandlerHealth(
            spec_error=registered.spec_error,
            reference_error=registered.reference_error,
            waiting_nodes=waiting_nodes,
            give_up_errors=give_up_errors,
            untried_actions=untried_actions,
            last_dropped=registered.outcomes.last_dropped,
            held_back=held_back,
            ranking_error=self._suspect_finder.error if registered.asks_for_suspects else None,
        )

    async def _write_status(self, handler: DeviceHandler, status: HandlerStatus) -> DeviceHandler:
        """Returns the handler as it is after the write."""
        metadata = handler.metadata
        patch = {
            # The new counts were added to the totals of this version, so the write must fail on any other.
            "metadata": {"resourceVersion": metadata.resource_version},
            "status": status.model_dump(mode="json", exclude_none=True),
        }
        written = await self._client.patch(
            kinds.HANDLERS, metadata.name, patch, metadata.namespace, subresource="status"
        )
        return handler.replace(metadata=Metadata.model_validate(written["metadata"]), status=status)
