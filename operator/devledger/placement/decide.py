"""Where each waiting pod goes, or why it waits."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import filterfalse, islice
from typing import NamedTuple

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.reasons import Waiting
from devledger.api.status import Reservation
from devledger.placement.admission import claims_refusal
from devledger.placement.demand import Share, demands
from devledger.placement.fleet import Cohort, Fleet
from devledger.placement.nodes import NO_RESOURCE, NodeView, Pool
from devledger.placement.pins import Pin, Rule, listing, pod_pin
from devledger.placement.prospect import MISMATCHES, REASONS, Prospect
from devledger.placement.rollouts import deadlock
from devledger.placement.topology import Together

_NODES_AWAITED = 4
_CORDONS_TOLD = 3
_PASSING = (Waiting.EXCLUSIVE_CONFLICT, Waiting.DEVICE_BUSY, Waiting.INSUFFICIENT_MEMORY, Waiting.NUMA_NOT_FIT)
"""These may end when a holder does."""
_STATES = {
    Waiting.DEVICE_UNHEALTHY: "unhealthy",
    Waiting.DEVICE_CORDONED: "cordoned",
    Waiting.EXCLUSIVE_CONFLICT: "in conflict over exclusive use",
    Waiting.DEVICE_BUSY: "busy",
    Waiting.INSUFFICIENT_MEMORY: "short of memory",
}


@dataclass(frozen=True, slots=True)
class Send:
    node: str
    reservations: list[Reservation]
    """None for devices of another plugin, which cannot be kept."""
    devices: list[str]
    """Of another plugin's devices, some that the pod could get."""


@dataclass(frozen=True, slots=True)
class Release:
    """Lift the gate at once, and leave the choice to a scheduler."""

    avoid_nodes: list[str]


@dataclass(frozen=True, slots=True)
class Wait:
    reason: Waiting
    message: str
    awaited: list[tuple[str, str, list[str]]] = field(default_factory=list, compare=False)
    """Node, resource and IDs of the DRA devices to keep for the pod, so that it is their next holder."""


Decision = Send | Release | Wait


def plan(
    pods: Sequence[Pod], nodes: Sequence[NodeView], barred: Mapping[str, Mapping[str, str]] | None = None
) -> dict[str, Decision]:
    """A decision for each pod, by UID. `pods` come in their turn, and each sees what the earlier ones take or await.


    `barred` has, by UID and node, what else keeps a pod off a node, in words that follow the node's name.
    A pod whose reservations still stand is sent to them again, so a plan that was cut short can be repeated.
    """
    barred = barred or {}
    standing = {uid: send for uid, send in _standing(pods, nodes).items() if send.node not in barred.get(uid, ())}
    fleet = _fleet(pods, nodes, void={pod.uid for pod in pods} - standing.keys())
    return {pod.uid: standing.get(pod.uid) or _decide(pod, fleet, barred.get(pod.uid, {})) for pod in pods}


def likely_place(pod: Pod, nodes: Sequence[NodeView]) -> Send | Wait:
    """Where a pod that `plan` releases could run now."""
    return _Search(pod, pod_pin(pod) or Pin(), _fleet([pod], nodes, void=set()), {}).run()


def scheduled_by_hami(pod: Pod) -> bool:
    return "hami" in re.split(r"[-.]", pod.scheduler_name)


def _standing(pods: Sequence[Pod], nodes: Sequence[NodeView]) -> dict[str, Send]:
    uids = {pod.uid for pod in pods}
    standing = {}
    for view in nodes:
        for uid in uids.intersection(one.pod_uid for one in view.reservations):
            if view.keeps(uid) and not view.not_ready:
                own = [one for one in view.reservations if one.pod_uid == uid]
                standing[uid] = Send(view.name, own, list(dict.fromkeys(device for one in own for device in one.ids)))
    return standing


def _fleet(pods: Sequence[Pod], nodes: Sequence[NodeView], void: set[str]) -> Fleet:
    pins: set[Pin] = set()
    for pod in pods:
        with suppress(InputError):
            pins.add(pod_pin(pod) or Pin())
    return Fleet(nodes, pins, {resource for pod in pods for resource in pod.resources}, void)


def _decide(pod: Pod, fleet: Fleet, barred: Mapping[str, str]) -> Decision:
    try:
        pin = pod_pin(pod)
    except InputError as error:
        return Wait(Waiting.INVALID_PIN, str(error))
    if others := [gate.name for gate in pod.gates if gate.name != names.SCHEDULING_GATE]:
        return Wait(Waiting.OTHER_GATES, f"devices are picked once the pod's other gates are gone: {listing(others)}")
    if pin and pod.written_claims:
        return Wait(Waiting.NOT_STEERABLE, claims_refusal(pin))
    if scheduled_by_hami(pod):
        return Release([])
    search = _Search(pod, pin or Pin(), fleet, barred)
    return search.release() or search.run()


