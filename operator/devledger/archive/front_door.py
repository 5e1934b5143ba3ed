"""The TLS listener to which the API server forwards requests for the aggregated API.

The API server has checked RBAC before it forwards a request, and the archive checks none. So the archive must accept
no other caller. The API server identifies itself with its front-proxy client certificate, and publishes that
certificate's CA and allowed names in a ConfigMap, which the archive watches.

OpenSSL cannot remove a CA from a context. So each change of that ConfigMap, or of the archive's own certificate, starts
a new listener and ends the old connections.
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

CONFIG_MAPS = Kind("v1", "ConfigMap", "configmaps")
_CONFIG_MAP_NAMESPACE = "kube-system"
_CONFIG_MAP_NAME = "extension-apiserver-authentication"
_CONFIG_MAP_KEY = f"{_CONFIG_MAP_NAMESPACE}/{_CONFIG_MAP_NAME}"
# The API server accepts a mebibyte of headers, and forwards each of the user's groups in a header of its own.
# Only a caller with a certificate from the front proxy's CA gets far enough to send any.
_LONGEST_HEADER_BYTES = 2**21
_MOST_HEADERS = 2**18


@dataclass(frozen=True)
class FrontProxy:
    """The client certificates by which the API server proves that it is the caller."""

    ca_bundle: str
    allowed_names: frozenset[str]
    """If this is empty, any certificate from those CAs is accepted, as it is by the API server itself."""

    @classmethod
    def from_config_map(cls, config_map: Json) -> "FrontProxy":
        data = config_map.get("data", {})
        names_json = data.get("requestheader-allowed-names") or "null"
        allowed_names = orjson.loads(names_json) or ()
        return cls(data.get("requestheader-client-ca-file", ""), frozenset(allowed_names))

    def admits(self, peer_certificate: Json | None) -> bool:
        """Checks the name in a client certificate. TLS must have verified its signature already."""
        if not peer_certificate:
            return False
        return not self.allowed_names or _common_name_of(peer_certificate) in self.allowed_names


def _common_name_of(certificate: Json) -> str | None:
    """Reads a certificate in the form of `SSLSocket.getpeercert`. Of several common names, the last one counts."""
    subject: dict[str, str] = {}
    for attributes in certificate.get("subject", ()):
        subject.update(attributes)
    return subject.get("commonName")


class FrontDoor:
    """Its owner starts `run` and `watch.run` as tasks, and ends them by cancelling those tasks."""

    def __init__(
        self,
        client: Client,
        certificate: Certificate,
        handle: Callable[[web.BaseRequest], Awaitable[web.Response]],
        idle_timeout: float,
    ) -> None:
        self.why_closed: str | None = f"its certificate, or {_CONFIG_MAP_KEY}, is not read yet"
        """Why the archive does not listen, for the readiness probe. It is None while the archive does."""
        self._certificate = certificate
        self._handle = handle
        # One event stands for both causes of a restart: the certificate sets it at each renewal, and the cache below.
        self._restart_needed = certificate.loaded
        self._front_proxies = Cache(FrontProxy.from_config_map, lambda *_: self._restart_needed.set())
        self.watch = Watch(
            client,
            CONFIG_MAPS,
            self._front_proxies,
            idle_timeout=idle_timeout,
            namespace=_CONFIG_MAP_NAMESPACE,
            fields=f"metadata.name={_CONFIG_MAP_NAME}",
        )

    async def run(self, address: str) -> None:
        await self.watch.synced.wait()
        while True:
            await process.wait_and_clear(self._restart_needed, None)
            proxy = self._front_proxies.items.get(_CONFIG_MAP_KEY)
            if proxy is None or not proxy.ca_bundle:
                self.why_closed = (
                    f"{_CONFIG_MAP_KEY} names no front proxy; give the API server its --requestheader flags"
                )
                log.error("cannot serve: %s", self.why_closed)
            elif self._certificate.serving:
                await self._listen_until_restart(address, proxy)

    async def _listen_until_restart(self, address: str, proxy: FrontProxy) -> None:
        async def handle_if_admitted(request: web.BaseRequest) -> web.Response:
            if proxy.admits(request.get_extra_info("peercert")):
                return await self._handle(request)
            return wire.build_failure(HTTPStatus.UNAUTHORIZED, "the archive answers only through the API server")

        tls_context = self._build_tls_context(proxy)
        server = web.Server(
            handle_if_admitted,
            access_log=None,
            handler_cancellation=True,
            max_headers=_MOST_HEADERS,
            max_line_size=_LONGEST_HEADER_BYTES,
            max_field_size=_LONGEST_HEADER_BYTES,
        )
        runner = web.ServerRunner(server, shutdown_timeout=1)
        await runner.setup()
        try:
            host, port = split_address(address)
            await web.TCPSite(runner, host, port, ssl_context=tls_context).start()
            self.why_closed = None
            await self._restart_needed.wait()
        except OSError as error:
            raise InputError(f"--api-listen {address}: {error.strerror}") from None
        finally:
            await runner.cleanup()

    def _build_tls_context(self, proxy: FrontProxy) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._certificate.certificate_file, self._certificate.key_file)
        context.load_verify_locations(cadata=proxy.ca_bundle)
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The front proxy's CA may be an intermediate one.
        return context
