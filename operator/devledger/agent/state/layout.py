"""The layout of the state file, in its present version. These types are the format, and nothing else uses them.

A new field needs a default. Any other change needs a new version, and a step in `migrations.py`.
"""

from typing import Literal

from pydantic import ConfigDict, Field

from devledger.api.model import Json, Model, Time

VERSION = 2


class Stored(Model):
    """A stored record. It can be built from any object that has attributes of the same names."""

    model_config = ConfigDict(from_attributes=True)


class Row(Stored):
    id: str
    hardware_id: str | None = None
    source: str
    resource: str | None = None
    vendor: str | None = None
    type: str | None = None
    model: str | None = None
    serial: str | None = None
    index: int | None = None
    minor: int | None = None
    health: str
    reason: str | None = None
    message: str | None = None
    stale: bool = False
    paths: tuple[str, ...] = ()
    port: str | None = None
    pci_bus_id: str | None = None
    numa_node: int | None = None
    attributes: dict[str, int | str] = Field(default_factory=dict)
    replicas: int | None = None
    parent: str | None = None
    group_id: int | None = None
    mode: str | None = None
    withheld: bool = False
    missing_since: Time | None = None
    same_as: tuple[str, ...] = ()


class Attachment(Stored):
    host_path: str
    container_path: str
    type: Literal["Device", "Mount"] = "Device"
    permissions: str = "mrw"
    read_only: bool = False
    number: str | None = None
    is_block: bool = False
    optional: bool = False
    root: str = ""


class Device(Stored):
    row: Row
    hardware: str
    attachments: tuple[Attachment, ...] = ()
    control: tuple[Attachment, ...] = ()
    hashed: str | None = None
    instance: tuple[int, int] | None = None
    variables: tuple[str, ...] = ()
    values: tuple[tuple[str, str], ...] = ()
    cdi_name: str | None = None
    places: tuple[str, ...] = ()
    shows_damage: bool = False


class Problem(Stored):
    reason: str
    field: str | None = None
    message: str


class Configuration(Stored):
    spec: Json = Field(default_factory=dict)
    generation: int | None = None
    problems: tuple[Problem, ...] = ()
    profile_versions: dict[str, str] = Field(default_factory=dict)


class Source(Stored):
    name: str
    state: str
    message: str = ""


class Reading(Stored):
    """What one source listed. Any additional keys are the source's own `Reading.memory`."""

    model_config = ConfigDict(extra="allow")

    source: Source = Source(name="nvml", state="Absent")
    devices: tuple[Device, ...] = ()
    problems: tuple[Problem, ...] = ()


class Survey(Stored):
    devices: tuple[Device, ...] = ()
    resources: tuple[Json, ...] = ()
    contested_ids: dict[str, dict[str, str]] = Field(default_factory=dict)
    shared_usb_serials: dict[str, str] = Field(default_factory=dict)


class Served(Stored):
    """A resource that the agent serves, with the devices that it offers."""

    resource: Json
    devices: tuple[Device, ...]


class Other(Stored):
    """A device of another plugin, with the IDs under which the kubelet knows it."""

    device: Device
    ids: tuple[str, ...]
    opaque: bool = False


class Missing(Stored):
    """A device that has vanished and is still listed."""

    device: Device
    resource: Json | None = None


class Cordon(Stored):
    name: str
    reason: str = ""
    by: str = ""
    since: Time | None = None
    hardware_id: str | None = None
    from_node: str | None = None


class HeldDevice(Stored):
    id: str
    hardware_id: str | None = None
    kubelet_id: str
    model: str | None = None
    serial: str | None = None
    health: str | None = None
    paths: tuple[str, ...] = ()
    numa_node: int | None = None
    parent: str | None = None
    memory_mib: int | None = None
    device_memory_mib: int | None = None
    device_replicas: int | None = None
    share: float | None = None
    unknown: bool = False


class DeviceError(Stored):
    device: str
    hardware_id: str | None = None
    code: str
    cause: str
    time: Time
    last_time: Time | None = None
    count: int = 1
    process: str = "Unknown"
    message: str = ""


class HealthChange(Stored):
    device: str
    hardware_id: str | None = None
    time: Time
    health: str
    message: str = ""


class Disturbance(Stored):
    device: str
    hardware_id: str | None = None
    since: Time
    until: Time | None = None


class DeviceActivity(Stored):
    device: str
    idle_since: Time | None = None
    idle_seconds: int | None = None
    counted_until: Time | None = None
    active_seconds: int | None = None
    peak_memory_mib: int | None = None
    energy_wh: float | None = None


