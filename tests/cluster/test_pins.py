"""A pinned pod runs on an allowed device or does not run, and says why."""

import json

import pytest

from devledger.api import names
from devledger.sandbox.api import RefusedError
from tests.support.plugins import IDS_VARIABLE
from tests.support.pods import SIM_GPU, container, pod_manifest
from tests.support.waiting import consistently, eventually

ONE = {SIM_GPU: 1}
USE, AVOID, EXCLUSIVE = names.USE_ANNOTATION, names.AVOID_ANNOTATION, names.EXCLUSIVE_ANNOTATION


def gates(pod):
    return [gate["name"] for gate in pod.get()["spec"].get("schedulingGates", ())]


def reservations(cluster):
    return [each for node in cluster.nodes for each in cluster.inventory(node).status.reservations]


def test_served_devices_are_reserved_steered_and_verified(any_cluster):
    cluster = any_cluster
    cluster.serve_cards(topology="kunlun-p800")
    pins = [
        ({USE: "node-2/SIM-4, node-2/SIM-5"}, 2, "node-2", ["SIM-4", "SIM-5"]),
        ({"nvidia.com/use-gpuuuid": "node-2/SIM-1,node-2/SIM-2", AVOID: " SIM-1"}, 1, "node-2", ["SIM-2"]),
        ({AVOID: "SIM-0"}, 4, "node-1", ["SIM-4", "SIM-5", "SIM-6", "SIM-7"]),
    ]
    pods = [cluster.run_pod(resources={SIM_GPU: count}, annotations=pin) for pin, count, _, _ in pins]

    for pod, (_, _, node, cards) in zip(pods, pins, strict=True):
        cluster.wait_for_binding(pod, phase="Bound", pin="Satisfied", device_ids=",".join(cards))
        assert (pod.node.name, pod.cards()) == (node, cards)
        assert pod.created["metadata"]["labels"] == {names.PINNED_LABEL: "true"}
        assert len(cluster.events(pod, "PinSatisfied")) == 1
    eventually(lambda: not reservations(cluster))

    blank = cluster.run_pod(resources=ONE, annotations={USE: " "})
    assert "schedulingGates" not in blank.created["spec"]
    cluster.wait_for_binding(blank, phase="Bound", pin=None)
    odd = cluster.run_pod(resources={SIM_GPU: 3}, annotations={AVOID: "SIM-0"})
    cluster.wait_for_binding(odd, phase="Pending", reason="NumaNotFit")


def test_waiting_pods_start_in_turn_when_their_device_frees_or_appears(any_cluster):
    cluster, node = any_cluster, any_cluster.node1
    cluster.serve_cards(node)
    holder, first, second = (cluster.run_pod(resources=ONE, annotations={USE: "SIM-3"}) for _ in range(3))
    early = cluster.run_pod(resources=ONE, annotations={USE: "SIM-12"})
    cluster.wait_for_binding(holder, phase="Bound")
    for pod in (first, second):
        binding = cluster.wait_for_binding(pod, phase="Pending", reason="DeviceBusy")
        assert (binding.spec.node_name, binding.status.resources) == (None, SIM_GPU)
        assert "7/8 CardUuidMismatch, 1/8 DeviceBusy" in binding.status.message
    cluster.wait_for_binding(early, phase="Pending", reason="CardUuidMismatch")
    explained = cluster.devledger("explain", first.name, "-n", cluster.namespace, "-o", "json", check=False)
    assert (explained.returncode, json.loads(explained.stdout)["reason"]) == (1, "DeviceBusy")

    holder.delete()
    cluster.wait_for_binding(first, phase="Bound", device_ids="SIM-3", reason=None)
    assert first.cards() == ["SIM-3"]
    assert gates(second) == [names.SCHEDULING_GATE]
    node.add_device("/dev/sim12", 12)
    cluster.wait_for_binding(early, phase="Bound", device_ids="SIM-12")
    assert early.devices() == {"/dev/sim12": node.device_number("/dev/sim12")}


def test_a_pod_with_node_name_runs_on_its_device_or_not_at_all(any_cluster):
    cluster, node = any_cluster, any_cluster.node1
    cluster.serve_cards(node, path="/dev/sim[56]", offered=2)
    kept = cluster.run_pod(resources=ONE, node_name=node, annotations={USE: "SIM-6"})
    cluster.wait_for_binding(kept, phase="Bound", pin="Satisfied")
    assert kept.cards() == ["SIM-6"]

    refused = cluster.run_pod(resources=ONE, node_name=node, annotations={USE: "SIM-6"}).wait_for("Failed")
    cluster.wait_for_binding(refused, phase="Released", reason="WrongDevice", pin="Violated", device_ids="SIM-5")
    assert not refused.has_started()
    assert cluster.events(refused, "PinViolated")
    assert cluster.run_pod(resources=ONE).cards() == ["SIM-5"]


