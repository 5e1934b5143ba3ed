"""The query behind `devledger doctor`: checks an installation, and gives a remedy for each problem.

This module reads the objects and runs the checks in order. The checks themselves are in `checks.py`.
"""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from devledger.api import archive, names
from devledger.api.cordon import DeviceCordon
from devledger.api.core import Node, Pod
from devledger.api.kinds import DeviceBinding, DeviceInventory
from devledger.api.model import Metadata, Model, now
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.history.filters import Filter
from devledger.queries import checks
from devledger.queries.archive import ArchiveClient, ArchiveDownError, is_archive_installed
from devledger.queries.archive_setup import check_retained_volumes, diagnose_unregistered_archive
from devledger.queries.budget import check_budget
from devledger.queries.checks import Finding, Level
from devledger.queries.handlers import check_handlers
from devledger.queries.measuring import describe_measuring
from devledger.queries.pod_access import SecuredPod
from devledger.queries.query import Answer
from devledger.queries.reader import Reader
from devledger.queries.strangers import check_strangers

_REPORT_MISSING_HOLDS_FOR = timedelta(days=7)


@dataclass(frozen=True)
class Doctor:
    namespace: str = names.DEFAULT_NAMESPACE
    """The namespace that devledger is installed in."""

    async def answer(self, cluster: Reader) -> Answer[Finding]:
        """Runs all checks. The answer has no gaps, because whatever could not be read is reported as a finding."""
        return Answer(await _CheckRunner(cluster, self.namespace).run_all())


def has_passed(findings: Iterable[Finding]) -> bool:
    """Returns whether no check found a problem, and at least one could run."""
    levels = {finding.level for finding in findings}
    return Level.PROBLEM not in levels and levels != {Level.SKIPPED}


class _MetadataOnly(Model):
    metadata: Metadata


