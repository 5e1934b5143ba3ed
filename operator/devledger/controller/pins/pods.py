"""Caches the pods that the pin scheduler has to know of: the pinned pods that have not started."""

import asyncio
from collections.abc import Collection

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.kinds import PODS
from devledger.cluster.watch import Watch, key_of, version_of
from devledger.controller.pins import neighbours
from devledger.controller.pins.node_capacity import Amounts, compute_pod_requests

_PENDING_SELECTOR = "status.phase=Pending"
"""To a watch with this selector, a pod that starts looks deleted."""


class PinnedPods:
    """The pinned pods that are Pending.

    This is the `Store` of its own `watch`, which the owner of the object must run. A key is `NAMESPACE/NAME`.
    """

    def __init__(self, client: Client, idle_timeout: float) -> None:
        self.by_uid: dict[str, Pod] = {}
        self.requests_by_uid: dict[str, Amounts] = {}
        """The CPU and memory that each pod requests, which the `Pod` model leaves out."""
        self.manifests_by_uid: dict[str, Json] = {}
        """The entire object, for each pod that has rules about its neighbours."""
        self.round_due = asyncio.Event()
        """Set when something has changed that may affect where the pods go."""
        self.watch = Watch(
            client, PODS, self, idle_timeout=idle_timeout, fields=_PENDING_SELECTOR, labels=names.PINNED_LABEL
        )
        self._client = client
        self._uids_by_key: dict[str, str] = {}
        self._first_versions: dict[str, int] = {}
        """By UID, the resourceVersion at which each pod was first seen."""
        self._stale_uids: set[str] = set()
        """The pods that are to be read from the API server again."""

    def notify_change(self) -> None:
        """Reports a change elsewhere in the cluster. It makes a round due only if a pod is waiting."""
        if self.by_uid:
            self.round_due.set()

    def put(self, key: str, obj: Json) -> None:
        cached = self.by_uid.get(self._uids_by_key.get(key, ""))
        if cached is None or int(cached.resource_version) < version_of(obj):
            self._replace(key, obj)
        elif int(cached.resource_version) > version_of(obj):
            # Either the watch lags behind a write, or the API server was restored from a backup. Only a read can tell.
            self._stale_uids.add(cached.uid)
            self.round_due.set()

    def drop(self, key: str, last: Json | None) -> None:
        if last is None or last["metadata"]["uid"] == self._uids_by_key.get(key):
            self._replace(key, None)

    def keys(self) -> Collection[str]:
        return self._uids_by_key.keys()

    def record_write(self, response: Json) -> None:
        """Stores the API server's response to a write, unless the watch has seen the pod start or go meanwhile."""
        if response["metadata"]["uid"] in self.by_uid:
            self.put(key_of(response), response)

    def list_in_queue_order(self) -> list[Pod]:
        """Returns the pods by priority, then oldest first.

        A creation time has only whole seconds, so within one second the order in which they were seen decides.
        """
        pods = self.by_uid.values()
        return sorted(pods, key=lambda pod: (-pod.priority, pod.created_at, self._first_versions[pod.uid]))

    async def reread(self, pod: Pod) -> None:
        """Reads the pod from the API server, and replaces or drops the cached one."""
        obj = await self._client.get(PODS, pod.name, pod.namespace)
        self._stale_uids.discard(pod.uid)
        if self.by_uid.get(pod.uid) is not pod:
            return  # The watch has brought news during the request.
        if obj and obj["metadata"]["uid"] != pod.uid:
            obj = None  # Another pod has taken the name.
        self._replace(f"{pod.namespace}/{pod.name}", obj)

    async def reread_stale(self) -> None:
        self._stale_uids &= self.by_uid.keys()
        stale_pods = [self.by_uid[uid] for uid in self._stale_uids]
        for pod in stale_pods:
            await self.reread(pod)

    def _replace(self, key: str, obj: Json | None) -> None:
        # Parsing comes first, so that an unreadable object leaves the cache as it was.
        pod = Pod.model_validate(obj) if obj else None

        old_uid = self._uids_by_key.pop(key, "")
        old_pod = self.by_uid.pop(old_uid, None)
        old_first_version = self._first_versions.pop(old_uid, 0)
        self.requests_by_uid.pop(old_uid, None)
        self.manifests_by_uid.pop(old_uid, None)

        if obj and pod and pod.phase == "Pending" and not pod.deleted_at:
            self.requests_by_uid[pod.uid] = compute_pod_requests(obj)
            if neighbours.has_rules(obj):
                self.manifests_by_uid[pod.uid] = obj
            self._uids_by_key[key] = pod.uid
            self.by_uid[pod.uid] = pod
            self._first_versions[pod.uid] = old_first_version if pod.uid == old_uid else int(pod.resource_version)
        if pod != old_pod:
            self.round_due.set()
