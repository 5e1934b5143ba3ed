"""Adds ended holds to the node's DeviceHistory. `run` ends when it is cancelled."""

import asyncio
from collections.abc import Iterable

from devledger.agent import holds
from devledger.agent.picture import Picture
from devledger.api import limits
from devledger.api.kinds import DeviceHistory, PastHold
from devledger.cluster.client import Client
from devledger.cluster.kinds import HISTORIES
from devledger.cluster.retry import until_done
from devledger.runtime.process import wait

_MAX_BYTES = 1_000_000  # An object may have 1.5 MiB, and a hold may have very many devices.


def merged(recorded: Iterable[PastHold], ended: Iterable[PastHold]) -> list[PastHold]:
    """A hold that is recorded already stays as it is, so recording it again changes nothing."""
    by_key = {holds.key_of(hold): hold for hold in recorded}
    for hold in ended:
        by_key.setdefault(holds.key_of(hold), hold)
    oldest_first = sorted(by_key.values(), key=lambda hold: hold.ended_at or hold.started_at)
    kept, size = [], 0
    for hold in reversed(oldest_first[-limits.HISTORY_HOLDS :]):
        size += len(hold.model_dump_json(exclude_defaults=True))
        if size > _MAX_BYTES:
            break
        kept.append(hold)
    return kept[::-1]


async def _record(client: Client, picture: Picture) -> None:
    stored = await client.get(HISTORIES, picture.name)
    ended = [hold for hold in holds.ended_by_age(picture.ledger.holds.values()) if not hold.in_history]
    recorded = DeviceHistory.model_validate(stored).holds if stored else []
    wanted = merged(recorded, (hold.past() for hold in ended))
    if wanted != recorded:
        body = (stored or {"metadata": {"name": picture.name}}) | {"holds": [hold.to_json() for hold in wanted]}
        await (client.replace if stored else client.create)(HISTORIES, body)
    for hold in ended:
        if current := picture.ledger.holds.get(hold.key):
            picture.ledger.update(current.replace(in_history=True))
    picture.touch()


async def run(client: Client, picture: Picture, period: float) -> None:
    changed = picture.subscribe()
    while True:
        await wait(changed, None)
        if any(not hold.live and not hold.in_history for hold in picture.ledger.holds.values()):
            await until_done("writing the node's history")(_record, client, picture)
            await asyncio.sleep(period)