class _CheckRunner:
    """Runs the checks. Each reads its own objects, so a missing permission skips only the checks that need it."""

    def __init__(self, cluster: Reader, namespace: str) -> None:
        self._cluster = cluster
        self._namespace = namespace
        self._has_required_crds = True  # This stays True if the user may not read CRDs.
        # Several checks need the inventories and the pods, so they are read only once.
        self._inventory_by_node: dict[str, DeviceInventory | None] | None = None
        self._pods: list[SecuredPod] | None = None

    async def run_all(self) -> list[Finding]:
        findings = await self._run("CRDs", self._check_crds, "all are installed")
        findings += await self._run("Pod Security", self._check_pod_security, "the namespace allows the agent's pods")
        findings += await self._run("Operator", self._check_operator)
        findings += await self._run(
            "Pins", self._check_webhook, "the webhook is configured correctly, or is not installed and no pod has a pin"
        )
        findings += await self._run(
            "Admission", self._check_admission, "no pod that requests a device was rejected by its kubelet"
        )
        findings += await self._run(
            "Archive", self._check_archive, "not installed, so only each node's latest holds are kept"
        )
        if not self._has_required_crds:
            return findings
        findings += await self._run("Agents", self._check_agents, "every node's inventory is ready")
        findings += await self._run("GPUs", self._describe_gpus, "devledger serves no NVIDIA GPUs")
        findings += await self._run("Measuring", self._describe_measuring, "no node reports on the use of any device")
        findings += await self._run("Bindings", self._check_bindings, "no binding is pending or degraded")
        findings += await self._run(
            "Unheld use", self._check_strangers, "no process is known to use a device without holding it"
        )
        findings += await self._run("Reservations", self._check_reservations, "no device is reserved for a pod")
        findings += await self._run(
            "Permissions", self._check_permissions, "no non-root container is known to lack access to its device"
        )
        findings += await self._run("Cordons", self._check_cordons, "all cordons are in force")
        findings += await self._run("Handlers", self._check_handlers, "no handler is failing")
        findings += await self._run("Budget", self._check_budget, "it holds back no taint and no eviction")
        return findings

    async def _run(
        self, title: str, check: Callable[[], Awaitable[Iterable[Finding]]], ok_message: str = ""
    ) -> list[Finding]:
        """Runs one check, and returns its findings with the problems first. If it has none, `ok_message` is shown."""
        try:
            findings = sorted(await check(), key=lambda finding: finding.level is not Level.PROBLEM)
        except ForbiddenError as error:
            remedy = "Run doctor as a user who has that permission."
            findings = [Finding(level=Level.SKIPPED, message=str(error), remedy=remedy)]

        for gap in self._cluster.gaps:  # These are the objects that did not parse.
            remedy = "If a later release wrote the object, use that release's devledger command."
            findings.append(Finding(level=Level.WARNING, message=gap.message, remedy=remedy))
        self._cluster.gaps.clear()

        if not findings:
            findings = [Finding(level=Level.OK, message=ok_message)]
        return [finding.replace(check=title) for finding in findings]

    async def _read_inventories_by_node(self) -> dict[str, DeviceInventory | None]:
        """An inventory that does not parse is None, so that its node is not reported as having none."""
        if self._inventory_by_node is None:
            inventory_by_node = {}
            async for item in self._cluster.items(kinds.INVENTORIES):
                node = item["metadata"]["name"]
                inventory_by_node[node] = self._cluster.parse(DeviceInventory, kinds.INVENTORIES, item)
            self._inventory_by_node = inventory_by_node
        return self._inventory_by_node

    async def _read_inventories(self) -> list[DeviceInventory]:
        inventory_by_node = await self._read_inventories_by_node()
        return [inventory for inventory in inventory_by_node.values() if inventory]

    async def _read_pods(self) -> list[SecuredPod]:
        """Returns the pods that request a device or have a scheduling gate."""
        if self._pods is None:
            self._pods = [pod async for pod in self._cluster.read(SecuredPod, kinds.PODS) if pod.resources or pod.gates]
        return self._pods

    async def _find_missing_crds(self, *expected: kinds.Kind) -> list[str]:
        missing = []
        for kind in expected:
            name = f"{kind.plural}.{names.GROUP}"
            if not await self._cluster.get(_MetadataOnly, kinds.CRDS, name):
                missing.append(name)
        return missing

    async def _check_crds(self) -> Iterable[Finding]:
        required = kinds.INVENTORIES, kinds.PROFILES, kinds.BINDINGS, kinds.HISTORIES
        missing_required = await self._find_missing_crds(*required)
        self._has_required_crds = not missing_required
        missing_optional = await self._find_missing_crds(kinds.CORDONS, kinds.HANDLERS)
        return checks.check_crds(missing_required, missing_optional)

    async def _check_pod_security(self) -> Iterable[Finding]:
        namespace = await self._cluster.get(_MetadataOnly, kinds.NAMESPACES, self._namespace)
        return checks.check_pod_security(self._namespace, namespace.metadata.labels if namespace else None)

    async def _check_operator(self) -> Iterable[Finding]:
        lease = await self._cluster.get(checks.Lease, kinds.LEASES, names.OPERATOR_LEASE, self._namespace)
        return checks.check_operator(lease, self._namespace, now())

    async def _check_webhook(self) -> Iterable[Finding]:
        configuration = await self._cluster.get(
            checks.WebhookConfiguration, kinds.WEBHOOKS, names.WEBHOOK_CONFIGURATION
        )
        pods = [] if configuration else await self._read_pods()  # They show whether a missing webhook is needed.
        return checks.check_webhook(configuration, pods)

    async def _check_admission(self) -> Iterable[Finding]:
        return checks.check_admission(await self._read_pods())

    async def _check_archive(self) -> Iterable[Finding]:
        service = await self._cluster.get(checks.ApiService, kinds.API_SERVICES, archive.API_SERVICE)
        if service is not None:
            findings = await self._check_registered_archive(service)
        elif await self._cluster.client.get(kinds.CLUSTER_ROLES, archive.NAME):
            findings = [await diagnose_unregistered_archive(self._cluster, self._namespace)]
        else:
            return []
        return findings + await check_retained_volumes(self._cluster)

    async def _check_registered_archive(self, service: checks.ApiService) -> list[Finding]:
        client = ArchiveClient(self._cluster)
        missing_periods = []
        try:
            # This has a short timeout, so an archive that hangs is noticed quickly.
            await is_archive_installed(self._cluster)
            status = await client.read_status()
            if not status.problem:
                coverage = await client.coverage(Filter(since=now() - _REPORT_MISSING_HOLDS_FOR))
                missing_periods = coverage.lapses
        except ArchiveDownError as error:
            return [checks.describe_unavailable_archive(service, str(error))]
        if findings := list(checks.check_archive(status, missing_periods)):
            return findings
        message = f"has copied all histories to {status.database}, and lost no holds recently"
        return [Finding(level=Level.OK, message=message)]

    async def _check_agents(self) -> Iterable[Finding]:
        inventory_by_node = await self._read_inventories_by_node()
        nodes_without_inventory = []
        with suppress(ForbiddenError):
            nodes = self._cluster.read(Node, kinds.NODES)
            nodes_without_inventory = [node.name async for node in nodes if node.name not in inventory_by_node]
        return checks.check_agents(await self._read_inventories(), nodes_without_inventory, self._namespace)

    async def _describe_measuring(self) -> Iterable[Finding]:
        return describe_measuring(await self._read_inventories())

    async def _describe_gpus(self) -> Iterable[Finding]:
        return checks.describe_gpus(await self._read_inventories())

    async def _check_bindings(self) -> Iterable[Finding]:
        pods = []
        with suppress(ForbiddenError):
            pods = await self._read_pods()
        bindings = [binding async for binding in self._cluster.read(DeviceBinding, kinds.BINDINGS)]
        return checks.check_bindings(bindings, pods, now())

    async def _check_strangers(self) -> Iterable[Finding]:
        return check_strangers(await self._read_inventories())

    async def _check_reservations(self) -> Iterable[Finding]:
        inventories = [inventory for inventory in await self._read_inventories() if inventory.status.reservations]
        # The cached pods were read before the inventories. Pending pods are read again, so that one which was created
        # in between is not reported as gone.
        pending_pods = []
        if inventories:
            pending_pods = [pod async for pod in self._cluster.read(Pod, kinds.PODS, None, "status.phase=Pending")]
        cached_pods = await self._read_pods()
        return checks.check_reservations(inventories, [*cached_pods, *pending_pods], now())

    async def _check_permissions(self) -> Iterable[Finding]:
        return checks.check_permissions(await self._read_inventories(), await self._read_pods())

    async def _check_cordons(self) -> Iterable[Finding]:
        if await self._find_missing_crds(kinds.CORDONS):
            return []
        cordons = [cordon async for cordon in self._cluster.read(DeviceCordon, kinds.CORDONS)]
        return checks.check_cordons(cordons, now())

    async def _check_budget(self) -> Iterable[Finding]:
        return check_budget(await self._read_inventories())

    async def _check_handlers(self) -> Iterable[Finding]:
        return await check_handlers(self._cluster, self._namespace)
