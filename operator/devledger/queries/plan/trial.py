"""Tries an edit on one node, by running the agent's surveyor on a reconstruction of its host. It does no I/O.

Only the resources that the edit changes are evaluated. The result also lists what a reconstruction cannot show.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from devledger.api.merge import EffectiveSpec
from devledger.api.reasons import InventoryReason
from devledger.api.spec import GroupSpec, ResourceSpec
from devledger.api.status import AgentStatus, Device, Problem, ServedBy, SourceState
from devledger.devices import globs
from devledger.devices.survey import Survey
from devledger.ledger.configuration import Configuration
from devledger.queries.plan.comparison import (
    DeviceTransition,
    SurveyComparison,
    get_row_key,
    get_stable_name,
    is_present,
    pair_with_survey,
    subtract_groups,
)
from devledger.queries.plan.reconstruction import ReconstructedHost, infer_allowed_paths
from devledger.sources.source import makes_resource_unusable

# An inventory lists all of a node's GPUs, but of other devices only some. So a new group of one of these sources may
# match more than the reconstruction has.
_UNLISTED_MATCH_CAVEATS = {
    "paths": "it may also match files or links that no inventory lists",
    "usb": "it may also match devices that no inventory lists",
    "pci": "it may also match functions that no inventory lists, and one of those may rename its IOMMU group",
    "udev": "inventories do not have udev's properties, so it may match other devices than shown",
}


@dataclass
class EditTrial:
    """The result of trying an edit on one node."""

    problems: list[Problem]
    """What the agent would find wrong with the edited spec."""
    transitions: dict[str, list[DeviceTransition]] = field(default_factory=dict)
    """By resource. A resource whose edit is invalid is absent, because the agent would leave it as it is."""
    unclaimed_gpus: list[Device] = field(default_factory=list)
    """The GPUs that would belong to no resource."""
    open_ended_resources: set[str] = field(default_factory=set)
    """The resources that may have more devices than the inventory reveals."""
    caveats: list[str] = field(default_factory=list)
    """Messages that say what could not be predicted."""


def try_edit(
    node: str, status: AgentStatus, current_spec: EffectiveSpec, edit: Configuration, allowed_paths: Sequence[str]
) -> EditTrial:
    trial = EditTrial(problems=list(edit.problems))
    current_resources = {resource.name: resource for resource in current_spec.resources}
    new_resources = {resource.name: resource for resource in edit.spec.resources}

    unchanged_names = [name for name, resource in new_resources.items() if resource == current_resources.get(name)]
    for name in unchanged_names:
        trial.problems += _carry_over_problems(status, current_spec.origins[name], edit.spec.origins[name])
    changed_names = sorted({*new_resources, *current_spec.origins}.difference(unchanged_names))
    if not changed_names:
        return trial

    # For a resource that is invalid at present, the agent serves an earlier configuration that no object has any more.
    # Such a resource is left out of the baseline.
    valid_resources = {}
    for name, resource in current_resources.items():
        if not _select_fatal_problems(status.problems, current_spec.origins[name]):
            valid_resources[name] = resource
    baseline_spec = current_spec.replace(resources=list(valid_resources.values()))

    host = ReconstructedHost(status, current_spec, edit.spec)
    all_allowed_paths = [*allowed_paths, *infer_allowed_paths(baseline_spec.resources)]
    baseline_survey, edit_survey = host.survey_specs(node, all_allowed_paths, baseline_spec, edit.spec)
    trial.unclaimed_gpus = _get_surveyed_rows(edit_survey, resource=None)

    present_rows = [row for row in status.devices if is_present(row)]
    comparison = SurveyComparison(
        rows_by_stable_name={get_stable_name(row): row for row in (*status.detected, *present_rows)},
        baseline=pair_with_survey(present_rows, [device.row for device in baseline_survey.devices]),
        guessed_rows=host.guessed_rows,
    )

    for name in changed_names:
        change = _ResourceChange(name, valid_resources.get(name), new_resources.get(name), edit.spec.origins.get(name))
        new_problems = _find_new_problems(change, baseline_survey, edit_survey)
        trial.problems += new_problems
        if new_problems or _select_fatal_problems(edit.problems, change.origin):
            continue
        rows = [row for row in present_rows if row.resource == name]
        surveyed = _get_surveyed_rows(edit_survey, name)
        transitions = list(comparison.compute_transitions(rows, surveyed, change.old_groups, change.new_groups))
        if _is_offered_by_another_plugin(status, name):
            transitions = [_keep_lost_device(transition) for transition in transitions]
            trial.caveats.append(f"{name}: another plugin offers it, and decides which devices pods get")
        elif change.replaces_groups and any(get_row_key(row) not in comparison.baseline for row in rows):
            trial.caveats.append(f"{change.origin}: the inventory has too little detail on some of its devices")
        trial.transitions[name] = transitions
        trial.caveats += _list_caveats(change)
        if change.may_match_unlisted_devices:
            trial.open_ended_resources.add(name)
    return trial


@dataclass(frozen=True)
class _ResourceChange:
    name: str
    old: ResourceSpec | None
    """None if the resource is new, or is invalid at present."""
    new: ResourceSpec | None
    """None if the edit removes the resource, or if its new spec cannot be parsed."""
    origin: str | None
    """Where the edit defines the resource, such as `DeviceProfile/gpu-nodes: resources[2]`."""

    @property
    def old_groups(self) -> list[GroupSpec]:
        return self.old.groups if self.old else []

    @property
    def new_groups(self) -> list[GroupSpec]:
        return self.new.groups if self.new else []

    @property
    def replaces_groups(self) -> bool:
        """Whether the resource has groups both before and after the edit, and they differ."""
        return bool(self.old_groups and self.new_groups) and self.old_groups != self.new_groups

    @property
    def may_match_unlisted_devices(self) -> bool:
        added_groups = subtract_groups(self.new_groups, self.old_groups)
        return any(group.source in _UNLISTED_MATCH_CAVEATS for group in added_groups)


def _get_surveyed_rows(survey: Survey, resource: str | None) -> list[Device]:
    return [device.row for device in survey.devices if device.row.resource == resource]


def _is_offered_by_another_plugin(status: AgentStatus, name: str) -> bool:
    for resource in status.resources:
        if resource.name == name and resource.served_by is ServedBy.OTHER and resource.capacity:
            return True
    return False


def _keep_lost_device(transition: DeviceTransition) -> DeviceTransition:
    """Undoes a loss, because no edit can take away a device that another plugin offers."""
    return transition if transition.after else DeviceTransition(transition.before, transition.before)


def _select_fatal_problems(problems: Sequence[Problem], origin: str | None) -> list[Problem]:
    """Returns the problems that make the resource defined at `origin` unusable."""
    if not origin:
        return []
    fatal_problems = [problem for problem in problems if makes_resource_unusable(problem)]
    return [problem for problem in fatal_problems if (problem.field or "").startswith(origin)]


def _carry_over_problems(status: AgentStatus, old_origin: str, new_origin: str) -> Iterator[Problem]:
    """Yields the problems that the agent reports for an unchanged resource, which the edit may have moved."""
    for problem in _select_fatal_problems(status.problems, old_origin):
        yield problem.replace(field=(problem.field or "").replace(old_origin, new_origin, 1))


def _find_new_problems(change: _ResourceChange, baseline_survey: Survey, edit_survey: Survey) -> list[Problem]:
    if not change.new_groups:
        return []
    # The baseline spec works on the real host, so any problem in its survey is a flaw of the reconstruction.
    spurious_messages = {problem.message for problem in baseline_survey.problems}
    fatal_problems = _select_fatal_problems(edit_survey.problems, change.origin)
    problems = [problem for problem in fatal_problems if problem.message not in spurious_messages]

    used_sources = {group.source for group in change.new_groups}
    for source in edit_survey.sources:
        if source.state is SourceState.FAILED and source.name in used_sources:
            problems.append(Problem(reason=InventoryReason.SOURCE_FAILED, field=change.origin, message=source.message))
    return problems


def _list_caveats(change: _ResourceChange) -> Iterator[str]:
    """Yields a message for each new part of a resource whose effect only the node can show."""
    if change.new is None or not change.new_groups:
        return
    was_served_by_dra = change.old is not None and change.old.via == "DRA"
    if change.new.via == "DRA" and not was_served_by_dra:
        yield f"{change.origin}.via: inventories do not show whether the cluster has DRA and its feature gates"

    for position, group in enumerate(change.new_groups):
        where = f"{change.origin}.groups[{position}]"
        if group.source in _UNLISTED_MATCH_CAVEATS and subtract_groups([group], change.old_groups):
            yield f"{where}: {_UNLISTED_MATCH_CAVEATS[group.source]}"
            if _may_match_several_devices(group) and _has_constant_id(group):
                yield f"{where}.id: every matching device gets this ID, which is invalid on a node where two match"
        if group.id_from and all(old_group.id_from != group.id_from for old_group in change.old_groups):
            yield f"{where}.idFrom: only the node can read these files, which must exist and have different contents"


def _may_match_several_devices(group: GroupSpec) -> bool:
    if group.bundle:
        return False
    return not group.paths or any(globs.is_glob(entry.path) for entry in group.paths)


def _has_constant_id(group: GroupSpec) -> bool:
    """Returns whether the group's ID template gives the same ID to all devices of a node."""
    return group.id is not None and "{" not in group.id.replace("{node}", "")
