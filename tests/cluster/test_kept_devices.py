"""A pinned workload keeps its card while its pod is replaced, although a backlog of unpinned pods waits for cards."""

import json

import pytest

from devledger.api import names
from devledger.controller.pins.stand_ins import STAND_IN
from tests.support import dra
from tests.support.cluster import resource
from tests.support.pods import SIM_GPU, pod_manifest
from tests.support.waiting import consistently, eventually, until_passes

THREE_CARDS = "/dev/sim[0-2]"
BACKLOG = 4


def serve_three_cards(cluster, via):
    """Returns the name of the resource."""
    if via == "DRA":
        dra.serve(cluster, cluster.node1, dra.dra_resource(path=THREE_CARDS), ids=dra.sims(0, 1, 2))
        return dra.DRA_GPU
    cluster.serve_cards(cluster.node1, path=THREE_CARDS, offered=3)
    return SIM_GPU


class Workload:
    """A StatefulSet or a Deployment with one pod, which is pinned to `card` and ends as soon as it is told to."""

    def __init__(self, cluster, kind, gpu, card):
        self.cluster, self.card, self.name = cluster, card, kind.lower()
        labels = {"app": self.name}
        annotation = names.ORDINAL_ANNOTATION if kind == "StatefulSet" else names.USE_ANNOTATION
        pod = pod_manifest(
            resources={gpu: 1},
            annotations={annotation: card},
            labels=labels,
            command="trap exit TERM; sleep inf & wait",
            spec={"restartPolicy": "Always"},
        )
        spec = {"selector": {"matchLabels": labels}, "template": {key: pod[key] for key in ("metadata", "spec")}}
        if kind == "Deployment":
            spec["strategy"] = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
        cluster.create(resource(kind, self.name, "apps/v1", spec=spec))
        self.pod = None
        self.rollouts = 0

    def wait_for_next_pod(self):
        def find_new_pods():
            pods = self.cluster.pods(f"app={self.name}")
            return [pod for pod in pods if self.pod is None or pod.uid != self.pod.uid]

        (self.pod,) = eventually(find_new_pods)
        assert self.pod.cards() == [self.card]
        self.cluster.wait_for_inventory(
            self.cluster.node1, lambda status: self.pod.uid in [keep.pod_uid for keep in status.kept]
        )

    def restart(self, grace=None):
        self.pod.delete(grace=grace, wait=False)

    def roll_out(self):
        self.rollouts += 1
        template = {"metadata": {"annotations": {"example.com/revision": str(self.rollouts)}}}
        self.cluster.patch(f"{self.name}s", self.name, {"spec": {"template": template}})

    def scale_to_zero(self):
        self.cluster.patch(f"{self.name}s", self.name, {"spec": {"replicas": 0}})


def start_backlog(cluster, gpu, count=BACKLOG, **spec):
    return [cluster.run_pod(resources={gpu: 1}, on=cluster.node1, spec=spec) for _ in range(count)]


def list_scheduled(backlog):
    return [pod for pod in backlog if pod.get()["spec"].get("nodeName")]


def replace_pods_under_a_backlog(cluster, via, rounds):
    """Returns the workloads and the backlog."""
    gpu = serve_three_cards(cluster, via)
    workloads = [Workload(cluster, "StatefulSet", gpu, "SIM-0"), Workload(cluster, "Deployment", gpu, "SIM-1")]
    for workload in workloads:
        workload.wait_for_next_pod()
    backlog = start_backlog(cluster, gpu)

    for number in range(rounds):
        (running,) = eventually(lambda: list_scheduled(backlog))
        assert running.cards() == ["SIM-2"]
        for workload in workloads:
            if number % 2:
                workload.roll_out()
            else:
                workload.restart()
        # The node's other card changes hands at the same time.
        running.delete(grace=1, wait=False)
        backlog.remove(running)
        backlog.extend(start_backlog(cluster, gpu, 1))
        for workload in workloads:
            workload.wait_for_next_pod()
        if number % 10 == 5:
            cluster.operator.restart()
            cluster.operator.wait_until_ready()

    (running,) = eventually(lambda: list_scheduled(backlog))
    assert running.cards() == ["SIM-2"]
    assert [pod for pod in backlog if pod.phase == "Failed"] == []
    return workloads, backlog


