"""Kubernetes' Pod and Node, reduced to the fields that devledger reads.

The models are flat: `pod.node_name` is read from `spec.nodeName`. They are only parsed, and never written back.
"""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Annotated

from pydantic import AliasPath, BeforeValidator, ConfigDict, Field, RootModel, ValidationError, model_validator

from devledger.api import kai, names
from devledger.api.model import Json, Model, Time
from devledger.api.quantities import quantity

PIN_CLAIM = "devledger-pin"
"""The entry of a pinned pod's `resourceClaims` that stands for its limits on resources served through DRA."""

DISRUPTION_TARGET = "DisruptionTarget"
"""The condition of a pod that the cluster is about to end."""
KUEUE_TERMINATION_TARGET = "TerminationTarget"
"""The condition of a pod that Kueue is about to delete."""


def _parse_extended_resources(resources: object) -> object:
    if not isinstance(resources, dict):
        return resources
    return {name: quantity(amount) for name, amount in resources.items() if names.is_extended_resource(str(name))}


DeviceCounts = Annotated[dict[str, int], BeforeValidator(_parse_extended_resources)]
"""A resource list with only its extended resources, as integers. CPU, memory and the like are dropped."""


def _list_unavailable_resources(resources: object) -> object:
    if not isinstance(resources, dict):
        return resources
    return tuple(name for name, amount in resources.items() if amount == "0" and names.is_extended_resource(name))


def _path(first_key: str, *further_keys: str) -> AliasPath:
    """Names the place of a field in the JSON object."""
    return AliasPath(first_key, *further_keys)


class CoreModel(Model):
    @model_validator(mode="before")
    @classmethod
    def _treat_null_as_absent(cls, data: object) -> object:
        return _drop_nulls(data) if isinstance(data, dict) else data


def _drop_nulls(data: dict[str, object], depth: int = 1) -> dict[str, object]:
    """Removes null values from `data`, and from the mappings up to `depth` levels below it."""
    cleaned: dict[str, object] = {}
    for key, value in data.items():
        if depth and isinstance(value, dict):
            cleaned[key] = _drop_nulls(value, depth - 1)
        elif value is not None:
            cleaned[key] = value
    return cleaned


class NamedObject(CoreModel):
    name: str


class ContainerClaim(CoreModel):
    """A container's reference to an entry of its pod's `resourceClaims`."""

    name: str
    request: str | None = None


class Container(CoreModel):
    name: str
    restart_policy: str | None = None
    limits: DeviceCounts = Field(default_factory=dict, validation_alias=_path("resources", "limits"))
    requests: DeviceCounts = Field(default_factory=dict, validation_alias=_path("resources", "requests"))
    claims: list[ContainerClaim] = Field(default_factory=list, validation_alias=_path("resources", "claims"))

    @property
    def devices(self) -> dict[str, int]:
        """How many of each extended resource the container asks for."""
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
    running_since: Time | None = Field(default=None, validation_alias=_path("state", "running", "startedAt"))
    waiting: WaitingState | None = Field(default=None, validation_alias=_path("state", "waiting"))
    terminated: Termination | None = Field(default=None, validation_alias=_path("state", "terminated"))
    last_terminated: Termination | None = Field(default=None, validation_alias=_path("lastState", "terminated"))
    restart_count: int = 0
    allocated_resources_status: list[ReportedResource] = Field(default_factory=list)


class PodClaim(CoreModel):
    name: str
    resource_claim_name: str | None = None


class RequestMapping(CoreModel):
    container_name: str
    request_name: str


class ExtendedClaim(CoreModel):
    """The ResourceClaim that the scheduler creates for plain limits on resources that a DRA driver serves."""

    resource_claim_name: str
    request_mappings: list[RequestMapping] = Field(default_factory=list)


class Requirement(CoreModel):
    key: str
    operator: str
    values: list[str] = Field(default_factory=list)


class NodeTerm(CoreModel):
    match_expressions: list[Requirement] = Field(default_factory=list)
    match_fields: list[Requirement] = Field(default_factory=list)


class PreferredTerm(CoreModel):
    weight: int
    preference: NodeTerm = Field(default_factory=NodeTerm)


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


def read_claimed_limits(pod: Json) -> dict[str, dict[str, int]]:
    """Reads from the pod's annotation which limits the webhook has turned into a claim.

    The result is empty if the annotation is absent or invalid, or if the pod does not have that claim.
    """
    try:
        annotation = pod["metadata"]["annotations"][names.CLAIMED_ANNOTATION]
        if not any(claim["name"] == PIN_CLAIM for claim in pod["spec"]["resourceClaims"]):
            return {}
        return ClaimedLimits.model_validate_json(annotation).root
    except (LookupError, TypeError, ValidationError):
        return {}


