"""Serves each resource as a device plugin, and makes sure that the kubelet keeps hearing from it.

`run` starts a `Plugin` for each resource in the snapshot, and retires those whose resource is gone. Beside them, an
audit reports plugins that cannot register, and re-registers those whose devices the kubelet has lost. The latter
happens because the kubelet marks an entire resource unhealthy when any plugin of that name leaves, as when devledger
takes a resource over from another plugin.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from devledger.kubelet import checkpoint
from devledger.kubelet.allocation import Registered
from devledger.kubelet.plugin import Plugin
from devledger.ledger.snapshot import NodeSnapshot
from devledger.runtime.process import wait_and_clear
from devledger.serving.allocator import Allocator
from devledger.sources.directories import DirectoryWatch

_REPORT_FAILURE_AFTER_SECONDS = 10
_REGISTER_AGAIN_AFTER_SECONDS = 3
_IDLE_AUDIT_SECONDS = 30
_BUSY_AUDIT_SECONDS = 1


def _find_resources_lost_by_kubelet(node: NodeSnapshot) -> set[str]:
    """Returns the resources of which the kubelet has no healthy device, although it is offered some."""
    lost = set()
    for resource, listings in node.listings.items():
        kubelet_has_none = node.seen.kubelet.registered.get(resource, Registered()) == Registered()
        if kubelet_has_none and any(listing.ids and listing.healthy for listing in listings):
            lost.add(resource)
    return lost


class DevicePluginFrontend:
    def __init__(self, directory: Path, report: Callable[[str, str | None], None]) -> None:
        """`report` is called with the name of a source, and with what is wrong with it or None."""
        self._directory = directory
        self._report = report
        self._plugins: dict[str, Plugin] = {}
        self._directory_watch = DirectoryWatch(self._on_directory_entry_changed)
        self._lost_by_kubelet: set[str] = set()
        self._audit_needed = asyncio.Event()

    async def run(self, snapshots: AsyncIterator[NodeSnapshot], allocator: Allocator) -> None:
        """Serves until it is cancelled."""
        plugin_tasks: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._directory_watch.run())
            tasks.create_task(self._audit_registrations())
            async for node in snapshots:
                listings_by_resource = {**node.listings, **node.alias_listings}
                for resource in self._plugins.keys() - listings_by_resource.keys():
                    self._plugins.pop(resource).retire()
                    await plugin_tasks.pop(resource)  # Its socket must be gone before the resource may come back.
                for resource, listings in listings_by_resource.items():
                    if resource not in self._plugins:
                        self._plugins[resource] = Plugin(resource, self._directory, allocator)
                        plugin_tasks[resource] = tasks.create_task(self._plugins[resource].run())
                        self._audit_needed.set()
                    self._plugins[resource].offer(listings)
                self._lost_by_kubelet = _find_resources_lost_by_kubelet(node)
                if self._lost_by_kubelet:
                    self._audit_needed.set()

    def _on_directory_entry_changed(self, name: str) -> None:
        is_checkpoint_or_draft = name.startswith((".", checkpoint.FILE_NAME))
        if not is_checkpoint_or_draft:
            self._audit_needed.set()

    async def _audit_registrations(self) -> None:
        troubled_since: dict[str, float] = {}
        was_woken = True
        while True:
            self._directory_watch.set_directories([self._directory] if self._plugins else [])
            troubled_since = self._audit_once(troubled_since)
            # It polls often just after a change, while a plugin is in trouble, and if the directory cannot be watched.
            is_idle = not was_woken and not troubled_since and self._directory_watch.is_watching_all
            was_woken = await wait_and_clear(
                self._audit_needed, _IDLE_AUDIT_SECONDS if is_idle else _BUSY_AUDIT_SECONDS
            )

    def _audit_once(self, previously_troubled_since: dict[str, float]) -> dict[str, float]:
        """Checks every plugin, and returns the resources that are in trouble, each with the time when that began."""
        now = time.monotonic()
        troubled_since = {}
        failure = None
        for resource, plugin in self._plugins.items():
            plugin.recheck_sockets()
            if not plugin.failure and resource not in self._lost_by_kubelet:
                continue
            troubled_since[resource] = previously_troubled_since.get(resource, now)
            troubled_for = now - troubled_since[resource]
            if plugin.failure:
                if troubled_for > _REPORT_FAILURE_AFTER_SECONDS:
                    failure = f"{resource}: {plugin.failure}"
            elif troubled_for > _REGISTER_AGAIN_AFTER_SECONDS:
                troubled_since[resource] = now
                plugin.register_again()
        self._report("devicePlugin", failure)
        return troubled_since
