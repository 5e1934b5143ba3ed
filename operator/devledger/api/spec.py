"""What people write: the spec of a DeviceInventory or a DeviceProfile.

A check that a schema cannot express stands twice, side by side: as a CEL rule for the API server, and as a
validator for files that never reach one.
"""

import re
from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ConfigDict, Discriminator, Field, StrictInt, Tag, field_validator, model_validator

from devledger.api import durations, limits, names
from devledger.api.model import Json, Model

DEFAULT_FINGERPRINT_PERIOD = "30s"


def rules(*checks: tuple[str, str]) -> Json:
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in checks]}


def text(pattern: str, words: str, max_length: int) -> tuple[object, AfterValidator]:
    """A string's annotations: it must match `pattern`, and a refusal says that it must be `words`."""

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"must be {words}")
        return value

    schema: Json = {"pattern": f"^(?:{pattern})$", "patternInWords": words}
    return Field(max_length=max_length, json_schema_extra=schema), AfterValidator(check)


_PLACEHOLDER = r"\{(name|number|serial|port|node|udev\.[A-Za-z0-9_]+)\}"
_PLACEHOLDERS = "{name}, {number}, {serial}, {port} and {node}, or in a `udev` group {udev.PROPERTY}"
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"

AbsolutePath = Annotated[str, *text(r"/[^\x00]*", "an absolute path", 1024)]
UsbNumber = Annotated[str, *text(r"[0-9A-Fa-f]{4}", 'four hexadecimal digits in quotes, like "10c4"', 4)]
UsbPort = Annotated[str, *text(r"[0-9]+-[0-9]+(\.[0-9]+)*", 'a port as sysfs names it, like "1-1.2"', 32)]
PciNumber = Annotated[str, *text(r"(0x)?[0-9A-Fa-f]{4}", 'four hexadecimal digits in quotes, like "8086"', 6)]
PciClass = Annotated[
    str, *text(r"(0x)?([0-9A-Fa-f]{2}){1,3}", '2, 4 or 6 hexadecimal digits in quotes, like "0302"', 8)
]
PciAddress = Annotated[str, *text(r"[-0-9A-Fa-f:.*?^\[\]]+", 'an address or a glob over one, like "0000:3b:00.0"', 64)]
GpuVendor = Annotated[
    str, *text(r"amd|intel|(0x)?[0-9A-Fa-f]{4}", 'amd, intel or a vendor ID in quotes, like "1da3"', 6)
]
Subsystem = Annotated[str, *text(r"[A-Za-z0-9_][-A-Za-z0-9_]*", "the name of a subsystem, like tty", 64)]
Permissions = Annotated[str, *text(r"[mrw]{1,3}", "one to three of the letters m, r and w", 3)]
VariableName = Annotated[str, *text(r"[A-Za-z_][A-Za-z0-9_]*", "the name of a variable", 253)]
IdTemplate = Annotated[
    str, *text(rf"([^{{}}]|{_PLACEHOLDER})+", f"text that uses only {_PLACEHOLDERS}", limits.ID_LENGTH)
]
PathTemplate = Annotated[
    str, *text(rf"/([^{{}}\x00]|{_PLACEHOLDER})*", f"an absolute path that uses only {_PLACEHOLDERS}", 1024)
]
ResourceName = Annotated[
    str,
    *text(
        rf"{_DNS_LABEL}(\.{_DNS_LABEL})*/[A-Za-z0-9]([-A-Za-z0-9_.]{{0,61}}[A-Za-z0-9])?",
        "DOMAIN/NAME, like example.com/sim-gpu",
        308,
    ),
]
_DURATION = r"([0-9]{1,6}(ms|s|m|h)){1,4}"
Duration = Annotated[str, *text(_DURATION, "a duration, like 30s or 5m", 32)]
Text = Annotated[str, Field(min_length=1, max_length=limits.ID_LENGTH)]
Index = Annotated[StrictInt, Field(ge=0, le=2**31 - 1)]
Attributes = dict[str, StrictInt | str]


