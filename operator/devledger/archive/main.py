"""Builds the archive's parts and runs them. One task group owns every task, so a failure of any ends the process."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from prometheus_client.core import Metric

from devledger.api import archive
from devledger.archive.answers import Answers
from devledger.archive.copier import Copier
from devledger.archive.front_door import FrontDoor
from devledger.archive.registration import Registration
from devledger.archive.resources import build_resources
from devledger.archive.router import Router
from devledger.archive.settings import ArchiveSettings
from devledger.archive.store.store import Store
from devledger.archive.volume import retain_volume
from devledger.cluster.certificate import ARCHIVE, Certificate
from devledger.cluster.client import Client, connect
from devledger.runtime import logs, probes, process, settings
from devledger.runtime.probes import counter, gauge

# The name and help text of the metric for each key of `Copier.counts`.
_COPIER_METRICS = {
    "holds": ("devledger_archive_holds_total", "Records of holds that were added or changed."),
    "changes": ("devledger_archive_changes_total", "Hardware changes that were added."),
    "gaps": ("devledger_archive_gaps_total", "Times that holds left a node's history before they were copied."),
    "unreadable": ("devledger_archive_unreadable_total", "Versions of objects that were skipped as unreadable."),
}


class Archive:
    def __init__(self, options: ArchiveSettings, client: Client, store: Store, scratch: Path) -> None:
        """`scratch` is a private directory for the files of the serving certificate."""
        self._options = options
        self._client = client
        self._copier = Copier(client, store, options.retention, options.watch_timeout)
        answers = Answers(client, store, self._copier)
        self._router = Router(client, build_resources(answers), self._copier.clock)
        self._certificate = Certificate(client, ARCHIVE, options.namespace, options.certificate_lifetime, scratch)
        self._front_door = FrontDoor(client, self._certificate, self._router.handle, options.watch_timeout)
        self._registration = Registration(client, options.namespace, options.service_port, self._get_ca_bundle)

    async def run(self) -> None:
        checks = probes.Probes(self._check_liveness, self._check_readiness, self._collect_metrics)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(probes.serve(self._options.listen, checks))
                tasks.create_task(self._certificate.run())
                tasks.create_task(self._front_door.watch.run())
                tasks.create_task(self._front_door.run(self._options.api_listen))
                tasks.create_task(self._registration.run())
                tasks.create_task(self._copier.run())
                if self._options.retain_claim:
                    tasks.create_task(retain_volume(self._client, self._options.namespace, self._options.retain_claim))
        except asyncio.CancelledError:
            await self._registration.withdraw()
            raise

    def _get_ca_bundle(self) -> bytes | None:
        """Returns what the API server must trust in order to call the archive, or None while it is not listening."""
        if self._front_door.why_closed or not self._certificate.serving:
            return None
        return self._certificate.serving.ca_bundle

    def _check_liveness(self) -> str | None:
        """Returns why the process should be restarted, if it should."""
        watches = [self._front_door.watch]
        if self._copier.migrated:  # The copier starts its watches only then.
            watches += self._copier.watches
        for watch in watches:
            if watch.is_stuck:
                return f"the watch on {watch.kind.plural} is stuck"
        return None

    def _check_readiness(self) -> str | None:
        """Returns why the archive is not ready, if it is not.

        The database does not count. An unready archive loses its APIService, and could then not report that problem.
        """
        return self._front_door.why_closed

    def _collect_metrics(self) -> Iterator[Metric]:
        yield probes.build_api_request_counter(self._client.requests)
        stalled = self._copier.problem is not None
        yield gauge("devledger_archive_stalled", "1 while the database refuses a write.", "", {(): stalled})
        for key, (name, help_text) in _COPIER_METRICS.items():
            yield counter(name, help_text, "", {(): self._copier.counts[key]})
        yield counter("devledger_archive_requests_total", "Lists asked for.", "resource code", self._router.requests)


def main(arguments: list[str]) -> None:
    options = settings.load(ArchiveSettings, "devledger archive", arguments)
    logs.configure(options)

    async def run_archive(_: process.ClaimSignals) -> None:
        store = Store(options.database_url.get_secret_value())
        with closing(store), tempfile.TemporaryDirectory(prefix="devledger-") as scratch:
            async with connect(options.kubeconfig, manager=archive.NAME) as client:
                await Archive(options, client, store, Path(scratch)).run()

    process.run("devledger archive", run_archive)
