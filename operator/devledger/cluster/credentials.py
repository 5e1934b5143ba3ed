"""Where the API server is and how to be known to it: a pod's service account, or a kubeconfig."""

import os
import ssl
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass

from devledger.api.errors import InputError

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TOKEN_SECONDS = 60


@dataclass(frozen=True)
class Endpoint:
    server: str
    tls: ssl.SSLContext
    authorization: str | None = None
    server_name: str | None = None
    proxy: str | None = None
    namespace: str = "default"


class Credentials:
    """Reads the token again each minute, since a pod's is rotated and an exec plugin's expires."""

    def __init__(self, load: Callable[[], Awaitable[Endpoint]], endpoint: Endpoint) -> None:
        self._load = load
        self.endpoint = endpoint
        self._read_at = time.monotonic()

    async def authorization(self) -> str | None:
        if self.endpoint.authorization and time.monotonic() - self._read_at > _TOKEN_SECONDS:
            self._read_at = time.monotonic()
            try:
                self.endpoint = await self._load()
            except InputError as error:
                raise OSError(str(error)) from error
        return self.endpoint.authorization


async def find(kubeconfig: str | Path | None, context: str | None) -> Credentials:
    """In kubectl's order: the flag, $KUBECONFIG, ~/.kube/config, then the pod's service account."""
    files = str(kubeconfig or os.environ.get("KUBECONFIG") or "")
    at_home = os.path.expanduser("~/.kube/config")  # noqa: ASYNC240
    in_pod = not files and "KUBERNETES_SERVICE_HOST" in os.environ and not os.path.exists(at_home)  # noqa: ASYNC240

    async def load() -> Endpoint:
        return _from_service_account() if in_pod else await _from_kubeconfig(files or at_home, context)

    return Credentials(load, await load())


def _from_service_account() -> Endpoint:
    # Not left to the `kubernetes` package, whose import alone would be a quarter of the agent's memory.
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    try:
        return Endpoint(
            server=f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
            tls=ssl.create_default_context(cafile=_SERVICE_ACCOUNT / "ca.crt"),
            authorization=f"Bearer {(_SERVICE_ACCOUNT / 'token').read_text().strip()}",
        )
    except OSError as error:
        raise InputError(f"{_SERVICE_ACCOUNT}: cannot read the pod's service account: {error}") from None


async def _from_kubeconfig(files: str, context: str | None) -> Endpoint:
    from kubernetes.aio import client, config

    if not any(os.path.isfile(file) for file in files.split(os.pathsep)):  # noqa: ASYNC240
        raise InputError(f"{files}: no such kubeconfig; name one with --kubeconfig or $KUBECONFIG")
    settings = client.Configuration()
    try:
        loader = await config.load_kube_config(files, context, settings, persist_config=False)
        tls = client.rest.RESTClientObject(settings).ssl_context
        authorization = await settings.get_api_key_with_prefix("BearerToken")
    except Exception as error:  # The loader lets through whatever a malformed file makes it stumble on.
        raise InputError(f"{files}: not a usable kubeconfig: {' '.join(str(error).split())}") from None
    address = urlsplit(settings.host)
    proxy = None if proxy_bypass(address.netloc) else getproxies_environment().get(address.scheme)
    return Endpoint(
        server=settings.host.rstrip("/"),
        tls=tls,
        authorization=authorization,
        server_name=settings.tls_server_name,
        proxy=settings.proxy or proxy,
        namespace=loader.current_context["context"].get("namespace") or "default",
    )
