"""Computes the status of each DeviceProfile from what the inventories report. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal, NamedTuple, Self

from devledger.api.model import Json
from devledger.api.profile import ProfileReason, ProfileStatus
from devledger.api.reasons import ConditionType
from devledger.api.selectors import has_labels
from devledger.api.status import Condition
from devledger.controller.conditions import make_condition
from devledger.controller.inventories.uptake import Uptake

_AGENT_STARTUP_GRACE = timedelta(minutes=3)
_MAX_NODES_IN_MESSAGE = 3


class Profile(NamedTuple):
    """The parts of a DeviceProfile that its status depends on."""

    name: str
    uid: str
    resource_version: str
    generation: int
    node_selector: Mapping[str, str]
    resources: tuple[str, ...]
    group_fields: frozenset[str]
    """The fields that its groups set. A group names its source by a field, so these include the sources it needs."""
    status: ProfileStatus

    @classmethod
    def parse(cls, obj: Json) -> Self:
        """Reads the spec without validating it, because an invalid profile needs a status most of all."""
        metadata = obj["metadata"]
        spec = obj.get("spec") or {}
        resources = spec.get("resources") or ()
        group_fields: set[str] = set()
        for resource in resources:
            for group in resource["groups"]:
                group_fields.update(group)
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            resource_version=metadata["resourceVersion"],
            generation=metadata["generation"],
            node_selector=spec.get("nodeSelector") or {},
            resources=tuple(resource["name"] for resource in resources),
            group_fields=frozenset(group_fields),
            status=ProfileStatus.model_validate(obj.get("status", {})),
        )


class FleetNode(NamedTuple):
    name: str
    labels: Mapping[str, str]
    uptake: Uptake


@dataclass
class _Rollout:
    """How far one profile has come across the fleet."""

    profile: Profile
    version: str
    """The `UID/GENERATION` that an agent reports once it has read the profile as it is."""
    matching_nodes: int = 0
    updated_nodes: int = 0
    devices: int = 0
    errors_by_node: dict[str, str] = field(default_factory=dict)
    lagging_nodes: defaultdict[ProfileReason, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The nodes on which the profile is not in effect, by the reason for that."""

    def count_matching_node(self, node: FleetNode, now: datetime) -> None:
        name = self.profile.name
        self.matching_nodes += 1
        if node.uptake.profile_versions.get(name) != self.version:
            self.count_lagging_node(node, now)
            return
        self.updated_nodes += 1
        if name in node.uptake.profile_errors:
            self.errors_by_node[node.name] = node.uptake.profile_errors[name]
        elif not self.profile.group_fields.isdisjoint(node.uptake.failed_sources):
            self.lagging_nodes[ProfileReason.SOURCE_FAILED].append(node.name)

    def count_lagging_node(self, node: FleetNode, now: datetime) -> None:
        if _is_unreachable(node.uptake, now):
            self.lagging_nodes[ProfileReason.NODES_UNREACHABLE].append(node.name)
        else:
            self.lagging_nodes[ProfileReason.PROGRESSING].append(node.name)


class _Readiness(NamedTuple):
    status: Literal["True", "False", "Unknown"]
    reason: ProfileReason
    message: str


def compute_statuses(
    profiles: Iterable[Profile], fleet: Iterable[FleetNode], now: datetime
) -> dict[str, ProfileStatus]:
    """Returns each profile's status by its name, in one pass over the fleet."""
    rollouts = []
    for profile in sorted(profiles, key=lambda profile: profile.name):
        rollouts.append(_Rollout(profile, version=f"{profile.uid}/{profile.generation}"))

    for node in fleet:
        # If several profiles define a resource, the last by name wins on the node, and only it counts the devices.
        rollouts_by_resource: dict[str, _Rollout] = {}
        for rollout in rollouts:
            profile = rollout.profile
            if has_labels(node.labels, profile.node_selector):
                rollout.count_matching_node(node, now)
                for resource in profile.resources:
                    rollouts_by_resource[resource] = rollout
            elif profile.name in node.uptake.profile_versions:
                rollout.count_lagging_node(node, now)  # The node no longer matches, but still uses the profile.
        for resource, rollout in rollouts_by_resource.items():
            rollout.devices += node.uptake.device_counts.get(resource, 0)

    return {rollout.profile.name: _build_status(rollout, now) for rollout in rollouts}


