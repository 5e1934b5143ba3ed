"""The labels and annotations with which NVIDIA's KAI Scheduler shares GPUs between pods.

A *user* asks for a part of a GPU in an annotation, and asks the kubelet for no device. KAI starts a *reservation pod*
in a namespace of its own, which gets the entire GPU from the device plugin, and gives the GPU's UUID to each user in an
environment variable. The reservation pod and its users have the same *group* in a label.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

RESERVATION_NAMESPACE = "kai-resource-reservation"
SCHEDULER_NAME = "kai-scheduler"
QUEUE_LABEL = "kai.scheduler/queue"
CONTAINER_ANNOTATION = "gpu-fraction-container-name"

_GROUP_LABEL = "runai-gpu-group"
_GROUP_LABEL_PREFIX = "runai-gpu-group/"  # A user of several GPUs has one such label for each.
_FRACTION_ANNOTATION = "gpu-fraction"
_MEMORY_ANNOTATION = "gpu-memory"
_MEBIBYTES = re.compile(r"0*[1-9][0-9]{0,8}")


class KaiRole(NamedTuple):
    """What a pod's metadata says of its part in KAI's sharing."""

    groups: tuple[str, ...]
    reserves: bool = False
    """Whether it is a reservation pod."""
    fraction: float | None = None
    memory_mib: int | None = None
    """A user has either this or `fraction`, of each of its GPUs."""

    @property
    def is_user(self) -> bool:
        return bool(self.groups and (self.fraction or self.memory_mib))


def asks_for_share(annotations: Mapping[str, str]) -> bool:
    return _FRACTION_ANNOTATION in annotations or _MEMORY_ANNOTATION in annotations


def read_role(
    labels: Mapping[str, str], annotations: Mapping[str, str], *, in_reservation_namespace: bool
) -> KaiRole | None:
    """Returns None for a pod that neither reserves a GPU nor asks for a share of one."""
    if in_reservation_namespace and _GROUP_LABEL in labels:
        return KaiRole((labels[_GROUP_LABEL],), reserves=True)
    if not asks_for_share(annotations):
        return None

    groups = set()
    for key, group in labels.items():
        if key == _GROUP_LABEL or key.startswith(_GROUP_LABEL_PREFIX):
            groups.add(group)
    role = KaiRole(tuple(sorted(groups)))
    if fraction := _parse_fraction(annotations.get(_FRACTION_ANNOTATION, "")):
        return role._replace(fraction=fraction)
    memory = annotations.get(_MEMORY_ANNOTATION, "")
    if _MEBIBYTES.fullmatch(memory):
        return role._replace(memory_mib=int(memory.lstrip("0")))
    return role


def _parse_fraction(text: str) -> float | None:
    try:
        fraction = float(text)
    except ValueError:
        return None
    return fraction if 0 < fraction <= 1 else None
