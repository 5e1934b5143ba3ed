"""Two days of a small, simulated GPU fleet with one bad card, as the objects that its agents would have written."""

import json
import random
import uuid
from datetime import timedelta

from benchmarks.objects import GPU, gpu_row
from devledger.api import names
from devledger.api.kinds import DeviceHistory, DeviceInventory
from devledger.api.model import Metadata, format_time, now
from devledger.api.status import Assignment, Change, CordonNote, Device, Health, HeldDevice, InventoryStatus
from devledger.history import buffer

NODES = [f"gpu-{number:02}" for number in range(1, 7)]
BAD = gpu_row("gpu-02", 5)["id"]
SHARED = gpu_row("gpu-06", 0)["id"]
BROKEN = gpu_row("gpu-04", 2)["id"]
CORDONED = gpu_row("gpu-01", 7)["id"]

_TASKS = ("vision/train", "vision/eval", "speech/finetune", "search/embed", "research/sweep", "research/pretrain")
_SPAN = timedelta(days=2)


def hold(pod, rows, started_at, ended_at=None, outcome=None, memory_mib=None, **fields):
    namespace, _, name = pod.partition("/")
    shares = {"memory_mib": memory_mib, "device_memory_mib": memory_mib and rows[0].attributes["memoryMiB"]}
    return Assignment(
        namespace=namespace,
        pod=name,
        pod_uid=str(uuid.uuid5(uuid.NAMESPACE_URL, pod)),
        container="main",
        resource=GPU,
        devices=[HeldDevice(id=row.id, kubelet_id=row.id, model=row.model, **shares) for row in rows],
        started_at=started_at,
        ended_at=ended_at,
        outcome=outcome,
        pod_created_at=started_at,
        **fields,
    )


def _jobs(rows, chance, end, until):
    """Each job takes the cards that are free first, so none has two holders."""
    free = dict.fromkeys(range(len(rows)), end - _SPAN)
    while True:
        taken = sorted(free, key=free.get)[: chance.choice((1, 1, 1, 1, 2, 2, 4))]
        start = max(map(free.get, taken)) + timedelta(seconds=chance.randint(20, 1500))
        if start >= until:
            return
        cards, task = [rows[index] for index in sorted(taken)], chance.choice(_TASKS)
        failed = chance.random() < (0.75 if BAD in [card.id for card in cards] else 0.03)
        stop = start + timedelta(minutes=chance.randint(15, 80) if failed else chance.randint(40, 220))
        free |= dict.fromkeys(taken, stop)
        outcome = "Failed: Error, exit code 134" if failed else "Deleted" if chance.random() < 0.04 else "Succeeded"
        job = f"{task}-{chance.randint(100, 9999)}"
        pod = f"{job}-{''.join(chance.choices('bcdfghjklmnpqrstvwxz', k=5))}"
        ending = (stop, outcome) if stop < end else ()
        yield hold(pod, cards, start, *ending, owner=f"Job/{job.split('/')[1]}", labels={"app": task.split("/")[1]})


def node_objects(node, rows, holds, whole_from, changes=()):
    """Its history and its inventory."""
    named = Metadata(name=node)
    history = DeviceHistory(metadata=named, complete_since=whole_from, copied_labels=["app"])
    history = buffer.with_changes(buffer.with_holds(history, [one for one in holds if one.ended_at]), changes)
    status = InventoryStatus(devices=rows, assignments=[one for one in holds if not one.ended_at])
    return [
        {"apiVersion": names.API_VERSION, "kind": type(each).__name__, **each.to_json()}
        for each in (history, DeviceInventory(metadata=named, status=status))
    ]


def rows_of(node):
    return [Device.model_validate(gpu_row(node, index)) for index in range(8)]


def objects():
    chance, end, made = random.Random(3), now(), []
    failed_at = end - timedelta(hours=9)
    for node in NODES:
        rows, changes = rows_of(node), []
        special = [row for row in rows if row.id in (SHARED, BROKEN, CORDONED)]
        holds = list(_jobs([row for row in rows if row not in special], chance, end, end))
        for row in special:
            holds += _jobs([row], chance, end, failed_at - timedelta(hours=4))
            if row.id == SHARED:
                holds += [hold(f"search/{pod}", [row], failed_at, memory_mib=20480) for pod in ("rank-0", "suggest-0")]
            elif row.id == BROKEN:
                message = "Xid 79: the GPU has fallen off the bus"
                rows[row.index] = row.replace(health=Health.UNHEALTHY, reason="Xid79", message=message)
                changes = [Change(sequence=1, time=failed_at, type="DeviceUnhealthy", device=row.id, message=message)]
            else:
                cordon = CordonNote(name="gpu-01-7", reason="RMA-123", by="on-call", since=failed_at)
                rows[row.index] = row.replace(cordoned=True, cordon=cordon)
        made += node_objects(node, rows, holds, end - _SPAN, changes)
    return made


def save(path, items):
    """Saves as `kubectl get dhist,dinv,leases -o json` does. Without the Lease, the file would end at its last hold."""
    if items:
        items = [*items, {"kind": "Lease", "spec": {"renewTime": format_time(now())}}]
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    return path