class _Trial(NamedTuple):
    """The pod against one cohort."""

    cohort: Cohort
    view: NodeView
    prospects: list[Prospect]
    reason: Waiting | None


class _Search:
    def __init__(self, pod: Pod, pin: Pin, fleet: Fleet, barred: Mapping[str, str]) -> None:
        self.pod, self.pin, self.fleet = pod, pin, fleet
        self.demands = demands(pod)
        self.resources = tuple(demand.resource for demand in self.demands)
        self.rule = Rule(pin, self.resources, fleet.directory)
        self._spans_resources = pin.together is Together.NUMA and any(len(it.devices) > 1 for it in pod.all_containers)
        """Whether devices of several resources must have one NUMA node. All of the pod's then get the same."""
        own = fleet.obstacles(pod)
        self.obstacle = (lambda view: own(view) or barred.get(view.name)) if barred else own

    def release(self) -> Release | None:
        """A pod that only avoids devices of other plugins needs no node picked, and an autoscaler should see it."""
        if self.pin.uses:
            return None
        if not self.demands:
            return Release([])
        if not self.pin.avoid or self.pin != Pin(avoid=self.pin.avoid):
            return None
        for cohort in self.fleet.live():
            served = any(cohort.pool(resource).served for resource in self.resources)
            if served and not all(map(self.obstacle, cohort.nodes)):
                return None
        avoided = [view for view in self.fleet.nodes if self._has_avoided(view)]
        # Affinity cannot be widened again, so a node that could steer the pod once it is back is worth the wait.
        if any(view.pools[name].served for view in avoided for name in self.resources if name in view.pools):
            return None
        return Release([view.name for view in avoided])

    def _has_avoided(self, view: NodeView) -> bool:
        called = (self.fleet.directory.names(view, name) for name in (*self.resources, NO_RESOURCE) if name in view.ids)
        return not all(all(map(self.pin.avoid.isdisjoint, devices)) for devices in called)

    def run(self) -> Send | Wait:
        eligible, barred = [], []
        for cohort in self.fleet.live():
            view = next((view for view in cohort.nodes if not self.obstacle(view)), None)
            if view:
                eligible.append((cohort, view))
            else:
                barred.append((cohort, cohort.nodes[0]))
        eligible.sort(key=lambda pair: (pair[0].fullness(self.resources), pair[1].name))
        trials = []
        for cohort, view in eligible:
            trials.append(trial := self._trial(cohort, view))
            if not trial.reason and not self.rule.mistake:
                return self._send(trial, [share for prospect in trial.prospects if (share := prospect.share())])
        return self._wait(trials, barred)

    def _trial(self, cohort: Cohort, view: NodeView) -> _Trial:
        prospects = self._prospects(cohort, view)
        reason = self.fleet.reason(prospects)
        if reason or not self._spans_resources:
            return _Trial(cohort, view, prospects, reason)
        for home in sorted(
            {unit.numa_node for one in prospects for unit in one.pool.units if unit.numa_node is not None}
        ):
            if not self.fleet.reason(at_home := self._prospects(cohort, view, home)):
                return _Trial(cohort, view, at_home, None)
        return _Trial(cohort, view, prospects, Waiting.NUMA_NOT_FIT)

    def _prospects(self, cohort: Cohort, view: NodeView, numa_node: int | None = None) -> list[Prospect]:
        prospects = []
        for name, demand in zip(self.resources, self.demands, strict=True):
            pool, matching = cohort.pool(name), view.matching(name, self.rule.selector(name))
            if numa_node is not None:
                matching = [so and unit.numa_node == numa_node for so, unit in zip(matching, pool.units, strict=True)]
            memory = self.pin.memory_mib and self.pin.share(name, self.resources, self.fleet.shared)
            called = self.fleet.directory.names(view, name)
            prospects.append(Prospect(demand, self.rule, pool, view.ids.get(name, ()), called, matching, memory))
        return prospects

    def _send(self, trial: _Trial, shares: Sequence[Share]) -> Send:
        pools: dict[str, Pool] = {}
        reservations: list[Reservation] = []
        for resource, prospect, share in zip(self.resources, trial.prospects, shares, strict=True):
            taken = {prospect.ids.index(device): replicas for device, replicas in share.replicas.items()}
            pool = prospect.pool.holding(taken, exclusive=self.pin.exclusive, share=prospect.memory)
            pools[resource] = pool._replace(unplaced=pool.unplaced + prospect.demand.total - share.replicas.total())
            if pool.served:
                reservations += (
                    Reservation(
                        pod_uid=self.pod.uid, container=name, resource=resource, ids=ids, exclusive=self.pin.exclusive
                    )
                    for name, ids in share.containers.items()
                )
        self.fleet.change(trial.cohort, lambda view: view is trial.view, pools)
        return Send(trial.view.name, reservations, [device for share in shares for device in share.replicas])

    def _wait(self, trials: Sequence[_Trial], barred: Sequence[tuple[Cohort, NodeView]]) -> Wait:
        equipped = [trial for trial in trials if all(name in trial.cohort.pools for name in self.resources)]
        if not self.demands or not equipped:
            return self._nowhere(barred) or self._unequipped(bool(trials))
        if all(any(prospect.impossible_size() for prospect in trial.prospects) for trial in equipped):
            return self._blame(min(equipped, key=_closest), Waiting.NUMA_NOT_FIT)
        reason = max((trial.reason for trial in equipped if trial.reason), key=REASONS.index)
        if reason in MISMATCHES and (elsewhere := self._nowhere(barred)):
            return elsewhere
        if reason not in _PASSING and not self.pin.uses and (scarce := self._scarcity(equipped, reason)):
            return scarce
        wait = self._blame(min((trial for trial in equipped if trial.reason is reason), key=_closest), reason)
        passing = [trial for trial in equipped if trial.reason in _PASSING]
        if not passing:
            return wait
        awaited = list(self._awaited(passing))
        for trial in passing:
            self._stand_in_line(trial)
        return Wait(reason, "; ".join(filter(None, (wait.message, self._deadlock()))), awaited)

    def _scarcity(self, equipped: Sequence[_Trial], reason: Waiting) -> Wait | None:
        """The pin is not to blame where the nodes lack the devices."""
        for demand in self.demands:
            pools = [trial.cohort.pool(demand.resource) for trial in equipped]
            if not any(
                pool.unlisted or any((unit.healthy or unit.cordoned) and not unit.ignored for unit in pool.units)
                for pool in pools
            ):
                sick = any(not unit.ignored for pool in pools for unit in pool.units)
                nodes = "no node" if len(self.fleet.nodes) == self._open_nodes() else "no node that the pod may go to"
                return Wait(
                    Waiting.DEVICE_UNHEALTHY if sick else Waiting.NO_ELIGIBLE_NODE,
                    f"{nodes} has a healthy device of {demand.resource}",
                )
        if reason is Waiting.CARD_UUID_MISMATCH and not self.pin.avoid:
            return Wait(Waiting.NO_ELIGIBLE_NODE, f"no node that the pod may go to has {self._asked()}")
        return None

    def _open_nodes(self) -> int:
        return sum(not self.obstacle(view) for view in self.fleet.nodes)

    def _asked(self) -> str:
        return " and ".join(f"{demand.total} of {demand.resource}" for demand in self.demands)

    def _awaited(self, trials: Sequence[_Trial]) -> Iterator[tuple[str, str, list[str]]]:
        under_dra = [trial for trial in trials if any(prospect.pool.via_dra for prospect in trial.prospects)]
        hopeful = [trial for trial in under_dra if all(prospect.fits_in_time() for prospect in trial.prospects)]
        # By what does not change with the holders, or the devices that are kept would change while the pod waits.
        places = [
            (_closest(trial)[0], view.name, view, trial)
            for trial in hopeful
            for view in islice(filterfalse(self.obstacle, trial.cohort.nodes), _NODES_AWAITED)
        ]
        for _, name, view, trial in sorted(places, key=lambda place: place[:2])[:_NODES_AWAITED]:
            for resource, prospect in zip(self.resources, trial.prospects, strict=True):
                if prospect.pool.via_dra:
                    yield name, resource, [view.ids[resource][at] for at in prospect.worth_waiting_for()]

    def _deadlock(self) -> str | None:
        for view, holding in self.fleet.rollouts.predecessors(self.pod):
            resource = holding.resource
            if resource in self.resources and holding.device in view.ids.get(resource, ()) and not self.obstacle(view):
                at, called = view.ids[resource].index(holding.device), self.fleet.directory.names(view, resource)
                if self.rule.allows(resource, called[at]) and view.matching(resource, self.rule.selector(resource))[at]:
                    return deadlock(holding, view.name)
        return None

    def _nowhere(self, barred: Sequence[tuple[Cohort, NodeView]]) -> Wait | None:
        """The pin is not to blame where its devices are on a node that the pod may not go to."""
        if self.rule.mistake:
            return None
        for cohort, view in sorted(barred, key=lambda pair: pair[1].name):
            if self._trial(cohort, view).reason not in MISMATCHES:
                return Wait(Waiting.NO_ELIGIBLE_NODE, f"{view.name} has the devices, but {self.obstacle(view)}")
        return None

    def _unequipped(self, any_eligible: bool) -> Wait:
        if self.rule.mistake:
            return Wait(Waiting.CARD_UUID_MISMATCH, self.rule.mistake)
        if any_eligible or not self.fleet.nodes:
            return Wait(Waiting.NO_ELIGIBLE_NODE, f"no node that the pod may go to has {' and '.join(self.resources)}")
        first = self.fleet.nodes[0]
        return Wait(Waiting.NO_ELIGIBLE_NODE, f"the pod may go to no node; {first.name} {self.obstacle(first)}")

    def _blame(self, trial: _Trial, reason: Waiting) -> Wait:
        verdicts = Counter(verdict for prospect in trial.prospects for _, verdict in prospect.verdicts(reason))
        parts = [_counts(verdicts), f"the pod asks for {self._asked()}"]
        if self.rule.mistake:
            parts.append(self.rule.mistake)
        elif unknown := self.fleet.directory.unknown(self.pin.entries - self.pin.avoid):
            parts.append(f"no node has {listing(unknown)}")
        parts += (remark for prospect in trial.prospects for remark in prospect.remarks(reason))
        allowed = {prospect.ids[at] for prospect in trial.prospects for at in prospect.allowed}
        parts += [f"{device} is {words}" for device, words in trial.view.cordons if device in allowed][:_CORDONS_TOLD]
        if reason is Waiting.NUMA_NOT_FIT and not self.fleet.reason(trial.prospects):
            parts.append("no one NUMA node has all of them")
        return Wait(reason, f"{self._headline(trial, reason)}{trial.view.name}: {'; '.join(filter(None, parts))}")

    def _headline(self, trial: _Trial, reason: Waiting) -> str:
        """What has become of the devices that were asked for, to stand before the node's name."""
        for resource, prospect in zip(self.resources, trial.prospects, strict=True):
            selector, by_name = self.rule.selector(resource), self.rule.constrains(resource)
            if self.fleet.reason([prospect]) is not reason:
                continue
            if reason is Waiting.CARD_TYPE_MISMATCH:
                columns = {term.key: trial.view.column(resource, term.key) for term in selector.terms}
                named = [{key: column[at] for key, column in columns.items()} for at in prospect.named]
                why = selector.mismatch(named, "allowed device") if by_name else self.fleet.mismatch(resource, selector)
                hint = "; resource=NAME in a selector leaves the pod's other resources alone" * bool(self.resources[1:])
                return f"{why or f'too few devices match {str(selector)[:200]}'}{hint}; "
            ids = [device for device, verdict in prospect.verdicts(reason) if verdict is reason]
            if reason in _STATES and ids and (by_name or selector.terms):
                return f"{listing(ids)} {'are' if ids[1:] else 'is'} {_STATES[reason]} on "
        return ""

    def _stand_in_line(self, trial: _Trial) -> None:
        """Keep later pods off the devices that this one names, or a stream of small pods would starve it."""
        pools = {}
        for resource, prospect in zip(self.resources, trial.prospects, strict=True):
            if self.rule.constrains(resource):
                units = prospect.pool.units
                wanted = {at: 1 for at in prospect.allowed if units[at].free or units[at].memory_left}
                if wanted:
                    pools[resource] = prospect.pool.holding(wanted, exclusive=self.pin.exclusive, awaited=True)
        if pools and all(prospect.fits_in_time() for prospect in trial.prospects):
            self.fleet.change(trial.cohort, lambda view: not self.obstacle(view), pools)


def _closest(trial: _Trial) -> tuple[tuple[int, int], str]:
    """Picks the node to tell of by what rarely changes, so that a waiting pod's message stays the same."""
    allowed = [(prospect, prospect.pool.units[at]) for prospect in trial.prospects for at in prospect.allowed]
    largest = max((unit.memory for prospect, unit in allowed if prospect.memory), default=0)
    return (-largest, -len(allowed)), trial.view.name


def _counts(verdicts: Mapping[Waiting | None, int]) -> str:
    total = sum(verdicts.values())
    return ", ".join(f"{verdicts[reason]}/{total} {reason}" for reason in REASONS if verdicts.get(reason))
