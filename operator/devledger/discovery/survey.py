"""One look at the node: every device of every resource, and what stands in the way."""

from typing import NamedTuple

from pydantic import Field

from devledger.api import limits
from devledger.api.merge import EffectiveSpec
from devledger.api.model import Model
from devledger.api.spec import ResourceSpec
from devledger.api.status import Problem, Source, SourceState
from devledger.discovery.device import Found
from devledger.discovery.host import Host, explain, is_below
from devledger.discovery.nvml import GpuReading
from devledger.discovery.resources import scan_resource
from devledger.discovery.scan import Scan, printable
from devledger.discovery.usb import USB_DEVICES, Bus

# Enough to show a pattern, where a glob makes the same mistake for every match.
_PROBLEMS_PER_RESOURCE = 5


class Survey(Model):
    devices: list[Found] = Field(default_factory=list)
    """Those of every resource in force, and the GPUs that none claims. `ignore` is not applied."""
    resources: list[ResourceSpec] = Field(default_factory=list)
    """In force. A resource whose configuration is unusable here stands with its last good one, if it had one."""
    problems: list[Problem] = Field(default_factory=list)
    sources: list[Source] = Field(default_factory=list)
    directories: list[str] = Field(default_factory=list)
    """Where a change means that the next survey may differ, as this process finds them."""


class _Outcome(NamedTuple):
    resource: ResourceSpec | None
    devices: list[Found]
    problems: list[Problem]


class _Surveyor:
    def __init__(self, host: Host, gpus: GpuReading, previous: Survey) -> None:
        self.host, self.gpus, self.previous = host, gpus, previous
        self.bus = Bus(host, previous.devices)
        self.watched: set[str] = set()
        self.failures: dict[str, str] = {}

    def resource(self, wanted: ResourceSpec, where: str, room: int) -> _Outcome:
        last_good = next((each for each in self.previous.resources if each.name == wanted.name), None)
        known = [found for found in self.previous.devices if found.row.resource == wanted.name]

        def attempt(resource: ResourceSpec) -> tuple[Scan, list[Found]]:
            scan = Scan(self.host, self.bus, self.watched, resource.serve)
            return scan, scan_resource(scan, resource, where, self.gpus.devices, known, room)

        faults: list[Problem] = []
        try:
            self._check_mounts(known)
            scan, devices = attempt(wanted)
            if not scan.faults:
                return _Outcome(wanted, devices, scan.notes[:_PROBLEMS_PER_RESOURCE])
            faults = scan.faults[:_PROBLEMS_PER_RESOURCE]
            if last_good is None:
                return _Outcome(None, [], faults)
            return _Outcome(last_good, devices if last_good == wanted else attempt(last_good)[1], faults)
        except OSError as error:
            self.failures["usb" if "usb" in str(error.filename).split("/") else "paths"] = printable(explain(error))
            return _Outcome(last_good, [found.with_row(stale=True) for found in known], faults)

    def _check_mounts(self, known: list[Found]) -> None:
        """Devices come and go, but /dev and the bus do not: without them the agent has lost its view of the host."""
        if any(is_below(each.host_path, "/dev") for found in known for each in found.attachments):
            self.host.find("/dev")
        if any(found.row.source == "usb" for found in known):
            self.host.find(USB_DEVICES)

    def source(self, name: str, present: bool) -> Source:
        if name in self.failures:
            return Source(name=name, state=SourceState.FAILED, message=self.failures[name])
        return Source(name=name, state=SourceState.READY if present else SourceState.ABSENT)


def survey(host: Host, spec: EffectiveSpec, gpus: GpuReading, previous: Survey) -> Survey:
    surveyor = _Surveyor(host, gpus, previous)
    devices: list[Found] = []
    resources, problems = [], []
    # The devices that later resources already have count from the start, so that one wide glob cannot push them out.
    later = {resource.name for resource in spec.resources}
    for position, wanted in enumerate(spec.resources):
        later.discard(wanted.name)
        taken = len(devices) + sum(found.row.resource in later for found in previous.devices)
        where = spec.origins.get(wanted.name, f"resources[{position}]")
        outcome = surveyor.resource(wanted, where, max(limits.DEVICES_PER_NODE - taken, 0))
        resources += [outcome.resource] if outcome.resource else []
        devices += outcome.devices
        problems += outcome.problems
    claimed = {found.hardware for found in devices}
    return Survey(
        devices=devices + [gpu for gpu in gpus.devices if gpu.hardware not in claimed],
        resources=resources,
        problems=(problems + gpus.problems)[: limits.PROBLEMS],
        sources=[surveyor.source("paths", True), surveyor.source("usb", host.exists(USB_DEVICES)), gpus.source],
        directories=sorted({host.real(path) for path in surveyor.watched if printable(path) == path}),
    )
