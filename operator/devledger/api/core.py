"""Kubernetes' own pods and nodes, cut down to what devledger reads."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Annotated

from pydantic import AliasPath, BeforeValidator, ConfigDict, Field, RootModel, ValidationError, model_validator

from devledger.api import names
from devledger.api.model import Json, Model, Time
from devledger.api.quantities import quantity

PIN_CLAIM = "devledger-pin"
"""The entry of a pinned pod's `resourceClaims` that stands for its limits on resources served through DRA."""

DISRUPTION_TARGET = "DisruptionTarget"
"""The condition of a pod that the cluster is about to end."""
KUEUE_TERMINATION_TARGET = "TerminationTarget"
"""The condition of a pod that Kueue is about to delete."""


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


class WaitingState(CoreModel):
    """The state of a container that has yet to be started or restarted."""


class ContainerStatus(CoreModel):
    name: str
    container_id: str | None = None
    running_since: Time | None = Field(default=None, validation_alias=_at("state", "running", "startedAt"))
    waiting: WaitingState | None = Field(default=None, validation_alias=_at("state", "waiting"))
    terminated: Termination | None = Field(default=None, validation_alias=_at("state", "terminated"))
    last_terminated: Termination | None = Field(default=None, validation_alias=_at("lastState", "terminated"))
    restart_count: int = 0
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
    uid: str = ""
    controller: bool = False

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}"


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
    finalizers: tuple[str, ...] = Field(default=(), validation_alias=_at("metadata", "finalizers"))

    node_name: str | None = Field(default=None, validation_alias=_at("spec", "nodeName"))
    scheduler_name: str = Field(default="default-scheduler", validation_alias=_at("spec", "schedulerName"))
    priority: int = Field(default=0, validation_alias=_at("spec", "priority"))
    priority_class: str | None = Field(default=None, validation_alias=_at("spec", "priorityClassName"))
    restart_policy: str = Field(default="Always", validation_alias=_at("spec", "restartPolicy"))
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
    statuses_before_deletion: list[ContainerStatus] | None = None
    """The containers' statuses at the moment of the pod's deletion. Only a watcher that saw that moment knows them."""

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
    def controller(self) -> Owner | None:
        """The owner that manages the pod."""
        return next((owner for owner in self.owners if owner.controller), None)

    @property
    def deletion_began_at(self) -> datetime | None:
        """When the pod's deletion was requested. `deleted_at` is the end of its grace period."""
        return self.deleted_at - timedelta(seconds=self.grace_seconds) if self.deleted_at else None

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
    def containers_with_devices(self) -> list[str]:
        """The names of the containers that ask for an extended resource or use a claim."""
        return [container.name for container in self.all_containers if container.devices or container.claims]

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
