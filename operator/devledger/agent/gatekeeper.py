"""The last word before each start of a container that has served devices. A refused one is tried again."""

import time
from collections import Counter

from devledger.agent import verdicts
from devledger.agent.holds import Hold
from devledger.agent.picture import Picture
from devledger.agent.pods import is_static
from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.reasons import Trouble
from devledger.kubelet.plugin import RefusalError
from devledger.placement.pins import read_pin

_PATIENCE_SECONDS = 10  # The kubelet waits 30.
_STARTING_SECONDS = 30  # From leave to start until the pod's status shows the container running.

Objection = tuple[str, str]
"""A reason and a message."""


def _is_pinned(pod: Pod) -> bool:
    try:
        return read_pin(pod.annotations) is not None
    except InputError:
        return True


class Gatekeeper:
    def __init__(self, picture: Picture) -> None:
        self.refusals: Counter[str] = Counter()
        self._picture = picture
        self._let_in: dict[tuple[str, str], float] = {}

    async def admit(self, resource: str, ids: list[str]) -> None:
        picture, wanted = self._picture, tuple(sorted(ids))
        picture.records.read_checkpoint()
        picture.refresh()
        await picture.until(lambda: self._doubt(resource, wanted) is None, _PATIENCE_SECONDS)
        callers = self._callers(resource, wanted)
        objection = self._doubt(resource, wanted) or self._double(resource, wanted, callers)
        for hold in callers:
            objection = objection or hold.breach or self._displaced(hold)
        if objection:
            self.refusals[objection[0]] += 1
            raise RefusalError(f"devledger: {objection[0]}: {objection[1]}")
        now = time.monotonic()
        self._let_in = {key: at for key, at in self._let_in.items() if now - at < _STARTING_SECONDS}
        self._let_in |= {(resource, each): now for each in wanted}
        for hold in callers:
            if hold.assignment.reason == Trouble.DEVICE_MOVED:  # The new container gets the present device number.
                picture.ledger.update(hold.replace(files={}))
                picture.touch()

    def _callers(self, resource: str, ids: tuple[str, ...]) -> list[Hold]:
        """The kubelet does not say whose container it is, but only a fault gives two pods the same IDs."""
        same = [
            hold
            for hold in self._picture.ledger.live()
            if (hold.assignment.resource, hold.kubelet_ids) == (resource, ids)
        ]
        return [hold for hold in same if hold.key in self._picture.neighbours.on_record] or same

    def _doubt(self, resource: str, ids: tuple[str, ...]) -> Objection | None:
        """What keeps the agent from judging, and may pass within moments."""
        picture = self._picture
        entries = [each for each in picture.records.current() if (each.resource, each.ids) == (resource, ids)]
        unknown = any(each.key not in picture.ledger.holds and not is_static(each.pod_uid) for each in entries)
        callers = self._callers(resource, ids)
        if not entries:
            unknown = any(map(_is_pinned, picture.awaiting(resource))) or not (callers or picture.pods_current)
        if unknown or not all(hold.judged for hold in callers):
            return "PodUnknown", "the agent cannot read this pod from the API server yet, so cannot check its pin"
        for hold in callers:
            for device, other in picture.neighbours.rivals(hold):
                if not picture.neighbours.overlap(hold, other):
                    return "HandOver", f"the last holder of {device.id} has not ended yet"
        return None

    def _double(self, resource: str, ids: tuple[str, ...], callers: list[Hold]) -> Objection | None:
        """Of the pods that were given one device, only one runs at a time."""
        picture = self._picture
        for hold in callers:
            for device, other in picture.neighbours.rivals(hold):
                pod = picture.pods.by_uid.get(other.assignment.pod_uid)
                running = pod is None or any(status.running_since for status in pod.all_statuses)
                starting = time.monotonic() - self._let_in.get((resource, device.kubelet_id), -1e9) < _STARTING_SECONDS
                yields = other not in callers and other.order < hold.order
                if running or starting or yields or not picture.pods_current:
                    return Trouble.DOUBLE_ALLOCATED, f"the kubelet has given {device.id} to another pod as well"
        return None

    def _displaced(self, hold: Hold) -> Objection | None:
        """The kubelet restarts a container with the host paths of its first start, whoever has them now."""
        for kubelet_id in hold.kubelet_ids:
            device, _ = self._picture.catalog.find(hold, kubelet_id)
            if device.row.reason == Trouble.DEVICE_REMOVED:
                return Trouble.DEVICE_REMOVED, f"{device.row.id} is no longer present"
            then, now = hold.files.get(verdicts.files_key(device), {}), verdicts.files_of(device, served=True)
            given = {*hold.device_paths, *hold.mount_paths}
            # The checkpoint still tells where the agent's own record of the first start is lost.
            strange = given and given.isdisjoint((*now, *device.row.paths))
            if lost := sorted(given if strange else then.keys() - now.keys()):
                return Trouble.DEVICE_MOVED, f"{device.row.id} is no longer {lost[0]}; replace the pod to get it again"
        return None
