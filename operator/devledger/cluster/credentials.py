"""Finds the API server and the credentials for it, in a kubeconfig or in a pod's service account.

Tokens and certificates are rotated while a process runs. `Credentials` therefore reads its files again each minute and
after a 401, and logs in again when what a plugin or an auth provider issued has expired.
"""

import asyncio
import base64
import functools
import logging
import os
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from devledger.api.errors import InputError, find_first_error
from devledger.cluster import kubeconfig, logins, proxies, tls
from devledger.cluster.kubeconfig import Access, User
from devledger.cluster.logins import IssuedCredential

log = logging.getLogger(__name__)

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
REREAD_SECONDS = 60


@dataclass(frozen=True)
class Endpoint:
    """Where the API server is. Unlike the credentials, this stays the same for the life of a process."""

    server: str
    server_name: str | None
    """The name that the server's certificate must have, if that is not the host in `server`."""
    proxy: str | None
    namespace: str


@dataclass(frozen=True)
class RequestAuth:
    """What authenticates one request: a TLS context with any client certificate, and headers with any token."""

    tls: ssl.SSLContext
    headers: tuple[tuple[str, str], ...]


class Credentials:
    """The current credentials for one cluster."""

    def __init__(self, access: Access, proxy: str | None, reread: Callable[[], Access]) -> None:
        """`reread` reads `access` from its files again."""
        self.endpoint = Endpoint(access.cluster.server, access.cluster.tls_server_name, proxy, access.namespace)
        self._access = access
        self._reread = reread
        self._reread_at = time.monotonic() + REREAD_SECONDS
        self._issued: IssuedCredential | None = None
        """The result of the last login, or None if a login is due."""
        self._login_lock = asyncio.Lock()
        # Connections are pooled by TLS context, so unchanged certificates must give the same context object again.
        self._get_tls_context = functools.lru_cache(maxsize=2)(tls.build_context)
        self._auth = self._build_auth(access, IssuedCredential())

    async def current_auth(self) -> RequestAuth:
        """Returns what to send with a request. It raises InputError if a login fails, and the next call tries again."""
        async with self._login_lock:
            if time.monotonic() >= self._reread_at:
                self._reload_files()
            if self._issued is None or self._issued.is_expired:
                if self._access.user.auth_provider:
                    # A provider's tokens are in the kubeconfig, where kubectl may have renewed them already.
                    self._reload_files()
                issued = await _log_in(self._access)
                self._auth = self._build_auth(self._access, issued)
                self._issued = issued
            return self._auth

    def mark_rejected(self, auth: RequestAuth) -> None:
        """Records that the server answered 401. However many requests report the same `auth`, it is renewed once."""
        if auth is self._auth:
            self._issued = None
            self._reread_at = 0

    def _reload_files(self) -> None:
        """Takes up changed files, unless they are unusable, as when a new certificate's key is not written yet."""
        self._reread_at = time.monotonic() + REREAD_SECONDS
        try:
            access = self._reread()
            if access.cluster.server != self.endpoint.server:
                raise InputError(f"{access.origin} now names another server, which takes a restart")
            if access != self._access:
                self._build_auth(access, IssuedCredential())  # This only checks that the new files are usable.
                self._access = access
                self._issued = None
        except InputError as error:
            log.warning("keeping the credentials that were read before: %s", error)

    def _build_auth(self, access: Access, issued: IssuedCredential) -> RequestAuth:
        cluster, user = access.cluster, access.user
        headers = user.impersonation_headers()
        authorization = _build_authorization_header(user, issued)
        if authorization:
            headers.append(("Authorization", authorization))

        if issued.client_certificate_data:
            certificate = issued.client_certificate_data.encode()
            key = (issued.client_key_data or "").encode()
        else:
            certificate = user.client_certificate_data or user.client_certificate
            key = user.client_key_data or user.client_key
        verify = not cluster.insecure_skip_tls_verify
        try:
            context = self._get_tls_context(cluster.authority, certificate, key, verify=verify)
        except InputError as error:
            raise InputError(f"{access.origin}: {error}") from None
        return RequestAuth(context, tuple(headers))


def _build_authorization_header(user: User, issued: IssuedCredential) -> str | None:
    token = issued.token or user.token_file or user.token
    if token:
        return f"Bearer {token}"
    if user.username:
        encoded = base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
        return f"Basic {encoded}"
    return None


async def _log_in(access: Access) -> IssuedCredential:
    """Runs the user's auth provider or exec plugin. The result is empty for a user who needs neither."""
    user = access.user
    if user.auth_provider:
        return await logins.ask_auth_provider(user.auth_provider, access.origin)
    has_static_token = bool(user.token or user.token_file)
    if user.exec and not has_static_token:
        return await logins.run_exec_plugin(user.exec, access.cluster)
    return IssuedCredential()


def find(file: str | Path | None, context: str | None) -> Credentials:
    """Looks in kubectl's order: the given file, $KUBECONFIG, ~/.kube/config, and then the pod's service account."""
    named_files = str(file or os.environ.get("KUBECONFIG") or "")
    default_file = os.path.expanduser("~/.kube/config")
    uses_kubeconfig = named_files or context or os.path.exists(default_file)
    if not uses_kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
        return Credentials(_read_service_account(), proxy=None, reread=_read_service_account)

    files = named_files or default_file
    access = kubeconfig.read(files, context)
    proxy = proxies.choose(access.cluster.server, access.cluster.proxy_url, os.environ)
    # Later reads name the context, so that `kubectl config use-context` cannot bring another cluster's token here.
    return Credentials(access, proxy, reread=lambda: kubeconfig.read(files, access.context))


def _read_service_account() -> Access:
    """Describes the pod's service account as a kubeconfig would."""
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    if ":" in host:  # An IPv6 address needs brackets in a URL.
        host = f"[{host}]"
    cluster = {"server": f"https://{host}:{port}", "certificate-authority": SERVICE_ACCOUNT / "ca.crt"}
    user = {"tokenFile": SERVICE_ACCOUNT / "token"}
    try:
        return Access.model_validate({"origin": str(SERVICE_ACCOUNT), "cluster": cluster, "user": user})
    except ValidationError as error:
        _, problem = find_first_error(error)
        raise InputError(f"cannot read the pod's service account: {problem}") from None
