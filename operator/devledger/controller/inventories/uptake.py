"""Extracts from an inventory how far its node has taken up the DeviceProfiles. Nothing here does I/O.

This runs on every update of every inventory, so it reads the raw JSON and builds no model. It interns the strings that
all nodes have in common.
"""

import sys
from collections import Counter
from datetime import datetime
from typing import NamedTuple

from devledger.api.model import Json
from devledger.api.reasons import InventoryReason
from devledger.api.status import ServedBy, SourceState

_SPEC_ERROR_REASONS = (InventoryReason.INVALID_SPEC, InventoryReason.TOO_MANY_DEVICES)
_UNREACHABLE_REASONS = (InventoryReason.AGENT_SILENT, InventoryReason.STATUS_NOT_WRITTEN)
_PROFILE_PREFIX = "DeviceProfile/"


class Uptake(NamedTuple):
    """What one node contributes to the profiles' status. It does not change when pods come and go."""

    profile_versions: dict[str, str]
    """By profile, the `UID/GENERATION` that the agent has read."""
    profile_errors: dict[str, str]
    """By profile, the first thing in it that the node cannot use."""
    device_counts: dict[str, int]
    """By resource, the number of served devices. A resource of the inventory's own spec is not a profile's."""
    failed_sources: tuple[str, ...] = ()
    agent_unreachable: bool = False
    """Whether the agent has stopped reporting."""
    waiting_for_agent_since: datetime | None = None
    """When the inventory was created, for as long as no agent has ever reported."""


def extract_uptake(inventory: Json) -> Uptake:
    status = inventory.get("status", {})
    failed_sources = [source["name"] for source in status.get("sources", ()) if source["state"] == SourceState.FAILED]
    condition_reasons = [condition.get("reason") for condition in status.get("conditions", ())]
    created_at = inventory["metadata"].get("creationTimestamp")
    waiting_for_agent_since = None
    if created_at and "fingerprint" not in status:
        waiting_for_agent_since = datetime.fromisoformat(created_at)
    return Uptake(
        profile_versions=_extract_profile_versions(status),
        profile_errors=_extract_profile_errors(status),
        device_counts=_count_served_devices(inventory.get("spec") or {}, status),
        failed_sources=tuple(failed_sources),
        agent_unreachable=any(reason in _UNREACHABLE_REASONS for reason in condition_reasons),
        waiting_for_agent_since=waiting_for_agent_since,
    )


def _extract_profile_versions(status: Json) -> dict[str, str]:
    """Returns the version of each profile that the node uses."""
    profiles_in_use = status.get("profiles", ())
    versions = {}
    for name, version in status.get("profileVersions", {}).items():
        if name in profiles_in_use:
            versions[sys.intern(name)] = sys.intern(version)
    return versions


def _extract_profile_errors(status: Json) -> dict[str, str]:
    errors: dict[str, str] = {}
    for problem in status.get("problems", ()):
        # The field of a problem in a profile is like `DeviceProfile/gpus: resources[0].name`.
        origin, _, path = problem.get("field", "").partition(": ")
        if problem["reason"] in _SPEC_ERROR_REASONS and origin.startswith(_PROFILE_PREFIX):
            errors.setdefault(origin.removeprefix(_PROFILE_PREFIX), f"{path}: {problem['message']}")
    return errors


def _count_served_devices(spec: Json, status: Json) -> dict[str, int]:
    served_resources = set()
    for resource in status.get("resources", ()):
        if resource.get("servedBy") == ServedBy.DEVLEDGER:
            served_resources.add(resource["name"])
    for resource in spec.get("resources") or ():
        served_resources.discard(resource["name"])  # The inventory's own resource replaces a profile's of that name.

    counts: Counter[str] = Counter()
    for device in status.get("devices", ()):
        if device.get("ignored") or "missingSince" in device:
            continue
        if device.get("resource") in served_resources:
            counts[sys.intern(device["resource"])] += 1
    return dict(counts)
