"""Confines an export to what a tenant of one namespace may see, whoever makes it.

Such an export is made to be passed to that tenant. Nothing here searches the answers for other namespaces' data.
Instead, the queries are given only the sources that a tenant has, so a query that is added later is confined too.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import datetime

from devledger.api.kinds import DeviceInventory
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.errors import ForbiddenError
from devledger.cluster.kinds import Kind
from devledger.history.filters import Filter
from devledger.history.known_names import KnownNames, NameCollector
from devledger.history.records import HoldRecord, NodeChange
from devledger.history.tenants import redact_for_tenant
from devledger.history.tier import Coverage, Ranking, Tier
from devledger.history.usage import UsageOptions, UsageReport
from devledger.queries.census import Census, DeviceName, build_reported_row, find_not_ready_gaps
from devledger.queries.past import HistorySource
from devledger.queries.query import GapReason

_GAPS_FOR_TENANTS = (GapReason.NOT_READY,)


class TenantClient(Client):
    """Only reads, and refuses what lies outside one namespace, as the API server does for a tenant."""

    def __init__(self, client: Client, namespace: str) -> None:
        self.identity = client.identity
        self.namespace = namespace
        self._client = client

    async def get(self, kind: Kind, name: str, namespace: str | None = None) -> Json | None:
        is_discovery = not kind.plural  # Every user may ask which APIs exist.
        if not is_discovery:
            self._check_namespace(kind, namespace)
        return await self._client.get(kind, name, namespace)

    async def pages(
        self,
        kind: Kind,
        namespace: str | None = None,
        fields: str | None = None,
        labels: str | None = None,
        *,
        metadata_only: bool = False,
        parameters: Mapping[str, str] | None = None,
        slow: bool = False,
    ) -> AsyncIterator[Json]:
        self._check_namespace(kind, namespace)
        pages = self._client.pages(
            kind, namespace, fields, labels, metadata_only=metadata_only, parameters=parameters, slow=slow
        )
        async for page in pages:
            yield page

    def _check_namespace(self, kind: Kind, namespace: str | None) -> None:
        if namespace != self.namespace:
            raise ForbiddenError(f"an export of {self.namespace} has no {kind.plural} from outside that namespace")


class _TenantTier:
    """Answers from a saved file as the archive answers a tenant."""

    def __init__(self, tier: Tier, namespace: str) -> None:
        self._tier = tier
        self._namespace = namespace

    async def holds(self, wanted: Filter, limit: int | None = None) -> Sequence[HoldRecord]:
        return await self._tier.holds(self._confine(wanted), limit)

    async def usage(self, wanted: Filter, options: UsageOptions, now: datetime) -> UsageReport:
        return await self._tier.usage(self._confine(wanted), options, now)

    async def changes(self, wanted: Filter, limit: int | None = None) -> list[NodeChange]:
        raise ForbiddenError(f"an export of {self._namespace} has no hardware changes")

    async def suspects(self, wanted: Filter) -> Ranking:
        return await self._tier.suspects(self._confine(wanted))

    async def coverage(self, wanted: Filter) -> Coverage:
        own_label_keys: set[str] = set()
        for record in await self.holds(Filter()):
            own_label_keys.update(record.labels)
        coverage = await self._tier.coverage(self._confine(wanted))
        return redact_for_tenant(coverage, own_label_keys)

    async def names(self, namespace: str | None) -> KnownNames:
        collector = NameCollector()
        for record in await self.holds(Filter()):
            collector.add_record(record)
        return collector.build(self._namespace)

    def _confine(self, wanted: Filter) -> Filter:
        return wanted.replace(namespace=self._namespace)


def confine_saved_past(past: HistorySource, census: Census, namespace: str) -> HistorySource:
    """Returns the part of a saved file's past that a tenant of the namespace may see. `census` is that tenant's."""

    async def get_census(_node: str | None) -> Census:
        return census

    gaps = [gap for gap in past.gaps if gap.reason in _GAPS_FOR_TENANTS]
    tier = _TenantTier(past.tier, namespace)
    return HistorySource(tier, past.source, get_census, gaps, namespace, saved_at=past.saved_at)


def add_tenant_holds(census: Census, inventory: DeviceInventory) -> None:
    """Adds what the bindings in the census's namespace would show of this node: their running holds."""
    running = []
    for assignment in inventory.status.assignments:
        if assignment.namespace == census.namespace and assignment.ended_at is None:
            running.append(assignment)
    if running:
        census.gaps += find_not_ready_gaps(inventory)
        census.add_assignments(inventory.metadata.name, running)
        census.tenant_assignments[inventory.metadata.name] = running


def add_held_devices(census: Census) -> None:
    """Lists the devices of the census's holds as a binding shows them, and so without their cordons."""
    listed: set[DeviceName] = set()
    for name, device in census.held_devices:
        if not device.unknown and name not in listed:
            listed.add(name)
            census.devices.append((name.node, build_reported_row(name.resource, device)))
