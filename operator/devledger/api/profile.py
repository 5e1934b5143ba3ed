"""The status of a DeviceProfile, which the operator sums up from the inventories."""

from enum import StrEnum

from pydantic import Field

from devledger.api.model import Model
from devledger.api.status import Condition


class ProfileReason(StrEnum):
    """Of a profile's `Ready`, gravest first."""

    INVALID_SPEC = "InvalidSpec"
    SOURCE_FAILED = "SourceFailed"
    NODES_UNREACHABLE = "NodesUnreachable"
    AGENTS_OUTDATED = "AgentsOutdated"
    PROGRESSING = "Progressing"
    NO_NODES = "NoNodes"
    READY = "Ready"


class ProfileStatus(Model):
    observed_generation: int | None = None
    """The generation of the spec that it speaks of."""
    nodes: int | None = None
    """How many nodes it matches."""
    updated_nodes: int | None = None
    """How many of them have read this generation."""
    invalid_nodes: int | None = None
    """How many of those cannot use all of it. The last good configuration serves there."""
    devices: int | None = None
    """How many devices its resources serve, whatever their health. Ignored and missing ones do not count."""
    conditions: list[Condition] = Field(default_factory=list)
    """`Ready`: the nodes have read this generation, and it is valid on all of them."""
