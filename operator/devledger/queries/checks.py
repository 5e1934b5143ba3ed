"""The checks of `devledger doctor`.

Each check is a pure function that takes objects and yields findings. If it yields none, all is well, and `doctor.py`
reports that. `doctor.py` also reads the objects from the cluster.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from enum import StrEnum

from pydantic import AliasPath, Field

from devledger.api import archive, names
from devledger.api.cordon import CordonPhase, DeviceCordon
from devledger.api.core import CoreModel, NamedObject, Pod
from devledger.api.errors import InputError
from devledger.api.kinds import DeviceBinding, DeviceInventory, Phase
from devledger.api.model import Model, Time, format_time
from devledger.api.reasons import InventoryReason
from devledger.api.status import SourceState
from devledger.api.wording import format_short_list
from devledger.history.tier import MissingPeriod
from devledger.placement.pins import read_pin
from devledger.placement.rollouts import DEADLOCK_REMEDY as ROLLOUT_REMEDY
from devledger.queries.pod_access import SecuredPod, suggest_permission_fix
from devledger.queries.remedies import REMEDIES
from devledger.queries.reservations import list_reserved_devices

_ENFORCE_LABEL = "pod-security.kubernetes.io/enforce"
_GRACE_PERIOD = timedelta(minutes=1)  # How long a new pod or cordon may go unanswered before that is reported.
_NOT_IN_FORCE = (CordonPhase.NOT_FOUND, CordonPhase.NOT_ENFORCED)

# With these, pods get the wrong hardware or none, or the inventory is incomplete, so they make `doctor` fail. Any other
# problem is only a warning: a glob that matches nothing, for example, may be intended.
_SEVERE_PROBLEMS = (
    "DeviceInTwoResources",
    "MixedDevices",
    InventoryReason.STATUS_TOO_LARGE,
    "DRAUnavailable",
    "FeatureGateOff",
    "DeviceClassMissing",
    "DeviceClassConflict",
    "ClaimNotServed",
)


class Level(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    """The user may not read what the check needs."""
    WARNING = "warning"
    PROBLEM = "problem"
    """This level makes `doctor` fail."""


class Finding(Model):
    """One entry of the report."""

    check: str = ""
    """The title of the check, which `doctor.py` fills in."""
    level: Level
    subject: str | None = None
    message: str
    remedy: str | None = None


class Lease(CoreModel):
    holder: str = Field(default="", validation_alias=AliasPath("spec", "holderIdentity"))
    renewed_at: Time | None = Field(default=None, validation_alias=AliasPath("spec", "renewTime"))
    duration_seconds: int = Field(default=15, validation_alias=AliasPath("spec", "leaseDurationSeconds"))

    def is_held(self, at: datetime) -> bool:
        if not self.holder or not self.renewed_at:
            return False
        # Allow twice the duration, because this machine's clock need not agree with the operator's.
        return (at - self.renewed_at).total_seconds() < 2 * self.duration_seconds


class WebhookEntry(NamedObject):
    ca_bundle: str = Field(default="", validation_alias=AliasPath("clientConfig", "caBundle"))
    failure_policy: str = "Fail"
    operations: list[str] = Field(default_factory=list, validation_alias=AliasPath("rules", 0, "operations"))


class WebhookConfiguration(CoreModel):
    webhooks: list[WebhookEntry] = Field(default_factory=list)


class ApiService(CoreModel):
    namespace: str = Field(default="", validation_alias=AliasPath("spec", "service", "namespace"))
    message: str = Field(default="", validation_alias=AliasPath("status", "conditions", 0, "message"))
    available: str = Field(default="", validation_alias=AliasPath("status", "conditions", 0, "status"))


def _build_problem(subject: str, message: str, remedy: str) -> Finding:
    return Finding(level=Level.PROBLEM, subject=subject, message=message, remedy=remedy)


def _build_warning(subject: str, message: str, remedy: str) -> Finding:
    return Finding(level=Level.WARNING, subject=subject, message=message, remedy=remedy)


def check_crds(missing_required: Sequence[str], missing_optional: Sequence[str]) -> Iterator[Finding]:
    missing = [*missing_required, *missing_optional]
    if missing:
        build_finding = _build_problem if missing_required else _build_warning
        message = f"{format_short_list(missing, 6)}: not installed"
        yield build_finding("CRDs", message, "Run `kubectl apply -k manifests`.")


def check_pod_security(namespace: str, labels: Mapping[str, str] | None) -> Iterator[Finding]:
    """Checks that the namespace admits the agent's pods. `labels` is None if the namespace does not exist."""
    subject = f"namespace/{namespace}"
    remedy = f"Run `kubectl label --overwrite ns {namespace} {_ENFORCE_LABEL}=privileged`."
    if labels is None:
        yield _build_problem(
            subject, "does not exist", "Install devledger, or pass the namespace that it is installed in with -n."
        )
    elif _ENFORCE_LABEL not in labels:
        yield _build_warning(
            subject, "has no Pod Security label, so a strict cluster default would reject the agent's pods", remedy
        )
    elif labels[_ENFORCE_LABEL] != "privileged":
        yield _build_problem(
            subject, f"enforces the level {labels[_ENFORCE_LABEL]}, which forbids the agent's host mounts", remedy
        )


