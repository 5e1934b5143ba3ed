"""A simulated fleet whose names are as long as real ones, and whose devices are in several states at once."""

from datetime import timedelta

from devledger.api.model import now
from devledger.api.status import CordonNote, Device, Health
from tests.web import scene

NODES = [f"ip-10-142-37-{host}.eu-central-1.compute.internal" for host in (118, 119, 201)]
USB_NODE = "gke-robotics-lab-europe-west4-a-edge-pool-7f3c9a1e-x2lq"
NAMESPACE = "foundation-models-pretraining"
JOBS = [f"llama-3-70b-instruct-finetune-customer-support-2026-q4-run-{number}" for number in (46, 47)]
USB_IDS = [f"usb-FTDI_FT232R_USB_UART_A5028{number:03}-if00-port0" for number in range(56)]
BROKEN_USB = USB_IDS[50]
_SERIAL = "example.com/serial"

CORDONED_AND_UNHEALTHY = scene.rows_of(NODES[1])[6].id
CORDONED_AND_MISSING = scene.rows_of(NODES[1])[7].id
HELD_AND_MISSING = scene.rows_of(NODES[1])[0].id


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


def _break_cards(rows, end):
    cordon = CordonNote(name="rma", reason="RMA-123", by="on-call", since=end - timedelta(hours=3))
    missing = {"missing_since": end - timedelta(hours=1), "health": Health.UNHEALTHY, "reason": "Missing"}
    rows[0] = rows[0].replace(**missing)
    rows[6] = rows[6].replace(cordoned=True, cordon=cordon, health=Health.UNHEALTHY, reason="Xid79")
    rows[7] = rows[7].replace(cordoned=True, cordon=cordon, **missing)


def _usb_objects(end):
    rows = []
    for usb_id in USB_IDS:
        row = Device(id=usb_id, source="usb", resource=_SERIAL, model="FT232R USB UART", health=Health.HEALTHY)
        if usb_id == BROKEN_USB:
            row = row.replace(health=Health.UNHEALTHY, reason="ProbeFailed")
        rows.append(row)
    holds = []
    for index, row in enumerate(rows[:2]):
        pod = f"robot-arm-integration/firmware-flasher-6d9f7c8b5d-{index}q8zt"
        hold = scene.hold(pod, [row], end - timedelta(hours=5), owner="Deployment/firmware-flasher")
        holds.append(hold.replace(resource=row.resource))
    return scene.node_objects(USB_NODE, rows, holds, end - timedelta(days=2))


def objects():
    end = now()
    made = []
    for node in NODES:
        rows = scene.rows_of(node)
        holds = _gpu_holds(node, rows, end)
        if node == NODES[1]:
            _break_cards(rows, end)
        made += scene.node_objects(node, rows, holds, end - timedelta(days=2))
    return made + _usb_objects(end)
