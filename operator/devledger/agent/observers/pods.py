"""The node's pods that ask for devices. It is the store of their watch."""

from collections.abc import Collection

from devledger.agent.observers.inbox import Inbox
from devledger.agent.observers.jobs import JobObserver
from devledger.api.core import DISRUPTION_TARGET, KUEUE_TERMINATION_TARGET, Pod
from devledger.api.model import Json
from devledger.api.names import PINNED_LABEL
from devledger.kubelet.allocation import is_static
from devledger.ledger.observations import PodDeleted
from devledger.placement.pins import ORDINAL_KEYS

_MIRROR_OF = "kubernetes.io/config.mirror"
_LAST_APPLIED = "last-applied-configuration"


class Pods:
    def __init__(self, inbox: Inbox, jobs: JobObserver, copied_labels: Collection[str]) -> None:
        self.by_uid: dict[str, Pod] = {}
        self.mirrors: dict[str, str] = {}
        """For a static pod, from the kubelet's UID to the API server's."""
        self._uids: dict[str, str] = {}
        self._inbox = inbox
        self._jobs = jobs
        self._labels = PINNED_LABEL, *ORDINAL_KEYS, *copied_labels

    def _slim(self, obj: Json) -> Pod:
        pod = Pod.model_validate(obj)
        known = self.by_uid.get(pod.uid)
        if known and known.ended:  # A deletion from now on is not what ended it.
            pod = pod.replace(deleted_at=known.deleted_at, grace_seconds=known.grace_seconds)
        if known and pod.deleted_at:
            # The containers are about to be killed, after which their statuses no longer tell which had crashed.
            statuses = known.statuses_before_deletion if known.deleted_at else known.all_statuses
            pod = pod.replace(statuses_before_deletion=statuses)
        return pod.replace(
            annotations={key: it for key, it in pod.annotations.items() if not key.endswith(_LAST_APPLIED)},
            labels={key: pod.labels[key] for key in self._labels if key in pod.labels},
            conditions=[each for each in pod.conditions if each.type in (DISRUPTION_TARGET, KUEUE_TERMINATION_TARGET)],
            tolerations=[],
            resource_version="",
        )

    def put(self, key: str, obj: Json) -> None:
        if self._uids.get(key, obj["metadata"]["uid"]) != obj["metadata"]["uid"]:
            self.drop(key, None)
        pod = self._slim(obj)
        if (pod.claims or pod.extended_claim or pod.resources) and pod != self.by_uid.get(pod.uid):
            self._uids[key] = pod.uid
            self.by_uid[pod.uid] = pod
            if is_static(known_as := pod.annotations.get(_MIRROR_OF, pod.uid)):
                self.mirrors[known_as] = pod.uid
            self._jobs.see_pod(pod, gone=False)
            self._inbox.touch()

    def drop(self, key: str, last: Json | None) -> None:
        if uid := self._uids.pop(key, None):
            pod = self._slim(last) if last else self.by_uid[uid]
            del self.by_uid[uid]
            self.mirrors.pop(pod.annotations.get(_MIRROR_OF, ""), None)
            self._jobs.see_pod(pod, gone=True)
            self._inbox.tell(PodDeleted(pod))

    def keys(self) -> Collection[str]:
        return self._uids.keys()
