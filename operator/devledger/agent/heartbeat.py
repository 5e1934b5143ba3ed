"""The Lease by which the operator knows that this agent is alive and heard. `run` ends when it is cancelled."""

import math

from devledger.agent.observers.node import Observers
from devledger.agent.publisher import Publisher
from devledger.api import names
from devledger.api.core import Node
from devledger.api.model import Json, lease_time
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import LEASES, NODES
from devledger.cluster.retry import retry_until_done
from devledger.runtime.process import wait_and_clear

MISSED = 3


def _lease(node: Node, period: float, refusal: str | None) -> Json:
    owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}  # The Lease goes with the node.
    return {
        "metadata": {
            "name": names.AGENT_LEASE_PREFIX + node.name,
            "annotations": {names.UNWRITTEN_ANNOTATION: refusal} if refusal else None,
            "ownerReferences": [owner],
        },
        "spec": {
            "holderIdentity": node.name,
            "leaseDurationSeconds": math.ceil(MISSED * period),
            "renewTime": lease_time(),
        },
    }


async def run(client: Client, observers: Observers, publisher: Publisher, namespace: str, period: float) -> None:
    async def renew() -> None:
        if node := observers.node:
            lease = _lease(node, period, publisher.refusal)
            try:
                await client.patch(LEASES, lease["metadata"]["name"], lease, namespace)
            except ApiError as error:
                if error.status != 404:
                    raise
                await client.create(LEASES, lease, namespace)

    await observers.watches[NODES].synced.wait()
    while True:
        await retry_until_done("renewing the agent's Lease")(renew)
        await wait_and_clear(publisher.refusal_changed, period if observers.node else min(period, 2))
