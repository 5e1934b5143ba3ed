"""The node's pods that ask for devices, as the pod watch shows them."""

from collections.abc import Callable, Collection

from devledger.api.core import Pod
from devledger.api.model import Json
from devledger.api.names import PINNED_LABEL

_MIRROR_OF = "kubernetes.io/config.mirror"


def is_static(kubelet_uid: str) -> bool:
    """The kubelet knows a static pod by a hash of its file, not by a UUID."""
    return "-" not in kubelet_uid


def _slim(obj: Json) -> Pod:
    pod = Pod.model_validate(obj)
    annotations = {
        key: value for key, value in pod.annotations.items() if not key.endswith("last-applied-configuration")
    }
    labels = {PINNED_LABEL: ""} if PINNED_LABEL in pod.labels else {}
    return pod.replace(annotations=annotations, labels=labels, conditions=[], tolerations=[], resource_version="")


class Pods:
    def __init__(self, changed: Callable[[], None]) -> None:
        self.by_uid: dict[str, Pod] = {}
        self.deleted: dict[str, Pod] = {}
        """The last state of pods that have gone since the reader last cleared it."""
        self.mirrors: dict[str, str] = {}
        """For a static pod, from the kubelet's UID to the API server's."""
        self._uids: dict[str, str] = {}
        self._changed = changed

    def put(self, key: str, obj: Json) -> None:
        if self._uids.get(key, obj["metadata"]["uid"]) != obj["metadata"]["uid"]:
            self.drop(key, None)
        pod = _slim(obj)
        if (pod.claims or pod.resources) and pod != self.by_uid.get(pod.uid):
            self._uids[key] = pod.uid
            self.by_uid[pod.uid] = pod
            if is_static(pod.annotations.get(_MIRROR_OF, pod.uid)):
                self.mirrors[pod.annotations.get(_MIRROR_OF, pod.uid)] = pod.uid
            self._changed()

    def drop(self, key: str, last: Json | None) -> None:
        if uid := self._uids.pop(key, None):
            pod = self.by_uid.pop(uid)
            self.deleted[uid] = _slim(last) if last else pod
            self.mirrors.pop(pod.annotations.get(_MIRROR_OF, ""), None)
            self._changed()

    def keys(self) -> Collection[str]:
        return self._uids.keys()

    def live(self) -> list[Pod]:
        return [pod for pod in self.by_uid.values() if not pod.ended]
