"""Reads the files of DeviceProfiles and DeviceInventories that `discover` and `plan` are given.

`read_spec` merges them into the effective spec of one node, for `discover`. It also accepts a bare spec, which is a
document without `kind`. `read_edit` returns each object's spec as it would be applied, for `plan`.
"""

import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from devledger.api import limits
from devledger.api.documents import describe_path, parse, read_documents
from devledger.api.dumps import Dump, contains_any
from devledger.api.errors import InputError, describe_validation_error
from devledger.api.merge import EffectiveSpec, merge
from devledger.api.model import Json
from devledger.api.names import GROUP
from devledger.api.spec import InventorySpec, ProfileSpec

_INVENTORY = "DeviceInventory"
_PROFILE = "DeviceProfile"
_BARE_SPEC = ""
_OTHER_DEVLEDGER_KINDS = ("DeviceBinding", "DeviceHistory", "DeviceCordon", "DeviceHandler", "DeviceHold")
_KIND_BY_SPELLING = {
    "dprof": _PROFILE,
    "profile": _PROFILE,
    "deviceprofile": _PROFILE,
    "deviceprofiles": _PROFILE,
    "dinv": _INVENTORY,
    "inventory": _INVENTORY,
    "deviceinventory": _INVENTORY,
    "deviceinventories": _INVENTORY,
}
_TOP_LEVEL_FIELDS = {"apiVersion", "kind", "metadata", "spec", "status"}
_MANIFEST_SUFFIXES = (".yaml", ".yml", ".json")
_MAX_NAMES_SHOWN = 10


class _SpecLayer(NamedTuple):
    """One of the specs that are merged into a node's effective spec."""

    kind: str
    name: str
    where: str
    """How messages refer to the document: its file, and its kind and name if the file has several."""
    spec: InventorySpec


class SpecEdit(NamedTuple):
    """The specs that an edit would apply, by the name of their object. None stands for a deletion."""

    profiles: dict[str, Json | None]
    inventories: dict[str, Json | None]


def read_spec(paths: Sequence[Path], node_name: str | None) -> tuple[EffectiveSpec, str]:
    """Returns a node's effective spec and its name. There is no Node with labels, so every profile applies."""
    layers = []
    for path in paths:
        layers += _read_layers(path)
    profiles = [layer for layer in layers if layer.kind == _PROFILE]
    profiles.sort(key=lambda layer: layer.name)
    inventories = [layer for layer in layers if layer.kind == _INVENTORY]
    bare_specs = [layer for layer in layers if layer.kind == _BARE_SPEC]

    inventory_names = sorted({layer.name for layer in inventories})
    node = node_name or _choose_default_node_name(inventory_names)
    if len(inventory_names) > 1:
        if node not in inventory_names:
            choices = ", ".join(inventory_names[:_MAX_NAMES_SHOWN])
            raise InputError(f"{_describe_paths(paths)}: pick one of the inventories with --node-name: {choices}")
        inventories = [layer for layer in inventories if layer.name == node]

    merged = _merge_layers([*profiles, *inventories, *bare_specs])
    return merged.replace(profiles=[layer.name for layer in profiles]), node


def _choose_default_node_name(inventory_names: Sequence[str]) -> str:
    if len(inventory_names) == 1 and inventory_names[0]:
        return inventory_names[0]
    return socket.gethostname().lower()


def _merge_layers(layers: Sequence[_SpecLayer]) -> EffectiveSpec:
    """Merges the layers so that a later one overrides an earlier one, and records the file of each resource."""
    # `merge` orders its profiles by name, so each layer is named after its position.
    numbered_specs = [(f"{position:09}", layer.spec) for position, layer in enumerate(layers)]
    origins = {}
    for layer in layers:
        for position, resource in enumerate(layer.spec.resources):
            origins[resource.name] = f"{layer.where}: resources[{position}]"
    return merge(InventorySpec(), numbered_specs).replace(origins=origins)


def _read_layers(path: Path) -> list[_SpecLayer]:
    file = describe_path(path)
    documents = []
    for document in read_documents(path):
        if "kind" not in document or _is_profile_or_inventory(document, file):
            documents.append(document)
    if not documents:
        raise InputError(f"{file}: contains no DeviceInventory, DeviceProfile or spec")
    return [_parse_layer(document, file, is_only_document=len(documents) == 1) for document in documents]


def _parse_layer(document: Json, file: str, *, is_only_document: bool) -> _SpecLayer:
    kind = document.get("kind", _BARE_SPEC)
    if kind == _BARE_SPEC and "spec" not in document:
        return _SpecLayer(kind, "", file, parse(ProfileSpec, _normalize(document), file))
    name = _get_name(document)
    where = file if is_only_document or kind == _BARE_SPEC else f"{file}: {kind}/{name}"
    spec = parse(_get_spec_model(kind), _extract_spec(document, where), where)
    return _SpecLayer(kind, name, where, spec)


