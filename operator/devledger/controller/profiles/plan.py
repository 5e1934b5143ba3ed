"""From what the inventories tell to each profile's status. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from devledger.api.model import Json
from devledger.api.profile import ProfileReason, ProfileStatus
from devledger.api.reasons import ConditionType
from devledger.api.selectors import has_labels
from devledger.api.status import Condition
from devledger.controller.inventories.uptake import Uptake

_AGENT_STARTS_IN = timedelta(minutes=3)
_NODES_NAMED = 3


class Profile(NamedTuple):
    """Read without the spec's model, since a wrong spec needs a status most of all."""

    name: str
    uid: str
    generation: int
    selector: Mapping[str, str]
    resources: tuple[str, ...]
    group_fields: frozenset[str]
    """Among them are the names of the sources that it uses."""
    status: ProfileStatus

    @classmethod
    def of(cls, obj: Json) -> Self:
        metadata, spec = obj["metadata"], obj.get("spec") or {}
        resources = spec.get("resources") or ()
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            generation=metadata["generation"],
            selector=spec.get("nodeSelector") or {},
            resources=tuple(each["name"] for each in resources),
            group_fields=frozenset(name for each in resources for group in each["groups"] for name in group),
            status=ProfileStatus.model_validate(obj.get("status", {})),
        )


class Member(NamedTuple):
    name: str
    labels: Mapping[str, str]
    uptake: Uptake


@dataclass
class _Count:
    nodes: int = 0
    updated: int = 0
    devices: int = 0
    faults: dict[str, str] = field(default_factory=dict)
    behind: defaultdict[ProfileReason, list[str]] = field(default_factory=lambda: defaultdict(list))


def statuses(profiles: Iterable[Profile], fleet: Iterable[Member], now: datetime) -> dict[str, ProfileStatus]:
    ordered = sorted(profiles, key=lambda profile: profile.name)
    counts = {profile.name: _Count() for profile in ordered}
    versions = {profile.name: f"{profile.uid}/{profile.generation}" for profile in ordered}
    for node, labels, uptake in fleet:
        owners: dict[str, _Count] = {}
        for profile in ordered:
            name, count = profile.name, counts[profile.name]
            if matches := has_labels(labels, profile.selector):
                count.nodes += 1
                owners |= dict.fromkeys(profile.resources, count)
            if matches and uptake.versions.get(name) == versions[name]:
                count.updated += 1
                if name in uptake.faults:
                    count.faults[node] = uptake.faults[name]
                elif not profile.group_fields.isdisjoint(uptake.failed_sources):
                    count.behind[ProfileReason.SOURCE_FAILED].append(node)
            elif matches or name in uptake.versions:  # A node that it no longer matches has yet to let go of it.
                count.behind[_why_behind(uptake, name, now)].append(node)
        for resource, count in owners.items():
            count.devices += uptake.served.get(resource, 0)
    return {profile.name: _status(profile, counts[profile.name], now) for profile in ordered}


def _why_behind(uptake: Uptake, profile: str, now: datetime) -> ProfileReason:
    if uptake.unheard or (uptake.agentless_since and now - uptake.agentless_since > _AGENT_STARTS_IN):
        return ProfileReason.NODES_UNREACHABLE
    return ProfileReason.AGENTS_OUTDATED if uptake.versions.get(profile, "") is None else ProfileReason.PROGRESSING


def _some(nodes: Sequence[str]) -> str:
    more = f" and {len(nodes) - _NODES_NAMED} more" if nodes[_NODES_NAMED:] else ""
    return ", ".join(sorted(nodes)[:_NODES_NAMED]) + more


def _verdict(count: _Count, *, finished: bool) -> tuple[str, ProfileReason, str]:
    """A rollout that has `finished` stays so while nodes join or hardware fails, which is all the time in a fleet."""
    if count.faults:
        message = f"invalid on {_some(list(count.faults))}: {count.faults[min(count.faults)]}"
        return "False", ProfileReason.INVALID_SPEC, message
    progress = f"{count.updated} of {count.nodes} nodes have read it"
    if not finished and (nodes := count.behind[ProfileReason.SOURCE_FAILED]):
        return "False", ProfileReason.SOURCE_FAILED, f"{progress}; a source that it needs has failed on {_some(nodes)}"
    if nodes := count.behind[ProfileReason.NODES_UNREACHABLE]:
        return "False", ProfileReason.NODES_UNREACHABLE, f"{progress}; no agent answers on {_some(nodes)}"
    if nodes := count.behind[ProfileReason.AGENTS_OUTDATED]:
        message = f"{progress}; the agent on {_some(nodes)} is too old to tell which generation it has read"
        return "Unknown", ProfileReason.AGENTS_OUTDATED, message
    if nodes := count.behind[ProfileReason.PROGRESSING]:
        holds, reason = ("True", ProfileReason.READY) if finished else ("Unknown", ProfileReason.PROGRESSING)
        return holds, reason, f"{progress}; waiting for {_some(nodes)}"
    if not count.nodes:
        return "True", ProfileReason.NO_NODES, "no node has the labels of its nodeSelector"
    return "True", ProfileReason.READY, progress


def _status(profile: Profile, count: _Count, now: datetime) -> ProfileStatus:
    before = next((each for each in profile.status.conditions if each.type == ConditionType.READY), None)
    finished = before and (before.reason, before.observed_generation) == (ProfileReason.READY, profile.generation)
    holds, reason, message = _verdict(count, finished=bool(finished))
    fields = {"type": ConditionType.READY, "status": holds, "reason": reason, "message": message}
    since = before.last_transition_time if before and before.status == holds else now
    return ProfileStatus(
        observed_generation=profile.generation,
        nodes=count.nodes,
        updated_nodes=count.updated,
        invalid_nodes=len(count.faults),
        devices=count.devices,
        conditions=[Condition(**fields, observed_generation=profile.generation, last_transition_time=since)],
    )


def is_news(before: ProfileStatus, after: ProfileStatus) -> bool:
    """Whether a health check would answer otherwise. Any other difference is only progress."""

    def verdict(status: ProfileStatus) -> object:
        return [(each.observed_generation, each.reason) for each in status.conditions]

    return verdict(before) != verdict(after)
