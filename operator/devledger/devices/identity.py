"""Which rows of an inventory count as one device."""

from collections.abc import Iterable

from devledger.api.status import Device, Health

REPORTED = "kubelet"
"""The `source` of a device that only another plugin or a DRA driver reports."""

Identity = tuple[str | None, str]


def is_gpu(row: Device) -> bool:
    """Whether it is one of NVIDIA's, or a MIG device. Only their IDs are sure to be UUIDs."""
    return row.source == "nvml"


def gpu_hardware(uuid: str) -> str:
    """What ties together the rows of one of those. The agent's saved state has it."""
    return f"nvml:{uuid}"


def identity(row: Device) -> Identity:
    """A GPU's ID is the same in each resource that offers it. Any other ID means something only within its resource."""
    return None if is_gpu(row) else row.resource, row.id


def distinct(rows: Iterable[Device]) -> list[Device]:
    """One row for each device. Where its rows disagree, one that is not healthy."""
    once: dict[Identity, Device] = {}
    for row in rows:
        if identity(row) not in once or row.health != Health.HEALTHY:
            once[identity(row)] = row
    return list(once.values())