def test_init_containers_keep_the_pin_too(cluster):
    cluster.serve_cards(cluster.node2)
    pod = cluster.run_pod(
        init=[container("flash", ONE, "true")],
        containers=[container("main", {SIM_GPU: 2}), container("other", ONE)],
        annotations={USE: "SIM-2,SIM-5,SIM-7"},
    )

    assert sorted(pod.cards("main") + pod.cards("other")) == ["SIM-2", "SIM-5", "SIM-7"]
    assert set(pod.cards("flash")) < {"SIM-2", "SIM-5", "SIM-7"}
    cluster.wait_for_binding(pod, phase="Bound", pin="Satisfied", device_ids="SIM-2,SIM-5,SIM-7")


def test_nothing_is_reserved_until_another_gate_is_gone_and_the_pods_own_wishes_hold(cluster):
    cluster.serve_cards()
    cluster.patch("nodes", cluster.node2, {"spec": {"taints": [{"key": "lab", "effect": "NoSchedule"}]}})
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["node-1"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    wishes = {"affinity": {"nodeAffinity": required}}
    queued = {
        "schedulingGates": [{"name": "kueue.x-k8s.io/admission"}],
        "tolerations": [{"key": "lab", "operator": "Exists"}],
    }
    pod = cluster.run_pod(resources=ONE, annotations={USE: "SIM-1"}, spec=wishes | queued)
    cluster.wait_for_binding(pod, phase="Pending", reason="SchedulingGated")
    intolerant = cluster.run_pod(resources=ONE, annotations={USE: "SIM-2"}, spec=wishes)
    cluster.wait_for_binding(intolerant, phase="Pending", reason="NoEligibleNode")
    assert not reservations(cluster)

    cluster.patch("pods", pod, [{"op": "remove", "path": "/spec/schedulingGates/0"}], how="json")
    cluster.wait_for_binding(pod, phase="Bound", pin="Satisfied")
    assert (pod.node.name, pod.cards()) == ("node-2", ["SIM-1"])


def test_while_the_operator_is_down_pinned_pods_wait_and_reservations_last(cluster):
    node = cluster.node1
    cluster.serve_cards(node, path="/dev/sim[0-2]", offered=3)
    scheduler = cluster.sandbox.process("scheduler")
    scheduler.stop()
    sent = cluster.run_pod(resources=ONE, annotations={USE: "SIM-0"})
    eventually(lambda: not gates(sent))
    cluster.operator.stop(force=True)

    with pytest.raises(RefusedError, match="failed calling webhook"):
        cluster.run_pod(resources=ONE, annotations={USE: "SIM-1"})
    cluster.run_job("later", resources=ONE, annotations={USE: "SIM-2"})
    unpinned = cluster.run_pod(resources=ONE, node_name=node)
    assert unpinned.cards() == ["SIM-1"], "it is kept off the reserved card"
    cluster.operator.start()
    cluster.sandbox.wait_for_webhook()
    rival = cluster.run_pod(resources=ONE, annotations={USE: "SIM-0"})
    cluster.wait_for_binding(rival, phase="Pending", reason="DeviceBusy")
    scheduler.start()

    assert sent.cards() == ["SIM-0"]
    (later,) = eventually(lambda: cluster.pods("job-name=later"), 60)
    assert later.cards() == ["SIM-2"]


@pytest.mark.long
def test_a_reservation_is_given_up_when_its_pod_goes_or_cannot_be_scheduled(simulated_cluster):
    cluster = simulated_cluster
    cluster.serve_cards(cluster.node1)
    huge = [container("main", ONE | {"cpu": 4000})]
    deleted, stuck = (cluster.run_pod(containers=huge, annotations={USE: card}) for card in ("SIM-0", "SIM-1"))
    cluster.wait_for_binding(stuck, phase="Pending", reason="Unschedulable")
    followers = [cluster.run_pod(resources=ONE, annotations={USE: card}) for card in ("SIM-0", "SIM-1")]
    cluster.wait_for_binding(followers[0], reason="DeviceBusy")

    deleted.delete()
    assert followers[0].cards() == ["SIM-0"]
    assert followers[1].inside(timeout=45).env["SIM_VISIBLE_DEVICES"] == "SIM-1"
    assert "Insufficient cpu" in cluster.binding(stuck).status.message


def test_an_exclusive_pod_has_a_shared_device_to_itself(cluster):
    node = cluster.node1
    cluster.serve_cards(node, path="/dev/sim[01]", group={"count": 3}, allowExclusive=True, offered=6)
    sharer = cluster.run_pod(resources=ONE, annotations={USE: "SIM-0"}).wait_for("Running")
    blocked = cluster.run_pod(resources=ONE, annotations={USE: "SIM-0", EXCLUSIVE: "true"})
    cluster.wait_for_binding(blocked, phase="Pending", reason="ExclusiveDeviceAllocateConflict")
    typo = cluster.run_pod(resources=ONE, annotations={USE: "SIM-9", EXCLUSIVE: "true"})
    cluster.wait_for_binding(typo, phase="Pending", reason="CardUuidMismatch")

    alone = cluster.run_pod(resources=ONE, annotations={EXCLUSIVE: "true"})
    assert alone.cards() == ["SIM-1"]
    cluster.wait_for_allocatable(node, 4)
    others = [cluster.run_pod(resources=ONE) for _ in range(2)]
    assert [pod.cards() for pod in (sharer, *others)] == [["SIM-0"]] * 3
    alone.delete()
    cluster.wait_for_allocatable(node, 6)


def test_another_plugins_devices_are_pinned_by_node_or_not_at_all(cluster):
    name = "pinned.example/card"
    cluster.device_plugin(cluster.node1, name, ids=["a", "b"])
    cluster.device_plugin(cluster.node2, name, ids=["c", "d"])
    for node in cluster.nodes:
        cluster.wait_for_inventory(node, lambda status: any(row.resource == name for row in status.devices))
    wanted = {name: 1}

    unsteerable = cluster.run_pod(resources=wanted, annotations={USE: "a"})
    cluster.wait_for_binding(unsteerable, phase="Pending", reason="NotSteerable")
    avoiding = cluster.run_pod(resources=wanted, annotations={AVOID: "a"})
    using = cluster.run_pod(resources=wanted, annotations={USE: "c,d"})
    assert sorted(pod.env(IDS_VARIABLE) for pod in (avoiding, using)) == ["c", "d"]
    for pod in (avoiding, using):
        cluster.wait_for_binding(pod, phase="Bound", pin="Satisfied")
    # No node is left for it, and an autoscaler must see that.
    homeless = cluster.run_pod(resources=wanted, annotations={AVOID: "b"})
    cluster.wait_for_binding(homeless, phase="Pending", reason="DeviceBusy")
    eventually(lambda: [condition.get("reason") for condition in homeless.status["conditions"]] == ["Unschedulable"])
    with pytest.raises(RefusedError, match="cannot keep the pin of a pod with nodeName"):
        cluster.run_pod(resources=wanted, node_name=cluster.node1, annotations={USE: "a"})
    assert gates(unsteerable) == [names.SCHEDULING_GATE]


def test_a_pin_on_a_claim_is_refused_with_the_selector_to_write(simulated_cluster):
    with pytest.raises(RefusedError, match=r'uuid in \["GPU-\\"x"\]'):
        simulated_cluster.run_pod(claims={"gpu": {"resourceClaimName": "gpu"}}, annotations={USE: 'GPU-"x'})


def test_hamis_scheduler_gets_its_pod_at_once_and_the_result_is_verified(simulated_cluster):
    cluster, name = simulated_cluster, "hami.example/gpu"
    cluster.device_plugin(cluster.node1, name, ids=["GPU-A"])
    cluster.device_plugin(cluster.node2, name, ids=["GPU-B"])
    pin = {"nvidia.com/nouse-gpuuuid": "GPU-B"}
    pods = [
        cluster.run_pod(resources={name: 1}, annotations=pin, spec={"schedulerName": "hami-scheduler"})
        for _ in range(2)
    ]

    for pod, node in zip(pods, cluster.nodes, strict=True):
        eventually(lambda pod=pod: not gates(pod))
        assert "affinity" not in pod.get()["spec"]
        target = {"metadata": {"name": pod.name}, "target": {"kind": "Node", "name": node.name}}
        cluster.api.request("POST", cluster.api.path("pods", pod.name, pod.namespace, "binding"), target)
    cluster.wait_for_binding(pods[0], phase="Bound", pin="Satisfied")
    cluster.wait_for_binding(pods[1], phase="Degraded", pin="Violated", reason="PinViolated")
    assert len(cluster.events(pods[1], "PinViolated")) == 1


def test_the_webhooks_certificate_is_renewed_with_no_gap(simulated_cluster):
    cluster = simulated_cluster
    secret = "secrets", names.WEBHOOK_SECRET, names.DEFAULT_NAMESPACE
    expiry = "devledger_webhook_certificate_expiry_timestamp_seconds"
    cluster.operator.stop()
    cluster.delete(*secret)
    cluster.operator.restart(["--certificate-lifetime=18s"])
    cluster.operator.wait_until_ready()
    cluster.sandbox.wait_for_webhook()
    first = cluster.operator.metric(expiry)

    def admits_a_pinned_pod():
        pod = pod_manifest(resources=ONE, annotations={USE: "SIM-0"})
        made = cluster.api.request("POST", cluster.api.path("pods", None, cluster.namespace) + "?dryRun=All", pod)
        return made["spec"]["schedulingGates"]

    try:
        consistently(admits_a_pinned_pod, 17)
        assert cluster.operator.metric(expiry) > first
    finally:
        cluster.operator.stop()
        cluster.delete(*secret)
        cluster.operator.restart()
        cluster.sandbox.wait_for_webhook()
