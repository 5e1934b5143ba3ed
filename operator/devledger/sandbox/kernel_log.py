"""Writes a node's own kernel log, which is a plain file in the format of /dev/kmsg.

Nothing in a sandbox reads or writes the host's log. So a test can log any error, and the host's errors reach no test.
"""

import fcntl
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from devledger.api.status import Device
from devledger.sandbox.errors import SandboxError

PATH = "/dev/kmsg"

_ERROR_PRIORITY = 3
_WARNING_PRIORITY = 4  # NVIDIA's driver logs its Xids at this level.
_TAIL_BYTES = 16_384
_SEQUENCE = re.compile(rb"^[0-9]+,([0-9]+),", re.MULTILINE)


class KernelLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, text: str, *, device: str | None = None, priority: int = _ERROR_PRIORITY) -> None:
        """Appends a record. `device` is as the kernel writes it, such as `+pci:0000:03:00.0` or `c226:128`."""
        self.write_all([text], device=device, priority=priority)

    def write_all(self, texts: Iterable[str], *, device: str | None = None, priority: int = _ERROR_PRIORITY) -> None:
        """Appends a record for each text, with the present time and the next sequence numbers."""
        if not self.path.is_file():
            raise SandboxError(f"{self.path} is not a plain file, and may be the host's log; start the sandbox again")
        properties = f" DEVICE={device}\n" if device else ""
        with self.path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            sequences = _SEQUENCE.findall(file.read())
            next_sequence = int(sequences[-1]) + 1 if sequences else 0
            microseconds = time.monotonic_ns() // 1000
            records = []
            for sequence, text in enumerate(texts, next_sequence):
                records.append(f"{priority},{sequence},{microseconds},-;{text}\n{properties}")
            file.write("".join(records).encode())

    def log_xid(self, device: Device, number: int, *, pid: int | None = None, repeats: int = 1) -> None:
        """Logs an Xid as NVIDIA's driver does, for a row of the node's inventory. A MIG device's row means its GPU."""
        if device.pci_bus_id:
            address, _, _function = device.pci_bus_id.partition(".")
            name = None
        elif device.paths:
            # A simulated card is on no bus, so the record names it as other drivers' records do.
            address = "0000:00:00"
            name = f"+sim:{device.paths[0].removeprefix('/dev/')}"
        else:
            raise SandboxError(f"{device.id} has neither a PCI address nor a file, so the kernel cannot name it")
        process = f"pid={pid}, name=python" if pid else "pid='<unknown>', name=<unknown>"
        text = f"NVRM: Xid (PCI:{address}): {number}, {process}, logged by the sandbox"
        self.write_all([text] * repeats, device=name, priority=_WARNING_PRIORITY)

    def reload_driver(self) -> None:
        """Logs that NVIDIA's driver was loaded, which makes the devices with an Xid healthy again."""
        self.write("NVRM: loading NVIDIA UNIX x86_64 Kernel Module  570.86.15", priority=_WARNING_PRIORITY)
