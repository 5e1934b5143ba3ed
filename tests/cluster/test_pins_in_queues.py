"""Pinned pods beside Volcano, Kueue and KAI Scheduler, whose requests are replayed against a real API server."""

import pytest

from devledger.api import names
from devledger.sandbox.api import RefusedError
from tests.support import dra, queues
from tests.support.cluster import resource
from tests.support.dra import DRA_GPU, dra_resource
from tests.support.pods import SIM_GPU, pod_manifest
from tests.support.queues import KUEUE_GATE, KUEUE_PARENT, KUEUE_QUEUE, VOLCANO_OPT_IN, list_gates
from tests.support.waiting import eventually

USE = names.USE_ANNOTATION
VOLCANO = {"schedulerName": "volcano"}
KAI = {"schedulerName": "kai-scheduler"}
ON_NODE_2 = {"kubernetes.io/hostname": "node-2"}


@pytest.fixture
def queued_cluster(cluster, tmp_path):
    with queues.serving_webhooks(cluster, tmp_path):
        yield cluster


def get_pinned_cards(cluster, pod):
    cluster.wait_for_binding(pod, phase="Bound", pin="Satisfied")
    return pod.node.name, pod.cards()


def create_workload(cluster, kind, name, parent, annotations):
    """Creates a workload of one replica, with the annotation that Kueue's webhook gives its template."""
    labels = {"app": name}
    pod = pod_manifest(resources={DRA_GPU: 1}, spec={"restartPolicy": "Always"})
    metadata = {"labels": labels, "annotations": annotations | {KUEUE_PARENT: parent}}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": metadata, "spec": pod["spec"]}}
    cluster.create(resource(kind, name, "apps/v1", spec=spec))


def test_a_binding_may_repeat_a_pods_annotations_but_may_not_change_its_pin(simulated_cluster):
    cluster = simulated_cluster
    cluster.serve_cards()
    annotations = {
        USE: "node-1/SIM-3",
        "nvidia.com/nouse-gpuuuid": "SIM-0",
        "nvidia.com/use-gputype": "A100",
        "nvidia.com/numa-bind": "false",
        "hami.io/gpu-scheduler-policy": "binpack",
        "apps.kubernetes.io/pod-index": "0",
    }
    pod = cluster.run_pod(resources={SIM_GPU: 1}, annotations=annotations, spec=VOLCANO)
    eventually(lambda: not list_gates(pod.get()))

    for key in (*annotations, names.EXCLUSIVE_ANNOTATION):
        with pytest.raises(RefusedError, match="a pin cannot be added, changed or removed by binding"):
            queues.bind_as_volcano(cluster, pod, "node-1", {key: ""})
    with pytest.raises(RefusedError, match="a pin cannot be added, changed or removed by binding"):
        queues.bind(cluster, pod, "node-1", labels={names.PINNED_LABEL: "false"})
    decision = {"volcano.sh/topology-decision": "{}"}
    queues.bind_as_volcano(cluster, pod, "node-1", decision)
    cluster.wait_for_binding(pod, phase="Bound", pin="Satisfied", device_ids="SIM-3")
    assert pod.get()["metadata"]["annotations"] == annotations | decision

    unpinned = cluster.run_pod(annotations={"hami.io/gpu-scheduler-policy": "spread"}, spec=VOLCANO)
    older_path = cluster.api.path("bindings", None, cluster.namespace)
    queues.bind(cluster, unpinned, "node-2", path=older_path, annotations=unpinned.get()["metadata"]["annotations"])
    assert unpinned.node.name == "node-2"


def test_through_the_device_plugin_a_pinned_pod_passes_each_queue(queued_cluster):
    cluster = queued_cluster
    cluster.serve_cards()
    one = {SIM_GPU: 1}
    of_volcano = cluster.run_pod(resources=one, annotations={USE: "node-1/SIM-5"} | VOLCANO_OPT_IN, spec=VOLCANO)
    of_kueue = cluster.run_pod(resources=one, annotations={USE: "SIM-6"}, labels=KUEUE_QUEUE)
    of_kai = cluster.run_pod(resources=one, annotations={USE: "node-1/SIM-7"}, spec=KAI)

    queues.lift_volcano_gate(cluster, of_volcano)
    queues.bind_as_volcano(cluster, of_volcano, "node-1")
    eventually(lambda: not list_gates(of_kai.get()))
    queues.bind(cluster, of_kai, "node-1")
    assert KUEUE_GATE in cluster.wait_for_binding(of_kueue, phase="Pending", reason="SchedulingGated").status.message
    queues.admit_as_kueue(cluster, of_kueue, ON_NODE_2)

    assert get_pinned_cards(cluster, of_volcano) == ("node-1", ["SIM-5"])
    assert get_pinned_cards(cluster, of_kai) == ("node-1", ["SIM-7"])
    assert get_pinned_cards(cluster, of_kueue) == ("node-2", ["SIM-6"])
    # Kueue stops a pod whose containers differ from those of the Workload that it made from the pod.
    assert of_kueue.get()["spec"]["containers"] == of_kueue.created["spec"]["containers"]


