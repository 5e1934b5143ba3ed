"""The spec of a DeviceInventory or a DeviceProfile, which is the part that users write.

A check that an OpenAPI schema cannot express is written twice, side by side: as a CEL rule for the API server, and as a
pydantic validator for files that the command line reads without a cluster.
"""

import re
from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ConfigDict, Discriminator, Field, StrictInt, Tag, field_validator, model_validator

from devledger.api import durations, limits, names
from devledger.api.model import Json, Model

DEFAULT_FINGERPRINT_PERIOD = "30s"


def cel_rules(*checks: tuple[str, str]) -> Json:
    """Builds the schema extension for pairs of a CEL rule and the message that is shown when it fails."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in checks]}


def matches_pattern(pattern: str, description: str, max_length: int) -> tuple[object, AfterValidator]:
    """Builds the annotations for a string that must match `pattern`. The error says `must be DESCRIPTION`."""

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"must be {description}")
        return value

    schema: Json = {"pattern": f"^(?:{pattern})$", "patternInWords": description}
    return Field(max_length=max_length, json_schema_extra=schema), AfterValidator(check)


_PLACEHOLDER = r"\{(name|number|serial|port|node|udev\.[A-Za-z0-9_]+)\}"
_PLACEHOLDERS_IN_WORDS = "{name}, {number}, {serial}, {port} and {node}, or in a `udev` group {udev.PROPERTY}"
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"

AbsolutePath = Annotated[str, *matches_pattern(r"/[^\x00]*", "an absolute path", 1024)]
UsbNumber = Annotated[str, *matches_pattern(r"[0-9A-Fa-f]{4}", 'four hexadecimal digits in quotes, like "10c4"', 4)]
UsbPort = Annotated[str, *matches_pattern(r"[0-9]+-[0-9]+(\.[0-9]+)*", 'a port as sysfs names it, like "1-1.2"', 32)]
PciNumber = Annotated[
    str, *matches_pattern(r"(0x)?[0-9A-Fa-f]{4}", 'four hexadecimal digits in quotes, like "8086"', 6)
]
PciClass = Annotated[
    str, *matches_pattern(r"(0x)?([0-9A-Fa-f]{2}){1,3}", '2, 4 or 6 hexadecimal digits in quotes, like "0302"', 8)
]
PciAddress = Annotated[
    str, *matches_pattern(r"[-0-9A-Fa-f:.*?^\[\]]+", 'an address or a glob over one, like "0000:3b:00.0"', 64)
]
GpuVendor = Annotated[
    str, *matches_pattern(r"amd|intel|(0x)?[0-9A-Fa-f]{4}", 'amd, intel or a vendor ID in quotes, like "1da3"', 6)
]
Subsystem = Annotated[str, *matches_pattern(r"[A-Za-z0-9_][-A-Za-z0-9_]*", "the name of a subsystem, like tty", 64)]
Permissions = Annotated[str, *matches_pattern(r"[mrw]{1,3}", "one to three of the letters m, r and w", 3)]
VariableName = Annotated[str, *matches_pattern(r"[A-Za-z_][A-Za-z0-9_]*", "the name of a variable", 253)]
IdTemplate = Annotated[
    str,
    *matches_pattern(rf"([^{{}}]|{_PLACEHOLDER})+", f"text that uses only {_PLACEHOLDERS_IN_WORDS}", limits.ID_LENGTH),
]
PathTemplate = Annotated[
    str,
    *matches_pattern(
        rf"/([^{{}}\x00]|{_PLACEHOLDER})*", f"an absolute path that uses only {_PLACEHOLDERS_IN_WORDS}", 1024
    ),
]
ResourceName = Annotated[
    str,
    *matches_pattern(
        rf"{_DNS_LABEL}(\.{_DNS_LABEL})*/[A-Za-z0-9]([-A-Za-z0-9_.]{{0,61}}[A-Za-z0-9])?",
        "DOMAIN/NAME, like example.com/sim-gpu",
        308,
    ),
]
_DURATION = r"([0-9]{1,6}(ms|s|m|h)){1,4}"
Duration = Annotated[str, *matches_pattern(_DURATION, "a duration, like 30s or 5m", 32)]
Text = Annotated[str, Field(min_length=1, max_length=limits.ID_LENGTH)]
Index = Annotated[StrictInt, Field(ge=0, le=2**31 - 1)]
Attributes = dict[str, StrictInt | str]


class SpecModel(Model):
    """Unknown fields are errors, because skipping a misspelt one would serve other devices than the user meant."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _treat_null_as_absent(cls, value: object) -> object:
        """Server-side apply leaves null where it has emptied an object or a keyed list."""
        if isinstance(value, dict):
            return {name: field for name, field in value.items() if field is not None}
        return {} if value is None else value


