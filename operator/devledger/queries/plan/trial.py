"""The resources that an edit changes, tried on one node by the agent's own surveyor. Pure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from devledger.api.merge import EffectiveSpec
from devledger.api.reasons import InventoryReason
from devledger.api.spec import GroupSpec, ResourceSpec
from devledger.api.status import AgentStatus, Device, Problem, ServedBy, SourceState
from devledger.devices import globs
from devledger.devices.survey import Survey
from devledger.ledger.configuration import Configuration
from devledger.queries.plan.fates import Comparison, Fate, anchor, beyond, is_present, key, paired
from devledger.queries.plan.recollection import Recollection, allowed_by
from devledger.sources.source import makes_resource_unusable


@dataclass
class Trial:
    faults: list[Problem]
    fates: dict[str, list[Fate]] = field(default_factory=dict)
    """By resource whose edit the agent would follow. A faulty one stays as it is."""
    unclaimed: list[Device] = field(default_factory=list)
    """The GPUs that no resource would have."""
    open_ended: set[str] = field(default_factory=set)
    """The resources that may have more devices than can be told."""
    unknown: list[str] = field(default_factory=list)


def _faults_in(problems: Sequence[Problem], origin: str | None) -> list[Problem]:
    return [
        each for each in problems if origin and makes_resource_unusable(each) and (each.field or "").startswith(origin)
    ]


def _standing(status: AgentStatus, was: str, now: str) -> Iterator[Problem]:
    """The agent's own verdict on a resource that stays as it is, but may have moved."""
    return (each.replace(field=(each.field or "").replace(was, now, 1)) for each in _faults_in(status.problems, was))


def _found(before: Survey, after: Survey, origin: str, groups: Sequence[GroupSpec]) -> Iterator[Problem]:
    # What is wrong with a spec that works today is wrong with the recollection.
    phantoms = {problem.message for problem in before.problems}
    yield from (each for each in _faults_in(after.problems, origin) if each.message not in phantoms)
    for source in after.sources:
        if source.state is SourceState.FAILED and any(group.source == source.name for group in groups):
            yield Problem(reason=InventoryReason.SOURCE_FAILED, field=origin, message=source.message)


def _beyond_sight(group: GroupSpec) -> str | None:
    """What a new selector may meet. Only of GPUs does an inventory list all."""
    return {
        "paths": "it may also match files or links that no inventory lists",
        "usb": "it may also match devices that no inventory lists",
        "pci": "it may also match functions that no inventory lists, and one of those may rename its IOMMU group",
        "udev": "inventories do not have udev's properties, so it may match other devices than shown",
    }.get(group.source)


def _has_one_id(group: GroupSpec) -> bool:
    several = not group.bundle and (not group.paths or any(globs.is_glob(each.path) for each in group.paths))
    return several and group.id is not None and "{" not in group.id.replace("{node}", "")


def _blind_spots(old: ResourceSpec | None, new: ResourceSpec) -> Iterator[str]:
    earlier = old.groups if old else []
    if new.via == "DRA" and not (old and old.via == "DRA"):
        yield "via: inventories do not tell whether the cluster has DRA and its feature gates"
    for position, group in enumerate(new.groups):
        if beyond([group], earlier) and (spot := _beyond_sight(group)):
            yield f"groups[{position}]: {spot}"
            if _has_one_id(group):
                yield f"groups[{position}].id: every match gets this ID, which is invalid where two devices match"
        if group.id_from and all(each.id_from != group.id_from for each in earlier):
            yield f"groups[{position}].idFrom: only the node can read these files, which must exist and differ"


def try_edit(
    node: str, status: AgentStatus, today: EffectiveSpec, edit: Configuration, allowed: Sequence[str]
) -> Trial:
    old, new = ({each.name: each for each in spec.resources} for spec in (today, edit.spec))
    origins, trial = edit.spec.origins, Trial(list(edit.problems))
    same = [name for name in new if new[name] == old.get(name)]
    trial.faults += (fault for name in same for fault in _standing(status, today.origins[name], origins[name]))
    if not (edited := sorted({*new, *today.origins}.difference(same))):
        return trial

    # For a faulty resource the agent serves an earlier configuration, which no object has any more.
    sound = {name: each for name, each in old.items() if not _faults_in(status.problems, today.origins[name])}
    host, in_force = Recollection(status, today, edit.spec), today.replace(resources=list(sound.values()))
    before, after = host.surveys(node, [*allowed, *allowed_by(in_force.resources)], in_force, edit.spec)
    present = list(filter(is_present, status.devices))
    twins = paired(present, [found.row for found in before.devices])
    comparison = Comparison({anchor(row): row for row in (*status.detected, *present)}, twins, host.guessed)
    trial.unclaimed = [found.row for found in after.devices if found.row.resource is None]
    of_others = {each.name for each in status.resources if each.served_by is ServedBy.OTHER and each.capacity}

    for name in edited:
        earlier, groups = (specs[name].groups if name in specs else [] for specs in (sound, new))
        faults = list(_found(before, after, origins[name], groups)) if groups else []
        trial.faults += faults
        if faults or _faults_in(edit.problems, origins.get(name)):
            continue
        rows = [row for row in present if row.resource == name]
        surveyed = [found.row for found in after.devices if found.row.resource == name]
        trial.fates[name] = fates = list(comparison.fates(rows, surveyed, earlier, groups))
        if name in of_others:
            trial.fates[name] = [fate if fate.after else Fate(fate.before, fate.before) for fate in fates]
            trial.unknown.append(f"{name}: another plugin offers it, and decides which devices pods get")
        elif earlier and groups not in (earlier, []) and any(key(row) not in twins for row in rows):
            trial.unknown.append(f"{origins[name]}: the inventory tells too little of some of its devices")
        if groups:
            trial.unknown += (f"{origins[name]}.{spot}" for spot in _blind_spots(sound.get(name), new[name]))
        if any(map(_beyond_sight, beyond(groups, earlier))):
            trial.open_ended.add(name)
    return trial