def _is_unreachable(uptake: Uptake, now: datetime) -> bool:
    if uptake.agent_unreachable:
        return True
    waiting_since = uptake.waiting_for_agent_since
    return waiting_since is not None and now - waiting_since > _AGENT_STARTUP_GRACE


def _format_nodes(node_names: Collection[str]) -> str:
    text = ", ".join(sorted(node_names)[:_MAX_NODES_IN_MESSAGE])
    if len(node_names) > _MAX_NODES_IN_MESSAGE:
        text += f" and {len(node_names) - _MAX_NODES_IN_MESSAGE} more"
    return text


def _evaluate_readiness(rollout: _Rollout, *, was_complete: bool) -> _Readiness:
    """Returns the most severe state that applies.

    `was_complete` says that this generation has already been `Ready`. It then stays so while nodes join or a source
    fails, because in a large fleet one of the two is always happening.
    """
    if rollout.errors_by_node:
        first_error = rollout.errors_by_node[min(rollout.errors_by_node)]
        message = f"invalid on {_format_nodes(rollout.errors_by_node)}: {first_error}"
        return _Readiness("False", ProfileReason.INVALID_SPEC, message)

    progress = f"{rollout.updated_nodes} of {rollout.matching_nodes} nodes have read it"
    with_failed_source = rollout.lagging_nodes[ProfileReason.SOURCE_FAILED]
    if with_failed_source and not was_complete:
        message = f"{progress}; a source that it needs has failed on {_format_nodes(with_failed_source)}"
        return _Readiness("False", ProfileReason.SOURCE_FAILED, message)

    unreachable = rollout.lagging_nodes[ProfileReason.NODES_UNREACHABLE]
    if unreachable:
        message = f"{progress}; no agent answers on {_format_nodes(unreachable)}"
        return _Readiness("False", ProfileReason.NODES_UNREACHABLE, message)

    progressing = rollout.lagging_nodes[ProfileReason.PROGRESSING]
    if progressing:
        message = f"{progress}; waiting for {_format_nodes(progressing)}"
        if was_complete:
            return _Readiness("True", ProfileReason.READY, message)
        return _Readiness("Unknown", ProfileReason.PROGRESSING, message)

    if rollout.matching_nodes == 0:
        return _Readiness("True", ProfileReason.NO_NODES, "no node has the labels of its nodeSelector")
    return _Readiness("True", ProfileReason.READY, progress)


def _find_ready_condition(status: ProfileStatus) -> Condition | None:
    for condition in status.conditions:
        if condition.type == ConditionType.READY:
            return condition
    return None


def _build_status(rollout: _Rollout, now: datetime) -> ProfileStatus:
    profile = rollout.profile
    previous = _find_ready_condition(profile.status)
    was_complete = False
    if previous and previous.observed_generation == profile.generation:
        was_complete = previous.reason == ProfileReason.READY
    readiness = _evaluate_readiness(rollout, was_complete=was_complete)
    ready = make_condition(
        previous,
        type=ConditionType.READY,
        status=readiness.status,
        reason=readiness.reason,
        message=readiness.message,
        generation=profile.generation,
        now=now,
    )
    return ProfileStatus(
        observed_generation=profile.generation,
        nodes=rollout.matching_nodes,
        updated_nodes=rollout.updated_nodes,
        invalid_nodes=len(rollout.errors_by_node),
        devices=rollout.devices,
        conditions=[ready],
    )


def changes_health(before: ProfileStatus, after: ProfileStatus) -> bool:
    """Returns whether a GitOps health check would answer differently. Any other difference is only progress."""
    health_before = [(condition.observed_generation, condition.reason) for condition in before.conditions]
    health_after = [(condition.observed_generation, condition.reason) for condition in after.conditions]
    return health_before != health_after
