"""The interface that every source implements, and the types that it works with during a scan."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from devledger.api.reasons import InventoryReason
from devledger.api.spec import GroupSpec, ResourceSpec
from devledger.api.status import Problem
from devledger.devices.device import HostDevice
from devledger.devices.survey import ConditionalProblem, Reading
from devledger.sources.host import Host
from devledger.sources.memo import Memo

CONTAINER_RUNTIME = "containerRuntime"
"""The key under which the memo tracks the steps that depend on the node's container runtime."""


class Source(ABC):
    """Finds the devices for one kind of group in a spec. A subclass must implement only `match`."""

    name: ClassVar[str]
    """The source's field in a group, its entry in an inventory's `sources`, and the `source` of its rows."""
    needed: ClassVar[ConditionalProblem | None] = None
    """A problem to report if the source is absent although another plugin's resource needs it."""

    @abstractmethod
    def match(self, scan: "ScanContext", group: "Group") -> Sequence["Match"]:
        """Returns the devices of a group.

        It must read the host only through `scan`, since it is called again only when something that it has read there
        changes. If it raises `OSError`, the source becomes `Failed` and its devices stay as they were.
        """

    def match_new_files(self, scan: "ScanContext", group: "Group", paths: Collection[str]) -> Sequence["Match"] | None:
        """Returns the devices that these new host files add to a group, or None if only `match` can tell."""
        return None

    def detect(self, scan: "ScanContext") -> Sequence["Match"]:
        """Returns the devices to show in an inventory's `detected` unless a resource has them.

        The rules of `match` for reading the host apply here too.
        """
        return ()

    def suggest(self, scan: "ScanContext") -> Iterable[tuple[str, object]]:
        """Yields what `discover --suggest` should serve, as a resource's name and this source's field of a group."""
        return ()

    def is_present(self, host: Host) -> bool:
        """Says whether the host has this bus or service at all. A source with readings reports that in them instead."""
        return True

    async def read(self, host: Host, last: Reading | None) -> Reading | None:
        """Lists the source's devices without any configuration, or returns None if the source does not do that.

        It is called once in every `fingerprintPeriod`.
        """
        return None

    def is_affected_by_file(self, name: str) -> bool:
        """Says whether `read` should be called early when a file of this name appears or disappears."""
        return False


@dataclass(frozen=True, eq=False)
class Group:
    """One group of a resource.

    It stays the same object until its resource is edited, so it can be an argument of `scan.remember`.
    """

    spec: GroupSpec
    field_path: str
    """Where the group is in the spec, such as `resources[0].groups[1]`. Problems point there."""
    resource: ResourceSpec
    source: Source


@dataclass(frozen=True, eq=False, slots=True)
class Match:
    """A device as its source found it, before the group's `id`, `count` and `model` are applied."""

    device: HostDevice
    """The device under its default ID, which may still hold characters that an ID cannot have."""
    label: str
    """What messages call the device."""
    name: str
    """The value of the placeholder `{name}`."""
    exclusive_parts: tuple[str, ...] = ()
    """What belongs to this device alone, the main part first. A file appears as its `ResolvedFile.identity`.

    `overlaps` compares these to find a physical device that is matched twice.
    """
    contained_parts: tuple[str, ...] = ()
    """The identities of the files in its directories. A container gets them too, but they may be devices themselves."""
    may_share_hardware: bool = False
    """Other files may have the same ID and `hardware`. If some do, each gets its `name` appended to both."""
    placeholders: Mapping[str, str] = field(default_factory=dict)
    """Further placeholders that the group's `id` may use."""


class ScanContext(Memo):
    """Gives a source the host, the memo and the readings during a scan, and collects the problems that it reports."""

    def __init__(self, host: Host, previous_devices: Sequence[HostDevice] = ()) -> None:
        super().__init__(host)
        self.previous_devices = previous_devices
        """The devices of the last survey."""
        self.readings: Mapping[str, Reading] = {}
        """The latest readings, by the name of their source."""
        self.contested_ids: dict[str, Mapping[str, str]] = {}
        """Starts as the last survey's `contested_ids`, and `naming` adds to it."""
        self.shared_usb_serials: dict[str, str] = {}
        """Starts as the last survey's `shared_usb_serials`, and `usb.identity` adds to it."""
        self.container_runtime = ""
        """The Node's `containerRuntimeVersion`. It is empty while that is unknown."""

    def get_listed_devices(self, source: Source) -> Sequence[HostDevice]:
        """Returns the devices of the source's reading, and makes the running step depend on that reading."""
        self.depend_on(source.name)
        reading = self.readings.get(source.name)
        return reading.devices if reading else ()

    def get_container_runtime(self) -> str:
        """Returns `container_runtime`, and makes the running step depend on it."""
        self.depend_on(CONTAINER_RUNTIME)
        return self.container_runtime

    def had_devices_like(self, group: Group) -> bool:
        """Says whether the group's resource had devices of the group's source in the last survey."""
        for device in self.previous_devices:
            if device.row.source == group.source.name and device.row.resource == group.resource.name:
                return True
        return False

    def report(self, reason: str, field_path: str | None, message: str) -> None:
        self.problems.append(Problem(reason=reason, field=field_path, message=make_printable(message)))

    def report_no_match(self, field_path: str, message: str) -> None:
        self.report("GlobMatchesNothing", field_path, message)

    def report_invalid_spec(self, field_path: str, message: str) -> None:
        """Reports a mistake that makes the resource's configuration unusable on this node."""
        self.report(InventoryReason.INVALID_SPEC.value, field_path, message)

    def report_too_many(self, field_path: str, message: str) -> None:
        """Reports that a limit is exceeded, which makes the resource's configuration unusable on this node."""
        self.report(InventoryReason.TOO_MANY_DEVICES.value, field_path, message)

    def check_path_allowed(self, group: Group, path: str, resolved: str, field_path: str, root: str = "") -> bool:
        """Says whether the group may use a file, and reports an invalid spec if not.

        A resource that devledger serves is confined to the /dev below `root`, and to what `--allow-path` names.
        """
        if not group.resource.serve or self.host.is_allowed(resolved, f"{root}/dev"):
            return True
        self.report_invalid_spec(field_path, describe_forbidden_path(path, resolved, "/dev"))
        return False


def makes_resource_unusable(problem: Problem) -> bool:
    """Says whether the problem makes its resource's configuration unusable on this node."""
    return problem.reason in (InventoryReason.INVALID_SPEC, InventoryReason.TOO_MANY_DEVICES)


def describe_forbidden_path(path: str, resolved: str, prefix: str) -> str:
    subject = path if path == resolved else f"{path} leads to {resolved}, which"
    return make_printable(f"{subject} is outside {prefix}; to allow it, start the agent with --allow-path {resolved}")


def make_printable(text: str) -> str:
    """Replaces whatever is not valid UTF-8. A file's name may hold any bytes, but JSON may not."""
    return text.encode(errors="replace").decode()
