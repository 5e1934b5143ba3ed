"""A process's life: it ends cleanly on SIGTERM, and loudly when any of its tasks fails."""

import asyncio
import logging
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress

from devledger.api.errors import InputError

log = logging.getLogger(__name__)

ClaimSignals = Callable[[], None]
"""Takes SIGTERM and SIGINT back from a library that has set its own handlers."""


async def wait(event: asyncio.Event, seconds: float | None) -> bool:
    """Waits for the event, at most that long, and clears it. Says whether it was set."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    was_set = event.is_set()
    event.clear()
    return was_set


def first_failure(error: BaseException) -> BaseException:
    return first_failure(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def run(program: str, work: Callable[[ClaimSignals], Awaitable[None]]) -> None:
    async def until_signalled() -> None:
        task = asyncio.current_task()
        assert task is not None

        def claim_signals() -> None:
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)

        claim_signals()
        with suppress(asyncio.CancelledError):
            await work(claim_signals)

    try:
        asyncio.run(until_signalled())
    except Exception as error:
        if isinstance(cause := first_failure(error), InputError):
            print(f"{program}: {cause}", file=sys.stderr)
            sys.exit(2)
        log.exception("%s has failed", program)
        sys.exit(1)
