"""Writes the snapshot to disk whenever it has changed. `run` ends when it is cancelled, with a last write."""

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import Path

from devledger.agent.loop import NodeLoop
from devledger.agent.observers.inbox import Inbox
from devledger.agent.state import convert, file
from devledger.devices.cordons import Cordons
from devledger.ledger.snapshot import NodeSnapshot
from devledger.runtime.process import wait_and_clear

_PAUSE_SECONDS = 0.2  # Lets a new assignment reach the API server first.
_RETRY_SECONDS = 5


def _has_other(cordons: Cordons, node: NodeSnapshot) -> bool:
    return node.seen.cordons != cordons


async def _save(directory: Path, content: bytes) -> None:
    saving = asyncio.ensure_future(asyncio.to_thread(file.save, directory, content))
    try:
        await asyncio.shield(saving)
    except asyncio.CancelledError:  # The thread goes on, and must not get in the way of the last write.
        await asyncio.gather(saving, return_exceptions=True)
        raise


async def run(loop: NodeLoop, directory: Path, inbox: Inbox) -> None:
    encoder, saved, failure, node = convert.Encoder(), None, None, loop.snapshot
    await loop.started.wait()
    try:
        with loop.reading() as stepped:
            while True:
                if failure or saved == convert.kept(loop.snapshot):
                    await wait_and_clear(stepped, _RETRY_SECONDS if failure else None)
                # A cordon does not wait: it is to be on the disk before the inventory says that it is in force.
                node = await loop.until(partial(_has_other, node.seen.cordons), loop.lingering(_PAUSE_SECONDS))
                if saved != convert.kept(node):
                    try:
                        await _save(directory, encoder.encode(node))
                        saved, failure = convert.kept(node), None
                    except OSError as error:
                        saved = None
                        remedy = "a restart now would need the API server to serve again"
                        failure = f"{directory}: {error.strerror}; {remedy}"
                    inbox.report("state", failure)
    except asyncio.CancelledError:
        with suppress(OSError):
            file.save(directory, encoder.encode(loop.snapshot))
        raise
