"""Computes the labels that say how many devices of each model a Node has. Nothing here does I/O.

A Node gets them only if its configuration sets `nodeLabels`.
"""

import re
from collections import Counter
from collections.abc import Mapping

from devledger.api import names
from devledger.api.status import AgentStatus, Device
from devledger.devices.identity import hardware_id_in_inventory, is_gpu


def build_model_label(model: str) -> str:
    """Returns the label's key for a model. That of `NVIDIA H100 80GB HBM3` ends in `NVIDIA-H100-80GB-HBM3`."""
    name = re.sub(r"[^A-Za-z0-9._]+", "-", model).strip("-._")
    if not name or len(name) > names.MAX_NAME_LENGTH:
        name = names.build_hashed_name(name, model)
    return names.MODEL_LABEL_PREFIX + name


def _is_partition(device: Device) -> bool:
    if device.parent is None:
        return False
    # An SR-IOV function has a parent too, and counts as a device of its own.
    return is_gpu(device) or "computePartition" in device.attributes


def _compute_labels(status: AgentStatus) -> dict[str, str]:
    """Counts installed devices even if unhealthy or ignored, so that a fault does not change which profiles match."""
    installed = set()
    for device in status.devices + status.detected:
        if device.model and not _is_partition(device) and not device.missing_since:
            installed.add((device.model, hardware_id_in_inventory(device)))
    counts = Counter(build_model_label(model) for model, _ in installed)
    return {label: str(count) for label, count in counts.items()}


def build_label_patch(status: AgentStatus, current_labels: Mapping[str, str]) -> dict[str, str | None]:
    """Returns the `labels` of a merge patch for the Node. No label is removed before the agent has reported."""
    if not status.fingerprint:
        return {}
    desired_labels = _compute_labels(status) if status.node_labels else {}
    patch: dict[str, str | None] = {}
    for label in current_labels:
        if label.startswith(names.MODEL_LABEL_PREFIX) and label not in desired_labels:
            patch[label] = None
    for label, count in desired_labels.items():
        if current_labels.get(label) != count:
            patch[label] = count
    return patch
