from datetime import UTC, datetime, timedelta

from devledger.api.kinds import DeviceHistory, DeviceInventory
from devledger.api.model import Metadata
from devledger.api.status import Assignment, Change, Condition, HeldDevice, InventoryStatus
from devledger.history.buffer import with_holds
from devledger.history.filters import Filter

NODE = "node-1"


def at(seconds):
    return datetime(2026, 3, 1, tzinfo=UTC) + timedelta(seconds=seconds)


def hold(pod, start=0, end=None, device="GPU-0", **fields):
    usual = {
        "namespace": "team-a",
        "pod": pod,
        "pod_uid": f"uid-{pod}",
        "container": "main",
        "resource": "example.com/gpu",
        "devices": [HeldDevice(id=device, kubelet_id=device)],
        "started_at": at(start),
        "ended_at": None if end is None else at(end),
        "outcome": None if end is None else "Succeeded",
        "pod_created_at": at(start),
    }
    return Assignment(**usual | fields)


def numbered(first, last):
    return [hold(f"pod-{number}", number, number + 1) for number in range(first, last)]


def change(sequence, time, **fields):
    usual = {"type": "DeviceUnhealthy", "device": "GPU-0", "message": "it fell off the bus"}
    return Change(sequence=sequence, time=at(time), **usual | fields)


def history(*holds, node=NODE, uid="first", whole_from=-1, **fields):
    empty = DeviceHistory(metadata=Metadata(name=node, uid=uid), complete_since=at(whole_from), **fields)
    return with_holds(empty, holds)


def as_released(written):
    holds = [each.replace(sequence=None) for each in written.holds]
    return written.replace(holds=holds, sequence=None, complete_since=None)


def inventory(*holds, node=NODE, reason="Ready", **fields):
    ready = Condition(type="Ready", status=str(reason == "Ready"), reason=reason)
    status = InventoryStatus(fingerprint="f", assignments=list(holds), conditions=[ready], **fields)
    return DeviceInventory(metadata=Metadata(name=node), status=status)


def stored(store, **wanted):
    return store.holds(Filter(**wanted), 10_000)


def lapses(store, **wanted):
    return [(each.node, each.since, each.until) for each in store.coverage(Filter(**wanted), at(0)).lapses]
