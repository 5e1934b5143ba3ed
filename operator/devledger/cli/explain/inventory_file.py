"""Reads the file of `explain --inventories`, which stands in for a cluster.

The file is either kubectl's output or written by hand. A hand-written file may leave out whatever does not matter for
placement. So objects are first parsed with lenient models, and their statuses are then completed with defaults.

The statuses are most of a large file, so they are kept packed, and only one at a time is unpacked.
"""

import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import NamedTuple
from unicodedata import normalize

from pydantic import Field

from devledger.api.core import CoreModel, Node
from devledger.api.documents import parse
from devledger.api.dumps import Dump
from devledger.api.errors import InputError
from devledger.api.kinds import DeviceInventory
from devledger.api.merge import merge, select_matching_profiles
from devledger.api.model import Json, Metadata
from devledger.api.packed import Packed
from devledger.api.spec import GroupSpec, InventorySpec, ProfileSpec, ResourceSpec
from devledger.api.status import InventoryStatus, ServedBy
from devledger.devices.overview import apply_ignore
from devledger.queries.explain import PlacementInputs
from devledger.queries.query import Gap, GapReason

_INVENTORY = "DeviceInventory"
_PROFILE = "DeviceProfile"
_KIND_BY_LOWER_CASE = {kind.lower(): kind for kind in (_INVENTORY, _PROFILE)}
_UNKNOWN_TIME = "1970-01-01T00:00:00Z"


class _LenientResource(ResourceSpec):
    """A resource that needs no groups, since its devices are already listed in the status."""

    groups: list[GroupSpec] = Field(default_factory=list)


class _LenientSpec(ProfileSpec):
    resources: list[_LenientResource] = Field(default_factory=list)  # type: ignore[assignment]


class _LenientObject(CoreModel):
    """A DeviceInventory or DeviceProfile whose status has not been validated yet."""

    metadata: Metadata
    spec: _LenientSpec = Field(default_factory=_LenientSpec)
    status: Json = Field(default_factory=dict)


class _StatusWrapper(CoreModel):
    """Wraps a status, so that the path in a validation error begins with `status`."""

    status: InventoryStatus


class _ReadObject(NamedTuple):
    """An object as it waits for the rest of the file, which may have its profiles and its Node."""

    without_status: _LenientObject
    packed_status: bytes

    @classmethod
    def pack(cls, parsed: _LenientObject) -> "_ReadObject":
        return cls(parsed.replace(status={}), zlib.compress(pickle.dumps(parsed.status), level=1))

    def unpack(self) -> _LenientObject:
        return self.without_status.replace(status=pickle.loads(zlib.decompress(self.packed_status)))


class _PackedInventories:
    """Inventories that can be iterated over repeatedly. Their specs stay as they are, being too lenient to parse."""

    def __init__(self) -> None:
        self._entries: list[tuple[DeviceInventory, Packed[InventoryStatus]]] = []
        self._no_status = InventoryStatus()

    def append(self, inventory: DeviceInventory) -> None:
        packed_status = Packed(InventoryStatus, [inventory.status])
        self._entries.append((inventory.replace(status=self._no_status), packed_status))

    def __iter__(self) -> Iterator[DeviceInventory]:
        for inventory, (status,) in self._entries:
            yield inventory.replace(status=status)


def read_inventory_file(path: str) -> PlacementInputs:
    """Reads the file's DeviceInventories, DeviceProfiles and Nodes. Objects of other kinds are skipped."""
    dump = Dump(path)
    file = dump.name

    nodes: dict[str, Node] = {}
    objects_by_kind: dict[str, dict[str, _ReadObject]] = {_INVENTORY: {}, _PROFILE: {}}
    gaps: list[Gap] = []
    number = 0
    for number, document in enumerate(dump, 1):
        where = f"{file}: object {number}"
        kind = str(document.get("kind", _INVENTORY))
        if kind == "Node":
            node = parse(Node, document, where)
            nodes[node.name] = node
        elif kind in objects_by_kind:
            parsed = _parse_object(document, kind, where, gaps)
            earlier = objects_by_kind[kind].get(parsed.metadata.name)
            if earlier is None:
                objects_by_kind[kind][parsed.metadata.name] = _ReadObject.pack(parsed)
            elif earlier.unpack() != parsed:
                raise InputError(f"{file}: has two different objects {kind}/{parsed.metadata.name}")
        else:
            _reject_misspelt_kind(kind, where)

    is_empty_list = number == 0 and dump.list_count > 0  # kubectl prints this for a cluster without inventories.
    if not objects_by_kind[_INVENTORY] and not is_empty_list:
        raise InputError(f"{file}: has no DeviceInventory; save them with `kubectl get deviceinventories -o yaml`")

    profiles = {name: profile.without_status.spec for name, profile in objects_by_kind[_PROFILE].items()}
    inventories = _PackedInventories()
    for name in list(objects_by_kind[_INVENTORY]):
        parsed = objects_by_kind[_INVENTORY].pop(name).unpack()
        with _tolerate_errors_if_stored(parsed.metadata, gaps, skipped_part="that node"):
            inventories.append(_build_inventory(parsed, profiles, nodes.get(name), f"{file}: DeviceInventory/{name}"))
    return PlacementInputs(inventories, nodes, gaps)


