"""Prepares a test pod to get a cordoned device, while everyone else stays off. This module does no I/O.

Beside a device plugin, the pod is created with a gate. The operator then holds every other free device of the resource,
frees one replica of the cordoned device, and lifts the gate. All that it must know is on the pod, so a hand-over
survives a restart of the operator, and ends when the pod does.

Beside a DRA driver nothing has to be freed: the pod's claim selects the device, and has `CLAIM_TOLERATION`.
"""

import copy

from devledger.api import names
from devledger.api.model import Json
from devledger.controller.blocking import pods
from devledger.controller.blocking.image import BlockerImage

CLAIM_TOLERATION = {"key": names.CORDON_TAINT_KEY, "operator": "Exists"}
"""The entry of a request's `tolerations` that lets it have a device which a cordon's DeviceTaintRule taints."""


def prepare_test_pod(template: Json, cordon_uid: str, node: str, image: BlockerImage) -> Json:
    """Returns a copy of a pod template whose pod will get the device that a blocker pod keeps for the cordon.

    The pod must be in devledger's namespace, and must ask for one replica of the device's resource.
    """
    prepared = copy.deepcopy(template)
    labels = prepared.setdefault("metadata", {}).setdefault("labels", {})
    labels |= {names.BLOCKER_LABEL: pods.Role.TEST.value, pods.CORDON_LABEL: cordon_uid}

    spec = prepared["spec"]
    for field in ("nodeName", "schedulerName", "priority", "preemptionPolicy"):
        spec.pop(field, None)
    spec["affinity"] = pods.build_node_affinity(node)
    spec["priorityClassName"] = names.BLOCKER_CLASS  # It must pass the barrier.
    spec["schedulingGates"] = [{"name": pods.HAND_OVER_GATE}]

    # This sidecar keeps the pod, and so the device, for a moment after the test has exited.
    sidecar = pods.build_sleeping_container("devledger-hand-back", image, {}) | {"restartPolicy": "Always"}
    spec["initContainers"] = [sidecar, *spec.get("initContainers", ())]
    spec["terminationGracePeriodSeconds"] = pods.NOTICE_SECONDS
    pull_secrets = spec.setdefault("imagePullSecrets", [])
    for name in image.pull_secrets:
        if {"name": name} not in pull_secrets:
            pull_secrets.append({"name": name})
    return prepared