def read_edit(paths: Sequence[Path], deletions: Sequence[str], *, may_be_empty: bool) -> SpecEdit:
    """Reads the edit that files, folders and the KIND/NAME values of `--delete` describe."""
    specs_by_kind: dict[str, dict[str, Json | None]] = {_PROFILE: {}, _INVENTORY: {}}
    file_by_object: dict[tuple[str, str], str] = {}
    for file, document in _read_profiles_and_inventories(paths):
        kind = document["kind"]
        name = _get_name(document)
        if not name:
            raise InputError(f"{file}: {kind}: metadata.name: is required")
        spec = _extract_valid_spec(document, f"{file}: {kind}/{name}")
        first_spec = specs_by_kind[kind].setdefault(name, spec)
        if first_spec != spec:
            raise InputError(
                f"{file}: {kind}/{name} is also in {file_by_object[kind, name]}, with another spec; "
                "if one is a patch, pipe in what `kustomize build` prints, with -f -"
            )
        file_by_object[kind, name] = file

    if not file_by_object and not may_be_empty:
        if paths:
            raise InputError(f"{_describe_paths(paths)}: contains no {_INVENTORY} or {_PROFILE}")
        if not deletions:
            raise InputError("no edit given; use -f FILE or --delete KIND/NAME")

    for deletion in deletions:
        spelling, _, name = deletion.partition("/")
        kind = _KIND_BY_SPELLING.get(spelling.lower().removesuffix(f".{GROUP}"))
        if not (kind and name):
            raise InputError(f"--delete: {deletion} must be dprof/NAME or dinv/NAME")
        specs_by_kind[kind][name] = None
    return SpecEdit(specs_by_kind[_PROFILE], specs_by_kind[_INVENTORY])


def _read_profiles_and_inventories(paths: Sequence[Path]) -> Iterator[tuple[str, Json]]:
    """Yields each such object in the files and folders, together with the name of its file."""
    for path in paths:
        for file, document in _read_file_or_folder(path):
            if _is_profile_or_inventory(document, file):
                yield file, document


def _read_file_or_folder(path: Path) -> Iterator[tuple[str, Json]]:
    if not path.is_dir():
        for document in read_documents(path):
            yield describe_path(path), document
        return

    for file_path in sorted(path.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file_path.relative_to(path).parts)
        if is_hidden or file_path.suffix.lower() not in _MANIFEST_SUFFIXES or not file_path.is_file():
            continue
        # A folder may contain files that are not valid YAML, such as Helm templates. They must not fail the plan, so
        # only files that mention devledger's objects are parsed.
        if contains_any(file_path, (f"{GROUP}/v", _INVENTORY, _PROFILE)):
            dump = Dump(file_path, limits.SPEC_FILE_VALUES)
            for document in dump:
                yield dump.name, document


def _extract_valid_spec(document: Json, where: str) -> Json:
    """Returns the object's spec, or raises if the API server would reject it."""
    spec = _extract_spec(document, where)
    try:
        _get_spec_model(document["kind"]).model_validate(spec, by_name=False)
    except ValidationError as error:
        for detail in error.errors():
            # The API server accepts a topology whose indexes do not fit together. Only the agent checks that.
            is_checked_only_by_agent = detail["type"] == "value_error" and "topology" in detail["loc"]
            if not is_checked_only_by_agent:
                raise InputError(f"{where}: {describe_validation_error(error)}") from None
    assert isinstance(spec, dict)
    return spec


def _is_profile_or_inventory(document: Json, where: str) -> bool:
    """Raises for an unknown kind in devledger's API group, so that a misspelt kind is not skipped silently."""
    kind = document.get("kind")
    if kind in (_INVENTORY, _PROFILE):
        return True
    if str(document.get("apiVersion")).startswith(f"{GROUP}/") and kind not in _OTHER_DEVLEDGER_KINDS:
        raise InputError(f"{where}: kind: must be {_INVENTORY} or {_PROFILE}, not {kind!r}")
    return False


def _get_name(document: Json) -> str:
    metadata = document.get("metadata")
    if not isinstance(metadata, dict):
        return ""
    return str(metadata.get("name") or "")


def _get_spec_model(kind: str) -> type[InventorySpec]:
    return InventorySpec if kind == _INVENTORY else ProfileSpec


def _extract_spec(document: Json, where: str) -> object:
    for key in document:
        if key not in _TOP_LEVEL_FIELDS:
            raise InputError(f"{where}: {key}: unknown field; a spec's fields go under `spec`")
    spec = _normalize(document.get("spec"))
    return {} if spec is None else spec


def _normalize(value: object) -> object:
    """Returns a spec as the API server stores it after `kubectl apply`: without null fields, and with 2 for 2.0.

    For example, `ignore:` is null when its entries are commented out.
    """
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        return {key: _normalize(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_normalize(item) for item in value]
    return value


def _describe_paths(paths: Sequence[Path]) -> str:
    return ", ".join(describe_path(path) for path in paths)
