"""What a process does before its imports, to start sooner and stay smaller."""

import atexit
import gc
import importlib
import os


def import_aiohttp_without_roots() -> None:
    """It loads the system's certificates, 2 MiB, for a TLS context that no client here uses."""
    before = dict(os.environ)
    os.environ["SSL_CERT_FILE"] = os.devnull
    importlib.import_module("aiohttp")
    del os.environ["SSL_CERT_FILE"]
    os.environ.update(before)


def shrink_tls_buffers() -> None:
    """asyncio keeps 256 KiB for each connection, and an agent has a dozen. No TLS record is over 16 KiB."""
    from asyncio.sslproto import SSLProtocol

    SSLProtocol.max_size = 32 * 1024


def collect_seldom() -> None:
    """A command would spend a fifth of its time looking for garbage among its modules, while it starts and ends."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
