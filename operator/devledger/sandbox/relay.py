"""Carries TCP connections across the edge of the cluster's network namespace, which has no route out."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Sequence

from devledger.sandbox import kernel

Address = tuple[str, int]


def _socket(namespace_of: int | None) -> socket.socket:
    with kernel.inside(namespace_of, "net"):
        made = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    made.setblocking(False)
    return made


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.closing(sink), contextlib.suppress(OSError):
        while data := await source.read(1 << 18):
            sink.write(data)
            await sink.drain()


async def start_relay(
    listen: Address, listen_in: int | None, targets: Sequence[Address], targets_in: int | None
) -> asyncio.Server:
    """Like a Service, it takes the targets in turn and skips one that is down. `*_in` is a process in a namespace."""
    turns = deque(targets)

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        turns.rotate()
        with contextlib.closing(writer):
            for target in list(turns):
                outgoing = _socket(targets_in)
                try:
                    await asyncio.get_running_loop().sock_connect(outgoing, target)
                except OSError:
                    outgoing.close()
                    continue
                far_reader, far_writer = await asyncio.open_connection(sock=outgoing)
                await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
                return

    listener = _socket(listen_in)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(listen)
    return await asyncio.start_server(carry, sock=listener, backlog=1024)
