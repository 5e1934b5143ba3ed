"""Keeps the runner's reactions in step with the DeviceHandlers.

Each action of a handler is one `Delivery` in the runner. When the handler's spec changes, all its deliveries are
replaced. A new delivery has the name of the one that it replaces, so it continues from the same cursor.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

import aiohttp
from pydantic import ValidationError

from devledger.api.errors import InputError, describe_validation_error
from devledger.api.handler import DeviceHandler
from devledger.api.model import Json
from devledger.api.status import ChangeType
from devledger.devices import selector
from devledger.reactions.handlers.channel import Channel
from devledger.reactions.handlers.cordon import CordonChannel, CordonTracker
from devledger.reactions.handlers.delivery import Delivery, UnreportedOutcomes
from devledger.reactions.handlers.job import JobChannel
from devledger.reactions.handlers.selection import ActionStart, ChangeFilter, ChangePosition
from devledger.reactions.handlers.webhook import WebhookChannel
from devledger.reactions.runner import Runner
from devledger.runtime.clock import Clock

# How many nodes one action works on at a time. Each may need a TLS connection, which takes a third of a MiB.
_WORKERS_PER_ACTION = 8


@dataclass
class RegisteredHandler:
    """A handler, with all that this replica keeps in memory about it."""

    handler: DeviceHandler
    outcomes: UnreportedOutcomes
    deliveries: list[Delivery] = field(default_factory=list)
    spec_error: str | None = None
    reference_error: str | None = None
    """What is wrong with a Secret or a CronJob that the handler refers to."""
    references_checked: bool = False
    """Whether `reference_error` was determined since the last sweep and the last edit of the spec."""

    @property
    def asks_for_suspects(self) -> bool:
        return ChangeType.SUSPECT in self.handler.spec.changes


def _parse_handler(obj: Json) -> tuple[DeviceHandler, str | None]:
    """Returns the handler, and what is wrong with it if it cannot be parsed.

    Such a handler gets an empty spec, and so does nothing. It may use a field of a later release, and ignoring a field
    that narrows the selection would make the handler act on more changes than its author meant.
    """
    try:
        return DeviceHandler.model_validate(obj), None
    except ValidationError as error:
        return DeviceHandler.model_validate(obj | {"spec": {}}), describe_validation_error(error)


@dataclass(frozen=True)
class HandlerRegistry:
    """The store of the watch on handlers. Its keys are NAMESPACE/NAME."""

    runner: Runner
    session: aiohttp.ClientSession
    """The session that webhooks post through."""
    cordon_tracker: CordonTracker
    find_position: Callable[[str], ChangePosition | None]
    """Returns the position of a node's last change, or None if the node has no inventory."""
    is_leader: Callable[[], bool]
    on_change: Callable[[str], None]
    """Gets the key of a handler that has changed or gone, or whose status may need to be written."""
    clock: Clock
    handlers: dict[str, RegisteredHandler] = field(default_factory=dict)

    def put(self, key: str, obj: Json) -> None:
        handler, parse_error = _parse_handler(obj)
        registered = self.handlers.get(key)
        if registered and registered.handler.metadata.uid != handler.metadata.uid:
            self.drop(key, None)  # The handler was deleted and created again while the watch was down.
            registered = None

        if registered is None:
            registered = RegisteredHandler(handler, UnreportedOutcomes(partial(self.on_change, key)))
            self.handlers[key] = registered
            self._apply_spec(registered, parse_error, handler.metadata.creation_timestamp or self.clock.now())
        else:
            spec_changed = registered.handler.metadata.generation != handler.metadata.generation
            registered.handler = handler
            if spec_changed:
                self._apply_spec(registered, parse_error, self.clock.now())
        self.on_change(key)

    def drop(self, key: str, last: Json | None) -> None:
        if registered := self.handlers.pop(key, None):
            self._replace_deliveries(registered, [])
            self.on_change(key)

    def keys(self) -> Collection[str]:
        return self.handlers.keys()

    def _apply_spec(self, registered: RegisteredHandler, parse_error: str | None, start_time: datetime) -> None:
        """Builds the handler's deliveries anew. Only an action that it did not have before starts at `start_time`."""
        handler = registered.handler
        registered.spec_error = parse_error
        registered.references_checked = False
        try:
            device_selector = selector.parse(handler.spec.select)
        except InputError as error:
            # Every change then waits for the selector to be corrected, so none is lost to a typing mistake.
            device_selector = selector.MATCH_ALL
            registered.spec_error = f"spec.select: {error}"

        new_start = self._build_start(start_time)
        existing_starts = {delivery.action_name: delivery.change_filter.start for delivery in registered.deliveries}
        deliveries = []
        for action_name, channel in self._build_channels(handler).items():
            start = existing_starts.get(action_name, new_start)
            delivery = Delivery(
                handler_name=handler.metadata.name,
                action_name=action_name,
                channel=channel,
                change_filter=ChangeFilter(handler.spec, device_selector, start),
                outcomes=registered.outcomes,
                is_leader=self.is_leader,
                clock=self.clock,
                spec_error=registered.spec_error,
            )
            deliveries.append(delivery)
        self._replace_deliveries(registered, deliveries)

    def _build_start(self, time: datetime) -> ActionStart:
        if not self.is_leader():  # A standby runs no reactions, so it cannot know which changes are unhandled.
            return ActionStart(time)
        backlog = {}
        for node_name in self.runner.list_unfinished_nodes():
            if position := self.find_position(node_name):
                backlog[node_name] = position
        return ActionStart(time, backlog)

    def _build_channels(self, handler: DeviceHandler) -> dict[str, Channel]:
        """Returns a channel for each action that the handler has, by the action's name."""
        metadata = handler.metadata
        spec = handler.spec
        channels: dict[str, Channel] = {}
        if spec.webhook:
            channels["webhook"] = WebhookChannel(spec.webhook, metadata.namespace, self.session)
        if spec.job:
            channels["job"] = JobChannel(spec.job.from_cron_job, metadata)
        if spec.cordon:
            channels["cordon"] = CordonChannel(
                metadata.name,
                faults_only=not spec.changes,
                tracker=self.cordon_tracker,
                clock=self.clock,
                retest=spec.retest,
                namespace=metadata.namespace,
            )
        return channels

    def _replace_deliveries(self, registered: RegisteredHandler, deliveries: list[Delivery]) -> None:
        # The new deliveries are added first, so that they are queued for the nodes where the old ones have work.
        for delivery in deliveries:
            self.runner.add(delivery, _WORKERS_PER_ACTION)
        for delivery in registered.deliveries:
            self.runner.remove(delivery)
        registered.deliveries = deliveries
