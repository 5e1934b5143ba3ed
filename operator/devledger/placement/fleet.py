"""Holds the state of all nodes during one plan.

A large cluster has thousands of nodes in only a few distinct states. The nodes are therefore grouped into cohorts: no
pod of the plan can tell two nodes of a cohort apart by their devices. A pod is tried against one node of each cohort.
When it takes devices, its node moves to a new cohort, so that later pods see the change.

The fleet also caches the answers that the pods of one workload have in common.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.reasons import Waiting
from devledger.devices.selector import Column, Selector, Term
from devledger.placement.directory import Directory
from devledger.placement.node_constraints import find_obstacle
from devledger.placement.nodes import NodeView, Pool
from devledger.placement.pins import Pin
from devledger.placement.resource_fit import RANKED_REASONS, ResourceFit
from devledger.placement.rollouts import Rollouts

_EMPTY_POOL = Pool(served=False, layout=None, allow_exclusive=False, device_states=())

ObstacleFinder = Callable[[NodeView], str | None]
"""Returns what keeps one particular pod off a node, in words that follow the node's name."""


class Vacancy(NamedTuple):
    """How much of some resources is free on a node. The fullest node sorts first."""

    free_fraction: float
    free_replicas: int


@dataclass(slots=True)
class Cohort:
    """Nodes whose devices look the same to every pod of the plan."""

    nodes: list[NodeView]
    """They are sorted by name."""
    pools: dict[str, Pool]
    """Unlike the pools of a `NodeView`, these count reservations, and what earlier pods of the plan have taken."""
    _vacancies: dict[tuple[str, ...], Vacancy] = field(default_factory=dict)

    def get_pool(self, resource: str) -> Pool:
        """Returns the pool, or an empty one if the nodes lack the resource."""
        return self.pools.get(resource, _EMPTY_POOL)

    def measure_vacancy(self, resources: tuple[str, ...]) -> Vacancy:
        if resources not in self._vacancies:
            pools = [self.get_pool(resource) for resource in resources]
            self._vacancies[resources] = Vacancy(
                free_fraction=sum(_compute_free_fraction(pool) for pool in pools),
                free_replicas=sum(pool.free for pool in pools),
            )
        return self._vacancies[resources]


def _compute_free_fraction(pool: Pool) -> float:
    free = pool.free
    total = free + pool.held
    return free / total if total else 0.0


class Fleet:
    """All nodes during one plan. It changes as the pods of the plan take devices, or begin to wait for them."""

    def __init__(
        self,
        nodes: Sequence[NodeView],
        pins: Collection[Pin],
        resources: Collection[str],
        replanned_uids: Collection[str],
    ) -> None:
        """`pins` and `resources` must include those of every pod of the plan.

        The pods in `replanned_uids` get a new decision, so their present reservations do not count.
        """
        self.nodes = sorted(nodes, key=lambda view: view.name)
        entries: set[str] = set()
        for pin in pins:
            entries.update(pin.entries)
        self.directory = Directory(frozenset(entries), self.nodes)
        self.rollouts = Rollouts(self.nodes)
        self._cohorts = self._group_into_cohorts(pins, resources, replanned_uids)
        self._mismatches: dict[tuple[str, Selector], str | None] = {}
        self._obstacles_by_constraints: dict[str, dict[str, str | None]] = {}
        self._reasons: dict[Hashable, Waiting | None] = {}

    def _group_into_cohorts(
        self, pins: Collection[Pin], resources: Collection[str], replanned_uids: Collection[str]
    ) -> list[Cohort]:
        signatures = _SelectorSignatures(pins)
        cohorts: dict[Hashable, Cohort] = {}
        for view in self.nodes:
            reservations = [entry for entry in view.reservations if entry.pod_uid not in replanned_uids]
            reserved_pools = view.build_pools_with_reservations(reservations)
            pools = {}
            state = []
            for resource in resources:
                pool = reserved_pools.get(resource) or _build_pool_from_node_capacity(view, resource)
                if pool is None:
                    continue
                pools[resource] = pool
                device_entries = self.directory.get_device_entries(view, resource)
                state.append((resource, pool, device_entries, signatures.compute(view, resource)))
            cohort = cohorts.setdefault(tuple(state), Cohort([], pools))
            cohort.nodes.append(view)
        return list(cohorts.values())

    def list_cohorts(self) -> list[Cohort]:
        """Returns the cohorts that still have nodes, and forgets the others."""
        self._cohorts = [cohort for cohort in self._cohorts if cohort.nodes]
        return list(self._cohorts)

    def split_cohort(
        self, cohort: Cohort, should_move: Callable[[NodeView], bool], changed_pools: dict[str, Pool]
    ) -> None:
        """Moves some nodes of `cohort` to a new cohort, which has the `changed_pools` in place of the old ones."""
        moving = []
        staying = []
        for view in cohort.nodes:
            if should_move(view):
                moving.append(view)
            else:
                staying.append(view)
        self._cohorts.append(Cohort(moving, cohort.pools | changed_pools))
        cohort.nodes = staying

    @cached_property
    def resources_shared_by_memory(self) -> set[str]:
        """The resources that at least one node shares by memory."""
        resources = set()
        for cohort in self._cohorts:
            for resource, pool in cohort.pools.items():
                if pool.share_memory:
                    resources.add(resource)
        return resources

    def explain_selector_mismatch(self, resource: str, selector: Selector) -> str | None:
        """Says why no device of any node matches the selector. Returns None if some device does."""
        if (resource, selector) not in self._mismatches:
            keys = [term.key for term in selector.terms]
            distinct_tables = set()
            for view in self.nodes:
                distinct_tables.add(tuple(view.get_column(resource, key) for key in keys))
            distinct_rows: set[Column] = set()
            for columns in distinct_tables:
                distinct_rows.update(zip(*columns, strict=True))
            devices = [dict(zip(keys, row, strict=True)) for row in distinct_rows]
            self._mismatches[resource, selector] = selector.explain_mismatch(devices, f"device of {resource}")
        return self._mismatches[resource, selector]

    def make_obstacle_finder(self, pod: Pod) -> ObstacleFinder:
        """Returns a function that says what keeps `pod` off a node. Pods with equal constraints share its cache."""
        # Once a pod has passed the webhook, or has a node, it is settled whether it gets each resource by a claim.
        uses_claim = {}
        if names.PINNED_LABEL in pod.labels or pod.node_name:
            uses_claim = {resource: resource in pod.claimed for resource in sorted(pod.resources)}
        constraints = repr((pod.node_name, pod.node_selector, pod.node_terms, pod.tolerations, uses_claim))
        obstacles = self._obstacles_by_constraints.setdefault(constraints, {})

        def find_cached_obstacle(view: NodeView) -> str | None:
            if view.name not in obstacles:
                obstacles[view.name] = _find_node_obstacle(pod, view, uses_claim)
            return obstacles[view.name]

        return find_cached_obstacle

    def find_reason(self, fits: Iterable[ResourceFit]) -> Waiting | None:
        """Returns the first in `RANKED_REASONS` that any of a node's resources gives, or None if the pod fits."""
        reasons = []
        for fit in fits:
            cache_key = fit.cache_key
            if cache_key not in self._reasons:
                self._reasons[cache_key] = fit.find_reason()
            if reason := self._reasons[cache_key]:
                reasons.append(reason)
        return min(reasons, key=RANKED_REASONS.index, default=None)


