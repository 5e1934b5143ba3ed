"""The kubelet's side of the device plugin API. Each plugin has a thread, which ends with its ListAndWatch."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from devledger.kubelet.proto import deviceplugin_pb2 as pb

ReplyT = TypeVar("ReplyT", bound=Message)
_SERVICE = "/v1beta1.DevicePlugin"
_CONNECT_TIMEOUT = 10
_PRE_START_TIMEOUT = 30

NO_NUMA_NODE = -1
"""The NUMA node under which the kubelet files a device that has no topology."""


class PluginError(Exception):
    """Something that the kubelet would report as an error. The message is in the kubelet's words."""


def numa_nodes_of(device: pb.Device) -> list[int]:
    return [node.id for node in device.topology.nodes] or [NO_NUMA_NODE]


def start_grpc_server(
    socket: Path, service: str, methods: dict[str, tuple[type[Message], Callable[[Any], Message]]]
) -> grpc.Server:
    """Serves unary methods, each given as its request's type and its function."""

    def build_handler(request: type[Message], answer: Callable[[Any], Message]) -> "grpc.RpcMethodHandler[Any, Any]":
        def call(message: Message, context: grpc.ServicerContext) -> Message:
            try:
                return answer(message)
            except PluginError as error:
                context.abort(grpc.StatusCode.UNKNOWN, str(error))

        return grpc.unary_unary_rpc_method_handler(call, request.FromString, lambda reply: reply.SerializeToString())

    handlers = {name: build_handler(request, answer) for name, (request, answer) in methods.items()}
    server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler(service, handlers)])
    socket.parent.mkdir(parents=True, exist_ok=True)
    socket.unlink(missing_ok=True)
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    return server


class Plugin:
    """A connection to one device plugin."""

    def __init__(self, socket: Path) -> None:
        self.devices: dict[str, pb.Device] = {}
        self.connected = True
        # A restarted plugin has the same socket, and must not inherit the old connection's backoff.
        self._channel = grpc.insecure_channel(f"unix:{socket}", [("grpc.use_local_subchannel_pool", 1)])
        self._options = self._call("GetDevicePluginOptions", pb.Empty(), pb.DevicePluginOptions, _CONNECT_TIMEOUT)

    def _call(self, method: str, request: Message, reply: type[ReplyT], timeout: float | None = None) -> ReplyT:
        call: Any = self._channel.unary_unary(f"{_SERVICE}/{method}")
        try:
            return reply.FromString(call(request.SerializeToString(), timeout=timeout))
        except grpc.RpcError as error:
            raise PluginError(f"rpc error: code = {error.code().name} desc = {error.details()}") from error

    @property
    def healthy_ids(self) -> set[str]:
        if not self.connected:
            return set()
        return {device_id for device_id, device in self.devices.items() if device.health == "Healthy"}

    def list_and_watch(self, on_change: Callable[[], None]) -> None:
        """Keeps `devices` current, and returns when the plugin disconnects."""
        call: Any = self._channel.unary_stream(f"{_SERVICE}/ListAndWatch")
        with contextlib.suppress(grpc.RpcError):
            for reply in call(b""):
                self.devices = {device.id: device for device in pb.ListAndWatchResponse.FromString(reply).devices}
                on_change()
        self.connected = False
        on_change()

    def get_preferred_allocation(self, available: Sequence[str], must_include: Sequence[str], size: int) -> list[str]:
        if not self._options.get_preferred_allocation_available:
            return []
        container_request = pb.ContainerPreferredAllocationRequest(
            available_ids=available, must_include_ids=must_include, size=size
        )
        request = pb.PreferredAllocationRequest(container_requests=[container_request])
        reply = self._call("GetPreferredAllocation", request, pb.PreferredAllocationResponse)
        if not reply.container_responses:
            return []
        return list(reply.container_responses[0].ids)

    def allocate(self, ids: Sequence[str]) -> pb.ContainerAllocateResponse:
        request = pb.AllocateRequest(container_requests=[pb.ContainerAllocateRequest(ids=ids)])
        responses = self._call("Allocate", request, pb.AllocateResponse).container_responses
        if not responses:
            raise PluginError("no containers return in allocation response")
        return responses[0]

    def pre_start(self, ids: Sequence[str]) -> None:
        if self._options.pre_start_required:
            self._call("PreStartContainer", pb.PreStartContainerRequest(ids=ids), pb.Empty, _PRE_START_TIMEOUT)


class Registry:
    """The plugins that have registered, by resource."""

    def __init__(self, folder: Path, on_change: Callable[[], None]) -> None:
        self.plugins: dict[str, Plugin] = {}
        # A socket's path has at most 108 bytes. Through a descriptor, every name that fits on a real node fits here.
        self._folder = Path(f"/proc/self/fd/{os.open(folder, os.O_PATH)}")
        self._on_change = on_change

    def start(self) -> grpc.Server:
        # Plugins take the loss of their socket as the sign to register again.
        for file in self._folder.iterdir():
            if file.is_socket():
                file.unlink()
        methods = {"Register": (pb.RegisterRequest, self._register)}
        return start_grpc_server(self._folder / "kubelet.sock", "v1beta1.Registration", dict(methods))

    def _register(self, request: pb.RegisterRequest) -> pb.Empty:
        if request.version != "v1beta1":
            raise PluginError(f'requested API version "{request.version}" is not supported by kubelet')
        plugin = Plugin(self._folder / request.endpoint)
        self.plugins = self.plugins | {request.resource_name: plugin}
        threading.Thread(target=plugin.list_and_watch, args=[self._on_change], daemon=True).start()
        return pb.Empty()
