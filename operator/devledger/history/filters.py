"""Which part of the past a question is about. The methods define what a database must select."""

from collections.abc import Mapping
from typing import Literal

from devledger.api import selectors
from devledger.api.model import Model, Time
from devledger.history.records import DeviceUse, HoldRecord, NodeChange


class LabelTerm(Model):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] = ()

    def admits(self, labels: Mapping[str, str]) -> bool:
        return selectors.holds(self.operator, labels.get(self.key), self.values)


class Filter(Model):
    """Every field that is set must hold. Texts are compared whole, and with their case."""

    devices: tuple[str, ...] = ()
    """Any of these, as a device's ID, its hardware ID, its parent's ID or its serial number."""
    resource: str | None = None
    model: str | None = None
    node: str | None = None
    namespace: str | None = None
    pod: str | None = None
    """A name or a UID."""
    owners: tuple[str, ...] = ()
    """Any of these, as a record's `owner` or `workload`."""
    labels: tuple[LabelTerm, ...] = ()
    failed: bool = False
    since: Time | None = None
    """Running, or ended at or after this time."""
    until: Time | None = None
    """Started before this time."""
    created_since: Time | None = None
    """The pod was made at or after this time; where that is not known, its hold began then."""

    def admits(self, record: HoldRecord) -> bool:
        return (
            self.node in (None, record.node)
            and self.namespace in (None, record.namespace)
            and self.pod in (None, record.pod, record.pod_uid)
            and (not self.owners or record.owner in self.owners or record.workload in self.owners)
            and all(term.admits(record.labels) for term in self.labels)
            and (record.failed or not self.failed)
            and (self.created_since is None or (record.pod_created_at or record.started_at) >= self.created_since)
            and any(map(self.admits_use, record.uses))
        )

    def admits_use(self, use: DeviceUse) -> bool:
        return (
            (not self.devices or not {use.id, use.hardware_id, use.parent, use.serial}.isdisjoint(self.devices))
            and self.resource in (None, use.resource)
            and self.model in (None, use.model)
            and (self.since is None or use.ended_at is None or use.ended_at >= self.since)
            and (self.until is None or use.started_at < self.until)
        )

    def admits_change(self, change: NodeChange) -> bool:
        """What the filter says of pods does not concern a change."""
        names = {change.device, change.hardware_id, change.replaced, change.replaced_hardware_id}
        return (
            self.node in (None, change.node)
            and (not self.devices or not names.isdisjoint(self.devices))
            and self.resource in (None, change.resource)
            and self.model in (None, change.model)
            and (self.since is None or change.time >= self.since)
            and (self.until is None or change.time < self.until)
        )