def check_operator(lease: Lease | None, namespace: str, at: datetime) -> Iterator[Finding]:
    if lease and lease.is_held(at):
        yield Finding(level=Level.OK, message=f"replica {lease.holder} holds the leader Lease")
        return
    when = f"since {format_time(lease.renewed_at)}" if lease and lease.renewed_at else "yet"
    yield _build_problem(
        f"lease/{names.OPERATOR_LEASE}",
        f"no replica has held the leader Lease {when}, so bindings and conditions are not being updated",
        f"Read `kubectl -n {namespace} logs deployment/devledger-operator`.",
    )


def check_agents(inventories: Iterable[DeviceInventory], nodes: Iterable[str], namespace: str) -> Iterator[Finding]:
    nodes_without_inventory = set(nodes)
    for inventory in inventories:
        nodes_without_inventory.discard(inventory.metadata.name)
        yield from _check_inventory(inventory, namespace)
    for name in sorted(nodes_without_inventory):
        yield _build_problem(
            f"node/{name}", "has no inventory", "The operator creates it. Check that the operator is running."
        )


def _check_inventory(inventory: DeviceInventory, namespace: str) -> Iterator[Finding]:
    name, status = inventory.metadata.name, inventory.status
    subject = f"deviceinventory/{name}"
    reported_text = ""  # A condition repeats the message of the source or problem behind it, which is shown only once.
    if not status.conditions:
        yield _build_problem(subject, "has no conditions", "The operator writes them. Check that it is running.")
    for condition in status.conditions:
        if condition.status != "True":
            remedy = REMEDIES.get(condition.reason, "See `kubectl describe dinv {name}`.")
            # An inventory from Git may come before its node, or outlive it.
            build_finding = _build_warning if condition.reason == InventoryReason.NODE_NOT_FOUND else _build_problem
            message = f"{condition.reason}: {condition.message}"
            yield build_finding(subject, message, remedy.format(name=name, namespace=namespace))
            reported_text += condition.message
    for source in status.sources:
        if source.state is SourceState.FAILED and source.message not in reported_text:
            yield _build_problem(subject, f"{source.name}: {source.message}", REMEDIES[InventoryReason.SOURCE_FAILED])
    for problem in status.problems:
        if problem.message not in reported_text:
            remedy = "Correct that field of the spec." if problem.field else "Fix the cause on the node."
            build_finding = _build_problem if problem.reason in _SEVERE_PROBLEMS else _build_warning
            message = ": ".join(part for part in (problem.reason, problem.field, problem.message) if part)
            remedy = REMEDIES.get(problem.reason, remedy)
            yield build_finding(subject, message, remedy.format(name=name, namespace=namespace))


def describe_gpus(inventories: Iterable[DeviceInventory]) -> Iterator[Finding]:
    """Reports how each node passes its NVIDIA GPUs to containers. A fallback is fine: some platforms have no more."""
    for inventory in inventories:
        gpus = [row for row in inventory.status.devices if row.given_by]
        counts = Counter((gpu.resource, gpu.given_by, gpu.pod_needs) for gpu in gpus)
        for (resource, method, needs), count in counts.items():
            message = (
                f"{count} of {resource} passed to containers by {method}; a pod needs {needs or 'no extra settings'}"
            )
            yield Finding(level=Level.OK, subject=f"node/{inventory.metadata.name}", message=message)


