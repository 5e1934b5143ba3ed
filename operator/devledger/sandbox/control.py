"""How to talk to a sandbox's supervisor: one line of JSON each way over a socket in its folder."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import orjson
from pydantic import Field

from devledger.api.model import Json, Model
from devledger.sandbox.errors import SandboxError

CLUSTER_NAMESPACES = "namespaces"


class Launch(Model):
    command: list[str]
    env: dict[str, str] = Field(default_factory=dict)
    """Added to the supervisor's own environment."""
    cwd: str = "."
    within: str | None = None
    """The process whose mount, PID and cgroup namespaces it joins."""
    host_network: bool = False
    """Keeps it on the host's network, where tests and people reach its ports."""
    restart: bool = True


class Status(Model):
    pid: int | None = None
    """Its number on the host, while it runs."""
    crashes: int = 0
    """How often it has ended without being told to."""
    altered: bool = False
    """Whether it runs with further flags or variables."""


def log_path(folder: Path, name: str) -> Path:
    return folder / "logs" / f"{name}.log"


def entering(pid: int, cwd: str | Path, *, network: bool = True) -> list[str]:
    """The start of a command that runs in that process's namespaces, but for its PID namespace."""
    kinds = ["--mount", "--cgroup", *(["--net"] if network else [])]
    return ["nsenter", f"--target={pid}", *kinds, f"--wd=/proc/{pid}/root{cwd}"]


@contextmanager
def socket_path(folder: Path) -> Iterator[str]:
    """A way to the socket that fits in 108 bytes, however deep the folder is."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/control.sock"
    finally:
        os.close(descriptor)


def call(folder: Path, verb: str, **arguments: object) -> Json:
    try:
        with socket.socket(socket.AF_UNIX) as connection, socket_path(folder) as path:
            connection.settimeout(60)
            connection.connect(path)
            connection.sendall(orjson.dumps({"verb": verb, **arguments}) + b"\n")
            answer: Json = orjson.loads(connection.makefile("rb").readline())
    except (OSError, ValueError) as error:
        raise SandboxError(f"no sandbox runs in {folder}; start one with `devledger sandbox up`") from error
    if "error" in answer:
        raise SandboxError(answer["error"])
    return answer
