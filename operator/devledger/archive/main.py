"""Wires the archive together. One task group owns every task, so a failure of any ends the process."""

import asyncio
import logging
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from prometheus_client.core import Metric

from devledger.api import archive
from devledger.archive.answers import Answers
from devledger.archive.copier import Copier
from devledger.archive.front_door import FrontDoor
from devledger.archive.resources import resources
from devledger.archive.router import Router
from devledger.archive.settings import ArchiveSettings
from devledger.archive.store.store import Store
from devledger.cluster import kinds
from devledger.cluster.certificate import ARCHIVE, Certificate
from devledger.cluster.client import Client, connect
from devledger.cluster.errors import ApiError
from devledger.runtime import logs, probes, process, settings
from devledger.runtime.probes import counter, gauge

log = logging.getLogger(__name__)

_COUNTED = {
    "holds": ("devledger_archive_holds_total", "Records of holds that were added or changed."),
    "changes": ("devledger_archive_changes_total", "Hardware changes that were added."),
    "gaps": ("devledger_archive_gaps_total", "Times that holds left a node's history before they were copied."),
    "unreadable": ("devledger_archive_unreadable_total", "Versions of objects that were skipped as unreadable."),
}


class Archive:
    def __init__(self, options: ArchiveSettings, client: Client, store: Store, scratch: Path) -> None:
        self._options = options
        self._client = client
        self._copier = Copier(client, store, options.retention, options.watch_timeout)
        self._router = Router(client, resources(Answers(client, store, self._copier)))
        self._certificate = Certificate(client, ARCHIVE, options.namespace, options.certificate_lifetime, scratch)
        self._door = FrontDoor(client, self._certificate, self._router.answer, options.watch_timeout)

    def _dead(self) -> str | None:
        watches = [self._door.watch, *(self._copier.watches if self._copier.migrated else ())]
        return next((f"the watch on {watch.kind.plural} is stuck" for watch in watches if watch.is_stuck), None)

    def _metrics(self) -> Iterator[Metric]:
        yield probes.build_api_request_counter(self._client.requests)
        stalled = self._copier.problem is not None
        yield gauge("devledger_archive_stalled", "1 while the database refuses a write.", "", {(): stalled})
        for what, (name, text) in _COUNTED.items():
            yield counter(name, text, "", {(): self._copier.counts[what]})
        yield counter("devledger_archive_requests_total", "Lists asked for.", "resource code", self._router.requests)

    async def run(self) -> None:
        # It is ready without its database: otherwise the APIService would fail too, and stall deleted namespaces.
        answers = probes.Probes(self._dead, lambda: self._door.closed, self._metrics)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(probes.serve(self._options.listen, answers))
                tasks.create_task(self._certificate.run())
                tasks.create_task(self._door.watch.run())
                tasks.create_task(self._door.run(self._options.api_listen))
                tasks.create_task(self._copier.run())
        except asyncio.CancelledError:
            await self._leave()
            raise

    async def _leave(self) -> None:
        """An APIService that outlived this namespace would keep it, and every other, from ever being deleted."""
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(5):
                own = await self._client.get(kinds.NAMESPACES, self._options.namespace)
                if own and "deletionTimestamp" in own["metadata"]:
                    await self._client.delete(kinds.API_SERVICES, archive.API_SERVICE)
                    log.info("removed the APIService, since %s is being deleted", self._options.namespace)


def main(arguments: list[str]) -> None:
    options = settings.load(ArchiveSettings, "devledger archive", arguments)
    logs.configure(options)

    async def work(_: process.ClaimSignals) -> None:
        store = Store(options.database_url.get_secret_value())
        with closing(store), tempfile.TemporaryDirectory(prefix="devledger-") as scratch:
            async with connect(options.kubeconfig, manager=archive.NAME) as client:
                await Archive(options, client, store, Path(scratch)).run()

    process.run("devledger archive", work)
