"""Finds out which variables and device files a container really got.

A container whose command comes from `reporting` prints both when it starts. The report stays in its log, so it can be
read after the container has ended, and while the kubelet is down.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

_END_MARKER = "end of report"
_IN_EVERY_CONTAINER = re.compile(r"/dev/(null|zero|full|u?random|tty|console|ptmx|pts/.*)")
_REPORT_SCRIPT = rf"env; find /dev \( -type c -o -type b \) -exec stat -c 'device %n %t:%T' {{}} +; echo {_END_MARKER}"
_DEVICE_LINE = re.compile(r"^device (.+) (\w+):(\w+)$", re.MULTILINE)  # `stat` prints the numbers in hexadecimal.
_VARIABLE_LINE = re.compile(r"^([\w.-]+)=(.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Inside:
    """What a container saw when it started."""

    env: dict[str, str]
    devices: dict[str, str]
    """`major:minor` by path in the container, without those that every container has."""


def reporting_command(command: str) -> list[str]:
    """Returns a container's command that reports, runs the shell command `command`, and exits at once on SIGTERM."""
    return ["sh", "-c", f"trap exit TERM; {_REPORT_SCRIPT}; ({command}) & wait $!"]


def format_report(env: Mapping[str, str], devices: Mapping[str, int]) -> list[str]:
    """Returns the lines that `reporting` would print. A simulated node writes them in a container's place."""
    lines = [f"{name}={value}" for name, value in env.items()]
    for path, number in devices.items():
        lines.append(f"device {path} {os.major(number):x}:{os.minor(number):x}")
    lines.append(_END_MARKER)
    return lines


def parse_report(log: str) -> Inside | None:
    """Reads the report at the start of a container's log. It returns None until the report is complete."""
    report, end_marker, _ = log.partition(f"{_END_MARKER}\n")
    if not end_marker:
        return None
    devices = {}
    for path, major, minor in _DEVICE_LINE.findall(report):
        if not _IN_EVERY_CONTAINER.fullmatch(path):
            devices[path] = f"{int(major, 16)}:{int(minor, 16)}"
    return Inside(env=dict(_VARIABLE_LINE.findall(report)), devices=devices)