class PathSpec(SpecModel):
    path: AbsolutePath
    """A path or a glob on the host. In a glob, `[^0]` negates. The path may be a symbolic link or a directory."""
    mount_path: AbsolutePath | None = None
    """The path in the container, by default the same as on the host. If it ends in `/`, the file's name is appended."""
    type: Literal["Device", "Mount"] = "Device"
    """`Device` gives the container a device node, and `Mount` gives it a bind mount."""
    permissions: Permissions = "mrw"
    """What the container may do with a device node: read (`r`), write (`w`) and mknod (`m`)."""
    read_only: bool = False
    """Makes a `Mount` read-only."""
    limit: StrictInt = Field(default=1, ge=1, le=limits.GLOB_MATCHES)
    """How many of the group's devices may include the same matching file."""
    optional: bool = False
    """Whether the group still has devices when this path matches nothing."""


class UsbSpec(SpecModel):
    vendor: UsbNumber
    """The vendor ID as four hexadecimal digits. Quote it, since YAML reads 0403 as a number."""
    product: UsbNumber
    """The product ID as four hexadecimal digits in quotes."""
    serial: Text | None = None
    """Matches only the device with this serial number."""
    port: UsbPort | None = None
    """Matches only the device in this port, named as in sysfs, such as `1-1.2`."""
    interface: StrictInt | None = Field(default=None, ge=0, le=255)
    """Takes only this interface of the device, so that another resource can take a different one."""
    mount_path: AbsolutePath | None = None
    """The path of the device's main node in the container. If it ends in `/`, the file's name is appended."""


class NvmlSpec(SpecModel):
    models: list[Text] = Field(default_factory=list, max_length=64)
    """Globs for the model name. If there are none, every GPU matches."""
    mig_profiles: list[Text] = Field(default_factory=list, max_length=64)
    """Globs for MIG profiles, such as `1g.10gb`. If set, the group has the matching MIG devices instead of full GPUs.
    """
    given_by: Literal["Variable", "RuntimeCDI"] | None = None
    """Overrides how a container gets a GPU. By default it gets the GPU by its CDI name, if the node has one for it."""


_EMPTY_PCI_ENTRY_ERROR = "give at least one of `vendor`, `device`, `class`, `driver` and `address`"


class PciSpec(SpecModel):
    model_config = ConfigDict(json_schema_extra={"minProperties": 1})

    vendor: PciNumber | None = None
    """The vendor ID as four hexadecimal digits in quotes."""
    device: PciNumber | None = None
    """The device ID as four hexadecimal digits in quotes. An SR-IOV virtual function has its own device ID."""
    class_: PciClass | None = None
    """A prefix of the class code in quotes: `"02"` for network controllers, or `"0302"` for 3D controllers."""
    driver: Text | None = None
    """A glob for the name of the driver that the function is bound to."""
    address: PciAddress | None = None
    """The function's PCI address, or a glob for it. The domain `0000:` may be left out."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not any(dict(self).values()):
            raise ValueError(_EMPTY_PCI_ENTRY_ERROR)
        return self


class DrmSpec(SpecModel):
    vendor: GpuVendor | None = None
    """The vendor, as `amd`, `intel` or a PCI vendor ID. If unset, every vendor matches."""
    models: list[Text] = Field(default_factory=list, max_length=64)
    """Globs for the model name. If there are none, every model matches."""


class UdevSpec(SpecModel):
    subsystem: Subsystem
    """The subsystem as `udevadm info` shows it, such as `tty`, `video4linux` or `block`."""
    properties: dict[str, Annotated[str, Field(max_length=1024)]] = Field(default_factory=dict, max_length=32)
    """Globs for udev properties, all of which must match. A glob for `DEVLINKS` is tried on each link."""
    mount_path: AbsolutePath | None = None
    """The path of the device node in the container. If it ends in `/`, the file's name is appended."""


_SOURCES = ("paths", "usb", "nvml", "pci", "drm", "udev")
_SOURCE_COUNT_ERROR = (
    f"a group needs exactly one of `paths`, `usb` and `nvml`, or else one of `{'`, `'.join(_SOURCES[3:])}`"
)
_TWO_IDS_ERROR = "give `id` or `idFrom`, not both"
_BUNDLE_ERROR = "`bundle` applies only to a `usb` group"
_GPU_ID_ERROR = "a GPU's ID is its UUID, so an `nvml` group takes neither `id` nor `idFrom`"


