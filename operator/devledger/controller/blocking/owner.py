"""Finds the owner of blockers, barriers and rules.

Cordons outlive an uninstall, so they cannot be that owner. The blockers' PriorityClass goes with the installation, and
the garbage collector then deletes what it owns.
"""

from devledger.api import names
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.errors import NotFoundError
from devledger.cluster.kinds import PRIORITY_CLASSES


async def fetch_owner_reference(client: Client) -> Json:
    """Raises NotFoundError if the class does not exist."""
    priority_class = await client.get(PRIORITY_CLASSES, names.BLOCKER_CLASS)
    if priority_class is None:
        raise NotFoundError(f"the PriorityClass {names.BLOCKER_CLASS} of devledger's manifests is missing")
    return {
        "apiVersion": PRIORITY_CLASSES.api_version,
        "kind": PRIORITY_CLASSES.kind,
        "name": names.BLOCKER_CLASS,
        "uid": priority_class["metadata"]["uid"],
        "controller": True,  # `kubectl drain` refuses to evict a pod that has no controller.
    }
