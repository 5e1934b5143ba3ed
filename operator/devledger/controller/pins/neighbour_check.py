"""Checks a node for a gated pod that has host ports, pod affinity or topology spread constraints.

Lifting the gate ties a steered pod to one node. The scheduler would then have no other node to turn to, and would
spread the pod over that node alone. So these rules are applied while the node is being picked.
"""

from collections.abc import Container, Mapping

from devledger.api.core import Node
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.kinds import PODS
from devledger.controller.pins import neighbours


async def read_peers(client: Client, pod: Json) -> list[Json]:
    """Lists the pods that the pod's affinity and its spread constraints may select."""
    peers = []
    for query in neighbours.list_peer_queries(pod):
        peers += [peer async for peer in client.items(PODS, query.namespace, labels=query.labels)]
    return peers


async def find_conflict(
    client: Client,
    pod: Json,
    node: str,
    nodes: Mapping[str, Node],
    suitable_nodes: Container[str],
    arriving: Mapping[str, list[Json]],
) -> str | None:
    """Returns what keeps the pod off the node, in words that follow the node's name.

    `arriving` has, by node, the pods that have been sent there and are not bound yet.
    """
    others = []
    for name, pods in arriving.items():
        others += [other | {"spec": other["spec"] | {"nodeName": name}} for other in pods]
    others += await read_peers(client, pod)
    others += [other async for other in client.items(PODS, fields=f"spec.nodeName={node}")]
    if node not in nodes:
        return None
    return neighbours.find_conflict(pod, nodes[node], neighbours.list_staying(others), nodes, suitable_nodes)
