"""Builds the Job of a run from a CronJob's template. This module does no I/O.

Whatever devices the template asks for, its pod gets exactly one: the cordoned device. With a second one it could pass
without having touched the first.
"""

import copy

from devledger.api import names
from devledger.api.cordon import DeviceCordon
from devledger.api.model import Json
from devledger.api.retest import RetestRun
from devledger.cluster.kinds import CORDONS
from devledger.controller.device_classes import MANAGED_BY_LABEL
from devledger.reactions.handlers.job import add_variables, restrict_to_node

DEFAULT_DEADLINE_SECONDS = 3600
# A finished Job must outlast any outage of the operator, or its result would be lost. It also goes with its cordon.
_TTL_SECONDS = 7 * 24 * 3600
_CLAIM = "device"


def build_metadata(cordon: DeviceCordon, run: RetestRun, namespace: str) -> Json:
    """The cordon owns a run's objects, so deleting it stops the run."""
    owner = {
        "apiVersion": CORDONS.api_version,
        "kind": CORDONS.kind,
        "name": cordon.metadata.name,
        "uid": cordon.metadata.uid,
    }
    return {"name": run.job, "namespace": namespace, "labels": dict(MANAGED_BY_LABEL), "ownerReferences": [owner]}


def build_job(template: Json, cordon: DeviceCordon, run: RetestRun, node: str, namespace: str) -> Json:
    """Returns a Job of one pod that is not retried. The caller adds the device, by a limit or by a claim."""
    pod_template = copy.deepcopy(template["spec"]["template"])
    pod_metadata = pod_template.setdefault("metadata", {})
    pod_metadata.get("labels", {}).pop(names.PINNED_LABEL, None)
    annotations = pod_metadata.setdefault("annotations", {})
    for key in names.PIN_ANNOTATIONS:
        annotations.pop(key, None)
    annotations[names.RETEST_ANNOTATION] = cordon.metadata.name

    pod_spec = pod_template["spec"]
    pod_spec["restartPolicy"] = "Never"
    restrict_to_node(pod_spec, node)
    add_variables(
        pod_spec, {"DEVLEDGER_NODE": node, "DEVLEDGER_DEVICE": run.device, "DEVLEDGER_RESOURCE": run.resource}
    )

    metadata = build_metadata(cordon, run, namespace)
    template_metadata = template.get("metadata", {})
    metadata["labels"] = template_metadata.get("labels", {}) | metadata["labels"]
    metadata["annotations"] = template_metadata.get("annotations", {}) | {names.RETEST_ANNOTATION: cordon.metadata.name}
    spec = {
        "template": pod_template,
        "backoffLimit": 0,
        "activeDeadlineSeconds": template["spec"].get("activeDeadlineSeconds", DEFAULT_DEADLINE_SECONDS),
        "ttlSecondsAfterFinished": _TTL_SECONDS,
    }
    return {"metadata": metadata, "spec": spec}


def ask_by_limit(pod_spec: Json, resource: str) -> None:
    _clear_devices(pod_spec).setdefault("limits", {})[resource] = "1"


def ask_by_claim(pod_spec: Json, claim_template: str) -> None:
    _clear_devices(pod_spec)["claims"] = [{"name": _CLAIM}]
    pod_spec["resourceClaims"] = [{"name": _CLAIM, "resourceClaimTemplateName": claim_template}]


def _clear_devices(pod_spec: Json) -> Json:
    """Removes every request for a device, and returns the `resources` of the container that is to get one.

    That is the first container that asked for a device, or else the first of all.
    """
    pod_spec.pop("resourceClaims", None)
    for container in pod_spec.get("initContainers", ()):
        _clear_container(container)
    askers = []
    for container in pod_spec["containers"]:
        if _clear_container(container):
            askers.append(container)
    resources: Json = (askers or pod_spec["containers"])[0]["resources"]
    return resources


def _clear_container(container: Json) -> bool:
    """Returns whether the container asked for a device."""
    resources = container.setdefault("resources", {})
    has_asked = bool(resources.pop("claims", None))
    for amounts in (resources.get("limits", {}), resources.get("requests", {})):
        for name in list(amounts):
            if names.is_extended_resource(name):
                del amounts[name]
                has_asked = True
    return has_asked
