"""The files that `explain` reads: as kubectl printed them, or written by hand with only what matters."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from unicodedata import normalize

from pydantic import Field

from devledger.api import limits, names
from devledger.api.core import CoreModel, Node, Pod
from devledger.api.documents import Loader, describe_path, parse, read_documents, read_text
from devledger.api.errors import InputError
from devledger.api.kinds import DeviceInventory
from devledger.api.merge import matching, merge
from devledger.api.model import Json, Metadata
from devledger.api.spec import GroupSpec, InventorySpec, ProfileSpec, ResourceSpec
from devledger.api.status import InventoryStatus, ServedBy
from devledger.cli.output import say
from devledger.devices.overview import apply_ignore
from devledger.placement.pins import ORDINAL_KEYS, format_short_list, read_pod_pin
from devledger.placement.spelling import find_unknown_keys
from devledger.queries.explain import Dump
from devledger.queries.query import Gap, Lack

_KINDS = {kind.lower(): kind for kind in ("DeviceInventory", "DeviceProfile")}
_UNKNOWN_TIME = "1970-01-01T00:00:00Z"


def read_pod(path: str, name: str | None, ordinal: int | None = None) -> Pod:
    """The file's one pod, or that of its Deployment, Job or the like. `name` picks among several."""
    where = describe_path(path)
    pods = [
        _numbered(parse(Pod, body, where), first if ordinal is None else ordinal)
        for document in read_documents(path)
        for body, first in _pod_in(document)
    ]
    wanted = [pod for pod in pods if name in (None, pod.name)]
    if not wanted:
        raise InputError(f"{where}: has no pod" + (f' named "{name}"' if name else ": no object has spec.containers"))
    if wanted[1:]:
        raise InputError(f"{where}: has several pods; name one of {format_short_list([pod.name for pod in wanted])}")
    pod = wanted[0]
    try:
        read_pod_pin(pod)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    for key in pod.annotations.keys() - {*names.POD_ANNOTATIONS, *find_unknown_keys(pod.annotations)}:
        if near := get_close_matches(key[:100], names.PIN_ANNOTATIONS, 1, 0.8):
            say(f"{where}: the annotation {key} is no pin; did you mean {near[0]}?")
    return pod


def _numbered(pod: Pod, ordinal: int | None) -> Pod:
    return pod if ordinal is None else pod.replace(labels=pod.labels | {ORDINAL_KEYS[0]: str(ordinal)})


def _pod_in(document: Json) -> Iterator[tuple[Json, int | None]]:
    """With the ordinal of the first replica, where its replicas have any."""
    body: object = document
    first = None
    while isinstance(body, dict) and isinstance(spec := body.get("spec"), dict):
        if body.get("kind") == "StatefulSet" or spec.get("completionMode") == "Indexed":
            first = ordinals.get("start") or 0 if isinstance(ordinals := spec.get("ordinals"), dict) else 0
        if spec.get("containers"):
            own, outer = body.get("metadata") or {}, document.get("metadata")
            if isinstance(own, dict) and isinstance(outer, dict):
                own = {"name": outer.get("name"), "namespace": outer.get("namespace")} | own
            yield body | {"metadata": own}, first
            return
        body = spec.get("template") or spec.get("jobTemplate")


class _Resource(ResourceSpec):
    groups: list[GroupSpec] = Field(default_factory=list)


class _Spec(ProfileSpec):
    resources: list[_Resource] = Field(default_factory=list)  # type: ignore[assignment]


class _Sketch(CoreModel):
    metadata: Metadata
    spec: _Spec = Field(default_factory=_Spec)
    status: Json = Field(default_factory=dict)


class _Status(CoreModel):
    status: InventoryStatus


