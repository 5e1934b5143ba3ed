"""Keeps the survey of the host's devices current.

One task scans whenever there is work, and reads only what depends on a change. Three things give it work:

- inotify reports changes in the directories that the scans have read. New files may take the fast path of `hotplug`.
- A `SourceReader` has a new reading.
- The check finds a change that inotify cannot report, as in sysfs. It repeats every lookup of the scans, once a period
  and after each burst of events. It runs in its own thread, so that a hot-plug event never waits for it.
"""

import asyncio
import posixpath
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from devledger.api.merge import EffectiveSpec
from devledger.api.spec import ResourceSpec
from devledger.api.status import Health
from devledger.devices.device import HostDevice
from devledger.devices.survey import Reading, Survey
from devledger.runtime.process import wait_and_clear
from devledger.sources.builtin import create_sources
from devledger.sources.deadline import Lookup
from devledger.sources.directories import DirectoryWatch
from devledger.sources.host import Host, read_file_status
from devledger.sources.memo import list_affected_lookups
from devledger.sources.nvidia.probe import UseQuestion
from devledger.sources.nvidia.source import Nvidia
from devledger.sources.readers import SETTLE_SECONDS, SourceReader
from devledger.sources.surveyor import Surveyor

# The longest time between checks while some directory cannot be watched.
_POLL_SECONDS = 2
# The longest time for which a check waits for a burst of events to end.
_MAX_SETTLE_SECONDS = 3


@dataclass
class _PendingWork:
    """What the next scan must take into account."""

    changed_lookups: set[Lookup] = field(default_factory=set)
    check_everything: bool = False
    """It is unknown what has changed, so the scan repeats every lookup first."""
    drop_unused: bool = False
    """The scan also frees the memo's unused steps, and the retired resources that nobody asks about."""
    new_files: set[str] | None = field(default_factory=set)
    """Host paths that no scan has looked at, for the fast path. It is None if more has happened than that."""


@dataclass
class _RetiredResource:
    """A resource that is no longer in force, but is still surveyed because pods hold its devices."""

    spec: EffectiveSpec
    surveyor: Surveyor
    recently_requested: bool = True


