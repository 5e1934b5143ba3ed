"""`devledger explain`: where a pod would go, or why not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.kinds import DeviceBinding, Phase
from devledger.api.model import Json
from devledger.api.reasons import Trouble, Waiting
from devledger.cli.connection import Context, Kubeconfig, UnusedAllNamespaces, open_cluster
from devledger.cli.documents import parse
from devledger.cli.explain_files import Snapshot, read_pod, read_snapshot
from devledger.cli.output import Format, Output, printable, say, show
from devledger.cluster import kinds
from devledger.placement.admission import refusal
from devledger.placement.decide import Release, Send, Wait, likely_place, plan, scheduled_by_hami
from devledger.placement.nodes import node_view
from devledger.placement.pins import listing, read_pin

if TYPE_CHECKING:
    from devledger.cli.cluster_access import Cluster


@dataclass(frozen=True)
class Place:
    node: str | None
    """None where devledger has no say in it."""
    devices: list[str] = field(default_factory=list)
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class NoPlace:
    reason: str
    message: str


def predict(pod: Pod, snapshot: Snapshot, earlier: Sequence[Pod] = ()) -> Place | NoPlace:
    """What the operator would decide for `pod`, after the `earlier` pods that wait at its gate."""
    by_node = {inventory.metadata.name: inventory for inventory in snapshot.inventories}
    for name, inventory in by_node.items():
        own = [one for one in inventory.status.assignments if one.pod_uid == pod.uid and not one.ended_at]
        if own:
            held = dict.fromkeys(device.id for assignment in own for device in assignment.devices)
            return Place(name, list(held), ["The pod is there already."])
    views = [node_view(inventory, snapshot.nodes.get(name)) for name, inventory in by_node.items()]
    decision = plan([*earlier, pod], views)[pod.uid]
    if isinstance(decision, Wait) and decision.reason is Waiting.INVALID_PIN:
        return NoPlace(decision.reason, decision.message)
    if refused := refusal(pod, by_node.get(pod.node_name or "")):
        return NoPlace(Waiting.NOT_STEERABLE, f"refused at creation: {refused}")
    notes = []
    if isinstance(decision, Release):
        if scheduled_by_hami(pod):
            return Place(None, notes=["HAMi's scheduler picks the devices, and devledger verifies the pin afterwards."])
        if not pod.resources:
            return Place(pod.node_name, notes=["The pod asks no device plugin for a device."])
        kept_off = f", but not {listing(decision.avoid_nodes)}" if decision.avoid_nodes else ""
        notes.append(f"The gate is lifted at once, and the scheduler may pick any node{kept_off}.")
        decision = likely_place(pod, views)
    if isinstance(decision, Wait):
        return NoPlace(decision.reason, decision.message)
    return Place(decision.node, decision.devices, [*notes, *_caveats(pod, decision, snapshot)])


def _caveats(pod: Pod, send: Send, snapshot: Snapshot) -> Iterator[str]:
    if not read_pin(pod.annotations):
        yield "The pod has no pin, so the scheduler may pick another node."
    if pod.resources - {reservation.resource for reservation in send.reservations}:
        yield "Another plugin makes the final choice among the node's devices."
    if (pod.node_selector or pod.node_terms) and send.node not in snapshot.nodes:
        yield f"Without the Node {send.node}, its labels were not checked against the pod's selector and affinity."


def reported(pod: Pod, binding: DeviceBinding | None) -> Place | NoPlace | None:
    """What has happened to the pod so far, where that leaves nothing to predict."""
    status = binding.status if binding and binding.spec.pod_uid == pod.uid else None
    if status and status.reason in (Trouble.WRONG_DEVICE, Waiting.UNSCHEDULABLE):
        return NoPlace(status.reason or "", status.message or "")
    if not pod.node_name:
        return None
    if status and status.devices:
        trouble = [f"{status.reason}: {status.message}"] if status.phase is Phase.DEGRADED else []
        notes = ["The pod has ended." if pod.ended else "The pod is there already.", *trouble]
        return Place(pod.node_name, list(dict.fromkeys(device.id for device in status.devices)), notes)
    if pod.phase == "Failed" and pod.reason:
        return NoPlace(pod.reason, f"the pod failed on {pod.node_name} before it got a device")
    return Place(pod.node_name, notes=["The pod is there already, and no device is known for it."])


def _waiting_before(cluster: "Cluster", pod: Pod) -> list[Pod]:
    def place_in_line(one: Pod) -> tuple[float, str, str]:
        return one.created_at.timestamp() if one.created_at else float("inf"), one.namespace, one.name

    try:
        unscheduled = cluster.read(Pod, kinds.PODS, fields="spec.nodeName=")
        gated = [one for one in unscheduled if any(gate.name == names.SCHEDULING_GATE for gate in one.gates)]
    except cluster.Forbidden:
        say("You may not list all pods, so those that wait ahead of this one were not counted.")
        return []
    ahead = (one for one in gated if not one.deleted_at and place_in_line(one) < place_in_line(pod))
    return sorted(ahead, key=place_in_line)


def _predict_live(cluster: "Cluster", pod: Pod) -> Place | NoPlace:
    snapshot = Snapshot(list(cluster.inventories()), cluster.nodes())
    return predict(pod, snapshot, _waiting_before(cluster, pod))


def _explain_live(cluster: "Cluster", name: str, namespace: str, snapshot: Snapshot | None) -> Place | NoPlace:
    found = cluster.get(kinds.PODS, name, namespace)
    if found is None:
        say(f'devledger: no pod "{name}" in namespace {namespace}; for a file, use -f')
        raise typer.Exit(1)
    pod = parse(Pod, found, f"Pod/{name}")
    if snapshot:
        return predict(pod, snapshot)
    found = cluster.get(kinds.BINDINGS, name, namespace)
    binding = parse(DeviceBinding, found, f"DeviceBinding/{name}") if found else None
    try:
        return reported(pod, binding) or _predict_live(cluster, pod)
    except cluster.Forbidden:
        if not (binding and binding.spec.pod_uid == pod.uid and binding.status.reason):
            raise
        return NoPlace(binding.status.reason, binding.status.message or "")


def _show(output: Format, answer: Place | NoPlace) -> None:
    if isinstance(answer, Place):
        document: Json = {"node": answer.node, "devices": answer.devices}
        show(output, ("NODE", "DEVICES"), [(answer.node, ",".join(answer.devices))], document)
        for note in answer.notes:
            say(note)
    elif output in (Format.TABLE, Format.WIDE):
        # The message is the answer, and a table would cut it to fit.
        print(printable(f"{answer.reason}: {answer.message}"))
    else:
        document = {"reason": str(answer.reason), "message": answer.message}
        show(output, ("REASON", "MESSAGE"), [(answer.reason, answer.message)], document)


def explain(
    pod: Annotated[
        str | None, typer.Argument(metavar="[POD]", help="A pod in the cluster, or one of several in the file.")
    ] = None,
    filename: Annotated[
        str | None, typer.Option("--filename", "-f", metavar="FILE", help="A pod, Job or Deployment; - is stdin.")
    ] = None,
    inventories: Annotated[
        str | None, typer.Option(metavar="FILE", help="Inventories to use in place of the cluster's.")
    ] = None,
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", metavar="NAME", help="POD's namespace.")] = None,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    all_namespaces: UnusedAllNamespaces = False,
) -> None:
    """Show where a pod would go, or why not."""
    if not pod and not filename:
        raise InputError("name a pod, or give -f FILE")
    if filename == inventories == "-":
        raise InputError("only one of -f and --inventories can read standard input")
    name = pod and pod.removeprefix("pod/").removeprefix("pods/")
    # The question about a file is where its pod goes once other gates have let it through.
    written = read_pod(filename, name).replace(gates=[]) if filename else None
    snapshot = None if inventories is None else read_snapshot(inventories)
    if written and snapshot:
        answer = predict(written, snapshot)
    else:
        with open_cluster(kubeconfig, context) as cluster:
            if written:
                answer = _predict_live(cluster, written)
            else:
                answer = _explain_live(cluster, name or "", namespace or cluster.namespace, snapshot)
    _show(output, answer)
    if isinstance(answer, NoPlace):
        raise typer.Exit(1)
