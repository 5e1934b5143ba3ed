"""The labels that say which models a Node has, where `nodeLabels` asks for them. Pure."""

import re
from collections import Counter
from collections.abc import Mapping

from devledger.api import names
from devledger.api.status import AgentStatus, Device
from devledger.devices.identity import is_gpu


def label_of(model: str) -> str:
    """`NVIDIA H100 80GB HBM3` gives `NVIDIA-H100-80GB-HBM3`."""
    name = re.sub(r"[^A-Za-z0-9._]+", "-", model).strip("-._")
    return names.MODEL_LABEL_PREFIX + (name if 0 < len(name) <= names.MAX_NAME_LENGTH else names.with_hash(name, model))


def _whichever_resource(row: Device) -> str:
    """Equal for all rows of one device."""
    return row.id if is_gpu(row) else min([f"{row.resource}={row.id}", *row.same_as])


def _is_a_part(row: Device) -> bool:
    """A partition that another plugin offers has no type."""
    return row.parent is not None and (is_gpu(row) or "computePartition" in row.attributes)


def wanted(status: AgentStatus) -> dict[str, str]:
    """Installed devices count even if unhealthy or ignored, so that a fault does not change which profiles match."""
    installed = {
        (row.model, _whichever_resource(row))
        for row in (*status.devices, *status.detected)
        if row.model and not _is_a_part(row) and not row.missing_since
    }
    return {label: str(count) for label, count in Counter(label_of(model) for model, _ in installed).items()}


def label_patch(status: AgentStatus, labels: Mapping[str, str]) -> dict[str, str | None]:
    """For a merge patch of a Node that has these labels. Nothing is taken away before the agent has reported."""
    if not status.fingerprint:
        return {}
    ours = wanted(status) if status.node_labels else {}
    gone = {label: None for label in labels if label.startswith(names.MODEL_LABEL_PREFIX) and label not in ours}
    return {**gone, **{label: count for label, count in ours.items() if labels.get(label) != count}}
