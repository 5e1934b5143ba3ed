"""Keeps a pin from getting around a ResourceQuota.

The webhook turns a pinned pod's limit into a claim, which a quota on `requests.RESOURCE` does not always count. It does
only from Kubernetes 1.35, only if the claim's DeviceClass has that `extendedResourceName`, and only if the quota has no
scopes. Otherwise the pod is refused until the namespace has a quota that counts the claim and is at least as strict.
This module does no I/O.
"""

from collections.abc import Collection, Mapping, Sequence

from devledger.api.core import Pod
from devledger.api.model import Json
from devledger.api.quantities import quantity
from devledger.api.selectors import meets_requirement
from devledger.devices.dra_classes import ClassFacts, choose_class_name

_FIRST_VERSION_THAT_COUNTS_CLAIMS = (1, 35)


def find_refusal(
    pod: Pod,
    claimed: Collection[str],
    quotas: Sequence[Json],
    classes: Mapping[str, ClassFacts],
    server_version: tuple[int, int],
) -> str | None:
    """Returns why the pod may not get the `claimed` resources by a claim, given the `quotas` of its namespace."""
    for resource in sorted(claimed):
        class_name = choose_class_name(resource, classes)
        resource_key = f"requests.{resource}"
        class_key = f"{class_name}.deviceclass.resource.k8s.io/devices"
        keys_that_count_claims = [class_key]
        # The API server drops `extendedResourceName` while the feature gate DRAExtendedResource is off.
        class_names_resource = class_name in classes and classes[class_name].extended_resource == resource
        if class_names_resource and server_version >= _FIRST_VERSION_THAT_COUNTS_CLAIMS:
            keys_that_count_claims.append(resource_key)

        for quota in quotas:
            limit = _get_hard_limits(quota).get(resource_key)
            if limit is None or not all(_may_cover(scope, pod) for scope in _list_scopes(quota)):
                continue
            if any(_limits_claims(quotas, key, limit) for key in keys_that_count_claims):
                continue
            where = "a ResourceQuota without scopes" if _list_scopes(quota) else "its spec.hard"
            return (
                f"a pinned pod gets {resource} through a claim, which the quota {quota['metadata']['name']} "
                f'does not count under {resource_key}; add this line to {where}: {class_key}: "{limit}"'
            )
    return None


def _limits_claims(quotas: Sequence[Json], key: str, limit: str) -> bool:
    """Whether some quota allows claims no more than `limit` devices under `key`."""
    for quota in quotas:
        if _list_scopes(quota):
            continue  # A quota with a scope counts only pods, whatever its lines say.
        hard_limits = _get_hard_limits(quota)
        if key in hard_limits and quantity(hard_limits[key]) <= quantity(limit):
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
