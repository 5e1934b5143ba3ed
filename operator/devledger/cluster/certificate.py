"""Keeps the serving certificate of a Service that the API server calls: the webhook or the archive.

The certificate is self-signed, and the replicas share it through a Secret. Each replica checks it regularly. The first
to find two thirds of its lifetime gone writes a new one. The API server learns what to trust from the `caBundle` of a
MutatingWebhookConfiguration or an APIService. That bundle holds the new certificate and the previous one, so calls keep
working while the replicas change over.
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
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from devledger.api import archive, names
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.kinds import API_SERVICES, SECRETS, WEBHOOKS, Kind
from devledger.cluster.patches import compute_merge_patch
from devledger.cluster.retry import retry_until_done

log = logging.getLogger(__name__)

_CHECK_SECONDS = 10  # A re-applied configuration may have lost its caBundle, and calls fail until it is back.
_CLOCK_SKEW = timedelta(hours=1)  # A certificate is backdated by this, for an API server whose clock is behind.


@dataclass(frozen=True)
class CalledService:
    """A Service that the API server calls, and the object whose caBundle tells the API server what to trust there."""

    service: str
    secret: str
    bundle_kind: Kind
    bundle_name: str
    with_bundle: Callable[[Json, str], Json]
    """Takes that object and a caBundle. Returns the top-level fields that hold the caBundle, with the given one set."""


def _webhooks_with_bundle(configuration: Json, bundle: str) -> Json:
    webhooks = []
    for webhook in configuration.get("webhooks", []):
        client_config = webhook["clientConfig"] | {"caBundle": bundle}
        webhooks.append(webhook | {"clientConfig": client_config})
    return {"webhooks": webhooks} if webhooks else {}


def _api_service_with_bundle(api_service: Json, bundle: str) -> Json:
    return {"spec": api_service["spec"] | {"caBundle": bundle}}


WEBHOOK = CalledService(
    service=names.WEBHOOK_SERVICE,
    secret=names.WEBHOOK_SECRET,
    bundle_kind=WEBHOOKS,
    bundle_name=names.WEBHOOK_CONFIGURATION,
    with_bundle=_webhooks_with_bundle,
)
ARCHIVE = CalledService(
    service=archive.NAME,
    secret=archive.SECRET,
    bundle_kind=API_SERVICES,
    bundle_name=archive.API_SERVICE,
    with_bundle=_api_service_with_bundle,
)


@dataclass(frozen=True)
class KeyPair:
    certificate: x509.Certificate
    key: bytes
    ca_bundle: bytes
    """The caBundle: this certificate and the previous one, which another replica may still be serving."""

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    def is_fresh_for(self, host: str, now: datetime) -> bool:
        """Tells whether the certificate is for this host, and has more than a third of its lifetime left."""
        if now < self.certificate.not_valid_before_utc:  # It was issued while a clock was ahead.
            return False
        issued_at = self.certificate.not_valid_before_utc + _CLOCK_SKEW
        lifetime = self.certificate.not_valid_after_utc - issued_at
        renew_at = issued_at + lifetime * 2 / 3
        alternative_names = self.certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return host in alternative_names.get_values_for_type(x509.DNSName) and now < renew_at


def issue(host: str, now: datetime, lifetime: timedelta, before: KeyPair | None) -> KeyPair:
    """Makes a self-signed certificate for `host`. `before` is the pair that it replaces, which stays trusted."""
    key = ec.generate_private_key(ec.SECP256R1())
    serial = x509.random_serial_number()
    service, _, _ = host.partition(".")
    # The serial number makes the subject unique, so that a verifier can tell the two certificates of a bundle apart.
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"{service} {serial:x}")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(serial)
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + lifetime)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    key_pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    trusted = certificate.public_bytes(serialization.Encoding.PEM)
    if before:
        trusted += before.certificate_pem
    return KeyPair(certificate, key_pem, trusted)


def _parse_secret(secret: Json | None) -> KeyPair | None:
    """Returns the pair in a Secret, or None if the Secret is missing or holds no usable pair."""
    if secret is None:
        return None
    try:
        files = {name: base64.b64decode(value) for name, value in secret["data"].items()}
        pair = KeyPair(x509.load_pem_x509_certificate(files["tls.crt"]), files["tls.key"], files["ca.crt"])
        pair.certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)  # `is_fresh_for` needs it.
        private_key = serialization.load_pem_private_key(pair.key, password=None)
        key_matches = private_key.public_key() == pair.certificate.public_key()
    except (KeyError, ValueError, TypeError, x509.ExtensionNotFound):
        return None
    return pair if key_matches else None


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


class Certificate:
    """One replica's view of the certificate. A renewal goes into the live `context`, so a server needs no restart."""

    def __init__(self, client: Client, callee: CalledService, namespace: str, lifetime: float, directory: Path) -> None:
        """`lifetime` is in seconds. The pair is written to `directory`, since OpenSSL loads it only from files."""
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.certificate_file = directory / "tls.crt"
        self.key_file = directory / "tls.key"
        self.serving: KeyPair | None = None
        """The pair that `context` has."""
        self.loaded = asyncio.Event()
        """Set each time that `context` gets a pair, also at a renewal."""
        self._client = client
        self._callee = callee
        self._namespace = namespace
        self._lifetime = lifetime

    async def run(self) -> None:
        """Keeps the certificate current until the task is cancelled."""
        while True:
            await retry_until_done(f"keeping the certificate of {self._callee.service}")(self._reconcile)
            await asyncio.sleep(min(_CHECK_SECONDS, self._lifetime / 12))

    async def _reconcile(self) -> None:
        # This is read before the Secret. Its resourceVersion then keeps this replica from writing an old bundle over
        # that of a replica that has renewed the Secret in the meantime.
        bundle_object = await self._client.get(self._callee.bundle_kind, self._callee.bundle_name)
        pair = await self._get_or_renew_pair()
        bundle_changed = False
        if bundle_object:
            bundle_changed = await self._update_bundle(bundle_object, pair)
        if bundle_changed and self.serving is not None:
            return  # The old pair is served for one more round, until every API server has seen the new bundle.
        if pair != self.serving:
            self._serve(pair)

    async def _update_bundle(self, bundle_object: Json, pair: KeyPair) -> bool:
        """Makes the API server trust the pair, and returns whether that took a write."""
        wanted_fields = self._callee.with_bundle(bundle_object, _encode_base64(pair.ca_bundle))
        patch = compute_merge_patch(bundle_object, bundle_object | wanted_fields)
        if not patch:
            return False
        patch["metadata"] = {"resourceVersion": bundle_object["metadata"]["resourceVersion"]}
        await self._client.patch(self._callee.bundle_kind, self._callee.bundle_name, patch)
        return True

    def _serve(self, pair: KeyPair) -> None:
        self.certificate_file.write_bytes(pair.certificate_pem)
        self.key_file.write_bytes(pair.key)
        self.context.load_cert_chain(self.certificate_file, self.key_file)
        self.serving = pair
        self.loaded.set()

    async def _get_or_renew_pair(self) -> KeyPair:
        """Returns the Secret's pair, after replacing it if need be. A replica that loses that race gets a conflict."""
        host = f"{self._callee.service}.{self._namespace}.svc"
        now = datetime.now(UTC)
        secret = await self._client.get(SECRETS, self._callee.secret, self._namespace)
        stored_pair = _parse_secret(secret)
        if stored_pair and stored_pair.is_fresh_for(host, now):
            return stored_pair

        pair = issue(host, now, timedelta(seconds=self._lifetime), stored_pair or self.serving)
        files = {"tls.crt": pair.certificate_pem, "tls.key": pair.key, "ca.crt": pair.ca_bundle}
        data = {name: _encode_base64(content) for name, content in files.items()}
        if secret:
            await self._client.replace(SECRETS, secret | {"data": data})
        else:
            metadata = {"name": self._callee.secret, "namespace": self._namespace}
            await self._client.create(SECRETS, {"metadata": metadata, "type": "kubernetes.io/tls", "data": data})
        log.info("made a certificate for %s that is valid until %s", host, pair.certificate.not_valid_after_utc)
        return pair
