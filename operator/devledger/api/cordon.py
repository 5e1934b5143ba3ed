"""A DeviceCordon takes one device out of service.

It is a kind of its own because whoever writes a spec can give host devices to pods, while anyone on call may cordon.
"""

from pydantic import Field

from devledger.api import limits
from devledger.api.model import Metadata, Model, OpenEnum, Time


class CordonPhase(OpenEnum):
    DRAINING = "Draining"
    CORDONED = "Cordoned"
    NOT_FOUND = "NotFound"
    NOT_ENFORCED = "NotEnforced"


class CordonSpec(Model):
    node: str = Field(min_length=1, max_length=253)
    """The node that has the device."""
    device: str = Field(min_length=1, max_length=limits.ID_LENGTH)
    """The device's whole ID."""
    reason: str = Field(default="", max_length=1024)
    """Why, such as a ticket's number."""
    by: str = Field(default="", max_length=253)
    """Who asked for it."""
    drain: bool = False
    """Evicts the pods that hold it, as their PodDisruptionBudgets allow."""


class CordonStatus(Model):
    phase: CordonPhase | None = None
    """`Draining` while holders remain to be evicted. `NotEnforced` where another plugin serves the device."""
    message: str | None = None
    """The phase in words, and what to do."""
    since: Time | None = None
    """When the cordon was made."""


class DeviceCordon(Model):
    """Takes one device out of service, for as long as it exists. The node and its other devices keep working."""

    metadata: Metadata
    spec: CordonSpec
    """The device, and why."""
    status: CordonStatus = Field(default_factory=CordonStatus)
    """Whether it is in force, and how far a drain has come."""
