"""How a bill counts a GPU and its partitions, such as MIG devices. A partition is one device of a model of its own."""

from collections.abc import Iterable

from devledger.api.status import Device
from devledger.devices.identity import REPORTED


def name_billed_model(row: Device) -> str | None:
    """Returns the model that a hold records for the device.

    The host gives an AMD GPU's partitions the model of the entire GPU, at whose price they must not be billed. They get
    the partition mode after it, as they do under AMD's DRA driver.
    """
    if row.source != "drm" or row.type != "partition":
        return row.model
    return f"{row.model or ''} {row.attributes.get('computePartition', 'partition')}".strip()


def select_fleet_rows(rows: Iterable[Device]) -> list[Device]:
    """Returns the rows of one node's devices that pods could hold, so that no hardware counts both whole and in parts.

    The partitions of a divided GPU stand for it. But a DRA driver that divides GPUs on demand offers every possible
    partition beside the entire GPU, and then the GPU stands for them.
    """
    usable = [row for row in rows if row.resource and not row.ignored and not row.missing_since]
    names = {(row.resource, row.id) for row in usable}
    existing = []
    divided_ids = set()
    for row in usable:
        if row.type in ("mig", "partition"):
            divided_ids.add(row.parent)
        elif row.source == REPORTED and row.type is None and (row.resource, row.parent) in names:
            continue
        existing.append(row)
    return [row for row in existing if row.id not in divided_ids]
