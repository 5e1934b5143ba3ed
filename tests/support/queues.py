"""Replays what Volcano, Kueue and KAI Scheduler send to the API server, and says which pods an autoscaler acts on.

None of these programs runs in the sandbox. This module follows their sources:

    Volcano ed72c7c8   pkg/webhooks/admission/pods/mutate/mutate_pod.go, pkg/scheduler/gate/schedulinggate.go,
                       pkg/scheduler/cache/util.go and cache.go
    Kueue ff69552e     pkg/controller/jobs/pod/pod_webhook.go and pod_controller.go, pkg/podset/podset.go
    KAI 72de64fc       pkg/binder/binding/binder.go
    Karpenter 22664681 pkg/utils/pod/scheduling.go, pkg/controllers/provisioning/provisioner.go
"""

import base64
import json
from contextlib import contextmanager

from devledger.sandbox import kernel
from tests.support import certificates
from tests.support.cluster import resource
from tests.support.pods import pod_manifest
from tests.support.receiver import Receiver
from tests.support.waiting import eventually

VOLCANO_GATE = "scheduling.volcano.sh/queue-allocation-gate"
VOLCANO_OPT_IN = {VOLCANO_GATE: "true"}
"""The annotation with which a pod asks for Volcano's gate."""
KUEUE_GATE = "kueue.x-k8s.io/admission"
KUEUE_TOPOLOGY_GATE = "kueue.x-k8s.io/topology"
KUEUE_PARENT = "kueue.x-k8s.io/pod-suspending-parent"
KUEUE_QUEUE = {"kueue.x-k8s.io/queue-name": "team"}
"""The label with which a pod or a workload joins a queue of Kueue."""


def list_gates(pod_object):
    return [gate["name"] for gate in pod_object["spec"].get("schedulingGates") or ()]


def _append_gates(pod_object, *gates):
    value = [{"name": gate} for gate in (*list_gates(pod_object), *gates)]
    return [{"op": "add", "path": "/spec/schedulingGates", "value": value}]


def _mutate_as_volcano(pod_object):
    has_opted_in = VOLCANO_OPT_IN.items() <= pod_object["metadata"].get("annotations", {}).items()
    return _append_gates(pod_object, VOLCANO_GATE) if has_opted_in else []


def _mutate_as_kueue(pod_object):
    """Leaves out Kueue's finalizer, which nothing in the sandbox would remove, and its labels and role hash."""
    metadata = pod_object["metadata"]
    is_managed = KUEUE_PARENT in metadata.get("annotations", {}) or KUEUE_QUEUE.keys() & metadata.get("labels", {})
    return _append_gates(pod_object, KUEUE_GATE, KUEUE_TOPOLOGY_GATE) if is_managed else []


# The API server calls webhooks in the order of their configurations' names, so these are the real names.
_MUTATIONS = {
    "kueue-mutating-webhook-configuration": _mutate_as_kueue,
    "volcano-admission-service-pods-mutate": _mutate_as_volcano,
}


def _answer_review(request):
    review = request.json
    response = {"uid": review["request"]["uid"], "allowed": True}
    mutate = _MUTATIONS[request.path.removeprefix("/").partition("?")[0]]
    if patch := mutate(review["request"]["object"]):
        response |= {"patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(patch).encode()).decode()}
    answer = {"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}
    return 200, {"Content-Type": "application/json"}, json.dumps(answer)


@contextmanager
def serving_webhooks(cluster, folder):
    """Serves the pod webhooks of Kueue and Volcano for the test's namespace, on the sandbox's own loopback."""
    authority = certificates.issue("authority", authority=True)
    certificate = certificates.issue("queues", authority).save(folder / "tls")
    holder = cluster.sandbox.state.namespace_holder
    with kernel.enter_namespace(cluster.sandbox.process(holder).pid if holder else None, "net"):
        receiver = Receiver(certificate)
    receiver.answer = _answer_review

    with receiver:
        for name in _MUTATIONS:
            webhook = {
                "name": "pods.queues.example.com",
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "reinvocationPolicy": "Never",
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": cluster.namespace}},
                "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
                "clientConfig": {
                    "url": f"{receiver.url}/{name}",
                    "caBundle": certificates.data(authority.pem),
                },
            }
            version = "admissionregistration.k8s.io/v1"
            cluster.create(resource("MutatingWebhookConfiguration", name, version, webhooks=[webhook]))

        probe = pod_manifest(annotations=VOLCANO_OPT_IN, labels=KUEUE_QUEUE)
        dry_run = f"{cluster.api.path('pods', None, cluster.namespace)}?dryRun=All"
        eventually(lambda: {KUEUE_GATE, VOLCANO_GATE} <= set(list_gates(cluster.api.request("POST", dry_run, probe))))
        yield


def lift_volcano_gate(cluster, pod):
    """Waits as Volcano does, until its gate is the pod's only one."""
    eventually(lambda: list_gates(pod.get()) == [VOLCANO_GATE])
    patch = {"spec": {"schedulingGates": [{"name": VOLCANO_GATE, "$patch": "delete"}]}}
    cluster.patch("pods", pod, patch, how="strategic")


def admit_as_kueue(cluster, pod, node_labels):
    """Adds the node labels and tolerations of a ResourceFlavor and lifts Kueue's gates, all in one merge patch."""
    stored = pod.get()
    other_gates = [{"name": gate} for gate in list_gates(stored) if gate not in (KUEUE_GATE, KUEUE_TOPOLOGY_GATE)]
    metadata = {
        "resourceVersion": stored["metadata"]["resourceVersion"],
        "labels": {"kueue.x-k8s.io/podset": "main", "kueue.x-k8s.io/local-queue-name": "team"},
        "annotations": {"kueue.x-k8s.io/workload": f"pod-{pod.name}"},
    }
    tolerations = [*stored["spec"].get("tolerations", ()), {"key": "example.com/gpus", "operator": "Exists"}]
    spec = {"nodeSelector": node_labels, "tolerations": tolerations, "schedulingGates": other_gates or None}
    cluster.patch("pods", pod, {"metadata": metadata, "spec": spec})


def bind(cluster, pod, node, *, path=None, **metadata):
    """Binds the pod as KAI Scheduler does, unless `metadata` adds to the Binding."""
    metadata |= {"namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"kind": "Node", "name": node}}
    cluster.api.request("POST", path or cluster.api.path("pods", pod.name, pod.namespace, "binding"), binding)


def bind_as_volcano(cluster, pod, node, added_annotations=None):
    """Binds with a copy of all the pod's annotations, and those that Volcano's plugins have added."""
    bind(cluster, pod, node, annotations=pod.get()["metadata"]["annotations"] | (added_annotations or {}))


def is_seen_by_autoscalers(pod_object):
    """Whether the scheduler has found no node for the pod, and is not making room for it."""
    status = pod_object["status"]
    reasons = [entry.get("reason") for entry in status.get("conditions", ()) if entry["type"] == "PodScheduled"]
    return reasons == ["Unschedulable"] and not status.get("nominatedNodeName")


def is_accepted_by_karpenter(pod_object):
    """Whether Karpenter can launch a node for the pod's required affinity, from a NodePool without custom labels."""
    required = pod_object["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    has_term_for_new_node = False
    for term in required["nodeSelectorTerms"]:
        requirements = term.get("matchExpressions", ())
        if term.get("matchFields") or any(entry["key"] == "kubernetes.io/hostname" for entry in requirements):
            return False
        if all(entry["operator"] in ("NotIn", "DoesNotExist") for entry in requirements):
            has_term_for_new_node = True
    return has_term_for_new_node
