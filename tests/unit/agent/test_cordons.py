import json

import pytest

from devledger.agent import metrics
from devledger.agent.state import file
from devledger.api.model import now
from devledger.kubelet.plugin import RefusalError
from devledger.ledger import missing
from tests.support.nvml import uuid
from tests.unit.agent.lab import CARD, cards, pod_json, uid
from tests.unit.kubelet.checkpoints import entry

OTHER = "vendor.example/fpga"
DRA = {"via": "DRA"}


def cordoned(lab):
    return [(row.resource, row.id) for row in lab.status().devices if row.cordoned]


async def test_no_replica_of_a_cordoned_card_is_offered_and_its_holder_may_restart(lab):
    await lab.apply(cards(count=2))
    lab.admit("job", CARD, ["SIM-1::0"])
    before = lab.status()
    lab.cordon("SIM-1")
    assert lab.offered() == ["SIM-0::0", "SIM-0::1", "SIM-2::0", "SIM-2::1"]
    await lab.allocator.check(CARD, ["SIM-1::0"])
    assert (lab.shown("job"), lab.rows()["SIM-1"].cordon.reason) == (("SIM-1", "Bound", None), "RMA-1")
    assert (lab.status().fingerprint, lab.status().changes) == (before.fingerprint, before.changes)
    lab.uncordon("SIM-1")
    assert (len(lab.offered()), lab.status()) == (6, before)


async def test_a_kubelet_that_has_not_heard_of_a_cordon_is_steered_away_and_else_refused(lab):
    await lab.apply(cards())
    lab.put(pod_json("job", {"main": {CARD: 1}}))
    lab.cordon("SIM-0")
    assert await lab.allocator.prefer(CARD, ["SIM-0", "SIM-2"], [], 1) == ["SIM-2"]
    with pytest.raises(RefusalError, match=r"DeviceCordoned: SIM-0 is cordoned since .* \(RMA-1\)"):
        lab.allocator.prepare(CARD, ["SIM-0"])


async def test_a_cordon_covers_the_card_under_its_other_names(lab):
    await lab.apply(cards(), cards("example.com/twin", id="TWIN-{number}"))
    lab.cordon("SIM-1")
    assert cordoned(lab) == [(CARD, "SIM-1"), ("example.com/twin", "TWIN-1")]
    assert lab.offered("example.com/twin") == ["TWIN-0", "TWIN-2"]


async def test_a_cordon_covers_the_partitions_of_a_gpu(lab):
    lab.register("nvidia.com/gpu", [f"MIG-{uuid(gpu)}/7/0" for gpu in range(2)])
    lab.cordon(uuid(1))
    assert cordoned(lab) == [("nvidia.com/gpu", f"MIG-{uuid(1)}/7/0")]


async def test_a_card_stays_cordoned_until_the_last_of_its_cordons_goes(lab):
    await lab.apply(cards())
    lab.cordon("SIM-1", "later")
    lab.cordon("SIM-1", "older", age=60)
    assert lab.rows()["SIM-1"].cordon.name == "older"
    lab.uncordon("older")
    assert (lab.rows()["SIM-1"].cordon.name, lab.offered()) == ("later", ["SIM-0", "SIM-2"])


async def test_a_saved_cordon_stands_until_the_api_server_says_otherwise(lab):
    await lab.apply(cards())
    lab.cordon("SIM-1")
    await lab._until(lambda: (saved := lab.settings.state_dir / file.FILE_NAME).exists() and "RMA" in saved.read_text())
    lab.cordons.clear()
    await lab.restart(api=False)
    assert (lab.offered(), cordoned(lab)) == (["SIM-0", "SIM-2"], [(CARD, "SIM-1")])
    await lab.connect()
    assert (lab.offered(), cordoned(lab)) == (["SIM-0", "SIM-1", "SIM-2"], [])


