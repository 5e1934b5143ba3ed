"""Parses the CDI specs in which NVIDIA's container toolkit describes the node's GPUs."""

from dataclasses import dataclass

import orjson
from pydantic import AliasPath, ConfigDict, Field

from devledger.api.model import Model
from devledger.devices.dra import DRIVER
from devledger.sources.host import describe_os_error
from devledger.sources.source import ScanContext

TOOLKIT_KIND = "nvidia.com/gpu"
# A name in the first directory wins, as it does for a container runtime.
_SPEC_DIRECTORIES = ("/run/cdi", "/etc/cdi")


class SpecNode(Model):
    """A device node. If it has numbers, the runtime creates it with them, whatever the host's node has."""

    path: str
    major: int | None = None
    minor: int | None = None


class _SpecMount(Model):
    host_path: str


class SpecDevice(Model):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str
    nodes: list[SpecNode] | None = Field(default=None, validation_alias=AliasPath("containerEdits", "deviceNodes"))


class _Document(Model):
    """The parts of a CDI spec that matter here."""

    kind: str
    devices: list[SpecDevice]
    nodes: list[SpecNode] | None = Field(default=None, validation_alias=AliasPath("containerEdits", "deviceNodes"))
    mounts: list[_SpecMount] | None = Field(default=None, validation_alias=AliasPath("containerEdits", "mounts"))


@dataclass(frozen=True, eq=False)
class Spec:
    path: str
    kind: str
    devices: list[SpecDevice]
    common_nodes: list[SpecNode]
    """The nodes that a container gets with any of the devices."""
    mounted_paths: list[str]
    """The host files that a container gets with any of the devices, which are mostly the driver's libraries."""


def read_specs(scan: ScanContext) -> list[Spec]:
    """Returns the specs for NVIDIA's GPUs, in the order in which a runtime looks for a name."""
    specs = []
    for directory in _SPEC_DIRECTORIES:
        for file_name in sorted(scan.host.list_names(directory)):
            is_own_spec = file_name.startswith(f"{DRIVER}-")
            if is_own_spec or not file_name.endswith((".json", ".yaml")):
                continue
            if spec := scan.remember(_read_spec, f"{directory}/{file_name}"):
                specs.append(spec)
    return specs


def _read_spec(scan: ScanContext, path: str) -> Spec | None:
    """Returns None for a spec that cannot be read, or is not about NVIDIA's GPUs."""
    try:
        text = scan.host.read_document(path) or ""
        if "nvidia.com/" not in text:
            return None  # Another vendor's spec is not even parsed.
        document = _Document.model_validate(_parse_json_or_yaml(path, text))
    except (OSError, ValueError) as error:
        cause = describe_os_error(error) if isinstance(error, OSError) else f"{path} is no valid CDI spec"
        scan.report("CdiSpecUnreadable", None, f"{cause}, so no GPU is given by its names; generate it again")
        return None
    # Other kinds are skipped: the specs of NVIDIA's DRA driver are for its own claims, and are removed with them.
    if document.kind != TOOLKIT_KIND and not document.kind.endswith(f".{TOOLKIT_KIND}"):
        return None
    mounted_paths = [mount.host_path for mount in document.mounts or ()]
    return Spec(path, document.kind, document.devices, document.nodes or [], mounted_paths)


def _parse_json_or_yaml(path: str, text: str) -> object:
    """Parses a spec by its file's extension, and raises `ValueError` if it is malformed."""
    if path.endswith(".json"):
        return orjson.loads(text)
    import yaml  # This is imported late to save memory, since an agent in a pod has no other use for it.

    try:
        # This loader leaves every value a string. YAML 1.1 would read the name 1:0 as the number 60.
        return yaml.load(text, yaml.CBaseLoader)
    except yaml.YAMLError as error:
        raise ValueError from error
