"""Keeps a pin from getting around a ResourceQuota.

A quota on `requests.RESOURCE` does not count claims, and the webhook turns a pinned pod's limit into a claim. Such a
pod is therefore refused until the namespace also has a quota on the resource's DeviceClass that is at least as strict.
This module does no I/O.
"""

from collections.abc import Mapping, Sequence

from devledger.api.core import Pod
from devledger.api.model import Json
from devledger.api.quantities import quantity
from devledger.api.selectors import meets_requirement


def find_refusal(pod: Pod, class_names: Mapping[str, str], quotas: Sequence[Json]) -> str | None:
    """Returns why the pod may not get its resources by a claim, given the `quotas` of its namespace.

    `class_names` has the DeviceClass of each resource that the pod would claim.
    """
    for resource, class_name in sorted(class_names.items()):
        resource_key = f"requests.{resource}"
        class_key = f"{class_name}.deviceclass.resource.k8s.io/devices"
        for quota in quotas:
            limit = _get_hard_limits(quota).get(resource_key)
            if limit is None or not all(_may_cover(scope, pod) for scope in _list_scopes(quota)):
                continue
            if _limits_claims(quotas, class_key, limit):
                continue
            where = "a ResourceQuota without scopes" if _list_scopes(quota) else "its spec.hard"
            return (
                f"a pinned pod gets {resource} through a claim, which the quota {quota['metadata']['name']} "
                f'does not count under {resource_key}; add this line to {where}: {class_key}: "{limit}"'
            )
    return None


def _limits_claims(quotas: Sequence[Json], class_key: str, limit: str) -> bool:
    """Whether some quota allows claims no more than `limit` devices of the class."""
    for quota in quotas:
        if _list_scopes(quota):
            continue  # A quota with a scope counts only pods, whatever its lines say.
        hard_limits = _get_hard_limits(quota)
        if class_key in hard_limits and quantity(hard_limits[class_key]) <= quantity(limit):
            return True
    return False


def _get_hard_limits(quota: Json) -> Json:
    hard_limits: Json = quota["spec"].get("hard", {})
    return hard_limits


def _list_scopes(quota: Json) -> list[Json]:
    """Returns the quota's `scopes` and its `scopeSelector`, all in the form of the selector's expressions."""
    spec = quota["spec"]
    scopes: list[Json] = [{"scopeName": name, "operator": "Exists"} for name in spec.get("scopes", ())]
    scopes += spec.get("scopeSelector", {}).get("matchExpressions", ())
    return scopes


def _may_cover(scope: Json, pod: Pod) -> bool:
    match scope["scopeName"]:
        case "Terminating":
            return pod.deadline_seconds is not None
        case "NotTerminating":
            return pod.deadline_seconds is None
        case "PriorityClass":
            return meets_requirement(scope["operator"], pod.priority_class, scope.get("values", []))
        case _:
            return True  # Other scopes are not evaluated. Assuming that they apply errs on the side of the quota.
