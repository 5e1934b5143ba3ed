"""`devledger cleanup`: what an uninstall leaves behind. It reads none of devledger's own kinds, which may be gone."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api import names
from devledger.api.core import Node, Pod
from devledger.api.model import Model, now
from devledger.cli.checks import Lease
from devledger.cli.connection import AllNamespaces, Context, Kubeconfig, Namespace, open_cluster
from devledger.cli.output import Format, Output, say, show
from devledger.cluster import kinds

if TYPE_CHECKING:
    from devledger.cli.cluster_access import Cluster


class Leftover(Model):
    kind: str
    namespace: str | None = None
    name: str
    state: str


_ADVICE = {
    "Gated": "Gated pods never start without the operator. Delete them, and create them again without their pins.",
    "Installed": "No pinned pod can be created while the webhook is configured and no operator answers. "
    f"Run `kubectl delete mutatingwebhookconfiguration {names.WEBHOOK_CONFIGURATION}`.",
}


def _leftovers(cluster: "Cluster", namespace: str | None, dry_run: bool) -> Iterator[Leftover]:
    for node in cluster.read(Node, kinds.NODES):
        if any(taint.key == names.TAINT_KEY for taint in node.taints):
            if not dry_run:
                cluster.remove_taint(node.name, names.TAINT_KEY)
            yield Leftover(kind=kinds.NODES.kind, name=node.name, state="Tainted" if dry_run else "TaintRemoved")
    for pod in cluster.read(Pod, kinds.PODS, namespace, "spec.nodeName="):
        if any(gate.name == names.SCHEDULING_GATE for gate in pod.gates):
            yield Leftover(kind=kinds.PODS.kind, namespace=pod.namespace, name=pod.name, state="Gated")
    if cluster.get(kinds.WEBHOOKS, names.WEBHOOK_CONFIGURATION):
        yield Leftover(kind=kinds.WEBHOOKS.kind, name=names.WEBHOOK_CONFIGURATION, state="Installed")


def _operator_runs(cluster: "Cluster") -> bool:
    with suppress(cluster.Forbidden):
        leases = cluster.read(Lease, kinds.LEASES, fields=f"metadata.name={names.OPERATOR_LEASE}")
        return any(lease.held(now()) for lease in list(leases))
    return False


def cleanup(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the taints.")] = False,
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """After an uninstall, remove devledger's taints and list the pods that its gate still holds."""
    with open_cluster(kubeconfig, context) as cluster:
        if _operator_runs(cluster):
            say("An operator seems to be running still. It will put back the taints that it needs.")
        found = list(_leftovers(cluster, None if all_namespaces else namespace, dry_run))
    rows = ((one.kind, one.namespace, one.name, one.state) for one in found)
    show(output, ("KIND", "NAMESPACE", "NAME", "STATE"), rows, [one.to_json() for one in found], "Nothing is left.")
    for state, advice in _ADVICE.items():
        if any(one.state == state for one in found):
            say(advice)