@pytest.mark.parametrize("via", ["DevicePlugin", pytest.param("DRA", marks=pytest.mark.long)])
def test_a_workload_keeps_its_card_until_the_period_after_its_last_pod(cluster, via):
    cluster.operator.restart(["--keep-period=15s"])
    cluster.operator.wait_until_ready()
    (stateful_set, _), backlog = replace_pods_under_a_backlog(cluster, via, rounds=2)

    stateful_set.scale_to_zero()
    eventually(lambda: stateful_set.pod.get() is None)

    def shows_the_kept_card():
        (row,) = json.loads(cluster.devledger("who", "node-1/SIM-0", "-o", "json").stdout)
        assert (row["state"], row["owner"]) == ("Kept", "StatefulSet/statefulset")

    until_passes(shows_the_kept_card)
    cluster.operator.restart(["--keep-period=15s"])
    consistently(lambda: len(list_scheduled(backlog)) == 1)

    eventually(lambda: len(list_scheduled(backlog)) == 2)
    assert sorted(card for pod in list_scheduled(backlog) for card in pod.cards()) == ["SIM-0", "SIM-2"]
    assert cluster.list("pods", names.DEFAULT_NAMESPACE, labels=STAND_IN) == []


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("via", ["DevicePlugin", "DRA"])
def test_workloads_keep_their_cards_through_twenty_restarts_and_rollouts(cluster, via):
    replace_pods_under_a_backlog(cluster, via, rounds=20)


def test_a_forced_deletion_keeps_the_card_and_a_dry_run_keeps_nothing(simulated_cluster):
    cluster = simulated_cluster
    cluster.serve_cards(cluster.node1, path="/dev/sim0", offered=1)
    workload = Workload(cluster, "StatefulSet", SIM_GPU, "SIM-0")
    workload.wait_for_next_pod()
    backlog = start_backlog(cluster, SIM_GPU)

    cluster.kubectl("delete", "pod", workload.pod.name, "--dry-run=server")
    assert cluster.list("pods", names.DEFAULT_NAMESPACE, labels=STAND_IN) == []
    workload.restart(grace=0)
    workload.wait_for_next_pod()
    assert list_scheduled(backlog) == []


@pytest.mark.long
def test_a_card_that_was_lost_while_no_operator_ran_is_taken_back_from_a_lower_priority(cluster):
    cluster.serve_cards(cluster.node1, path="/dev/sim0", offered=1)
    cluster.create(resource("PriorityClass", cluster.namespace, "scheduling.k8s.io/v1", value=-1))
    workload = Workload(cluster, "StatefulSet", SIM_GPU, "SIM-0")
    workload.wait_for_next_pod()
    backlog = start_backlog(cluster, SIM_GPU, priorityClassName=cluster.namespace)

    cluster.operator.stop()
    workload.pod.delete()
    eventually(lambda: list_scheduled(backlog))
    cluster.operator.start()
    workload.wait_for_next_pod()
    assert len([pod for pod in backlog if pod.phase == "Pending"]) >= BACKLOG - 1


@pytest.mark.long
def test_under_dra_a_card_is_kept_although_its_pod_is_deleted_while_no_operator_runs(cluster):
    gpu = serve_three_cards(cluster, "DRA")
    workload = Workload(cluster, "StatefulSet", gpu, "SIM-0")
    workload.wait_for_next_pod()
    eventually(lambda: dra.published(cluster, cluster.node1)["SIM-0"].get("taints"))
    backlog = start_backlog(cluster, gpu)
    eventually(lambda: len(list_scheduled(backlog)) == 2)

    cluster.operator.stop()
    workload.pod.delete()
    consistently(lambda: len(list_scheduled(backlog)) == 2)
    cluster.operator.start()
    workload.wait_for_next_pod()


@pytest.mark.long
@pytest.mark.real_node
def test_without_device_taints_the_inventory_says_that_no_card_can_be_kept_and_a_restart_still_works(new_cluster):
    cluster = new_cluster(kind="real", nodes=1)
    gpu = serve_three_cards(cluster, "DRA")
    workload = Workload(cluster, "StatefulSet", gpu, "SIM-0")
    workload.wait_for_next_pod()
    cluster.wait_for_inventory(
        cluster.node1, lambda status: any("DRADeviceTaints" in problem.message for problem in status.problems)
    )

    workload.restart()
    workload.wait_for_next_pod()


def test_a_waiting_pod_keeps_no_other_card_idle_and_is_the_next_holder_of_its_own(simulated_cluster):
    cluster = simulated_cluster
    cluster.serve_cards(cluster.node1, path="/dev/sim[01]", offered=2)
    holder = cluster.run_pod(resources={SIM_GPU: 1})
    assert holder.cards() == ["SIM-0"]
    neighbour = cluster.run_pod(resources={SIM_GPU: 1}).wait_for("Running")
    backlog = start_backlog(cluster, SIM_GPU)
    pinned = cluster.run_pod(resources={SIM_GPU: 1}, annotations={names.USE_ANNOTATION: "SIM-0"})
    eventually(lambda: pinned.status.get("nominatedNodeName") == "node-1")

    neighbour.delete(grace=0)
    eventually(lambda: list_scheduled(backlog))
    eventually(lambda: pinned.status.get("nominatedNodeName") == "node-1")

    holder.delete(grace=0)
    assert pinned.cards() == ["SIM-0"]
    assert len(list_scheduled(backlog)) == 1
