"""Runs `child` in a process of its own, and reads its messages. The child never outlives its `async with` block."""

import asyncio
import contextlib
import marshal
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from devledger.api.model import Json
from devledger.sources.nvidia.driver import WSL_ROOT

_EXIT_SECONDS = 2
# The garbage collector is off during the imports, where it would only slow down the start.
_CHILD_PROGRAM = "import gc; gc.disable(); from devledger.sources.nvidia.child import main; gc.enable(); main()"


class ProbeError(Exception):
    """The child hung, died or could not use NVML. The message completes a sentence that starts with "NVML"."""


class Probe:
    """A running child process."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    async def read_message(self, timeout: float) -> Json:
        """Returns the child's next message. Raises `ProbeError` if the child ends or the timeout passes first."""
        assert self._process.stdout
        try:
            async with asyncio.timeout(timeout):
                async for line in self._process.stdout:
                    try:
                        message = marshal.loads(bytes.fromhex(line.decode()))
                    except (EOFError, TypeError, ValueError):
                        continue  # The library may print warnings of its own.
                    if isinstance(message, dict):
                        return message
                exit_code = await self._process.wait()
        except TimeoutError:
            raise ProbeError(f"did not answer within {timeout:g}s") from None
        if exit_code < 0:
            raise ProbeError(f"crashed ({signal.strsignal(-exit_code)})")
        raise ProbeError(f"ended its probe with status {exit_code}")


class UseQuestion(NamedTuple):
    """A question about what uses some GPUs, which a child answers after its task."""

    argument: str
    receive: Callable[[Probe], Awaitable[None]]
    """Reads the answers, once the task's messages have been read. It raises no `ProbeError`."""


def _build_environment(library: str) -> dict[str, str]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    directory = os.path.dirname(library)
    if directory.endswith(f"{WSL_ROOT}/lib"):
        # WSL2's library loads libdxcore.so from beside itself, where a container's loader would not look.
        environment["LD_LIBRARY_PATH"] = directory
    return environment


@contextlib.asynccontextmanager
async def start_probe(library: str, task: str, use_question: UseQuestion | None = None) -> AsyncIterator[Probe]:
    """Starts the child on a library. The docstring of `child` lists the tasks."""
    # The child inherits this process's search path, so -S can skip the `site` module, which takes time to import.
    # -P keeps the working directory out of that path.
    command = [sys.executable, "-P", "-S", "-c", _CHILD_PROGRAM, library, task]
    if use_question:
        command.append(use_question.argument)
    process = await asyncio.create_subprocess_exec(
        *command,
        env=_build_environment(library),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    try:
        yield Probe(process)
    finally:
        if process.returncode is None:
            # `process.kill()` would reap a child that has just ended, and asyncio would then miss its exit status.
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        # A process that is stuck inside the driver does not die until the call returns, so the wait is limited.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.communicate(), _EXIT_SECONDS)
