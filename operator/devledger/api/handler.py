"""A DeviceHandler is a user's own reaction to hardware changes."""

from pydantic import Field

from devledger.api.model import Metadata, Model


class HandlerSpec(Model):
    changes: list[str] = Field(default_factory=list)
    """The kinds of change that it gets. Without any, it gets all."""


class HandlerStatus(Model):
    delivered: int = 0
    """How many changes it has handled."""
    failed: int = 0
    """How many attempts have failed."""
    last_error: str = ""
    """Why the last attempt failed."""


class DeviceHandler(Model):
    """What to do when hardware changes. It is read only in devledger's own namespace."""

    metadata: Metadata
    spec: HandlerSpec
    """Which changes, and what to do."""
    status: HandlerStatus = Field(default_factory=HandlerStatus)
    """How that has gone."""
