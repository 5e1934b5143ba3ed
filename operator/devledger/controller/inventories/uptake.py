"""What an inventory tells of the profiles on its node. Pure."""

import sys
from collections import Counter
from datetime import datetime
from typing import NamedTuple

from devledger.api.model import Json
from devledger.api.reasons import InventoryReason
from devledger.api.status import ServedBy, SourceState

_FAULTS = (InventoryReason.INVALID_SPEC, InventoryReason.TOO_MANY_DEVICES)
_UNHEARD = (InventoryReason.AGENT_SILENT, InventoryReason.STATUS_NOT_WRITTEN)


class Uptake(NamedTuple):
    """Pods that come and go leave it as it is."""

    versions: dict[str, str | None]
    """By profile, the `UID/GENERATION` that the agent has read. None from an agent that does not tell."""
    faults: dict[str, str]
    """By profile, the first thing in it that the node cannot use."""
    served: dict[str, int]
    """By resource, how many devices. Without those of the inventory's own spec, which replace a profile's."""
    failed_sources: tuple[str, ...] = ()
    unheard: bool = False
    """The agent has stopped reporting."""
    agentless_since: datetime | None = None
    """Set until an agent reports for the first time."""


def uptake_of(inventory: Json) -> Uptake:
    status, own = inventory.get("status", {}), (inventory.get("spec") or {}).get("resources") or ()
    versions = {name: sys.intern(version) for name, version in status.get("profileVersions", {}).items()}
    faults: dict[str, str] = {}
    for problem in status.get("problems", ()):
        origin, _, where = problem.get("field", "").partition(": ")
        if problem["reason"] in _FAULTS and origin.startswith("DeviceProfile/"):
            faults.setdefault(origin.partition("/")[2], f"{where}: {problem['message']}")
    served = {each["name"] for each in status.get("resources", ()) if each.get("servedBy") == ServedBy.DEVLEDGER}
    served.difference_update(each["name"] for each in own)
    rows = (row for row in status.get("devices", ()) if not row.get("ignored") and "missingSince" not in row)
    made = inventory["metadata"].get("creationTimestamp")
    return Uptake(
        versions={sys.intern(name): versions.get(name) for name in status.get("profiles", ())},
        faults=faults,
        served=dict(Counter(sys.intern(row["resource"]) for row in rows if row.get("resource") in served)),
        failed_sources=tuple(each["name"] for each in status.get("sources", ()) if each["state"] == SourceState.FAILED),
        unheard=any(each.get("reason") in _UNHEARD for each in status.get("conditions", ())),
        agentless_since=datetime.fromisoformat(made) if made and "fingerprint" not in status else None,
    )