class SpecModel(Model):
    """A misspelt field is an error here, since skipping it would serve something else than was meant."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, value: object) -> object:
        """Server-side apply leaves null where it has emptied an object or a keyed list."""
        if isinstance(value, dict):
            return {name: field for name, field in value.items() if field is not None}
        return {} if value is None else value


class PathSpec(SpecModel):
    path: AbsolutePath
    """A host path or a glob, in which `[^0]` negates. It may be a link or a directory."""
    mount_path: AbsolutePath | None = None
    """Where the container sees it. One that ends in `/` gets the file's name. By default the same as on the host."""
    type: Literal["Device", "Mount"] = "Device"
    """`Device` gives a device node, `Mount` a bind mount."""
    permissions: Permissions = "mrw"
    """What the container may do with a device node: `r`ead, `w`rite, `m`knod."""
    read_only: bool = False
    """Makes a `Mount` read-only."""
    limit: StrictInt = Field(default=1, ge=1, le=limits.GLOB_MATCHES)
    """How many devices of the group each match may be part of."""
    optional: bool = False
    """Whether the group still has devices when this path matches nothing."""


class UsbSpec(SpecModel):
    vendor: UsbNumber
    """The vendor ID as four hexadecimal digits. Quote it, since YAML reads 0403 as a number."""
    product: UsbNumber
    """The product ID as four hexadecimal digits, quoted."""
    serial: Text | None = None
    """Only the device with this serial number."""
    port: UsbPort | None = None
    """Only the device in this port, as sysfs names it: `1-1.2`."""
    interface: StrictInt | None = Field(default=None, ge=0, le=255)
    """Only this interface of the device, so that another resource can take another one."""
    mount_path: AbsolutePath | None = None
    """Where the container sees the device's main node. One that ends in `/` gets the file's name."""


class NvmlSpec(SpecModel):
    models: list[Text] = Field(default_factory=list, max_length=64)
    """Globs over the model's name. Without any, every GPU."""
    mig_profiles: list[Text] = Field(default_factory=list, max_length=64)
    """Globs like `1g.10gb`. With any, the group has those GPUs' MIG devices instead of whole GPUs."""
    given_by: Literal["Variable", "RuntimeCDI"] | None = None
    """Overrides how a container gets a GPU. By default that is by its CDI name, where the node has one."""


_ANY_FUNCTION = "give at least one of `vendor`, `device`, `class`, `driver` and `address`"


class PciSpec(SpecModel):
    model_config = ConfigDict(json_schema_extra={"minProperties": 1})

    vendor: PciNumber | None = None
    """The vendor ID as four hexadecimal digits, quoted."""
    device: PciNumber | None = None
    """The device ID as four hexadecimal digits, quoted. An SR-IOV function has one of its own."""
    class_: PciClass | None = None
    """The start of the class code, quoted: `"02"` for network controllers, `"0302"` for 3D controllers."""
    driver: Text | None = None
    """A glob over the name of the driver that it is bound to."""
    address: PciAddress | None = None
    """Its address, or a glob over it. The domain `0000:` may be left out."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not any(dict(self).values()):
            raise ValueError(_ANY_FUNCTION)
        return self


class DrmSpec(SpecModel):
    vendor: GpuVendor | None = None
    """`amd`, `intel` or a PCI vendor ID. Without it, any vendor."""
    models: list[Text] = Field(default_factory=list, max_length=64)
    """Globs over the model's name. Without any, every model."""


class UdevSpec(SpecModel):
    subsystem: Subsystem
    """As `udevadm info` shows it: `tty`, `video4linux`, `block`."""
    properties: dict[str, Annotated[str, Field(max_length=1024)]] = Field(default_factory=dict, max_length=32)
    """Globs over udev's properties, all of which must match. One over `DEVLINKS` is tried on each link."""
    mount_path: AbsolutePath | None = None
    """Where the container sees the node. One that ends in `/` gets the file's name."""


_SOURCES = ("paths", "usb", "nvml", "pci", "drm", "udev")
_ONE_SOURCE = f"a group needs exactly one of `paths`, `usb` and `nvml`, or else one of `{'`, `'.join(_SOURCES[3:])}`"
_ONE_ID = "give `id` or `idFrom`, not both"
_BUNDLE = "`bundle` applies only to a `usb` group"
_GPU_ID = "a GPU's ID is its UUID, so an `nvml` group takes neither `id` nor `idFrom`"


