"""What an edit means for one node's devices, their holders and its `expect`. Pure."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from pydantic import Field

from devledger.api.merge import EffectiveSpec
from devledger.api.model import Model
from devledger.api.status import Device, InventoryStatus, ServedBy
from devledger.devices.identity import is_gpu
from devledger.devices.overview import apply_ignore
from devledger.ledger.configuration import Configuration
from devledger.queries.plan.fates import Fate, Key, is_present, key
from devledger.queries.plan.tree import UNKNOWN
from devledger.queries.plan.trial import Trial, try_edit
from devledger.reactions.expectations import tally_expectations
from devledger.reactions.facts import NodeFacts


class Outcome(StrEnum):
    INVALID = "Invalid"
    EXPECT_FAILS = "ExpectFails"
    LOST = "Lost"
    RENAMED = "Renamed"
    CHANGED = "Changed"
    GAINED = "Gained"


class Effect(Model):
    node: str | None = None
    """None for a fault in an object that applies to no node."""
    outcome: Outcome
    resource: str | None = None
    device: str | None = None
    """Its ID: today's, or for a gained one the new. `?` where only the node can tell."""
    new_id: str | None = None
    holders: list[str] = Field(default_factory=list)
    message: str = ""
    uncertain: bool = False
    blocks: bool = False
    """It fails the plan."""


class Forecast(NamedTuple):
    effects: list[Effect]
    """Gravest first."""
    unknown: list[str]


def _shown(text: str | None) -> str:
    return "?" if UNKNOWN in (text or "") else text or "none"


def _holders(status: InventoryStatus) -> dict[Key, list[str]]:
    held: defaultdict[Key, set[str]] = defaultdict(set)
    for hold in (hold for hold in status.assignments if hold.ended_at is None):
        for device in hold.replicas:
            held[hold.resource, device].add(f"{hold.namespace}/{hold.pod}")
    return {device: sorted(pods) for device, pods in held.items()}


def _every_fate(status: InventoryStatus, trial: Trial, ignore: Sequence[str]) -> list[Fate]:
    kept = [row for row in status.devices if row.resource not in trial.fates or not is_present(row)]
    fates = [Fate(row, row) for row in kept if row.resource or not is_gpu(row)]
    fates += (fate for its in trial.fates.values() for fate in its)
    # A GPU that no resource has stays listed, and counts for an `expect` that names none.
    claimed = {fate.after.id for fate in fates if fate.after and is_gpu(fate.after)}
    spare = {row.id: row for row in (*trial.unclaimed, *kept) if row.resource is None and is_gpu(row)}
    fates += (Fate(row, row) for row in spare.values() if row.id not in claimed)
    rows = iter(apply_ignore([fate.after for fate in fates if fate.after], ignore)[0])
    return [fate._replace(after=next(rows)) if fate.after else fate for fate in fates]


def _why_lost(fate: Fate, *, resource_stays: bool) -> str:
    if fate.after:
        return "`ignore` matches it" if fate.after.ignored else "`serve` is false"
    if not fate.certain:
        return "the inventory cannot tell whether its groups still match it"
    return "its groups no longer match it" if resource_stays else "the resource goes"


def _differences(before: Device, after: Device) -> Iterator[str]:
    if before.id != after.id:
        yield f"ID becomes {_shown(after.id)}" + (", which its cordon does not name" if before.cordoned else "")
    if before.replicas != after.replicas:
        yield f"count {before.replicas or 1} becomes {after.replicas or 1}"
    if before.model != after.model:
        yield f"model {_shown(before.model)} becomes {_shown(after.model)}"


def _moves(status: InventoryStatus, edit: EffectiveSpec, trial: Trial, fates: Sequence[Fate]) -> Iterator[Effect]:
    served = {each.name for each in status.resources if each.served_by is ServedBy.DEVLEDGER}
    serves = served - trial.fates.keys() | {it.name for it in edit.resources if it.serve and it.name in trial.fates}
    holders = _holders(status)
    for fate in fates:
        before, after = (row if row and is_present(row) and not row.ignored else None for row in fate[:2])
        if not (row := before or after):
            continue
        name, held = row.resource, holders.get(key(fate.before), []) if fate.before else []
        effect = Effect(
            outcome=Outcome.GAINED, resource=name, device=_shown(row.id), holders=held, uncertain=not fate.certain
        )
        if before and (not after or name in served - serves):
            why = _why_lost(fate, resource_stays=name in edit.origins)
            yield effect.replace(outcome=Outcome.LOST, message=why, blocks=name in served and bool(held))
        elif after and (not before or name in serves - served):
            twice = f"it is also {', '.join(map(_shown, after.same_as))}" if after.same_as else ""
            yield effect.replace(device=_shown(after.id), message=twice)
        elif before and after and (message := "; ".join(_differences(before, after))):
            effect = effect.replace(outcome=Outcome.CHANGED, message=message)
            if before.id != after.id:
                uncertain = effect.uncertain or UNKNOWN in after.id
                effect = effect.replace(outcome=Outcome.RENAMED, new_id=_shown(after.id), uncertain=uncertain)
            yield effect


def _shortfalls(
    status: InventoryStatus, today: EffectiveSpec, edit: EffectiveSpec, trial: Trial, rows: list[Device]
) -> Iterator[Effect]:
    statuses = (status.replace(devices=devices, expect=edit.expect) for devices in (status.devices, rows))
    for before, after in zip(*(tally_expectations(NodeFacts("", "", each, None)) for each in statuses), strict=True):
        if not after.has_shortfall:
            continue
        model, resource, count = after.expectation.model, after.expectation.resource, after.expectation.count
        uncertain = bool(
            (resource in trial.open_ended if resource else trial.open_ended)
            or (model and any(UNKNOWN in (row.model or "") for row in rows))
            or status.fingerprint is None
        )
        worse = after.lacking_count > before.lacking_count
        is_new = all(each.count < count for each in today.expect if (each.model, each.resource) == (model, resource))
        what = " ".join(filter(None, (model, resource, "devices")))
        message = f"{after.healthy_count} of {count} expected {what} would be healthy"
        yield Effect(
            outcome=Outcome.EXPECT_FAILS,
            resource=resource,
            message=message if worse or is_new else f"{message}; it fails today as well",
            uncertain=uncertain,
            blocks=worse or (is_new and not uncertain),
        )


def forecast(
    node: str, status: InventoryStatus, today: EffectiveSpec, edit: Configuration, allowed: Sequence[str]
) -> Forecast:
    trial = try_edit(node, status, today, edit, allowed)
    fates = _every_fate(status, trial, edit.spec.ignore)
    faults = dict.fromkeys(f"{each.field}: {each.message}" for each in trial.faults)
    effects = [
        *(Effect(outcome=Outcome.INVALID, message=message, blocks=True) for message in faults),
        *_shortfalls(status, today, edit.spec, trial, [fate.after for fate in fates if fate.after]),
        *sorted(_moves(status, edit.spec, trial, fates), key=lambda effect: list(Outcome).index(effect.outcome)),
    ]
    if any("?" in (each.device, each.new_id) for each in effects):
        trial.unknown.append("an ID shown as ? is made of text that only the node has; `ignore` may match it")
    return Forecast([effect.replace(node=node) for effect in effects], trial.unknown)
