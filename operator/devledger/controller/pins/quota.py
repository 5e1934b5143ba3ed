"""A quota on a resource's name does not count claims, so a pin must not turn a limit into one behind its back. Pure."""

from collections.abc import Collection, Sequence

from devledger.api.core import Pod
from devledger.api.model import Json
from devledger.api.quantities import quantity
from devledger.api.selectors import holds
from devledger.devices import dra


def _scopes(quota: Json) -> list[Json]:
    spec = quota["spec"]
    named = [{"scopeName": name, "operator": "Exists"} for name in spec.get("scopes", ())]
    return [*named, *spec.get("scopeSelector", {}).get("matchExpressions", ())]


def _covers(scope: Json, pod: Pod) -> bool:
    """A scope that is not judged here may cover the pod."""
    match scope["scopeName"]:
        case "Terminating":
            return pod.deadline_seconds is not None
        case "NotTerminating":
            return pod.deadline_seconds is None
        case "PriorityClass":
            return holds(scope["operator"], pod.priority_class, scope.get("values", []))
    return True


def refusal(pod: Pod, claimed: Collection[str], quotas: Sequence[Json]) -> str | None:
    """`quotas` are those of the pod's namespace. One with a scope counts only pods, whatever lines it has."""
    unscoped = [quota["spec"].get("hard", {}) for quota in quotas if not _scopes(quota)]
    for resource in sorted(claimed):
        by_name, by_class = f"requests.{resource}", f"{dra.class_name(resource)}.deviceclass.resource.k8s.io/devices"
        for quota in quotas:
            most = quota["spec"].get("hard", {}).get(by_name)
            if most is None or not all(_covers(scope, pod) for scope in _scopes(quota)):
                continue
            if not any(by_class in hard and quantity(hard[by_class]) <= quantity(most) for hard in unscoped):
                where = "a ResourceQuota without scopes" if _scopes(quota) else "its spec.hard"
                return (
                    f"a pinned pod gets {resource} through a claim, which the quota {quota['metadata']['name']} "
                    f'does not count under {by_name}; add this line to {where}: {by_class}: "{most}"'
                )
    return None
