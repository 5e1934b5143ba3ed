"""Keeps the runner's reactions in step with the DeviceHandlers."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from datetime import datetime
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

_NODES_AT_A_TIME = 8  # Each may need a TLS connection, which takes a third of a MiB.


@dataclass
class Entry:
    handler: DeviceHandler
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
        before = self.entries[key].handler if key in self.entries else None
        entry = self.entries.setdefault(key, Entry(handler, Tally(partial(self.changed, key))))
        entry.handler = handler
        if before is None or before.metadata.generation != handler.metadata.generation:
            entry.invalid, entry.checked = unreadable, False
            start = self._start(None if before else handler.metadata.creation_timestamp)
            self._replace(entry, list(self._deliveries(entry, start)))
        self.changed(key)

    def drop(self, key: str, last: Json | None) -> None:
        if entry := self.entries.pop(key, None):
            self._replace(entry, [])

    def keys(self) -> Collection[str]:
        return self.entries.keys()

    def _replace(self, entry: Entry, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:  # First, so that they take over the nodes where the others have work.
            self.runner.add(delivery, _NODES_AT_A_TIME)
        for delivery in entry.deliveries:
            self.runner.remove(delivery)
        entry.deliveries = deliveries

    def _start(self, time: datetime | None) -> Start:
        backlog = {name: place for name in self.runner.unfinished() if (place := self.place_of(name))}
        return Start(time or now(), backlog if self.leads() else None)

    def _deliveries(self, entry: Entry, start: Start) -> Iterator[Delivery]:
        """`start` is for the actions that it did not have before."""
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
        starts = {each.action: each.choice.start for each in entry.deliveries}
        for action, channel in channels.items():
            if channel:
                choice = Choice(spec, chosen, starts.get(action, start))
                yield Delivery(metadata.name, action, channel, choice, entry.tally, self.leads, entry.invalid)
