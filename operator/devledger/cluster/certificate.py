"""A certificate for calls from the API server: self-signed, shared through a Secret, and renewed before it expires.

`run` ends when it is cancelled.
"""

import asyncio
import base64
import logging
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from devledger.api import archive, names
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.kinds import API_SERVICES, SECRETS, WEBHOOKS, Kind
from devledger.cluster.patches import difference
from devledger.cluster.retry import until_done

log = logging.getLogger(__name__)

_CHECK_SECONDS = 10  # A re-applied configuration may have lost its caBundle, and calls fail until it is back.
_CLOCK_SKEW = timedelta(hours=1)


@dataclass(frozen=True)
class Callee:
    """A Service that the API server calls, and the object whose caBundle tells it whom to trust there."""

    service: str
    secret: str
    kind: Kind
    name: str
    trusting: Callable[[Json, str], Json]
    """The part of that object which holds caBundle, with this one."""


def _webhooks(configuration: Json, bundle: str) -> Json:
    hooks = configuration.get("webhooks", [])
    trusting = [hook | {"clientConfig": hook["clientConfig"] | {"caBundle": bundle}} for hook in hooks]
    return {"webhooks": trusting} if hooks else {}


def _api_service(service: Json, bundle: str) -> Json:
    return {"spec": service["spec"] | {"caBundle": bundle}}


WEBHOOK = Callee(names.WEBHOOK_SERVICE, names.WEBHOOK_SECRET, WEBHOOKS, names.WEBHOOK_CONFIGURATION, _webhooks)
ARCHIVE = Callee(archive.NAME, archive.SECRET, API_SERVICES, archive.API_SERVICE, _api_service)


@dataclass(frozen=True)
class KeyPair:
    certificate: x509.Certificate
    key: bytes
    trusted: bytes
    """This certificate and the one before it, which another replica may still be serving."""

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(pem.Encoding.PEM)

    def is_good(self, host: str, now: datetime) -> bool:
        start, end = self.certificate.not_valid_before_utc + _CLOCK_SKEW, self.certificate.not_valid_after_utc
        hosts = self.certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return host in hosts.get_values_for_type(x509.DNSName) and now < start + (end - start) * 2 / 3


def issue(host: str, now: datetime, lifetime: timedelta, before: KeyPair | None) -> KeyPair:
    key = ec.generate_private_key(ec.SECP256R1())
    serial = x509.random_serial_number()
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"{host.partition('.')[0]} {serial:x}")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), serial, now - _CLOCK_SKEW, now + lifetime)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    trusted = certificate.public_bytes(pem.Encoding.PEM) + (before.certificate_pem if before else b"")
    return KeyPair(certificate, private, trusted)


def _read(secret: Json | None) -> KeyPair | None:
    try:
        data = {name: base64.b64decode(value) for name, value in (secret or {})["data"].items()}
        pair = KeyPair(x509.load_pem_x509_certificate(data["tls.crt"]), data["tls.key"], data["ca.crt"])
        pair.certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        matches = pem.load_pem_private_key(pair.key, None).public_key() == pair.certificate.public_key()
    except (KeyError, ValueError, TypeError, x509.ExtensionNotFound):
        return None
    return pair if matches else None


def _encoded(content: bytes) -> str:
    return base64.b64encode(content).decode()


class Certificate:
    def __init__(self, client: Client, callee: Callee, namespace: str, lifetime: float, directory: Path) -> None:
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.certificate_file, self.key_file = directory / "tls.crt", directory / "tls.key"
        self.serving: KeyPair | None = None
        self.loaded = asyncio.Event()
        self._client = client
        self._callee = callee
        self._namespace = namespace
        self._lifetime = lifetime

    async def run(self) -> None:
        while True:
            await until_done(f"keeping the certificate of {self._callee.service}")(self._reconcile)
            await asyncio.sleep(min(_CHECK_SECONDS, self._lifetime / 12))

    async def _reconcile(self) -> None:
        # Read first, so that its version guards against writing a bundle that the Secret has since replaced.
        stored = await self._client.get(self._callee.kind, self._callee.name)
        pair = await self._current_pair()
        wanted = self._callee.trusting(stored, _encoded(pair.trusted)) if stored else {}
        patch = difference(stored, stored | wanted) if stored else {}
        if stored and patch:
            version = {"resourceVersion": stored["metadata"]["resourceVersion"]}
            await self._client.patch(self._callee.kind, self._callee.name, patch | {"metadata": version})
        # The old one is served for one more round, until every API server has the new bundle.
        if pair != self.serving and (not patch or self.serving is None):
            self.certificate_file.write_bytes(pair.certificate_pem)
            self.key_file.write_bytes(pair.key)
            self.context.load_cert_chain(self.certificate_file, self.key_file)
            self.serving = pair
            self.loaded.set()

    async def _current_pair(self) -> KeyPair:
        host, now = f"{self._callee.service}.{self._namespace}.svc", datetime.now(UTC)
        secret = await self._client.get(SECRETS, self._callee.secret, self._namespace)
        before = _read(secret)
        if before and before.is_good(host, now):
            return before
        pair = issue(host, now, timedelta(seconds=self._lifetime), before or self.serving)
        files = {"tls.crt": pair.certificate_pem, "tls.key": pair.key, "ca.crt": pair.trusted}
        new = {"metadata": {"name": self._callee.secret, "namespace": self._namespace}, "type": "kubernetes.io/tls"}
        body = (secret or new) | {"data": {name: _encoded(content) for name, content in files.items()}}
        await (self._client.replace if secret else self._client.create)(SECRETS, body)
        log.info("made a certificate for %s that is valid until %s", host, pair.certificate.not_valid_after_utc)
        return pair
