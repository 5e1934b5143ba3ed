"""Tells a cordoned device that has been taken out from one that has failed by vanishing.

A cordon keeps its device's row listed for good. Once the device is gone, that row must neither spend the disruption
budget nor keep an alert firing. But a bad driver makes devices vanish too, and that must do both.
"""

from datetime import datetime, timedelta

from devledger.api.status import CordonNote, Device

LISTED_FOR = timedelta(days=1)
"""For how long a vanished device stays in the inventory, unless it is held or cordoned."""


def find_time_gone(row: Device, cordon: CordonNote) -> datetime | None:
    """Returns the time from which a cordoned device counts as gone, or None if it has not vanished.

    A device that vanishes after it was cordoned has been pulled, and a person who cordons a vanished device knows of
    it. One that a handler cordons for vanishing is gone only when it would no longer be listed without the cordon.
    """
    if row.missing_since is None:
        return None
    vanished_before_cordon = cordon.since is None or row.missing_since <= cordon.since
    if vanished_before_cordon and cordon.by.startswith("handler/"):
        return row.missing_since + LISTED_FOR
    return row.missing_since
