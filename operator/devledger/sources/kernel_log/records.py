"""Parses the format of /dev/kmsg, which the kernel describes in `Documentation/ABI/testing/dev-kmsg`.

    3,1234,5678901,-;amdgpu 0000:03:00.0: ring gfx timeout
     SUBSYSTEM=pci
     DEVICE=+pci:0000:03:00.0

The header has the priority, the sequence number, the microseconds since the boot, and flags. The kernel escapes every
line break in a text, so no text can pass for a header or for a property.
"""

import re
from typing import NamedTuple

_RECORD = re.compile(r"(?P<priority>[0-9]{1,4}),(?P<sequence>[0-9]{1,18}),(?P<time>[0-9]{1,16}),[^;\n]*;(?P<text>.*)")
_DEVICE_PROPERTY = re.compile(r"\n DEVICE=(.*)")
_LEVELS_PER_FACILITY = 8
_KERNEL_FACILITY = 0


class Record(NamedTuple):
    sequence: int
    seconds: float
    """The time since the boot, by the log's own clock."""
    is_from_kernel: bool
    """A process that writes to the log can choose any text and level, but cannot claim the kernel's facility."""
    level: int
    """The severity, from 0 for an emergency to 7 for debugging."""
    text: str
    device: str | None
    """The device that the kernel has attached the record to, such as `+pci:0000:03:00.0` or `c226:128`."""


def parse_record(raw: bytes) -> Record | None:
    """Returns None for anything that is not a record."""
    lines = raw.decode("ascii", errors="replace")
    header = _RECORD.match(lines)
    if header is None:
        return None
    facility, level = divmod(int(header["priority"]), _LEVELS_PER_FACILITY)
    device = _DEVICE_PROPERTY.search(lines, header.end())
    return Record(
        sequence=int(header["sequence"]),
        seconds=int(header["time"]) / 1_000_000,
        is_from_kernel=facility == _KERNEL_FACILITY,
        level=level,
        text=header["text"],
        device=device[1] if device else None,
    )
