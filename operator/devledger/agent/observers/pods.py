"""Tracks the node's pods that ask for devices, or ask KAI Scheduler for a share of one.

Each pod is cut down to what the ledger reads. That saves memory, and an update to any other field causes no step. Of
the other pods only an entry in `AllPods` is kept.
"""

from collections.abc import Collection

from devledger.agent.observers import aliases
from devledger.agent.observers.all_pods import MIRROR_ANNOTATION, AllPods
from devledger.agent.observers.inbox import Inbox
from devledger.agent.observers.jobs import JobObserver
from devledger.api import kai
from devledger.api.core import DISRUPTION_TARGET, KUEUE_TERMINATION_TARGET, Owner, Pod
from devledger.api.model import Json
from devledger.api.names import PINNED_LABEL, RETEST_ANNOTATION, RETEST_OWNER_KIND, is_retest_owner
from devledger.history.outcomes import PREEMPTION_TARGET
from devledger.kubelet.allocation import is_static
from devledger.ledger.holds import BLOCKER_OWNER
from devledger.ledger.observations import PodDeleted
from devledger.placement.pins import ORDINAL_KEYS

_LAST_APPLIED_SUFFIX = "last-applied-configuration"
_KEPT_CONDITIONS = (DISRUPTION_TARGET, KUEUE_TERMINATION_TARGET, PREEMPTION_TARGET)


class PodObserver:
    """The `Store` of the watch on the node's pods."""

    def __init__(
        self, inbox: Inbox, jobs: JobObserver, copied_labels: Collection[str], kai_namespace: str, own_namespace: str
    ) -> None:
        self.by_uid: dict[str, Pod] = {}
        self.mirrors: dict[str, str] = {}
        """Maps the kubelet's UID of a static pod to the UID of its mirror pod in the API server."""
        self.all_pods = AllPods()
        self._uid_by_key: dict[str, str] = {}
        self._inbox = inbox
        self._jobs = jobs
        self._kept_labels = (PINNED_LABEL, *ORDINAL_KEYS, *copied_labels)
        self._kai_namespace = kai_namespace
        self._own_namespace = own_namespace

    def _parse_pod(self, obj: Json) -> Pod:
        pod = self._vet_owner(aliases.resolve_in_pod(Pod.model_validate(obj)))
        previous = self.by_uid.get(pod.uid)
        if previous and previous.ended:  # A deletion after the pod's end is not what ended it.
            pod = pod.replace(deleted_at=previous.deleted_at, grace_seconds=previous.grace_seconds)
        if previous and pod.deleted_at:
            # The containers are about to be killed, after which their statuses no longer tell which had crashed.
            statuses = previous.statuses_before_deletion if previous.deleted_at else previous.all_statuses
            pod = pod.replace(statuses_before_deletion=statuses)
        in_kai_namespace = pod.namespace == self._kai_namespace
        if kai_role := kai.read_role(pod.labels, pod.annotations, in_reservation_namespace=in_kai_namespace):
            pod = pod.replace(kai_role=kai_role)
        annotations = {key: text for key, text in pod.annotations.items() if not key.endswith(_LAST_APPLIED_SUFFIX)}
        return pod.replace(
            annotations=annotations,
            labels={key: pod.labels[key] for key in self._kept_labels if key in pod.labels},
            conditions=[condition for condition in pod.conditions if condition.type in _KEPT_CONDITIONS],
            tolerations=[],
            resource_version="",
        )

    def _vet_owner(self, pod: Pod) -> Pod:
        """A hold's owner marks blockers and tests, which are free and get cordoned devices.

        A tenant can write any owner or annotation, so only a pod of devledger's own namespace can be either.
        """
        if pod.namespace != self._own_namespace:
            owner = str(pod.controller)
            return pod.replace(owners=[]) if owner == BLOCKER_OWNER or is_retest_owner(owner) else pod
        if cordon_name := pod.annotations.get(RETEST_ANNOTATION):
            return pod.replace(owners=[Owner(kind=RETEST_OWNER_KIND, name=cordon_name, controller=True)])
        return pod

    def put(self, key: str, obj: Json) -> None:
        previous_uid = self._uid_by_key.get(key)
        if previous_uid is not None and previous_uid != obj["metadata"]["uid"]:
            self.drop(key, None)  # The pod was replaced by one of the same name.

        pod = self._parse_pod(obj)
        self.all_pods.put(key, obj)
        asks_for_devices = pod.claims or pod.extended_claim or pod.resources or pod.kai_role
        previous = self.by_uid.get(pod.uid)
        # A pod that loses KAI's annotations still has its GPU. After a restart only its scheduler's name tells of that.
        may_have_share = previous or pod.scheduler_name == kai.SCHEDULER_NAME
        if not (asks_for_devices or may_have_share) or pod == previous:
            return
        self._uid_by_key[key] = pod.uid
        self.by_uid[pod.uid] = pod
        kubelet_uid = pod.annotations.get(MIRROR_ANNOTATION, pod.uid)
        if is_static(kubelet_uid):
            self.mirrors[kubelet_uid] = pod.uid
        self._jobs.see_pod(pod, gone=False)
        self._inbox.wake_loop()

    def drop(self, key: str, last: Json | None) -> None:
        self.all_pods.drop(key)
        uid = self._uid_by_key.pop(key, None)
        if not uid:
            return
        pod = self._parse_pod(last) if last else self.by_uid[uid]
        del self.by_uid[uid]
        self.mirrors.pop(pod.annotations.get(MIRROR_ANNOTATION, ""), None)
        self._jobs.see_pod(pod, gone=True)
        self._inbox.tell(PodDeleted(pod))

    def keys(self) -> Collection[str]:
        return self.all_pods.by_key.keys()