class _SelectorSignatures:
    """Records which of a node's devices satisfy each selector term of the plan.

    Cohorts are formed by these results and not by the attributes themselves. Otherwise a selector on a serial number
    would put every node into a cohort of its own.
    """

    def __init__(self, pins: Iterable[Pin]) -> None:
        terms: set[Term] = set()
        for pin in pins:
            for annotation in pin.selector_annotations:
                terms.update(annotation.selector.terms)
        self._terms_by_key: defaultdict[str, list[Term]] = defaultdict(list)
        for term in terms:
            self._terms_by_key[term.key].append(term)
        self._cache: dict[tuple[str, Column], bytes] = {}

    def compute(self, view: NodeView, resource: str) -> tuple[bytes, ...]:
        return tuple(self._evaluate_column(key, view.get_column(resource, key)) for key in self._terms_by_key)

    def _evaluate_column(self, key: str, column: Column) -> bytes:
        """Returns one byte for each term and device, which is compact and quick to hash."""
        if (key, column) not in self._cache:
            results: list[bool] = []
            for term in self._terms_by_key[key]:
                results += [term.matches(value) for value in column]
            self._cache[key, column] = bytes(results)
        return self._cache[key, column]


def _find_node_obstacle(pod: Pod, view: NodeView, uses_claim: Mapping[str, bool]) -> str | None:
    if view.not_ready_reason:
        return f"has an inventory that is not ready ({view.not_ready_reason})"
    return find_obstacle(pod, view.name, view.node) or _find_serving_obstacle(pod, view, uses_claim)


def _find_serving_obstacle(pod: Pod, view: NodeView, uses_claim: Mapping[str, bool]) -> str | None:
    """Checks that the node serves each resource in the way that the pod was created for: DRA or a device plugin."""
    for resource, by_claim in uses_claim.items():
        pool = view.pools.get(resource)
        if pool is None or pool.via_dra == by_claim:
            continue
        if by_claim:
            return f"serves {resource} through a device plugin, and the pod was created for DRA; create it again"
        if pod.node_name:
            return f"serves {resource} through DRA, which gives nothing to a pod that sets nodeName"
        return f"serves {resource} through DRA, and the pod was created for a device plugin; create it again"
    return None


def _build_pool_from_node_capacity(view: NodeView, resource: str) -> Pool | None:
    """Builds a pool for an extended resource that has no plugin, and that only the Node object advertises."""
    capacity = view.node.capacity.get(resource) if view.node else None
    if not capacity:
        return None
    return _EMPTY_POOL._replace(unlisted=capacity)
