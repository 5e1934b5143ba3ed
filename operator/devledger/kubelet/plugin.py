"""The device plugin API for one resource. This module speaks the protocol, and a `PluginBackend` decides the answers.

A plugin listens on a socket of its own in the kubelet's device plugin directory, and registers that with the kubelet.
The kubelet then opens a ListAndWatch stream to learn the devices, and makes three calls for each container:
GetPreferredAllocation, Allocate, and PreStartContainer before each start.

A kubelet that restarts deletes the plugins' sockets and forgets their registrations without telling them. So the
plugin registers again when its own socket disappears, when the kubelet's is replaced, or when its last stream ends.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import grpc

from devledger.api import names
from devledger.kubelet import channel
from devledger.kubelet.allocation import Listing
from devledger.kubelet.proto import deviceplugin_pb2 as proto

log = logging.getLogger(__name__)

KUBELET_SOCKET = "kubelet.sock"
_SOCKET_NAME_LENGTH = 40  # Below the kubelet's own directory, this stays within a socket path's 108 bytes.
_RETRY_SECONDS = 1

Context = grpc.aio.ServicerContext[bytes, bytes]


class RefusalError(Exception):
    """The backend refuses to give or to start something. The kubelet shows the message on the pod."""


class DeviceNode(NamedTuple):
    host_path: str
    container_path: str
    permissions: str


class Mount(NamedTuple):
    host_path: str
    container_path: str
    read_only: bool


@dataclass(frozen=True, slots=True)
class Grant:
    """All that a container gets together with its devices."""

    variables: Mapping[str, str]
    devices: Sequence[DeviceNode]
    mounts: Sequence[Mount]
    cdi_names: Sequence[str] = ()
    listed_directories: Sequence[str] = ()
    """The local directories whose nodes `devices` lists one by one. The grant is outdated when one of them changes."""
    """The names of devices in a vendor's CDI spec."""


class PluginBackend(Protocol):
    """Answers the kubelet, which does not say in any call which pod it is about.

    While `prefer` or `prepare` runs, the kubelet admits no other pod on the node.
    """

    async def prefer(self, resource: str, available: list[str], required: list[str], size: int) -> list[str]:
        """Chooses up to `size` kubelet IDs from `available`, including all of `required` (GetPreferredAllocation)."""

    def prepare(self, resource: str, ids: list[str]) -> Grant:
        """Returns what a container with these IDs gets (Allocate). A RefusalError fails the pod for good."""

    async def check(self, resource: str, ids: list[str]) -> None:
        """Raises RefusalError if the container must not start now (PreStartContainer). The kubelet then retries."""


def _build_options() -> proto.DevicePluginOptions:
    return proto.DevicePluginOptions(pre_start_required=True, get_preferred_allocation_available=True)


def _encode_listing(listing: Listing) -> bytes:
    response = proto.ListAndWatchResponse()
    for kubelet_id in listing.ids:
        device = response.devices.add(id=kubelet_id, health="Healthy" if listing.healthy else "Unhealthy")
        if listing.numa_node is not None:
            device.topology.nodes.add(id=listing.numa_node)
    return response.SerializeToString()


class _FileIdentity(NamedTuple):
    inode: int
    changed_at_ns: int


