"""Tries one pod, with all its resources, against one cohort of nodes."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from devledger.api.core import Pod
from devledger.api.reasons import Waiting
from devledger.placement.demand import compute_demands
from devledger.placement.fleet import Cohort, Fleet, ObstacleFinder
from devledger.placement.kept_devices import open_kept_replicas
from devledger.placement.nodes import NodeView
from devledger.placement.pins import Pin
from devledger.placement.resource_fit import ResourceFit
from devledger.placement.rule import Rule
from devledger.placement.topology import Together


class NodeFit(NamedTuple):
    """How a pod, with all its resources, fits on the nodes of one cohort."""

    cohort: Cohort
    view: NodeView
    """The node that stands for the cohort."""
    resource_fits: list[ResourceFit]
    """There is one for each resource that the pod requests."""
    reason: Waiting | None
    """Why the pod does not fit, or None if it does."""

    def fits_once_holders_end(self) -> bool:
        return all(fit.fits_once_holders_end() for fit in self.resource_fits)

    def rank(self) -> tuple[int, int]:
        """Returns a sort key that puts the most promising node first.

        That is the node with the largest device, if the pod wants a share of memory, and then the one with the most
        allowed devices. The key ignores who holds the devices. Otherwise a waiting pod's message, and the devices that
        are kept for it, would change whenever another pod starts or ends.
        """
        largest_memory = 0
        allowed_devices = 0
        for fit in self.resource_fits:
            allowed_devices += len(fit.allowed)
            if fit.share_mib:
                for state in fit.allowed_states:
                    largest_memory = max(largest_memory, state.memory)
        return -largest_memory, -allowed_devices


def pick_most_promising(node_fits: Iterable[NodeFit]) -> NodeFit:
    return min(node_fits, key=lambda node_fit: (node_fit.rank(), node_fit.view.name))


class PodToPlace:
    """A pod with its pin, resolved against the fleet in which it is to be placed."""

    def __init__(self, pod: Pod, pin: Pin, fleet: Fleet, excluded_nodes: Mapping[str, str]) -> None:
        """`excluded_nodes` has, by node, an obstacle that shows in neither the pod nor the node."""
        self.pod = pod
        self.pin = pin
        self.fleet = fleet
        self.demands = compute_demands(pod)
        self.resources = tuple(demand.resource for demand in self.demands)
        self.rule = Rule(pin, self.resources, fleet.directory)
        self.find_obstacle = _add_exclusions(fleet.make_obstacle_finder(pod), excluded_nodes)

        # If one container needs devices of several resources on one NUMA node, all of the pod's devices get that node.
        self._needs_common_numa_node = False
        if pin.together is Together.NUMA:
            self._needs_common_numa_node = any(len(container.devices) > 1 for container in pod.all_containers)

    def is_eligible(self, view: NodeView) -> bool:
        """Whether the pod may go to the node, regardless of the node's devices."""
        return not self.find_obstacle(view)

    def find_eligible_node(self, cohort: Cohort) -> NodeView | None:
        """Returns the first node of the cohort that the pod may go to."""
        for view in cohort.nodes:
            if not self.find_obstacle(view):
                return view
        return None

    def try_cohort(self, cohort: Cohort, view: NodeView) -> NodeFit:
        """Tries the pod against the cohort's pools, with the device IDs of its node `view`."""
        fits = self._build_fits(cohort, view)
        reason = self.fleet.find_reason(fits)
        if reason or not self._needs_common_numa_node:
            return NodeFit(cohort, view, fits, reason)

        numa_nodes: set[int] = set()
        for fit in fits:
            numa_nodes.update(state.numa_node for state in fit.pool.device_states if state.numa_node is not None)
        for numa_node in sorted(numa_nodes):
            local_fits = self._build_fits(cohort, view, numa_node)
            if not self.fleet.find_reason(local_fits):
                return NodeFit(cohort, view, local_fits, None)
        return NodeFit(cohort, view, fits, Waiting.NUMA_NOT_FIT)

    def _build_fits(self, cohort: Cohort, view: NodeView, only_numa_node: int | None = None) -> list[ResourceFit]:
        fits = []
        for demand in self.demands:
            resource = demand.resource
            pool = open_kept_replicas(cohort.get_pool(resource), view, resource, self.pod)
            matches = view.match_devices(resource, self.rule.get_selector(resource))
            if only_numa_node is not None:
                for position, state in enumerate(pool.device_states):
                    if state.numa_node != only_numa_node:
                        matches[position] = False
            share_mib = None
            if self.pin.memory_mib:
                share_mib = self.pin.get_memory_share(resource, self.resources, self.fleet.resources_shared_by_memory)
            ids = view.ids.get(resource, ())
            device_entries = self.fleet.directory.get_device_entries(view, resource)
            fits.append(ResourceFit(demand, self.rule, pool, ids, device_entries, matches, share_mib))
        return fits


def _add_exclusions(find_obstacle: ObstacleFinder, excluded_nodes: Mapping[str, str]) -> ObstacleFinder:
    if not excluded_nodes:
        return find_obstacle  # This is the usual case, and saves a call for every node that is checked.
    return lambda view: find_obstacle(view) or excluded_nodes.get(view.name)
