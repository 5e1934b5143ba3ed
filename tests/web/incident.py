"""Two small nodes on which each kind of failure has happened once. One card has a long story, and one is split up."""

from datetime import timedelta

from devledger.api.activity import DeviceActivity
from devledger.api.device_errors import DeviceError
from devledger.api.kinds import CordonEvent
from devledger.api.model import format_time, now
from devledger.api.status import Change, CordonNote, Health
from tests.web import scene

NODE = "ip-10-120-34-201.eu-central-1.compute.internal"
OTHER_NODE = "ip-10-120-34-202.eu-central-1.compute.internal"
BROKEN, SPLIT, SOUND, *_ = scene.rows_of(NODE)
SLICES = [f"MIG-0000000{number}-0000-4000-8000-000000000000" for number in (1, 2)]
JOB = "Job/llama-3-70b-instruct-finetune-customer-support-20261230"
POD = f"{JOB.removeprefix('Job/')}-0-x7k2p"
PRICES = """
currency: EUR
prices:
  - {select: "model=*H100*", perHour: 1234.50}
"""


def hold_slice(pod, row, *times_and_outcome):
    hold = scene.hold(pod, [row], *times_and_outcome)
    return hold.replace(devices=[hold.devices[0].replace(parent=row.parent)])


def objects():
    end = now()

    def ago(hours):
        return end - timedelta(hours=hours)

    slices = [
        SPLIT.replace(id=name, parent=SPLIT.id, serial=None, model=f"{SPLIT.model} MIG 3g.40gb") for name in SLICES
    ]
    xid = DeviceError(device=BROKEN.id, code="Xid 79", cause="Hardware", time=ago(20), message="fallen off the bus")
    crash = "Failed: Error, exit code 134"
    idle = DeviceActivity(device=SLICES[0], idle_since=ago(4), idle_seconds=3600, counted_until=ago(3))
    holds = [
        scene.hold("speech/earlier-0", [BROKEN], ago(40), ago(30), "Succeeded", owner="Job/earlier"),
        scene.hold(f"vision/{POD}", [BROKEN], ago(26), ago(20), crash, owner=JOB, errors=[xid], labels={"app": "=llm"}),
        scene.hold(
            "vision/greedy-0", [SOUND], ago(12), ago(10), "Failed: OOMKilled, exit code 137", owner="Job/greedy"
        ),
        hold_slice("speech/notebook-0", slices[0], ago(6)).replace(activity=[idle]),
        hold_slice("search/neighbour-0", slices[1], ago(5), ago(3), "Succeeded"),
    ]
    cordon = CordonNote(name="broken", reason="RMA-4711", by="on-call", since=ago(19))
    broken = BROKEN.replace(health=Health.UNHEALTHY, message="Xid 79: fallen off the bus", cordoned=True, cordon=cordon)
    of_broken = {"device": BROKEN.id, "hardware_id": BROKEN.id, "resource": BROKEN.resource}
    message = f"{BROKEN.id} logged Xid 79: fallen off the bus"
    changes = [Change(sequence=1, time=ago(20), type="DeviceError", code="Xid 79", message=message, **of_broken)]
    history, inventory = scene.node_objects(NODE, [broken, SPLIT, *slices, SOUND], holds, ago(48), changes)
    stranger = {"device": SLICES[0], "resource": SPLIT.resource, "kind": "HostProcess", "process": "miner", "pid": 4242}
    inventory["status"]["unheldUses"] = [stranger | {"since": format_time(ago(1))}]
    of_cordon = {"cordon_uid": "c-1", "reason": "RMA-4711", "by": "on-call", **of_broken}
    history["cordonLog"] = [
        CordonEvent(time=ago(19), type="DeviceCordoned", **of_cordon).to_json(),
        CordonEvent(time=ago(18), type="DeviceTested", message="the test burn-in failed", **of_cordon).to_json(),
    ]

    unpriced = scene.rows_of(OTHER_NODE)[0].replace(model="Tesla T4")
    other_holds = [scene.hold("search/embed-0", [unpriced], ago(9), ago(7), "Succeeded")]
    return [history, inventory, *scene.node_objects(OTHER_NODE, [unpriced], other_holds, ago(48))]
