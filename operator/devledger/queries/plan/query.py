"""The query behind `devledger plan`: it reads the cluster's specs, and tries an edit on every node that it affects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import orjson

from devledger.api.errors import InputError
from devledger.api.kinds import DeviceInventory
from devledger.api.merge import EffectiveSpec
from devledger.api.model import Json, Metadata
from devledger.api.selectors import has_labels
from devledger.api.status import InventoryStatus, Problem
from devledger.cluster import kinds
from devledger.ledger.configuration import Configuration, configure
from devledger.queries.census import build_census
from devledger.queries.plan.forecast import EditOutcome, Effect, forecast_node
from devledger.queries.plan.move_to_dra import VersionedNode, list_delays
from devledger.queries.plan.trial import try_edit
from devledger.queries.query import Answer, Gap, GapReason
from devledger.queries.reader import Reader

SpecsByName = Mapping[str, Json | None]
"""The spec of each object, as it would be applied. None means that the object would be deleted."""
Labels = Mapping[str, str]


@dataclass(frozen=True)
class Preview(Answer[Effect]):
    rows: list[Effect]
    affected_nodes: list[str] = field(default_factory=list)
    """The nodes whose effective spec would change."""


@dataclass(frozen=True)
class Plan:
    """An edit of DeviceProfiles and of the specs of DeviceInventories. Its answer is what applying it would do."""

    profiles: SpecsByName
    inventories: SpecsByName
    prune: bool = False
    """Whether the edit also deletes every spec that it does not contain."""
    allowed_paths: Sequence[str] = ()
    """The prefixes that the agents' `--allow-path` permits."""
    allow_loss: bool = False
    """Whether the edit may take away devices that no pod holds."""

    async def answer(self, cluster: Reader) -> Preview:
        nodes = {node.name: node async for node in cluster.read(VersionedNode, kinds.NODES)}
        labels_by_node = {name: node.labels for name, node in nodes.items()}
        current_profiles: dict[str, Json] = {}
        async for item in cluster.items(kinds.PROFILES):
            current_profiles[item["metadata"]["name"]] = item.get("spec") or {}
        _check_deleted_objects_exist(kinds.PROFILES, self.profiles, current_profiles)
        edited_profiles: SpecsByName = self.profiles if self.prune else {**current_profiles, **self.profiles}

        preview = Preview([])
        current_inventory_specs: dict[str, Json] = {}

        def preview_node(node: str, inventory: DeviceInventory | None) -> None:
            current_spec = current_inventory_specs.get(node)
            edited_spec = self.inventories.get(node, None if self.prune else current_spec)
            current = _configure_node(current_spec, current_profiles, labels_by_node[node])
            edit = _configure_node(edited_spec, edited_profiles, labels_by_node[node])
            inventory = inventory or DeviceInventory(metadata=Metadata(name=node))
            self._add_node_effects(preview, nodes[node], inventory, current, edit)

        # Each inventory is evaluated as it arrives, so that those of a large cluster are never in memory together.
        async for item in cluster.items(kinds.INVENTORIES):
            node = item["metadata"]["name"]
            current_inventory_specs[node] = item.get("spec") or {}
            if node in labels_by_node:
                preview_node(node, cluster.parse(DeviceInventory, kinds.INVENTORIES, item))
        _check_deleted_objects_exist(kinds.INVENTORIES, self.inventories, current_inventory_specs)
        for node in sorted(labels_by_node.keys() - current_inventory_specs.keys()):
            preview_node(node, None)

        self._validate_objects_without_nodes(preview, labels_by_node)
        preview.gaps.extend(cluster.gaps)
        return preview

    def _add_node_effects(
        self,
        preview: Preview,
        node_object: VersionedNode,
        inventory: DeviceInventory,
        current: Configuration,
        edit: Configuration,
    ) -> None:
        node = inventory.metadata.name
        status = inventory.status
        is_affected = not _is_equivalent(current, edit)
        if not is_affected and not status.problems:
            return
        forecast = forecast_node(node, status, current.spec, edit, self.allowed_paths)

        # A problem that the node has already is blamed on the edit only if it is in one of the edit's own objects.
        existing_problems = {(problem.field, problem.message) for problem in status.problems}
        for effect in forecast.effects:
            problem = effect.problem
            is_in_edited_object = problem is not None and self._is_in_edited_object(problem, node)
            exists_already = problem is not None and (problem.field, problem.message) in existing_problems
            if is_in_edited_object or (is_affected and not exists_already):
                preview.rows.append(self._review_loss(effect, node_object, current.spec))

        if is_affected:
            preview.affected_nodes.append(node)
            preview.rows.extend(list_delays(node_object, status, edit.spec))
            preview.gaps.extend(Gap(GapReason.UNLISTED, caveat, node) for caveat in forecast.caveats)
            preview.gaps.extend(build_census([inventory]).gaps)
            if status.fingerprint is None:
                preview.gaps.append(Gap(GapReason.NOT_READY, "no agent has reported any devices", node))

    def _review_loss(self, effect: Effect, node: VersionedNode, current_spec: EffectiveSpec) -> Effect:
        """Applies `allow_loss` to a `Lost` effect, and names an edited `nodeSelector` if that is its cause."""
        if effect.outcome is not EditOutcome.LOST:
            return effect
        if self.allow_loss and effect.loses_idle_device:
            effect = effect.replace(blocks=False)
        origin = current_spec.origins.get(effect.resource or "", "")
        for name, spec in self.profiles.items():
            if spec and origin.startswith(f"DeviceProfile/{name}: ") and not _selects_node(spec, node.labels):
                return effect.replace(message=f"the nodeSelector of DeviceProfile/{name} no longer matches the node")
        return effect

    def _is_in_edited_object(self, problem: Problem, node: str) -> bool:
        """Decides by the problem's field, which starts with the profile's name unless it is in the node's own spec."""
        field_path = problem.field or ""
        if field_path.startswith("resources["):
            return node in self.inventories
        return any(field_path.startswith(f"DeviceProfile/{name}: ") for name in self.profiles)

    def _validate_objects_without_nodes(self, preview: Preview, labels_by_node: Mapping[str, Labels]) -> None:
        """Tries each object that applies to no node on an empty host, because a matching node may join later."""
        for object_name, spec in self._find_objects_without_nodes(labels_by_node):
            edit = _configure_cached(spec, {})
            trial = try_edit("node", InventoryStatus(), EffectiveSpec(), edit, self.allowed_paths)
            for problem in trial.problems:
                message = f"{object_name}: {problem.field}: {problem.message}"
                preview.rows.append(Effect(outcome=EditOutcome.INVALID, message=message, blocks=True))
            preview.gaps.append(Gap(GapReason.UNLISTED, f"{object_name} applies to no node, so it was only validated"))

    def _find_objects_without_nodes(self, labels_by_node: Mapping[str, Labels]) -> Iterator[tuple[str, Json]]:
        """Yields the KIND/NAME of each such object, and its spec in the form of an inventory's spec."""
        for name, spec in self.profiles.items():
            if spec and not any(_selects_node(spec, labels) for labels in labels_by_node.values()):
                yield f"DeviceProfile/{name}", {key: value for key, value in spec.items() if key != "nodeSelector"}
        for name, spec in self.inventories.items():
            if spec and name not in labels_by_node:
                yield f"DeviceInventory/{name}", spec