def test_under_dra_a_pinned_pod_passes_its_queue_or_is_refused_with_the_remedy(queued_cluster):
    cluster = queued_cluster
    dra.serve(cluster, cluster.node2, dra_resource())
    one = {DRA_GPU: 1}
    remedy = "put the label kueue.x-k8s.io/queue-name on a Job or a StatefulSet"

    with pytest.raises(RefusedError, match=remedy):
        cluster.run_pod(resources=one, annotations={USE: "SIM-0"}, labels=KUEUE_QUEUE)
    create_workload(cluster, "Deployment", "web", "deployment", {USE: "SIM-0"})
    eventually(lambda: remedy in str(cluster.get("deployments", "web")["status"].get("conditions")))

    create_workload(cluster, "StatefulSet", "db", "statefulset", {USE: "SIM-1"})
    (replica,) = eventually(lambda: cluster.pods("app=db"))
    queues.admit_as_kueue(cluster, replica, ON_NODE_2)
    assert get_pinned_cards(cluster, replica) == ("node-2", ["SIM-1"])

    # Kueue admits a Job by its template, then adds the flavor's node labels to the template and resumes the Job.
    cluster.run_job("train", job={"suspend": True}, resources=one, annotations={USE: "SIM-2"})
    cluster.patch("jobs", "train", {"spec": {"suspend": False, "template": {"spec": {"nodeSelector": ON_NODE_2}}}})
    (worker,) = eventually(lambda: cluster.pods("job-name=train"))
    assert get_pinned_cards(cluster, worker) == ("node-2", ["SIM-2"])

    # The stock scheduler stands in for Volcano's, since only a scheduler can allocate the claim.
    of_volcano = cluster.run_pod(resources=one, annotations={USE: "SIM-3"} | VOLCANO_OPT_IN)
    queues.lift_volcano_gate(cluster, of_volcano)
    assert get_pinned_cards(cluster, of_volcano) == ("node-2", ["SIM-3"])

    of_kai = cluster.run_pod(resources=one, annotations={USE: "SIM-4"}, labels={"kai.scheduler/queue": "a"}, spec=KAI)
    claim_name = of_kai.created["spec"]["resourceClaims"][0]["resourceClaimName"]
    claim = eventually(lambda: cluster.get("resourceclaims", claim_name))
    assert claim["metadata"]["labels"]["kai.scheduler/queue"] == "a"


def test_a_pod_that_needs_no_steering_passes_its_queue_or_shows_to_an_autoscaler(queued_cluster):
    cluster = queued_cluster
    cluster.serve_cards()
    one = {SIM_GPU: 1}
    any_card = {names.SELECT_ANNOTATION: "model=*A100*"}
    of_volcano = cluster.run_pod(resources=one, annotations=any_card | VOLCANO_OPT_IN, spec=VOLCANO)
    # devledger's webhook edits a pod's own node affinity, and is called a second time after Kueue's.
    on_linux = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_linux]}}}
    of_kueue = cluster.run_pod(resources=one, annotations=any_card, labels=KUEUE_QUEUE, spec={"affinity": affinity})
    too_demanding = cluster.run_pod(resources=one, annotations={names.SELECT_ANNOTATION: "model=*H100*"})

    queues.lift_volcano_gate(cluster, of_volcano)
    queues.bind_as_volcano(cluster, of_volcano, "node-1")
    queues.admit_as_kueue(cluster, of_kueue, ON_NODE_2)
    assert [get_pinned_cards(cluster, pod)[0] for pod in (of_volcano, of_kueue)] == ["node-1", "node-2"]

    eventually(lambda: queues.is_seen_by_autoscalers(too_demanding.get()))
    assert queues.is_accepted_by_karpenter(too_demanding.get())
