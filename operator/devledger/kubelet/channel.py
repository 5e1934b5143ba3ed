"""gRPC over the kubelet's Unix sockets."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import grpc
from google.protobuf.message import Message

Reply = TypeVar("Reply", bound=Message)

MAX_REPLY_BYTES = 64 * 2**20  # The answer to PodResources' List can exceed gRPC's default limit of 4 MiB.
_MAX_SOCKET_PATH_BYTES = 107
_CHANNEL_OPTIONS = (
    ("grpc.default_authority", "localhost"),
    # A shared pool would keep backing off from a socket after the kubelet has restarted.
    ("grpc.use_local_subchannel_pool", 1),
)


class KubeletError(Exception):
    """A call to the kubelet failed."""


class UnreachableError(KubeletError):
    """The socket does not exist, or nothing listens on it."""


class TooLargeError(KubeletError):
    """The kubelet's answer is larger than the caller allowed."""


@contextmanager
def address(socket: Path) -> Iterator[str]:
    """Gives the socket's gRPC address, which is valid within the `with` block.

    A path that is too long for the kernel is reached through an open file descriptor of its directory.
    """
    if len(os.fsencode(socket)) <= _MAX_SOCKET_PATH_BYTES:
        yield f"unix:{socket}"
        return
    directory_fd = os.open(socket.parent, os.O_PATH)
    try:
        yield f"unix:/proc/self/fd/{directory_fd}/{socket.name}"
    finally:
        os.close(directory_fd)


async def call(
    socket: Path,
    method: str,
    request: Message,
    reply: type[Reply],
    timeout: float = 5,
    most_bytes: int = MAX_REPLY_BYTES,
) -> Reply:
    """Makes one call on a connection of its own, since the kubelet recreates its sockets whenever it restarts."""
    options = (*_CHANNEL_OPTIONS, ("grpc.max_receive_message_length", most_bytes))
    try:
        with address(socket) as target:
            async with grpc.aio.insecure_channel(target, options) as channel:
                send = channel.unary_unary(method, type(request).SerializeToString, reply.FromString)
                return await send(request, timeout=timeout)
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            raise UnreachableError(f"{socket}: the kubelet does not answer") from None
        # gRPC has no code for this case alone: the kubelet's rate limit gives RESOURCE_EXHAUSTED too.
        if "larger than max" in (error.details() or ""):
            raise TooLargeError(f"{socket}: {error.details()}") from None
        raise KubeletError(f"{socket}: {error.details()}") from None
    except OSError as error:
        raise UnreachableError(f"{socket}: {error.strerror}") from None
