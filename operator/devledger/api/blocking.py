"""What an agent reports so that the operator can keep a cordoned device from another plugin's or driver's pods."""

from pydantic import Field

from devledger.api.model import Model


class CordonedId(Model):
    kubelet_id: str
    """An ID under which the device is offered. A DRA driver's has the form `POOL/DEVICE`."""
    device: str
    """The ID of the physical device."""
    holder_uid: str | None = None
    """The UID of the pod that holds this ID of a device plugin. That may be a blocker pod."""
    tainted: bool = False
    """Whether the agent has seen the operator's DeviceTaintRule for this ID of a DRA driver."""


class BlockerHold(Model):
    pod_uid: str
    """The blocker pod's UID."""
    device: str
    """The ID of the physical device that the kubelet gave it."""
    offered: bool = False
    """Whether the plugin still offers what the pod holds. It does not offer an unhealthy device."""


class Blocking(Model):
    resource: str
    """The name of the other plugin's resource, or of the other DRA driver."""
    cordoned: list[CordonedId] = Field(default_factory=list)
    """The IDs under which cordoned devices are offered at present. A time-sliced device has one for each replica."""
    blockers: list[BlockerHold] = Field(default_factory=list)
    """What the blocker pods hold. They are not among `assignments`, since they do not use their devices."""
    free_others: int = 0
    """How many IDs of devices without a cordon the device plugin offers, and no pod holds."""
    placeholders: bool = False
    """If true, the plugin's IDs do not decide which device a pod gets, so holding one would keep no device."""
    wrongly_tainted: list[str] = Field(default_factory=list)
    """The IDs that the operator's DeviceTaintRules select, although their devices have no cordon."""
