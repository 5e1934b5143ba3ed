"""The past as people ask about it: one record for each pod and node, whichever tier keeps it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from pydantic import Field

from devledger.api import limits
from devledger.api.model import Model, Time
from devledger.api.status import Assignment, Change, Device, HeldDevice
from devledger.devices.dra import memory_mib
from devledger.history.buffer import key_of
from devledger.history.owners import workload_of

UNKNOWN = "unknown"
"""The ID of the devices that a pod had and that nothing names."""
SUCCEEDED = "Succeeded"
NODE_LOST = "NodeLost"

_UUID = re.compile(r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_EXIT_CODE = re.compile(r"exit code (-?[0-9]{1,10})$")
# The kubelet marks a pod that it ends or turns away as failed, and gives one of these reasons.
_ENDED_BY_THE_CLUSTER = re.compile(r"Failed: (Evicted|Preempting|Terminated|Shutdown|Node[A-Z]|OutOf[a-z])")


def is_failure(outcome: str | None) -> bool:
    """A pod that was deleted, evicted or lost with its node did not fail."""
    return outcome is not None and outcome.startswith("Failed") and not _ENDED_BY_THE_CLUSTER.match(outcome)


def is_unique(device_id: str) -> bool:
    """Whether the ID names one card wherever it is. Any other means something only on its node, in its resource."""
    return _UUID.fullmatch(device_id) is not None


def device_key(node: str, device_id: str) -> str:
    return device_id if is_unique(device_id) else f"{node}/{device_id}"


class DeviceUse(Model):
    """A pod's unbroken time on one device, however many of its containers had it, and how many replicas."""

    id: str
    resource: str
    model: str | None = None
    serial: str | None = None
    parent: str | None = None
    """The ID of a MIG device's GPU."""
    share: float = 1
    """How many devices it counts as: one, or the pod's fraction of the memory. Under `UNKNOWN`, perhaps several."""
    memory_mib: int | None = None
    started_at: Time
    ended_at: Time | None = None
    estimated: bool = False
    """Its start, its end or its share is."""

    @property
    def identity(self) -> tuple[str | None, str]:
        return None if is_unique(self.id) else self.resource, self.id

    def overlaps(self, other: "DeviceUse") -> bool:
        first, second = sorted((self, other), key=lambda use: use.started_at)
        return first.ended_at is None or first.started_at == second.started_at or second.started_at < first.ended_at


class HoldRecord(Model):
    """What one pod held on one node. `node` and `pod_uid` name it."""

    node: str
    namespace: str
    pod: str
    pod_uid: str
    owner: str | None = None
    """The pod's controller, as KIND/NAME."""
    workload: str | None = None
    """The Deployment or CronJob that the controller's name points to."""
    devices: list[str]
    """The IDs of `uses`, each once."""
    started_at: Time
    ended_at: Time | None = None
    outcome: str | None = None
    """Absent while it runs."""
    exit_code: int | None = None
    failed: bool = False
    start_estimated: bool = False
    end_estimated: bool = False
    containers: list[str] = Field(default_factory=list)
    labels: dict[str, str] = Field(default_factory=dict)
    pod_created_at: Time | None = None
    """Absent where an earlier release recorded the hold. Then `labels` are not known, and `owner` may not be."""
    uses: list[DeviceUse]


class NodeChange(Change):
    node: str


def records(node: str, assignments: Iterable[Assignment], rows: Iterable[Device] = ()) -> list[HoldRecord]:
    """A hold may come twice, as from a history and then from the inventory. The inventory's `rows` fill in facts."""
    once: dict[tuple[object, ...], Assignment] = {}
    for hold in assignments:
        known = once.get(key := key_of(hold))
        if known is None or not _outranks(known, hold):
            once[key] = hold
    by_pod: defaultdict[str, list[Assignment]] = defaultdict(list)
    for hold in once.values():
        if hold.devices:
            by_pod[hold.pod_uid].append(hold)
    listed = {(row.resource, row.id): row for row in rows}
    return [_record(node, holds, listed) for holds in by_pod.values()]


def joined(older: HoldRecord, newer: HoldRecord) -> HoldRecord:
    """What two records of one pod tell together. Either may lack some of its holds, and `newer` may be stale."""
    weak, strong = (newer, older) if _outranks(older, newer) else (older, newer)
    if older.outcome == "Reallocated":  # The pod went on, with other devices.
        weak, strong = older, newer
    elif newer.outcome == "Reallocated":
        weak, strong = newer, older
    further = [
        use if use.ended_at or not strong.ended_at else use.replace(ended_at=strong.ended_at, estimated=True)
        for use in weak.uses
        if not any(use.identity == other.identity and use.overlaps(other) for other in strong.uses)
    ]
    # Of an earlier release's share, only the inventory tells the fraction.
    shares = {(use.identity, use.memory_mib): use.share for use in weak.uses if use.share < 1}
    inexact = strong.start_estimated or strong.end_estimated
    kept = (
        use.replace(share=share, estimated=inexact) if (share := shares.get((use.identity, use.memory_mib))) else use
        for use in strong.uses
    )
    uses = sorted((*kept, *further), key=_in_order)
    first = min(strong, weak, key=lambda record: record.started_at)
    return strong.replace(
        uses=uses,
        devices=_ids(uses),
        started_at=first.started_at,
        start_estimated=first.start_estimated,
        containers=list(dict.fromkeys((*strong.containers, *weak.containers))),
    )


