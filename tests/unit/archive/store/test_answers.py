"""Both databases give what the pure functions of history/ define."""

import random
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from devledger.api.activity import DeviceActivity
from devledger.api.errors import InputError
from devledger.api.status import HeldDevice
from devledger.archive.store.reading import ChangePlace, HoldPlace
from devledger.history.filters import Filter, LabelTerm
from devledger.history.merge import build_records
from devledger.history.recent_usage import UsageBook
from devledger.history.records import NodeChange
from devledger.history.stored import with_hardware_ids
from devledger.history.trials import sort_trials, trial_of
from devledger.history.usage import GROUPINGS, UsageOptions
from tests.unit.archive.store.builders import at, change, history, hold, inventory, stored

UUID = "GPU-0b1c2d3e-0000-4000-8000-000000000001"
LONG = "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x9FFF), k=1500)))
"""No database can compress it to what an index takes."""
ODD = ["a", "A", "a_", "a%", "a\x00b", "a\x010000b", "'; --", "é", LONG + "1", LONG + "2"]
NODES = ["node-1", "node-10", "node.2", "node1"]
DEVICES = [
    HeldDevice(id=UUID, kubelet_id="0", model="H100", serial="a"),
    HeldDevice(id="MIG-1", kubelet_id="1", model="H100 MIG", parent=UUID),
    HeldDevice(id="0", kubelet_id="2", memory_mib=1000, device_memory_mib=8000),
    HeldDevice(id="slot", hardware_id="serial:X:old", kubelet_id="4", serial="old"),
    HeldDevice(id="slot", hardware_id="serial:X:new", kubelet_id="5", serial="new"),
    HeldDevice(id="renamed", hardware_id="serial:X:new", kubelet_id="6", serial="new"),
    HeldDevice(id="unknown", kubelet_id="3", unknown=True),
    *(HeldDevice(id=text, kubelet_id=text, model=text) for text in ODD[3::2]),
]
OWNERS = [None, "Job/train", "ReplicaSet/web-5d9c7b", *ODD]
RESOURCES = ["example.com/gpu", "example.com/other"]


def _draw_activity(draw, device):
    """Its figures need not fit the hold, or each other."""
    return DeviceActivity(
        device=device.id,
        idle_since=draw.choice([None, at(draw.randrange(28))]),
        counted_until=draw.choice([None, at(draw.randrange(28))]),
        idle_seconds=draw.choice([None, -1, 10**30, *range(9)]),
        active_seconds=draw.choice([None, 10**30, *range(9)]),
        peak_memory_mib=draw.choice([None, 0, 900]),
        energy_wh=draw.choice([None, 0, 0.1]),
    )


def _pod(draw, name):
    start, end = draw.randrange(20), draw.choice([None, *range(20, 26)])
    pod = {
        "pod": draw.choice(ODD),
        "pod_uid": name,
        "namespace": draw.choice(ODD[:2] + ODD[-1:]),
        "owner": draw.choice(OWNERS),
        "labels": {key: draw.choice(["", *ODD[:5]]) for key in draw.sample(["team", ODD[4]], draw.randrange(3))},
        "outcome": end and draw.choice(["Succeeded", "Failed: Error, exit code 3", "Failed: Evicted"]),
        "pod_created_at": draw.choice([None, at(start - 3)]),
        "start_estimated": draw.random() < 0.2,
    }
    for container in range(draw.randint(1, 2)):
        times = start + draw.choice([0, 0, 1]), draw.choice([end, end, start + 1])
        own = {"container": str(container), "resource": draw.choice(RESOURCES)}
        devices = draw.sample(DEVICES, draw.randint(1, 3))
        activity = [_draw_activity(draw, device) for device in devices if draw.random() < 0.8]
        yield hold(name, *times, devices=devices, activity=activity).replace(**pod, **own)