class GroupSpec(SpecModel):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (" + ".join(f"(has(self.{name}) ? 1 : 0)" for name in _SOURCES) + " == 1", _ONE_SOURCE),
            ("!(has(self.id) && has(self.idFrom))", _ONE_ID),
            ("!has(self.bundle) || !self.bundle || has(self.usb)", _BUNDLE),
            ("!has(self.nvml) || !(has(self.id) || has(self.idFrom))", _GPU_ID),
        )
    )

    paths: list[PathSpec] = Field(default_factory=list, min_length=1, max_length=32)
    """Host paths. Their matches are sorted as text and paired: the first of each make one device, and so on."""
    usb: list[UsbSpec] = Field(default_factory=list, min_length=1, max_length=32)
    """USB devices. Each match is one device, with its tty, hidraw and video nodes."""
    nvml: NvmlSpec | None = None
    """NVIDIA GPUs or their MIG devices. A GPU in MIG mode is not offered whole."""
    pci: list[PciSpec] = Field(default_factory=list, min_length=1, max_length=32)
    """PCI functions that match any entry. Those on a VFIO driver make one device for each IOMMU group."""
    drm: DrmSpec | None = None
    """AMD's, Intel's and other GPUs that have a render node, AMD's partitions, and accelerators in `/dev/accel`."""
    udev: list[UdevSpec] = Field(default_factory=list, min_length=1, max_length=32)
    """Device nodes that match any entry, by what udev knows of them."""
    bundle: bool = False
    """Makes all matches of a `usb` group one device that has only their `/dev/bus/usb` nodes."""
    id: IdTemplate | None = None
    """A template for the ID over `{name}`, `{number}`, `{serial}`, `{port}`, `{node}` and `{udev.PROPERTY}`."""
    id_from: PathTemplate | None = None
    """A file below `/sys` that holds the ID. It takes the same placeholders as `id`."""
    count: StrictInt = Field(default=1, ge=1, le=limits.REPLICAS_PER_DEVICE)
    """How many holders may share each device. Its memory is not divided among them."""
    control_paths: list[AbsolutePath] = Field(default_factory=list, max_length=32)
    """Device nodes given once to a container that has any device of the group."""
    model: Text | None = None
    """The model's name, as inventories and bindings show it."""
    attributes: Attributes = Field(default_factory=dict, max_length=32)
    """Further facts to show for each device: whole numbers or text."""

    @property
    def source(self) -> str:
        return next(name for name in _SOURCES if getattr(self, name))

    @model_validator(mode="after")
    def _check(self) -> Self:
        for broken, message in (
            (sum(bool(getattr(self, name)) for name in _SOURCES) != 1, _ONE_SOURCE),
            (self.id and self.id_from, _ONE_ID),
            (self.bundle and not self.usb, _BUNDLE),
            (self.nvml is not None and (self.id or self.id_from), _GPU_ID),
        ):
            if broken:
                raise ValueError(message)
        return self