class GroupSpec(SpecModel):
    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            (" + ".join(f"(has(self.{name}) ? 1 : 0)" for name in _SOURCES) + " == 1", _SOURCE_COUNT_ERROR),
            ("!(has(self.id) && has(self.idFrom))", _TWO_IDS_ERROR),
            ("!has(self.bundle) || !self.bundle || has(self.usb)", _BUNDLE_ERROR),
            ("!has(self.nvml) || !(has(self.id) || has(self.idFrom))", _GPU_ID_ERROR),
        )
    )

    paths: list[PathSpec] = Field(default_factory=list, min_length=1, max_length=32)
    """Selects files on the host. The matches of each path are sorted as text. The first match of each path makes the
    first device, the second of each the second device, and so on.
    """
    usb: list[UsbSpec] = Field(default_factory=list, min_length=1, max_length=32)
    """Selects USB devices. Each match is one device, together with its tty, hidraw and video nodes."""
    nvml: NvmlSpec | None = None
    """Selects NVIDIA GPUs or their MIG devices. A GPU in MIG mode is not offered as a full GPU."""
    pci: list[PciSpec] = Field(default_factory=list, min_length=1, max_length=32)
    """Selects the PCI functions that match any entry. Functions on a VFIO driver make one device per IOMMU group."""
    drm: DrmSpec | None = None
    """Selects AMD, Intel and other GPUs that have a render node, AMD partitions, and accelerators in `/dev/accel`."""
    udev: list[UdevSpec] = Field(default_factory=list, min_length=1, max_length=32)
    """Selects the device nodes whose udev data matches any entry."""
    bundle: bool = False
    """Combines all matches of a `usb` group into one device, which has only their `/dev/bus/usb` nodes."""
    id: IdTemplate | None = None
    """A template for the device ID. It may use `{name}`, `{number}`, `{serial}`, `{port}`, `{node}` and
    `{udev.PROPERTY}`.
    """
    id_from: PathTemplate | None = None
    """A file below `/sys` that contains the device ID. The path may use the same placeholders as `id`."""
    count: StrictInt = Field(default=1, ge=1, le=limits.REPLICAS_PER_DEVICE)
    """How many holders may share each device. The device's memory is not divided among them."""
    control_paths: list[AbsolutePath] = Field(default_factory=list, max_length=32)
    """Device nodes that a container gets once if it has any device of the group."""
    model: Text | None = None
    """The model name that inventories and bindings show."""
    attributes: Attributes = Field(default_factory=dict, max_length=32)
    """Additional attributes to show for each device. A value is an integer or a string."""

    @property
    def source(self) -> str:
        """The name of the one source that the group uses, such as `usb`."""
        return next(name for name in _SOURCES if getattr(self, name))

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        sources_in_use = [name for name in _SOURCES if getattr(self, name)]
        if len(sources_in_use) != 1:
            raise ValueError(_SOURCE_COUNT_ERROR)
        if self.id and self.id_from:
            raise ValueError(_TWO_IDS_ERROR)
        if self.bundle and not self.usb:
            raise ValueError(_BUNDLE_ERROR)
        if self.nvml is not None and (self.id or self.id_from):
            raise ValueError(_GPU_ID_ERROR)
        return self


class Topology(SpecModel):
    islands: list[Annotated[list[Index], Field(min_length=1, max_length=64)]] = Field(min_length=1, max_length=64)
    """Sets of device indexes. The devices within a set are well connected to each other."""
    links: list[Annotated[list[Index], Field(min_length=2, max_length=2)]] = Field(default_factory=list, max_length=512)
    """Pairs of device indexes that connect two islands."""
    sizes: list[Annotated[StrictInt, Field(ge=1)]] = Field(default_factory=list, max_length=64)
    """The device counts that a container may ask for. If there are none, it may ask for any count that fits."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        occurrences: Counter[int] = Counter()
        for island in self.islands:
            occurrences.update(island)
        for index, count in occurrences.items():
            if count > 1:
                raise ValueError(f"index {index} stands in `islands` more than once")

        for first, second in self.links:
            if first not in occurrences or second not in occurrences:
                raise ValueError(f"the link [{first}, {second}] names an index that is in no island")
            if any(first in island and second in island for island in self.islands):
                raise ValueError(f"the link [{first}, {second}] must join two different islands")
        return self


TopologyChoice = Annotated[
    Annotated[Literal["kunlun-p800", "discovered"], Tag("")] | Annotated[Topology, Tag(" ")],
    Discriminator(lambda value: "" if isinstance(value, str) else " "),
]
"""The name of a built-in topology, or a custom one. The tags are blank so that an error's field path omits them."""


class OnChange(SpecModel):
    taint: bool | None = None
    """Taints the node `NoSchedule` while it has fewer healthy devices than `expect` asks for."""
    evict: bool | None = None
    """Evicts the holders of a device that has failed, vanished or moved."""
    after: Duration | None = None
    """How long a fault must last before it causes a taint or an eviction. The default is 5s."""


