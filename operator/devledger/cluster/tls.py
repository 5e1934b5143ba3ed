"""Builds client TLS contexts that accept the same servers as kubectl does."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from devledger.api.errors import InputError


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """Gives a path from which `content` can be read once.

    OpenSSL loads a key only from a path. A pipe keeps the key off the disk, which may also be read-only.
    """
    read_end, write_end = os.pipe()
    with open(read_end, "rb"):
        with open(write_end, "wb", buffering=0) as pipe:
            os.set_blocking(write_end, False)  # Content too large for the pipe then fails to load, and does not hang.
            pipe.write(content)
        yield f"/dev/fd/{read_end}"


def _load_authority(tls: ssl.SSLContext, authority: bytes) -> None:
    try:
        # A bundle may have a byte order mark or comments that are not ASCII, which Python would refuse.
        tls.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
    except (ssl.SSLError, ValueError):
        raise InputError("the certificate authority is not a certificate in PEM form") from None


def _load_client_certificate(tls: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    try:
        with _as_file(certificate) as certificate_file, _as_file(key) as key_file:
            # The empty password keeps OpenSSL from prompting for that of an encrypted key.
            tls.load_cert_chain(certificate_file, key_file, password="")
    except OSError:
        raise InputError("the client certificate and key are not a matching, unencrypted pair in PEM form") from None


def build_context(
    authority: bytes, certificate: bytes = b"", key: bytes = b"", *, verify: bool = True
) -> ssl.SSLContext:
    """Builds a context from PEM data. Without an `authority`, it trusts the system's."""
    # From Python 3.13 on, `create_default_context` demands extensions that many clusters' authorities lack.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The authority need not be a root.
    if not verify:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    elif authority:
        _load_authority(tls, authority)
    else:
        tls.load_default_certs()
    if certificate or key:
        _load_client_certificate(tls, certificate, key)
    return tls
