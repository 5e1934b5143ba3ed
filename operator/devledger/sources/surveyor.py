"""Builds surveys: all devices of all resources on a node, with the problems that were found on the way.

A surveyor keeps two things from one survey to the next. Its memo spares it from reading files that have not changed.
Its last survey supplies the last good configuration of a resource whose edit is unusable, and the objects to reuse for
whatever has not changed. The rest of the agent compares those objects by identity to skip work.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from devledger.api import limits, status
from devledger.api.merge import EffectiveSpec
from devledger.api.spec import ResourceSpec
from devledger.api.status import Problem, SourceState
from devledger.devices.device import HostDevice
from devledger.devices.identity import separate_equal_serials, with_hardware_id
from devledger.devices.survey import Reading, Survey
from devledger.sources.deadline import Lookup
from devledger.sources.host import Host, describe_os_error
from devledger.sources.hotplug import find_new_devices, list_unique_keys
from devledger.sources.islands import discover_topology
from devledger.sources.naming import NamedDevice
from devledger.sources.overlaps import mark_devices_in_two_resources
from devledger.sources.resources import Resource, scan_resource
from devledger.sources.source import CONTAINER_RUNTIME, Match, ScanContext, Source, makes_resource_unusable

# A glob can make the same mistake for every match. This many problems are enough to show the pattern.
_MAX_PROBLEMS_PER_REASON = 5


class _PublishedDevice(NamedTuple):
    built: HostDevice
    """The object that the scan built. Holding it keeps Python from reusing its `id()`."""
    published: HostDevice
    """The equal object that surveys contain, which may be an older one."""


class Surveyor:
    """Surveys one host again and again. The first survey reads everything, and a later one only what has changed."""

    def __init__(self, host: Host, sources: Sequence[Source], last: Survey) -> None:
        self.last_survey = last
        self.scan = ScanContext(host)
        self.directories_to_watch: frozenset[str] = frozenset()
        """The local directories in which a change may alter the next survey. It is safe to read during a scan."""
        self._sources = sources
        self._spec: EffectiveSpec | None = None
        # The resources as the spec asks for them, and as they are in force. They differ while an edit is unusable.
        self._desired: dict[str, Resource] = {}
        self._in_force = {spec.name: Resource.from_spec(spec, spec.name, sources) for spec in last.resources}
        self._used_keys: set[Hashable] = set()
        self._published_by_object_id: dict[int, _PublishedDevice] = {}

    def survey(
        self,
        spec: EffectiveSpec,
        readings: Mapping[str, Reading],
        changed: Iterable[Lookup] = (),
        *,
        drop_unused: bool = False,
        container_runtime: str = "",
    ) -> Survey:
        """Surveys the host, given the lookups that may have changed since the last survey.

        If nothing differs, the result is the same object as the last survey. Otherwise each unchanged device and
        resource in it is the same object as before. `drop_unused` also frees what the memo no longer needs.
        """
        self._begin_scan(spec, readings, changed, container_runtime)
        named_devices, problems, source_errors = self._scan_resources()
        named_devices, overlap_problems = mark_devices_in_two_resources(self.scan, named_devices)
        problems += overlap_problems
        self._used_keys = set(list_unique_keys(named_devices))

        ordered_readings = [readings[source.name] for source in self._sources if source.name in readings]
        devices = [named.device for named in named_devices]
        devices += _list_unclaimed_devices(ordered_readings, devices)
        for reading in ordered_readings:
            problems += reading.problems

        self.scan.problems = []
        devices, detected = self._assign_hardware_ids(devices, self._detect_devices(named_devices))
        resources = tuple(self._fill_in_topology(resource, devices) for resource in self._in_force.values())
        problems += _abridge_problems(problem for problem in self.scan.problems if problem not in problems)
        # The problems that make a resource unusable come first, so that the limit does not cut them off.
        problems.sort(key=makes_resource_unusable, reverse=True)

        source_statuses = []
        needed = []
        for source in self._sources:
            source_status = self._compute_source_status(source, source_errors.get(source.name))
            source_statuses.append(source_status)
            if source.needed and source_status.state == SourceState.ABSENT:
                needed.append(source.needed)

        survey = Survey(
            devices=self._reuse_unchanged_devices(devices),
            resources=resources,
            problems=tuple(problems[: limits.PROBLEMS]),
            sources=tuple(source_statuses),
            readings=tuple(ordered_readings),
            needed=tuple(needed),
            detected=detected,
            contested_ids={name: entries for name, entries in self.scan.contested_ids.items() if name in self._desired},
            shared_usb_serials=dict(list(self.scan.shared_usb_serials.items())[-limits.DEVICES_PER_NODE :]),
        )
        if drop_unused:
            self.scan.drop_unused()
        self.directories_to_watch = frozenset(self.scan.directories_to_watch)
        if survey != self.last_survey:
            self.last_survey = survey
        return self.last_survey

    def try_add_new_files(self, paths: Collection[str]) -> bool:
        """Adds the devices of these new host files to the last survey, or returns False if that takes a scan."""
        last = self.last_survey
        if any(makes_resource_unusable(problem) for problem in last.problems):
            return False
        if any(source.state is SourceState.FAILED for source in last.sources):
            return False
        try:
            added = find_new_devices(self.scan, self._in_force.values(), paths, self._used_keys, len(last.devices))
        except OSError:
            return False
        if not added:
            return False
        self._used_keys.update(list_unique_keys(added))
        new_devices = tuple(named.device for named in added)
        self.last_survey = replace(last, devices=(*last.devices, *new_devices))
        return True

    def _begin_scan(
        self, spec: EffectiveSpec, readings: Mapping[str, Reading], changed: Iterable[Lookup], container_runtime: str
    ) -> None:
        changed_keys = [name for name, reading in readings.items() if reading is not self.scan.readings.get(name)]
        if container_runtime != self.scan.container_runtime:
            changed_keys.append(CONTAINER_RUNTIME)
        self.scan.begin_scan(changed, changed_keys)
        self.scan.container_runtime = container_runtime
        self.scan.previous_devices = self.last_survey.devices
        self.scan.contested_ids = dict(self.last_survey.contested_ids)
        self.scan.shared_usb_serials = dict(self.last_survey.shared_usb_serials)
        self.scan.readings = readings
        if spec is not self._spec:
            self._desired = {resource.name: self._build_resource(spec, resource) for resource in spec.resources}
            self._spec = spec

    def _build_resource(self, spec: EffectiveSpec, resource_spec: ResourceSpec) -> Resource:
        """Binds a resource to the sources. An unedited one is reused, since its groups are keys of the memo."""
        name = resource_spec.name
        field_path = spec.origins.get(name) or f"resources[{spec.resources.index(resource_spec)}]"
        for existing in (self._in_force.get(name), self._desired.get(name)):
            if existing and existing.spec == resource_spec:
                if existing.field_path == field_path:
                    return existing
                return Resource.from_spec(existing.spec, field_path, self._sources)
        return Resource.from_spec(resource_spec, field_path, self._sources)

    def _scan_resources(self) -> tuple[list[NamedDevice], list[Problem], dict[str, str]]:
        """Decides which configuration of each resource is in force. Returns the devices, problems and source errors."""
        previous_by_resource: dict[str | None, list[HostDevice]] = defaultdict(list)
        for device in self.last_survey.devices:
            previous_by_resource[device.row.resource].append(device)
        # The devices that later resources already have count from the start, so that a wide glob cannot push them out.
        reserved_count = sum(len(previous_by_resource[name]) for name in self._desired)

        in_force: dict[str, Resource] = {}
        named_devices: list[NamedDevice] = []
        problems: list[Problem] = []
        source_errors: dict[str, str] = {}
        for name, desired in self._desired.items():
            previous_devices = previous_by_resource[name]
            reserved_count -= len(previous_devices)
            max_devices = max(limits.DEVICES_PER_NODE - len(named_devices) - reserved_count, 0)
            self.scan.problems = []
            result = scan_resource(self.scan, desired, previous_devices, max_devices)
            faults = [problem for problem in self.scan.problems if makes_resource_unusable(problem)]
            problems += _abridge_problems(faults or self.scan.problems)
            source_errors |= result.source_errors

            last_good = self._in_force.get(name)
            if faults and last_good is None:
                continue
            # An unusable edit is not applied, and neither is one that a failed source cannot check.
            if (faults or result.source_errors) and last_good and last_good.spec is not desired.spec:
                in_force[name] = last_good
                result = scan_resource(self.scan, last_good, previous_devices, max_devices)
                source_errors |= result.source_errors
            else:
                in_force[name] = desired
            named_devices += result.named_devices
        self._in_force = in_force
        return named_devices, problems, source_errors

    def _detect_devices(self, named_devices: Sequence[NamedDevice]) -> tuple[HostDevice, ...]:
        """Returns the devices that the sources detect and that no resource has."""
        matches: list[Match] = []
        stale_devices: list[HostDevice] = []
        for source in self._sources:
            try:
                matches += self.scan.remember(_run_detection, source)
            except OSError as error:
                # Nobody has asked for these devices, so this problem does not make the inventory less ready.
                message = f"the source {source.name} has failed: {describe_os_error(error)}"
                self.scan.report("DetectionFailed", None, message)
                for device in self.last_survey.detected:
                    if device.row.source == source.name:
                        stale_devices.append(device.replace_in_row(stale=True))

        claimed_parts: set[str] = set()
        if matches:  # Most nodes detect nothing, and skip this pass over all devices.
            for named in named_devices:
                claimed_parts.update(named.match.exclusive_parts)
        unclaimed = [match.device for match in matches if claimed_parts.isdisjoint(match.exclusive_parts)]
        return (*unclaimed, *stale_devices)[: limits.DEVICES_PER_NODE]

    def _assign_hardware_ids(
        self, devices: list[HostDevice], detected: Sequence[HostDevice]
    ) -> tuple[list[HostDevice], tuple[HostDevice, ...]]:
        """Identifies the devices that are in no resource, and makes sure that no two devices share a hardware ID."""
        node = self.scan.host.node_name
        identified = [with_hardware_id(node, device) for device in (*devices, *detected)]
        separated = separate_equal_serials(node, identified)
        return list(separated[: len(devices)]), tuple(separated[len(devices) :])

    def _fill_in_topology(self, resource: Resource, devices: Sequence[HostDevice]) -> ResourceSpec:
        """Returns the resource's spec, with the islands that were found in place of `topology: discovered`."""
        spec = resource.spec
        if spec.topology != "discovered":
            return spec
        resource_devices = [device for device in devices if device.row.resource == spec.name]
        spec = spec.replace(topology=discover_topology(resource_devices))
        if resource_devices and spec.topology is None:
            message = "no islands are known, since that takes whole GPUs of an `nvml` or `drm` group; list them instead"
            self.scan.report("NoTopology", f"{resource.field_path}.topology", message)
        for previous_spec in self.last_survey.resources:
            if previous_spec == spec:
                return previous_spec
        return spec

    def _compute_source_status(self, source: Source, error: str | None) -> status.Source:
        if error:
            return status.Source(name=source.name, state=SourceState.FAILED, message=error)
        if reading := self.scan.readings.get(source.name):
            return reading.source
        state = SourceState.READY if source.is_present(self.scan.host) else SourceState.ABSENT
        return status.Source(name=source.name, state=state)

    def _reuse_unchanged_devices(self, devices: Sequence[HostDevice]) -> tuple[HostDevice, ...]:
        """Replaces each device with the last survey's object if the two are equal.

        Comparing devices is slow, and the memo returns the same objects in scan after scan. So each object is compared
        once, when it has just been built, and the outcome is cached under its `id()`.
        """
        cache = self._published_by_object_id
        newly_built = [device for device in devices if id(device) not in cache]
        if newly_built:
            new_ids = {device.row.id for device in newly_built}
            previous_by_key = {device.key: device for device in self.last_survey.devices if device.row.id in new_ids}
            for device in newly_built:
                previous = previous_by_key.get(device.key)
                if previous is not None and previous == device:
                    cache[id(device)] = _PublishedDevice(device, previous)
                else:
                    cache[id(device)] = _PublishedDevice(device, device)
        if len(cache) > len(devices):
            self._published_by_object_id = {id(device): cache[id(device)] for device in devices}
        return tuple([cache[id(device)].published for device in devices])


