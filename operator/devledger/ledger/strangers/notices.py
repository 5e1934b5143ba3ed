"""Builds the change `UnheldUse`, which gives the stranger's pod its Event, and which handlers can ask for."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from devledger.api.status import Change, ChangeType
from devledger.api.unheld import UnheldUse, UseKey
from devledger.ledger.holds import Hold
from devledger.ledger.strangers.disturbances import is_disturbed_by


class UseEpisode(NamedTuple):
    """One stay of a stranger on a device. It has one change."""

    key: UseKey
    since: datetime


def identify_announced(uses: Iterable[UnheldUse]) -> dict[UseEpisode, UnheldUse]:
    return {UseEpisode(use.key, use.since): use for use in uses if use.announced}


def build_change(use: UnheldUse, live: Iterable[Hold], now: datetime) -> Change:
    holders = set()
    for hold in live:
        if any(is_disturbed_by(held.device.row, use) for held in hold.resolved):
            holders.add(f"{hold.assignment.namespace}/{hold.assignment.pod}")
    return Change(
        sequence=0,
        time=now,
        type=ChangeType.UNHELD_USE,
        device=use.device,
        hardware_id=use.hardware_id,
        resource=use.resource,
        model=use.model,
        holders=sorted(holders),
        unheld_use=use,
        message=use.description,
    )
