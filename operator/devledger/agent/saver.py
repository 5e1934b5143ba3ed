"""Writes the picture to disk whenever it has changed. `run` ends when it is cancelled, with a last write."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from devledger.agent import state
from devledger.agent.picture import Picture
from devledger.api.status import Source, SourceState
from devledger.runtime.process import wait

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.2  # Lets a new assignment reach the API server first.
_RETRY_SECONDS = 5


class Saver:
    def __init__(self, picture: Picture, directory: Path) -> None:
        self.failure: Source | None = None
        self._picture = picture
        self._directory = directory
        self._saved: state.State | None = None

    def _state(self) -> state.State:
        picture = self._picture
        return state.State(
            version=1,
            node=picture.name,
            configuration=picture.hardware.configuration,
            gpus=picture.hardware.gpus,
            survey=picture.hardware.survey,
            served=state.served(picture.catalog.offers),
            others=[other for others in picture.catalog.others.values() for other in others],
            holds=list(picture.ledger.holds.values()),
            retired=sorted(picture.ledger.retired),
        )

    async def run(self) -> None:
        changed = self._picture.subscribe()
        while True:
            try:
                await wait(changed, _RETRY_SECONDS if self.failure else None)
                await asyncio.sleep(_PAUSE_SECONDS)
            except asyncio.CancelledError:
                with suppress(OSError):
                    if self._picture.drawn.is_set():
                        state.save(self._directory, _encode(self._state()))
                raise
            changed.clear()
            if (current := self._state()) != self._saved or self.failure:
                await self._save(current)

    async def _save(self, current: state.State) -> None:
        failure = None
        try:
            await asyncio.to_thread(state.save, self._directory, _encode(current))
            self._saved = current
        except OSError as error:
            message = f"{self._directory}: {error.strerror}; a restart now would need the API server to serve again"
            failure = Source(name="state", state=SourceState.FAILED, message=message)
        if failure != self.failure:
            self.failure = failure
            log.warning(failure.message if failure else "the state is saved again")
            self._picture.touch()


def _encode(current: state.State) -> bytes:
    return current.model_dump_json(exclude_defaults=True).encode()
