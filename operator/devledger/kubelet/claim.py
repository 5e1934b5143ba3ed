"""The devices of devledger's that the scheduler has allocated to a ResourceClaim, and the pods that use the claim."""

from dataclasses import dataclass
from typing import NamedTuple

from devledger.api.model import Model

_SHARE_SEPARATOR = "@"

Users = tuple[tuple[str, str | None], ...]
"""The containers that use a claim, in the pod's order.

Each is a container's name, with the one request of the claim that it takes, or with None if it takes all.
"""


class Share(Model):
    """What one request of a claim was allocated of one device."""

    request: str
    device: str
    """The device's name in the node's pool."""
    id: str | None = None
    """The scheduler's ID for this share. It is None if the device is not shared, so that the claim has all of it."""
    part: int = 0
    """How much of the device's capacity `share` this takes. See `dra.SHARE`."""
    memory_mib: int = 0
    admin: bool = False
    """Whether this is admin access, as a monitoring pod has. It takes nothing from the device's holders."""


class Claim(Model):
    """An allocated ResourceClaim. `cdi.py` stores it on disk under these field names."""

    uid: str
    name: str
    shares: tuple[Share, ...]

    @property
    def requests(self) -> list[str]:
        return sorted({share.request for share in self.shares})

    def kubelet_id(self, share: Share) -> str:
        """Returns an ID that differs for each share of a device, just as a device plugin's IDs do for each replica."""
        suffix = share.id
        if not suffix and share.admin:
            suffix = self.uid
        return f"{share.device}{_SHARE_SEPARATOR}{suffix}" if suffix else share.device


def get_device_name(kubelet_id: str) -> str:
    """Returns the device's name within an ID that `Claim.kubelet_id` has made."""
    return kubelet_id.partition(_SHARE_SEPARATOR)[0]


@dataclass(frozen=True, slots=True)
class ClaimUse:
    """One pod's use of one claim."""

    pod_uid: str
    claim: Claim
    users: Users
    pod_started_first: bool = False
    """Whether the pod had already started when the agent first read the claim."""
    outlives_pod: bool = False
    """Whether the pod has ended while the claim still has its devices."""


class PreparedDevice(NamedTuple):
    """One entry of the answer to the kubelet's NodePrepareResources."""

    share: Share
    request: str
    """The containers that take this request, and those that take the entire claim, get `cdi_names`."""
    cdi_names: tuple[str, ...]
