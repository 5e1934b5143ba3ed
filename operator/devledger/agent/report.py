"""From the picture to the agent's part of the inventory's status."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from devledger.agent import holds
from devledger.agent.picture import Picture
from devledger.api import limits
from devledger.api.model import now
from devledger.api.reasons import InventoryReason
from devledger.api.status import (
    AgentStatus,
    Change,
    Device,
    InventoryStatus,
    Problem,
    ResourceStatus,
    ServedBy,
    Source,
    SourceState,
)
from devledger.discovery import overview
from devledger.discovery.device import Found
from devledger.discovery.fingerprint import differences, fingerprint


class ChangeLog:
    """Says what has changed since the inventory last showed the devices."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.fingerprint: str | None = None
        self._devices: Sequence[Found] | None = None
        self._sequence = 0

    def resume(self, status: InventoryStatus, known: Sequence[Found]) -> None:
        """From the inventory, not from disk: a change is then neither lost nor doubled, whenever the agent died."""
        hardware = {device.key: device.hardware for device in known}
        self.changes, self.fingerprint, self._devices = list(status.changes), status.fingerprint, None
        self._sequence = max(self._sequence, status.handled_sequence or 0, *(one.sequence for one in status.changes))
        if status.fingerprint:
            self._devices = [
                Found(row=row, hardware=hardware.get((row.resource, row.id), f"{row.source}:{row.id}"))
                for row in status.devices
            ]

    def observe(self, devices: Sequence[Found]) -> None:
        if devices is self._devices:
            return
        listed = devices[: limits.DEVICES_PER_NODE]
        new = fingerprint(device.row for device in listed)
        # A node's first report is no change.
        if self._devices is not None and new != self.fingerprint:
            for each in differences(self._devices[: limits.DEVICES_PER_NODE], listed):
                self._sequence += 1
                self.changes.append(
                    Change(
                        sequence=self._sequence,
                        time=now(),
                        type=each.type,
                        device=each.device,
                        resource=each.resource,
                        message=each.message,
                    )
                )
            del self.changes[: -limits.CHANGES]
        self._devices, self.fingerprint = devices, new


def resources(picture: Picture) -> Iterator[ResourceStatus]:
    held: dict[str, set[str]] = defaultdict(set)
    for hold in picture.ledger.live():
        held[hold.assignment.resource].update(hold.kubelet_ids)
    specs = {resource.name: resource for resource in picture.hardware.survey.resources}
    for name in sorted({*specs, *picture.listings, *picture.catalog.capacity}):
        spec, listings = specs.get(name), picture.listings.get(name)
        yield ResourceStatus(
            name=name,
            served_by=ServedBy.OTHER if listings is None else ServedBy.DEVLEDGER,
            capacity=picture.catalog.capacity.get(name)
            if listings is None
            else sum(len(each.ids) for each in listings if each.healthy),
            allocated=len(held[name]),
            topology=spec.topology if spec else None,
            allow_exclusive=bool(spec and spec.allow_exclusive),
            on_change=spec.on_change if spec else None,
        )


def _problems(picture: Picture, rows: Sequence[Device]) -> Iterator[Problem]:
    hardware, catalog = picture.hardware, picture.catalog
    yield from hardware.configuration.problems
    if len(catalog.devices) > len(rows):
        message = f"the node has {len(catalog.devices)} devices, and only the first {len(rows)} are listed"
        yield Problem(reason=InventoryReason.TOO_MANY_DEVICES, message=message)
    yield from hardware.survey.problems
    yield from catalog.problems
    nvidia = [name for name in catalog.others if name.startswith("nvidia.com/")]
    if nvidia and hardware.gpus.source.state is SourceState.ABSENT:
        message = f"the node has {nvidia[0]}, but NVML was not found; name the driver's directory with --driver-root"
        yield Problem(reason="NvmlNotFound", message=message)
    for row in rows:
        if row.ignored and row.resource in catalog.others:
            message = f"{row.id} is ignored, but pods can still get it: another plugin serves {row.resource}"
            yield Problem(reason="IgnoredButOffered", field="ignore", message=message)


def sources(picture: Picture, failures: Sequence[Source | None]) -> list[Source]:
    return [
        *picture.hardware.survey.sources,
        *picture.records.sources,
        *filter(None, (picture.claims.source, *failures)),
    ]


def status(picture: Picture, log: ChangeLog, failures: Sequence[Source | None]) -> AgentStatus:
    configuration = picture.hardware.configuration
    rows = [device.row for device in picture.catalog.devices[: limits.DEVICES_PER_NODE]]
    in_use = {(hold.assignment.resource, each.id) for hold in picture.ledger.live() for each in hold.assignment.devices}
    return AgentStatus.model_construct(
        observed_generation=configuration.generation,
        profiles=configuration.spec.profiles,
        fingerprint=log.fingerprint,
        summary=overview.summary(rows, len(in_use)),
        sources=sources(picture, failures),
        problems=list(_problems(picture, rows))[: limits.PROBLEMS],
        resources=list(resources(picture)),
        groups=overview.groups(rows),
        devices=rows,
        assignments=[hold.assignment for hold in holds.published(picture.ledger.holds)],
        changes=list(log.changes),
        expect=configuration.spec.expect,
        on_change=configuration.spec.on_change,
    )
