"""Runs a process's main coroutine. The process ends cleanly on SIGTERM, and with an error if any task fails."""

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


async def wait_and_clear(event: asyncio.Event, seconds: float | None) -> bool:
    """Waits at most so many seconds for the event, and then clears it. Returns whether it was set."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    was_set = event.is_set()
    event.clear()
    return was_set


def unwrap_first_error(error: BaseException) -> BaseException:
    """Unwraps the exception groups that nested task groups raise, and returns the first error within them."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def run(program: str, work: Callable[[ClaimSignals], Awaitable[None]]) -> None:
    """Runs `work` until it returns or a signal cancels it.

    An InputError is printed as one line, and gives exit status 2. Any other error is logged, and gives status 1.
    """

    async def run_until_signalled() -> None:
        task = asyncio.current_task()
        assert task is not None

        def claim_signals() -> None:
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)

        claim_signals()
        with suppress(asyncio.CancelledError):
            await work(claim_signals)

    try:
        asyncio.run(run_until_signalled())
    except Exception as error:
        cause = unwrap_first_error(error)
        if isinstance(cause, InputError):
            print(f"{program}: {cause}", file=sys.stderr)
            sys.exit(2)
        log.exception("%s has failed", program)
        sys.exit(1)
