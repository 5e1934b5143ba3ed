"""The status of a DeviceProfile, which the operator sums up from the inventories."""

from devledger.api.model import Model


class ProfileStatus(Model):
    observed_generation: int | None = None
    """The generation of the spec that it speaks of."""
