"""Finds the image of blocker pods.

By default it is the operator's own. The agent has the same image, so no node has to pull anything. The operator reads
it from its own pod, because a tool like kustomize replaces a container's image, and would miss a flag.
"""

from typing import NamedTuple

from devledger.cluster.client import Client
from devledger.cluster.kinds import PODS
from devledger.controller.settings import OperatorSettings

_UNPRIVILEGED_USER = 65532


class BlockerImage(NamedTuple):
    name: str
    pull_secrets: tuple[str, ...] = ()
    user: int | None = _UNPRIVILEGED_USER
    """None on OpenShift, which assigns the user itself."""


class NoBlockerImageError(Exception):
    """The operator does not run in a pod, and no image is configured."""


async def find_blocker_image(client: Client, options: OperatorSettings) -> BlockerImage:
    own_pod = await client.get(PODS, options.identity, options.namespace)
    if own_pod is None:
        if not options.blocker_image:
            raise NoBlockerImageError(
                f"the operator has no pod {options.identity} to take an image from; set --blocker-image"
            )
        return BlockerImage(options.blocker_image)

    spec = own_pod["spec"]
    # A service mesh may have put a container of its own first.
    own_images = [container["image"] for container in spec["containers"] if container["name"] == "operator"]
    own_image = own_images[0] if own_images else spec["containers"][0]["image"]
    return BlockerImage(
        name=options.blocker_image or own_image,
        pull_secrets=tuple(secret["name"] for secret in spec.get("imagePullSecrets", ())),
        user=spec.get("securityContext", {}).get("runAsUser"),
    )
