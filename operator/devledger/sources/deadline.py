"""Gives up on a read that does not return.

Reading a sysfs attribute runs code in a driver, which may wait for ever on a device that hangs. Nothing can interrupt
such a read. So it runs in a thread of its own, and the caller abandons that thread and gets a `TimeoutError`. That
fails only the source which needs the file, like any other read error. Until the abandoned read returns, the same read
fails at once, so a hung file costs one wait and one thread however often it is asked for.
"""

import errno
import threading
from collections.abc import Callable, Sequence

Lookup = tuple[Callable[[str], object], str]
"""A read function and its local path. This is a plain tuple, since one is built for every name in every path."""

# A suspended GPU may need a second or two to wake up and answer.
READ_SECONDS = 3.0
# The wait is counted in steps, so that the time for which the entire process was paused counts as only one of them.
_WAIT_STEPS = 10

_stuck_readers: dict[Lookup, "_Reader"] = {}
"""The abandoned threads, by the lookup that each has hung in. They belong to the process, and not to one scan."""


def _make_timeout_error(path: str) -> OSError:
    return OSError(errno.ETIMEDOUT, f"No answer within {READ_SECONDS:g}s", path)


class _Reader(threading.Thread):
    """Does some lookups in turn. It is a daemon thread, so that one which hangs does not delay the process's exit."""

    def __init__(self, lookups: Sequence[Lookup]) -> None:
        super().__init__(name="host-reader", daemon=True)
        self._lookups = lookups
        self._outcomes: list[object] = []
        self._abandoned = False

    def run(self) -> None:
        for lookup in self._lookups:
            self._outcomes.append(_attempt(lookup))
            if self._abandoned:
                return

    def collect_outcomes(self) -> list[object]:
        """Waits for as long as the thread makes progress. If the result is short, the next lookup has hung."""
        done_count = 0
        idle_steps = 0
        while idle_steps < _WAIT_STEPS:
            self.join(READ_SECONDS / _WAIT_STEPS)
            if not self.is_alive():
                return self._outcomes
            if len(self._outcomes) > done_count:
                done_count = len(self._outcomes)
                idle_steps = 0
            else:
                idle_steps += 1
        self._abandoned = True
        return self._outcomes[:done_count]


def _attempt(lookup: Lookup) -> object:
    """Returns the lookup's result, or the exception that it has raised."""
    read, path = lookup
    if stuck_reader := _stuck_readers.get(lookup):
        if stuck_reader.is_alive():
            return _make_timeout_error(path)
        _stuck_readers.pop(lookup, None)
    try:
        return read(path)
    except Exception as error:
        return error.with_traceback(None)  # The traceback would keep all outcomes alive in a reference cycle.


def attempt_all(lookups: Sequence[Lookup]) -> list[object]:
    """Returns each lookup's result or exception. They share one thread unless one hangs, since a thread is costly."""
    outcomes: list[object] = []
    while len(outcomes) < len(lookups):
        reader = _Reader(lookups[len(outcomes) :])
        reader.start()
        outcomes += reader.collect_outcomes()
        if len(outcomes) < len(lookups):
            hung_lookup = lookups[len(outcomes)]
            _stuck_readers[hung_lookup] = reader
            _, path = hung_lookup
            outcomes.append(_make_timeout_error(path))
    return outcomes


def read_in_time(read: Callable[[str], object], path: str) -> object:
    """Returns `read(path)`, or raises `TimeoutError` if that takes too long."""
    (outcome,) = attempt_all([(read, path)])
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
