"""The Lease by which the operator knows that this agent is alive. `run` ends when it is cancelled."""

import asyncio
import math

from devledger.agent.picture import Picture
from devledger.api import names
from devledger.api.model import Json, lease_time
from devledger.cluster.client import ApiError, Client
from devledger.cluster.kinds import LEASES
from devledger.cluster.retry import until_done

_MISSED = 3


async def _renew(client: Client, picture: Picture, namespace: str, period: float) -> None:
    name = names.AGENT_LEASE_PREFIX + picture.name
    lease: Json = {
        "metadata": {"name": name},
        "spec": {
            "holderIdentity": picture.name,
            "leaseDurationSeconds": math.ceil(_MISSED * period),
            "renewTime": lease_time(),
        },
    }
    if node := picture.node:  # So that the Lease goes when the node does.
        lease["metadata"]["ownerReferences"] = [
            {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}
        ]
    try:
        await client.patch(LEASES, name, lease, namespace)
    except ApiError as error:
        if error.status != 404:
            raise
        await client.create(LEASES, lease, namespace)


async def run(client: Client, picture: Picture, namespace: str, period: float, node_listed: asyncio.Event) -> None:
    await node_listed.wait()
    while True:
        if picture.node:
            await until_done("renewing the agent's Lease")(_renew, client, picture, namespace, period)
        await asyncio.sleep(period if picture.node else min(period, 2))
