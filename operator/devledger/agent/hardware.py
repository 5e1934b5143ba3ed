"""Keeps the survey of the host's devices current. `run` owns its tasks, and ends when it is cancelled."""

import asyncio
import time
from collections.abc import Callable, Iterable
from enum import Enum, auto
from pathlib import Path

from devledger.agent.directories import DirectoryWatch
from devledger.agent.specs import Configuration
from devledger.api.merge import EffectiveSpec
from devledger.api.spec import ResourceSpec
from devledger.api.status import Health
from devledger.discovery.device import Found
from devledger.discovery.foreign import Resolver
from devledger.discovery.host import Host
from devledger.discovery.nvml import GpuReading, read_gpus
from devledger.discovery.survey import Survey, survey
from devledger.discovery.xids import watch_xids
from devledger.runtime.process import wait

_SETTLE_SECONDS = 0.5  # udev and sysfs may finish a moment after the device's file appears.
_POLL_SECONDS = 2
_XID_SECONDS = 600  # Nothing announces the end of an Xid's fault, so a GPU recovers after this long without one.


class News(Enum):
    """What a scan has found."""

    NOTHING = auto()
    MORE_DEVICES = auto()
    """New devices under the same spec, and nothing that concerns a held one."""
    ANYTHING = auto()


class Hardware:
    def __init__(self, host: Host, changed: Callable[[News], None], *, xids: bool = False) -> None:
        self.host = host
        self.configuration = Configuration()
        """The configuration that `survey` was made under."""
        self.gpus = GpuReading()
        self.survey = Survey()
        self.resolver = Resolver(host, [])
        self.surveyed = asyncio.Event()
        self._changed = changed
        self._xids = xids
        self._wanted = self.configuration
        self._faults: dict[str, tuple[int, float]] = {}
        self._earlier: list[tuple[ResourceSpec, Survey]] = []
        self._stirred = False
        self._rescan = asyncio.Event()
        self._reprobe = asyncio.Event()
        self._directories = DirectoryWatch(self._entry_changed)

    def restore(self, configuration: Configuration, gpus: GpuReading, last: Survey) -> None:
        self.configuration = self._wanted = configuration
        self.gpus, self.survey = gpus, last

    def configure(self, configuration: Configuration) -> None:
        if configuration != self._wanted:
            if configuration.spec.period_seconds != self._wanted.spec.period_seconds:
                self._reprobe.set()
            self._wanted = configuration
            self._rescan.set()

    def rescan(self) -> None:
        self._rescan.set()

    @property
    def current(self) -> bool:
        return self.surveyed.is_set() and self.configuration is self._wanted

    def devices_of(self, resource: ResourceSpec, known: Iterable[Found] = ()) -> list[Found]:
        """What a resource has now, also one that is no longer in force but whose devices are still held."""
        if resource in self.survey.resources:
            return [device for device in self.survey.devices if device.row.resource == resource.name]
        seen = next((seen for earlier, seen in self._earlier if earlier == resource), None)
        if seen is None:
            # Where the old spec has become invalid, which may be why it was edited, its last good answer stands.
            last = Survey(resources=[resource], devices=list(known))
            seen = survey(self.host, EffectiveSpec(resources=[resource]), self._gpus_with_faults(), last)
            self._earlier.append((resource, seen))
            self._follow()
        return [device for device in seen.devices if device.row.resource == resource.name]

    def _follow(self) -> bool:
        surveys = (self.survey, *(seen for _, seen in self._earlier))
        return self._directories.follow(Path(directory) for each in surveys for directory in each.directories)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._directories.run())
            self.gpus = await read_gpus(self.host, self.gpus)
            tasks.create_task(self._probe_gpus())
            tasks.create_task(self._scan())
            if self._xids:
                tasks.create_task(watch_xids(self.host, self._fault))

    def _entry_changed(self, name: str) -> None:
        self._stirred = True
        self._rescan.set()
        if name.startswith("nvidia"):
            self._reprobe.set()

    def _fault(self, uuid: str, xid: int) -> None:
        self._faults[uuid] = xid, time.monotonic()
        self._rescan.set()

    def _gpus_with_faults(self) -> GpuReading:
        def judged(gpu: Found) -> Found:
            xid, at = self._faults.get(gpu.row.parent or gpu.row.id, (0, 0))
            if not xid or time.monotonic() - at > _XID_SECONDS:
                return gpu
            return gpu.with_row(health=Health.UNHEALTHY, reason="XidError", message=f"the driver reported Xid {xid}")

        return self.gpus.replace(devices=[judged(gpu) for gpu in self.gpus.devices])

    async def _probe_gpus(self) -> None:
        while True:
            if await wait(self._reprobe, self._wanted.spec.period_seconds):
                await asyncio.sleep(_SETTLE_SECONDS)
            self.gpus = await read_gpus(self.host, self.gpus)
            self._rescan.set()

    async def _scan(self) -> None:
        while True:
            wanted, stirred, self._stirred = self._wanted, self._stirred, False
            result = await asyncio.to_thread(survey, self.host, wanted.spec, self._gpus_with_faults(), self.survey)
            moved = result != self.survey or not self.surveyed.is_set()
            same_spec = self.surveyed.is_set() and wanted is self.configuration and not self._earlier
            news = News.NOTHING if same_spec and not moved else News.ANYTHING
            if moved:
                # A device that is as it was stays the same object, which makes every later comparison quick.
                known = {device.key: device for device in self.survey.devices}
                devices = [known[each.key] if known.get(each.key) == each else each for each in result.devices]
                if same_spec and sum(known.get(each.key) is each for each in devices) == len(known) < len(devices):
                    news = News.MORE_DEVICES
                self.survey = result.replace(devices=devices)
            # Anew each time, since it also looks at files that no spec names.
            self.resolver = Resolver(self.host, self.survey.devices)
            self.configuration = wanted
            watching_more = self._follow()
            self._earlier.clear()
            self.surveyed.set()
            self._changed(news)
            if not watching_more:
                longest = wanted.spec.period_seconds * 1.5 if self._directories.complete else _POLL_SECONDS
                await wait(self._rescan, _SETTLE_SECONDS if moved or stirred else longest)
