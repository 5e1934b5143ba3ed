"""The gRPC services of a DRA driver. This module speaks the protocol, and a `DraBackend` decides the answers.

The driver creates a socket in the kubelet's plugin registry. The kubelet finds it there, calls GetInfo, and reports
whether it has registered the driver. It then has claims prepared and unprepared, and watches the devices' health.
"""

import asyncio
import logging
import re
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Protocol

import grpc

from devledger.devices.dra import DRIVER
from devledger.kubelet import channel
from devledger.kubelet.claim import PreparedDevice
from devledger.kubelet.plugin import Context, RefusalError
from devledger.kubelet.proto import dra_pb2 as proto

log = logging.getLogger(__name__)

_OWN_SOCKET = re.compile(rf"{re.escape(DRIVER)}(-[0-9a-f]{{6}})?\.sock")
_HEALTH_REPORT_SECONDS = 20  # After 30 seconds without a report, the kubelet calls a device's health unknown.
# Both versions have the same messages. A kubelet up to 1.36 calls v1alpha1 unasked. From 1.37 it calls only a service
# that the driver advertises, and prefers v1.
_HEALTH_SERVICES = ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")


class DraBackend(Protocol):
    """Answers the kubelet. The kubelet may repeat any call, and does so after each of its restarts."""

    async def prepare(self, claim_uid: str) -> Sequence[PreparedDevice]:
        """Makes the claim's devices available to the container runtime, or raises RefusalError."""

    def unprepare(self, claim_uid: str) -> None:
        """Releases the claim. It must not fail, because that would keep the pod from ending."""

    def record_registration(self, refusal: str | None) -> None:
        """Notes that the kubelet has registered the driver, or else the kubelet's reason for refusing it."""


class DraPlugin:
    """The driver's gRPC server. The kubelet finds the socket by itself, and comes back to it after a restart."""

    def __init__(self, kubelet_root: Path, pool: str, backend: DraBackend) -> None:
        # Each agent uses a new socket name, because the kubelet keeps dialling the socket of an agent that was killed.
        # If such a call reached this agent, the kubelet would register the driver, drop it a second later, and fail
        # the pods that arrived just then.
        self.socket = kubelet_root / "plugins_registry" / f"{DRIVER}-{secrets.token_hex(3)}.sock"
        self._pool = pool
        self._backend = backend
        self._healthy: Mapping[str, bool] = {}
        self._streams: set[asyncio.Event] = set()
        """One event for each open stream of health reports. Setting it makes the stream send a report."""

    def report_health(self, healthy: Mapping[str, bool]) -> None:
        """Tells the kubelet which devices are healthy, by name. It shows that in the status of their pods."""
        if healthy != self._healthy:
            self._healthy = healthy
            for stream in self._streams:
                stream.set()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        """Serves on the socket for as long as the `with` block lasts."""
        server = grpc.aio.server(handlers=self._build_handlers(), options=[("grpc.so_reuseport", 0)])
        self.socket.parent.stat()  # If the directory is missing, this raises a clearer error than gRPC's.
        with channel.address(self.socket) as address:
            server.add_insecure_port(address)
            await server.start()
            try:
                yield
            finally:
                await server.stop(0.2)
                self.remove_sockets()

    def remove_sockets(self) -> None:
        """Removes this agent's socket, and any that earlier agents have left behind."""
        with suppress(OSError):
            for socket in self.socket.parent.iterdir():
                if _OWN_SOCKET.fullmatch(socket.name):
                    socket.unlink()

    def _build_handlers(self) -> list[grpc.GenericRpcHandler]:
        unary = grpc.unary_unary_rpc_method_handler
        stream = grpc.unary_stream_rpc_method_handler
        service = grpc.method_handlers_generic_handler
        handlers = [
            service(
                "pluginregistration.Registration",
                {"GetInfo": unary(self._get_info), "NotifyRegistrationStatus": unary(self._notify_registration)},
            ),
            service(
                "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin",
                {"NodePrepareResources": unary(self._prepare), "NodeUnprepareResources": unary(self._unprepare)},
            ),
        ]
        for name in _HEALTH_SERVICES:
            handlers.append(service(name, {"NodeWatchResources": stream(self._watch_health)}))
        return handlers

    async def _get_info(self, request: bytes, context: Context) -> bytes:
        services = ["v1.DRAPlugin", *_HEALTH_SERVICES]
        return proto.PluginInfo(type="DRAPlugin", name=DRIVER, supported_versions=services).SerializeToString()

    async def _notify_registration(self, request: bytes, context: Context) -> bytes:
        status = proto.RegistrationStatus.FromString(request)
        if status.registered:
            self._backend.record_registration(refusal=None)
        else:
            self._backend.record_registration(refusal=status.error or "it gives no reason")
        return b""

    async def _watch_health(self, request: bytes, context: Context) -> AsyncIterator[bytes]:
        changed = asyncio.Event()
        self._streams.add(changed)
        try:
            while True:
                changed.clear()
                report = proto.HealthReport()
                for name, healthy in self._healthy.items():
                    device = proto.DeviceName(pool=self._pool, name=name)
                    report.devices.add(device=device, health=proto.HEALTHY if healthy else proto.UNHEALTHY)
                yield report.SerializeToString()
                repeat_after = _HEALTH_REPORT_SECONDS if self._healthy else None
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), repeat_after)
        finally:
            self._streams.discard(changed)

    async def _prepare(self, request: bytes, context: Context) -> bytes:
        claims = proto.Claims.FromString(request).claims
        preparations = [self._prepare_claim(claim) for claim in claims]
        outcomes = await asyncio.gather(*preparations)
        by_uid = {claim.uid: outcome for claim, outcome in zip(claims, outcomes, strict=True)}
        return proto.PrepareResponse(claims=by_uid).SerializeToString()

    async def _prepare_claim(self, claim: proto.Claim) -> proto.Prepared:
        try:
            prepared = await self._backend.prepare(claim.uid)
        except RefusalError as refusal:
            log.warning("not preparing the claim %s/%s: %s", claim.namespace, claim.name, refusal)
            return proto.Prepared(error=str(refusal))
        return proto.Prepared(
            devices=[
                proto.Device(requests=[request], pool=self._pool, name=share.device, cdi_ids=names, share_id=share.id)
                for share, request, names in prepared
            ]
        )

    async def _unprepare(self, request: bytes, context: Context) -> bytes:
        uids = [claim.uid for claim in proto.Claims.FromString(request).claims]
        for uid in uids:
            self._backend.unprepare(uid)
        return proto.UnprepareResponse(claims=dict.fromkeys(uids, proto.Unprepared())).SerializeToString()
