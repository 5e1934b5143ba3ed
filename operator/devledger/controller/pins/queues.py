"""Finds the pinned pods that Kueue or KAI Scheduler would never admit with a claim. This module does no I/O.

The webhook gives a pod a claim by name. Kueue admits no Workload that has such a claim, and KAI Scheduler schedules its
pod only if the claim is labelled with the pod's queue.
"""

from collections.abc import Collection

from devledger.api import kai
from devledger.api.core import Pod
from devledger.api.wording import format_short_list
from devledger.devices import dra

_KUEUE_GATE = "kueue.x-k8s.io/admission"
_KUEUE_PARENT_ANNOTATION = "kueue.x-k8s.io/pod-suspending-parent"
_PARENTS_QUEUED_BY_TEMPLATE = ("statefulset", "leaderworkerset.x-k8s.io/leaderworkerset")


def is_copied_into_kueue_workload(pod: Pod) -> bool:
    """Whether Kueue makes a Workload from this pod as it is stored, and so would see its claim.

    That is so for plain pods, pod groups and the pods of a Deployment. Any other Workload is made from its owner's
    template, which still has the plain limit. Kueue's webhook runs after devledger's, so its gate shows only when the
    API server calls devledger's webhook for the second time.
    """
    if not any(gate.name == _KUEUE_GATE for gate in pod.gates):
        return False
    return pod.annotations.get(_KUEUE_PARENT_ANNOTATION) not in _PARENTS_QUEUED_BY_TEMPLATE


def find_refusal(pod: Pod, claimed: Collection[str]) -> str | None:
    """Returns why the pod would wait in its queue for ever if it got the `claimed` resources by a claim."""
    if not claimed:
        return None
    cause = f"a pinned pod gets {format_short_list(sorted(claimed))} through a ResourceClaim"
    if is_copied_into_kueue_workload(pod):
        return (
            f"{cause}, and Kueue admits no plain pod or Deployment that names one; "
            "put the label kueue.x-k8s.io/queue-name on a Job or a StatefulSet that runs the pod, "
            "or replace the pin and the limit with a ResourceClaimTemplate"
        )
    asks_kai_for_gpu = pod.scheduler_name == kai.SCHEDULER_NAME and any(map(_is_gpu_to_kai, claimed))
    if asks_kai_for_gpu and not pod.labels.get(kai.QUEUE_LABEL):
        return (
            f"{cause}, which KAI Scheduler accepts only with the name of the pod's queue; "
            f"add the label {kai.QUEUE_LABEL} to the pod, or to its template"
        )
    return None


def build_claim_labels(pod: Pod) -> dict[str, str]:
    """Returns the labels that the pod's queue needs on the pod's claim."""
    queue = pod.labels.get(kai.QUEUE_LABEL)
    return {kai.QUEUE_LABEL: queue} if queue else {}


def _is_gpu_to_kai(resource: str) -> bool:
    """KAI Scheduler tells by the name of the DeviceClass, and checks no other claim."""
    return "gpu" in dra.class_name(resource)
