from devledger.archive import free
from devledger.devices.selector import MATCH_ALL, parse
from devledger.queries.free import SchedulableNode
from tests.unit.placement.builders import GPU, cards, hold, inventory


def listed(inventories, nodes=None, selector=MATCH_ALL):
    return [
        (row.node, row.device, row.free, row.pin)
        for row in free.find_free_devices(inventories, nodes or {}, selector).rows
    ]


def test_only_what_a_new_pod_could_get_is_listed():
    rows = cards(4, model="A100", replicas=2, changed={2: {"health": "Unhealthy"}, 3: {"ignored": True}})
    inventories = [inventory("a", rows, held=[hold("SIM-0")]), inventory("closed", rows)]
    closed = SchedulableNode.model_validate({"metadata": {"name": "closed"}, "spec": {"unschedulable": True}})
    assert listed(inventories, {"closed": closed}) == [("a", "SIM-0", 1, "a/SIM-0"), ("a", "SIM-1", 2, "a/SIM-1")]


def test_a_selector_reads_the_true_model():
    rows = cards(2, model="A100", changed={1: {"model": "H100"}})
    assert listed([inventory("a", rows)], selector=parse("model=H100")) == [("a", "SIM-1", 1, "a/SIM-1")]


def test_a_device_that_another_plugin_chooses_has_no_pin():
    assert listed([inventory("a", cards(1), foreign=[GPU], capacity=1)]) == [("a", "SIM-0", 1, None)]
