"""The webhook's certificate: self-signed, shared by the replicas through a Secret, and renewed before it expires.

`run` ends when it is cancelled.
"""

import asyncio
import base64
import logging
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from devledger.api import names
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.kinds import SECRETS, WEBHOOKS
from devledger.cluster.retry import until_done

log = logging.getLogger(__name__)

_CHECK_SECONDS = 10  # A re-applied configuration may have lost its caBundle, and pinned pods fail until it is back.
_CLOCK_SKEW = timedelta(hours=1)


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
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"{names.WEBHOOK_SERVICE} {serial:x}")])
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
    def __init__(self, client: Client, namespace: str, lifetime: float, directory: Path) -> None:
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.certificate_file, self.key_file = directory / "tls.crt", directory / "tls.key"
        self.serving: KeyPair | None = None
        self.loaded = asyncio.Event()
        self._client = client
        self._namespace = namespace
        self._lifetime = lifetime

    async def run(self) -> None:
        while True:
            await until_done("keeping the webhook's certificate")(self._reconcile)
            await asyncio.sleep(min(_CHECK_SECONDS, self._lifetime / 12))

    async def _reconcile(self) -> None:
        # Read first, so that its version guards against writing a bundle that the Secret has since replaced.
        configuration = await self._client.get(WEBHOOKS, names.WEBHOOK_CONFIGURATION)
        pair = await self._current_pair()
        bundle, hooks = _encoded(pair.trusted), (configuration or {}).get("webhooks", [])
        trusted = all(hook["clientConfig"].get("caBundle") == bundle for hook in hooks)
        if configuration and not trusted:
            patch = {
                "metadata": {"resourceVersion": configuration["metadata"]["resourceVersion"]},
                "webhooks": [hook | {"clientConfig": hook["clientConfig"] | {"caBundle": bundle}} for hook in hooks],
            }
            await self._client.patch(WEBHOOKS, names.WEBHOOK_CONFIGURATION, patch)
        # The old one is served for one more round, until every API server has the new bundle.
        if pair != self.serving and (trusted or self.serving is None):
            self.certificate_file.write_bytes(pair.certificate_pem)
            self.key_file.write_bytes(pair.key)
            self.context.load_cert_chain(self.certificate_file, self.key_file)
            self.serving = pair
            self.loaded.set()

    async def _current_pair(self) -> KeyPair:
        host, now = f"{names.WEBHOOK_SERVICE}.{self._namespace}.svc", datetime.now(UTC)
        secret = await self._client.get(SECRETS, names.WEBHOOK_SECRET, self._namespace)
        before = _read(secret)
        if before and before.is_good(host, now):
            return before
        pair = issue(host, now, timedelta(seconds=self._lifetime), before or self.serving)
        files = {"tls.crt": pair.certificate_pem, "tls.key": pair.key, "ca.crt": pair.trusted}
        new = {"metadata": {"name": names.WEBHOOK_SECRET, "namespace": self._namespace}, "type": "kubernetes.io/tls"}
        body = (secret or new) | {"data": {name: _encoded(content) for name, content in files.items()}}
        await (self._client.replace if secret else self._client.create)(SECRETS, body)
        log.info("made a webhook certificate that is valid until %s", pair.certificate.not_valid_after_utc)
        return pair
