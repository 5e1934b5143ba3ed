"""HAMi's kubelet IDs are placeholders that may name the wrong card. The pod's annotation names the right one."""

import re

from devledger.agent.catalog import Catalog
from devledger.agent.holds import Hold
from devledger.agent.verdicts import Resolved
from devledger.api.core import Pod
from devledger.discovery.foreign import hami_devices

_PLACEHOLDER = re.compile(r".+-[0-9]{1,4}")


def devices_of(hold: Hold, pod: Pod | None, catalog: Catalog) -> list[Resolved]:
    """Empty for any other hold. Anyone can write the annotation, so it counts only for IDs that the node has."""
    assignment = hold.assignment
    if assignment.resource in catalog.served_resources or assignment.claim:
        return []
    if pod is None:  # Not listed yet after a restart, so what was concluded from it stands.
        chosen = [device.id for device in assignment.devices] if hold.judged else []
    elif pod.annotations:
        containers = [container.name for container in pod.all_containers]
        chosen = hami_devices(pod.annotations, containers).get(assignment.container, [])
    else:
        return []
    placeholders = hold.kubelet_ids
    if len(chosen) != len(placeholders) or not all(map(_PLACEHOLDER.fullmatch, placeholders)):
        return []
    devices = [device for each in chosen if (device := catalog.named(assignment.resource, each))]
    if len(devices) < len(chosen):
        return []
    return [Resolved(*pair) for pair in zip(placeholders, devices, strict=True)]
