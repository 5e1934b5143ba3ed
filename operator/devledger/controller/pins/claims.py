"""Makes the claim that a pinned pod names. The pod owns it, and so takes it along when it goes."""

import time
from collections.abc import Container
from typing import NamedTuple

import orjson

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, ForbiddenError
from devledger.cluster.kinds import CLAIMS
from devledger.controller.device_classes import MANAGED
from devledger.devices import dra
from devledger.placement.claims import Claim

_TERMS = f"{names.GROUP}/terms"
"""A hash of the spec as it was sent. The API server fills in defaults, and drops the fields of gates that are off."""


class _Made(NamedTuple):
    terms: str
    follows: bool
    """Which claim the pod needs depends on where it is sent."""
    at: float


def _body(pod: Pod, claim: Claim, terms: str) -> Json:
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid, "controller": True}
    metadata = {"name": pod.pin_claim, "labels": MANAGED, "annotations": {_TERMS: terms}, "ownerReferences": [owner]}
    # A class may be somebody else's and select anything, so each request says again whose devices it wants.
    ours = {dra.class_name(name): {"cel": {"expression": dra.class_selector(name)}} for name in pod.claimed}
    requests = [
        each | {"exactly": exactly | {"selectors": [ours[exactly["deviceClassName"]], *exactly["selectors"]]}}
        for each in claim.devices["requests"]
        if (exactly := each["exactly"])
    ]
    return {"metadata": metadata, "spec": {"devices": claim.devices | {"requests": requests}}}


class ClaimWriter:
    """It watches no claim. That of a pod which still waits is read again after `period`."""

    def __init__(self, client: Client, period: float) -> None:
        self.refusals: dict[str, str] = {}
        """By pod, why it has no claim."""
        self._client = client
        self._period = period
        self._made: dict[str, _Made] = {}

    def keep_only(self, waiting: Container[str]) -> None:
        """Forgets the other pods, and the claims that are due for another look."""
        oldest = time.monotonic() - self._period
        self._made = {uid: made for uid, made in self._made.items() if uid in waiting and made.at > oldest}
        self.refusals = {uid: why for uid, why in self.refusals.items() if uid in waiting}

    def seen_to(self) -> dict[str, bool]:
        """The pods whose claim has been seen to of late, and whether it follows where they are sent."""
        return {uid: made.follows for uid, made in self._made.items()}

    async def ensure(self, pod: Pod, claim: Claim | None) -> None:
        """With None, an earlier claim stays. It still keeps the pin."""
        if claim is None:
            self._made[pod.uid] = _Made("", follows=True, at=time.monotonic())
            self.refusals.pop(pod.uid, None)
            return
        terms = names.with_hash("", orjson.dumps(claim.devices, option=orjson.OPT_SORT_KEYS).decode())
        made = self._made.get(pod.uid)
        if made and made.terms == terms:
            return
        self._made.pop(pod.uid, None)
        try:
            if await self._write(pod, _body(pod, claim, terms)):
                self._made[pod.uid] = _Made(terms, claim.names_devices, time.monotonic())
            self.refusals.pop(pod.uid, None)
        except ApiError as error:
            if error.status in (400, 403, 404, 422):
                self.refusals[pod.uid] = f"its claim cannot be made: {error}"
            raise

    async def _write(self, pod: Pod, body: Json) -> bool:
        """False where the scheduler has begun to fill an outdated claim. It may yet give it back."""
        name = body["metadata"]["name"]
        if stored := await self._client.get(CLAIMS, name, pod.namespace):
            metadata = stored["metadata"]
            if pod.uid not in (owner["uid"] for owner in metadata.get("ownerReferences", ())):
                raise ForbiddenError(f"another claim has the name {name}; create the pod again")
            if metadata.get("annotations", {}).get(_TERMS) == body["metadata"]["annotations"][_TERMS]:
                return True
            if metadata.get("finalizers") or stored.get("status", {}).get("allocation"):
                return False
            await self._client.delete(CLAIMS, name, pod.namespace, {"resourceVersion": metadata["resourceVersion"]})
        await self._client.create(CLAIMS, body, pod.namespace)
        return True