class Topology(SpecModel):
    islands: list[Annotated[list[Index], Field(min_length=1, max_length=64)]] = Field(min_length=1, max_length=64)
    """Sets of device indexes that are well connected among themselves."""
    links: list[Annotated[list[Index], Field(min_length=2, max_length=2)]] = Field(default_factory=list, max_length=512)
    """Pairs of indexes that join two islands."""
    sizes: list[Annotated[StrictInt, Field(ge=1)]] = Field(default_factory=list, max_length=64)
    """The only numbers of devices that a container may ask for. Without any, every number that fits."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        seen = Counter(index for island in self.islands for index in island)
        if repeated := [index for index, times in seen.items() if times > 1]:
            raise ValueError(f"index {repeated[0]} stands in `islands` more than once")
        for one, other in self.links:
            if one not in seen or other not in seen:
                raise ValueError(f"the link [{one}, {other}] names an index that is in no island")
            if any(one in island and other in island for island in self.islands):
                raise ValueError(f"the link [{one}, {other}] must join two different islands")
        return self


TopologyChoice = Annotated[
    Annotated[Literal["kunlun-p800", "discovered"], Tag("")] | Annotated[Topology, Tag(" ")],
    Discriminator(lambda value: "" if isinstance(value, str) else " "),
]
"""A built-in topology's name, or one spelt out. The blank tags keep the branch out of an error's field name."""


class OnChange(SpecModel):
    taint: bool | None = None
    """Taints the node `NoSchedule` while it has fewer healthy devices than `expect` asks for."""
    evict: bool | None = None
    """Evicts the holders of a device that has failed, vanished or moved."""
    after: Duration | None = None
    """How long a fault must last before a taint or an eviction, 5s by default."""


_RESERVED_DOMAIN = "the domain kubernetes.io and the prefix `requests.` are reserved for Kubernetes"

_SHARING = "`shareMemory` needs `via: DRA`"


class ResourceSpec(SpecModel):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (r"!self.name.matches('^requests\\.|(^|\\.)kubernetes\\.io/')", _RESERVED_DOMAIN),
            ("!has(self.shareMemory) || !self.shareMemory || (has(self.via) && self.via == 'DRA')", _SHARING),
        )
    )

    name: ResourceName
    """The name under which pods ask for these devices, like `example.com/sim-gpu`."""
    serve: bool = True
    """False only names and watches devices that another plugin serves."""
    via: Literal["DevicePlugin", "DRA"] = "DevicePlugin"
    """How pods get the devices. `DRA` needs Kubernetes 1.34 or later."""
    share_memory: bool = False
    """Lets pods share a device by `devledger.io/memory`. The shares are accounted, not enforced."""
    env: VariableName | None = None
    """A further variable that gives a container its device IDs."""
    kubelet_ids: Literal["Readable", "GenericDevicePlugin"] = "Readable"
    """`GenericDevicePlugin` shows the kubelet that plugin's hashes, so that it can be replaced under running pods."""
    topology: TopologyChoice | None = None
    """Which devices go together: `discovered`, `kunlun-p800`, or an object with `islands` and `links`."""
    allow_exclusive: bool = False
    """Lets a pod with `devledger.io/exclusive` have a shared device to itself."""
    on_change: OnChange | None = None
    """Overrides the spec's `onChange` for this resource."""
    groups: list[GroupSpec] = Field(min_length=1, max_length=256)
    """Where the devices come from."""

    @field_validator("name")
    @classmethod
    def _not_reserved(cls, name: str) -> str:
        if name.startswith("requests.") or not names.is_extended_resource(name):
            raise ValueError(_RESERVED_DOMAIN)
        return name

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.share_memory and self.via != "DRA":
            raise ValueError(_SHARING)
        return self


class Expectation(SpecModel):
    model: Text | None = None
    """A glob over the model's name. Without it, any model."""
    resource: ResourceName | None = None
    """Counts only devices of this resource."""
    count: StrictInt = Field(ge=0, le=limits.DEVICES_PER_NODE)
    """How many healthy devices the node should have at least."""


_SHORT_PERIOD = "must be at least 1s"


class InventorySpec(SpecModel):
    ignore: list[Text] = Field(default_factory=list, max_length=1024)
    """IDs or globs of devices to leave out of counts, the fingerprint, served capacity and pins. They stay listed."""
    fingerprint_period: Duration | None = Field(
        default=None,
        json_schema_extra=rules((f"!self.matches('^{_DURATION}$') || duration(self) >= duration('1s')", _SHORT_PERIOD)),
    )
    """How often the agent reads all hardware again, 30s by default. A change below `/dev` is seen at once."""
    resources: list[ResourceSpec] = Field(
        default_factory=list,
        max_length=128,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    )
    """The resources to serve or to name. Without any, devledger only observes."""
    expect: list[Expectation] = Field(default_factory=list, max_length=64)
    """The devices that the node should have. The condition `AsExpected` says whether it does."""
    on_change: OnChange | None = None
    """What to do beyond reporting when hardware fails. By default nothing."""
    node_labels: bool | None = None
    """Gives the Node a label `model.devledger.io/MODEL` for each model, with the number of installed devices."""

    @field_validator("fingerprint_period")
    @classmethod
    def _long_enough(cls, period: str | None) -> str | None:
        if period is not None and durations.seconds(period) < 1:
            raise ValueError(_SHORT_PERIOD)
        return period

    @field_validator("resources")
    @classmethod
    def _named_once(cls, resources: list[ResourceSpec]) -> list[ResourceSpec]:
        for name, times in Counter(resource.name for resource in resources).items():
            if times > 1:
                raise ValueError(f"{name} is listed {times} times; put its groups under one entry")
        return resources


class ProfileSpec(InventorySpec):
    node_selector: dict[str, Annotated[str, Field(max_length=63)]] = Field(default_factory=dict, max_length=64)
    """Labels that a node must have, as in a pod's `nodeSelector`. Without any, the profile applies to every node."""
