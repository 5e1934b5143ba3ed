"""Tells a misspelt `-n` or `--node` from an answer that is really empty, in the commands about the present."""

from devledger.cli.connection import Connection
from devledger.cli.output import say


def report_unknown_name(connection: Connection, node: str | None = None) -> bool:
    """Prints the names that exist if the namespace or the node is not among them. Returns whether that is certain."""
    from devledger.history.filters import Filter
    from devledger.queries.unknown_names import find_unknown_name_in_cluster

    wanted = Filter(namespace=connection.scope.only_namespace, node=node)
    if not (wanted.namespace or wanted.node):
        return False
    unknown = connection.run(lambda cluster: find_unknown_name_in_cluster(cluster, wanted))
    if unknown is None:
        return False
    say(f"devledger: {unknown.message}")
    return unknown.is_certain
