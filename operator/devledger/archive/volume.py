"""Makes the archive's volume outlive its claim.

`kubectl delete -k` deletes every object that the manifests list, whatever its annotations, and deleting the namespace
deletes the claim too. Under the usual reclaim policy, Delete, the disk would go with it.
"""

import logging

from devledger.cluster import kinds
from devledger.cluster.client import Client
from devledger.cluster.retry import retry_until_done

log = logging.getLogger(__name__)


async def retain_volume(client: Client, namespace: str, claim_name: str) -> None:
    """Sets the reclaim policy of the claim's PersistentVolume to Retain. A claim that a pod has mounted is bound."""

    async def set_policy() -> None:
        claim = await client.get(kinds.VOLUME_CLAIMS, claim_name, namespace)
        volume_name = claim["spec"].get("volumeName") if claim else None
        if not volume_name:
            log.warning("--retain-claim: there is no bound claim %s in %s", claim_name, namespace)
            return
        await client.patch(kinds.VOLUMES, volume_name, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}})
        log.info("the PersistentVolume %s keeps the data if its claim is deleted", volume_name)

    await retry_until_done("retaining the archive's volume")(set_policy)
