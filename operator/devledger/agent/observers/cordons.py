"""Watches the node's DeviceCordons, and the roaming ones of other nodes. `run` ends when it is cancelled.

A cordon roams only while its device may be out of its node, so the second watch has few objects and few events. Because
of it, the agent knows of a cordoned card before somebody puts that card into this node.
"""

import asyncio
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from devledger.agent.observers.inbox import Inbox
from devledger.agent.settings import AgentSettings
from devledger.api.cordon import DeviceCordon
from devledger.api.model import Json
from devledger.api.retest import find_running
from devledger.api.status import CordonNote
from devledger.cluster.client import Client
from devledger.cluster.kinds import CORDONS
from devledger.cluster.watch import Cache, Watch
from devledger.devices.cordons import Cordons, find_name_on_node
from devledger.ledger.observations import Observations

_PATIENCE_SECONDS = 2
_PARSED_STATUS_FIELDS = ("roaming", "sharedWith", "foundOn", "tests")


class _NamedNote(NamedTuple):
    name: str | None
    """The name by which the cordon applies to this node, if it does."""
    note: CordonNote
    under_test: tuple[str, str] | None = None
    """The resource and the ID of the device, while a test runs on it in this node."""


def _select_roaming(cordons: Cordons) -> dict[str, _NamedNote]:
    """Returns the cordons that have come from other nodes, by their names."""
    roaming = {}
    for name, notes in cordons.items():
        roaming.update({note.name: _NamedNote(name, note) for note in notes if note.from_node})
    return roaming


class CordonObserver:
    """The cordons from the state file apply until the API server has listed the current ones."""

    def __init__(self, client: Client, options: AgentSettings, saved: Observations, inbox: Inbox) -> None:
        self.cordons = saved.cordons
        self.under_test = saved.under_test
        self.awaiting_list = False
        """While this is set no device may be offered, since a cordon may have been made while the agent was down."""
        self.store = Cache(self._parse_cordon, self._update_cordons)
        self.roaming_store = Cache(self._parse_cordon, self._update_cordons)
        self._node_name = options.node_name
        self._inbox = inbox
        self._is_listed = False
        self._saved_roaming = _select_roaming(saved.cordons)
        """The roaming cordons from the state file, until the present ones are listed."""
        # An agent with a saved spec must serve even without the API server, so it waits for the list only briefly.
        # Any other agent needs the API server for its spec anyway.
        has_saved_spec = saved.configuration.generation is not None
        self._list_timeout = _PATIENCE_SECONDS if has_saved_spec else None
        create_watch = partial(Watch, client, CORDONS, idle_timeout=options.watch_timeout, optional=True)
        own = f"spec.node={options.node_name}"
        roaming = f"status.roaming=true,spec.node!={options.node_name}"
        self._watch = create_watch(self.store, fields=own, on_listed=self.on_listed)
        self._roaming_watch = create_watch(self.roaming_store, fields=roaming, on_listed=self.on_roaming_listed)

    def on_listed(self) -> None:
        self._is_listed = True
        self._update_cordons()

    def on_roaming_listed(self) -> None:
        self._saved_roaming = {}
        self._update_cordons()

    def _parse_cordon(self, obj: Json) -> _NamedNote:
        """Only a few fields of the status are parsed, so that its other changes cost nothing further."""
        status = {key: value for key, value in obj.get("status", {}).items() if key in _PARSED_STATUS_FIELDS}
        cordon = DeviceCordon.model_validate(obj | {"status": status})
        note = cordon.note
        if cordon.spec.node != self._node_name:
            note = note.replace(from_node=cordon.spec.node)
        run = find_running(cordon.status.tests)
        under_test = (run.resource, run.device) if run and cordon.node == self._node_name else None
        return _NamedNote(find_name_on_node(cordon, self._node_name), note, under_test)

    def _update_cordons(self, *_: object) -> None:
        if not self._is_listed:
            return
        listed = self._saved_roaming | self.roaming_store.items | self.store.items
        cordons: dict[str, list[CordonNote]] = {}
        for cordon_name in sorted(listed):
            name, note, _under_test = listed[cordon_name]
            if name:
                cordons.setdefault(name, []).append(note)
        self.cordons = cordons
        self.under_test = frozenset(cordon.under_test for cordon in listed.values() if cordon.under_test)
        self._inbox.wake_loop()

    async def run(self) -> None:
        self.awaiting_list = True
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch.run())
            tasks.create_task(self._roaming_watch.run())
            # Halfway through an upgrade the kind may be unknown or forbidden, which must not stop the agent.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._watch.synced_or_forbidden.wait(), self._list_timeout)
                # An older definition of the kind refuses this watch's selector, so the wait for it is always brief.
                await asyncio.wait_for(self._roaming_watch.synced_or_forbidden.wait(), _PATIENCE_SECONDS)
            self.awaiting_list = False
            self._inbox.wake_loop()