class Assignment(Stored):
    namespace: str
    pod: str
    pod_uid: str
    container: str
    resource: str
    claim: str | None = None
    devices: tuple[HeldDevice, ...]
    started_at: Time
    ended_at: Time | None = None
    pin: str | None = None
    exclusive: bool = False
    verified: bool | None = None
    reason: str | None = None
    message: str | None = None
    other_reasons: tuple[str, ...] = ()
    owner: str | None = None
    outcome: str | None = None
    ended_by: str | None = None
    preempted_by: str | None = None
    failed: bool = False
    exit_code: int | None = None
    restarts: int = 0
    labels: dict[str, str] = Field(default_factory=dict)
    pod_created_at: Time | None = None
    start_estimated: bool = False
    end_estimated: bool = False
    omitted: int = 0
    omitted_devices: dict[str, int] = Field(default_factory=dict)
    amount: int = 0
    borrowed: bool = False
    errors: tuple[DeviceError, ...] = ()
    health_changes: tuple[HealthChange, ...] = ()
    disturbances: tuple[Disturbance, ...] = ()
    kernel_log: str | None = None
    activity: tuple[DeviceActivity, ...] = ()


class Hold(Stored):
    assignment: Assignment
    order: int = 0
    device_paths: tuple[str, ...] = ()
    mount_paths: tuple[str, ...] = ()
    files: dict[str, dict[str, str | None]] = Field(default_factory=dict)
    judged: tuple[str, ...] = ()
    breach: tuple[str, str] | None = None
    pod_gone: bool = False
    in_history: bool = False
    clock_step_seconds: int = 0


class Tally(Stored):
    """What one live hold has done with one device so far."""

    active_seconds: float = 0
    idle_seconds: float = 0
    quiet_seconds: float = 0
    quiet_since: Time | None = None
    is_idle: bool = False
    is_stale: bool = False
    has_worked: bool = False
    peak_memory_mib: int | None = None
    energy_joules: float = 0
    metered_seconds: float = 0
    was_shared: bool = False


class Meaning(Stored):
    """The device that a name in another DRA driver's slices stands for."""

    device: str
    renamed_by: Time | None = None


class Boot(Stored):
    id: str
    time: float


class LogCursor(Stored):
    boot_id: str
    complete_since: Time
    sequence: int | None = None
    read_until: float = 0
    drift: float = 0


class TracedError(Stored):
    device: str
    hardware_id: str
    code: str
    cause: str
    description: str
    time: Time
    last_time: Time
    repeats: int
    culprit: str | None = None


class Fault(Stored):
    device: str
    hardware_id: str
    code: str
    description: str = ""
    effect: Literal["None", "UntilQuiet", "UntilReset"]
    is_xid: bool
    last_time: Time
    boot_id: str
    may_be_reset: bool = False


class ErrorChange(Stored):
    time: Time
    code: str
    device: str
    hardware_id: str | None = None
    resource: str | None = None
    model: str | None = None
    holders: tuple[str, ...] = ()
    message: str


class ErrorJournal(Stored):
    recent: tuple[TracedError, ...] = ()
    forgotten_until: Time | None = None
    faults: tuple[Fault, ...] = ()
    changes: tuple[ErrorChange, ...] = ()


class State(Stored):
    version: Literal[2]
    node: str
    configuration: Configuration = Configuration()
    readings: tuple[Reading, ...] = ()
    survey: Survey = Survey()
    served: tuple[Served, ...] = ()
    others: tuple[Other, ...] = ()
    missing: tuple[Missing, ...] = ()
    flapping: tuple[Device, ...] = ()
    cordons: dict[str, list[Cordon]] = Field(default_factory=dict)
    """The cordons, by device ID. Those that roam from other nodes are under their hardware ID."""
    holds: tuple[Hold, ...] = ()
    tallies: dict[int, dict[str, Tally]] = Field(default_factory=dict)
    """By the `order` of their hold, and then by device ID."""
    log_cursor: LogCursor | None = None
    errors: ErrorJournal = ErrorJournal()
    retired: tuple[str, ...] = ()
    complete_since: Time | None = None
    lost_until: Time | None = None
    forgotten_until: Time | None = None
    slice_names: dict[str, dict[str, Meaning]] = Field(default_factory=dict)
    """By driver, and then by kubelet ID."""
    boot: Boot | None = None
