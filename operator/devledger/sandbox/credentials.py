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


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"devledger-sandbox-{common_name}")])


def _new_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    form = serialization.PrivateFormat.TraditionalOpenSSL
    path.write_bytes(key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()))
    return key


def write_pki(folder: Path) -> None:
    """Writes the token key, and the API server's certificates with their authorities."""
    folder.mkdir(mode=0o700)
    _new_key(folder / "service-accounts.key")
    hosts = [
        *(x509.IPAddress(ipaddress.ip_address(address)) for address in ("127.0.0.1", CLUSTER_ADDRESS)),
        *(x509.DNSName(name) for name in ("localhost", "kubernetes.default.svc")),
    ]
    serving = [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), x509.SubjectAlternativeName(hosts)]
    client = [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])]
    _write_authority(folder, "ca", {"serving": serving, "kubelet-client": client})
    _write_authority(folder, "front-proxy-ca", {"front-proxy": client})


def _write_authority(folder: Path, authority: str, issued: Mapping[str, Sequence[x509.ExtensionType]]) -> None:
    signer = _new_key(folder / f"{authority}.key")
    signs_certificates = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
    now = datetime.now(UTC)
    for name, own in {authority: [signs_certificates], **issued}.items():
        public = (signer if name == authority else _new_key(folder / f"{name}.key")).public_key()
        builder = (
            x509.CertificateBuilder(_name(authority), _name(name), public, x509.random_serial_number())
            .not_valid_before(now - timedelta(hours=1))
            .not_valid_after(now + timedelta(days=365))
            .add_extension(x509.BasicConstraints(ca=name == authority, path_length=None), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
        )
        for extension in own:
            builder = builder.add_extension(extension, critical=False)
        certificate = builder.sign(signer, hashes.SHA256())
        (folder / f"{name}.crt").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))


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
    return str(yaml.safe_load(kubeconfig.read_text())["users"][0]["user"]["token"])
