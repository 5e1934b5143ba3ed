"""Writes the agent's part of the inventory's status, on a difference only. `run` ends when it is cancelled."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence

from devledger.agent import holds, report
from devledger.agent.picture import Picture
from devledger.api.model import Json
from devledger.api.status import AgentStatus, InventoryStatus, Reservation, Source
from devledger.cluster.client import Client
from devledger.cluster.kinds import INVENTORIES
from devledger.cluster.patches import difference
from devledger.cluster.retry import until_done
from devledger.cluster.watch import version_of
from devledger.runtime.process import wait

_LINGER_SECONDS = 0.25


class Publisher:
    """It is also the store of the watch on the node's own inventory."""

    def __init__(
        self,
        client: Client,
        picture: Picture,
        failures: Callable[[], Sequence[Source | None]],
        on_spec: Callable[[Json, int], None],
    ) -> None:
        self._client = client
        self._picture = picture
        self._failures = failures
        self._on_spec = on_spec
        self._log = report.ChangeLog()
        self._uid: str | None = None
        self._version = 0
        self._shown = AgentStatus()
        self._unresumed: InventoryStatus | None = None
        self._known = picture.catalog.remembered()

    def put(self, key: str, obj: Json) -> None:
        metadata = obj["metadata"]
        status = obj.get("status", {})
        before, is_newer = (self._uid, self._shown, self._picture.reservations), version_of(obj) > self._version
        if metadata["uid"] != self._uid:
            self._shown = self._unresumed = InventoryStatus.model_validate(status)
            self._picture.ledger.adopt(self._shown.assignments)
            self._uid, self._version = metadata["uid"], version_of(obj)
        elif is_newer:  # Otherwise it is the echo of the agent's own write, or older.
            self._shown, self._version = AgentStatus.model_validate(status), version_of(obj)
        self._picture.reservations = [Reservation.model_validate(each) for each in status.get("reservations", ())]
        self._on_spec(obj.get("spec", {}), metadata["generation"])
        # The operator's conditions and `handledSequence` are no reason to draw the picture again.
        if not is_newer or before != (self._uid, self._shown, self._picture.reservations):
            self._picture.touch()

    def drop(self, key: str, last: Json | None) -> None:
        """The last spec stays in force until the operator has made the inventory again."""
        self._uid = None

    def keys(self) -> Collection[str]:
        return [self._picture.name] if self._uid else []

    async def run(self, listed: Sequence[asyncio.Event]) -> None:
        picture = self._picture
        changed = picture.subscribe()
        for event in (*listed, picture.drawn, picture.records.probed):
            await event.wait()
        await picture.until(lambda: picture.hardware.current, 30)
        picture.touch()
        while True:
            await wait(changed, None)
            if self._uid and self._difference(self._wanted()):
                await self._gather(changed)
                await until_done("writing the inventory's status")(self._write)

    def _wanted(self) -> AgentStatus:
        if self._unresumed:
            self._log.resume(self._unresumed, [*self._picture.catalog.devices, *self._known])
            self._unresumed, self._known = None, []
        self._log.observe(self._picture.catalog.devices)
        return report.status(self._picture, self._log, self._failures())

    def _difference(self, wanted: AgentStatus) -> set[str]:
        return {name for name in AgentStatus.model_fields if getattr(wanted, name) != getattr(self._shown, name)}

    async def _gather(self, changed: asyncio.Event) -> None:
        """A new assignment goes out at once, with all its pod's containers. Anything else may ride with the next."""
        shown = {holds.key_of(assignment) for assignment in self._shown.assignments}
        started = time.monotonic()
        while True:
            urgent = any(hold.live and key not in shown for key, hold in self._picture.ledger.holds.items())
            until = min(self._picture.gathering_until, started + 1) if urgent else started + _LINGER_SECONDS
            if until <= time.monotonic():
                return
            await wait(changed, until - time.monotonic())

    async def _write(self) -> None:
        if self._uid is None:
            return
        self._picture.ledger.forget_deleted()
        wanted, uid = self._wanted(), self._uid
        if not (fields := self._difference(wanted)):
            return
        # Lists are replaced whole, so of what is shown only the mappings matter, for the keys that they lose.
        shown = self._shown.model_dump(mode="json", exclude_defaults=True, include=fields & {"summary", "on_change"})
        status = wanted.model_dump(mode="json", exclude_defaults=True, include=fields)
        emptied = {AgentStatus.model_fields[name].alias: None for name in fields}
        patch = {"metadata": {"uid": uid}, "status": emptied | difference(shown, status)}
        answer = await self._client.patch(INVENTORIES, self._picture.name, patch, subresource="status")
        if self._uid == uid and self._version <= version_of(answer):
            self._shown, self._version = wanted, version_of(answer)
