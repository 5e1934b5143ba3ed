"""The status of a DeviceProfile, which the operator aggregates from the inventories of the nodes that it matches."""

from enum import StrEnum

from pydantic import Field

from devledger.api.model import Model
from devledger.api.status import Condition


class ProfileReason(StrEnum):
    """The reasons of a profile's `Ready` condition, from the most severe to the least."""

    INVALID_SPEC = "InvalidSpec"
    SOURCE_FAILED = "SourceFailed"
    NODES_UNREACHABLE = "NodesUnreachable"
    PROGRESSING = "Progressing"
    NO_NODES = "NoNodes"
    READY = "Ready"


class ProfileStatus(Model):
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    nodes: int | None = None
    """How many nodes the profile matches."""
    updated_nodes: int | None = None
    """How many of the matching nodes have read this generation."""
    invalid_nodes: int | None = None
    """How many of the updated nodes find a part of it invalid. They keep serving their last valid configuration."""
    devices: int | None = None
    """How many devices the profile's resources serve, whatever their health. Ignored and missing ones do not count."""
    conditions: list[Condition] = Field(default_factory=list)
    """`Ready`: the nodes have read this generation, and it is valid on all of them."""
