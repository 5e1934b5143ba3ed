"""The names of the archive's aggregated API, and the models of its answers about free devices and its own status."""

from pydantic import Field

from devledger.api import names
from devledger.api.model import Model, Time

GROUP = f"history.{names.GROUP}"
API_VERSION = f"{GROUP}/{names.VERSION}"
API_SERVICE = f"{names.VERSION}.{GROUP}"
NAME = "devledger-archive"
"""The name of the archive's Deployment, Service and ServiceAccount."""
SECRET = f"{NAME}-tls"


class FreeDevice(Model):
    """A device that a new pod could get."""

    node: str
    device: str
    """The device's ID."""
    resource: str
    """The name under which a pod asks for the device."""
    model: str | None = None
    free: int
    """How many more pods can get the device, not counting pods that ask for a share of its memory."""
    memory_free_mib: int | None = None
    """How much of the device's memory is left for `devledger.io/memory`."""
    pin: str | None = None
    """The value of `devledger.io/use` that asks for the device. It is absent if another plugin or driver chooses."""


class ArchiveStatus(Model):
    """How far the archive has copied the nodes' histories into its database."""

    database: str
    """The kind of database, which is `sqlite` or `postgresql`."""
    kept_since: Time
    """Holds that ended before this time are past the retention period."""
    problem: str | None = None
    """Why the database cannot be read or written."""
    behind: list[str] = Field(default_factory=list)
    """The nodes whose DeviceHistory has a version that is not copied yet."""
