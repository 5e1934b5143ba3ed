"""Pieces of messages that several packages share."""

from collections.abc import Collection
from itertools import islice

from devledger.api import limits


def format_short_list(items: Collection[str], most: int = 5) -> str:
    """Joins the first few items for a message, which must stay short however many there are."""
    shown = ", ".join(item[: limits.ID_LENGTH] for item in islice(items, most))
    if len(items) <= most:
        return shown
    return f"{shown} and {len(items) - most} more"