def check_webhook(configuration: WebhookConfiguration | None, pods: Iterable[Pod]) -> Iterator[Finding]:
    subject = f"mutatingwebhookconfiguration/{names.WEBHOOK_CONFIGURATION}"
    if configuration is None:
        pinned = [f"{pod.namespace}/{pod.name}" for pod in pods if not pod.ended and _has_pin(pod)]
        if pinned:
            message = f"is not installed, so no node is picked for the pinned pods {format_short_list(pinned)}"
            yield _build_warning(subject, message, "Run `kubectl apply -k manifests/pins`.")
        return
    if not all(hook.ca_bundle for hook in configuration.webhooks):
        remedy = "The operator sets it when it runs with --pins. Make your GitOps tool ignore that field."
        yield _build_problem(subject, "has no caBundle, so no pinned pod can be created", remedy)
    # The webhook for deletions is meant to be skipped while no operator answers.
    if any(hook.failure_policy != "Fail" and hook.operations != ["DELETE"] for hook in configuration.webhooks):
        remedy = "Set failurePolicy to Fail."
        yield _build_problem(subject, "lets pinned pods through while the operator is down", remedy)


def _has_pin(pod: Pod) -> bool:
    try:
        return read_pin(pod.annotations) is not None
    except InputError:  # An invalid pin still shows that the user wanted one.
        return True


def _is_overdue(created_at: datetime | None, at: datetime) -> bool:
    return created_at is not None and at - created_at > _GRACE_PERIOD


def check_bindings(bindings: Iterable[DeviceBinding], pods: Iterable[Pod], at: datetime) -> Iterator[Finding]:
    """Reports the pending and degraded bindings, and the gated pods for which the operator has written no binding."""
    pods_with_binding = set()
    for binding in bindings:
        pods_with_binding.add(binding.spec.pod_uid)
        status = binding.status
        if status.phase in (Phase.PENDING, Phase.DEGRADED) and status.reason:
            build_finding = _build_problem if status.phase is Phase.DEGRADED else _build_warning
            subject = f"pod/{binding.metadata.namespace}/{binding.spec.pod_name}"
            remedy = REMEDIES.get(status.reason, "See `kubectl describe devicebinding`.")
            # A binding has no field that marks a deadlocked rollout. The operator only adds this text to the message.
            if ROLLOUT_REMEDY in (status.message or ""):
                remedy = f"Give the workload's rollingUpdate {ROLLOUT_REMEDY} and maxUnavailable: 1."
            yield build_finding(subject, f"{status.phase}, {status.reason}: {status.message}", remedy)
    for pod in pods:
        is_gated = any(gate.name == names.SCHEDULING_GATE for gate in pod.gates)
        if is_gated and pod.uid not in pods_with_binding and _is_overdue(pod.created_at, at):
            remedy = "Check that the operator runs with --pins. After an uninstall, see `devledger cleanup`."
            yield _build_problem(
                f"pod/{pod.namespace}/{pod.name}",
                "is held by devledger's scheduling gate, and has no binding that says why",
                remedy,
            )


def check_reservations(inventories: Iterable[DeviceInventory], pods: Iterable[Pod], at: datetime) -> Iterator[Finding]:
    """Lists the reserved devices of each pod, and warns of reservations that their pod is unlikely to use."""
    pod_by_uid = {pod.uid: pod for pod in pods}
    devices_by_pod: defaultdict[str, list[str]] = defaultdict(list)
    placed_pods = set()  # The others only wait in line for their devices.
    for inventory in inventories:
        for reserved in list_reserved_devices(inventory.metadata.name, inventory.status, pod_by_uid):
            devices_by_pod[reserved.pod_uid].append(f"{reserved.node}/{reserved.device}")
            if reserved.containers:
                placed_pods.add(reserved.pod_uid)

    for uid, devices in devices_by_pod.items():
        verb = "are" if len(devices) > 1 else "is"
        message = f"{format_short_list(devices)} {verb} reserved for it"
        pod = pod_by_uid.get(uid)
        if pod is None:
            yield _build_warning(
                f"pod {uid}", f"is gone, but {message}", "The operator removes reservations. Check that it is running."
            )
            continue
        subject = f"pod/{pod.namespace}/{pod.name}"
        if uid in placed_pods and _is_ignored_by_scheduler(pod, at):
            remedy = "Check that this scheduler exists and is running. The reservation expires by itself."
            message += f", but the scheduler {pod.scheduler_name} has not tried to schedule it"
            yield _build_warning(subject, message, remedy)
        else:
            yield Finding(level=Level.OK, subject=subject, message=message)