def _read_file_identity(path: Path) -> _FileIdentity | None:
    """Returns what tells a file from a later one of the same name, or None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return _FileIdentity(status.st_ino, status.st_ctime_ns)


class Plugin:
    """The device plugin of one resource. `run` serves until `retire` is called."""

    def __init__(self, resource: str, directory: Path, backend: PluginBackend) -> None:
        self.resource = resource
        self.failure: str | None = None
        """Why the last attempt to register failed, or None if it succeeded."""
        socket_name = names.build_hashed_name(f"devledger-{names.sanitize_id(resource)}", resource, _SOCKET_NAME_LENGTH)
        self._socket = directory / f"{socket_name}.sock"
        self._kubelet_socket = directory / KUBELET_SOCKET
        self._backend = backend
        self._listings: Sequence[Listing] = ()
        self._encoded: dict[Listing, bytes] = {}
        self._streams: set[asyncio.Event] = set()
        """One event for each open ListAndWatch stream. Setting it makes the stream send the list."""
        self._wake = asyncio.Event()
        self._retired = False
        self._must_register_again = False

    def offer(self, listings: Sequence[Listing]) -> None:
        """Sends the kubelet a new list of devices, if it differs from the last."""
        if listings != self._listings:
            self._listings = listings
            for stream in self._streams:
                stream.set()

    def recheck_sockets(self) -> None:
        """Makes the plugin look whether its socket is gone or the kubelet has a new one."""
        self._wake.set()

    def register_again(self) -> None:
        self._must_register_again = True
        self._wake.set()

    def retire(self) -> None:
        """Withdraws all devices, and makes `run` return."""
        self.offer(())
        self._retired = True
        self._wake.set()

    async def run(self) -> None:
        while not self._retired:
            self._wake.clear()
            try:
                await self._serve_one_registration()
            except (channel.KubeletError, OSError, RuntimeError) as error:  # gRPC raises the last if it cannot bind.
                if str(error) != self.failure:
                    log.warning("cannot serve %s: %s", self.resource, error)
                self.failure = str(error)
                # A kubelet whose socket exists is probably just starting, so it is tried again sooner.
                has_socket = _read_file_identity(self._kubelet_socket) is not None
                await asyncio.sleep(_RETRY_SECONDS / 4 if has_socket else _RETRY_SECONDS)

    async def _serve_one_registration(self) -> None:
        """Creates the socket, registers with the kubelet, and serves until that registration is no longer valid."""
        kubelet_identity = _read_file_identity(self._kubelet_socket)
        if kubelet_identity is None:
            raise channel.KubeletError(f"{self._kubelet_socket} does not exist; is the kubelet running?")
        with ExitStack() as stack:
            server = grpc.aio.server(handlers=[self._build_handlers()], options=[("grpc.so_reuseport", 0)])
            server.add_insecure_port(stack.enter_context(channel.address(self._socket)))
            await server.start()
            try:
                request = proto.RegisterRequest(
                    version="v1beta1", endpoint=self._socket.name, resource_name=self.resource, options=_build_options()
                )
                await channel.call(
                    self._kubelet_socket, "/v1beta1.Registration/Register", request, proto.Empty, timeout=15
                )
                self.failure = None
                self._must_register_again = False
                log.info("serving %s", self.resource)
                while self._is_still_registered(kubelet_identity):
                    await self._wake.wait()
                    self._wake.clear()
            finally:
                await server.stop(0.2)  # This is long enough to send a last, empty list of devices.
                with suppress(OSError):
                    os.unlink(self._socket)

    def _is_still_registered(self, kubelet_identity: _FileIdentity) -> bool:
        if _read_file_identity(self._kubelet_socket) != kubelet_identity:
            return False
        if _read_file_identity(self._socket) is None:
            return False
        return not self._retired and not self._must_register_again

    def _build_handlers(self) -> grpc.GenericRpcHandler:
        unary = grpc.unary_unary_rpc_method_handler
        return grpc.method_handlers_generic_handler(
            "v1beta1.DevicePlugin",
            {
                "GetDevicePluginOptions": unary(self._get_options),
                "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list_and_watch),
                "GetPreferredAllocation": unary(self._get_preferred_allocation),
                "Allocate": unary(self._allocate),
                "PreStartContainer": unary(self._pre_start_container),
            },
        )

    async def _get_options(self, request: bytes, context: Context) -> bytes:
        return _build_options().SerializeToString()

    async def _list_and_watch(self, request: bytes, context: Context) -> AsyncIterator[bytes]:
        changed = asyncio.Event()
        self._streams.add(changed)
        try:
            while True:
                changed.clear()
                yield self._encode_device_list()
                await changed.wait()
        finally:
            self._streams.discard(changed)
            # The kubelet hangs up on this plugin when an earlier one for the same resource goes away.
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._register_again_if_unwatched)

    def _register_again_if_unwatched(self) -> None:
        if not self._streams:
            self.register_again()

    def _encode_device_list(self) -> bytes:
        """Concatenated protobuf messages are read as one message, so only new listings have to be encoded."""
        self._encoded = {listing: self._encoded.get(listing) or _encode_listing(listing) for listing in self._listings}
        return b"".join(self._encoded.values())

    async def _get_preferred_allocation(self, request: bytes, context: Context) -> bytes:
        response = proto.PreferredAllocationResponse()
        for container_request in proto.PreferredAllocationRequest.FromString(request).container_requests:
            try:
                ids = await self._backend.prefer(
                    self.resource,
                    list(container_request.available_ids),
                    list(container_request.must_include_ids),
                    container_request.size,
                )
            except Exception:  # An error would fail the pod for good, while no preference costs nothing.
                log.exception("cannot choose devices of %s", self.resource)
                ids = []
            response.container_responses.add(ids=ids)
        return response.SerializeToString()

    async def _allocate(self, request: bytes, context: Context) -> bytes:
        response = proto.AllocateResponse()
        for container_request in proto.AllocateRequest.FromString(request).container_requests:
            try:
                grant = self._backend.prepare(self.resource, list(container_request.ids))
            except RefusalError as refusal:
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal))
            container_response = response.container_responses.add(envs=grant.variables)
            for name in grant.cdi_names:
                container_response.cdi_devices.add(name=name)
            for host_path, container_path, permissions in grant.devices:
                container_response.devices.add(
                    host_path=host_path, container_path=container_path, permissions=permissions
                )
            for host_path, container_path, read_only in grant.mounts:
                container_response.mounts.add(host_path=host_path, container_path=container_path, read_only=read_only)
        return response.SerializeToString()

    async def _pre_start_container(self, request: bytes, context: Context) -> bytes:
        try:
            await self._backend.check(self.resource, list(proto.PreStartContainerRequest.FromString(request).ids))
        except RefusalError as refusal:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal))
        return b""
