"""The query behind `devledger cleanup`: what an uninstall has left behind.

It reads none of devledger's own kinds, because their CRDs may be gone.
"""

from contextlib import suppress
from dataclasses import dataclass

from devledger.api import archive, names
from devledger.api.core import CoreModel, Node, Pod
from devledger.api.model import Model, now
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.queries.archive_setup import list_retained_volumes
from devledger.queries.checks import ApiService, Lease, WebhookConfiguration
from devledger.queries.query import Answer
from devledger.queries.reader import Reader

_SERVICES = kinds.Kind("v1", "Service", "services")


class Leftover(Model):
    kind: str
    namespace: str | None = None
    name: str
    state: str
    """`Tainted`, `Labelled`, `Gated`, `Installed`, `Registered`, `Stranded` or `Retained`.

    `Stranded` is an APIService without a Service, and `Retained` is the archive's volume without its claim.
    """


@dataclass(frozen=True)
class Leftovers:
    namespace: str | None = None
    """If this is set, only this namespace is searched for gated pods."""

    async def answer(self, cluster: Reader) -> Answer[Leftover]:
        leftovers = []
        async for node in cluster.read(Node, kinds.NODES):
            if any(taint.key == names.TAINT_KEY for taint in node.taints):
                leftovers.append(Leftover(kind=kinds.NODES.kind, name=node.name, state="Tainted"))
            if any(key.startswith(names.MODEL_LABEL_PREFIX) for key in node.labels):
                leftovers.append(Leftover(kind=kinds.NODES.kind, name=node.name, state="Labelled"))
        async for pod in cluster.read(Pod, kinds.PODS, self.namespace, "spec.nodeName="):
            if any(gate.name == names.SCHEDULING_GATE for gate in pod.gates):
                leftovers.append(Leftover(kind=kinds.PODS.kind, namespace=pod.namespace, name=pod.name, state="Gated"))
        if await cluster.get(WebhookConfiguration, kinds.WEBHOOKS, names.WEBHOOK_CONFIGURATION):
            leftovers.append(Leftover(kind=kinds.WEBHOOKS.kind, name=names.WEBHOOK_CONFIGURATION, state="Installed"))
        with cluster.gap_if_forbidden(
            "You may not read APIServices, so it is not known whether the archive's remains."
        ):
            if service := await cluster.get(ApiService, kinds.API_SERVICES, archive.API_SERVICE):
                backend = await cluster.get(CoreModel, _SERVICES, archive.NAME, service.namespace)
                state = "Registered" if backend else "Stranded"
                leftovers.append(Leftover(kind=kinds.API_SERVICES.kind, name=archive.API_SERVICE, state=state))
        with cluster.gap_if_forbidden("You may not list volumes, so it is not known whether the archive's remains."):
            for name in await list_retained_volumes(cluster):
                leftovers.append(Leftover(kind=kinds.VOLUMES.kind, name=name, state="Retained"))
        return Answer(leftovers, cluster.gaps)


async def is_operator_running(cluster: Reader) -> bool:
    """Returns whether an operator holds its leader Lease in any namespace, or False if the user may not list Leases."""
    with suppress(ForbiddenError):
        by_name = f"metadata.name={names.OPERATOR_LEASE}"
        leases = [lease async for lease in cluster.read(Lease, kinds.LEASES, None, by_name)]
        return any(lease.is_held(now()) for lease in leases)
    return False
