"""Wakes the node loop, and holds two things for its next step.

News are one-time events, such as a pod's deletion, which the current inputs would not show. Source states tell whether
the agent's own inputs and outputs work, and appear in the inventory's `status.sources`.
"""

import asyncio
import logging

from devledger.api.status import Source, SourceState
from devledger.ledger.observations import News

log = logging.getLogger(__name__)

_SOURCE_ORDER = ("checkpoint", "podResources", "dra", "devicePlugin", "draDriver", "kernelLog", "state")


class Inbox:
    def __init__(self) -> None:
        self.wakeup = asyncio.Event()
        self._news: list[News] = []
        self._sources: dict[str, Source | None] = dict.fromkeys(_SOURCE_ORDER)

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(source for source in self._sources.values() if source is not None)

    def wake_loop(self, *_: object) -> None:
        """Asks for a step. It ignores its arguments, so that it can serve as any callback."""
        self.wakeup.set()

    def tell(self, news: News) -> None:
        self._news.append(news)
        self.wake_loop()

    def take_news(self) -> tuple[News, ...]:
        news = tuple(self._news)
        self._news = []
        return news

    def report_source(self, name: str, failure: str | None, otherwise: SourceState | None = None) -> None:
        """Marks a source as failed, or else gives it the state `otherwise`. With neither, it is not listed."""
        source = None
        if failure:
            source = Source(name=name, state=SourceState.FAILED, message=failure)
        elif otherwise:
            source = Source(name=name, state=otherwise)
        if source == self._sources.get(name):
            return
        if failure:
            log.warning("%s: %s", name, failure)
        self._sources[name] = source
        self.wake_loop()
