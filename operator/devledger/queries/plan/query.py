"""An edit, tried on every node that it reaches."""

from collections.abc import Iterator, Mapping, Sequence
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
from devledger.queries.plan.forecast import Effect, Outcome, forecast
from devledger.queries.plan.trial import try_edit
from devledger.queries.query import Answer, Gap, Lack
from devledger.queries.reader import Reader

Specs = Mapping[str, Json | None]
"""By name, each as it would be applied. None deletes."""
Labels = Mapping[str, str]


@dataclass(frozen=True)
class Preview(Answer[Effect]):
    affected: list[str] = field(default_factory=list)
    """The nodes whose spec in force would differ."""


def _matches(profile: Json, labels: Labels) -> bool:
    return has_labels(labels, profile.get("nodeSelector") or {})


def _configured(own: Json, profiles: Mapping[str, Json]) -> Configuration:
    return _parsed(orjson.dumps([own, {name: spec | {"nodeSelector": None} for name, spec in profiles.items()}]))


@lru_cache(maxsize=64)
def _parsed(specs: bytes) -> Configuration:
    """Most nodes of a fleet have the same."""
    own, profiles = orjson.loads(specs)
    return configure(own, None, profiles, {}, EffectiveSpec())


def _meaning(configuration: Configuration) -> object:
    return configuration.spec.replace(profiles=[], origins={}), [each.message for each in configuration.problems]


def _check_deletions(kind: kinds.Kind, specs: Specs, live: Mapping[str, Json]) -> None:
    if missing := [name for name, spec in specs.items() if spec is None and name not in live]:
        raise InputError(f"--delete: the cluster has no {kind.kind} {missing[0]}")


@dataclass(frozen=True)
class Plan:
    profiles: Specs
    inventories: Specs
    prune: bool = False
    """Deletes every spec that it does not have."""
    allowed_paths: Sequence[str] = ()

    async def answer(self, cluster: Reader) -> Preview:
        nodes = {it["metadata"]["name"]: it["metadata"].get("labels", {}) async for it in cluster.items(kinds.NODES)}
        live = {it["metadata"]["name"]: it.get("spec") or {} async for it in cluster.items(kinds.PROFILES)}
        _check_deletions(kinds.PROFILES, self.profiles, live)
        edited: Specs = self.profiles if self.prune else {**live, **self.profiles}
        preview, own = Preview([]), dict[str, Json]()

        def try_on(node: str, inventory: DeviceInventory | None) -> None:
            new = self.inventories.get(node, None if self.prune else own.get(node))
            today, edit = (
                _configured(spec or {}, {name: it for name, it in profiles.items() if it and _matches(it, nodes[node])})
                for spec, profiles in ((own.get(node), live), (new, edited))
            )
            self._try(preview, inventory or DeviceInventory(metadata=Metadata(name=node)), today, edit)

        async for item in cluster.items(kinds.INVENTORIES):
            own[node := item["metadata"]["name"]] = item.get("spec") or {}
            if node in nodes:
                try_on(node, cluster.parse(DeviceInventory, kinds.INVENTORIES, item))
        _check_deletions(kinds.INVENTORIES, self.inventories, own)
        for node in sorted(nodes.keys() - own.keys()):
            try_on(node, None)
        for name, edit in self._idle(nodes):
            for fault in try_edit("node", InventoryStatus(), EffectiveSpec(), edit, self.allowed_paths).faults:
                message = f"{name}: {fault.field}: {fault.message}"
                preview.rows.append(Effect(outcome=Outcome.INVALID, message=message, blocks=True))
            preview.gaps.append(Gap(Lack.UNLISTED, f"{name} applies to no node, so it was tried on no device"))
        preview.gaps.extend(cluster.gaps)
        return preview

    def _try(self, preview: Preview, inventory: DeviceInventory, today: Configuration, edit: Configuration) -> None:
        node, status = inventory.metadata.name, inventory.status
        affected = today is not edit and _meaning(today) != _meaning(edit)
        if not (affected or status.problems):
            return
        effects, unknown = forecast(node, status, today.spec, edit, self.allowed_paths)
        given = (*(f"DeviceProfile/{name}: " for name in self.profiles), *["resources["] * (node in self.inventories))
        # A fault that the node has already, in an object that is no part of the edit, is not the edit's.
        standing = {f"{each.field}: {each.message}" for each in status.problems}
        preview.rows.extend(
            each for each in effects if each.message.startswith(given) or (affected and each.message not in standing)
        )
        if affected:
            preview.affected.append(node)
            preview.gaps.extend(Gap(Lack.UNLISTED, message, node) for message in unknown)
            preview.gaps.extend(from_inventories([inventory]).gaps)
            if status.fingerprint is None:
                preview.gaps.append(Gap(Lack.NOT_READY, "no agent has reported any devices", node))

    def _idle(self, nodes: Mapping[str, Labels]) -> Iterator[tuple[str, Configuration]]:
        """The objects that apply to no node today. They may tomorrow."""
        for name, spec in self.profiles.items():
            if spec and not any(_matches(spec, labels) for labels in nodes.values()):
                yield f"DeviceProfile/{name}", _configured({k: it for k, it in spec.items() if k != "nodeSelector"}, {})
        for name, spec in self.inventories.items():
            if spec and name not in nodes:
                yield f"DeviceInventory/{name}", _configured(spec, {})
