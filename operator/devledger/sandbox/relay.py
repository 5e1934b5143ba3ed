"""Forwards TCP connections across the edge of the cluster's network namespace, which has no route in or out.

A socket stays in the namespace in which it was created. The supervisor creates one on each side, and joins the two.
"""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Sequence

from devledger.sandbox import kernel

Address = tuple[str, int]

_CHUNK_BYTES = 256 * 1024


def _open_socket(namespace_pid: int | None) -> socket.socket:
    with kernel.enter_namespace(namespace_pid, "net"):
        new_socket = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    new_socket.setblocking(False)
    return new_socket


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.closing(sink), contextlib.suppress(OSError):
        while data := await source.read(_CHUNK_BYTES):
            sink.write(data)
            await sink.drain()


async def start_relay(
    listen: Address, listen_in: int | None, targets: Sequence[Address], targets_in: int | None
) -> asyncio.Server:
    """Starts a relay that, like a Service, takes its targets in turn and skips one that is down.

    `listen_in` and `targets_in` each give the PID of a process in that side's network namespace, or None for the host.
    """
    rotation = deque(targets)

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        rotation.rotate()
        with contextlib.closing(writer):
            for target in list(rotation):
                outgoing = _open_socket(targets_in)
                try:
                    await asyncio.get_running_loop().sock_connect(outgoing, target)
                except OSError:
                    outgoing.close()
                    continue
                target_reader, target_writer = await asyncio.open_connection(sock=outgoing)
                await asyncio.gather(_copy(reader, target_writer), _copy(target_reader, writer))
                return

    listener = _open_socket(listen_in)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(listen)
    return await asyncio.start_server(forward, sock=listener, backlog=1024)
