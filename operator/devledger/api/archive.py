"""The archive's aggregated API: its names, and those of its answers that are not the past itself."""

from pydantic import Field

from devledger.api import names
from devledger.api.model import Model, Time

GROUP = f"history.{names.GROUP}"
API_VERSION = f"{GROUP}/{names.VERSION}"
API_SERVICE = f"{names.VERSION}.{GROUP}"
NAME = "devledger-archive"
"""Of its Deployment, its Service and its ServiceAccount."""
SECRET = f"{NAME}-tls"


class FreeDevice(Model):
    """A device that a new pod could get."""

    node: str
    device: str
    """Its ID."""
    resource: str
    """The name under which a pod asks for it."""
    model: str | None = None
    free: int
    """How many more pods it takes, besides shares of its memory."""
    memory_free_mib: int | None = None
    """What is left of it for `devledger.io/memory`."""
    pin: str | None = None
    """The value of `devledger.io/use` that asks for it. Absent where another plugin or driver chooses."""


class ArchiveStatus(Model):
    """How the copying is going."""

    database: str
    """`sqlite` or `postgresql`."""
    kept_since: Time
    """What ended before this is past the retention."""
    problem: str | None = None
    """Why the database cannot be read or written."""
    behind: list[str] = Field(default_factory=list)
    """The nodes whose DeviceHistory has a version that is not copied yet."""
