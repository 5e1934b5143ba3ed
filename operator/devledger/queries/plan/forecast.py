"""Describes what an edit means for one node's devices, their holders and its `expect`. It does no I/O."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from pydantic import Field

from devledger.api.merge import EffectiveSpec
from devledger.api.model import Model
from devledger.api.spec import Expectation
from devledger.api.status import Device, InventoryStatus, Problem, ServedBy
from devledger.devices.cordons import follows_renames
from devledger.devices.identity import is_gpu
from devledger.devices.overview import apply_ignore
from devledger.ledger.configuration import Configuration
from devledger.queries.plan.comparison import DeviceTransition, InventoryRowKey, get_row_key, is_present
from devledger.queries.plan.memory_host import has_placeholder
from devledger.queries.plan.trial import EditTrial, try_edit
from devledger.reactions.expectations import Tally, tally_expectations
from devledger.reactions.facts import NodeFacts

_UNKNOWN_TEXT = "?"
"""Shown in place of an ID or a model that only the node can determine."""


class EditOutcome(StrEnum):
    """The kinds of effect. A node's effects are listed in this order, which puts the most severe first."""

    INVALID = "Invalid"
    EXPECT_FAILS = "ExpectFails"
    LOST = "Lost"
    RENAMED = "Renamed"
    CHANGED = "Changed"
    GAINED = "Gained"
    DELAYED = "Delayed"
    """Pods with a plain limit would wait for the resource, whose devices are otherwise unchanged."""


class Effect(Model):
    """One consequence of an edit, and one row of `devledger plan`."""

    node: str | None = None
    """None for a problem in an object that applies to no node."""
    outcome: EditOutcome
    resource: str | None = None
    device: str | None = None
    """The device's current ID, or the new ID of a gained device. It is `?` if only the node can determine it."""
    new_id: str | None = None
    holders: list[str] = Field(default_factory=list)
    message: str = ""
    uncertain: bool = False
    blocks: bool = False
    """Whether this effect fails the plan."""
    problem: Problem | None = Field(default=None, exclude=True)
    """The problem behind a node's `Invalid` effect. It is not printed, since `message` says the same."""

    @property
    def loses_idle_device(self) -> bool:
        """Whether this is a loss that the user can allow. That of a device which a pod holds always fails the plan."""
        return self.outcome is EditOutcome.LOST and not self.holders


class Forecast(NamedTuple):
    effects: list[Effect]
    """The most severe come first."""
    caveats: list[str]
    """Messages that say what could not be predicted."""


def forecast_node(
    node: str, status: InventoryStatus, current_spec: EffectiveSpec, edit: Configuration, allowed_paths: Sequence[str]
) -> Forecast:
    trial = try_edit(node, status, current_spec, edit, allowed_paths)
    transitions = _apply_edited_ignore(_list_all_transitions(status, trial), edit.spec.ignore)
    edited_rows = [transition.after for transition in transitions if transition.after]

    effects = _describe_problems(trial.problems)
    effects += _describe_failed_expectations(status, current_spec, edit.spec, trial, edited_rows)
    device_effects = _describe_transitions(status, edit.spec, trial, transitions)
    effects += sorted(device_effects, key=lambda effect: list(EditOutcome).index(effect.outcome))

    if any(_UNKNOWN_TEXT in (effect.device, effect.new_id) for effect in effects):
        trial.caveats.append("an ID shown as ? can be determined only on the node, so `ignore` may match it")
    return Forecast([effect.replace(node=node) for effect in effects], trial.caveats)