def closed(record: HoldRecord, at: datetime) -> HoldRecord:
    """A running hold that has gone without a word. Its true end replaces this one, should it come."""
    uses = [
        use if use.ended_at else use.replace(ended_at=max(at, use.started_at), estimated=True) for use in record.uses
    ]
    return record.replace(uses=uses, ended_at=max(at, record.started_at), end_estimated=True, outcome="Unknown")


def _outranks(older: Assignment | HoldRecord, newer: Assignment | HoldRecord) -> bool:
    """An end is not taken back, unless a lost node returns; and a known end does not give way to an estimate."""
    if newer.ended_at is None:
        return older.ended_at is not None and older.outcome != NODE_LOST
    return older.ended_at is not None and newer.end_estimated and not older.end_estimated


def _in_order(use: DeviceUse) -> tuple[object, ...]:
    return use.started_at, use.resource, use.id


def _ids(uses: Iterable[DeviceUse]) -> list[str]:
    return list(dict.fromkeys(use.id for use in uses))


_Rows = dict[tuple[str | None, str], Device]


def _record(node: str, holds: Sequence[Assignment], rows: _Rows) -> HoldRecord:
    first = min(holds, key=lambda hold: hold.started_at)
    last = max(holds, key=lambda hold: (not hold.ended_at, hold.ended_at, hold.started_at, bool(hold.exit_code)))
    owner = next((hold.owner for hold in holds if hold.owner), None)
    uses = sorted(_uses(holds, rows), key=_in_order)
    return HoldRecord(
        node=node,
        namespace=last.namespace,
        pod=last.pod,
        pod_uid=last.pod_uid,
        owner=owner,
        workload=workload_of(owner, first.started_at),
        devices=_ids(uses),
        started_at=first.started_at,
        ended_at=last.ended_at,
        outcome=last.outcome,
        exit_code=_exit_code(last),
        failed=is_failure(last.outcome),
        start_estimated=first.start_estimated,
        end_estimated=last.end_estimated,
        containers=list(dict.fromkeys(hold.container for hold in holds if hold.container)),
        labels=last.labels,
        pod_created_at=last.pod_created_at,
        uses=uses,
    )


def _exit_code(hold: Assignment) -> int | None:
    """The pod's, though this container may have done well. Earlier releases have it in the outcome alone."""
    told = _EXIT_CODE.search(hold.outcome or "")
    return int(told[1]) if told and not hold.exit_code else hold.exit_code


def _parts(hold: Assignment, rows: _Rows) -> Iterator[tuple[DeviceUse, HeldDevice]]:
    named = (HeldDevice(id=device_id, kubelet_id="") for device_id in hold.omitted_devices)
    unnamed = hold.omitted - sum(hold.omitted_devices.values())
    nameless = [HeldDevice(id=UNKNOWN, kubelet_id="", unknown=True)] * (unnamed > 0)
    shown = {device.id for device in hold.devices}
    # An earlier release cut a long list without saying so.
    maybe_cut = len(shown) == limits.IDS_SHOWN_PER_ASSIGNMENT and not (hold.omitted or hold.pod_created_at)
    for device in (*hold.devices, *(each for each in named if each.id not in shown), *nameless):
        row = rows.get((hold.resource, device.id))
        facts = device if device.kubelet_id or not row else row
        whole = device.device_memory_mib or (row and memory_mib(row))
        share = device.memory_mib / whole if device.memory_mib and whole else 1
        guessed = maybe_cut or device.unknown or bool(device.memory_mib and not whole)
        use = DeviceUse(
            id=device.id,
            resource=hold.resource,
            model=facts.model,
            serial=facts.serial,
            parent=facts.parent,
            share=unnamed if device in nameless else share,
            memory_mib=device.memory_mib,
            started_at=hold.started_at,
            ended_at=hold.ended_at,
            estimated=hold.start_estimated or hold.end_estimated or guessed,
        )
        yield use, device


@dataclass
class _Spell:
    """Parts of one device whose times overlap."""

    span: DeviceUse
    parts: dict[tuple[str | None, str], DeviceUse] = field(default_factory=dict)
    """By claim and kubelet ID. Containers that have the same ones have one part between them, not one each."""

    def add(self, name: tuple[str | None, str], part: DeviceUse) -> None:
        if (span := self.span) is not part:
            end = span.ended_at and part.ended_at and max(span.ended_at, part.ended_at)
            self.span = span.replace(ended_at=end, estimated=span.estimated or part.estimated)
        self.parts[name] = part

    @property
    def use(self) -> DeviceUse:
        if len(self.parts) == 1:
            return self.span
        share = sum(part.share for part in self.parts.values())
        memory = [part.memory_mib or 0 for part in self.parts.values()]
        most = share if self.span.id == UNKNOWN else 1
        return self.span.replace(share=min(share, most), memory_mib=sum(memory) if all(memory) else None)


def _uses(holds: Iterable[Assignment], rows: _Rows) -> list[DeviceUse]:
    spells: defaultdict[object, list[_Spell]] = defaultdict(list)
    for hold in sorted(holds, key=lambda hold: hold.started_at):
        for part, device in _parts(hold, rows):
            of_device = spells[part.identity]
            if not (of_device and of_device[-1].span.overlaps(part)):
                of_device.append(_Spell(part))
            of_device[-1].add((hold.claim, device.kubelet_id), part)
    return [spell.use for of_device in spells.values() for spell in of_device]
