"""Merges the profiles that match a node with its inventory's own spec, which gives the spec in force."""

from collections.abc import Iterable, Mapping
from operator import itemgetter

from pydantic import Field

from devledger.api import durations
from devledger.api.model import Json, Model
from devledger.api.selectors import has_labels
from devledger.api.spec import (
    DEFAULT_FINGERPRINT_PERIOD,
    Expectation,
    InventorySpec,
    OnChange,
    ProfileSpec,
    ResourceSpec,
)


class EffectiveSpec(Model):
    """The spec in force on a node. It has no limits on lengths, because merged specs may exceed them together."""

    ignore: list[str] = Field(default_factory=list)
    fingerprint_period: str = DEFAULT_FINGERPRINT_PERIOD
    resources: list[ResourceSpec] = Field(default_factory=list)
    expect: list[Expectation] = Field(default_factory=list)
    on_change: OnChange | None = None
    node_labels: bool = False
    profiles: list[str] = Field(default_factory=list)
    origins: dict[str, str] = Field(default_factory=dict)
    """Where each resource was written, for messages: `resources[0]` or `DeviceProfile/gpu-nodes: resources[2]`."""

    @property
    def period_seconds(self) -> float:
        return durations.parse_duration(self.fingerprint_period)


def merge_on_change(*layers: OnChange | None) -> OnChange | None:
    """Merges several `onChange` settings. Each field comes from the last layer that sets it."""
    fields: Json = {}
    for layer in layers:
        if layer is not None:
            fields.update(layer.to_json())
    return OnChange.model_validate(fields) if fields else None


def select_matching_profiles(profiles: Mapping[str, ProfileSpec], labels: Mapping[str, str]) -> dict[str, ProfileSpec]:
    """Returns the profiles whose `nodeSelector` matches a node's labels."""
    return {name: spec for name, spec in profiles.items() if has_labels(labels, spec.node_selector)}


def merge(own: InventorySpec, profiles: Iterable[tuple[str, InventorySpec]] = ()) -> EffectiveSpec:
    """Applies the profiles in name order, and then the inventory's own spec.

    `ignore` and `expect` accumulate. A later resource replaces one of the same name, and a later scalar wins.
    """
    profile_names = []
    layers = []
    for name, spec in sorted(profiles, key=itemgetter(0)):
        profile_names.append(name)
        layers.append((f"DeviceProfile/{name}: ", spec))
    layers.append(("", own))

    ignore: list[str] = []
    expect: list[Expectation] = []
    resources: dict[str, ResourceSpec] = {}
    origins: dict[str, str] = {}
    on_change_layers = []
    fingerprint_period = DEFAULT_FINGERPRINT_PERIOD
    node_labels = False
    for origin_prefix, spec in layers:
        ignore.extend(spec.ignore)
        expect.extend(spec.expect)
        on_change_layers.append(spec.on_change)
        for position, resource in enumerate(spec.resources):
            resources[resource.name] = resource
            origins[resource.name] = f"{origin_prefix}resources[{position}]"
        if spec.fingerprint_period:
            fingerprint_period = spec.fingerprint_period
        if spec.node_labels is not None:
            node_labels = spec.node_labels

    return EffectiveSpec(
        ignore=list(dict.fromkeys(ignore)),  # Removes duplicates and keeps the order.
        fingerprint_period=fingerprint_period,
        resources=list(resources.values()),
        expect=expect,
        on_change=merge_on_change(*on_change_layers),
        node_labels=node_labels,
        profiles=profile_names,
        origins=origins,
    )