def _list_all_transitions(status: InventoryStatus, trial: EditTrial) -> list[DeviceTransition]:
    """Returns a transition for every device of the node, including the devices that the edit leaves alone."""
    untouched_rows = [row for row in status.devices if row.resource not in trial.transitions or not is_present(row)]
    transitions = [DeviceTransition(row, row) for row in untouched_rows if not _is_unclaimed_gpu(row)]
    for resource_transitions in trial.transitions.values():
        transitions += resource_transitions

    # A GPU that belongs to no resource stays in the inventory, and counts for an `expect` that names no resource.
    claimed_gpu_ids = set()
    for transition in transitions:
        if transition.after and is_gpu(transition.after):
            claimed_gpu_ids.add(transition.after.id)
    unclaimed_gpus = {row.id: row for row in (*trial.unclaimed_gpus, *untouched_rows) if _is_unclaimed_gpu(row)}
    for gpu in unclaimed_gpus.values():
        if gpu.id not in claimed_gpu_ids:
            transitions.append(DeviceTransition(gpu, gpu))
    return transitions


def _is_unclaimed_gpu(row: Device) -> bool:
    return row.resource is None and is_gpu(row)


def _apply_edited_ignore(transitions: Sequence[DeviceTransition], ignore: Sequence[str]) -> list[DeviceTransition]:
    """Sets `ignored` on each `after` row. The rows are evaluated together, as a device is ignored with its parent."""
    edited_rows = [transition.after for transition in transitions if transition.after]
    marked_rows, _problems = apply_ignore(edited_rows, ignore)
    remaining_rows = iter(marked_rows)
    marked_transitions = []
    for transition in transitions:
        after = next(remaining_rows) if transition.after else None
        marked_transitions.append(transition._replace(after=after))
    return marked_transitions


def _describe_problems(problems: Sequence[Problem]) -> list[Effect]:
    """Returns one effect for each distinct problem."""
    effects_by_message = {}
    for problem in problems:
        message = f"{problem.field}: {problem.message}"
        effects_by_message[message] = Effect(outcome=EditOutcome.INVALID, message=message, blocks=True, problem=problem)
    return list(effects_by_message.values())


def _describe_failed_expectations(
    status: InventoryStatus,
    current_spec: EffectiveSpec,
    edited_spec: EffectiveSpec,
    trial: EditTrial,
    edited_rows: list[Device],
) -> Iterator[Effect]:
    """Yields an effect for each entry of the edited `expect` that the node would not meet.

    It fails the plan only if the edit is the cause: more devices would be lacking, or the entry asks for more.
    """
    tallies_before = _tally_devices(status, status.devices, edited_spec)
    tallies_after = _tally_devices(status, edited_rows, edited_spec)
    for before, after in zip(tallies_before, tallies_after, strict=True):
        if not after.has_shortfall:
            continue
        expectation = after.expectation
        is_uncertain = _is_count_uncertain(expectation, status, trial, edited_rows)
        is_worse = after.lacking_count > before.lacking_count
        is_stricter = _is_stricter(expectation, current_spec.expect)

        subject = " ".join(word for word in (expectation.model, expectation.resource, "devices") if word)
        message = f"{after.healthy_count} of {expectation.count} expected {subject} would be healthy"
        if not (is_worse or is_stricter):
            message += "; it already fails without this edit"
        yield Effect(
            outcome=EditOutcome.EXPECT_FAILS,
            resource=expectation.resource,
            message=message,
            uncertain=is_uncertain,
            blocks=is_worse or (is_stricter and not is_uncertain),
        )


def _tally_devices(status: InventoryStatus, rows: list[Device], spec: EffectiveSpec) -> list[Tally]:
    """Counts the rows for each entry of the spec's `expect`, in the same way as the operator."""
    facts = NodeFacts(name="", uid="", status=status.replace(devices=rows, expect=spec.expect), node=None)
    return tally_expectations(facts)


def _is_count_uncertain(
    expectation: Expectation, status: InventoryStatus, trial: EditTrial, edited_rows: Sequence[Device]
) -> bool:
    if status.fingerprint is None:  # No agent has reported the node's devices.
        return True
    if expectation.model and any(has_placeholder(row.model) for row in edited_rows):
        return True
    if expectation.resource:
        return expectation.resource in trial.open_ended_resources
    return bool(trial.open_ended_resources)


