"""From the inventory, the profiles and the node's labels, as the API server has them, to the spec in force."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from pydantic import ValidationError

from devledger.api.errors import first_error
from devledger.api.merge import EffectiveSpec, merge
from devledger.api.model import Json
from devledger.api.reasons import InventoryReason
from devledger.api.selectors import has_labels
from devledger.api.spec import InventorySpec, ProfileSpec, ResourceSpec
from devledger.api.status import Problem

S = TypeVar("S", bound=InventorySpec)


@dataclass(frozen=True)
class Configuration:
    spec: EffectiveSpec = field(default_factory=EffectiveSpec)
    generation: int | None = None
    problems: Sequence[Problem] = ()
    profile_versions: Mapping[str, str] = field(default_factory=dict)


class _Reader:
    """Reads each part of a spec alone, so that one wrong resource costs neither the others nor its own last state."""

    def __init__(self, last_good: EffectiveSpec) -> None:
        self._last_good = {resource.name: resource for resource in last_good.resources}
        self.problems: list[Problem] = []
        self.origins: dict[str, str] = {}

    def read(self, model: type[S], raw: Json, prefix: str) -> S:
        resources = []
        for position, entry in enumerate(raw.get("resources") or ()):
            self.origins[entry["name"]] = where = f"{prefix}resources[{position}]"
            try:
                resources.append(ResourceSpec.model_validate(entry))
            except ValidationError as error:
                self._report(*first_error(error, where))
                if entry["name"] in self._last_good:
                    resources.append(self._last_good[entry["name"]])
        rest = {key: value for key, value in raw.items() if key != "resources"}
        try:
            spec = model.model_validate(rest)
        except ValidationError as error:
            where, cause = first_error(error)
            self._report(prefix + where, cause)
            wrong = {details["loc"][0] for details in error.errors()}
            spec = model.model_validate({key: value for key, value in rest.items() if key not in wrong})
        return spec.replace(resources=resources)

    def _report(self, where: str, cause: str) -> None:
        self.problems.append(Problem(reason=InventoryReason.INVALID_SPEC, field=where, message=cause))


def configure(
    own: Json, generation: int | None, profiles: Mapping[str, Json], labels: Mapping[str, str], last_good: EffectiveSpec
) -> Configuration:
    reader = _Reader(last_good)
    matching = [
        (name, reader.read(ProfileSpec, raw, f"DeviceProfile/{name}: "))
        for name, raw in sorted(profiles.items())
        if has_labels(labels, raw.get("nodeSelector") or {})
    ]
    spec = merge(reader.read(InventorySpec, own, ""), matching)
    return Configuration(spec=spec.replace(origins=reader.origins), generation=generation, problems=reader.problems)
