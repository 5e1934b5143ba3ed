"""Selects the part of the past that a query is about.

The in-memory tier calls the methods here. The archive translates a filter to SQL, which must select the same rows.
"""

import fnmatch
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

from devledger.api import selectors
from devledger.api.model import Model, Time
from devledger.history.records import DeviceUse, HoldRecord, NodeChange


def is_pattern(model: str) -> bool:
    return "*" in model or "?" in model


@lru_cache(maxsize=16)
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    """A bracket stands for itself, since the names of PCI devices have brackets."""
    return re.compile(fnmatch.translate(pattern.replace("[", "[[]")), re.IGNORECASE | re.ASCII)


class LabelTerm(Model):
    """One requirement of a label selector."""

    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] = ()

    def admits(self, labels: Mapping[str, str]) -> bool:
        return selectors.meets_requirement(self.operator, labels.get(self.key), self.values)


class Filter(Model):
    """A record matches if it meets every field that is set. Names must be exactly equal, including their case."""

    devices: tuple[str, ...] = ()
    """One of these must be a device's ID, its hardware ID, its parent's ID or its serial number."""
    resource: str | None = None
    model: str | None = None
    """A name, or a pattern with `*` or `?`. A pattern ignores the case of ASCII letters."""
    node: str | None = None
    namespace: str | None = None
    pod: str | None = None
    """The pod's name or UID."""
    owners: tuple[str, ...] = ()
    """One of these must be the record's `owner` or `workload`."""
    labels: tuple[LabelTerm, ...] = ()
    failed: bool = False
    """If true, only holds whose workload failed match."""
    since: Time | None = None
    """The use of the device must still be running, or have ended at or after this time."""
    until: Time | None = None
    """The use of the device must have started before this time."""
    created_since: Time | None = None
    """The pod must have been created at or after this time. If its creation is not known, the hold's start counts."""

    @property
    def selects_pods(self) -> bool:
        """Whether the filter asks anything of a hold's pod, as opposed to its device, node and time."""
        has_name = self.namespace is not None or self.pod is not None
        return has_name or bool(self.owners or self.labels or self.failed or self.created_since)

    def admits(self, record: HoldRecord) -> bool:
        """Returns whether the pod matches, and at least one of its uses does."""
        created_at = record.pod_created_at or record.started_at
        return (
            self.node in (None, record.node)
            and self.namespace in (None, record.namespace)
            and self.pod in (None, record.pod, record.pod_uid)
            and (not self.owners or record.owner in self.owners or record.workload in self.owners)
            and all(term.admits(record.labels) for term in self.labels)
            and (record.failed or not self.failed)
            and (self.created_since is None or created_at >= self.created_since)
            and any(map(self.admits_use, record.uses))
        )

    def admits_use(self, use: DeviceUse) -> bool:
        """Returns whether the use is of a matching device, and overlaps the period."""
        return (
            (not self.devices or not {use.id, use.hardware_id, use.parent, use.serial}.isdisjoint(self.devices))
            and self.resource in (None, use.resource)
            and self.admits_model(use.model)
            and (self.since is None or use.ended_at is None or use.ended_at >= self.since)
            and (self.until is None or use.started_at < self.until)
        )

    def admits_model(self, model: str | None) -> bool:
        if self.model in (None, model):
            return True
        if model is None or self.model is None or not is_pattern(self.model):
            return False
        return _compile_pattern(self.model).match(model) is not None

    def admits_change(self, change: NodeChange) -> bool:
        """Returns whether a hardware change matches. The fields that are about pods are ignored."""
        names = {change.device, change.hardware_id, change.replaced, change.replaced_hardware_id}
        return (
            self.node in (None, change.node)
            and (not self.devices or not names.isdisjoint(self.devices))
            and self.resource in (None, change.resource)
            and self.admits_model(change.model)
            and (self.since is None or change.time >= self.since)
            and (self.until is None or change.time < self.until)
        )
