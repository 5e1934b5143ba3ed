"""What an uninstall leaves behind. It reads none of devledger's own kinds, which may be gone."""

from contextlib import suppress
from dataclasses import dataclass

from devledger.api import archive, names
from devledger.api.core import CoreModel, Node, Pod
from devledger.api.model import Model, now
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.queries.checks import ApiService, Lease, WebhookConfiguration
from devledger.queries.query import Answer
from devledger.queries.reader import Reader

_SERVICES = kinds.Kind("v1", "Service", "services")


class Leftover(Model):
    kind: str
    namespace: str | None = None
    name: str
    state: str


@dataclass(frozen=True)
class Leftovers:
    namespace: str | None = None

    async def answer(self, cluster: Reader) -> Answer[Leftover]:
        found = []
        async for node in cluster.read(Node, kinds.NODES):
            if any(taint.key == names.TAINT_KEY for taint in node.taints):
                found.append(Leftover(kind=kinds.NODES.kind, name=node.name, state="Tainted"))
            if any(key.startswith(names.MODEL_LABEL_PREFIX) for key in node.labels):
                found.append(Leftover(kind=kinds.NODES.kind, name=node.name, state="Labelled"))
        found += [
            Leftover(kind=kinds.PODS.kind, namespace=pod.namespace, name=pod.name, state="Gated")
            async for pod in cluster.read(Pod, kinds.PODS, self.namespace, "spec.nodeName=")
            if any(gate.name == names.SCHEDULING_GATE for gate in pod.gates)
        ]
        if await cluster.get(WebhookConfiguration, kinds.WEBHOOKS, names.WEBHOOK_CONFIGURATION):
            found.append(Leftover(kind=kinds.WEBHOOKS.kind, name=names.WEBHOOK_CONFIGURATION, state="Installed"))
        with cluster.optional("You may not read APIServices, so the archive's may be left."):
            if service := await cluster.get(ApiService, kinds.API_SERVICES, archive.API_SERVICE):
                served = await cluster.get(CoreModel, _SERVICES, archive.NAME, service.namespace)
                state = "Registered" if served else "Stranded"
                found.append(Leftover(kind=kinds.API_SERVICES.kind, name=archive.API_SERVICE, state=state))
        return Answer(found, cluster.gaps)


async def operator_runs(cluster: Reader) -> bool:
    with suppress(ForbiddenError):
        leases = [one async for one in cluster.read(Lease, kinds.LEASES, None, f"metadata.name={names.OPERATOR_LEASE}")]
        return any(lease.held(now()) for lease in leases)
    return False