def _fleet(store):
    """Copies a seeded past, and returns its records and changes in the order of an answer."""
    draw, every, changed = random.Random(1), [], []
    for node in NODES:
        held = [each for number in range(15) for each in _pod(draw, f"{draw.choice('aA-')}{number}")]
        changes = [
            change(number, number // 2, device=draw.choice(DEVICES).id, model=draw.choice(ODD), holders=ODD[3:5])
            for number in range(1, 12)
        ]
        swap = {"hardware_id": "serial:X:new", "replaced": "renamed", "replaced_hardware_id": "serial:X:old"}
        changes.append(change(12, 6, type="DeviceReplaced", device="slot", **swap))
        store.copy_inventory(inventory(*held, node=node, changes=changes), at(30))
        every += build_records(node, held)
        changed += (NodeChange(node=node, **dict(with_hardware_ids(node, each))) for each in changes)
    every.sort(key=lambda record: (-record.started_at.timestamp(), record.node, record.pod_uid))
    return every, sorted(changed, key=lambda each: (-each.time.timestamp(), each.node, -each.sequence))


def _some(texts):
    return st.lists(st.sampled_from(texts), max_size=2).map(tuple)


_TIMES = st.sampled_from([*map(at, range(-1, 28)), at(10.5)])
_OPERATORS = st.sampled_from(["In", "NotIn", "Exists", "DoesNotExist"])
_TERMS = st.builds(
    LabelTerm, operator=_OPERATORS, key=st.sampled_from(["team", ODD[4], "%"]), values=_some(["", *ODD[:5]])
)
_FIELDS = {
    "devices": _some([each.id for each in DEVICES] + ["serial:X:old", "serial:X:new"] + ODD),
    "resource": st.sampled_from(RESOURCES),
    "model": st.sampled_from(["H100", *ODD]),
    "node": st.sampled_from(NODES),
    "namespace": st.sampled_from(ODD[:3] + ODD[-2:]),
    "pod": st.sampled_from([*ODD, "a1", "A2", "", "\ud800"]),
    "owners": _some([*OWNERS[1:], "Deployment/web"]),
    "labels": st.lists(_TERMS, max_size=2).map(tuple),
    "failed": st.just(True),
    "since": _TIMES,
    "until": _TIMES,
    "created_since": _TIMES,
}
assert _FIELDS.keys() == Filter.model_fields.keys()
FILTERS = st.sets(st.sampled_from(list(_FIELDS)), max_size=4).flatmap(
    lambda names: st.builds(Filter, **{name: _FIELDS[name] for name in sorted(names)})
)


def _pages(ask, place, wanted, size):
    every = page = ask(wanted, size)
    while len(page) == size:
        every = every + (page := ask(wanted, size, place.of(page[-1])))
    return every


def test_every_answer_is_that_of_the_pure_functions(store):
    every, changed = _fleet(store)
    book = UsageBook()
    for node in {record.node for record in every}:
        book.add(node, [record for record in every if record.node == node], rows=(), gone_at=None)

    @settings(max_examples=80, phases=[Phase.generate], suppress_health_check=[HealthCheck.too_slow])
    @given(FILTERS, st.sampled_from([*GROUPINGS, "label:team", f"label:{ODD[4]}"]), st.integers(9, 50), _TIMES)
    def check(wanted, by, size, now):
        admitted = list(filter(wanted.admits, every))
        assert _pages(store.holds, HoldPlace, wanted, size) == admitted
        assert _pages(store.changes, ChangePlace, wanted, size) == list(filter(wanted.admits_change, changed))
        options = UsageOptions(by=(by,))
        report = store.usage(wanted, options, now)
        assert report == book.sum_device_hours(every, [], [], wanted, options, now)
        for total in report.totals:
            assert total.idle_hours is None or 0 <= total.idle_hours <= total.measured_hours <= total.device_hours
        trials = list(store.trials(wanted))
        assert Counter(trials) == Counter(map(trial_of, admitted))
        assert trials == sort_trials(trials)

    check()

    def count_idle_hours(since, until):
        (total,) = store.usage(
            Filter(node="node-1", since=at(since), until=at(until)), UsageOptions(("node",)), at(40)
        ).totals
        return total.idle_hours

    assert sum(map(count_idle_hours, (0, 13, 21), (13, 21, 40))) == pytest.approx(count_idle_hours(0, 40), rel=1e-12)


def test_usage_has_the_largest_first(store):
    held = ("b", 1), ("c", 2), ("a", 1)
    store.copy_history(history(*(hold(name, 0, 3600 * hours, f"GPU-{name}", namespace=name) for name, hours in held)))
    answer = store.usage(Filter(), UsageOptions(), at(7200)).totals
    assert [(each.key, each.device_hours) for each in answer] == [("c", 2), ("a", 1), ("b", 1)]
    with pytest.raises(InputError, match="usage is by namespace"):
        UsageOptions(by=("serial",))


def test_holds_that_end_or_begin_between_two_pages_move_no_other(store):
    store.copy_inventory(inventory(*(hold(f"pod-{number}", number) for number in range(4))), at(5))
    first = store.holds(Filter(), 2)
    store.copy_inventory(inventory(hold("pod-0", 0, 6), hold("pod-3", 3, 6), hold("pod-4", 6)), at(7))
    second = store.holds(Filter(), 2, HoldPlace.of(first[-1]))
    assert [each.pod for each in first + second] == ["pod-3", "pod-2", "pod-1", "pod-0"]


def test_coverage_tells_which_labels_are_known_and_until_when_holds_have_none(store):
    store.copy_history(history(hold("new", 0, 9, labels={"app": "web"}), copied_labels=["team"]))
    coverage = store.coverage(Filter(), at(20))
    assert (coverage.copied_labels, coverage.bare_until) == (["app", "team"], None)
    store.copy_inventory(inventory(hold("old", 0, 5, pod_created_at=None)), at(10))
    assert store.coverage(Filter(), at(20)).bare_until == at(5)
    store.copy_inventory(inventory(hold("older", 0, pod_created_at=None)), at(10))
    assert store.coverage(Filter(), at(20)).bare_until == at(20)
    assert len(stored(store)) == 3
