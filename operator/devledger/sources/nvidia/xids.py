"""Watches for Xid errors, with which NVIDIA's driver reports that something went wrong on a GPU.

The child process that waits for them holds NVML open, which blocks GPU resets and driver upgrades. That is why this
runs only with `--watch-xids`.
"""

import logging
from collections.abc import AsyncIterator
from typing import NamedTuple

from tenacity import AsyncRetrying, retry_if_exception_type, wait_exponential

from devledger.sources.host import Host
from devledger.sources.nvidia.driver import LIBRARY_NAME, find_library
from devledger.sources.nvidia.probe import ProbeError, start_probe

# These two sets are named after the immediate action that NVIDIA's catalogue gives for their Xids.
_RESTART_APPLICATION = {8, 11, 13, 25, 31, 32, 39, 40, 41, 60, *range(68, 73), 75, 76, 77, 80, *range(82, 87), 88, 89}
_RESTART_APPLICATION |= {94, *range(96, 106), *range(126, 136), 139}
_IGNORE = {14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161}
# 45 and 154 only accompany another Xid. NVIDIA's own plugin blames 109 on the application.
_HARMLESS_XIDS = _RESTART_APPLICATION | _IGNORE | {45, 109, 154}
# An event has this instance ID if it concerns the entire GPU.
_NO_GPU_INSTANCE = 0xFFFFFFFF

log = logging.getLogger(__name__)


class Xid(NamedTuple):
    gpu: str
    """The GPU's UUID."""
    number: int
    instance: int | None = None
    """The MIG GPU instance that the error is confined to, if any."""


class WatchStatus(NamedTuple):
    error: str | None
    """Why Xids may go unseen, as the end of a sentence that starts with "NVML". It is None if every GPU is watched."""


async def watch_xids(host: Host) -> AsyncIterator[Xid | WatchStatus]:
    """Yields each Xid that blames the hardware, and each change of the watch's status, until it is cancelled."""
    last_status = WatchStatus(error=None)
    retrying = AsyncRetrying(retry=retry_if_exception_type((ProbeError, OSError)), wait=wait_exponential(max=30))
    async for attempt in retrying:
        with attempt:
            try:
                async for event in _watch_until_failure(host):
                    if isinstance(event, Xid):
                        yield event
                    elif event != last_status:
                        last_status = event
                        yield event
            except (ProbeError, OSError) as error:
                status = WatchStatus(str(error))
                if status != last_status:
                    last_status = status
                    log.warning("Xids are not watched for now: NVML %s", error)
                    yield status
                raise


async def _watch_until_failure(host: Host) -> AsyncIterator[Xid | WatchStatus]:
    library = find_library(host)
    if library is None:
        raise ProbeError(f"has no {LIBRARY_NAME} in the driver roots")
    async with start_probe(library, "xids") as probe:
        while True:
            message = await probe.read_message(timeout=None)
            if "error" in message:
                raise ProbeError(f"says: {message['error']}")
            if message.get("refused"):
                yield WatchStatus(f"does not report them for {'; '.join(message['refused'])}")
            elif "refused" in message:
                yield WatchStatus(error=None)
            elif "uuid" in message and message["xid"] not in _HARMLESS_XIDS:
                instance = None if message["instance"] == _NO_GPU_INSTANCE else message["instance"]
                yield Xid(message["uuid"], message["xid"], instance)
