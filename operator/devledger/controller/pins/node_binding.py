"""Lets a scheduler repeat a pod's pin when it binds the pod to a node. This module does no I/O.

The API server copies the annotations and labels of Kubernetes' Binding to the pod, so the policy
`devledger-pins-scheduling` refuses a Binding with any part of a pin. But Volcano sends a copy of all the pod's
annotations, and a policy cannot read the pod to compare them. So the webhook first removes from the Binding those parts
of a pin that the pod already has. What is left would change the pin, and the policy refuses it.

Removing an entry never changes a pin, even if the pod is replaced between the webhook's read and the binding.
"""

import re

from devledger.api import names
from devledger.api.model import Json
from devledger.placement.pins import ORDINAL_KEYS

# These are the keys of the chart's template `devledger.bindingHasPin`.
_PIN_ANNOTATION = re.compile(
    r"^(?i:devledger\.io)/|/(no-?)?use-(.*uuid|gputype)$"
    r"|^(nvidia\.com/numa-bind|hami\.io/gpu-scheduler-policy|apps\.kubernetes\.io/pod-index)$"
)
_PIN_LABELS = (names.PINNED_LABEL, *ORDINAL_KEYS)


def remove_repeated_pin(binding: Json, pod: Json) -> Json:
    """Returns the Binding without the annotations and labels of a pin that the pod has with the same value."""
    metadata = dict(binding["metadata"])
    for field, is_pin_key in (("annotations", _PIN_ANNOTATION.search), ("labels", _PIN_LABELS.__contains__)):
        if not metadata.get(field):
            continue
        pod_entries = pod["metadata"].get(field, {})
        remaining = {}
        for key, value in metadata[field].items():
            if not is_pin_key(key) or pod_entries.get(key) != value:
                remaining[key] = value
        metadata[field] = remaining
    return binding | {"metadata": metadata}