def read_dump(path: str) -> Dump:
    """The file's inventories, with the Nodes and DeviceProfiles beside them. Other objects are passed over."""
    where, text = describe_path(path), read_text(path, limits.DUMP_FILE_BYTES)
    documents = Loader(limits.DUMP_FILE_VALUES).parse_documents(text, where)
    nodes: dict[str, Node] = {}
    sketches: dict[str, dict[str, _Sketch]] = {"DeviceInventory": {}, "DeviceProfile": {}}
    gaps: list[Gap] = []
    for number, document in enumerate(documents, 1):
        kind = str(document.get("kind", "DeviceInventory"))
        if kind == "Node":
            node = parse(Node, document, f"{where}: object {number}")
            nodes[node.name] = node
        elif kind in sketches:
            sketch = parse(_Sketch, document | {"spec": None}, f"{where}: object {number}")
            with _if_readable(sketch, gaps, f"the spec of {kind}/{sketch.metadata.name}"):
                sketch = parse(_Sketch, document, f"{where}: object {number}")
            if not sketch.metadata.name:
                raise InputError(f"{where}: object {number}: metadata.name: is required")
            if sketches[kind].setdefault(sketch.metadata.name, sketch) != sketch:
                raise InputError(f"{where}: has two different objects {kind}/{sketch.metadata.name}")
        elif near := get_close_matches(normalize("NFKC", kind[:100]).lower(), _KINDS, 1, 0.85):
            raise InputError(f'{where}: object {number}: kind: "{kind}" is unknown; did you mean {_KINDS[near[0]]}?')
    empty_list = not documents and "items" in text
    if not sketches["DeviceInventory"] and not empty_list:
        raise InputError(f"{where}: has no DeviceInventory; save them with `kubectl get deviceinventories -o yaml`")
    profiles = {name: sketch.spec for name, sketch in sketches["DeviceProfile"].items()}
    inventories = []
    for name, sketch in sketches["DeviceInventory"].items():
        with _if_readable(sketch, gaps, "that node"):
            inventories.append(_inventory(sketch, profiles, nodes.get(name), f"{where}: DeviceInventory/{name}"))
    return Dump(inventories, nodes, gaps)


@contextmanager
def _if_readable(sketch: _Sketch, gaps: list[Gap], part: str) -> Iterator[None]:
    """What a cluster has stored may be of a later release. In what a person wrote, the same is a mistake."""
    try:
        yield
    except InputError as error:
        if not (sketch.metadata.uid or sketch.metadata.resource_version):
            raise
        gaps.append(Gap(Lack.UNREADABLE, f"{error}; {part} is left out"))


def _inventory(sketch: _Sketch, profiles: Mapping[str, ProfileSpec], node: Node | None, where: str) -> DeviceInventory:
    applied = parse(_Status, {"status": {"profiles": sketch.status.get("profiles")}}, where).status.profiles
    labels = node.labels if node else {"kubernetes.io/hostname": sketch.metadata.name}
    layers = {name: spec for name, spec in profiles.items() if name in applied} or matching(profiles, labels)
    spec = merge(sketch.spec, layers.items())
    status = parse(_Status, {"status": _filled(sketch.status, spec.resources)}, where).status
    if spec.ignore:
        status = status.replace(devices=apply_ignore(status.devices, spec.ignore)[0])
    return DeviceInventory(
        metadata=sketch.metadata, spec=InventorySpec().replace(resources=spec.resources), status=status
    )


def _filled(status: Json, resources: list[ResourceSpec]) -> Json:
    """The parts of a status that placement reads, with what a person would not bother to write."""
    observed = [resource.name for resource in resources if not resource.serve]

    def resource(row: Json) -> Json:
        served_by = row.get("servedBy") or (ServedBy.OTHER if row.get("name") in observed else ServedBy.DEVLEDGER)
        return row | {"servedBy": str(served_by).capitalize()}

    def device(row: Json) -> Json:
        # An agent always writes `source`, and where it leaves `resource` out the device has none.
        sole = resources[0].name if len(resources) == 1 and "source" not in row else None
        return {"source": "paths", "health": "Healthy", "resource": sole} | row

    def condition(row: Json) -> Json:
        return row | {"status": str(row.get("status"))}

    fillers: dict[str, Callable[[Json], Json]] = {
        "resources": resource,
        "devices": device,
        "conditions": condition,
        "assignments": _assignment,
        "reservations": dict,
    }
    filled = {}
    for name, fill in fillers.items():
        rows = status.get(name) or []
        filled[name] = [fill(row) if isinstance(row, dict) else row for row in rows] if isinstance(rows, list) else rows
    return filled


def _assignment(row: Json) -> Json:
    defaults = {"namespace": "default", "pod": "", "container": "", "startedAt": _UNKNOWN_TIME}
    filled = defaults | {"podUID": f"{row.get('namespace')}/{row.get('pod')}"} | row
    held = row.get("devices", row.get("ids"))
    if isinstance(held, list):
        devices = [one if isinstance(one, dict) else {"id": one} for one in held]
        filled["devices"] = [{"kubeletID": one.get("id")} | one for one in devices]
    return filled
