"""Creates the ResourceClaim that a pinned pod names. The pod owns its claim, so the claim is deleted with the pod.

A claim's spec cannot be changed. One that is outdated is deleted and created again, unless the scheduler has already
begun to allocate it.
"""

from collections.abc import Container, Mapping
from typing import NamedTuple

import orjson

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.errors import BadRequestError, ForbiddenError, InvalidError, NotFoundError
from devledger.cluster.kinds import CLAIMS
from devledger.controller.device_classes import MANAGED_BY_LABEL, fetch_class_names, list_class_names
from devledger.controller.pins import queues
from devledger.devices import dra
from devledger.placement.claims import Claim
from devledger.runtime.clock import Clock

_SPEC_HASH_ANNOTATION = f"{names.GROUP}/terms"
"""Holds a hash of the spec as it was sent. The stored spec cannot be compared, because the API server fills in
defaults, and drops the fields whose feature gates are off. Existing claims carry this key, so it must not change."""


class _CheckedClaim(NamedTuple):
    """What the writer last found or made for one pod."""

    spec_hash: str
    depends_on_decision: bool
    """Which claim the pod needs depends on where placement sends it."""
    checked_at: float


class ClaimWriter:
    """Writes the claims of waiting pods.

    It does not watch claims. Instead, it reads the claim of a pod that still waits again after `recheck_seconds`.
    """

    def __init__(self, client: Client, recheck_seconds: float, clock: Clock | None = None) -> None:
        self.refusals: dict[str, str] = {}
        """By pod UID, why the API server has refused the pod's claim."""
        self._client = client
        self._recheck_seconds = recheck_seconds
        self._clock = clock or Clock()
        self._checked: dict[str, _CheckedClaim] = {}

    def expire(self, waiting_uids: Container[str]) -> None:
        """Forgets the pods that no longer wait, and the claims that are due to be read again."""
        cutoff = self._clock.monotonic() - self._recheck_seconds
        for uid, checked in list(self._checked.items()):
            if uid not in waiting_uids or checked.checked_at <= cutoff:
                del self._checked[uid]
        self.refusals = {uid: refusal for uid, refusal in self.refusals.items() if uid in waiting_uids}

    def list_recently_checked(self) -> dict[str, bool]:
        """Returns the UIDs of the pods whose claim was checked lately, each with whether it depends on the decision."""
        return {uid: checked.depends_on_decision for uid, checked in self._checked.items()}

    async def ensure(self, pod: Pod, claim: Claim | None) -> None:
        """Makes the pod's stored claim equal to `claim`, and raises `ApiError` if a request fails.

        None means that no claim can be built at present. An earlier claim is then left in place, because it still
        keeps the pin.
        """
        if claim is None:
            self._checked[pod.uid] = _CheckedClaim("", depends_on_decision=True, checked_at=self._clock.monotonic())
            self.refusals.pop(pod.uid, None)
            return

        spec_hash = names.build_hashed_name("", orjson.dumps(claim.devices, option=orjson.OPT_SORT_KEYS).decode())
        checked = self._checked.get(pod.uid)
        if checked and checked.spec_hash == spec_hash:
            return
        self._checked.pop(pod.uid, None)
        try:
            class_names = await fetch_class_names(self._client, pod.claimed)
            is_up_to_date = await self._write(pod, _build_claim_object(pod, claim, spec_hash, class_names), spec_hash)
        except (BadRequestError, ForbiddenError, NotFoundError, InvalidError) as error:
            self.refusals[pod.uid] = f"its claim cannot be made: {error}"
            raise
        if is_up_to_date:
            self._checked[pod.uid] = _CheckedClaim(spec_hash, claim.names_devices, self._clock.monotonic())
        self.refusals.pop(pod.uid, None)

    async def _write(self, pod: Pod, claim_object: Json, spec_hash: str) -> bool:
        """Creates or replaces the claim, and returns whether the stored claim is up to date.

        It is not if the scheduler has begun to allocate an outdated claim. The scheduler may yet deallocate that one.
        """
        name = claim_object["metadata"]["name"]
        stored = await self._client.get(CLAIMS, name, pod.namespace)
        if stored:
            metadata = stored["metadata"]
            if not any(owner["uid"] == pod.uid for owner in metadata.get("ownerReferences", ())):
                raise ForbiddenError(f"another claim has the name {name}; create the pod again")
            has_same_hash = metadata.get("annotations", {}).get(_SPEC_HASH_ANNOTATION) == spec_hash
            if has_same_hash and list_class_names(stored) == list_class_names(claim_object):
                return True
            if metadata.get("finalizers") or stored.get("status", {}).get("allocation"):
                return False
            await self._client.delete(CLAIMS, name, pod.namespace, {"resourceVersion": metadata["resourceVersion"]})
        await self._client.create(CLAIMS, claim_object, pod.namespace)
        return True


def _build_claim_object(pod: Pod, claim: Claim, spec_hash: str, class_names: Mapping[str, str]) -> Json:
    """`class_names` has the class of each resource. Placement does not know those, and writes the short names."""
    # Somebody else may own a DeviceClass of the same name, and it may select anything. So each request repeats the
    # selector of devledger's own class.
    resource_by_short_name = {dra.class_name(resource): resource for resource in pod.claimed}
    requests = []
    for request in claim.devices["requests"]:
        exactly = request["exactly"]
        resource = resource_by_short_name[exactly["deviceClassName"]]
        selectors = [{"cel": {"expression": dra.class_selector(resource)}}, *exactly["selectors"]]
        exactly = exactly | {"deviceClassName": class_names[resource], "selectors": selectors}
        requests.append(request | {"exactly": exactly})

    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid, "controller": True}
    metadata = {
        "name": pod.pin_claim,
        "labels": MANAGED_BY_LABEL | queues.build_claim_labels(pod),
        "annotations": {_SPEC_HASH_ANNOTATION: spec_hash},
        "ownerReferences": [owner],
    }
    return {"metadata": metadata, "spec": {"devices": claim.devices | {"requests": requests}}}