_RESERVED_DOMAIN_ERROR = "the domain kubernetes.io and the prefix `requests.` are reserved for Kubernetes"

_SHARE_MEMORY_ERROR = "`shareMemory` needs `via: DRA`"


class ResourceSpec(SpecModel):
    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            (r"!self.name.matches('^requests\\.|(^|\\.)kubernetes\\.io/')", _RESERVED_DOMAIN_ERROR),
            (
                "!has(self.shareMemory) || !self.shareMemory || (has(self.via) && self.via == 'DRA')",
                _SHARE_MEMORY_ERROR,
            ),
        )
    )

    name: ResourceName
    """The name under which pods ask for these devices, like `example.com/sim-gpu`."""
    serve: bool = True
    """Whether devledger serves the devices. If false, it only names and watches devices that another plugin serves."""
    via: Literal["DevicePlugin", "DRA"] = "DevicePlugin"
    """How pods get the devices. `DRA` needs Kubernetes 1.34 or later."""
    share_memory: bool = False
    """Lets pods share a device by asking for `devledger.io/memory`. The shares are accounted for, but not enforced."""
    env: VariableName | None = None
    """An additional environment variable in which a container gets its device IDs."""
    kubelet_ids: Literal["Readable", "GenericDevicePlugin"] = "Readable"
    """Which IDs the kubelet sees. `GenericDevicePlugin` gives it the hashes that generic-device-plugin would, so that
    devledger can replace that plugin while pods are running.
    """
    topology: TopologyChoice | None = None
    """Which devices belong together: `discovered`, `kunlun-p800`, or an object with `islands` and `links`."""
    allow_exclusive: bool = False
    """Lets a pod with `devledger.io/exclusive` have a shared device to itself."""
    on_change: OnChange | None = None
    """Overrides the spec's `onChange` for this resource."""
    groups: list[GroupSpec] = Field(min_length=1, max_length=256)
    """The rules that select the resource's devices."""

    @field_validator("name")
    @classmethod
    def _reject_reserved_name(cls, name: str) -> str:
        if name.startswith("requests.") or not names.is_extended_resource(name):
            raise ValueError(_RESERVED_DOMAIN_ERROR)
        return name

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.share_memory and self.via != "DRA":
            raise ValueError(_SHARE_MEMORY_ERROR)
        return self


class Expectation(SpecModel):
    model: Text | None = None
    """A glob for the model name. If unset, every model counts."""
    resource: ResourceName | None = None
    """Counts only devices of this resource."""
    count: StrictInt = Field(ge=0, le=limits.DEVICES_PER_NODE)
    """The minimum number of healthy devices that the node should have."""


_SHORT_PERIOD_ERROR = "must be at least 1s"


class InventorySpec(SpecModel):
    ignore: list[Text] = Field(default_factory=list, max_length=1024)
    """IDs or globs of devices to exclude from counts, the fingerprint, served capacity and pins. Ignored devices are
    still listed.
    """
    fingerprint_period: Duration | None = Field(
        default=None,
        json_schema_extra=cel_rules(
            (f"!self.matches('^{_DURATION}$') || duration(self) >= duration('1s')", _SHORT_PERIOD_ERROR)
        ),
    )
    """How often the agent rescans all hardware. The default is 30s. A change below `/dev` is noticed at once."""
    resources: list[ResourceSpec] = Field(
        default_factory=list,
        max_length=128,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    )
    """The resources to serve or to name. If there are none, devledger only observes."""
    expect: list[Expectation] = Field(default_factory=list, max_length=64)
    """The devices that the node should have. The condition `AsExpected` says whether it has them."""
    on_change: OnChange | None = None
    """What to do when hardware fails. By default the failure is only reported."""
    node_labels: bool | None = None
    """Labels the Node with `model.devledger.io/MODEL` for each model. The value is the number of installed devices."""

    @field_validator("fingerprint_period")
    @classmethod
    def _reject_short_period(cls, period: str | None) -> str | None:
        if period is not None and durations.parse_duration(period) < 1:
            raise ValueError(_SHORT_PERIOD_ERROR)
        return period

    @field_validator("resources")
    @classmethod
    def _reject_duplicate_names(cls, resources: list[ResourceSpec]) -> list[ResourceSpec]:
        for name, times in Counter(resource.name for resource in resources).items():
            if times > 1:
                raise ValueError(f"{name} is listed {times} times; put its groups under one entry")
        return resources


class ProfileSpec(InventorySpec):
    node_selector: dict[str, Annotated[str, Field(max_length=63)]] = Field(default_factory=dict, max_length=64)
    """The labels that a node must have, as in a pod's `nodeSelector`. If empty, the profile applies to every node."""
