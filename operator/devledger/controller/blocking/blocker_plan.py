"""Decides which pods keep the cordoned devices of one device plugin's resource on one node. This module does no I/O.

Nobody can ask another plugin for a particular device. So while a cordoned replica is free, the operator sends one
blocker for each free replica of the resource. It keeps those that get a cordoned one, and then deletes the others, the
*fillers*.

A waiting pod would get a device within milliseconds of its release, long before the operator hears of it. A *barrier*
prevents that: the scheduler counts it as if it had all of the node's devices, and lets only blockers pass. It stands

- while a cordoned replica is free or is about to be, and while one is handed over to a test pod;
- while a cordoned replica is out of reach and no other is free. Whichever replica comes free next is then looked at
  before any pod gets it, and the barrier is removed if it is a good one;
- for a moment after a pod has beaten the blockers. That shows a backlog of pods, which may end too fast for the above.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from devledger.api import names
from devledger.api.blocking import Blocking, CordonedId
from devledger.api.cordon import CordonPhase, EnforcedBy, WaitingFor
from devledger.api.status import Device
from devledger.controller.blocking.pods import BlockingPod, Role
from devledger.controller.blocking.verdict import Verdict

MAX_BLOCKERS = 64
"""The most cordoned replicas of one resource on one node. Each takes one of the node's pods, usually of 110."""
_MAX_ARRIVING = 32
"""How many blockers may be on their way to a node at once."""


@dataclass(frozen=True)
class Scene:
    """What the operator knows of one resource on one node."""

    node: str
    report: Blocking
    rows: Sequence[Device] = ()
    """The devices that are to be blocked."""
    device_ids_by_cordon: Mapping[str, Collection[str]] = field(default_factory=dict)
    """By each cordon's UID, the IDs of its devices. They include those that the agent does not report at present."""
    pods: Sequence[BlockingPod] = ()
    confirmed_blockers: Collection[str] = ()
    """The names of the pods that the cordons' statuses list. They are kept if the agent loses track of them."""
    assigned_uids: Collection[str] = ()
    """The pods that have, or have had, devices on the node."""
    replicas: int = 0
    """How many replicas the resource has, healthy or not."""
    plugin_is_offering: bool = True
    """False while the plugin offers nothing at all, as during a restart."""
    was_just_beaten: bool = False
    """Whether a pod has got a cordoned device a moment ago."""
    obstacle: str | None = None
    """Why no device can be taken at present. Those that are blocked already stay so."""


class Plan(NamedTuple):
    barrier: str | None = None
    """The name of the barrier that is to stand."""
    blockers_to_create: int = 0
    to_delete: Sequence[BlockingPod] = ()
    test_pod: BlockingPod | None = None
    """The pod that a device is being handed over to."""
    lifts_gate: bool = False
    """Whether the gate of `test_pod` is to be lifted."""
    holds_up_node: bool = False
    """Whether the plan keeps good devices from pods until it succeeds. That must not last."""