def _parse_object(document: Json, kind: str, where: str, gaps: list[Gap]) -> _LenientObject:
    # The object is parsed without its spec first, because its metadata decides whether a bad spec is tolerated.
    parsed = parse(_LenientObject, document | {"spec": None}, where)
    with _tolerate_errors_if_stored(parsed.metadata, gaps, skipped_part=f"the spec of {kind}/{parsed.metadata.name}"):
        parsed = parse(_LenientObject, document, where)
    if not parsed.metadata.name:
        raise InputError(f"{where}: metadata.name: is required")
    return parsed


def _reject_misspelt_kind(kind: str, where: str) -> None:
    # NFKC turns look-alikes, such as full-width letters, into plain ones. Comparing long strings would be slow.
    spelling = normalize("NFKC", kind[:100]).lower()
    similar_kinds = get_close_matches(spelling, _KIND_BY_LOWER_CASE, n=1, cutoff=0.85)
    if similar_kinds:
        raise InputError(f'{where}: kind: "{kind}" is unknown; did you mean {_KIND_BY_LOWER_CASE[similar_kinds[0]]}?')


@contextmanager
def _tolerate_errors_if_stored(metadata: Metadata, gaps: list[Gap], skipped_part: str) -> Iterator[None]:
    """Turns an `InputError` into a gap if the object comes from a cluster.

    A later release may have written such an object. In a hand-written object, the same error is the user's mistake.
    """
    try:
        yield
    except InputError as error:
        is_from_cluster = metadata.uid or metadata.resource_version
        if not is_from_cluster:
            raise
        gaps.append(Gap(GapReason.UNREADABLE, f"{error}; {skipped_part} is left out"))


def _parse_status(status: Json, where: str) -> InventoryStatus:
    return parse(_StatusWrapper, {"status": status}, where).status


def _build_inventory(
    parsed: _LenientObject, profiles: Mapping[str, ProfileSpec], node: Node | None, where: str
) -> DeviceInventory:
    """Builds the inventory that placement reads, with the resources of its profiles merged into its spec."""
    # The agent lists the profiles that it has applied. If the file has none of those, the selectors decide.
    applied_names = _parse_status({"profiles": parsed.status.get("profiles")}, where).profiles
    applied_profiles = {name: spec for name, spec in profiles.items() if name in applied_names}
    labels = node.labels if node else {"kubernetes.io/hostname": parsed.metadata.name}
    node_profiles = applied_profiles or select_matching_profiles(profiles, labels)
    spec = merge(parsed.spec, node_profiles.items())

    status = _parse_status(_complete_status(parsed.status, spec.resources), where)
    if spec.ignore:
        devices, _problems = apply_ignore(status.devices, spec.ignore)
        status = status.replace(devices=devices)
    return DeviceInventory(
        metadata=parsed.metadata, spec=InventorySpec().replace(resources=spec.resources), status=status
    )


def _complete_status(status: Json, resources: list[ResourceSpec]) -> Json:
    """Returns the parts of a status that placement reads, with defaults for what a person would not bother to write."""
    unserved_names = [resource.name for resource in resources if not resource.serve]
    return {
        "resources": _complete_rows(status.get("resources"), lambda row: _complete_resource(row, unserved_names)),
        "devices": _complete_rows(status.get("devices"), lambda row: _complete_device(row, resources)),
        "conditions": _complete_rows(status.get("conditions"), _complete_condition),
        "assignments": _complete_rows(status.get("assignments"), _complete_assignment),
        "reservations": status.get("reservations") or [],
        "kept": status.get("kept") or [],
    }


def _complete_rows(rows: object, complete_row: Callable[[Json], Json]) -> object:
    """Completes each row of a list. A value of the wrong type is passed on, for validation to report."""
    if not rows:
        return []
    if not isinstance(rows, list):
        return rows
    return [complete_row(row) if isinstance(row, dict) else row for row in rows]


def _complete_resource(row: Json, unserved_names: list[str]) -> Json:
    default = ServedBy.OTHER if row.get("name") in unserved_names else ServedBy.DEVLEDGER
    served_by = row.get("servedBy") or default
    return row | {"servedBy": str(served_by).capitalize()}


def _complete_device(row: Json, resources: list[ResourceSpec]) -> Json:
    # An agent always writes `source`, and leaves out `resource` only for a device that has none. So only a hand-written
    # row is assumed to belong to the spec's only resource.
    is_hand_written = "source" not in row
    default_resource = resources[0].name if is_hand_written and len(resources) == 1 else None
    return {"source": "paths", "health": "Healthy", "resource": default_resource} | row


def _complete_condition(row: Json) -> Json:
    """YAML reads an unquoted True as a boolean, but a condition's status is a string."""
    return row | {"status": str(row.get("status"))}


def _complete_assignment(row: Json) -> Json:
    """Also accepts the held devices as a plain list of IDs, under `devices` or `ids`."""
    defaults = {
        "namespace": "default",
        "pod": "",
        "container": "",
        "startedAt": _UNKNOWN_TIME,
        "podUID": f"{row.get('namespace')}/{row.get('pod')}",
    }
    assignment: Json = defaults | row
    held_devices = row.get("devices", row.get("ids"))
    if isinstance(held_devices, list):
        assignment["devices"] = [_complete_held_device(device) for device in held_devices]
    return assignment


def _complete_held_device(device_or_id: object) -> Json:
    device = device_or_id if isinstance(device_or_id, dict) else {"id": device_or_id}
    return {"kubeletID": device.get("id")} | device
