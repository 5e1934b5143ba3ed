"""Detects a rolling update that cannot finish.

With `maxSurge`, a rolling update keeps the old pod until the new one is ready. If the new pod is pinned to the device
that the old one holds, each waits for the other.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from devledger.api.core import Pod
from devledger.placement.nodes import SURGING_OWNER_PREFIXES, NodeView, ReplaceableHold

DEADLOCK_REMEDY = "maxSurge: 0"


class _Workload(NamedTuple):
    namespace: str
    kind: str
    name: str


def _identify_workload(namespace: str, owner: str) -> _Workload:
    """Returns the workload behind an owner, which is given as `KIND/NAME`."""
    kind, _, name = owner.partition("/")
    if kind == "ReplicaSet":
        deployment_name, _, _template_hash = name.rpartition("-")
        return _Workload(namespace, "Deployment", deployment_name)
    return _Workload(namespace, kind, name)


class Rollouts:
    """Finds the devices that the earlier pods of a workload hold."""

    def __init__(self, nodes: Sequence[NodeView]) -> None:
        self._nodes = nodes

    @cached_property
    def _holds_by_workload(self) -> Mapping[_Workload, list[tuple[NodeView, ReplaceableHold]]]:
        """This walks the entire fleet, so it is built only once a pod of a Deployment or a DaemonSet has to wait."""
        replaceable_holds = defaultdict(list)
        for view in self._nodes:
            for hold in view.replaceable_holds:
                replaceable_holds[_identify_workload(hold.namespace, hold.owner)].append((view, hold))
        return replaceable_holds

    def find_predecessors(self, pod: Pod) -> Iterator[tuple[NodeView, ReplaceableHold]]:
        """Yields the devices of the pods that `pod` may be meant to replace, each with its node.

        For a Deployment those are the pods of another revision. A DaemonSet has one pod on a node, so any of its pods
        counts.
        """
        for reference in pod.owners:
            owner = f"{reference.kind}/{reference.name}"
            if not reference.controller or not owner.startswith(SURGING_OWNER_PREFIXES):
                continue
            is_of_daemon_set = owner.startswith("DaemonSet/")
            is_of_deployment = "pod-template-hash" in pod.labels
            for view, hold in self._holds_by_workload.get(_identify_workload(pod.namespace, owner), []):
                if is_of_daemon_set or (is_of_deployment and hold.owner != owner):
                    yield view, hold


def describe_deadlock(hold: ReplaceableHold, node: str) -> str:
    """Describes the stuck rolling update for the waiting pod, and says how to avoid it."""
    workload = _identify_workload(hold.namespace, hold.owner)
    return (
        f"an earlier pod of {workload.kind} {workload.name} holds {hold.device} on {node}, and a rolling update "
        f"may keep it until this one is ready; set {DEADLOCK_REMEDY} and maxUnavailable: 1"
    )
