"""The node's DeviceCordons. `run` owns their watch, and ends when it is cancelled."""

import asyncio
from contextlib import suppress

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


def _parse(obj: Json) -> tuple[str, CordonNote]:
    cordon = DeviceCordon.model_validate(obj | {"status": {}})
    return cordon.spec.device, cordon.note


class CordonObserver:
    """The saved cordons stand until the API server has listed the present ones."""

    def __init__(self, client: Client, options: AgentSettings, saved: Observations, inbox: Inbox) -> None:
        self.cordons = saved.cordons
        self.awaited = False
        """While it is set nothing may be offered, since a cordon may have been made while the agent was down."""
        self.store = Cache(_parse, self._changed)
        self._inbox = inbox
        self._listed = False
        # An agent that has a saved spec must serve without the API server. Any other needs that anyway.
        self._patience = None if saved.configuration.generation is None else _PATIENCE_SECONDS
        silence, here = options.watch_timeout, f"spec.node={options.node_name}"
        self._watch = Watch(
            client, CORDONS, self.store, silence=silence, fields=here, optional=True, on_listed=self.listed
        )

    def listed(self) -> None:
        self._listed = True
        self._changed()

    def _changed(self, *_: object) -> None:
        if self._listed:
            oldest: dict[str, CordonNote] = {}
            for device, note in sorted(self.store.items.values(), key=lambda each: (each[1].since, each[1].name)):
                oldest.setdefault(device, note)
            self.cordons = oldest
            self._inbox.touch()

    async def run(self) -> None:
        """Halfway through an upgrade the kind may be unknown or forbidden, which must not stop the agent."""
        self.awaited = True
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch.run())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._watch.synced_or_forbidden.wait(), self._patience)
            self.awaited = False
            self._inbox.touch()
