"""A pin to particular devices preempts their holders of a lower priority, by the scheduler's rules."""

import json

import pytest

from devledger.api import names
from tests.support.cluster import resource
from tests.support.pods import pod_manifest
from tests.support.serving import METHODS, create_priority, serve_models
from tests.support.waiting import eventually

USE = names.USE_ANNOTATION


def is_running(pod):
    stored = pod.get()
    return bool(stored) and stored["status"]["phase"] == "Running" and "deletionTimestamp" not in stored["metadata"]


def wait_for_message(cluster, pod, text):
    __tracebackhide__ = True

    def has_text():
        status = cluster.wait_for_binding(pod, phase="Pending").status
        assert text in status.message, status.message
        return status.message

    return eventually(has_text)


@pytest.mark.parametrize("method", METHODS)
def test_a_pinned_pod_preempts_only_the_holders_of_its_cards_and_they_are_told_by_whom(cluster, method):
    name = serve_models(cluster, cluster.node1, method, "A100", "A100", "H100")
    tenant = cluster.new_namespace()
    bystander, stranger, neighbour = (
        cluster.run_pod(resources={name: 1}, annotations={USE: f"SIM-{number}"}, namespace=namespace)
        for number, namespace in enumerate((None, tenant, None))
    )
    for pod in (bystander, stranger, neighbour):
        pod.wait_for("Running")
    backlog = [cluster.run_pod(resources={name: 1}, on=cluster.node1) for _ in range(2)]

    urgent = create_priority(cluster, 1000)
    by_id = cluster.run_pod("secret-project", resources={name: 1}, annotations={USE: "SIM-1"}, spec=urgent)
    by_model = cluster.run_pod(resources={name: 1}, annotations={names.SELECT_ANNOTATION: "model=H100"}, spec=urgent)
    cluster.wait_for_binding(by_id, phase="Bound", pin="Satisfied")
    cluster.wait_for_binding(by_model, phase="Bound", pin="Satisfied")
    assert (by_id.cards(), by_model.cards()) == (["SIM-1"], ["SIM-2"])
    assert is_running(bystander)
    assert {pod.phase for pod in backlog} == {"Pending"}

    for victim, preemptor in ((stranger, by_id.uid), (neighbour, by_model.name)):
        (event,) = cluster.events(victim, "Preempted")
        assert event["message"].startswith(f"Preempted by pod {preemptor} on node node-1")

        def read_record(victim=victim):
            holds = json.loads(cluster.devledger("history", "-n", victim.namespace, "-o", "json").stdout)
            return next((hold for hold in holds if hold["podUID"] == victim.uid and "outcome" in hold), None)

        record = eventually(read_record)
        assert (record["outcome"], record["endedBy"], record["preemptedBy"]) == ("Preempted", "Cluster", preemptor)


@pytest.mark.long
@pytest.mark.parametrize("method", METHODS)
def test_a_workload_that_keeps_its_card_loses_it_to_a_higher_priority_and_gets_it_back(cluster, method):
    name = serve_models(cluster, cluster.node1, method, "A100")
    pinned = {"resources": {name: 1}, "annotations": {USE: "SIM-0"}}
    pod = pod_manifest(**pinned, labels={"app": "db"}, spec={"restartPolicy": "Always"})
    template = {key: pod[key] for key in ("metadata", "spec")}
    spec = {"selector": {"matchLabels": {"app": "db"}}, "template": template}
    cluster.create(resource("StatefulSet", "db", "apps/v1", spec=spec))
    (victim,) = eventually(cluster.pods)
    cluster.wait_for_binding(victim.wait_for("Running"), phase="Bound")

    urgent = cluster.run_pod(**pinned, spec=create_priority(cluster, 1000))
    assert urgent.cards() == ["SIM-0"]
    (successor,) = eventually(lambda: [pod for pod in cluster.pods("app=db") if pod.uid != victim.uid])
    wait_for_message(cluster, successor, f"held by {cluster.namespace}/{urgent.name}")
    urgent.delete()
    assert successor.cards() == ["SIM-0"]


@pytest.mark.parametrize("method", METHODS)
def test_nobody_is_evicted_against_a_policy_or_a_budget_or_for_a_pod_that_could_not_run(cluster, method):
    name = serve_models(cluster, cluster.node1, method, "A100", "A100")
    holders = [cluster.run_pod(resources={name: 1}, on=cluster.node1, labels={"app": "db"}) for _ in range(2)]
    for pod in holders:
        cluster.wait_for_binding(pod.wait_for("Running"), phase="Bound")
    urgent = create_priority(cluster, 1000)

    def run(count=1, limits=None, spec=urgent):
        return cluster.run_pod(resources={name: count, **(limits or {})}, annotations={USE: "SIM-0,SIM-1"}, spec=spec)

    polite = run(spec=create_priority(cluster, 2000, preemptionPolicy="Never"))
    assert "preempt" not in wait_for_message(cluster, polite, "busy on node-1")
    polite.delete()

    huge = run(limits={"cpu": 1000})
    wait_for_message(cluster, huge, "no pod is preempted: node-1 has too little cpu left")
    huge.delete()

    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "absent"}}}
    lonely = run(
        spec=urgent | {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}
    )
    wait_for_message(cluster, lonely, "no pod is preempted: node-1 does not match the pod's pod affinity")
    lonely.delete()

    # The budget would let either holder go, but the pod needs both gone.
    budget_spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "db"}}}
    cluster.create(resource("PodDisruptionBudget", "db", "policy/v1", spec=budget_spec))
    eventually(lambda: cluster.get("poddisruptionbudgets", "db")["status"]["disruptionsAllowed"] == 1)
    pair = run(count=2)
    wait_for_message(cluster, pair, "no pod is preempted: a PodDisruptionBudget forbids it")
    assert all(is_running(pod) for pod in holders)
    pair.delete()

    cluster.wait_for_binding(run(), phase="Bound", pin="Satisfied")
    assert sorted(is_running(pod) for pod in holders) == [False, True]
