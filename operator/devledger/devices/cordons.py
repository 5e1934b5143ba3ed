"""Which rows of an inventory a cordon concerns."""

from devledger.api.status import Device


def covers(device_id: str, row: Device) -> bool:
    """The device itself in any resource and under any name there, and its partitions."""
    return device_id in (row.id, row.parent, *(twin.partition("=")[2] for twin in row.same_as))
