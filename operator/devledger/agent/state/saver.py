"""Writes the snapshot to disk whenever it has changed. `run` ends when it is cancelled, with a last write."""

import asyncio
from contextlib import suppress
from pathlib import Path

from devledger.agent.loop import NodeLoop
from devledger.agent.observers.inbox import Inbox
from devledger.agent.state import convert, file
from devledger.runtime.process import wait

_PAUSE_SECONDS = 0.2  # Lets a new assignment reach the API server first.
_RETRY_SECONDS = 5


async def run(loop: NodeLoop, directory: Path, inbox: Inbox) -> None:
    encoder, saved, failure = convert.Encoder(), None, None
    await loop.started.wait()
    with loop.reading() as stepped:
        while True:
            try:
                if failure or saved == convert.kept(loop.snapshot):
                    await wait(stepped, _RETRY_SECONDS if failure else None)
                await asyncio.sleep(loop.lingering(_PAUSE_SECONDS))
            except asyncio.CancelledError:
                with suppress(OSError):
                    file.save(directory, encoder.encode(loop.snapshot))
                raise
            if saved != convert.kept(node := loop.snapshot):
                try:
                    await asyncio.to_thread(file.save, directory, encoder.encode(node))
                    saved, failure = convert.kept(node), None
                except OSError as error:
                    saved = None
                    failure = f"{directory}: {error.strerror}; a restart now would need the API server to serve again"
                inbox.report("state", failure)