def _is_ignored_by_scheduler(pod: Pod, at: datetime) -> bool:
    if pod.node_name or pod.gates or any(condition.type == "PodScheduled" for condition in pod.conditions):
        return False
    # Only the default scheduler gets a grace period, since any other name may be that of no scheduler at all.
    return pod.scheduler_name != "default-scheduler" or _is_overdue(pod.created_at, at)


def describe_unavailable_archive(service: ApiService, cause: str) -> Finding:
    if service.available != "True" and service.message:  # The API server knows best why it cannot reach the archive.
        cause = service.message
    return _build_problem(
        f"apiservice/{archive.API_SERVICE}",
        f"is unavailable ({cause}). Until it responds or is removed, no namespace can finish being deleted",
        f"Read `kubectl -n {service.namespace} logs deploy/{archive.NAME}`. "
        "The operator removes this APIService within 15 seconds. "
        f"If no operator runs, use `kubectl delete apiservice {archive.API_SERVICE}`. The archive's data is kept.",
    )


def check_archive(status: archive.ArchiveStatus, missing_periods: Iterable[MissingPeriod]) -> Iterator[Finding]:
    """Checks that the archive keeps up with the nodes' histories, and has lost no holds."""
    subject = f"deployment/{archive.NAME}"
    if status.problem:
        remedy = "Restart the database, or give it more space. Until then, each node's history keeps its latest holds."
        yield _build_problem(subject, f"cannot use its database: {status.problem}", remedy)
    elif status.behind:
        remedy = "It catches up by itself after a start or an outage. If this lasts, give it or its database more CPU."
        yield _build_warning(subject, f"lags behind the histories of {format_short_list(status.behind)}", remedy)
    for period in missing_periods:
        # A period without a node or a start comes from the retention or from the installation, and is expected.
        if period.node and period.since:
            yield _build_warning(
                f"node/{period.node}",
                f"holds that ended from {format_time(period.since)} to {format_time(period.until)} may be missing",
                "They cannot be recovered. An answer that covers that period warns that it may be incomplete.",
            )


def check_cordons(cordons: Iterable[DeviceCordon], at: datetime) -> Iterator[Finding]:
    for cordon in cordons:
        name, status = cordon.metadata.name, cordon.status
        is_pending = status.phase in (None, CordonPhase.PENDING)
        # A cordon that waits for a holder or for a repair works as it should, however long that takes.
        is_stuck = is_pending and not status.waiting_for and _is_overdue(cordon.metadata.creation_timestamp, at)
        if status.phase in _NOT_IN_FORCE or is_stuck:
            message = f"is not in force: {status.message or 'the operator has not processed it'}"
            yield _build_warning(f"devicecordon/{name}", message, f"Fix that, or run `kubectl delete dcordon {name}`.")


def check_admission(pods: Iterable[Pod]) -> Iterator[Finding]:
    for pod in pods:
        if pod.phase == "Failed" and pod.reason == "UnexpectedAdmissionError" and pod.resources:
            replaced = "Its controller replaces it" if pod.owners else "It has no controller, so create it again"
            yield _build_warning(
                f"pod/{pod.namespace}/{pod.name}",
                f"failed with UnexpectedAdmissionError on {pod.node_name}, which happens after a reboot when "
                "the kubelet starts before the device plugin has registered",
                f"{replaced}. Delete the failed pod with `kubectl -n {pod.namespace} delete pod {pod.name}`.",
            )


def check_permissions(inventories: Iterable[DeviceInventory], pods: Iterable[SecuredPod]) -> Iterator[Finding]:
    """Reports the containers that hold a device whose file they may not open."""
    running_pods = {pod.uid: pod for pod in pods if not pod.ended}
    for inventory in inventories:
        row_by_id = {(row.resource, row.id): row for row in inventory.status.devices}
        for assignment in inventory.status.assignments:
            pod = running_pods.get(assignment.pod_uid)
            if pod is None:
                continue
            for device_id in assignment.replicas:
                row = row_by_id.get((assignment.resource, device_id))
                remedy = suggest_permission_fix(pod, assignment.container, row) if row else None
                if remedy:
                    message = f"container {assignment.container} runs as non-root and cannot open {device_id}"
                    yield _build_warning(f"pod/{pod.namespace}/{pod.name}", message, remedy)
