"""Reads the names that NVIDIA's container toolkit has given the node's GPUs in its CDI specs.

devledger writes no CDI spec for these GPUs. One would have to list every library of the installed driver, and would go
stale with each driver upgrade.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import orjson
from pydantic import AliasPath, ConfigDict, Field

from devledger.api.model import Model
from devledger.devices.dra import DRIVER
from devledger.sources.host import describe_os_error
from devledger.sources.source import ScanContext

# A name in the first directory wins, as it does for a container runtime.
_SPEC_DIRECTORIES = ("/run/cdi", "/etc/cdi")
_TOOLKIT_KIND = "nvidia.com/gpu"
_GPU_OPERATOR_KIND = "management.nvidia.com/gpu"
# A GPU's index, or `GPU:MIG` for a MIG device.
_INDEX_NAME = re.compile(r"[0-9]+(:[0-9]+)?")
# The nodes that belong to one GPU or MIG device, unlike the control nodes.
_DEVICE_SPECIFIC_NODE = re.compile(r"/dev/nvidia[0-9]+|/dev/nvidia-caps/.*")


class _SpecNode(Model):
    path: str


class _SpecDevice(Model):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str
    nodes: list[_SpecNode] | None = Field(default=None, validation_alias=AliasPath("containerEdits", "deviceNodes"))


class _Spec(Model):
    """The parts of a CDI spec that matter here."""

    kind: str
    devices: list[_SpecDevice]


class _CdiDevice(NamedTuple):
    kind: str
    name: str
    node_paths: frozenset[str]


class CdiNames(NamedTuple):
    """The names in all of NVIDIA's CDI specs on the host."""

    by_kind: Mapping[str, Mapping[str, frozenset[str]]]
    """For each kind, its names with their device-specific nodes. The toolkit's kind comes first."""

    @property
    def has_gpu_operator_spec(self) -> bool:
        """Whether GPU Operator has written its spec, which shows that it has put NVIDIA's runtime into CDI mode."""
        return _GPU_OPERATOR_KIND in self.by_kind

    def find(self, uuid: str, node_paths: Collection[str]) -> str | None:
        """Returns the `KIND=NAME` of a GPU or MIG device, if a spec has it by its UUID or by its index.

        An index may have passed to another GPU since the spec was written. So such a name counts only if it gives
        exactly this device's nodes.
        """
        for kind, names in self.by_kind.items():
            if uuid in names and kind != _GPU_OPERATOR_KIND:
                return f"{kind}={uuid}"
        if not node_paths:
            return None
        for name, spec_node_paths in self.by_kind.get(_TOOLKIT_KIND, {}).items():
            if _INDEX_NAME.fullmatch(name) and spec_node_paths == set(node_paths):
                return f"{_TOOLKIT_KIND}={name}"
        return None


def read_names(scan: ScanContext) -> CdiNames:
    by_kind: dict[str, dict[str, frozenset[str]]] = {_TOOLKIT_KIND: {}}
    for directory in _SPEC_DIRECTORIES:
        for file_name in sorted(scan.host.list_names(directory)):
            is_own_spec = file_name.startswith(f"{DRIVER}-")
            if is_own_spec or not file_name.endswith((".json", ".yaml")):
                continue
            for device in scan.remember(_read_spec, f"{directory}/{file_name}"):
                names = by_kind.setdefault(device.kind, {})
                names.setdefault(device.name, device.node_paths)
    return CdiNames(by_kind)


def _read_spec(scan: ScanContext, path: str) -> Sequence[_CdiDevice]:
    """Returns the NVIDIA GPUs that one spec names."""
    try:
        text = scan.host.read_document(path) or ""
        if "nvidia.com/" not in text:
            return ()  # Another vendor's spec is not even parsed.
        spec = _Spec.model_validate(_parse_json_or_yaml(path, text))
    except (OSError, ValueError) as error:
        cause = describe_os_error(error) if isinstance(error, OSError) else f"{path} is no valid CDI spec"
        scan.report("CdiSpecUnreadable", None, f"{cause}, so no GPU is given by its names; generate it again")
        return ()
    # Other kinds are skipped: the specs of NVIDIA's DRA driver are for its own claims, and are removed with them.
    if spec.kind != _TOOLKIT_KIND and not spec.kind.endswith(f".{_TOOLKIT_KIND}"):
        return ()
    devices = []
    for device in spec.devices:
        node_paths = frozenset(node.path for node in device.nodes or () if _DEVICE_SPECIFIC_NODE.fullmatch(node.path))
        devices.append(_CdiDevice(spec.kind, device.name, node_paths))
    return devices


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
