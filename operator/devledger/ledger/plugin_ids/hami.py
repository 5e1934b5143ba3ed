"""HAMi, and Volcano's vGPU plugin, which is derived from it.

Their kubelet IDs are placeholders that may name the wrong GPU, because their own scheduler chooses the device. That
scheduler writes its choice into an annotation of the pod:

    GPU-A,NVIDIA,3000,0:GPU-B,NVIDIA,3000,0:;GPU-C,NVIDIA,1000,0:;

A `;` ends the slot of one container, and a `:` ends one share of a device. A share is `uuid,type,memory,cores`.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from devledger.api.core import Container, Pod
from devledger.devices.device import HostDevice
from devledger.ledger.holds import Hold, ResolvedId
from devledger.ledger.plugin_ids import volcano
from devledger.ledger.plugin_ids.node_devices import make_unknown_device
from devledger.ledger.plugin_ids.scheme import GpuName, IdQuery, IdScheme

_NUMBERED_ID = re.compile(r".+-[0-9]{1,4}")
_GPU_PLACEHOLDER = re.compile(r"(?P<uuid>GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})-[0-9]{1,4}")
_ANNOTATION_KEY = re.compile(r"hami\.io/.+-devices-allocated")
# A MIG slice follows its GPU's UUID in brackets.
_SHARE = re.compile(r"\s*(?P<id>[^,\[\s]+)[^,]*,[^,]*(,(?P<memory>[0-9]{1,9})(,.*)?|.*)", re.DOTALL)


class HamiScheme(IdScheme):
    """HAMi gives a GPU's UUID and then the number of a replica.

    That GPU is the right one for counting replicas. It says nothing of who holds what: `resolve` answers that.
    """

    def identify(self, query: IdQuery) -> GpuName | None:
        match = _GPU_PLACEHOLDER.fullmatch(query.base_id)
        if match is None:
            return None
        return GpuName(match["uuid"], uuid=match["uuid"])


class AnnotatedShare(NamedTuple):
    """What the annotation says that a container has of one device."""

    device: str
    memory_mib: int | None = None


Slot = list[AnnotatedShare]
"""The shares of one container."""


def parse_slots(annotation: str) -> list[Slot]:
    slots = []
    for slot_text in annotation.split(";"):
        slot = []
        for share_text in slot_text.split(":"):
            if match := _SHARE.fullmatch(share_text):
                memory_mib = int(match["memory"] or 0)
                slot.append(AnnotatedShare(match["id"], memory_mib or None))
        slots.append(slot)
    return slots


def _assign_slots(annotation: str, pod: Pod, resource: str) -> dict[str, Slot]:
    """Returns each container's slot, by the container's name.

    Versions of HAMi differ in which containers get a slot, but all keep the containers' order.
    """
    slots = parse_slots(annotation)
    filled_slots = [slot for slot in slots if slot]
    for containers in (pod.all_containers, pod.containers):  # With init containers, and then without.
        requesting = [container for container in containers if resource in container.devices]
        if [container.devices[resource] for container in requesting] == [len(slot) for slot in filled_slots]:
            return _pair_in_order(requesting, filled_slots)
    # Another resource of the same vendor has slots too, so only their positions can tell.
    if not slots[-1]:
        slots.pop()  # What follows the last `;` is no slot.
    if len(slots) == len(pod.all_containers):
        return _pair_in_order(pod.all_containers, slots)
    return {}


def _pair_in_order(containers: Sequence[Container], slots: Sequence[Slot]) -> dict[str, Slot]:
    return {container.name: slot for container, slot in zip(containers, slots, strict=True)}


def _is_allocation_annotation(key: str, resource: str) -> bool:
    if resource == volcano.RESOURCE:
        return key == volcano.ANNOTATION
    return _ANNOTATION_KEY.fullmatch(key) is not None


def are_placeholders(resource: str, kubelet_ids: Iterable[str]) -> bool:
    return resource == volcano.RESOURCE or all(map(_GPU_PLACEHOLDER.fullmatch, kubelet_ids))


def _list_candidate_slots(hold: Hold, pod: Pod | None, *, has_placeholders: bool) -> Iterator[Slot]:
    """Yields the container's slot in each annotation that may describe the hold."""
    assignment = hold.assignment
    # What was concluded from the annotation stands: after a restart the pod is not listed yet, and an edit of the
    # annotation changes nothing in a container that has its GPUs.
    if hold.judged and (pod is None or has_placeholders):
        yield [AnnotatedShare(device.id, device.memory_mib) for device in assignment.devices]
    if pod is None:
        return
    for key, annotation in sorted(pod.annotations.items()):
        if _is_allocation_annotation(key, assignment.resource):
            yield _assign_slots(annotation, pod, assignment.resource).get(assignment.container, [])


def resolve(hold: Hold, pod: Pod | None, devices: Sequence[HostDevice]) -> tuple[ResolvedId, ...]:
    """Resolves a hold's placeholders from its pod's annotation. The result is empty for another plugin's hold.

    Anyone can write the annotation, so it counts only if the node has all the devices that it names.
    """
    resource, kubelet_ids = hold.assignment.resource, hold.kubelet_ids
    has_placeholders = are_placeholders(resource, kubelet_ids)
    for slot in _list_candidate_slots(hold, pod, has_placeholders=has_placeholders):
        if len(slot) != len(kubelet_ids) or not all(map(_NUMBERED_ID.fullmatch, kubelet_ids)):
            continue
        # Where several resources list a device, the row of the hold's own resource comes last and wins.
        own_resource_last = sorted(devices, key=lambda device: device.row.resource == resource)
        device_by_id = {device.row.id: device for device in own_resource_last}
        if all(share.device in device_by_id for share in slot):
            return tuple(
                ResolvedId(kubelet_id, device_by_id[share.device], memory_mib=share.memory_mib)
                for kubelet_id, share in zip(kubelet_ids, slot, strict=True)
            )

    if not has_placeholders:
        return ()
    unknown_device = make_unknown_device(resource)
    return tuple(ResolvedId(kubelet_id, unknown_device, opaque=True, unknown=True) for kubelet_id in kubelet_ids)
