"""The two system calls that Python 3.11 lacks."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

_PR_SET_PDEATHSIG = 1


def _call(name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def die_with_parent() -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)


@contextmanager
def inside(pid: int | None, kind: Literal["net", "pid_for_children"]) -> Iterator[None]:
    """Sockets or children made in this block belong to that process's namespace. Without a process, to the usual."""
    if pid is None:
        yield
        return
    with open(f"/proc/thread-self/ns/{kind}") as own, open(f"/proc/{pid}/ns/{kind}") as other:
        _call("setns", other.fileno(), 0)
        try:
            yield
        finally:
            _call("setns", own.fileno(), 0)
