"""Kubernetes' own pods and nodes, cut down to what devledger reads."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Annotated

from pydantic import AliasPath, BeforeValidator, ConfigDict, Field, RootModel, ValidationError, model_validator

from devledger.api import names
from devledger.api.model import Json, Model, Time
from devledger.api.quantities import quantity

PIN_CLAIM = "devledger-pin"
"""The entry of a pinned pod's `resourceClaims` that stands for its limits on resources served through DRA."""

DISRUPTION = "DisruptionTarget"
"""The condition of a pod that the cluster is about to end."""
# By the reason of the pod, where the kubelet ends it, or by that of this condition, where it is deleted.
_DISRUPTIONS = {
    "Evicted": "Evicted",
    "Terminated": "Evicted",  # The node shuts down.
    "EvictionByEvictionAPI": "Evicted",
    "DeletionByTaintManager": "Evicted",
    "DeletionByDeviceTaintManager": "Evicted",
    "Preempting": "Preempted",
    "PreemptionByScheduler": "Preempted",
}


def _extended(resources: object) -> object:
    if not isinstance(resources, dict):
        return resources
    return {name: quantity(amount) for name, amount in resources.items() if names.is_extended_resource(str(name))}


DeviceCounts = Annotated[dict[str, int], BeforeValidator(_extended)]


def _at(*path: str | int) -> AliasPath:
    return AliasPath(str(path[0]), *path[1:])


class CoreModel(Model):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: object) -> object:
        return _without_nulls(data) if isinstance(data, dict) else data


def _without_nulls(data: dict[str, object], depth: int = 1) -> dict[str, object]:
    return {
        key: _without_nulls(value, depth - 1) if depth and isinstance(value, dict) else value
        for key, value in data.items()
        if value is not None
    }


class Named(CoreModel):
    name: str


class ClaimUse(CoreModel):
    name: str
    request: str | None = None


class Container(CoreModel):
    name: str
    restart_policy: str | None = None
    limits: DeviceCounts = Field(default_factory=dict, validation_alias=_at("resources", "limits"))
    requests: DeviceCounts = Field(default_factory=dict, validation_alias=_at("resources", "requests"))
    claims: list[ClaimUse] = Field(default_factory=list, validation_alias=_at("resources", "claims"))

    @property
    def devices(self) -> dict[str, int]:
        """How many of each extended resource it asks for."""
        return {name: count for name, count in (self.requests | self.limits).items() if count > 0}


class ReportedDevice(CoreModel):
    resource_id: str
    health: str | None = None


class ReportedResource(CoreModel):
    name: str
    resources: list[ReportedDevice] = Field(default_factory=list)


class Termination(CoreModel):
    exit_code: int = 0
    reason: str | None = None
    finished_at: Time | None = None


class ContainerStatus(CoreModel):
    name: str
    container_id: str | None = None
    running_since: Time | None = Field(default=None, validation_alias=_at("state", "running", "startedAt"))
    terminated: Termination | None = Field(default=None, validation_alias=_at("state", "terminated"))
    allocated_resources_status: list[ReportedResource] = Field(default_factory=list)


class PodClaim(CoreModel):
    name: str
    resource_claim_name: str | None = None


class RequestMapping(CoreModel):
    container_name: str
    request_name: str


class ExtendedClaim(CoreModel):
    resource_claim_name: str
    request_mappings: list[RequestMapping] = Field(default_factory=list)


class Requirement(CoreModel):
    key: str
    operator: str
    values: list[str] = Field(default_factory=list)


class NodeTerm(CoreModel):
    match_expressions: list[Requirement] = Field(default_factory=list)
    match_fields: list[Requirement] = Field(default_factory=list)


class Toleration(CoreModel):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class Owner(CoreModel):
    kind: str
    name: str
    controller: bool = False


class PodCondition(CoreModel):
    type: str
    status: str
    reason: str | None = None
    message: str | None = None


class ClaimedLimits(RootModel[dict[str, DeviceCounts]]):
    """By container, the limits that the webhook has turned into a claim."""

    model_config = ConfigDict(defer_build=True)


