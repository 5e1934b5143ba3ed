"""`devledger doctor`: checks an installation, and names the remedy for each problem."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api import names
from devledger.api.kinds import DeviceBinding, DeviceInventory
from devledger.api.model import Metadata, now
from devledger.cli import checks
from devledger.cli.checks import Finding, Level
from devledger.cli.connection import Context, Kubeconfig, UnusedAllNamespaces, open_cluster
from devledger.cli.documents import parse
from devledger.cli.output import Format, Output, printable, show
from devledger.cli.pod_access import SecuredPod
from devledger.cluster import kinds

if TYPE_CHECKING:
    from devledger.cli.cluster_access import Cluster

_SHOWN = 10
Report = dict[str, list[Finding]]


class _Examination:
    """Reads what each check needs when it is its turn, so that a missing right costs only that check."""

    def __init__(self, cluster: "Cluster", namespace: str) -> None:
        self.cluster, self.namespace = cluster, namespace
        self.installed = True

    @cached_property
    def inventories(self) -> list[DeviceInventory]:
        return list(self.cluster.inventories())

    @cached_property
    def pods(self) -> list[SecuredPod]:
        return [pod for pod in self.cluster.read(SecuredPod, kinds.PODS) if pod.resources or pod.gates]

    def report(self) -> Report:
        report = {
            "CRDs": self._run(self._definitions, "all four are installed"),
            "Pod Security": self._run(self._pod_security, "the namespace admits the agent"),
            "Operator": self._run(self._operator, "one leads"),
            "Pins": self._run(self._webhook, "the webhook is in order, or is not installed and not needed"),
            "Admission": self._run(lambda: checks.admission(self.pods), "the kubelet has failed no pod over a device"),
        }
        if self.installed:
            report |= {
                "Agents": self._run(self._agents, "every node's inventory is ready"),
                "Bindings": self._run(self._bindings, "none waits or is degraded"),
                "Permissions": self._run(
                    lambda: checks.permissions(self.inventories, self.pods), "no pod lacks its device's group"
                ),
            }
        return report

    def _run(self, check: Callable[[], Iterable[Finding]], well: str) -> list[Finding]:
        try:
            findings = sorted(check(), key=lambda finding: finding.level is not Level.PROBLEM)
        except self.cluster.Forbidden as error:
            return [Finding(level=Level.SKIPPED, message=str(error), remedy="Run doctor as a user who may read that.")]
        return findings or [Finding(level=Level.OK, message=well)]

    def _definitions(self) -> Iterator[Finding]:
        ours = (kinds.INVENTORIES, kinds.PROFILES, kinds.BINDINGS, kinds.HISTORIES)
        missing = [name for kind in ours if not self.cluster.get(kinds.CRDS, name := f"{kind.plural}.{names.GROUP}")]
        self.installed = not missing
        return checks.definitions(missing)

    def _pod_security(self) -> Iterator[Finding]:
        found = self.cluster.get(kinds.NAMESPACES, self.namespace)
        return checks.pod_security(self.namespace, found and parse(Metadata, found["metadata"], "Namespace").labels)

    def _operator(self) -> Iterator[Finding]:
        found = self.cluster.get(kinds.LEASES, names.OPERATOR_LEASE, self.namespace)
        return checks.operator(parse(checks.Lease, found, "Lease") if found else None, self.namespace, now())

    def _webhook(self) -> Iterator[Finding]:
        if found := self.cluster.get(kinds.WEBHOOKS, names.WEBHOOK_CONFIGURATION):
            return checks.webhook(parse(checks.WebhookConfiguration, found, names.WEBHOOK_CONFIGURATION), ())
        return checks.webhook(None, self.pods)

    def _agents(self) -> Iterator[Finding]:
        return checks.agents(self.inventories, self.cluster.nodes(), self.namespace)

    def _bindings(self) -> Iterator[Finding]:
        try:
            pods = self.pods
        except self.cluster.Forbidden:
            pods = []
        return checks.bindings(self.cluster.read(DeviceBinding, kinds.BINDINGS), pods, now())


def lines(report: Report, most: int | None) -> Iterator[str]:
    """The report as text, with at `most` so many findings of a check. A table would cut the remedies short."""
    for check, findings in report.items():
        for finding in findings[:most]:
            yield f"{finding.level:<9}{': '.join(filter(None, (check, finding.subject, finding.message)))}"
            if finding.remedy:
                yield f"{'':<9}{finding.remedy}"
        if most and len(findings) > most:
            yield f"{'':<9}{check}: {len(findings) - most} more; -o wide lists them all."


def doctor(
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", metavar="NAME", help="The namespace that devledger is installed in.")
    ] = names.DEFAULT_NAMESPACE,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    all_namespaces: UnusedAllNamespaces = False,
) -> None:
    """Check an installation, and name the remedy for each problem."""
    with open_cluster(kubeconfig, context) as cluster:
        report = _Examination(cluster, namespace).report()
    found = [{"check": check, **finding.to_json()} for check, findings in report.items() for finding in findings]
    if output in (Format.TABLE, Format.WIDE):
        print(*map(printable, lines(report, _SHOWN if output is Format.TABLE else None)), sep="\n")
    else:
        keys = ("check", "level", "subject", "message", "remedy")
        show(output, [key.upper() for key in keys], ([finding.get(key) for key in keys] for finding in found), found)
    levels = {finding["level"] for finding in found}
    if Level.PROBLEM in levels or levels == {Level.SKIPPED}:
        raise typer.Exit(1)
