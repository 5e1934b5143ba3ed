"""The certificates, keys and kubeconfigs of one sandbox."""

import base64
import ipaddress
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from devledger.sandbox.options import CLUSTER_ADDRESS

FRONT_PROXY = "devledger-sandbox-front-proxy"
"""The name in the certificate with which the API server calls an aggregated API."""


_AUTHORITY_KEY_USAGE = x509.KeyUsage(
    digital_signature=True,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


def _build_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"devledger-sandbox-{common_name}")])


def _write_new_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    key_format = serialization.PrivateFormat.TraditionalOpenSSL
    path.write_bytes(key.private_bytes(serialization.Encoding.PEM, key_format, serialization.NoEncryption()))
    return key


def write_pki(folder: Path) -> None:
    """Writes the key that signs ServiceAccount tokens, and the API server's certificates with their authorities."""
    folder.mkdir(mode=0o700)
    _write_new_key(folder / "service-accounts.key")
    hosts = [
        x509.IPAddress(ipaddress.ip_address("127.0.0.1")),
        x509.IPAddress(ipaddress.ip_address(CLUSTER_ADDRESS)),
        x509.DNSName("localhost"),
        x509.DNSName("kubernetes.default.svc"),
    ]
    serving = [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), x509.SubjectAlternativeName(hosts)]
    client = [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])]
    _write_authority(folder, "ca", {"serving": serving, "kubelet-client": client})
    _write_authority(folder, "front-proxy-ca", {"front-proxy": client})


def _write_authority(folder: Path, authority: str, issued: Mapping[str, Sequence[x509.ExtensionType]]) -> None:
    """Writes a self-signed authority, and a key and a certificate with the given extensions for each of `issued`."""
    authority_key = _write_new_key(folder / f"{authority}.key")
    now = datetime.now(UTC)

    def write_certificate(name: str, key: ec.EllipticCurvePublicKey, extensions: Sequence[x509.ExtensionType]) -> None:
        builder = (
            x509.CertificateBuilder()
            .issuer_name(_build_name(authority))
            .subject_name(_build_name(name))
            .public_key(key)
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(hours=1))
            .not_valid_after(now + timedelta(days=365))
            .add_extension(x509.BasicConstraints(ca=name == authority, path_length=None), critical=True)
        )
        key_identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
        ]
        for extension in (*key_identifiers, *extensions):
            builder = builder.add_extension(extension, critical=False)
        certificate = builder.sign(authority_key, hashes.SHA256())
        (folder / f"{name}.crt").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))

    write_certificate(authority, authority_key.public_key(), [_AUTHORITY_KEY_USAGE])
    for name, extensions in issued.items():
        key = _write_new_key(folder / f"{name}.key")
        write_certificate(name, key.public_key(), extensions)


def write_kubeconfig(path: Path, server: str, authority: Path, token: str) -> Path:
    cluster = {"server": server, "certificate-authority-data": base64.b64encode(authority.read_bytes()).decode()}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "sandbox",
        "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
        "clusters": [{"name": "sandbox", "cluster": cluster}],
        "users": [{"name": "sandbox", "user": {"token": token}}],
    }
    path.parent.mkdir(exist_ok=True)
    path.touch(mode=0o600)
    path.write_text(yaml.safe_dump(config))
    return path


def read_token(kubeconfig: Path) -> str:
    """Returns the token in a file that `write_kubeconfig` wrote."""
    return str(yaml.safe_load(kubeconfig.read_text())["users"][0]["user"]["token"])