def claimed_limits(pod: Json) -> dict[str, dict[str, int]]:
    """What the pod's annotation says of its claim. It says nothing where it is unreadable, or the claim is lacking."""
    try:
        text = pod["metadata"]["annotations"][names.CLAIMED_ANNOTATION]
        has_claim = PIN_CLAIM in (each["name"] for each in pod["spec"]["resourceClaims"])
        return ClaimedLimits.model_validate_json(text).root if has_claim else {}
    except (LookupError, TypeError, ValidationError):
        return {}


def with_resources(pod: Json, edit: Callable[[str, Json], Json]) -> Json:
    """The pod with each container's `resources` as `edit` makes them from its name and their present value."""
    spec = pod["spec"]
    edited = {
        key: [each | {"resources": edit(each.get("name"), each.get("resources") or {})} for each in spec[key]]
        for key in ("initContainers", "containers")
        if spec.get(key)
    }
    return pod | {"spec": spec | edited}


def with_limits(pod: Json, claimed: Mapping[str, Mapping[str, int]]) -> Json:
    def restored(container: str, resources: Json) -> Json:
        limits = {name: str(count) for name, count in claimed.get(container, {}).items()}
        return resources | {"limits": (resources.get("limits") or {}) | limits}

    return with_resources(pod, restored)


