"""The protocol of a sandbox's supervisor, and the client's side of it.

A client connects to a Unix socket in the sandbox's folder, sends one line of JSON with a `verb`, and reads one line
back. `supervisor.py` lists the verbs.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import orjson
from pydantic import Field

from devledger.api.model import Json, Model
from devledger.sandbox.errors import SandboxError

_ANSWER_SECONDS = 60


class Launch(Model):
    """How the supervisor runs a process."""

    command: list[str]
    env: dict[str, str] = Field(default_factory=dict)
    """Variables that are added to the supervisor's own environment."""
    cwd: str = "."
    within: str | None = None
    """The name of the supervised process whose Linux namespaces this one joins."""
    host_network: bool = False
    """Whether it stays on the host's network despite `within`, so that tests and people can reach its ports."""
    restart: bool = True
    """Whether it is started again when it exits."""


class Status(Model):
    """What the supervisor knows about a process."""

    pid: int | None = None
    """Its PID on the host, or None while it does not run."""
    crashes: int = 0
    """How often it has exited without being told to."""
    altered: bool = False
    """Whether it runs with flags or variables that a restart has added."""


def log_path(folder: Path, name: str) -> Path:
    return folder / "logs" / f"{name}.log"


def nsenter_prefix(pid: int, cwd: str | Path, *, network: bool = True) -> list[str]:
    """Returns the start of a command that runs in the namespaces of `pid`, except for its PID namespace."""
    command = ["nsenter", f"--target={pid}", "--mount", "--cgroup"]
    if network:
        command.append("--net")
    command.append(f"--wd=/proc/{pid}/root{cwd}")
    return command


@contextmanager
def socket_path(folder: Path) -> Iterator[str]:
    """Gives a path to the control socket that fits the kernel's limit of 108 bytes, however deep the folder is."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/control.sock"
    finally:
        os.close(descriptor)


def call(folder: Path, verb: str, **arguments: object) -> Json:
    """Sends one request to the supervisor of the sandbox in `folder`, and returns its answer."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, socket_path(folder) as path:
            connection.settimeout(_ANSWER_SECONDS)
            connection.connect(path)
            connection.sendall(orjson.dumps({"verb": verb, **arguments}) + b"\n")
            answer: Json = orjson.loads(connection.makefile("rb").readline())
    except (OSError, ValueError) as error:
        raise SandboxError(f"no sandbox runs in {folder}; start one with `devledger sandbox up`") from error
    if "error" in answer:
        raise SandboxError(answer["error"])
    return answer
