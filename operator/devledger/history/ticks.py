"""The unit in which device time is counted.

A bill must add up to the last digit, in any order and on any database, so device time is an integer. A whole device for
one second is `WHOLE_DEVICE` ticks, and a share of a device is a number of ticks for each second.
"""

from typing import Annotated

from pydantic import PlainSerializer

WHOLE_DEVICE = 72_072_000
"""It is divisible by every number up to 16, by 64 and by 1,000, so the usual shares need no rounding."""
TICKS_PER_HOUR = WHOLE_DEVICE * 3600

Ticks = Annotated[int, PlainSerializer(str, when_used="json")]
"""Device time. JSON has it as a string, because a fleet's month is too large a number for most JSON parsers."""


def to_rate(share: float) -> int:
    """Converts a fraction of a device to ticks for each second. It rounds a half up, as both databases can."""
    return int(share * WHOLE_DEVICE + 0.5)