def _run_detection(scan: ScanContext, source: Source) -> Sequence[Match]:
    return source.detect(scan)


def _list_unclaimed_devices(readings: Sequence[Reading], claimed_devices: Sequence[HostDevice]) -> list[HostDevice]:
    """Returns the devices of the readings that no resource has."""
    listed_devices: list[HostDevice] = []
    for reading in readings:
        listed_devices += reading.devices
    if not listed_devices:
        return []
    claimed_hardware = {device.hardware for device in claimed_devices}
    return [device for device in listed_devices if device.hardware not in claimed_hardware]


def _abridge_problems(problems: Iterable[Problem]) -> list[Problem]:
    """Drops repeated problems, and keeps the first few of each reason. The last one kept says how many were omitted."""
    problems_by_reason: dict[str, list[Problem]] = defaultdict(list)
    for problem in dict.fromkeys(problems):
        problems_by_reason[problem.reason].append(problem)
    abridged: list[Problem] = []
    for similar_problems in problems_by_reason.values():
        abridged += similar_problems[:_MAX_PROBLEMS_PER_REASON]
        omitted_count = len(similar_problems) - _MAX_PROBLEMS_PER_REASON
        if omitted_count > 0:
            last = abridged[-1]
            abridged[-1] = last.replace(message=f"{last.message} (and {omitted_count} more like it)")
    return abridged
