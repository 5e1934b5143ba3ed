"""Finds the nodes on which a pod with a plain limit waits, although a claim or a pinned pod would get a device.

That happens to a resource that is served through DRA: on Kubernetes 1.34 for a while after it has left the device
plugin, and wherever the feature gate DRAExtendedResource is off. The node's agent reports both as problems.
"""

from collections.abc import Collection

from devledger.api.status import InventoryStatus


def find_plain_limit_obstacle(status: InventoryStatus, resources: Collection[str]) -> str | None:
    """Returns why a plain limit on one of the resources gets no device on this node, or None if nothing is wrong."""
    for problem in status.problems:
        if problem.blocks_plain_limits and problem.resource in resources:
            return problem.message
    return None
