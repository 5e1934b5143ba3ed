from devledger.api.device_errors import DeviceError, HealthChange
from devledger.controller.bindings.plan import build_binding
from devledger.controller.inventories.plan import end_holds_of_lost_node
from devledger.history.buffer import with_holds
from devledger.history.filters import Filter
from devledger.history.merge import build_records
from tests.unit.archive.store.builders import NODE, at, change, history, hold, inventory, stored

FAILED = HealthChange(device="GPU-0", time=at(5), health="Unhealthy", message="the driver reported Xid 48")


def xid(count, seconds=5, **fields):
    return DeviceError(device="GPU-0", code="Xid 48", cause="Hardware", time=at(seconds), count=count, **fields)


def test_an_error_is_stored_once_with_its_highest_count_however_it_arrives(store):
    store.copy_inventory(inventory(hold("train", errors=[xid(1, process="Own")], kernel_log="Complete")), at(6))
    ended = hold("train", end=9, errors=[xid(2, seconds=6)], health_changes=[FAILED], kernel_log="Complete")
    recorded = history(ended, changes=[change(1, 5, type="DeviceError", code="Xid 48")])
    store.copy_history(recorded)
    late = ended.replace(errors=[xid(3, seconds=6, last_time=at(9))])
    store.copy_history(with_holds(recorded, [late]))
    store.copy_inventory(inventory(ended), at(10))

    (record,) = stored(store)
    assert (record.errors, record.health_changes, record.kernel_log) == (late.errors, [FAILED], "Complete")
    assert [(stored_change.type, stored_change.code) for stored_change in store.changes(Filter(), 9)] == [
        ("DeviceError", "Xid 48")
    ]


def test_containers_that_share_a_device_do_not_double_its_errors():
    trouble = {"errors": [xid(2)], "health_changes": [FAILED]}
    assignments = [hold("train", kernel_log="Complete", **trouble), hold("train", container="sidecar", **trouble)]
    for pod in (*build_records(NODE, assignments), build_binding(NODE, assignments).status):
        assert (pod.errors, pod.health_changes, pod.kernel_log) == ([xid(2)], [FAILED], "Partial")


def test_a_hold_whose_end_no_agent_has_reported_may_lack_errors(store):
    running = inventory(hold("train", kernel_log="Complete"))
    store.copy_inventory(running, at(6))
    store.copy_inventory(inventory(), at(9))
    ended = [*stored(store), *end_holds_of_lost_node(running.status, at(9))]
    assert [(pod.ended_at is None, pod.kernel_log) for pod in ended] == [(False, "Partial")] * 2