def _check_deleted_objects_exist(kind: kinds.Kind, edited: SpecsByName, current: Mapping[str, Json]) -> None:
    for name, spec in edited.items():
        if spec is None and name not in current:
            raise InputError(f"--delete: the cluster has no {kind.kind} {name}")


def _selects_node(profile: Json, labels: Labels) -> bool:
    return has_labels(labels, profile.get("nodeSelector") or {})


def _configure_node(inventory_spec: Json | None, profiles: SpecsByName, labels: Labels) -> Configuration:
    """Merges a node's own spec with the profiles that select the node, as its agent would."""
    matching_profiles = {}
    for name, spec in profiles.items():
        if spec and _selects_node(spec, labels):
            # The selector has done its job. Without it, the result does not depend on the node's labels.
            matching_profiles[name] = spec | {"nodeSelector": None}
    return _configure_cached(inventory_spec or {}, matching_profiles)


def _configure_cached(inventory_spec: Json, profiles: Mapping[str, Json]) -> Configuration:
    """Parses and merges the specs. Most nodes of a fleet have the same ones, so results are cached by their JSON."""
    return _configure_from_json(orjson.dumps([inventory_spec, profiles]))


@lru_cache(maxsize=64)
def _configure_from_json(specs: bytes) -> Configuration:
    inventory_spec, profiles = orjson.loads(specs)
    return configure(inventory_spec, None, profiles, {}, EffectiveSpec())


def _is_equivalent(current: Configuration, edit: Configuration) -> bool:
    """Returns whether two configurations differ at most in which object defines each part."""
    if current is edit:  # The cache returns the same object for equal specs.
        return True
    if current.spec.replace(profiles=[], origins={}) != edit.spec.replace(profiles=[], origins={}):
        return False
    return [problem.message for problem in current.problems] == [problem.message for problem in edit.problems]
