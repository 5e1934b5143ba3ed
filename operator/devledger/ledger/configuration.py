"""Works out the spec in force on a node from its inventory, the profiles and the node's labels.

The specs arrive as the API server stores them, and may be invalid in ways that a CRD's schema cannot check. Each part
is therefore validated alone. An invalid resource is reported and keeps its last valid spec, and the others still apply.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from pydantic import ValidationError

from devledger.api.errors import find_first_error
from devledger.api.merge import EffectiveSpec, merge
from devledger.api.model import Json
from devledger.api.reasons import InventoryReason
from devledger.api.selectors import has_labels
from devledger.api.spec import InventorySpec, ProfileSpec, ResourceSpec
from devledger.api.status import Problem

SpecT = TypeVar("SpecT", bound=InventorySpec)


@dataclass(frozen=True)
class Configuration:
    """The spec in force, and what it was made from. The state file stores these fields by name."""

    spec: EffectiveSpec = field(default_factory=EffectiveSpec)
    generation: int | None = None
    """The inventory's `metadata.generation`."""
    problems: Sequence[Problem] = ()
    """The parts of the specs that are invalid."""
    profile_versions: Mapping[str, str] = field(default_factory=dict)
    """By the name of a profile, the version of it that was read."""


def configure(
    own: Json, generation: int | None, profiles: Mapping[str, Json], labels: Mapping[str, str], last_good: EffectiveSpec
) -> Configuration:
    """Merges the inventory's `own` spec with the profiles whose selectors match the node's `labels`."""
    reader = _SpecReader(last_good)
    matching_profiles = []
    for name, raw_spec in sorted(profiles.items()):
        if has_labels(labels, raw_spec.get("nodeSelector") or {}):
            profile = reader.read(ProfileSpec, raw_spec, f"DeviceProfile/{name}: ")
            matching_profiles.append((name, profile))
    spec = merge(reader.read(InventorySpec, own, ""), matching_profiles)
    return Configuration(spec=spec.replace(origins=reader.origins), generation=generation, problems=reader.problems)


class _SpecReader:
    """Reads the valid parts of specs, and collects a problem for each invalid part."""

    def __init__(self, last_good: EffectiveSpec) -> None:
        self._last_good_resources = {resource.name: resource for resource in last_good.resources}
        self.problems: list[Problem] = []
        self.origins: dict[str, str] = {}
        """By the name of a resource, the object and field that define it."""

    def read(self, model: type[SpecT], raw_spec: Json, location_prefix: str) -> SpecT:
        resources = self._read_resources(raw_spec, location_prefix)
        other_fields = {key: value for key, value in raw_spec.items() if key != "resources"}
        try:
            spec = model.model_validate(other_fields)
        except ValidationError as error:
            location, cause = find_first_error(error)
            self._report(location_prefix + location, cause)
            invalid_keys = {details["loc"][0] for details in error.errors()}
            valid_fields = {key: value for key, value in other_fields.items() if key not in invalid_keys}
            spec = model.model_validate(valid_fields)
        return spec.replace(resources=resources)

    def _read_resources(self, raw_spec: Json, location_prefix: str) -> list[ResourceSpec]:
        resources = []
        for position, raw_resource in enumerate(raw_spec.get("resources") or ()):
            name = raw_resource["name"]
            location = f"{location_prefix}resources[{position}]"
            self.origins[name] = location
            try:
                resources.append(ResourceSpec.model_validate(raw_resource))
            except ValidationError as error:
                self._report(*find_first_error(error, location))
                if name in self._last_good_resources:
                    resources.append(self._last_good_resources[name])
        return resources

    def _report(self, location: str, cause: str) -> None:
        self.problems.append(Problem(reason=InventoryReason.INVALID_SPEC, field=location, message=cause))
