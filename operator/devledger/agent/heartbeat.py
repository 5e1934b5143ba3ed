"""Renews the Lease that tells the operator that this agent is alive.

While the API server refuses the inventory's status, the Lease also carries the error in an annotation, because the
agent cannot report it in the status itself. `run` ends when it is cancelled.
"""

import math
import time

from devledger.agent.observers.node import Observers
from devledger.agent.publisher import Publisher
from devledger.api import names
from devledger.api.core import Node
from devledger.api.model import Json, format_lease_time_now
from devledger.cluster.client import Client
from devledger.cluster.errors import NotFoundError
from devledger.cluster.kinds import INVENTORIES, LEASES, NODES
from devledger.cluster.retry import retry_until_done
from devledger.runtime.process import wait_and_clear

PERIODS_UNTIL_EXPIRY = 3
_NODE_MISSING_RETRY_SECONDS = 2
_INVENTORY_CHECK_SECONDS = 2


def _build_lease(node: Node, inventory_uid: str | None, period: float, refusal: str | None) -> Json:
    # The Lease is deleted once all of its owners are. The inventory keeps it after the Node has gone, until an operator
    # has read from it when the node was last alive.
    owners = [{"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}]
    if inventory_uid:
        owners.append(
            {"apiVersion": INVENTORIES.api_version, "kind": INVENTORIES.kind, "name": node.name, "uid": inventory_uid}
        )
    return {
        "metadata": {
            "name": names.AGENT_LEASE_PREFIX + node.name,
            "annotations": {names.UNWRITTEN_ANNOTATION: refusal} if refusal else None,
            "ownerReferences": owners,
        },
        "spec": {
            "holderIdentity": node.name,
            "leaseDurationSeconds": math.ceil(PERIODS_UNTIL_EXPIRY * period),
            "renewTime": format_lease_time_now(),
        },
    }


async def _wait_for_next_renewal(
    observers: Observers, publisher: Publisher, inventory_uid: str | None, seconds: float
) -> None:
    """Returns early if the refusal changes, or if a Lease that was written without an inventory can get that owner."""
    deadline = time.monotonic() + seconds
    while observers.inventory.uid == inventory_uid:
        seconds_left = deadline - time.monotonic()
        if seconds_left <= 0:
            return
        timeout = seconds_left if inventory_uid else min(seconds_left, _INVENTORY_CHECK_SECONDS)
        if await wait_and_clear(publisher.refusal_changed, timeout):
            return


async def run(client: Client, observers: Observers, publisher: Publisher, namespace: str, period: float) -> None:
    async def renew() -> None:
        node = observers.node
        if node is None:
            return
        lease = _build_lease(node, observers.inventory.uid, period, publisher.refusal)
        try:
            await client.patch(LEASES, lease["metadata"]["name"], lease, namespace)
        except NotFoundError:
            await client.create(LEASES, lease, namespace)

    await observers.watches[NODES].synced.wait()
    while True:
        inventory_uid = observers.inventory.uid
        await retry_until_done("renewing the agent's Lease")(renew)
        timeout = period if observers.node else min(period, _NODE_MISSING_RETRY_SECONDS)
        await _wait_for_next_renewal(observers, publisher, inventory_uid, timeout)
