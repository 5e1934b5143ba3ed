"""Keeps the runner's reactions in step with the DeviceHandlers."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial

import aiohttp
from pydantic import ValidationError

from devledger.api.errors import InputError, describe
from devledger.api.handler import DeviceHandler
from devledger.api.model import Json, now
from devledger.devices import selector
from devledger.reactions.handlers.channel import Channel
from devledger.reactions.handlers.choice import Choice, Place, Start
from devledger.reactions.handlers.cordon import Cordon, CordonLog
from devledger.reactions.handlers.delivery import Delivery, Tally
from devledger.reactions.handlers.job import Job
from devledger.reactions.handlers.webhook import Webhook
from devledger.reactions.runner import Runner


@dataclass
class Entry:
    handler: DeviceHandler
    start: Start
    tally: Tally
    deliveries: list[Delivery] = field(default_factory=list)
    invalid: str | None = None
    broken: str | None = None
    checked: bool = False
    """Whether `broken` is recent."""


def _read(obj: Json) -> tuple[DeviceHandler, str | None]:
    """One of a later release does nothing, since a field that is skipped might narrow it."""
    try:
        return DeviceHandler.model_validate(obj), None
    except ValidationError as error:
        return DeviceHandler.model_validate(obj | {"spec": {}}), describe(error)


@dataclass(frozen=True)
class Registry:
    """The store of the watch on handlers."""

    runner: Runner
    session: aiohttp.ClientSession
    cordons: CordonLog
    place_of: Callable[[str], Place | None]
    leads: Callable[[], bool]
    changed: Callable[[str], None]
    entries: dict[str, Entry] = field(default_factory=dict)

    def put(self, key: str, obj: Json) -> None:
        handler, unreadable = _read(obj)
        if key in self.entries and self.entries[key].handler.metadata.uid != handler.metadata.uid:
            self.drop(key, None)
        if (entry := self.entries.get(key)) is None:
            entry = self.entries[key] = Entry(handler, self._start(handler), Tally(partial(self.changed, key)))
        elif entry.handler.metadata.generation == handler.metadata.generation:
            entry.handler = handler
            self.changed(key)
            return
        entry.handler, entry.invalid, entry.checked = handler, unreadable, False
        self._replace(entry, list(self._deliveries(entry)))
        self.changed(key)

    def drop(self, key: str, last: Json | None) -> None:
        if entry := self.entries.pop(key, None):
            self._replace(entry, [])

    def keys(self) -> Collection[str]:
        return self.entries.keys()

    def _replace(self, entry: Entry, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:  # First, so that they take over the nodes where the others have work.
            self.runner.add(delivery)
        for delivery in entry.deliveries:
            self.runner.remove(delivery)
        entry.deliveries = deliveries

    def _start(self, handler: DeviceHandler) -> Start:
        made = handler.metadata.creation_timestamp or now()
        if not self.leads():
            return Start(made)
        return Start(made, {name: place for name in self.runner.unfinished() if (place := self.place_of(name))})

    def _deliveries(self, entry: Entry) -> Iterator[Delivery]:
        metadata, spec = entry.handler.metadata, entry.handler.spec
        try:
            chosen = selector.parse(spec.select)
        except InputError as error:
            chosen, entry.invalid = selector.EVERY, f"spec.select: {error}"
        channels: dict[str, Channel | None] = {
            "webhook": Webhook(spec.webhook, metadata.namespace, self.session) if spec.webhook else None,
            "job": Job(spec.job.from_cron_job, metadata) if spec.job else None,
            "cordon": Cordon(metadata.name, not spec.changes, self.cordons) if spec.cordon else None,
        }
        choice = Choice(spec, chosen, entry.start)
        for action, channel in channels.items():
            if channel:
                yield Delivery(metadata.name, action, channel, choice, entry.tally, self.leads, entry.invalid)