def with_resources(pod: Json, edit: Callable[[str, Json], Json]) -> Json:
    """Returns a copy of the pod in which each container's `resources` is replaced by `edit(name, resources)`."""
    spec = dict(pod["spec"])
    for list_name in ("initContainers", "containers"):
        if not spec.get(list_name):
            continue
        edited_containers = []
        for container in spec[list_name]:
            resources = edit(container.get("name"), container.get("resources") or {})
            edited_containers.append(container | {"resources": resources})
        spec[list_name] = edited_containers
    return pod | {"spec": spec}


def with_limits(pod: Json, claimed: Mapping[str, Mapping[str, int]]) -> Json:
    """Returns a copy of the pod with the claimed limits added back to its containers."""

    def add_limits(container: str, resources: Json) -> Json:
        limits = {name: str(count) for name, count in claimed.get(container, {}).items()}
        return resources | {"limits": (resources.get("limits") or {}) | limits}

    return with_resources(pod, add_limits)


class Pod(CoreModel):
    """A pod with the limits that its author wrote, including those that the webhook has turned into a claim."""

    name: str = Field(default="", validation_alias=_path("metadata", "name"))
    namespace: str = Field(default="default", validation_alias=_path("metadata", "namespace"))
    uid: str = Field(default="", validation_alias=_path("metadata", "uid"))
    resource_version: str = Field(default="", validation_alias=_path("metadata", "resourceVersion"))
    created_at: Time | None = Field(default=None, validation_alias=_path("metadata", "creationTimestamp"))
    deleted_at: Time | None = Field(default=None, validation_alias=_path("metadata", "deletionTimestamp"))
    grace_seconds: int = Field(default=0, validation_alias=_path("metadata", "deletionGracePeriodSeconds"))
    labels: dict[str, str] = Field(default_factory=dict, validation_alias=_path("metadata", "labels"))
    annotations: dict[str, str] = Field(default_factory=dict, validation_alias=_path("metadata", "annotations"))
    owners: list[Owner] = Field(default_factory=list, validation_alias=_path("metadata", "ownerReferences"))
    finalizers: tuple[str, ...] = Field(default=(), validation_alias=_path("metadata", "finalizers"))

    node_name: str | None = Field(default=None, validation_alias=_path("spec", "nodeName"))
    scheduler_name: str = Field(default="default-scheduler", validation_alias=_path("spec", "schedulerName"))
    priority: int = Field(default=0, validation_alias=_path("spec", "priority"))
    priority_class: str | None = Field(default=None, validation_alias=_path("spec", "priorityClassName"))
    preemption_policy: str | None = Field(default=None, validation_alias=_path("spec", "preemptionPolicy"))
    restart_policy: str = Field(default="Always", validation_alias=_path("spec", "restartPolicy"))
    runtime_class: str | None = Field(default=None, validation_alias=_path("spec", "runtimeClassName"))
    deadline_seconds: int | None = Field(default=None, validation_alias=_path("spec", "activeDeadlineSeconds"))
    init_containers: list[Container] = Field(default_factory=list, validation_alias=_path("spec", "initContainers"))
    containers: list[Container] = Field(default_factory=list, validation_alias=_path("spec", "containers"))
    claims: list[PodClaim] = Field(default_factory=list, validation_alias=_path("spec", "resourceClaims"))
    gates: list[NamedObject] = Field(default_factory=list, validation_alias=_path("spec", "schedulingGates"))
    node_selector: dict[str, str] = Field(default_factory=dict, validation_alias=_path("spec", "nodeSelector"))
    tolerations: list[Toleration] = Field(default_factory=list, validation_alias=_path("spec", "tolerations"))
    node_terms: list[NodeTerm] = Field(
        default_factory=list,
        validation_alias=_path(
            "spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms"
        ),
    )
    preferred_terms: tuple[PreferredTerm, ...] = Field(
        default=(),
        validation_alias=_path("spec", "affinity", "nodeAffinity", "preferredDuringSchedulingIgnoredDuringExecution"),
    )

    phase: str = Field(default="Pending", validation_alias=_path("status", "phase"))
    reason: str | None = Field(default=None, validation_alias=_path("status", "reason"))
    nominated_node: str | None = Field(default=None, validation_alias=_path("status", "nominatedNodeName"))
    started_at: Time | None = Field(default=None, validation_alias=_path("status", "startTime"))
    conditions: list[PodCondition] = Field(default_factory=list, validation_alias=_path("status", "conditions"))
    claim_statuses: list[PodClaim] = Field(
        default_factory=list, validation_alias=_path("status", "resourceClaimStatuses")
    )
    extended_claim: ExtendedClaim | None = Field(
        default=None, validation_alias=_path("status", "extendedResourceClaimStatus")
    )
    init_statuses: list[ContainerStatus] = Field(
        default_factory=list, validation_alias=_path("status", "initContainerStatuses")
    )
    statuses: list[ContainerStatus] = Field(default_factory=list, validation_alias=_path("status", "containerStatuses"))

    claimed: frozenset[str] = frozenset()
    """The resources that the pod gets through the claim that the operator makes for its pin."""
    statuses_before_deletion: list[ContainerStatus] | None = None
    """The containers' statuses at the moment of the pod's deletion. Only a watcher that saw that moment knows them."""
    kai_role: kai.KaiRole | None = None
    """Its part in KAI Scheduler's sharing of GPUs. Only the agent fills this in, since it knows KAI's namespace."""

    @model_validator(mode="before")
    @classmethod
    def _restore_claimed_limits(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        limits = read_claimed_limits(data)
        if not limits:
            return data
        claimed_resources = frozenset().union(*limits.values())
        return with_limits(data, limits) | {"claimed": claimed_resources}

    @property
    def pin_claim(self) -> str | None:
        """The name of the ResourceClaim that the operator makes for the pod's pin."""
        if self.claimed:
            for claim in self.claims:
                if claim.name == PIN_CLAIM:
                    return claim.resource_claim_name
        return None

    @property
    def written_claims(self) -> list[PodClaim]:
        """The claims that the pod's author wrote, without the one that the webhook added for its pin."""
        return [claim for claim in self.claims if not (self.claimed and claim.name == PIN_CLAIM)]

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
        """When the last container of an ended pod exited, if any container's status tells it."""
        if not self.ended:
            return None
        exit_times = []
        for status in self.all_statuses:
            if status.terminated and status.terminated.finished_at:
                exit_times.append(status.terminated.finished_at)
        return max(exit_times, default=None)

    @property
    def all_containers(self) -> list[Container]:
        """All containers, in the order in which the kubelet gives them devices."""
        return self.init_containers + self.containers

    @property
    def all_statuses(self) -> list[ContainerStatus]:
        return self.init_statuses + self.statuses

    def requests(self) -> Iterator[tuple[str, str, int]]:
        """Yields the container's name, the resource and the count of each request for an extended resource."""
        for container in self.all_containers:
            for resource, count in container.devices.items():
                yield container.name, resource, count

    @property
    def containers_with_devices(self) -> list[str]:
        """The names of the containers that ask for an extended resource or a share of a GPU, or use a claim."""
        kai_container = self.kai_container
        container_names = []
        for container in self.all_containers:
            if container.devices or container.claims or container.name == kai_container:
                container_names.append(container.name)
        return container_names

    @property
    def kai_container(self) -> str | None:
        """The name of the container that asks KAI Scheduler for a share of a GPU: the first, unless one is named."""
        if not self.containers or not kai.asks_for_share(self.annotations):
            return None
        named = self.annotations.get(kai.CONTAINER_ANNOTATION)
        if any(container.name == named for container in self.all_containers):
            return named
        return self.containers[0].name

    @property
    def resources(self) -> set[str]:
        """The extended resources that any container asks for."""
        return {resource for _, resource, _ in self.requests()}


class Taint(CoreModel):
    key: str
    value: str = ""
    effect: str


class Node(CoreModel):
    name: str = Field(validation_alias=_path("metadata", "name"))
    uid: str = Field(default="", validation_alias=_path("metadata", "uid"))
    labels: dict[str, str] = Field(default_factory=dict, validation_alias=_path("metadata", "labels"))
    created_at: Time | None = Field(default=None, validation_alias=_path("metadata", "creationTimestamp"))
    taints: list[Taint] = Field(default_factory=list, validation_alias=_path("spec", "taints"))
    unschedulable: bool = Field(default=False, validation_alias=_path("spec", "unschedulable"))
    capacity: DeviceCounts = Field(default_factory=dict, validation_alias=_path("status", "capacity"))
    unavailable_resources: Annotated[tuple[str, ...], BeforeValidator(_list_unavailable_resources)] = Field(
        default=(), validation_alias=_path("status", "allocatable")
    )
    """The extended resources of which nothing is allocatable, as while their plugin is away."""
