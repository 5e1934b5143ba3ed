"""An installation's findings, each with its remedy. checks.py judges what is read here."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from devledger.api import archive, names
from devledger.api.cordon import DeviceCordon
from devledger.api.core import Node, Pod
from devledger.api.kinds import DeviceBinding, DeviceInventory
from devledger.api.model import Metadata, Model, now
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.history.filters import Filter
from devledger.queries import checks
from devledger.queries.archive import Archive, ArchiveDownError, installed
from devledger.queries.checks import Finding, Level
from devledger.queries.handlers import handlers
from devledger.queries.pod_access import SecuredPod
from devledger.queries.query import Answer
from devledger.queries.reader import Reader

_RECENT = timedelta(days=7)


@dataclass(frozen=True)
class Doctor:
    namespace: str = names.DEFAULT_NAMESPACE
    """The one that devledger is installed in."""

    async def answer(self, cluster: Reader) -> Answer[Finding]:
        """What could not be read is among the findings, so the answer has no gaps."""
        return Answer(await _Examination(cluster, self.namespace).findings())


def passed(findings: Iterable[Finding]) -> bool:
    levels = {finding.level for finding in findings}
    return Level.PROBLEM not in levels and levels != {Level.SKIPPED}


class _Object(Model):
    metadata: Metadata


class _Examination:
    """Reads what each check needs when it is its turn, so that a missing right costs only that check."""

    def __init__(self, cluster: Reader, namespace: str) -> None:
        self.cluster, self.namespace = cluster, namespace
        self.installed = True
        self._inventories: dict[str, DeviceInventory | None] | None = None
        self._pods: list[SecuredPod] | None = None

    async def inventories(self) -> dict[str, DeviceInventory | None]:
        """By node. None stands for one that cannot be read."""
        if self._inventories is None:
            self._inventories = {
                item["metadata"]["name"]: self.cluster.parse(DeviceInventory, kinds.INVENTORIES, item)
                async for item in self.cluster.items(kinds.INVENTORIES)
            }
        return self._inventories

    async def pods(self) -> list[SecuredPod]:
        if self._pods is None:
            self._pods = [pod async for pod in self.cluster.read(SecuredPod, kinds.PODS) if pod.resources or pod.gates]
        return self._pods

    async def findings(self) -> list[Finding]:
        found = await self._run("CRDs", self._definitions, "all are installed")
        found += await self._run("Pod Security", self._pod_security, "the namespace admits the agent")
        found += await self._run("Operator", self._operator, "one leads")
        found += await self._run("Pins", self._webhook, "the webhook is in order, or is not installed and not needed")
        found += await self._run("Admission", self._admission, "the kubelet has failed no pod over a device")
        found += await self._run("Archive", self._archive, "is not installed, so each node keeps its last holds only")
        if self.installed:
            found += await self._run("Agents", self._agents, "every node's inventory is ready")
            found += await self._run("GPUs", self._gpus, "devledger serves none of NVIDIA's")
            found += await self._run("Bindings", self._bindings, "none waits or is degraded")
            found += await self._run("Reservations", self._reservations, "no device is kept for a pod")
            found += await self._run("Permissions", self._permissions, "no pod lacks its device's group")
            found += await self._run("Cordons", self._cordons, "each is in force")
            found += await self._run("Handlers", partial(handlers, self.cluster, self.namespace), "none is failing")
        return found

    async def _run(self, name: str, check: Callable[[], Awaitable[Iterable[Finding]]], well: str) -> list[Finding]:
        try:
            found = sorted(await check(), key=lambda finding: finding.level is not Level.PROBLEM)
        except ForbiddenError as error:
            found = [Finding(level=Level.SKIPPED, message=str(error), remedy="Run doctor as a user who may read that.")]
        remedy = "If a later release wrote it, use that release's command line."
        found += (Finding(level=Level.WARNING, message=gap.message, remedy=remedy) for gap in self.cluster.gaps)
        self.cluster.gaps.clear()
        return [finding.replace(check=name) for finding in found or [Finding(level=Level.OK, message=well)]]

    async def _definitions(self) -> Iterable[Finding]:
        missing = await self._missing(kinds.INVENTORIES, kinds.PROFILES, kinds.BINDINGS, kinds.HISTORIES)
        self.installed = not missing
        return checks.definitions(missing + await self._missing(kinds.CORDONS, kinds.HANDLERS), vital=bool(missing))

    async def _missing(self, *ours: kinds.Kind) -> list[str]:
        wanted = [f"{kind.plural}.{names.GROUP}" for kind in ours]
        return [name for name in wanted if not await self.cluster.get(_Object, kinds.CRDS, name)]

    async def _cordons(self) -> Iterable[Finding]:
        if await self._missing(kinds.CORDONS):
            return []
        return checks.cordons([one async for one in self.cluster.read(DeviceCordon, kinds.CORDONS)], now())

    async def _pod_security(self) -> Iterable[Finding]:
        found = await self.cluster.get(_Object, kinds.NAMESPACES, self.namespace)
        return checks.pod_security(self.namespace, found.metadata.labels if found else None)

    async def _operator(self) -> Iterable[Finding]:
        lease = await self.cluster.get(checks.Lease, kinds.LEASES, names.OPERATOR_LEASE, self.namespace)
        return checks.operator(lease, self.namespace, now())

    async def _webhook(self) -> Iterable[Finding]:
        found = await self.cluster.get(checks.WebhookConfiguration, kinds.WEBHOOKS, names.WEBHOOK_CONFIGURATION)
        return checks.webhook(found, () if found else await self.pods())

    async def _admission(self) -> Iterable[Finding]:
        return checks.admission(await self.pods())

    async def _archive(self) -> Iterable[Finding]:
        service = await self.cluster.get(checks.ApiService, kinds.API_SERVICES, archive.API_SERVICE)
        if service is None:
            return []
        tier = Archive(self.cluster)
        try:
            await installed(self.cluster)
            status = await tier.status()
            lapses = [] if status.problem else (await tier.coverage(Filter(since=now() - _RECENT))).lapses
        except ArchiveDownError as error:
            return [checks.archive_unavailable(service, str(error))]
        well = Finding(level=Level.OK, message=f"has copied every history to {status.database}, with no recent gap")
        return list(checks.archive_copying(status, lapses)) or [well]

    async def _agents(self) -> Iterable[Finding]:
        inventories, nodes = await self.inventories(), []
        with suppress(ForbiddenError):
            nodes = [node.name async for node in self.cluster.read(Node, kinds.NODES) if node.name not in inventories]
        return checks.agents(filter(None, inventories.values()), nodes, self.namespace)

    async def _gpus(self) -> Iterable[Finding]:
        return checks.gpus(filter(None, (await self.inventories()).values()))

    async def _bindings(self) -> Iterable[Finding]:
        pods = []
        with suppress(ForbiddenError):
            pods = await self.pods()
        return checks.bindings([one async for one in self.cluster.read(DeviceBinding, kinds.BINDINGS)], pods, now())

    async def _reservations(self) -> Iterable[Finding]:
        # The pods were read first, so one that is newer than they are must not pass for gone.
        inventories = [one for one in (await self.inventories()).values() if one and one.status.reservations]
        pods = (
            [pod async for pod in self.cluster.read(Pod, kinds.PODS, None, "status.phase=Pending")]
            if inventories
            else []
        )
        return checks.reservations(inventories, [*await self.pods(), *pods], now())

    async def _permissions(self) -> Iterable[Finding]:
        return checks.permissions(filter(None, (await self.inventories()).values()), await self.pods())