class HostWatcher:
    """Surveys a host while `run` runs, and calls `changed` after every scan."""

    def __init__(self, host: Host, spec: EffectiveSpec, last: Survey, changed: Callable[[], None]) -> None:
        self.host = host
        self.survey = last
        """The latest survey. It stays the same object while nothing changes, as does each device and resource in it."""
        self.spec = spec
        """The spec object that `survey` was made under."""
        self.first_scan_done = asyncio.Event()
        """Is set after the first scan. Until then, `survey` is the one that was passed in."""
        self.scan_count = 0
        """The number of complete scans so far."""
        self._on_scan = changed
        self._desired_spec = spec
        self._desired_runtime = ""
        self._surveyed_runtime = ""
        self._sources = create_sources()
        self._surveyor = Surveyor(host, self._sources, last)
        self._retired: list[_RetiredResource] = []
        self._pending = _PendingWork()
        self._scanning = False
        self._scan_requested = asyncio.Event()
        self._check_requested = asyncio.Event()
        saved_readings = {reading.source.name: reading for reading in last.readings}
        self._readers = [
            SourceReader(source, host, saved_readings.get(source.name), self._scan_requested.set)
            for source in self._sources
        ]
        self._directory_watch = DirectoryWatch(self._handle_file_event, full_paths=True)

    def configure(self, spec: EffectiveSpec) -> None:
        """Has the host surveyed under another spec. `self.spec` tells when that is done."""
        if spec is self._desired_spec:
            return
        if spec.period_seconds != self._desired_spec.period_seconds:
            # Wake the tasks that are waiting out the old period.
            self._check_requested.set()
            self.request_readings()
        self._desired_spec = spec
        self.rescan()

    def request_readings(self) -> None:
        """Asks each source for a reading before the period is over."""
        for reader in self._readers:
            reader.request_reading()

    async def read_gpus_early(self, question: UseQuestion, within_seconds: float) -> None:
        """If NVML's next reading is due within so many seconds, takes it now, and has its child answer the question.

        It does nothing while a GPU is unhealthy or stale, since the question would have to wait if that GPU hangs.
        """
        for reader in self._readers:
            if not isinstance(reader.source, Nvidia) or reader.reading is None:
                continue
            rows = [device.row for device in reader.reading.devices]
            is_sound = all(row.health == Health.HEALTHY and not row.stale for row in rows)
            if is_sound and reader.is_due_within(within_seconds, self._desired_spec.period_seconds):
                reader.source.use_question = question
                await reader.read()

    def set_container_runtime(self, version: str) -> None:
        """Takes the Node's `containerRuntimeVersion`. It decides how a container gets an NVIDIA GPU."""
        if version != self._desired_runtime:
            self._desired_runtime = version
            self.rescan()

    @property
    def has_scanned_for_runtime(self) -> bool:
        return self._surveyed_runtime == self._desired_runtime

    def rescan(self) -> None:
        """Asks for a scan that first repeats every lookup, in place of relying on inotify."""
        self._pending.check_everything = True
        self._scan_requested.set()

    def get_resource_devices(self, resource: ResourceSpec, known: Iterable[HostDevice]) -> tuple[HostDevice, ...]:
        """Returns the current devices of a resource. `known` are its devices as they were last seen.

        The resource may be one that is no longer in force but whose devices are still held. It is then surveyed like
        the others, for as long as somebody keeps asking about it.
        """
        survey = self.survey
        if resource not in survey.resources:
            retired = self._find_retired(resource) or self._add_retired(resource, known)
            retired.recently_requested = True
            survey = retired.surveyor.last_survey
        return tuple(device for device in survey.devices if device.row.resource == resource.name)

    async def run(self) -> None:
        """Runs all of the watcher's tasks until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._directory_watch.run())
            for reader in self._readers:
                tasks.create_task(reader.run(lambda: self._desired_spec.period_seconds))
            first_readings = [reader.wait_for_first_reading() for reader in self._readers]
            await asyncio.gather(*first_readings)
            tasks.create_task(self._check_periodically())
            self._scan_requested.set()
            while await wait_and_clear(self._scan_requested, None):
                await self._scan()

    def _find_retired(self, resource: ResourceSpec) -> _RetiredResource | None:
        for retired in self._retired:
            if retired.spec.resources == [resource]:
                return retired
        return None

    def _add_retired(self, resource: ResourceSpec, previous_devices: Iterable[HostDevice]) -> _RetiredResource:
        # The old spec may have become invalid, which may be why it was edited. Starting from a survey in which it is in
        # force makes the surveyor keep its devices even so.
        surveyor = Surveyor(self.host, self._sources, Survey(tuple(previous_devices), (resource,)))
        retired = _RetiredResource(EffectiveSpec(resources=[resource]), surveyor)
        self._retired.append(retired)
        surveyor.survey(retired.spec, self._collect_readings(), container_runtime=self._surveyed_runtime)
        self._update_watches()
        return retired

    def _drop_unrequested_retired(self) -> None:
        """Stops surveying the retired resources that nobody has asked about since the last call."""
        self._retired = [retired for retired in self._retired if retired.recently_requested]
        for retired in self._retired:
            retired.recently_requested = False

    def _collect_readings(self) -> dict[str, Reading]:
        return {reader.source.name: reader.reading for reader in self._readers if reader.reading}

    def _list_surveyors(self) -> list[Surveyor]:
        return [self._surveyor] + [retired.surveyor for retired in self._retired]

    def _update_watches(self) -> None:
        directories: list[Path] = []
        for surveyor in self._list_surveyors():
            directories += [Path(path) for path in surveyor.directories_to_watch]
        was_complete = self._directory_watch.is_watching_all
        watch_added = self._directory_watch.set_directories(directories)
        if watch_added:
            self.rescan()  # The directory may have changed between the scan and the start of its watch.
        if was_complete and not self._directory_watch.is_watching_all:
            self._check_requested.set()  # The check must switch to polling.

    def _handle_file_event(self, local_path: str) -> None:
        """Turns an inotify event into work for the next scan. The path is empty if the event names no file."""
        for reader in self._readers:
            if reader.source.is_affected_by_file(posixpath.basename(local_path)):
                reader.request_reading()

        lookups = list_affected_lookups(local_path)
        # A running scan may be about to depend on any file, so no event is ignored meanwhile.
        if local_path and not self._scanning and not self._is_any_lookup_used(lookups):
            return
        self._pending.changed_lookups |= lookups
        if not local_path:
            self._pending.check_everything = True
        if self._scanning or self._surveyor.scan.depends_on_any({(read_file_status, local_path)}):
            self._pending.new_files = None  # A scan has seen this path or may have, so the fast path does not apply.
        elif self._pending.new_files is not None:
            local_root = self.host.to_local_path("/").rstrip("/")
            self._pending.new_files.add(local_path.removeprefix(local_root))
        self._scan_requested.set()
        self._check_requested.set()

    def _is_any_lookup_used(self, lookups: set[Lookup]) -> bool:
        return any(surveyor.scan.depends_on_any(lookups) for surveyor in self._list_surveyors())

    async def _check_periodically(self) -> None:
        while True:
            await self._wait_until_check_is_due()
            outdated = await asyncio.to_thread(_find_outdated_lookups, self._list_surveyors())
            self._pending.changed_lookups |= outdated
            self._pending.drop_unused = True
            self._scan_requested.set()

    async def _wait_until_check_is_due(self) -> None:
        """Returns at the end of the period, or after a request once the host has been quiet for a moment."""
        period = self._desired_spec.period_seconds
        if not self._directory_watch.is_watching_all:
            period = min(period, _POLL_SECONDS)
        requested = await wait_and_clear(self._check_requested, period)
        deadline = time.monotonic() + _MAX_SETTLE_SECONDS
        while requested and time.monotonic() < deadline:
            requested = await wait_and_clear(self._check_requested, SETTLE_SECONDS)

    async def _scan(self) -> None:
        spec = self._desired_spec
        container_runtime = self._desired_runtime
        readings = self._collect_readings()
        work = self._pending
        self._pending = _PendingWork()

        if self._try_fast_path(work, readings):
            # The memo has not been told of these changes. The scan after the next check catches up on them.
            self._pending.changed_lookups |= work.changed_lookups
            self.survey = self._surveyor.last_survey
            self._on_scan()
            return

        if work.drop_unused:
            self._drop_unrequested_retired()
        specs_by_surveyor = {self._surveyor: spec}
        for retired in self._retired:
            specs_by_surveyor[retired.surveyor] = retired.spec
        self._scanning = True
        await asyncio.to_thread(_run_surveys, specs_by_surveyor, readings, container_runtime, work)
        self._scanning = False

        self.survey = self._surveyor.last_survey
        self.spec = spec
        self._surveyed_runtime = container_runtime
        self._update_watches()
        self.scan_count += 1
        self.first_scan_done.set()
        self._on_scan()

    def _try_fast_path(self, work: _PendingWork, readings: dict[str, Reading]) -> bool:
        """Adds new files to the survey without a scan, if nothing else has happened. Says whether it did."""
        if not work.new_files or work.check_everything or work.drop_unused or self._retired:
            return False
        if readings != self._surveyor.scan.readings:
            return False
        return self._surveyor.try_add_new_files(work.new_files)


def _run_surveys(
    specs_by_surveyor: dict[Surveyor, EffectiveSpec],
    readings: dict[str, Reading],
    container_runtime: str,
    work: _PendingWork,
) -> None:
    changed_lookups = work.changed_lookups
    if work.check_everything:
        changed_lookups = changed_lookups | _find_outdated_lookups(specs_by_surveyor)
    drop_unused = work.drop_unused or work.check_everything
    for surveyor, spec in specs_by_surveyor.items():
        surveyor.survey(spec, readings, changed_lookups, drop_unused=drop_unused, container_runtime=container_runtime)


def _find_outdated_lookups(surveyors: Iterable[Surveyor]) -> set[Lookup]:
    outdated: set[Lookup] = set()
    for surveyor in surveyors:
        outdated |= surveyor.scan.find_outdated()
    return outdated
