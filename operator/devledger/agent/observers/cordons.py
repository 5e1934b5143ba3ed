"""Watches the node's DeviceCordons. `run` ends when it is cancelled."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from devledger.agent.observers.inbox import Inbox
from devledger.agent.settings import AgentSettings
from devledger.api.cordon import DeviceCordon
from devledger.api.model import Json
from devledger.api.status import CordonNote
from devledger.cluster.client import Client
from devledger.cluster.kinds import CORDONS
from devledger.cluster.watch import Cache, Watch
from devledger.ledger.observations import Observations

_PATIENCE_SECONDS = 2


class _DeviceAndNote(NamedTuple):
    device_id: str
    note: CordonNote


def _parse_cordon(obj: Json) -> _DeviceAndNote:
    cordon = DeviceCordon.model_validate(obj | {"status": {}})
    return _DeviceAndNote(cordon.spec.device, cordon.note)


class CordonObserver:
    """The cordons from the state file apply until the API server has listed the current ones."""

    def __init__(self, client: Client, options: AgentSettings, saved: Observations, inbox: Inbox) -> None:
        self.cordons = saved.cordons
        """The oldest cordon of each cordoned device, by device ID."""
        self.awaiting_list = False
        """While this is set no device may be offered, since a cordon may have been made while the agent was down."""
        self.store = Cache(_parse_cordon, self._update_cordons)
        self._inbox = inbox
        self._is_listed = False
        # An agent with a saved spec must serve even without the API server, so it waits for the list only briefly.
        # Any other agent needs the API server for its spec anyway.
        has_saved_spec = saved.configuration.generation is not None
        self._list_timeout = _PATIENCE_SECONDS if has_saved_spec else None
        self._watch = Watch(
            client,
            CORDONS,
            self.store,
            idle_timeout=options.watch_timeout,
            fields=f"spec.node={options.node_name}",
            optional=True,
            on_listed=self.on_listed,
        )

    def on_listed(self) -> None:
        self._is_listed = True
        self._update_cordons()

    def _update_cordons(self, *_: object) -> None:
        if not self._is_listed:
            return
        oldest_first = sorted(self.store.items.values(), key=lambda cordon: (cordon.note.since, cordon.note.name))
        cordons: dict[str, CordonNote] = {}
        for device_id, note in oldest_first:
            cordons.setdefault(device_id, note)
        self.cordons = cordons
        self._inbox.wake_loop()

    async def run(self) -> None:
        self.awaiting_list = True
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch.run())
            # Halfway through an upgrade the kind may be unknown or forbidden, which must not stop the agent.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._watch.synced_or_forbidden.wait(), self._list_timeout)
            self.awaiting_list = False
            self._inbox.wake_loop()
