"""A simulated fleet whose names are as long as real ones, and whose devices are in several states at once."""

from datetime import timedelta

from devledger.api.activity import DeviceActivity
from devledger.api.device_errors import HealthChange, HoldHealth
from devledger.api.model import format_time, now
from devledger.api.status import CordonNote, Device, Health
from devledger.api.unheld import Disturbance, UnheldUse, UseKind
from tests.web import scene

NODES = [f"ip-10-142-37-{host}.eu-central-1.compute.internal" for host in (118, 119, 201)]
USB_NODE = "gke-robotics-lab-europe-west4-a-edge-pool-7f3c9a1e-x2lq"
NAMESPACE = "foundation-models-pretraining"
JOBS = [f"llama-3-70b-instruct-finetune-customer-support-2026-q4-run-{number}" for number in (46, 47)]
USB_IDS = [f"usb-FTDI_Quad_RS232-HS_FT5028{number // 4:02}-if{number % 4:02}-port0" for number in range(56)]
"""These are 14 adapters with 4 ports each, so their IDs differ in two places."""
BROKEN_USB = USB_IDS[50]
_SPAN = timedelta(days=2)
_SERIAL = "example.com/serial"

SILENT_NODE = "ip-10-142-38-7.eu-central-1.compute.internal"
STRANGER = "crypto-research/miner-0"

_TROUBLED_ROWS = scene.rows_of(NODES[1])
HELD_AND_MISSING = _TROUBLED_ROWS[0].id
HELD_AND_UNHEALTHY = _TROUBLED_ROWS[1].id
CORDONED_AND_UNHEALTHY = _TROUBLED_ROWS[6].id
CORDONED_AND_MISSING = _TROUBLED_ROWS[7].id

_BUSY_ROWS = scene.rows_of(NODES[0])
IDLE = _BUSY_ROWS[0].id
DISTURBED = _BUSY_ROWS[1].id
SHARED_BY_TWO_NAMESPACES = _BUSY_ROWS[4].id
USED_ONLY_BY_STRANGER = _BUSY_ROWS[5].id


def _gpu_holds(node, rows, end):
    """Each Job has run on half of the cards. The first one's pods have failed, and the second one's still run."""
    holds = []
    for index, row in enumerate(rows[:4]):
        suffix = f"{NODES.index(node) * 4 + index}-x7k2p"
        failed = (end - timedelta(hours=30), end - timedelta(hours=20 - index), "Failed: Error, exit code 134")
        running = (end - timedelta(hours=12),)
        for job, times in zip(JOBS, (failed, running), strict=True):
            holds.append(scene.hold(f"{NAMESPACE}/{job}-{suffix}", [row], *times, owner=f"Job/{job}"))
    return holds


def _amend_running_hold(holds, device, **fields):
    for position, hold in enumerate(holds):
        if hold.ended_at is None and hold.devices[0].id == device:
            holds[position] = hold.replace(**fields)


def _fail_held_card(holds, device, health, message, time):
    (held,) = next(hold.devices for hold in holds if hold.devices[0].id == device)
    change = HealthChange(device=device, time=time, health=health, message=message)
    _amend_running_hold(holds, device, devices=[held.replace(health=Health.UNHEALTHY)], health_changes=[change])


def _troubled_objects(node, end):
    rows = scene.rows_of(node)
    holds = _gpu_holds(node, rows, end)
    failed_at = end - timedelta(hours=1)
    removed = {"health": Health.UNHEALTHY, "reason": "DeviceRemoved", "message": "it is no longer present"}
    broken = {"health": Health.UNHEALTHY, "reason": "Xid79", "message": "Xid 79: the GPU has fallen off the bus"}
    cordoned = {"cordoned": True, "cordon": CordonNote(name="rma", reason="RMA-123", by="on-call", since=failed_at)}
    rows[0] = rows[0].replace(**removed)
    rows[1] = rows[1].replace(**broken)
    rows[6] = rows[6].replace(**cordoned, **broken)
    rows[7] = rows[7].replace(**cordoned, **removed, missing_since=failed_at)
    _fail_held_card(holds, HELD_AND_MISSING, HoldHealth.REMOVED, removed["message"], failed_at)
    _fail_held_card(holds, HELD_AND_UNHEALTHY, HoldHealth.UNHEALTHY, broken["message"], failed_at)
    return scene.node_objects(node, rows, holds, end - _SPAN)


def _busy_objects(node, end):
    """The node has an idle holder, a card that two namespaces share, and a stranger on two cards."""
    rows = scene.rows_of(node)
    holds = _gpu_holds(node, rows, end)
    since = end - timedelta(hours=3)
    idle = DeviceActivity(device=IDLE, idle_since=since, idle_seconds=1800, counted_until=since + timedelta(minutes=30))
    _amend_running_hold(holds, IDLE, activity=[idle])
    _amend_running_hold(holds, DISTURBED, disturbances=[Disturbance(device=DISTURBED, since=since)])
    for pod, memory_mib in ((f"{NAMESPACE}/tokenizer-0", 10240), ("search/rank-0", 61440)):
        holds.append(scene.hold(pod, [rows[4]], since, memory_mib=memory_mib))

    history, inventory = scene.node_objects(node, rows, holds, end - _SPAN)
    namespace, pod = STRANGER.split("/")
    inventory["status"]["unheldUses"] = []
    for device in (DISTURBED, USED_ONLY_BY_STRANGER):
        user = {"namespace": namespace, "pod": pod, "process": "xmrig", "pid": 4242}
        use = UnheldUse(kind=UseKind.USES, device=device, since=since, **user)
        inventory["status"]["unheldUses"].append(use.to_json())
    return [history, inventory]


def _plain_objects(node, end):
    rows = scene.rows_of(node)
    return scene.node_objects(node, rows, _gpu_holds(node, rows, end), end - _SPAN)


def _silent_objects(end):
    history, inventory = scene.node_objects(SILENT_NODE, scene.rows_of(SILENT_NODE), [], end - _SPAN)
    ready = {"type": "Ready", "status": "Unknown", "reason": "AgentSilent", "message": "The agent has stopped."}
    inventory["status"]["conditions"] = [ready | {"lastTransitionTime": format_time(end)}]
    return [history, inventory]


def _usb_objects(end):
    rows = []
    for usb_id in USB_IDS:
        row = Device(id=usb_id, source="usb", resource=_SERIAL, model="Quad RS232-HS", health=Health.HEALTHY)
        if usb_id == BROKEN_USB:
            row = row.replace(health=Health.UNHEALTHY, reason="ProbeFailed")
        rows.append(row)
    holds = []
    for index, row in enumerate(rows[:2]):
        pod = f"robot-arm-integration/firmware-flasher-6d9f7c8b5d-{index}q8zt"
        hold = scene.hold(pod, [row], end - timedelta(hours=5), owner="Deployment/firmware-flasher")
        holds.append(hold.replace(resource=row.resource))
    return scene.node_objects(USB_NODE, rows, holds, end - _SPAN)


def objects():
    end = now()
    return [
        *_busy_objects(NODES[0], end),
        *_troubled_objects(NODES[1], end),
        *_plain_objects(NODES[2], end),
        *_silent_objects(end),
        *_usb_objects(end),
    ]
