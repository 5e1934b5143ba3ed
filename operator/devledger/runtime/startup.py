"""Tuning that a process applies before its main imports, so that it starts sooner and uses less memory."""

import atexit
import gc
import importlib
import os
import sys
from typing import Any, cast

# These are from malloc.h.
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def import_aiohttp_without_roots() -> None:
    """Imports aiohttp while the system's root certificates are hidden from it.

    On import it would load them, at a cost of 2 MiB, for a default TLS context that no client of devledger uses.
    """
    original_environment = dict(os.environ)
    os.environ["SSL_CERT_FILE"] = os.devnull
    importlib.import_module("aiohttp")
    del os.environ["SSL_CERT_FILE"]
    os.environ.update(original_environment)


def import_kopf_without_kubernetes() -> None:
    """Imports kopf while the `kubernetes` package is hidden from it.

    kopf would import that package, at a cost of 10 MiB, for its models and its logins. The operator uses neither.
    """
    sys.modules["kubernetes"] = cast(Any, None)  # This makes an import of that name raise an ImportError.
    importlib.import_module("kopf")
    del sys.modules["kubernetes"]


def shrink_tls_buffers() -> None:
    """Reduces asyncio's buffer for each TLS connection from 256 KiB.

    An agent has a dozen connections and a busy operator a hundred, and no TLS record is larger than 16 KiB.
    """
    from asyncio.sslproto import SSLProtocol  # Imported here, because a command that reads only files needs no asyncio.

    SSLProtocol.max_size = 32 * 1024


def reduce_garbage_collection() -> None:
    """Makes the garbage collector run rarely, and skip its work at exit.

    A command would otherwise spend a fifth of its time looking for garbage among its modules, as it starts and ends.
    """
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def share_malloc_arena() -> None:
    """Makes all threads allocate from one arena of glibc, which otherwise keeps freed memory in an arena for each.

    Only one thread runs Python at a time, so they rarely contend for it.
    """
    _set_malloc_option(_M_ARENA_MAX, 1)


def keep_large_buffers_off_the_heap() -> None:
    """Makes glibc map each large buffer by itself, so that its memory is returned as soon as it is freed.

    By default glibc stops doing so after the first such buffer, and later ones leave holes in the heap.
    """
    _set_malloc_option(_M_MMAP_THRESHOLD, 64 * 1024)


def _set_malloc_option(option: int, value: int) -> None:
    import ctypes  # Imported here, because a command does not need it.

    set_option = getattr(ctypes.CDLL(None), "mallopt", None)  # Other C libraries may lack it.
    if set_option:
        set_option(option, value)
