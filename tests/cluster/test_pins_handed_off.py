"""A pin that needs no steering takes nothing away: the pod fares as the same pod does without it."""

from datetime import timedelta

import pytest

from devledger.api import names
from devledger.api.model import now
from tests.support import dra
from tests.support.pods import SIM_GPU
from tests.support.serving import METHODS, create_priority, serve_models
from tests.support.waiting import eventually

HOSTNAME = "kubernetes.io/hostname"
ANY_CARD = {names.SELECT_ANNOTATION: "model=*H100*|*A100*"}
ONLY_H100 = {names.SELECT_ANNOTATION: "model=*H100*"}
QUICK_END = {"terminationGracePeriodSeconds": 1}
SCHEDULER_BACKOFF = timedelta(seconds=2)  # After a second attempt. It is 1 s after the first.


def prefer(node):
    preference = {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [node.name]}]}
    terms = [{"weight": 100, "preference": preference}]
    return {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}}


def is_unschedulable(pod):
    return any(condition.get("reason") == "Unschedulable" for condition in pod.status.get("conditions", ()))


def remove(*pods):
    for pod in pods:
        pod.delete(wait=False)
    eventually(lambda: not any(pod.get() for pod in pods))


class Plain:
    """Creates pods that ask for one card, with or without a pin."""

    def __init__(self, cluster, method, resource_name):
        self._cluster = cluster
        self._limit = {resource_name: 1}
        # The kubelet of node-2 takes no plain limit through DRA, so a pod without a pin has a claim of its own.
        self._claims = dra.template(cluster, dra.request()) if method == "DRA" else None

    def run(self, pin=None, spec=None, **manifest):
        spec = QUICK_END | (spec or {})
        if self._claims and not pin:
            return self._cluster.run_pod(claims=self._claims, spec=spec, **manifest)
        return self._cluster.run_pod(resources=self._limit, annotations=pin, spec=spec, **manifest)


@pytest.mark.parametrize("method", METHODS)
def test_preferred_affinity_and_topology_spread_choose_the_same_nodes_with_and_without_a_pin(cluster, method):
    serve_models(cluster, cluster.node1, method, *["A100"] * 8)
    pods = Plain(cluster, method, serve_models(cluster, cluster.node2, method, *["H100"] * 8))
    pods.run(on=cluster.node1).wait_for("Running")  # The fullest node is now the one that is not preferred.

    def list_nodes(pin, group):
        preferring = pods.run(pin, prefer(cluster.node2)).node.name
        selector = {"matchLabels": {"group": group}}
        spread = {
            "maxSkew": 1,
            "topologyKey": HOSTNAME,
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": selector,
        }
        spec = prefer(cluster.node1) | {"topologySpreadConstraints": [spread]}
        spreading = [pods.run(pin, spec, labels={"group": group}) for _ in range(4)]
        return preferring, sorted(pod.node.name for pod in spreading)

    expected = ("node-2", ["node-1", "node-1", "node-2", "node-2"])
    assert list_nodes(None, "plain") == list_nodes(ANY_CARD, "pinned") == expected


@pytest.mark.parametrize("method", ["DevicePlugin", pytest.param("DRA", marks=pytest.mark.long)])
def test_priority_and_preemption_have_the_same_effect_with_and_without_a_pin(cluster, method):
    pods = Plain(cluster, method, serve_models(cluster, cluster.node1, method, "H100"))
    patient = {value: create_priority(cluster, value, preemptionPolicy="Never") for value in (10, 20)}
    urgent = create_priority(cluster, 30)

    def observe(pin):
        # An older pod under test waits beside a pod of a higher priority that has no pin.
        holder = pods.run().wait_for("Running")
        lower = pods.run(pin, patient[10])
        eventually(lambda: is_unschedulable(lower))
        higher = pods.run(None, patient[20])
        eventually(lambda: is_unschedulable(higher))
        refused_by = now()
        reservations = cluster.inventory(cluster.node1).status.reservations
        # The scheduler passes over a pod that is still backing off, whatever its priority.
        eventually(lambda: now() > refused_by + SCHEDULER_BACKOFF)
        remove(holder)
        winner = eventually(lambda: [pod for pod in (lower, higher) if pod.phase == "Running"])[0]
        remove(higher if winner is lower else lower)

        preemptor = pods.run(pin, urgent)
        eventually(lambda: is_unschedulable(preemptor) or preemptor.phase == "Running")
        preempts = bool(preemptor.status.get("nominatedNodeName")) or preemptor.phase == "Running"
        if preempts:
            preemptor.wait_for("Running")
        was_preempted = bool(cluster.events(winner, "Preempted"))
        remove(winner, preemptor)
        # Under DRA, the scheduler may retry the two pods at different times, so there the order is not compared.
        return reservations, winner is higher or method == "DRA", preempts, was_preempted

    # The scheduler does not preempt for a claim.
    scheduler_preempts = method == "DevicePlugin"
    assert observe(None) == observe(ANY_CARD) == ([], True, scheduler_preempts, scheduler_preempts)


def test_a_pod_that_fits_no_node_is_unschedulable_and_takes_only_a_later_node_that_suits_it(cluster):
    serve_models(cluster, cluster.node1, "DevicePlugin", "A100", "A100")
    in_linux = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}]}
    own_affinity = {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": in_linux}}}
    first = cluster.run_pod(resources={SIM_GPU: 1}, annotations=ONLY_H100, spec=own_affinity)
    eventually(lambda: is_unschedulable(first))
    assert "schedulingGates" not in first.get()["spec"]
    cluster.wait_for_binding(first, phase="Pending", reason="CardTypeMismatch")

    serve_models(cluster, cluster.node2, "DevicePlugin", "T4")
    # A card that suits the pod appears among others that do not, so the pod has to be steered after all.
    serve_models(cluster, cluster.node1, "DevicePlugin", "A100", "A100", "H100")
    cluster.wait_for_binding(first, phase="Bound", pin="Satisfied")
    assert (first.node.name, first.cards()) == ("node-1", ["SIM-2"])

    remove(first)
    serve_models(cluster, cluster.node1, "DevicePlugin", "A100", "A100")
    second = cluster.run_pod(resources={SIM_GPU: 1}, annotations=ONLY_H100)
    eventually(lambda: is_unschedulable(second))
    serve_models(cluster, cluster.node2, "DevicePlugin", "H100", "H100")
    cluster.wait_for_binding(second, phase="Bound", pin="Satisfied")
    assert second.node.name == "node-2"


def test_the_scheduler_preempts_for_a_pod_that_is_pinned_to_another_plugins_node(cluster):
    name = "vendor.example/card"
    cluster.device_plugin(cluster.node1, name, ids=["A-0"])
    cluster.device_plugin(cluster.node2, name, ids=["B-0"])
    holder = cluster.run_pod(resources={name: 1}, on=cluster.node1, spec=QUICK_END)
    cluster.wait_for_binding(holder, phase="Bound")

    pin = {names.USE_ANNOTATION: "A-0"}
    pod = cluster.run_pod(resources={name: 1}, annotations=pin, spec=create_priority(cluster, 10))
    cluster.wait_for_binding(pod, phase="Bound", pin="Satisfied", device_ids="A-0")
    eventually(lambda: holder.get() is None)
