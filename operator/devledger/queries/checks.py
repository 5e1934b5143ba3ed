"""What `doctor` looks for. Each check takes objects and gives its findings, none where all is well."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from enum import StrEnum

from pydantic import AliasPath, Field

from devledger.api import archive, names
from devledger.api.cordon import CordonPhase, DeviceCordon
from devledger.api.core import CoreModel, Named, Pod
from devledger.api.errors import InputError
from devledger.api.kinds import DeviceBinding, DeviceInventory, Phase
from devledger.api.model import Model, Time, format_time
from devledger.api.reasons import DegradedReason, InventoryReason, Waiting
from devledger.api.status import SourceState
from devledger.history.tier import Lapse
from devledger.placement.pins import format_short_list, read_pin
from devledger.placement.rollouts import DEADLOCK_REMEDY as ROLLOUT_REMEDY
from devledger.queries.pod_access import SecuredPod, locked_out
from devledger.queries.reservations import kept

_ENFORCE = "pod-security.kubernetes.io/enforce"
_GATE_PATIENCE = timedelta(minutes=1)
_NOT_IN_FORCE = (CordonPhase.NOT_FOUND, CordonPhase.NOT_ENFORCED)

# With these, pods get the wrong hardware or none, or the inventory is not whole. A glob may well match nothing.
_GRAVE_PROBLEMS = (
    *("DeviceInTwoResources", "MixedDevices", InventoryReason.STATUS_TOO_LARGE),
    *("DRAUnavailable", "FeatureGateOff", "DeviceClassMissing", "ClaimNotServed"),
)

_AGENT_PODS = "`kubectl -n {namespace} get pods -o wide` should show a running agent on the node; read its log."
_REMEDIES: Mapping[str, str] = {
    InventoryReason.WAITING_FOR_AGENT: f"{_AGENT_PODS} Without one, check the DaemonSet's tolerations.",
    InventoryReason.AGENT_SILENT: _AGENT_PODS,
    InventoryReason.NODE_NOT_FOUND: "Delete the inventory if the node is gone for good, or correct its name.",
    InventoryReason.INVALID_SPEC: "Correct that field. Until then the resource's last good configuration serves.",
    InventoryReason.TOO_MANY_DEVICES: "Narrow the resource's globs, or lower its `count`.",
    InventoryReason.STATUS_TOO_LARGE: "Shorten the devices' attributes, or list fewer devices on this node.",
    InventoryReason.STATUS_NOT_WRITTEN: "Mend what the API server refuses. Until then the inventory is out of date.",
    "DeviceInTwoResources": "List the device in one resource only, or two pods may get it at once.",
    "MixedDevices": "Pair the group's paths as the message says, or a pod gets parts of two devices.",
    "GlobMatchesNothing": "Correct the glob, unless this node is meant to lack the device.",
    "DRAUnavailable": "Upgrade Kubernetes to 1.34 or later, or remove `via: DRA` from the resource.",
    "FeatureGateOff": "Add the gate to --feature-gates of the components that the message names, and restart them.",
    "DeviceClassMissing": "The operator makes the class. Check that it runs, and that its role covers deviceclasses.",
    "PluginRemembered": "Nothing: the operator removes the entry as soon as the kubelet allows it.",
    "StaleAllocatable": "If this lasts, check that the operator runs and may patch nodes/status.",
    "ClaimOutlivesPod": "Delete the finished pod. For a Job, set ttlSecondsAfterFinished.",
    "ClaimNotServed": "Delete the pod, so that its replacement gets a device that is still offered.",
    "VariablesIncomplete": "Put the container's devices into one claim, and let it take that whole.",
    "NoMemoryToShare": "Give the group the attribute memoryMiB, or remove shareMemory.",
    "AttributesNotPublished": "Give the devices fewer attributes, or select by none of these.",
    InventoryReason.SOURCE_FAILED: "Mend what the message names. The agent tries again by itself.",
    InventoryReason.DEVICES_MISSING: "Look at `devledger devices --node {name}`. Repair the device, or lower `expect`.",
    InventoryReason.BUDGET_EXCEEDED: "Find why so many nodes fail at once, or raise --disruption-budget.",
    DegradedReason.WRONG_DEVICE: "The pod is failed so that its controller replaces it. Create a bare pod again.",
    DegradedReason.DOUBLE_ALLOCATED: "Delete one of the pods, and look for an exporter polling the kubelet's List.",
    DegradedReason.DEVICE_REMOVED: "Plug the device in again, or delete the pod.",
    DegradedReason.DEVICE_UNHEALTHY: "Repair the device. `devledger devices -o wide` gives the cause.",
    DegradedReason.DEVICE_MOVED: "Delete the pod, so that its replacement gets the device under its new number.",
    DegradedReason.PIN_VIOLATED: "Delete the pod. A pin holds only where devledger serves or picks the node.",
    DegradedReason.DEVICE_CORDONED: "`kubectl get dcordon` says who took the device out of service, and why. "
    "`devledger uncordon ID` puts it back.",
    DegradedReason.DEVICE_FULL: "Delete the pod, so that its replacement gets a device with room.",
    Waiting.CARD_UUID_MISMATCH: "Compare the pin with `devledger devices`, and create the pod again with other IDs.",
    Waiting.CARD_TYPE_MISMATCH: "Try the selector with `devledger devices --select`, and create the pod again.",
    Waiting.INSUFFICIENT_MEMORY: "Wait for the shares that `devledger who ID` names, ask for less, or set shareMemory.",
    Waiting.CLAIM_REFUSED: "Mend what the API server objects to. For a quota, raise it or wait.",
    Waiting.EXCLUSIVE_CONFLICT: "Wait for the device's other holders, or set allowExclusive where it is missing.",
    Waiting.DEVICE_BUSY: "Nothing: the pod starts when the holders that `devledger who ID` names have ended.",
    Waiting.NUMA_NOT_FIT: "Ask for a number that the topology accepts, or wait until such a set is free.",
    Waiting.NOT_STEERABLE: "List all of a node's devices in `use`, or let devledger serve the resource.",
    Waiting.NO_ELIGIBLE_NODE: "Change the pod's selector, affinity or tolerations, or bring the node back.",
    Waiting.INVALID_PIN: "Create the pod again with the annotation corrected.",
    Waiting.OTHER_GATES: "Nothing: the owner of the other gate lifts it first.",
    Waiting.UNSCHEDULABLE: "Make room on that node, or create the pod again. Its Events say what is lacking.",
}


class Level(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    PROBLEM = "problem"


class Finding(Model):
    check: str = ""
    level: Level
    subject: str | None = None
    message: str
    remedy: str | None = None


class Lease(CoreModel):
    holder: str = Field(default="", validation_alias=AliasPath("spec", "holderIdentity"))
    renewed_at: Time | None = Field(default=None, validation_alias=AliasPath("spec", "renewTime"))
    seconds: int = Field(default=15, validation_alias=AliasPath("spec", "leaseDurationSeconds"))

    def held(self, moment: datetime) -> bool:
        # Twice its duration, since this machine's clock need not agree with the operator's.
        return bool(self.holder and self.renewed_at and (moment - self.renewed_at).total_seconds() < 2 * self.seconds)


class Webhook(Named):
    ca_bundle: str = Field(default="", validation_alias=AliasPath("clientConfig", "caBundle"))
    failure_policy: str = "Fail"


class WebhookConfiguration(CoreModel):
    webhooks: list[Webhook] = Field(default_factory=list)


class ApiService(CoreModel):
    namespace: str = Field(default="", validation_alias=AliasPath("spec", "service", "namespace"))
    message: str = Field(default="", validation_alias=AliasPath("status", "conditions", 0, "message"))
    available: str = Field(default="", validation_alias=AliasPath("status", "conditions", 0, "status"))


def _problem(subject: str, message: str, remedy: str) -> Finding:
    return Finding(level=Level.PROBLEM, subject=subject, message=message, remedy=remedy)


def _warning(subject: str, message: str, remedy: str) -> Finding:
    return Finding(level=Level.WARNING, subject=subject, message=message, remedy=remedy)


def definitions(missing: Collection[str], *, vital: bool = True) -> Iterator[Finding]:
    if missing:
        found = _problem if vital else _warning
        yield found("CRDs", f"{format_short_list(missing, 6)}: not installed", "Run `kubectl apply -k manifests`.")


def pod_security(namespace: str, labels: Mapping[str, str] | None) -> Iterator[Finding]:
    subject, remedy = f"namespace/{namespace}", f"Run `kubectl label --overwrite ns {namespace} {_ENFORCE}=privileged`."
    if labels is None:
        yield _problem(subject, "does not exist", "Install devledger, or name its namespace with -n.")
    elif _ENFORCE not in labels:
        yield _warning(subject, "has no Pod Security label, so a strict cluster default would refuse the agent", remedy)
    elif labels[_ENFORCE] != "privileged":
        yield _problem(subject, f"enforces {labels[_ENFORCE]}, which refuses the agent's host mounts", remedy)


def operator(lease: Lease | None, namespace: str, moment: datetime) -> Iterator[Finding]:
    if not (lease and lease.held(moment)):
        last = f"since {format_time(lease.renewed_at)}" if lease and lease.renewed_at else "yet"
        yield _problem(
            f"lease/{names.OPERATOR_LEASE}",
            f"no operator has led {last}, so bindings and conditions are not kept up",
            f"Read `kubectl -n {namespace} logs deployment/devledger-operator`.",
        )


def agents(inventories: Iterable[DeviceInventory], nodes: Iterable[str], namespace: str) -> Iterator[Finding]:
    unseen = set(nodes)
    for inventory in inventories:
        unseen.discard(inventory.metadata.name)
        yield from _inventory(inventory, namespace)
    for name in sorted(unseen):
        yield _problem(f"node/{name}", "has no inventory", "The operator creates it. Check that it runs.")


def _inventory(inventory: DeviceInventory, namespace: str) -> Iterator[Finding]:
    name, status = inventory.metadata.name, inventory.status
    subject = f"deviceinventory/{name}"
    told = ""
    if not status.conditions:
        yield _problem(subject, "has no conditions", "The operator writes them. Check that it runs.")
    for condition in status.conditions:
        if condition.status != "True":
            remedy = _REMEDIES.get(condition.reason, "See `kubectl describe dinv {name}`.")
            # An inventory from Git may come before its node, or outlive it.
            report = _warning if condition.reason == InventoryReason.NODE_NOT_FOUND else _problem
            yield report(
                subject, f"{condition.reason}: {condition.message}", remedy.format(name=name, namespace=namespace)
            )
            told += condition.message
    for source in status.sources:
        if source.state is SourceState.FAILED and source.message not in told:
            yield _problem(subject, f"{source.name}: {source.message}", _REMEDIES[InventoryReason.SOURCE_FAILED])
    for problem in status.problems:
        if problem.message not in told:
            remedy = "Correct that field of the spec." if problem.field else "Mend on the node what the message names."
            report = _problem if problem.reason in _GRAVE_PROBLEMS else _warning
            message = ": ".join(filter(None, (problem.reason, problem.field, problem.message)))
            yield report(subject, message, _REMEDIES.get(problem.reason, remedy).format(name=name, namespace=namespace))


def gpus(inventories: Iterable[DeviceInventory]) -> Iterator[Finding]:
    """How each node gives its served NVIDIA GPUs. A fallback is no fault: it is all that some platforms have."""
    for inventory in inventories:
        ways = Counter((row.resource, row.given_by, row.pod_needs) for row in inventory.status.devices if row.given_by)
        for (resource, way, needs), count in ways.items():
            message = f"{count} of {resource} given by {way}; a pod needs {needs or 'nothing further'}"
            yield Finding(level=Level.OK, subject=f"node/{inventory.metadata.name}", message=message)


def webhook(configuration: WebhookConfiguration | None, pods: Iterable[Pod]) -> Iterator[Finding]:
    subject = f"mutatingwebhookconfiguration/{names.WEBHOOK_CONFIGURATION}"
    if configuration is None:
        if pinned := [f"{pod.namespace}/{pod.name}" for pod in pods if not pod.ended and _has_pin(pod)]:
            message = f"is not installed, so nothing picks a node for the pins of {format_short_list(pinned)}"
            yield _warning(subject, message, "Run `kubectl apply -k manifests/pins`.")
        return
    for hook in configuration.webhooks:
        if not hook.ca_bundle:
            remedy = "The operator fills it when it runs with --pins. Tell your GitOps tool to leave that field alone."
            yield _problem(subject, "has no caBundle, so no pinned pod can be created", remedy)
        if hook.failure_policy != "Fail":
            yield _problem(subject, "lets pinned pods through while the operator is down", "Set failurePolicy to Fail.")


def _has_pin(pod: Pod) -> bool:
    with suppress(InputError):
        return read_pin(pod.annotations) is not None
    return True


def bindings(found: Iterable[DeviceBinding], pods: Iterable[Pod], moment: datetime) -> Iterator[Finding]:
    answered = set()
    for binding in found:
        answered.add(binding.spec.pod_uid)
        status = binding.status
        if status.phase in (Phase.PENDING, Phase.DEGRADED) and status.reason:
            report = _problem if status.phase is Phase.DEGRADED else _warning
            subject = f"pod/{binding.metadata.namespace}/{binding.spec.pod_name}"
            remedy = _REMEDIES.get(status.reason, "See `kubectl describe devicebinding`.")
            if ROLLOUT_REMEDY in (status.message or ""):
                remedy = f"Give the workload's rollingUpdate {ROLLOUT_REMEDY} and maxUnavailable: 1."
            yield report(subject, f"{status.phase}, {status.reason}: {status.message}", remedy)
    for pod in pods:
        overdue = pod.created_at and moment - pod.created_at > _GATE_PATIENCE
        if overdue and pod.uid not in answered and any(gate.name == names.SCHEDULING_GATE for gate in pod.gates):
            remedy = "Check that the operator runs with --pins. After an uninstall, see `devledger cleanup`."
            yield _problem(
                f"pod/{pod.namespace}/{pod.name}", "is held by devledger's gate, with no reason given", remedy
            )


def reservations(inventories: Iterable[DeviceInventory], pods: Iterable[Pod], moment: datetime) -> Iterator[Finding]:
    by_uid = {pod.uid: pod for pod in pods}
    devices: defaultdict[str, list[str]] = defaultdict(list)
    placed = set()
    for inventory in inventories:
        for one in kept(inventory.metadata.name, inventory.status, by_uid):
            devices[one.pod_uid].append(f"{one.node}/{one.device}")
            placed.update([one.pod_uid] if one.containers else [])
    for uid, own in devices.items():
        message, pod = f"{format_short_list(own)} {'are' if own[1:] else 'is'} kept for it", by_uid.get(uid)
        if pod is None:
            yield _warning(f"pod {uid}", f"is gone, but {message}", "The operator frees them. Check that it runs.")
            continue
        subject, overdue = (
            f"pod/{pod.namespace}/{pod.name}",
            pod.created_at and moment - pod.created_at > _GATE_PATIENCE,
        )
        unseen = not (pod.node_name or pod.gates or any(each.type == "PodScheduled" for each in pod.conditions))
        if uid in placed and unseen and (overdue or pod.scheduler_name != "default-scheduler"):
            remedy = "Check that this scheduler exists and runs. The reservation lapses by itself."
            yield _warning(subject, f"{message}, but the scheduler {pod.scheduler_name} has not looked at it", remedy)
        else:
            yield Finding(level=Level.OK, subject=subject, message=message)


def archive_unavailable(service: ApiService, cause: str) -> Finding:
    return _problem(
        f"apiservice/{archive.API_SERVICE}",
        f"is unavailable ({cause if service.available == 'True' else service.message or cause}). "
        "Until it answers or is removed, no namespace can finish being deleted",
        f"Read `kubectl -n {service.namespace} logs deploy/{archive.NAME}`. "
        f"To do without the archive, run `kubectl delete apiservice {archive.API_SERVICE}`; its data stays.",
    )


def archive_copying(status: archive.ArchiveStatus, lapses: Iterable[Lapse]) -> Iterator[Finding]:
    subject = f"deployment/{archive.NAME}"
    if status.problem:
        remedy = "Bring the database back, or give it room. Until then each node's DeviceHistory keeps its last holds."
        yield _problem(subject, f"cannot use its database: {status.problem}", remedy)
    elif status.behind:
        remedy = "It catches up by itself after a start or an outage. If this lasts, give it or its database more CPU."
        yield _warning(subject, f"lags behind the histories of {format_short_list(status.behind)}", remedy)
    for lapse in lapses:
        if lapse.node and lapse.since:
            yield _warning(
                f"node/{lapse.node}",
                f"holds that ended from {format_time(lapse.since)} to {format_time(lapse.until)} may be missing",
                "Nothing brings them back. Answers that reach into that time say so.",
            )


def cordons(found: Iterable[DeviceCordon], moment: datetime) -> Iterator[Finding]:
    for cordon in found:
        name, status = cordon.metadata.name, cordon.status
        overdue = moment - (cordon.metadata.creation_timestamp or moment) > _GATE_PATIENCE
        if status.phase in _NOT_IN_FORCE or (overdue and status.phase in (None, CordonPhase.PENDING)):
            message = f"is not in force: {status.message or 'the operator has not taken it up'}"
            yield _warning(f"devicecordon/{name}", message, f"Mend that, or run `kubectl delete dcordon {name}`.")


def admission(pods: Iterable[Pod]) -> Iterator[Finding]:
    for pod in pods:
        if pod.phase == "Failed" and pod.reason == "UnexpectedAdmissionError" and pod.resources:
            replaced = "Its controller replaces it" if pod.owners else "Nothing replaces it, so create it again"
            yield _warning(
                f"pod/{pod.namespace}/{pod.name}",
                f"failed with UnexpectedAdmissionError on {pod.node_name}, as pods do when a kubelet starts after a "
                "reboot before any device plugin has registered",
                f"{replaced}. Remove this one with `kubectl -n {pod.namespace} delete pod {pod.name}`.",
            )


def permissions(inventories: Iterable[DeviceInventory], pods: Iterable[SecuredPod]) -> Iterator[Finding]:
    running = {pod.uid: pod for pod in pods if not pod.ended}
    for inventory in inventories:
        rows = {(row.resource, row.id): row for row in inventory.status.devices}
        for assignment in inventory.status.assignments:
            pod = running.get(assignment.pod_uid)
            for held in assignment.replicas:
                row = rows.get((assignment.resource, held))
                if pod and row and (remedy := locked_out(pod, assignment.container, row)):
                    message = f"container {assignment.container} runs without root, and may not open {held}"
                    yield _warning(f"pod/{pod.namespace}/{pod.name}", message, remedy)
