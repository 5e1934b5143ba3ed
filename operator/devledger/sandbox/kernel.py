"""The two system calls that the sandbox needs and Python 3.11 lacks: prctl and setns."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

_PR_SET_PDEATHSIG = 1


def _call_libc(name: str, *arguments: int) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if getattr(libc, name)(*arguments) != 0:
        errno = ctypes.get_errno()
        raise OSError(errno, f"{name}: {os.strerror(errno)}")


def die_with_parent() -> None:
    """Has the kernel kill the calling process when its parent exits."""
    _call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)


@contextmanager
def enter_namespace(pid: int | None, kind: Literal["net", "pid_for_children"]) -> Iterator[None]:
    """Makes sockets or children that are created in the block belong to the namespace of `pid`, if one is given."""
    if pid is None:
        yield
        return
    with open(f"/proc/thread-self/ns/{kind}") as own, open(f"/proc/{pid}/ns/{kind}") as other:
        _call_libc("setns", other.fileno(), 0)
        try:
            yield
        finally:
            _call_libc("setns", own.fileno(), 0)
