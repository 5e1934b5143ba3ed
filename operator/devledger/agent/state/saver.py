"""Writes the snapshot to the state file whenever it has changed. When `run` is cancelled, it writes once more."""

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

_BATCH_SECONDS = 0.2  # Lets a new assignment reach the API server first.
_RETRY_SECONDS = 5


def _has_other_cordons(cordons: Cordons, snapshot: NodeSnapshot) -> bool:
    return snapshot.seen.cordons != cordons


async def _save_in_thread(directory: Path, content: bytes) -> None:
    saving = asyncio.ensure_future(asyncio.to_thread(file.save, directory, content))
    try:
        await asyncio.shield(saving)
    except asyncio.CancelledError:
        # A thread cannot be cancelled. Wait for it, so that it does not collide with the final write.
        await asyncio.gather(saving, return_exceptions=True)
        raise


async def run(loop: NodeLoop, directory: Path, inbox: Inbox) -> None:
    encoder = convert.Encoder()
    saved_parts: object = None
    failure: str | None = None
    snapshot = loop.snapshot
    await loop.started.wait()
    try:
        with loop.subscribe() as stepped:
            while True:
                if failure:
                    await wait_and_clear(stepped, _RETRY_SECONDS)
                elif saved_parts == convert.get_stored_parts(loop.snapshot):
                    await wait_and_clear(stepped, None)

                # A cordon ends the delay, because it should be on disk before the inventory says that it is in force.
                cordons_changed = partial(_has_other_cordons, snapshot.seen.cordons)
                snapshot = await loop.until(cordons_changed, loop.compute_batch_delay(_BATCH_SECONDS))
                if saved_parts == convert.get_stored_parts(snapshot):
                    continue

                try:
                    await _save_in_thread(directory, encoder.encode(snapshot))
                except OSError as error:
                    saved_parts = None
                    failure = f"{directory}: {error.strerror}; a restart now would need the API server to serve again"
                else:
                    saved_parts = convert.get_stored_parts(snapshot)
                    failure = None
                inbox.report_source("state", failure)
    except asyncio.CancelledError:
        with suppress(OSError):
            file.save(directory, encoder.encode(loop.snapshot))
        raise
