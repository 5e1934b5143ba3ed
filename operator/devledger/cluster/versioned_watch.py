"""Watches an optional kind whose version differs between Kubernetes releases, in the newest version that is served."""

import asyncio
from collections.abc import Sequence

from devledger.cluster.client import Client
from devledger.cluster.kinds import Kind
from devledger.cluster.watch import Store, Watch

_ABSENT_API_SECONDS = 600  # Only an upgrade of the cluster, or a change of its feature gates, adds the kind.


class VersionedWatch:
    """Its owner starts `run` as a task, and ends it by cancelling that task."""

    def __init__(
        self, client: Client, versions: Sequence[Kind], store: Store, *, idle_timeout: float, labels: str | None = None
    ) -> None:
        """`versions` has the newest first."""
        self.kind: Kind | None = None
        """The version that is served, or None if there is none."""
        self.settled = asyncio.Event()
        """Set once the store is filled, or the kind turns out to be absent or forbidden."""
        self._client = client
        self._versions = versions
        self._store = store
        self._idle_timeout = idle_timeout
        self._labels = labels

    async def run(self) -> None:
        while True:
            was_served = False
            for kind in self._versions:
                was_served |= await self._watch_while_served(kind)
            if was_served:
                continue  # An upgrade has removed that version, and may have brought a newer one.
            self.kind = None
            for key in list(self._store.keys()):
                self._store.drop(key, None)
            self.settled.set()
            await asyncio.sleep(_ABSENT_API_SECONDS)

    async def _watch_while_served(self, kind: Kind) -> bool:
        """Returns whether this version was served at first."""
        watch = Watch(
            self._client, kind, self._store, idle_timeout=self._idle_timeout, labels=self._labels, optional=True
        )
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(watch.run())
            await watch.synced_or_forbidden.wait()
            if not watch.absent.is_set():
                self.kind = kind
                self.settled.set()
            await watch.absent.wait()
            watching.cancel()
        return watch.list_count > 0