class Standing:
    """Joins the agent's report with the operator's pods. The pods are more recent, so they decide."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.kept: dict[str, BlockingPod] = {}
        """By UID, the blockers that hold a cordoned device."""
        self.fillers: list[BlockingPod] = []
        self.arriving: list[BlockingPod] = []
        """The blockers of which the agent has yet to tell what they have got."""
        self.failed: list[BlockingPod] = []
        self.costly: list[BlockingPod] = []
        """The blockers whose device is no longer offered. The scheduler counts each against the good devices."""
        self._holds = {hold.pod_uid: hold for hold in scene.report.blockers}
        self._pods = {pod.uid: pod for pod in scene.pods}
        self._cordoned_ids: set[str] = set().union(*scene.device_ids_by_cordon.values())
        for pod in scene.pods:
            if pod.role is Role.BLOCKER:
                self._sort_blocker(pod)

    def _sort_blocker(self, pod: BlockingPod) -> None:
        hold = self._holds.get(pod.uid)
        if pod.ended:
            self.failed.append(pod)
        elif pod.ending:
            return
        elif hold is None and pod.name not in self.scene.confirmed_blockers:
            self.arriving.append(pod)
        elif hold and hold.device not in self._cordoned_ids:
            self.fillers.append(pod)
        elif hold and not hold.offered and self.scene.plugin_is_offering:
            self.costly.append(pod)
        else:
            self.kept[pod.uid] = pod

    @cached_property
    def replicas(self) -> list[CordonedId]:
        """The cordoned replicas that the plugin offers."""
        return [replica for replica in self.scene.report.cordoned if replica.device in self._cordoned_ids]

    def is_free(self, replica: CordonedId) -> bool:
        if replica.holder_uid is None:
            return True
        holder = self._pods.get(replica.holder_uid)
        return holder.ended if holder else replica.holder_uid in self._holds

    def is_held_by_user(self, replica: CordonedId) -> bool:
        return not self.is_free(replica) and replica.holder_uid not in self._pods

    def is_secured(self, replica: CordonedId) -> bool:
        """Whether a blocker or a test pod holds the replica, and is not about to release it."""
        holder = self._pods.get(replica.holder_uid or "")
        return holder is not None and not (holder.ending or holder.ended)

    def count_free_others(self) -> int:
        """Counts the free replicas of good devices, including those of fillers that the agent still reports."""
        count = self.scene.report.free_others
        for hold in self._holds.values():
            pod = self._pods.get(hold.pod_uid)
            if hold.offered and hold.device not in self._cordoned_ids and (pod is None or pod.ended):
                count += 1
        return count

    def list_blockers_of(self, device_ids: Collection[str]) -> list[BlockingPod]:
        blockers = []
        for uid, pod in sorted(self.kept.items()):
            if uid in self._holds and self._holds[uid].device in device_ids:
                blockers.append(pod)
        return blockers

    def is_out_of_reach(self, row: Device) -> bool:
        """Whether the plugin does not offer the device, and blockers do not hold it from before."""
        if any(replica.device == row.id for replica in self.replicas):
            return False
        return len(self.list_blockers_of([row.id])) < (row.replicas or 1)

    @cached_property
    def test_pod(self) -> BlockingPod | None:
        """The test pod that is to get its device next. A gated one waits until its device is blocked."""
        tests = [pod for pod in self.scene.pods if pod.role is Role.TEST and not (pod.ending or pod.ended)]
        for pod in sorted(tests, key=lambda pod: (pod.gated, pod.name)):
            device_ids = self.get_device_ids_of(pod)
            if not device_ids or pod.uid in self.scene.assigned_uids:
                continue
            if not pod.gated or (self.list_blockers_of(device_ids) and self.scene.plugin_is_offering):
                return pod
        return None

    def get_device_ids_of(self, test_pod: BlockingPod) -> Collection[str]:
        return self.scene.device_ids_by_cordon.get(test_pod.cordon_uid or "", ())

    @cached_property
    def obstacle(self) -> str | None:
        resource = self.scene.report.resource
        if self.scene.report.placeholders:
            return f"the IDs of {resource} do not decide which device a pod gets, so no pod can hold this one"
        if len(self.replicas) > MAX_BLOCKERS:
            return f"{len(self.replicas)} replicas of {resource} are cordoned here, and the limit is {MAX_BLOCKERS}"
        return self.scene.obstacle


def plan_pods(standing: Standing) -> Plan:
    scene = standing.scene
    unneeded = [*standing.costly, *standing.failed, *standing.fillers, *standing.arriving]
    if standing.obstacle:
        return Plan(to_delete=unneeded)
    barrier = _name_barrier(standing)
    if standing.test_pod:
        return _plan_hand_over(standing, standing.test_pod, barrier)

    unsecured = [replica for replica in standing.replicas if not standing.is_secured(replica)]
    if scene.plugin_is_offering and any(standing.is_free(replica) for replica in unsecured):
        return Plan(barrier, _count_blockers_to_create(standing), standing.costly, holds_up_node=True)
    if not unsecured and not any(standing.is_out_of_reach(row) for row in scene.rows):
        return Plan(to_delete=unneeded)

    is_about_to_be_free = not all(standing.is_held_by_user(replica) for replica in unsecured)
    has_room = scene.plugin_is_offering and (standing.count_free_others() or standing.fillers)
    if is_about_to_be_free or (unsecured and scene.was_just_beaten) or not has_room:
        return Plan(barrier, to_delete=unneeded)
    return Plan(to_delete=unneeded)


def _plan_hand_over(standing: Standing, test_pod: BlockingPod, barrier: str) -> Plan:
    """Makes one replica of the test pod's device the only free one, and then lets the pod be scheduled."""
    plan = Plan(barrier, to_delete=standing.costly, test_pod=test_pod, holds_up_node=True)
    device_ids = standing.get_device_ids_of(test_pod)
    free_replicas = [replica for replica in standing.replicas if standing.is_free(replica)]
    to_release = [*standing.costly, *standing.list_blockers_of(device_ids)[:1]]
    if test_pod.gated:
        if free_replicas or standing.count_free_others():
            return plan._replace(blockers_to_create=_count_blockers_to_create(standing))
        # A blocker that is still on its way would compete with the test pod.
        return plan._replace(to_delete=[*standing.arriving, *to_release], lifts_gate=True)
    if test_pod.bound or any(replica.device in device_ids for replica in free_replicas):
        return plan
    return plan._replace(to_delete=to_release)  # The operator was restarted between the two writes.


