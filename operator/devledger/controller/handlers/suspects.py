"""Finds new suspects for the handlers that ask for `DeviceSuspect`.

The ranking needs more memory than the operator has, so a short-lived child process computes it, or asks the archive
for it. The operator writes each new suspect to `status.suspects` of its node's inventory. The node's agent turns that
entry into a change, which then reaches the handlers and the history like any other. The entry stays, and so tells every
later leader that the device has been named already.

Nothing runs while no handler asks for the change.
"""

import asyncio
import logging
import os
import sys
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from devledger.api.status import InventoryStatus, NamedSuspect
from devledger.cluster.errors import ApiError, NotFoundError
from devledger.controller.caches import Caches
from devledger.history.trials import Suspect
from devledger.runtime.clock import Clock

log = logging.getLogger(__name__)

_CHILD_MODULE = "devledger.cli.operator_ranking"
_CHILD_TIMEOUT_SECONDS = 600
_RETRY_SECONDS = 60
_MAX_MESSAGE_LENGTH = 1024
_REMEMBERED_FOR = timedelta(days=30)
"""The least time for which an entry stays. A score that wavers around the threshold thus raises one change."""

FindSuspects = Callable[[], Awaitable[Sequence[Suspect]]]


class RankingError(Exception):
    """The suspects could not be found. The text goes into the status of the handlers that ask for them."""


async def find_suspects_in_child(kubeconfig: Path | None) -> list[Suspect]:
    """Returns the devices that `devledger suspects` accuses, and that are still on their nodes."""
    arguments = [str(kubeconfig)] if kubeconfig else []
    try:
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", _CHILD_MODULE, *arguments),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # NumPy would reserve memory for each of the host's cores.
        )
    except OSError as error:
        raise RankingError(f"its process did not start: {error}") from None
    try:
        async with asyncio.timeout(_CHILD_TIMEOUT_SECONDS):
            output, errors = await child.communicate()
    except TimeoutError:
        raise RankingError(f"it took more than {_CHILD_TIMEOUT_SECONDS} s") from None
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()

    if child.returncode:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise RankingError(last_line or f"its process exited with status {child.returncode}")
    try:
        return TypeAdapter(list[Suspect]).validate_json(output)
    except ValidationError:
        raise RankingError("the output of its process cannot be parsed") from None


def plan_entries(
    status: InventoryStatus, new_suspects: Sequence[Suspect], accused_ids: Collection[str], now: datetime
) -> list[NamedSuspect]:
    """Returns a node's `status.suspects`. `accused_ids` are the hardware IDs of the entire fleet's present suspects."""
    entries = []
    for entry in status.suspects:
        if entry.hardware_id in accused_ids or now - entry.time < _REMEMBERED_FOR:
            entries.append(entry)
    last_sequence = max((change.sequence for change in status.changes), default=status.handled_sequence or 0)
    for suspect in new_suspects:
        entry = NamedSuspect(
            hardware_id=suspect.hardware_id,
            device=suspect.device,
            resource=suspect.resource,
            model=suspect.model,
            time=now,
            after_sequence=last_sequence,
            message=f"{suspect.device} is a suspect: {suspect.evidence}"[:_MAX_MESSAGE_LENGTH],
        )
        entries.append(entry)
    return entries


class SuspectFinder:
    def __init__(
        self, caches: Caches, find_suspects: FindSuspects, on_error_changed: Callable[[], None], clock: Clock
    ) -> None:
        self.is_wanted = asyncio.Event()
        """The handlers' controller keeps this set while a handler asks for `DeviceSuspect`."""
        self.error: str | None = None
        """Why the last round failed."""
        self._caches = caches
        self._find_suspects = find_suspects
        self._on_error_changed = on_error_changed
        self._clock = clock

    async def run(self, wait_for_leadership: Callable[[], Awaitable[None]], period: float) -> None:
        """Looks for suspects every `period` seconds while this replica is the leader, until it is cancelled."""
        while True:
            await self.is_wanted.wait()
            await wait_for_leadership()
            if not self.is_wanted.is_set():
                continue
            error = None
            try:
                await self._record(await self._find_suspects())
            except (RankingError, ApiError) as failure:
                error = f"the search for suspects failed: {failure}"
                log.warning("%s", error)
            if error != self.error:
                self.error = error
                self._on_error_changed()
            await self._clock.sleep(min(period, _RETRY_SECONDS) if error else period)

    async def _record(self, suspects: Sequence[Suspect]) -> None:
        """Writes the new suspects to their inventories, and removes the entries that have expired."""
        named_ids: set[str] = set()
        new_suspects_by_node: dict[str, list[Suspect]] = {}
        for node_name, inventory in self._caches.inventories.items.items():
            if inventory.suspect_ids:
                named_ids.update(inventory.suspect_ids)
                new_suspects_by_node[node_name] = []
        for suspect in suspects:
            if suspect.hardware_id not in named_ids:
                new_suspects_by_node.setdefault(suspect.node, []).append(suspect)

        accused_ids = {suspect.hardware_id for suspect in suspects}
        for node_name, new_suspects in new_suspects_by_node.items():
            node = await self._caches.facts(node_name)
            if node is None or node.untrusted:  # The next round tries again.
                continue
            # The inventory may just have been fetched again, with an entry whose write had seemed to fail.
            stored_ids = {entry.hardware_id for entry in node.status.suspects}
            unstored = [suspect for suspect in new_suspects if suspect.hardware_id not in stored_ids]
            entries = plan_entries(node.status, unstored, accused_ids, self._clock.now())
            if entries != node.status.suspects:
                with suppress(NotFoundError):
                    await self._caches.patch_status(node, {"suspects": [entry.to_json() for entry in entries] or None})