def _is_stricter(expectation: Expectation, current_expectations: Sequence[Expectation]) -> bool:
    """Returns whether the entry asks for more devices of its model and resource than any current entry."""
    for current in current_expectations:
        counts_same_devices = current.model == expectation.model and current.resource == expectation.resource
        if counts_same_devices and current.count >= expectation.count:
            return False
    return True


def _describe_transitions(
    status: InventoryStatus, edited_spec: EffectiveSpec, trial: EditTrial, transitions: Sequence[DeviceTransition]
) -> Iterator[Effect]:
    """Yields an effect for each device that would be lost, gained, renamed or changed."""
    served_before = {resource.name for resource in status.resources if resource.served_by is ServedBy.DEVLEDGER}
    served_after = served_before - trial.transitions.keys()
    for resource in edited_spec.resources:
        if resource.serve and resource.name in trial.transitions:
            served_after.add(resource.name)
    no_longer_served = served_before - served_after
    newly_served = served_after - served_before
    holders_by_row = _find_holders(status)

    for transition in transitions:
        before = _keep_if_usable(transition.before)
        after = _keep_if_usable(transition.after)
        row = before or after
        if row is None:
            continue
        holders = holders_by_row.get(get_row_key(transition.before), []) if transition.before else []
        # Each branch below fills in what is particular to its outcome.
        effect = Effect(
            outcome=EditOutcome.CHANGED,
            resource=row.resource,
            device=_format_value(row.id),
            holders=holders,
            uncertain=not transition.certain,
        )
        if before and (not after or row.resource in no_longer_served):
            message = _explain_loss(transition, resource_stays=row.resource in edited_spec.origins)
            blocks = row.resource in served_before
            yield effect.replace(outcome=EditOutcome.LOST, message=message, blocks=blocks)
        elif after and (not before or row.resource in newly_served):
            aliases = ", ".join(_format_value(alias) for alias in after.same_as)
            message = f"it is the same device as {aliases}" if aliases else ""
            yield effect.replace(outcome=EditOutcome.GAINED, device=_format_value(after.id), message=message)
        elif before and after:
            message = "; ".join(_list_differences(before, after))
            if before.id != after.id:
                yield effect.replace(
                    outcome=EditOutcome.RENAMED,
                    message=message,
                    new_id=_format_value(after.id),
                    uncertain=effect.uncertain or has_placeholder(after.id),
                )
            elif message:
                yield effect.replace(message=message)


def _keep_if_usable(row: Device | None) -> Device | None:
    return row if row and is_present(row) and not row.ignored else None


def _find_holders(status: InventoryStatus) -> dict[InventoryRowKey, list[str]]:
    """Returns the pods that hold each device, as NAMESPACE/NAME."""
    pods_by_row: defaultdict[InventoryRowKey, set[str]] = defaultdict(set)
    for assignment in status.assignments:
        if assignment.ended_at is not None:
            continue
        for device_id in assignment.replicas:
            pods_by_row[InventoryRowKey(assignment.resource, device_id)].add(f"{assignment.namespace}/{assignment.pod}")
    return {row_key: sorted(pods) for row_key, pods in pods_by_row.items()}


def _explain_loss(transition: DeviceTransition, *, resource_stays: bool) -> str:
    if transition.after:
        return "`ignore` matches it" if transition.after.ignored else "`serve` is false"
    if not transition.certain:
        return "the inventory does not show whether its groups still match it"
    return "its groups no longer match it" if resource_stays else "the resource is removed"


def _list_differences(before: Device, after: Device) -> Iterator[str]:
    if before.id != after.id:
        loses_cordon = before.cordoned and not follows_renames(before.cordon)
        cordon_note = ", but its cordon names the old ID" if loses_cordon else ""
        yield f"ID becomes {_format_value(after.id)}{cordon_note}"
    if before.replicas != after.replicas:
        yield f"count {before.replicas or 1} becomes {after.replicas or 1}"
    if before.model != after.model:
        yield f"model {_format_value(before.model)} becomes {_format_value(after.model)}"


def _format_value(text: str | None) -> str:
    if has_placeholder(text):
        return _UNKNOWN_TEXT
    return text or "none"
