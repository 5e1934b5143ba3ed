"""The port at which the API server calls. `run` ends when it is cancelled.

The API server has checked RBAC by then, and the archive checks none. So it takes no other caller.
"""

import logging
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus

import orjson
from aiohttp import web

from devledger.api.errors import InputError
from devledger.api.model import Json
from devledger.archive import wire
from devledger.cluster.certificate import Certificate
from devledger.cluster.client import Client
from devledger.cluster.kinds import Kind
from devledger.cluster.watch import Cache, Watch
from devledger.runtime import process
from devledger.runtime.settings import split_address

log = logging.getLogger(__name__)

_CONFIG_MAPS = Kind("v1", "ConfigMap", "configmaps")
_NAMESPACE, _NAME = "kube-system", "extension-apiserver-authentication"


@dataclass(frozen=True)
class FrontProxy:
    """How the API server proves that it is the caller."""

    authorities: str
    names: frozenset[str]
    """Without any, every certificate of those authorities will do, as in the API server itself."""

    @classmethod
    def of(cls, config_map: Json) -> "FrontProxy":
        data = config_map.get("data", {})
        names = orjson.loads(data.get("requestheader-allowed-names") or "null") or ()
        return cls(data.get("requestheader-client-ca-file", ""), frozenset(names))

    def admits(self, peer: Json | None) -> bool:
        """`peer` is a certificate that TLS has verified."""
        if not peer:
            return False
        name = dict(pair for part in peer.get("subject", ()) for pair in part).get("commonName")
        return not self.names or name in self.names


class FrontDoor:
    def __init__(
        self,
        client: Client,
        certificate: Certificate,
        answer: Callable[[web.BaseRequest], Awaitable[web.Response]],
        silence: float,
    ) -> None:
        self.closed: str | None = f"its certificate, or {_NAMESPACE}/{_NAME}, is not read yet"
        """Why it does not listen."""
        self._certificate = certificate
        self._answer = answer
        self._outdated = certificate.loaded
        self._trusted = Cache(FrontProxy.of, lambda *_: self._outdated.set())
        fields = f"metadata.name={_NAME}"
        self.watch = Watch(client, _CONFIG_MAPS, self._trusted, silence=silence, namespace=_NAMESPACE, fields=fields)

    async def run(self, address: str) -> None:
        """OpenSSL cannot forget an authority, so each change brings a new listener, and ends the old connections."""
        await self.watch.synced.wait()
        while True:
            await process.wait_and_clear(self._outdated, None)
            proxy = self._trusted.items.get(f"{_NAMESPACE}/{_NAME}")
            if not (proxy and proxy.authorities):
                self.closed = (
                    f"{_NAMESPACE}/{_NAME} names no front proxy; give the API server its --requestheader flags"
                )
                log.error("cannot serve: %s", self.closed)
            elif self._certificate.serving:
                await self._listen(address, proxy)

    async def _listen(self, address: str, proxy: FrontProxy) -> None:
        async def guarded(request: web.BaseRequest) -> web.Response:
            if proxy.admits(request.get_extra_info("peercert")):
                return await self._answer(request)
            return wire.failure(HTTPStatus.UNAUTHORIZED, "the archive answers only through the API server")

        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self._certificate.certificate_file, self._certificate.key_file)
        tls.load_verify_locations(cadata=proxy.authorities)
        tls.verify_mode = ssl.CERT_REQUIRED
        tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The authority need not be a root.
        server = web.Server(guarded, access_log=None, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, *split_address(address), ssl_context=tls).start()
            self.closed = None
            await self._outdated.wait()
        except OSError as error:
            raise InputError(f"--api-listen {address}: {error.strerror}") from None
        finally:
            await runner.cleanup()
