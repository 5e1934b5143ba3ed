"""Pins by selector, topology, ordinal and share of memory, and what a busy cluster adds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devledger.api import names
from devledger.api.core import Owner
from devledger.api.errors import InputError
from devledger.placement.admission import find_refusal, list_warnings
from devledger.placement.decide import decide_placements
from devledger.placement.decision import Release, Send
from devledger.placement.nodes import build_node_view
from devledger.placement.on_node import describe_violation, find_allowed_ids
from devledger.placement.pins import read_pin
from tests.unit.placement.builders import (
    GPU,
    ZIGBEE,
    cards,
    container,
    decide,
    decide_all,
    hold,
    inventory,
    mixed_cards,
    pinned,
    pod,
    share,
    sharing,
    sims,
)

PAIRS = {"islands": [[0, 1], [2, 3]], "links": [[0, 2], [1, 3]]}
GONE = {"health": "Unhealthy", "reason": "DeviceRemoved", "missingSince": "2026-01-01T00:00:00Z"}
TWO = {"containers": [container("a", 1), container("b", 1)]}


def replica(ordinal, lists="SIM-0; SIM-1,SIM-2;", **more):
    return pinned(labels={"apps.kubernetes.io/pod-index": str(ordinal)}, use_by_ordinal=lists, **more)


def hami(wants=1, **keys):
    return pod(wants, annotations={f"nvidia.com/{key.replace('_', '-')}": value for key, value in keys.items()})


@pytest.fixture(params=[{}, {"via": "DRA"}], ids=["device plugin", "DRA"])
def way(request):
    return request.param


@pytest.mark.parametrize(
    ("wanted", "state", "expected"),
    [
        (pinned(select="model=*h100*"), {}, [2]),
        (pinned(select="memory>=80G, numaNode!=0"), {}, [3]),
        (pinned(select="memory>=80G", avoid="SIM-2"), {}, [3]),
        (pinned(select="numaNode=1", use="SIM-2,SIM-3"), {}, [3]),
        (hami(use_gputype="L4, h100"), {}, [2]),
        (hami(nouse_gputype="A100,L4"), {}, [2]),
        (pinned(2, together="numa"), {"held": [hold("SIM-0")]}, [1, 3]),
        (hami(2, numa_bind="true"), {"held": [hold("SIM-0")]}, [1, 3]),
        (pinned(2, together="NUMA"), {"topology": PAIRS}, [0, 2]),
        (pinned(2, together="numa"), {"topology": {"islands": [[0, 1, 2, 3]]}}, [0, 2]),
        (pinned(2, together="island"), {"topology": PAIRS, "held": [hold("SIM-1")]}, [2, 3]),
        (pinned(together="island"), {}, [0]),
        (replica(0), {}, [0]),
        (replica(1, avoid="SIM-1"), {}, [2]),
        (pinned(labels={"batch.kubernetes.io/job-completion-index": "1"}, use_by_ordinal="SIM-0;SIM-3"), {}, [3]),
    ],
)
def test_a_pod_gets_these_cards(way, wanted, state, expected):
    assert decide(wanted, inventory(devices=mixed_cards(), **state, **way)).devices == sims(*expected)


@pytest.mark.parametrize(
    ("wanted", "state", "reason", "explanation"),
    [
        (pinned(select="memory>=80Gi"), {}, "CardTypeMismatch", "memory=81559Mi); node-1: 4/4 CardTypeMismatch"),
        (pinned(3, select="model=*H100*"), {}, "CardTypeMismatch", "too few devices match model=*H100*"),
        (pinned(select="model=*H100*", use="SIM-0"), {}, "CardTypeMismatch", "no allowed device matches"),
        (pinned(select="model=*H100*", use="SIM-9"), {}, "CardUuidMismatch", "no node has SIM-9"),
        (hami(use_gputype="H200"), {}, "CardTypeMismatch", "nearest is model=NVIDIA H100 80GB HBM3"),
        (pinned(select="index>1"), {"held": [hold(*sims(2, 3))]}, "DeviceBusy", "SIM-2, SIM-3 are busy on node-1: "),
        (pinned(2, together="numa"), {"held": [hold(*sims(0, 1))]}, "NumaNotFit", "no NUMA node has enough"),
        (pinned(3, together="numa"), {"held": [hold(*sims(0, 1))]}, "NumaNotFit", "2/4 DeviceBusy"),
        (pinned(2, together="numa"), {"devices": cards()}, "NumaNotFit", "are unknown"),
        (pinned(2, together="island"), {}, "NumaNotFit", "has no topology"),
        (pinned(2, together="island"), {"topology": PAIRS, "held": [hold(*sims(0, 2))]}, "NumaNotFit", "no island"),
        (pinned(4, together="island"), {"topology": PAIRS}, "NumaNotFit", "no island"),
        (replica(2), {}, "CardUuidMismatch", "there is no list in devledger.io/use-by-ordinal for replica 2"),
        (pinned(use_by_ordinal="SIM-0"), {}, "InvalidPin", "StatefulSet or an Indexed Job"),
        (pinned(memory="1Gi"), {}, "CardInsufficientMemory", "needs via: DRA and shareMemory"),
        (pod(), {"devices": cards(1, **GONE)}, "DeviceUnhealthy", f"no node has a healthy device of {GPU}"),
        (pod(), {"devices": cards(1, ignored=True)}, "NoEligibleNode", f"no node has a healthy device of {GPU}"),
        (pod(5), {}, "NoEligibleNode", f"has 5 of {GPU}"),
        (pod(use="SIM-0"), {"devices": cards(1, **GONE)}, "DeviceUnhealthy", "SIM-0 is unhealthy on node-1"),
    ],
)
def test_a_pod_waits_and_says_why(way, wanted, state, reason, explanation):
    decision = decide(wanted, inventory(**{"devices": mixed_cards(), **state, **way}))
    assert (decision.reason, explanation in decision.message) == (reason, True), decision.message


def test_a_resource_whose_only_device_is_gone_blames_no_pin():
    empty = inventory(devices=[], foreign=[GPU], capacity=0)
    assert decide(pod(), empty).message == f"no node has a healthy device of {GPU}"


def test_nodes_that_differ_only_in_what_is_selected_are_told_apart():
    nodes = [inventory(name, cards(1, serial=f"S-{name}")) for name in "abc"]
    sent = decide_all([pinned(name=name, select=f"serial=S-{name}") for name in "cb"], *nodes)
    assert [send.node for send in sent] == ["c", "b"]


def test_a_selector_concerns_every_resource_unless_it_singles_one_out():
    both, wants = inventory(devices=mixed_cards() + cards(1, ZIGBEE, "Z")), {GPU: 1, ZIGBEE: 1}
    assert "resource=NAME" in decide(pinned(wants, select="model=*H100*"), both).message
    assert decide(pinned(wants, select="resource=*gpu, model=*H100*"), both).devices == ["Z0", "SIM-2"]
    assert decide(pod(wants, annotations={"example.com/use-gputype": "H100"}), both).devices == ["Z0", "SIM-2"]
    assert decide(pinned(wants, select="resource=typo, model=*H100*"), both).reason == "CardTypeMismatch"


def test_a_containers_devices_of_several_resources_get_one_numa_node():
    both = inventory(devices=mixed_cards() + cards(1, ZIGBEE, "Z", numaNode=1))
    first, second = (pinned({GPU: 1, ZIGBEE: 1}, together="numa", avoid=avoid) for avoid in ("", "SIM-1,SIM-3"))
    assert decide(first, both).devices == ["Z0", "SIM-1"]
    assert "no single NUMA node has all" in decide(second, both).message


@pytest.mark.parametrize(
    ("wanted", "rows", "expected"),
    [
        (pinned(select="model=*H100*"), cards(2, model="H100"), None),
        (pinned(select="model=*H100*"), mixed_cards(), "NotSteerable"),
        (pinned(select="model=*H100*", avoid="X"), cards(2, model="A100"), "CardTypeMismatch"),
        (pinned(2, together="numa"), cards(4, numaNode=0), None),
        (pinned(2, together="numa"), mixed_cards(), "NotSteerable"),
        (pinned(memory="1Gi"), mixed_cards(), "CardInsufficientMemory"),
    ],
)
def test_another_plugins_node_is_used_only_where_any_choice_keeps_the_pin(wanted, rows, expected):
    assert getattr(decide(wanted, inventory(devices=rows, foreign=[GPU])), "reason", None) == expected


def test_a_pod_without_devices_is_not_held_up_by_a_selector():
    assert decide(hami({}, use_gputype="H100"), inventory()) == Release()


@pytest.mark.parametrize(
    ("wanted", "held", "expected"),
    [
        (pinned(memory="20Gi"), [share("SIM-0", 20480)], [0]),
        (pinned(memory="20481Mi"), [share("SIM-0", 20480)], [1]),
        (pinned(memory="20Gi"), [share("SIM-0", 20480, pod, "common") for pod in "ab"], [0]),
        (pinned(memory="20Gi"), [share("SIM-0", 40960, endedAt="2026-01-02T00:00:00Z")], [0]),
        (pinned(memory="50Gi"), [], [2]),
        (pinned(2, memory="1Gi"), [], [0, 2]),
        (pinned(memory="20Gi", use="SIM-0", spec=TWO), [], [0]),
        (pinned(memory="21Gi", spec=TWO), [], [0, 1]),
        (pinned(memory="1Gi", avoid="SIM-0"), [], [1]),
        (pinned(memory="1Gi", exclusive="true"), [share("SIM-0", 1)], [1]),
        (pinned(memory="1Gi"), [share("SIM-0", 1, exclusive=True)], [1]),
        (pinned(avoid="X"), [share("SIM-0", 1)], [1]),
        (pod(), [share("SIM-0", 1)], [1]),
    ],
)
def test_a_share_goes_where_it_fits(wanted, held, expected):
    assert decide(wanted, sharing(held=held)).devices == sims(*expected)


@pytest.mark.parametrize(
    ("pins", "state", "reason", "explanation"),
    [
        ({"memory": "30Gi"}, {"held": [share("SIM-0", 20480)]}, "CardInsufficientMemory", "has left is 20480 MiB"),
        ({"memory": "41Gi"}, {}, "CardInsufficientMemory", "the largest device has 40960 MiB"),
        ({"memory": "1Gi"}, {"held": [hold("SIM-0")]}, "CardInsufficientMemory", "SIM-0 is short of memory"),
        ({"memory": "1Gi"}, {"devices": cards()}, "CardInsufficientMemory", "no attribute memoryMiB"),
        ({}, {"held": [share("SIM-0", 1)]}, "DeviceBusy", "SIM-0 is busy"),
        ({"exclusive": "true"}, {"held": [share("SIM-0", 1)]}, "ExclusiveDeviceAllocateConflict", "1/4 Excl"),
        ({"memory": "1Gi"}, {"held": [share("SIM-0", 40960, exclusive=True)]}, "ExclusiveDeviceAllocateConflict", ""),
        (
            {"memory": "1Gi"},
            {"devices": mixed_cards(replicas=2), "held": [share("SIM-0", 1, pod) for pod in "ab"]},
            "DeviceBusy",
            "SIM-0 is busy",
        ),
    ],
)
def test_a_share_waits_and_says_why(pins, state, reason, explanation):
    decision = decide(pinned(use="SIM-0", **pins), sharing(**state))
    assert (decision.reason, explanation in decision.message) == (reason, True), decision.message


def test_hamis_virtual_xpus_are_shares_with_its_own_keys():
    def virtual(name, **keys):
        return pod(
            name=name, annotations={names.MEMORY_ANNOTATION: "24Gi"} | {f"hami.io/{k}": v for k, v in keys.items()}
        )

    pods = [
        virtual("alone", **{"use-xpu-uuid": "SIM-2", "gpu-scheduler-policy": "mutex"}),
        *(virtual(f"p{n}", **{"use-xpu-uuid": "SIM-1,SIM-2,SIM-3", "no-use-xpu-uuid": "SIM-1"}) for n in range(4)),
    ]
    *sent, last = decide_all(pods, sharing())
    assert [send.devices for send in sent] == [sims(2), sims(3), sims(3), sims(3)]
    assert last.reason == "ExclusiveDeviceAllocateConflict"


def test_a_share_leaves_the_pods_unshared_resources_whole():
    both = sharing(devices=mixed_cards() + cards(1, ZIGBEE, "Z"))
    both.status.resources[1] = both.status.resources[1].replace(via=None, share_memory=False)
    assert decide(pinned({GPU: 1, ZIGBEE: 1}, memory="50Gi"), both).devices == ["Z0", "SIM-2"]


@given(st.lists(st.tuples(st.integers(1, 2), st.none() | st.integers(1, 90), st.booleans()), max_size=12))
def test_shares_never_add_up_to_more_than_a_device_has(wishes):
    pods = [
        pinned(size, f"p{n}", avoid="X", memory=f"{amount}Gi" if amount else "", exclusive=str(alone))
        for n, (size, amount, alone) in enumerate(wishes)
    ]
    memory = {row["id"]: row["attributes"]["memoryMiB"] for row in mixed_cards()}
    left = memory | {"SIM-2": memory["SIM-2"] - 30720}
    for (_, amount, alone), decision in zip(
        wishes, decide_all(pods, sharing(held=[share("SIM-2", 30720)])), strict=True
    ):
        for device in decision.devices if isinstance(decision, Send) else ():
            assert (amount or 0) * 1024 <= left[device]
            left[device] -= amount * 1024 if amount and not alone else memory[device]
            assert left[device] >= 0


def test_busy_devices_are_awaited_only_where_waiting_helps():
    def awaited(wanted, **way):
        nodes = (inventory(name, cards(2), [hold(*sims(0, 1))], **way) for name in "edcba")
        return decide(wanted, *nodes).awaited

    assert awaited(pod(use="SIM-1"), via="DRA") == [(name, GPU, ["SIM-1"]) for name in "abcd"]
    assert awaited(pod(use="SIM-1")) == [("a", GPU, ["SIM-1"])]
    assert awaited(pinned(use="SIM-1", memory="1Gi"), via="DRA") == []


def test_an_excluded_node_is_passed_over_even_with_a_reservation():
    reserved = [{"podUID": "pod", "container": "main", "resource": GPU, "ids": ["SIM-5"]}]
    views = [build_node_view(state, None) for state in (inventory("a", reserved=reserved), inventory("b"))]
    excluded = {"pod": {"a": "has too little cpu left"}}
    assert decide_placements([pod(use="SIM-5")], views, excluded)["pod"].node == "b"
    assert (
        decide_placements([pod(use="a/SIM-5")], views, excluded)["pod"].message
        == "a has the devices, but has too little cpu left"
    )


def test_a_pod_keeps_the_way_for_which_it_was_created():
    gated = pod(use="SIM-1", labels={names.PINNED_LABEL: "true"})
    assert decide(gated, inventory("a", via="DRA"), inventory("b")).node == "b"
    assert "created for a device plugin; create it again" in decide(gated, inventory(via="DRA")).message
    assert "sets nodeName" in decide(pod(nodeName="node-1"), inventory(via="DRA")).message


@pytest.mark.parametrize(
    ("own", "holder", "named"),
    [
        ("ReplicaSet/web-api-7d9f", {"owner": "ReplicaSet/web-api-5c4b"}, "Deployment web-api"),
        ("DaemonSet/web", {"owner": "DaemonSet/web"}, "DaemonSet web"),
        ("ReplicaSet/web-api-7d9f", {"owner": "ReplicaSet/web-api-7d9f"}, None),
        ("ReplicaSet/web-api-7d9f", {"owner": "ReplicaSet/web-5c4b"}, None),
        ("ReplicaSet/web-api-7d9f", {"owner": "ReplicaSet/web-api-5c4b", "namespace": "other"}, None),
    ],
)
def test_a_rolling_update_that_waits_for_itself_is_named(way, own, holder, named):
    kind, name = own.split("/")
    new = pod(use="SIM-3", labels={"pod-template-hash": "7d9f"})
    new = new.replace(owners=[Owner(kind=kind, name=name, controller=True)])
    message = decide(new, inventory(held=[hold("SIM-3", **holder)], **way)).message
    assert (f"{named} holds SIM-3 on node-1" in message, "maxSurge: 0" in message) == (bool(named),) * 2
    elsewhere = inventory(held=[hold("SIM-3"), hold("SIM-4", pod="old", **holder)], **way)
    assert "maxSurge" not in decide(new, elsewhere).message


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        *((key, "use") for key in ("uses", "Use", "sue")),
        *((key, "use-by-ordinal") for key in ("use_by_ordinal", "useByOrdinal")),
        *(("aviod", "avoid"), ("selector", "select"), ("Memory", "memory"), ("togther", "together")),
    ],
)
def test_a_near_miss_of_a_key_is_refused_with_the_right_spelling(key, meant):
    assert find_refusal(pod(annotations={f"devledger.io/{key}": "X"}), None).endswith(
        f"did you mean devledger.io/{meant}?"
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("select", "H100"),
        ("together", "true"),
        ("use-by-ordinal", "A;;B"),
        *(("memory", value) for value in ("20000", "0", "-1Gi", "20GB", "50%")),
    ],
)
def test_a_bad_value_is_refused_with_its_key(key, value):
    with pytest.raises(InputError, match=f"^annotation devledger.io/{key}: "):
        read_pin({f"devledger.io/{key}": value})


def test_a_share_is_rounded_up():
    assert [read_pin({names.MEMORY_ANNOTATION: amount}).memory_mib for amount in ("20G", "1.5Gi", "1k")] == [
        19074,
        1536,
        1,
    ]


def test_unknown_keys_and_avoided_ids_that_no_node_has_get_a_warning():
    wanted, views = pinned(avoid="SIM-1,node-1/SIM-2,SIM-99", colour="red"), [build_node_view(inventory(), None)]
    assert find_refusal(wanted, None) is None
    key, entry = list_warnings(wanted, views)
    assert ("devledger.io/colour is unknown" in key, "avoids SIM-99, which" in entry) == (True, True)
    assert list_warnings(pinned(avoid="SIM-1"), views) == list_warnings(pinned(avoid="SIM-99"), None) == []


def test_an_agent_judges_the_new_pins_from_its_own_rows():
    rows = inventory(devices=mixed_cards()).status.devices
    pin = read_pin(pinned(select="memory>=80G", together="numa", memory="1Gi").annotations)
    assert find_allowed_ids(pin, "node-1", rows, [GPU], placed=True) == {GPU: {"SIM-2", "SIM-3"}}
    assert describe_violation(pin, [(rows[1], 1024), (rows[3], 1024)], None, 1024) is None
    assert "not in one NUMA node" in describe_violation(pin, [(rows[2], 1024), (rows[3], 1024)], None, 1024)
    assert "without a share of 1024 MiB" in describe_violation(pin, [(rows[3], None)], None, 1024)
