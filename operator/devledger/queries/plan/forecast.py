"""What one node's agent would make of an edit. Pure."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum

from pydantic import Field

from devledger.api.model import Model
from devledger.api.reasons import InventoryReason
from devledger.api.spec import GroupSpec
from devledger.api.status import Device, InventoryStatus, Problem, ServedBy, SourceState
from devledger.devices import globs
from devledger.devices.identity import is_gpu
from devledger.devices.overview import apply_ignore
from devledger.ledger.configuration import Configuration
from devledger.queries.plan.fates import Comparison, Fate, Key, anchor, beyond, is_present, key, paired
from devledger.queries.plan.recollection import Recollection, allowed_by
from devledger.queries.plan.tree import UNKNOWN
from devledger.reactions.expectations import Tally, tallies
from devledger.reactions.facts import NodeFacts
from devledger.sources.source import is_fault


class Outcome(StrEnum):
    INVALID = "Invalid"
    EXPECT_FAILS = "ExpectFails"
    LOST = "Lost"
    RENAMED = "Renamed"
    CHANGED = "Changed"
    GAINED = "Gained"


class Effect(Model):
    node: str | None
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


def _shown(text: str | None) -> str:
    return "?" if UNKNOWN in (text or "") else text or "none"


def _concerns(problem: Problem, origin: str | None) -> bool:
    return bool(origin and is_fault(problem) and (problem.field or "").startswith(origin))


def _holders(status: InventoryStatus) -> dict[Key, list[str]]:
    held: defaultdict[Key, set[str]] = defaultdict(set)
    for hold in (hold for hold in status.assignments if hold.ended_at is None):
        for device in hold.replicas:
            held[hold.resource, device].add(f"{hold.namespace}/{hold.pod}")
    return {device: sorted(pods) for device, pods in held.items()}


def _blind_spots(group: GroupSpec) -> Iterator[str]:
    """Of a group that chooses its devices in a new way. Only of GPUs does an inventory list all."""
    if group.udev:
        yield "inventories do not have udev's properties, so it may match other devices than shown"
    elif group.pci:
        yield "it may also match functions that no inventory lists, and one of those may rename its IOMMU group"
    elif not (group.nvml or group.drm):
        yield f"it may also match {'files or links' if group.paths else 'devices'} that no inventory lists"
    several = not group.paths or any(globs.is_glob(each.path) for each in group.paths)
    if group.id and "{" not in group.id.replace("{node}", "") and several and not group.bundle:
        yield "its `id` is the same for every match, so it is invalid on a node where two devices match"


class Forecast:
    def __init__(
        self,
        node: str | None,
        status: InventoryStatus,
        today: Configuration,
        edit: Configuration,
        allowed: Sequence[str],
    ) -> None:
        self.unknown: list[str] = []
        """What the inventory cannot tell."""
        self._node, self._status, self._today, self._edit = node, status, today.spec, edit.spec
        self._old, self._new = ({each.name: each for each in spec.resources} for spec in (today.spec, edit.spec))
        self._faults = list(edit.problems)
        self._open: set[str] = set()
        """The resources that may have more devices than can be told."""
        self._fates: list[Fate] = []
        self._unclaimed = [row for row in status.devices if row.resource is None and is_gpu(row)]
        changed = {name for name in self._new if self._new[name] != self._old.get(name)}
        edited = changed | (today.spec.origins.keys() - edit.spec.origins.keys())
        for name in self._new.keys() - changed:  # The agent has judged these already.
            was, now = today.spec.origins[name], edit.spec.origins[name]
            standing = (each for each in status.problems if _concerns(each, was))
            self._faults += (each.replace(field=now + (each.field or "")[len(was) :]) for each in standing)
        self._followed = self._survey(edited, allowed) if edited else set()

    def _is_faulty(self, name: str) -> bool:
        """Then the agent serves an earlier configuration, which no object has any more."""
        return any(_concerns(problem, self._today.origins.get(name)) for problem in self._status.problems)

    def _survey(self, edited: set[str], allowed: Sequence[str]) -> set[str]:
        """Gives the resources whose edit the agent would follow."""
        status, sound = self._status, {name: each for name, each in self._old.items() if not self._is_faulty(name)}
        host = Recollection(status, self._today, self._edit)
        allowed = [*allowed, *allowed_by(list(sound.values()))]
        today = self._today.replace(resources=list(sound.values()))
        before, after = host.surveys(self._node or "node", allowed, today, self._edit)
        # What is wrong with a spec that works today is wrong with the recollection.
        phantoms = {problem.message for problem in before.problems}
        faults = [problem for problem in after.problems if is_fault(problem) and problem.message not in phantoms]
        failed = {each.name: each.message for each in after.sources if each.state is SourceState.FAILED}
        present = list(filter(is_present, status.devices))
        twins = paired(present, [found.row for found in before.devices])
        comparison = Comparison({anchor(row): row for row in (*status.detected, *present)}, twins, host.guessed)
        followed = set()
        for name in sorted(edited):
            origin, groups = self._edit.origins.get(name), self._new[name].groups if name in self._new else []
            self._faults += (problem for problem in faults if _concerns(problem, origin))
            self._faults += (
                Problem(reason=InventoryReason.INVALID_SPEC, field=f"{origin}.groups[{n}]", message=failed[it.source])
                for n, it in enumerate(groups)
                if it.source in failed
            )
            if any(_concerns(problem, origin) for problem in self._faults):
                continue
            followed.add(name)
            old = sound[name].groups if name in sound else []
            rows = [row for row in present if row.resource == name]
            surveyed = [found.row for found in after.devices if found.row.resource == name]
            fates = list(comparison.fates(rows, surveyed, old, groups))
            if any(
                each.name == name and each.served_by is ServedBy.OTHER and each.capacity for each in status.resources
            ):
                fates = [fate if fate.after else Fate(fate.before, fate.before) for fate in fates]
                self.unknown.append(f"{name}: another plugin offers it, and decides which devices pods get")
            elif old and groups not in (old, []) and any(key(row) not in twins for row in rows):
                self.unknown.append(f"{origin}: the inventory tells too little of some devices to try the edit on them")
            self._fates += fates
            self._note_blind_spots(name, old, groups)
        self._unclaimed = [found.row for found in after.devices if found.row.resource is None]
        return followed

    def _note_blind_spots(self, name: str, old: Sequence[GroupSpec], groups: Sequence[GroupSpec]) -> None:
        for position, group in enumerate(groups):
            spots = list(_blind_spots(group)) if beyond([group], old) else []
            if spots:
                self._open.add(name)
            if group.id_from and all(each.id_from != group.id_from for each in old):
                spots.append("only the node can read the files of its `idFrom`, which must exist and differ")
            self.unknown += (f"{self._edit.origins[name]}.groups[{position}]: {spot}" for spot in spots)

    def effects(self) -> list[Effect]:
        kept = [row for row in self._status.devices if row.resource not in self._followed or not is_present(row)]
        fates = [*(Fate(row, row) for row in kept if row.resource or not is_gpu(row)), *self._fates]
        claimed = {fate.after.id for fate in fates if fate.after and is_gpu(fate.after)}
        unclaimed = {row.id: row for row in kept if row.resource is None and is_gpu(row)}
        # A GPU that no resource has stays listed, and counts for an `expect` that names none.
        listed = {row.id: row for row in self._unclaimed} | unclaimed
        fates += (Fate(row, row) for row in listed.values() if row.id not in claimed)
        rows, _ = apply_ignore([fate.after for fate in fates if fate.after], self._edit.ignore)
        after, holders = iter(rows), _holders(self._status)
        moves = (self._move(fate._replace(after=fate.after and next(after)), holders) for fate in fates)
        faults = (
            Effect(node=self._node, outcome=Outcome.INVALID, message=f"{each.field}: {each.message}", blocks=True)
            for each in self._faults
        )
        effects = [*{each.message: each for each in faults}.values(), *self._shortfalls(rows), *filter(None, moves)]
        if any("?" in (each.device, each.new_id) for each in effects):
            self.unknown.append("an ID shown as ? is made of text that only the node has; `ignore` may match it")
        return sorted(effects, key=lambda effect: list(Outcome).index(effect.outcome))

    def _move(self, fate: Fate, holders: dict[Key, list[str]]) -> Effect | None:
        before, after, certain = fate
        row = before or after
        if row is None or (before == after is not None and row.resource not in self._followed) or not is_present(row):
            return None
        name = row.resource or ""
        served = any(each.name == name and each.served_by is ServedBy.DEVLEDGER for each in self._status.resources)
        serves = name in self._new and self._new[name].serve if name in self._followed else served
        held = holders.get(key(row), []) if before else []
        effect = Effect(
            node=self._node,
            outcome=Outcome.GAINED,
            resource=row.resource,
            device=_shown(row.id),
            holders=held,
            uncertain=not certain,
        )
        before, after = (each if each and not each.ignored else None for each in (before, after))
        if before and (not after or served > serves):
            why = "its groups no longer match it" if name in self._new else "the resource goes"
            why = "`serve` is false" if after else "`ignore` matches it" if fate.after else why
            why = why if certain else "the inventory cannot tell whether its groups still match it"
            return effect.replace(outcome=Outcome.LOST, message=why, blocks=served and bool(held))
        if not after:
            return None
        if not before or serves > served:
            return effect.replace(device=_shown(after.id))
        changes = [
            f"{what} {_shown(old)} becomes {_shown(new)}"
            for what, old, new in (
                ("ID", before.id, after.id),
                ("count", str(before.replicas or 1), str(after.replicas or 1)),
                ("model", before.model, after.model),
            )
            if old != new
        ]
        effect = effect.replace(message="; ".join(changes))
        if before.id != after.id:
            uncertain = not certain or UNKNOWN in after.id
            return effect.replace(outcome=Outcome.RENAMED, new_id=_shown(after.id), uncertain=uncertain)
        return effect.replace(outcome=Outcome.CHANGED) if changes else None

    def _tallies(self, rows: list[Device]) -> list[Tally]:
        return tallies(NodeFacts("", "", self._status.replace(devices=rows, expect=self._edit.expect), None))

    def _shortfalls(self, rows: list[Device]) -> Iterator[Effect]:
        nameless = any(UNKNOWN in (row.model or "") for row in rows)
        for today, tally in zip(self._tallies(self._status.devices), self._tallies(rows), strict=True):
            wanted = tally.expectation
            if not tally.short or self._node is None:
                continue
            uncertain = bool(
                (wanted.resource in self._open if wanted.resource else self._open)
                or (wanted.model and nameless)
                or self._status.fingerprint is None
            )
            alike = (
                each for each in self._today.expect if (each.model, each.resource) == (wanted.model, wanted.resource)
            )
            worse, is_new = tally.lacking > today.lacking, all(each.count < wanted.count for each in alike)
            what = " ".join(filter(None, (wanted.model, wanted.resource, "devices")))
            message = f"{tally.healthy} of {wanted.count} expected {what} would be healthy"
            yield Effect(
                node=self._node,
                outcome=Outcome.EXPECT_FAILS,
                resource=wanted.resource,
                message=message if worse or is_new else f"{message}; it fails today as well",
                uncertain=uncertain,
                blocks=worse or (is_new and not uncertain),
            )
