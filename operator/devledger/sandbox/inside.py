"""What a container itself sees. It writes that into its log, where it outlasts the container."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

_END = "end of report"
_IN_EVERY_CONTAINER = re.compile(r"/dev/(null|zero|full|u?random|tty|console|ptmx|pts/.*)")
_REPORT = rf"env; find /dev \( -type c -o -type b \) -exec stat -c 'device %n %t:%T' {{}} +; echo {_END}"


@dataclass(frozen=True)
class Inside:
    env: dict[str, str]
    devices: dict[str, str]
    """`major:minor` by path in the container, without those that every container has."""


def reporting(command: str) -> list[str]:
    """A container's command that reports, then runs the shell command `command`, and ends at once on SIGTERM."""
    return ["sh", "-c", f"trap exit TERM; {_REPORT}; ({command}) & wait $!"]


def format_report(env: Mapping[str, str], devices: Mapping[str, int]) -> list[str]:
    """The lines that `reporting` would print."""
    numbers = (f"device {path} {os.major(number):x}:{os.minor(number):x}" for path, number in devices.items())
    return [*(f"{name}={value}" for name, value in env.items()), *numbers, _END]


def parse_report(log: str) -> Inside | None:
    """None until the report is whole."""
    report, end, _ = log.partition(f"{_END}\n")
    if not end:
        return None
    devices = {
        path: f"{int(major, 16)}:{int(minor, 16)}"
        for path, major, minor in re.findall(r"^device (.+) (\w+):(\w+)$", report, re.MULTILINE)
        if not _IN_EVERY_CONTAINER.fullmatch(path)
    }
    return Inside(dict(re.findall(r"^([\w.-]+)=(.*)$", report, re.MULTILINE)), devices)
