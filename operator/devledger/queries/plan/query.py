"""An edit, tried on every node that it reaches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import orjson

from devledger.api.errors import InputError
from devledger.api.kinds import DeviceInventory
from devledger.api.merge import EffectiveSpec
from devledger.api.model import Json, Metadata
from devledger.api.selectors import has_labels
from devledger.api.status import InventoryStatus
from devledger.cluster import kinds
from devledger.ledger.configuration import Configuration, configure
from devledger.queries.census import from_inventories
from devledger.queries.plan.forecast import Effect, Forecast, Outcome
from devledger.queries.query import Answer, Gap, Lack
from devledger.queries.reader import Reader

Specs = Mapping[str, Json | None]
"""By name, each as it would be applied. None deletes."""


@dataclass(frozen=True)
class Preview(Answer[Effect]):
    affected: list[str] = field(default_factory=list)
    """The nodes whose spec in force would differ."""

    @property
    def passes(self) -> bool:
        return not any(effect.blocks for effect in self.rows)


def _configured(own: Json, profiles: Mapping[str, Json], labels: Mapping[str, str]) -> Configuration:
    matching = {name: spec for name, spec in profiles.items() if has_labels(labels, spec.get("nodeSelector") or {})}
    return _parsed(orjson.dumps([own, {name: spec | {"nodeSelector": None} for name, spec in matching.items()}]))


@lru_cache(maxsize=64)
def _parsed(specs: bytes) -> Configuration:
    """Most nodes of a fleet have the same."""
    own, profiles = orjson.loads(specs)
    return configure(own, None, profiles, {}, EffectiveSpec())


def _meaning(configuration: Configuration) -> object:
    return configuration.spec.replace(profiles=[], origins={}), [each.message for each in configuration.problems]


@dataclass(frozen=True)
class Plan:
    profiles: Specs
    inventories: Specs
    prune: bool = False
    """Deletes every spec that it does not have."""
    allowed_paths: Sequence[str] = ()

    async def answer(self, cluster: Reader) -> Preview:
        labels = {it["metadata"]["name"]: it["metadata"].get("labels", {}) async for it in cluster.items(kinds.NODES)}
        live = {it["metadata"]["name"]: it.get("spec") or {} async for it in cluster.items(kinds.PROFILES)}
        edited = {
            name: spec for name, spec in {**({} if self.prune else live), **self.profiles}.items() if spec is not None
        }
        preview, listed = Preview([]), set()

        def try_on(node: str, own: Json, inventory: DeviceInventory | None) -> None:
            new = self.inventories.get(node, None if self.prune else own) or {}
            today, edit = _configured(own, live, labels[node]), _configured(new, edited, labels[node])
            self._try(preview, inventory or DeviceInventory(metadata=Metadata(name=node)), today, edit)

        async for item in cluster.items(kinds.INVENTORIES):
            listed.add(node := item["metadata"]["name"])
            if node in labels:
                try_on(node, item.get("spec") or {}, cluster.parse(DeviceInventory, kinds.INVENTORIES, item))
        for node in sorted(labels.keys() - listed):
            try_on(node, {}, None)
        for kind, specs, there in (
            ("DeviceProfile", self.profiles, live),
            ("DeviceInventory", self.inventories, listed),
        ):
            if missing := [name for name, spec in specs.items() if spec is None and name not in there]:
                raise InputError(f"--delete: the cluster has no {kind} {missing[0]}")
        self._try_idle(preview, labels)
        preview.gaps.extend(cluster.gaps)
        return preview

    def _try(self, preview: Preview, inventory: DeviceInventory, today: Configuration, edit: Configuration) -> None:
        node, status = inventory.metadata.name, inventory.status
        given = (*(f"DeviceProfile/{name}: " for name in self.profiles), *["resources["] * (node in self.inventories))
        affected = today is not edit and _meaning(today) != _meaning(edit)
        if not (affected or status.problems):
            return
        forecast = Forecast(node, status, today, edit, self.allowed_paths)
        # A fault that the node has already, in an object that is no part of the edit, is not the edit's.
        standing = {f"{each.field}: {each.message}" for each in status.problems}
        preview.rows.extend(
            effect
            for effect in forecast.effects()
            if (effect.message.startswith(given) or (affected and effect.message not in standing))
            if affected or effect.outcome is Outcome.INVALID
        )
        if affected:
            preview.affected.append(node)
            preview.gaps.extend(Gap(Lack.UNLISTED, message, node) for message in forecast.unknown)
            preview.gaps.extend(from_inventories([inventory]).gaps)
            if status.fingerprint is None:
                preview.gaps.append(Gap(Lack.NOT_READY, "no agent has reported any devices", node))

    def _try_idle(self, preview: Preview, labels: Mapping[str, Mapping[str, str]]) -> None:
        """An object that applies to no node is tried on one without devices, since it may apply to one tomorrow."""
        idle: dict[str, Configuration] = {}
        for name, spec in self.profiles.items():
            selector = (spec or {}).get("nodeSelector") or {}
            if spec is not None and not any(has_labels(each, selector) for each in labels.values()):
                idle[f"DeviceProfile/{name}"] = _configured({}, {name: spec}, selector)
        for name, spec in self.inventories.items():
            if spec is not None and name not in labels:
                idle[f"DeviceInventory/{name}"] = _configured(spec, {}, {})
        for name, edit in idle.items():
            effects = Forecast(None, InventoryStatus(), Configuration(), edit, self.allowed_paths).effects()
            prefixed = (f"{name}: {each.message.removeprefix(f'{name}: ')}" for each in effects)
            preview.rows.extend(each.replace(message=message) for each, message in zip(effects, prefixed, strict=True))
            preview.gaps.append(Gap(Lack.UNLISTED, f"{name} applies to no node, so it was tried on no device"))
