"""devledger as a DRA driver of the kubelet: the protocol alone. What to answer is the backend's business."""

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
_HEALTH_SECONDS = 20  # After 30 the kubelet calls a device's health unknown.


class Backend(Protocol):
    """The kubelet may ask either question again, and does after each of its restarts."""

    async def prepare(self, claim_uid: str) -> Sequence[PreparedDevice]: ...
    def unprepare(self, claim_uid: str) -> None: ...
    def registered(self, refusal: str | None) -> None: ...


class DraPlugin:
    """The kubelet finds the socket by itself, and comes back to it after a restart."""

    def __init__(self, kubelet_root: Path, pool: str, backend: Backend) -> None:
        # The kubelet goes on dialling the socket of an agent that was killed. If such a call reached this one, it
        # would register the driver, drop it a second later, and fail the pods that came just then. So the name is new.
        self.socket = kubelet_root / "plugins_registry" / f"{DRIVER}-{secrets.token_hex(3)}.sock"
        self._pool = pool
        self._backend = backend
        self._healthy: Mapping[str, bool] = {}
        self._streams: set[asyncio.Event] = set()

    def report(self, healthy: Mapping[str, bool]) -> None:
        """By device. The kubelet shows it in the status of the device's pods."""
        if healthy != self._healthy:
            self._healthy = healthy
            for stream in self._streams:
                stream.set()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        server = grpc.aio.server(handlers=self._handlers(), options=[("grpc.so_reuseport", 0)])
        self.socket.parent.stat()  # Where it is missing, this says so better than gRPC does.
        with channel.address(self.socket) as address:
            server.add_insecure_port(address)
            await server.start()
            try:
                yield
            finally:
                await server.stop(0.2)
                self.remove_sockets()

    def remove_sockets(self) -> None:
        """Those of earlier agents too."""
        with suppress(OSError):
            for socket in self.socket.parent.iterdir():
                if _OWN_SOCKET.fullmatch(socket.name):
                    socket.unlink()

    def _handlers(self) -> list[grpc.GenericRpcHandler]:
        unary, service = grpc.unary_unary_rpc_method_handler, grpc.method_handlers_generic_handler
        return [
            service(
                "pluginregistration.Registration",
                {"GetInfo": unary(self._get_info), "NotifyRegistrationStatus": unary(self._notify)},
            ),
            service(
                "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin",
                {"NodePrepareResources": unary(self._prepare), "NodeUnprepareResources": unary(self._unprepare)},
            ),
            service(
                "v1alpha1.DRAResourceHealth",
                {"NodeWatchResources": grpc.unary_stream_rpc_method_handler(self._watch_health)},
            ),
        ]

    async def _get_info(self, request: bytes, context: Context) -> bytes:
        return proto.PluginInfo(type="DRAPlugin", name=DRIVER, supported_versions=["v1.DRAPlugin"]).SerializeToString()

    async def _notify(self, request: bytes, context: Context) -> bytes:
        status = proto.RegistrationStatus.FromString(request)
        self._backend.registered(None if status.registered else status.error or "it gives no reason")
        return b""

    async def _watch_health(self, request: bytes, context: Context) -> AsyncIterator[bytes]:
        self._streams.add(changed := asyncio.Event())
        try:
            while True:
                changed.clear()
                report = proto.HealthReport()
                for name, healthy in self._healthy.items():
                    device = proto.DeviceName(pool=self._pool, name=name)
                    report.devices.add(device=device, health=proto.HEALTHY if healthy else proto.UNHEALTHY)
                yield report.SerializeToString()
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), _HEALTH_SECONDS if self._healthy else None)
        finally:
            self._streams.discard(changed)

    async def _prepare(self, request: bytes, context: Context) -> bytes:
        claims = proto.Claims.FromString(request).claims
        outcomes = await asyncio.gather(*map(self._prepare_one, claims))
        by_uid = {claim.uid: outcome for claim, outcome in zip(claims, outcomes, strict=True)}
        return proto.PrepareResponse(claims=by_uid).SerializeToString()

    async def _prepare_one(self, claim: proto.Claim) -> proto.Prepared:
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
