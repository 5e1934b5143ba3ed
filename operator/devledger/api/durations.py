"""Durations as Kubernetes users write them: 30s, 1h30m, 7d."""

import re

PATTERN = r"^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h|d)){1,4}$"
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(text: str) -> float:
    """Parses a duration into seconds. Raises ValueError with a message for the user if it is invalid."""
    if not re.fullmatch(PATTERN, text):
        raise ValueError(f'"{text}" is not a duration; write it like 30s, 10m, 1h30m or 7d')
    parts = re.findall(r"([0-9.]+)(ms|s|m|h|d)", text)
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)


def format_duration(seconds: int) -> str:
    """Writes a duration in its two largest units, like 7d3h or 45m10s. The rest is cut off."""
    days, hours, minutes = seconds // 86400, seconds // 3600 % 24, seconds // 60 % 60
    if days:
        return f"{days}d{hours}h"
    if hours:
        return f"{hours}h{minutes}m"
    return f"{minutes}m{seconds % 60}s"
