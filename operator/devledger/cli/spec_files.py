"""From files of inventories, profiles and bare specs to the spec that a node would have in force, or to an edit."""

import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from devledger.api import limits
from devledger.api.documents import Loader, describe_path, parse, read_documents, read_text
from devledger.api.errors import InputError, describe
from devledger.api.merge import EffectiveSpec, merge
from devledger.api.model import Json
from devledger.api.names import GROUP
from devledger.api.spec import InventorySpec, ProfileSpec

_INVENTORY, _PROFILE, _BARE = "DeviceInventory", "DeviceProfile", ""
_OBJECT_FIELDS = {"apiVersion", "kind", "metadata", "spec", "status"}
_WITHOUT_SPEC = ("DeviceBinding", "DeviceHistory", "DeviceCordon", "DeviceHandler", "DeviceHold")
_SPELLINGS = {
    **dict.fromkeys(("dprof", "profile", "deviceprofile", "deviceprofiles"), _PROFILE),
    **dict.fromkeys(("dinv", "inventory", "deviceinventory", "deviceinventories"), _INVENTORY),
}


class _Layer(NamedTuple):
    kind: str
    name: str
    where: str
    spec: InventorySpec


def _layer(document: Json, where: str, alone: bool) -> _Layer:
    kind = document.get("kind", _BARE)
    if kind == _BARE and "spec" not in document:
        return _Layer(kind, "", where, parse(ProfileSpec, _without_nulls(document), where))
    name = _name(document)
    where = where if alone or kind == _BARE else f"{where}: {kind}/{name}"
    return _Layer(kind, name, where, parse(_model(kind), _spec(document, where), where))


def _name(document: Json) -> str:
    metadata = document.get("metadata")
    return str(metadata.get("name") or "") if isinstance(metadata, dict) else ""


def _model(kind: str) -> type[InventorySpec]:
    return InventorySpec if kind == _INVENTORY else ProfileSpec


def _spec(document: Json, where: str) -> object:
    if unknown := [key for key in document if key not in _OBJECT_FIELDS]:
        raise InputError(f"{where}: {unknown[0]}: unknown field; a spec's fields go under `spec`")
    spec = _without_nulls(document.get("spec"))
    return {} if spec is None else spec


def _has_spec(document: Json, where: str) -> bool:
    """Other kinds are skipped, but not one of devledger's that is misspelt."""
    kind = document.get("kind")
    if kind in (_INVENTORY, _PROFILE):
        return True
    if str(document.get("apiVersion")).startswith(f"{GROUP}/") and kind not in _WITHOUT_SPEC:
        raise InputError(f"{where}: kind: must be {_INVENTORY} or {_PROFILE}, not {kind!r}")
    return False


def _without_nulls(value: object) -> object:
    """The API server drops a field that is null, as `ignore:` is once its last entry is commented out."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _layers(path: Path) -> list[_Layer]:
    documents = [each for each in read_documents(path) if "kind" not in each or _has_spec(each, describe_path(path))]
    if not documents:
        raise InputError(f"{describe_path(path)}: holds no DeviceInventory, DeviceProfile or spec")
    return [_layer(document, describe_path(path), len(documents) == 1) for document in documents]


def read_spec(paths: Sequence[Path], node_name: str | None) -> tuple[EffectiveSpec, str]:
    """The spec, and the node's name. With no node to ask for its labels, every profile applies."""
    layers = [layer for path in paths for layer in _layers(path)]
    inventories = [layer for layer in layers if layer.kind == _INVENTORY]
    names = sorted({layer.name for layer in inventories})
    node = node_name or (names[0] if len(names) == 1 else "") or socket.gethostname().lower()
    if len(names) > 1:
        if node not in names:
            files = ", ".join(map(describe_path, paths))
            raise InputError(f"{files}: pick one of the inventories with --node-name: {', '.join(names[:10])}")
        inventories = [layer for layer in inventories if layer.name == node]
    profiles = sorted((layer for layer in layers if layer.kind == _PROFILE), key=lambda layer: layer.name)
    ordered = [*profiles, *inventories, *(layer for layer in layers if layer.kind == _BARE)]
    merged = merge(InventorySpec(), [(f"{position:09}", layer.spec) for position, layer in enumerate(ordered)])
    origins = {
        resource.name: f"{layer.where}: resources[{position}]"
        for layer in ordered
        for position, resource in enumerate(layer.spec.resources)
    }
    return merged.replace(profiles=[layer.name for layer in profiles], origins=origins), node


def _objects(path: Path) -> Iterator[tuple[str, Json]]:
    """Each with its file. A folder may also hold templates and other text that is no YAML, but is not devledger's."""
    if not path.is_dir():
        yield from ((describe_path(path), document) for document in read_documents(path))
        return
    for file in sorted(path.rglob("*")):
        hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        if file.suffix.lower() in (".yaml", ".yml", ".json") and file.is_file() and not hidden:
            text = read_text(file, limits.DUMP_FILE_BYTES)
            if any(word in text for word in (f"{GROUP}/v", _INVENTORY, _PROFILE)):
                yield from (
                    (describe_path(file), document) for document in Loader().parse_documents(text, describe_path(file))
                )


def _applicable(document: Json, where: str) -> Json:
    """The spec, unless the API server would refuse it. Only a node checks how a topology's indexes fit together."""
    spec = _spec(document, where)
    try:
        _model(document["kind"]).model_validate(spec, by_name=False)
    except ValidationError as error:
        if any(each["type"] != "value_error" or "topology" not in each["loc"] for each in error.errors()):
            raise InputError(f"{where}: {describe(error)}") from None
    assert isinstance(spec, dict)
    return spec


def read_edit(
    paths: Sequence[Path], deletions: Sequence[str], *, may_be_empty: bool
) -> tuple[dict[str, Json | None], dict[str, Json | None]]:
    """The specs of profiles and of inventories, by name. One that is to be deleted is None."""
    specs: dict[str, dict[str, Json | None]] = {_PROFILE: {}, _INVENTORY: {}}
    files: dict[tuple[str, str], str] = {}
    for file, document in (each for path in paths for each in _objects(path) if _has_spec(each[1], each[0])):
        kind, name = document["kind"], _name(document)
        if not name:
            raise InputError(f"{file}: {kind}: metadata.name: is required")
        spec = _applicable(document, f"{file}: {kind}/{name}")
        if specs[kind].setdefault(name, spec) != spec:
            advice = "if one is a patch, pipe in what `kustomize build` prints, with -f -"
            raise InputError(f"{file}: {kind}/{name} is also in {files[kind, name]}, with another spec; {advice}")
        files[kind, name] = file
    if not (files or may_be_empty or (deletions and not paths)):
        lack = f"{', '.join(map(describe_path, paths))}: holds no {_INVENTORY} or {_PROFILE}"
        raise InputError(lack if paths else "name the edit with -f FILE or --delete KIND/NAME")
    for deletion in deletions:
        spelling, _, name = deletion.partition("/")
        kind = _SPELLINGS.get(spelling.lower().removesuffix(f".{GROUP}"))
        if not (kind and name):
            raise InputError(f"--delete: {deletion} must be dprof/NAME or dinv/NAME")
        specs[kind][name] = None
    return specs[_PROFILE], specs[_INVENTORY]
