"""Reads the namespaces, nodes, resources and models that the archive has holds of."""

from sqlalchemy import Connection, select

from devledger.archive.store import selecting
from devledger.archive.store.schema import devices, holds, indexed_prefix, uses
from devledger.history.filters import Filter
from devledger.history.known_names import KnownNames, NameCollector


def read_names(connection: Connection, own_holds: Filter | None) -> KnownNames:
    """Returns all names, or for a tenant only the names in the holds that `own_holds` admits."""
    collector = NameCollector()
    query = select(devices.c.node, devices.c.resource, devices.c.model).distinct()
    if own_holds:
        used_devices = select(uses.c.device_id).join_from(holds, uses, uses.c.hold_id == holds.c.id)
        query = query.where(devices.c.id.in_(used_devices.where(*selecting.all_pod_conditions(own_holds))))
    else:
        collector.namespaces.update(_read_namespaces(connection))

    for node, resource, model in connection.execute(query):
        collector.nodes.add(node)
        collector.resources.add(resource)
        collector.models.add(model)
    return collector.build(own_holds.namespace if own_holds else None)


def _read_namespaces(connection: Connection) -> list[str]:
    """Jumps from each namespace to the next in the index, since DISTINCT would read an entry for every hold."""
    indexed_name = indexed_prefix(holds.c.namespace)
    namespaces = [""]
    while True:
        query = select(indexed_name).where(indexed_name > namespaces[-1]).order_by(indexed_name).limit(1)
        next_namespace = connection.scalar(query)
        if next_namespace is None:
            return namespaces[1:]
        namespaces.append(next_namespace)
