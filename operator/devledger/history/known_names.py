"""The names that a filter can ask for. They tell a misspelt name from one that merely had no use in the period."""

from collections.abc import Iterable

from devledger.api.model import Model
from devledger.api.status import Device
from devledger.history.records import HoldRecord


class KnownNames(Model):
    """Every namespace, node, resource and model that a tier knows of, from any time."""

    namespaces: list[str]
    nodes: list[str]
    resources: list[str]
    models: list[str]
    only_namespace: str | None = None
    """If this is set, the names come from the holds of this namespace alone, because the user may see no others."""


class NameCollector:
    """Gathers the names of holds and devices."""

    def __init__(self) -> None:
        self.namespaces: set[str] = set()
        self.nodes: set[str] = set()
        self.resources: set[str | None] = set()
        self.models: set[str | None] = set()

    def add_record(self, record: HoldRecord) -> None:
        self.namespaces.add(record.namespace)
        self.nodes.add(record.node)
        for use in record.uses:
            self.resources.add(use.resource)
            self.models.add(use.model)

    def add_node(self, node: str, rows: Iterable[Device]) -> None:
        self.nodes.add(node)
        for row in rows:
            self.resources.add(row.resource)
            self.models.add(row.model)

    def add_names(self, known: KnownNames) -> None:
        self.namespaces.update(known.namespaces)
        self.nodes.update(known.nodes)
        self.resources.update(known.resources)
        self.models.update(known.models)

    def build(self, only_namespace: str | None = None) -> KnownNames:
        return KnownNames(
            namespaces=sorted(self.namespaces),
            nodes=sorted(self.nodes),
            resources=sorted(resource for resource in self.resources if resource),
            models=sorted(model for model in self.models if model),
            only_namespace=only_namespace,
        )