async def test_the_row_of_a_pulled_card_lasts_as_long_as_its_cordon(lab, monkeypatch):
    await lab.apply(cards())
    lab.cordon("SIM-1")
    lab.machine.at("/dev/sim1").unlink()
    await lab.rescan()
    monkeypatch.setattr("devledger.agent.loop.now", lambda: now() + 2 * missing.LISTED_FOR)
    await lab.apply(cards(model="Edited"))
    await lab.restart()
    assert (lab.rows()["SIM-1"].cordoned, lab.rows()["SIM-1"].reason) == (True, "DeviceRemoved")
    lab.uncordon("SIM-1")
    assert list(lab.rows()) == ["SIM-0", "SIM-2"]


async def test_a_cordoned_card_that_the_spec_leaves_out_is_not_called_pulled(lab):
    await lab.apply(cards())
    lab.cordon("SIM-1")
    await lab.apply(cards(path="/dev/sim[02]"))
    assert list(lab.rows()) == ["SIM-0", "SIM-2"]


async def test_the_row_of_another_plugins_cordoned_device_stays_once_the_plugin_drops_it(lab):
    lab.register(OTHER, ["one", "two"])
    lab.cordon("two")
    lab.register(OTHER, ["one"])
    assert (lab.rows()["two"].cordoned, lab.rows()["two"].reason) == (True, "DeviceRemoved")
    lab.uncordon("two")
    assert list(lab.rows()) == ["one"]


async def test_only_a_new_holder_of_another_plugins_cordoned_device_is_degraded(lab):
    lab.register(OTHER, [f"{uuid(0)}::{replica}" for replica in range(2)])
    lab.admit("before", OTHER, [f"{uuid(0)}::0"])
    lab.cordon(uuid(0))
    lab.admit("after", OTHER, [f"{uuid(0)}::1"])
    lab.run("after")
    await lab.restart()
    assert (lab.shown("before")[1:], lab.shown("after")[1:]) == (("Bound", None), ("Degraded", "DeviceCordoned"))
    lab.uncordon(uuid(0))
    assert lab.shown("after")[1:] == ("Bound", None)


@pytest.mark.parametrize(("age", "reason"), [(90, None), (30, "DeviceCordoned")])
async def test_the_times_tell_whether_a_holder_that_came_unseen_is_new(lab, age, reason):
    lab.cordon("one", age=60)
    await lab.stop()
    running = [{"name": "main", "containerID": "containerd://1"}]
    lab.pods["job"] = pod_json("job", {"main": {OTHER: 1}}, phase="Running", age=age, containerStatuses=running)
    lab.entries = [entry(uid("job"), OTHER, ["one"])]
    await lab.start()
    assert lab.shown("job")[2] == reason


async def test_through_dra_an_earlier_claim_keeps_working_and_a_later_share_is_refused(lab):
    await lab.apply(cards(count=2) | DRA)
    first, second = (lab.claim(name, ("card", "SIM-1", {"shareID": name})) for name in "ab")
    lab.schedule("before", first)
    lab.cordon("SIM-1")
    lab.schedule("after", second)
    assert lab.published() == ["SIM-0", "SIM-2"]
    await lab.prepare(first)
    with pytest.raises(RefusalError, match="DeviceCordoned: SIM-1 was already cordoned"):
        await lab.prepare(second)
    assert (lab.shown("before")[2], lab.shown("after")[2]) == (None, "DeviceCordoned")

    lab.schedule("joining", first)
    lab.agent.dra.preparer.unprepare(first.uid)  # As after a reboot.
    await lab.prepare(first)
    lab.keep_specs()
    assert [json.loads(each.read_text())["devices"] for each in lab.settings.cdi_dir.glob("*.json")]
    assert lab.shown("joining")[2] == "DeviceCordoned"


async def test_a_cordoned_card_that_is_pulled_loses_the_series_that_alerts(lab):
    def read_health():
        [family] = [family for family in metrics.collect(lab.node, {}) if family.name == "devledger_device_healthy"]
        return {sample.labels["device"]: sample.value for sample in family.samples}

    await lab.apply(cards())
    lab.cordon("SIM-1")
    for path in ("/dev/sim1", "/dev/sim2"):
        lab.machine.at(path).unlink()
    await lab.rescan()
    assert read_health() == {"SIM-0": 1, "SIM-2": 0}