class Pod(CoreModel):
    """Its containers have the limits that its author wrote, also those that the webhook has turned into a claim."""

    name: str = Field(default="", validation_alias=_at("metadata", "name"))
    namespace: str = Field(default="default", validation_alias=_at("metadata", "namespace"))
    uid: str = Field(default="", validation_alias=_at("metadata", "uid"))
    resource_version: str = Field(default="", validation_alias=_at("metadata", "resourceVersion"))
    created_at: Time | None = Field(default=None, validation_alias=_at("metadata", "creationTimestamp"))
    deleted_at: Time | None = Field(default=None, validation_alias=_at("metadata", "deletionTimestamp"))
    grace_seconds: int = Field(default=0, validation_alias=_at("metadata", "deletionGracePeriodSeconds"))
    labels: dict[str, str] = Field(default_factory=dict, validation_alias=_at("metadata", "labels"))
    annotations: dict[str, str] = Field(default_factory=dict, validation_alias=_at("metadata", "annotations"))
    owners: list[Owner] = Field(default_factory=list, validation_alias=_at("metadata", "ownerReferences"))

    node_name: str | None = Field(default=None, validation_alias=_at("spec", "nodeName"))
    scheduler_name: str = Field(default="default-scheduler", validation_alias=_at("spec", "schedulerName"))
    priority: int = Field(default=0, validation_alias=_at("spec", "priority"))
    priority_class: str | None = Field(default=None, validation_alias=_at("spec", "priorityClassName"))
    deadline_seconds: int | None = Field(default=None, validation_alias=_at("spec", "activeDeadlineSeconds"))
    init_containers: list[Container] = Field(default_factory=list, validation_alias=_at("spec", "initContainers"))
    containers: list[Container] = Field(default_factory=list, validation_alias=_at("spec", "containers"))
    claims: list[PodClaim] = Field(default_factory=list, validation_alias=_at("spec", "resourceClaims"))
    gates: list[Named] = Field(default_factory=list, validation_alias=_at("spec", "schedulingGates"))
    node_selector: dict[str, str] = Field(default_factory=dict, validation_alias=_at("spec", "nodeSelector"))
    tolerations: list[Toleration] = Field(default_factory=list, validation_alias=_at("spec", "tolerations"))
    node_terms: list[NodeTerm] = Field(
        default_factory=list,
        validation_alias=_at(
            "spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms"
        ),
    )

    phase: str = Field(default="Pending", validation_alias=_at("status", "phase"))
    reason: str | None = Field(default=None, validation_alias=_at("status", "reason"))
    started_at: Time | None = Field(default=None, validation_alias=_at("status", "startTime"))
    conditions: list[PodCondition] = Field(default_factory=list, validation_alias=_at("status", "conditions"))
    made_claims: list[PodClaim] = Field(default_factory=list, validation_alias=_at("status", "resourceClaimStatuses"))
    extended_claim: ExtendedClaim | None = Field(
        default=None, validation_alias=_at("status", "extendedResourceClaimStatus")
    )
    init_statuses: list[ContainerStatus] = Field(
        default_factory=list, validation_alias=_at("status", "initContainerStatuses")
    )
    statuses: list[ContainerStatus] = Field(default_factory=list, validation_alias=_at("status", "containerStatuses"))

    claimed: frozenset[str] = frozenset()
    """The resources that it gets through the claim that the operator makes for its pin."""

    @model_validator(mode="before")
    @classmethod
    def _as_written(cls, data: object) -> object:
        if isinstance(data, dict) and (limits := claimed_limits(data)):
            return with_limits(data, limits) | {"claimed": frozenset().union(*limits.values())}
        return data

    @property
    def pin_claim(self) -> str | None:
        """That claim's name."""
        return next((each.resource_claim_name for each in self.claims if self.claimed and each.name == PIN_CLAIM), None)

    @property
    def written_claims(self) -> list[PodClaim]:
        """All but that one."""
        return [each for each in self.claims if not (self.claimed and each.name == PIN_CLAIM)]

    @property
    def ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def _interruption(self) -> str | None:
        """What ended it from outside. The phase then tells only how its containers took the signal."""
        # A pod that has already ended is deleted without a grace period.
        deleted = self.grace_seconds if self.phase == "Succeeded" else self.deleted_at
        if self.ended and (self.reason or not deleted):
            return _DISRUPTIONS.get(self.reason or "")
        cause = next((it.reason for it in self.conditions if (it.type, it.status) == (DISRUPTION, "True")), None)
        return _DISRUPTIONS.get(cause or "", "Deleted")

    @property
    def _failures(self) -> dict[str, Termination]:
        """By container. A sidecar is stopped by a signal once the others have ended, and fails no pod."""
        sidecars = {each.name for each in self.init_containers if each.restart_policy == "Always"}
        exits = ((each.name, each.terminated) for each in self.all_statuses if each.name not in sidecars)
        return {name: end for name, end in exits if end and end.exit_code}

    @property
    def outcome(self) -> str:
        """How it ended, if this is its last known state."""
        if self._interruption or self.phase == "Succeeded":
            return self._interruption or self.phase
        exits = (f"{each.reason or 'Error'}, exit code {each.exit_code}" for each in self._failures.values())
        cause = self.reason or next(exits, None)
        return f"Failed: {cause}" if cause else "Failed"

    def exit_code(self, container: str) -> int | None:
        """If the pod ended by itself: the container's where that failed, and else that of the first that did."""
        if self._interruption:
            return None
        failure = self._failures.get(container) or next(iter(self._failures.values()), None)
        return failure.exit_code if failure else 0 if self.phase == "Succeeded" else None

    @property
    def finished_at(self) -> datetime | None:
        """When the last container of an ended pod exited, if any says so."""
        exits = (each.terminated for each in self.all_statuses if self.ended)
        return max((each.finished_at for each in exits if each and each.finished_at), default=None)

    @property
    def all_containers(self) -> list[Container]:
        """In the order in which the kubelet gives them devices."""
        return self.init_containers + self.containers

    @property
    def all_statuses(self) -> list[ContainerStatus]:
        return self.init_statuses + self.statuses

    def requests(self) -> Iterator[tuple[str, str, int]]:
        """Container, resource and count of each request for an extended resource."""
        for container in self.all_containers:
            for resource, count in container.devices.items():
                yield container.name, resource, count

    @property
    def resources(self) -> set[str]:
        return {resource for _, resource, _ in self.requests()}


class Taint(CoreModel):
    key: str
    value: str = ""
    effect: str


class Node(CoreModel):
    name: str = Field(validation_alias=_at("metadata", "name"))
    uid: str = Field(default="", validation_alias=_at("metadata", "uid"))
    labels: dict[str, str] = Field(default_factory=dict, validation_alias=_at("metadata", "labels"))
    taints: list[Taint] = Field(default_factory=list, validation_alias=_at("spec", "taints"))
    unschedulable: bool = Field(default=False, validation_alias=_at("spec", "unschedulable"))
    capacity: DeviceCounts = Field(default_factory=dict, validation_alias=_at("status", "capacity"))