def _count_blockers_to_create(standing: Standing) -> int:
    free_count = standing.count_free_others() + sum(map(standing.is_free, standing.replicas))
    wanted = min(free_count, _MAX_ARRIVING) - len(standing.arriving)
    # The failed ones stay until the attempt is over, so that a kubelet which fails every pod causes no endless loop.
    allowed = 2 * standing.scene.replicas - len(standing.failed) - len(standing.arriving)
    return max(0, min(wanted, allowed))


def _name_barrier(standing: Standing) -> str:
    """The name changes with the holders, because a scheduler that has restarted heeds only a new barrier."""
    scene = standing.scene
    holder_uids = [replica.holder_uid for replica in standing.replicas if standing.is_held_by_user(replica)]
    identity = f"{scene.node}/{scene.report.resource}/{scene.replicas}/{holder_uids}"
    return names.build_hashed_name("devledger-barrier", identity)


def judge_device(standing: Standing, row: Device) -> Verdict:
    resource = standing.scene.report.resource
    replicas = [replica for replica in standing.replicas if replica.device == row.id]
    unsecured = [replica for replica in replicas if not standing.is_secured(replica)]
    test_pod = standing.test_pod
    if test_pod and not test_pod.gated and not standing.obstacle and row.id in standing.get_device_ids_of(test_pod):
        unsecured = [replica for replica in unsecured if not standing.is_free(replica)]  # The barrier keeps it.

    in_force = Verdict(
        enforced_by=EnforcedBy.BLOCKER_POD,
        blockers=tuple(pod.name for pod in standing.list_blockers_of([row.id])),
        test_pod_uids=frozenset(pod.uid for pod in standing.scene.pods if pod.role is Role.TEST),
    )
    if not unsecured and not standing.is_out_of_reach(row):
        return in_force
    if standing.obstacle:
        message = (
            f"{standing.obstacle}; the plugin can still give it to a pod, so exclude it in that plugin, "
            f"let devledger serve the resource, or run `kubectl cordon {standing.scene.node}`"
        )
        return in_force._replace(phase=CordonPhase.NOT_ENFORCED, message=message)

    pending = in_force._replace(phase=CordonPhase.PENDING)
    if not replicas:
        message = f"the plugin of {resource} does not offer it at present; a blocker pod takes it as soon as it does"
        return pending._replace(message=message, waiting_for=WaitingFor.PLUGIN)
    if all(standing.is_held_by_user(replica) for replica in unsecured):
        message = "a blocker pod takes it as soon as no other pod holds it"
        return pending._replace(message=message, waiting_for=WaitingFor.HOLDER)
    return pending._replace(message="a blocker pod is taking it")
