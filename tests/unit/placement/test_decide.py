import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devledger.placement.decision import Release, Send
from devledger.placement.node_constraints import find_obstacle
from devledger.placement.nodes import build_node_view
from tests.unit.placement.builders import (
    GPU,
    ZIGBEE,
    cards,
    container,
    decide,
    decide_all,
    hold,
    inventory,
    node,
    pod,
    sims,
)

SICK = {"health": "Unhealthy"}
ANY = "NO-SUCH-CARD"


def kunlun(**more):
    return inventory(topology="kunlun-p800", **more)


def shared(count=2, **more):
    return inventory(devices=cards(count, replicas=2), **{"allowExclusive": True, **more})


def foreign(name="node-1", devices=None, **more):
    return inventory(name, devices or cards(2, prefix=f"{name}-"), foreign=[GPU], **more)


def reservation(uid, *ids, **more):
    return {"podUID": uid, "container": "main", "resource": GPU, "ids": list(ids), **more}


@pytest.mark.parametrize(
    ("wanted", "state", "expected"),
    [
        (pod(use=" "), kunlun(), [0]),
        (pod(use="SIM-2, SIM-1", avoid=" SIM-1"), inventory(), [2]),
        (pod(2, use="SIM-4,SIM-5"), kunlun(), [4, 5]),
        (pod(4, avoid="SIM-0"), kunlun(), [4, 5, 6, 7]),
        (pod(avoid="SIM-7"), kunlun(), [4]),
        (pod(4, use="SIM-0,SIM-1,SIM-4,SIM-5"), kunlun(), [0, 1, 4, 5]),
        (pod(use="SIM-1"), inventory(held=[hold("SIM-1", endedAt="2026-01-02T00:00:00Z")]), [1]),
        (pod(use="SIM-0"), shared(held=[hold("SIM-0")]), [0]),
        (pod(use="SIM-0"), shared(held=[hold("SIM-0"), hold("SIM-0", container="init")]), [0]),
        (pod(exclusive=True), shared(held=[hold("SIM-0")]), [1]),
        (pod(exclusive=True), inventory(), [0]),
        (pod(2, avoid=ANY), shared(), [0, 1]),
        (pod(use="SIM-0"), inventory(not_ready="InvalidSpec"), [0]),
        (pod(use="SIM-0"), inventory(not_ready="SourceFailed"), [0]),
        (pod(3), kunlun(), [0, 1, 2]),
        (pod(2), shared(1), [0]),
    ],
)
def test_a_pod_gets_these_cards(wanted, state, expected):
    assert decide(wanted, state).devices == sims(*expected)


@pytest.mark.parametrize(
    ("wanted", "state", "reason", "explanation"),
    [
        (pod(use="SIM-9"), kunlun(), "CardUuidMismatch", "8/8 CardUuidMismatch"),
        (pod(4, use="SIM-0,SIM-1"), kunlun(), "CardUuidMismatch", "6/8 CardUuidMismatch"),
        (pod(2, use="SIM-0,SIM-5"), kunlun(), "CardUuidMismatch", "accepts no such set among SIM-0, SIM-5"),
        (pod(2, use="SIM-0"), shared(), "CardUuidMismatch", "1/2 CardUuidMismatch"),
        (pod(10**18, avoid=ANY), inventory(), "CardUuidMismatch", "asks for"),
        (pod(use=ANY, exclusive=True), shared(held=[hold("SIM-0")]), "CardUuidMismatch", f"no node has {ANY}"),
        (pod({}, use="SIM-0"), inventory(), "CardUuidMismatch", "asks for no device"),
        (pod(use="SIM-1"), inventory(devices=cards(ignored=True)), "CardUuidMismatch", "ignored by the spec: SIM-1"),
        (pod(use="SIM-1"), inventory(devices=cards(**SICK), held=[hold("SIM-1")]), "DeviceUnhealthy", "1/8 DeviceUnh"),
        (pod(use="SIM-0", exclusive=True), shared(held=[hold("SIM-0")]), "ExclusiveDeviceAllocateConflict", "1/2 Excl"),
        (pod(use="SIM-0"), shared(held=[hold("SIM-0", exclusive=True)]), "ExclusiveDeviceAllocateConflict", "1/2 Excl"),
        (pod(exclusive=True), shared(allowExclusive=False), "ExclusiveDeviceAllocateConflict", "allowExclusive"),
        (pod(use="SIM-0", exclusive=True), inventory(held=[hold("SIM-0")]), "DeviceBusy", "1/8 DeviceBusy"),
        (pod(use="SIM-0"), shared(held=[hold("SIM-0"), hold("SIM-0", replica=1)]), "DeviceBusy", "1/2 DeviceBusy"),
        (pod(use="SIM-0"), inventory(reserved=[reservation("other", "SIM-0")]), "DeviceBusy", "1/8 DeviceBusy"),
        (pod(use="SIM-0"), inventory(devices=cards(withheld=True)), "DeviceBusy", "withheld for now: SIM-0"),
        (pod(4, avoid=ANY), kunlun(held=[hold(*sims(0, 1, 6, 7))]), "NumaNotFit", "4/8 DeviceBusy, 4/8 NumaNotFit"),
        (pod(3, use=ANY), kunlun(), "NumaNotFit", "never accepts 3"),
        (pod(use="SIM-0"), inventory(not_ready="AgentSilent"), "NoEligibleNode", "AgentSilent"),
        (pod({ZIGBEE: 1}, exclusive=True), inventory(), "NoEligibleNode", ZIGBEE),
        (pod(avoid="a b"), inventory(), "InvalidPin", "devledger.io/avoid"),
        (pod(use="SIM-0", schedulingGates=[{"name": "kueue"}]), inventory(), "SchedulingGated", "kueue"),
        (pod(use="node-1-0"), foreign(), "NotSteerable", "another plugin"),
        (pod(use="node-1-0"), foreign(held=[hold("node-1-1")]), "NotSteerable", "another plugin"),
        (pod(use="node-1-0,node-1-1"), foreign(capacity=8), "NotSteerable", "another plugin"),
        (pod(use="SIM-0"), foreign(devices=cards(2, changed={1: {"ignored": True}})), "NotSteerable", "another plugin"),
        (pod(exclusive=True), foreign(devices=cards(replicas=4)), "NotSteerable", "another plugin"),
        (pod(use="SIM-0"), foreign(devices=cards(1), held=[hold("SIM-0")]), "DeviceBusy", "1/1 DeviceBusy"),
    ],
)
def test_a_pod_waits_and_says_why(wanted, state, reason, explanation):
    decision = decide(wanted, state)
    assert decision.reason == reason
    assert explanation in decision.message


def test_the_reason_is_that_of_the_node_closest_to_fitting():
    sick, busy = inventory("a", cards(**SICK)), inventory("b", held=[hold("SIM-1")])
    decision = decide(pod(use="SIM-1"), sick, busy, inventory("c", cards(1)))
    assert decision.reason == "DeviceBusy"
    assert decision.message.startswith("SIM-1 is busy on b: 7/8 CardUuidMismatch, 1/8 DeviceBusy")


def test_the_fullest_node_that_fits_is_taken():
    nodes = inventory("a"), inventory("b", held=[hold("SIM-7")]), inventory("c", held=[hold(*sims(*range(7)))])
    assert decide(pod(2, avoid=ANY), *nodes).node == "b"
    assert decide(pod(use="a/SIM-7"), *nodes).node == "a"


def test_an_id_that_matches_whole_is_not_read_as_node_and_id():
    literal, split = inventory("z", cards(1, prefix="a/SIM-")), inventory("a")
    assert decide(pod(use="a/SIM-0"), literal, split).node == "z"


def test_a_use_list_constrains_only_the_resources_that_it_names():
    both = inventory(devices=cards() + cards(2, ZIGBEE, "Z"))
    silent = inventory("gone", cards(1, prefix="FAR-"), not_ready="NodeNotFound")
    wants = {GPU: 1, ZIGBEE: 1}
    assert decide(pod(wants, use="SIM-3"), both).devices == ["Z0", "SIM-3"]
    assert decide(pod(wants, use="SIM-3,FAR-0"), both, silent).devices == ["Z0", "SIM-3"]
    assert decide(pod(wants, use="SIM-3,Z9"), both).reason == "CardUuidMismatch"
    assert decide(pod(use="Z1"), both).reason == "CardUuidMismatch"


def test_a_resource_without_a_plugin_is_counted_from_the_node():
    nodes = [node("a"), node("b", capacity={"example.com/licence": 1})]
    wanted = pod({GPU: 1, "example.com/licence": 1}, use="SIM-3")
    assert decide(wanted, inventory("a"), inventory("b"), nodes=nodes).node == "b"


def by_container(decision):
    return {reserved.container: reserved.ids for reserved in decision.reservations}


def test_an_init_containers_device_is_used_again_by_the_main_one():
    wanted = pod(4, avoid="SIM-0", initContainers=[container("init", 1)])
    assert by_container(decide(wanted, kunlun())) == {"init": sims(4), "main": sims(4, 5, 6, 7)}


def test_a_sidecar_keeps_its_device():
    sidecar = [container("side", 1, restartPolicy="Always")]
    assert decide(pod(use="SIM-1", initContainers=sidecar), inventory()).reason == "CardUuidMismatch"
    decision = decide(pod(use="SIM-1,SIM-2", initContainers=sidecar), inventory())
    assert by_container(decision) == {"side": sims(1), "main": sims(2)}


def test_containers_may_share_a_device_unless_the_pod_is_exclusive():
    two = [container("a", 1), container("b", 1)]
    assert by_container(decide(pod(use="SIM-0", containers=two), shared())) == {"a": sims(0), "b": sims(0)}
    assert decide(pod(exclusive=True, containers=two), shared()).devices == sims(0, 1)


def test_containers_are_packed_where_the_first_choice_would_leave_no_room():
    state = inventory(devices=cards(7), topology={"islands": [[0, 1, 2], [3, 4, 5, 6]]})
    wanted = pod(avoid=ANY, containers=[container("a", 2), container("b", 3), container("c", 2)])
    assert by_container(decide(wanted, state)) == {"a": sims(3, 4), "b": sims(0, 1, 2), "c": sims(5, 6)}
    uneven = inventory(devices=cards(3, changed={2: {"replicas": 2}}))
    wanted = pod(avoid=ANY, containers=[container("a", 2), container("b", 2)])
    assert by_container(decide(wanted, uneven)) == {"a": sims(0, 2), "b": sims(1, 2)}


def test_another_plugins_node_is_used_where_every_device_is_allowed():
    decision = decide(pod(use="a-0,b-0,b-1"), foreign("a"), foreign("b"))
    assert (decision.node, decision.reservations) == ("b", [])


def test_hamis_scheduler_gets_its_pod_at_once():
    assert decide(pod(use=ANY, schedulerName="hami-scheduler"), foreign()) == Release()


def test_the_older_pod_gets_the_device():
    first, second = decide_all([pod(name="old", use="SIM-1"), pod(name="new", use="SIM-1")], inventory())
    assert (first.devices, second.reason) == (sims(1), "DeviceBusy")


def test_a_later_pod_leaves_alone_what_an_earlier_one_waits_for():
    pods = [pod(2, "old", use="SIM-0,SIM-1"), pod(name="same", use="SIM-0"), pod(name="any", avoid=ANY)]
    _, same, other = decide_all(pods, inventory(held=[hold("SIM-1")]))
    assert "an earlier pod waits for: SIM-0" in same.message
    assert other.devices == sims(2)


@pytest.mark.parametrize(
    ("earlier", "state"),
    [
        (pod(3, "old", use="SIM-0,SIM-1"), inventory()),
        (pod(3, "old", use="SIM-0,SIM-1,SIM-2"), kunlun()),
        (pod(2, "old", use="SIM-0,SIM-1"), inventory(devices=cards(changed={1: SICK}))),
        (pod(1, "old", use="SIM-0", exclusive=True), shared(allowExclusive=False)),
    ],
)
def test_a_pod_that_waiting_cannot_help_holds_nobody_up(earlier, state):
    assert decide_all([earlier, pod(use="SIM-0")], state)[1].devices == sims(0)


def test_a_standing_reservation_is_kept_and_a_lost_one_replaced():
    reserved = [reservation("pod", "SIM-5")]
    assert decide(pod(avoid=ANY), inventory(reserved=reserved)).devices == sims(5)
    assert decide(pod(avoid=ANY), inventory(reserved=reserved, held=[hold("SIM-5")])).devices == sims(0)


@pytest.mark.parametrize("mismatch", [{"container": "other"}, {"ids": sims(5, 6)}, {"ids": []}, {"resource": ZIGBEE}])
def test_a_pod_is_planned_anew_if_its_reservation_does_not_match_it(mismatch):
    state = inventory(devices=cards() + cards(resource=ZIGBEE), reserved=[reservation("pod", "SIM-5") | mismatch])
    assert by_container(decide(pod(avoid=ANY), state)) == {"main": sims(0)}


def test_a_pod_with_a_claim_is_planned_anew_if_a_container_has_no_reservation():
    sidecar = container("side", 1, restartPolicy="Always")
    wanted = pod(avoid=ANY, initContainers=[sidecar]).replace(claimed=frozenset([GPU]))
    decision = decide(wanted, inventory(via="DRA", reserved=[reservation("pod", "SIM-5")]))
    assert by_container(decision) == {"side": sims(0), "main": sims(1)}


def test_a_reservation_is_kept_while_the_kubelet_serves_one_container_after_another():
    wanted = pod(avoid=ANY, initContainers=[container("init", 1)])
    reserved = [reservation("pod", "SIM-5", container="init"), reservation("pod", "SIM-5")]
    state = inventory(reserved=reserved, held=[hold("SIM-5", pod="pod", container="init")])
    assert by_container(decide(wanted, state)) == {"main": sims(5)}


@pytest.mark.parametrize(
    ("state", "kept", "free"),
    [
        ({}, True, 8),
        ({"held": [hold("SIM-5", pod="pod")]}, True, 7),
        ({"held": [hold("SIM-5", pod="pod", container="init")]}, True, 7),
        ({"held": [hold("SIM-5")]}, False, 7),
        ({"devices": cards(changed={5: SICK})}, False, 7),
        ({"devices": cards(4)}, False, 4),
    ],
)
def test_a_node_tells_whether_a_reservation_can_still_be_met(state, kept, free):
    view = build_node_view(inventory(reserved=[reservation("pod", "SIM-5")], **state), None)
    assert ("pod" not in view.pods_with_broken_reservations, view.count_free_replicas(GPU)) == (kept, free)


def affinity(*terms):
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": list(terms)}}}


TAINTED = node(taints=[{"key": "gpu", "value": "yes", "effect": "NoSchedule"}])
IN_ZONE = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}
BY_NAME = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node-1"]}]}


@pytest.mark.parametrize(
    ("spec", "place", "expected"),
    [
        ({"nodeSelector": {"zone": "a"}}, node(labels={"zone": "a"}), True),
        ({"nodeSelector": {"zone": "a"}}, node(), False),
        ({"affinity": affinity(IN_ZONE, BY_NAME)}, node(), True),
        ({"affinity": affinity(IN_ZONE | BY_NAME)}, node(), False),
        ({"affinity": affinity({})}, node(), False),
        ({}, TAINTED, False),
        ({"tolerations": [{"key": "gpu", "value": "yes"}]}, TAINTED, True),
        ({"tolerations": [{"key": "gpu", "value": "no"}]}, TAINTED, False),
        ({"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}, TAINTED, False),
        ({}, node(taints=[{"key": "gpu", "effect": "PreferNoSchedule"}]), True),
        ({}, node(unschedulable=True), False),
        ({"tolerations": [{"operator": "Exists"}]}, node(unschedulable=True), True),
        ({"nodeName": "node-1"}, TAINTED, True),
        ({"nodeName": "node-2"}, node(), False),
    ],
)
def test_the_pods_own_constraints_are_respected(spec, place, expected):
    wanted = pod(use="SIM-0", **spec)
    assert (find_obstacle(wanted, place.name, place) is None) == expected
    decision = decide(wanted, inventory(), nodes=[place])
    assert isinstance(decision, Send) if expected else decision.reason == "NoEligibleNode"


CARD_SETS = st.sets(st.sampled_from(sims(*range(8))))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([1, 2, 4]), CARD_SETS, CARD_SETS), max_size=8), CARD_SETS)
def test_a_plan_gives_out_no_card_twice_and_none_that_is_forbidden(wishes, busy):
    pods = [pod(size, f"p{n}", ",".join(use), ",".join(avoid)) for n, (size, use, avoid) in enumerate(wishes)]
    taken = {"a": set(busy), "b": set(), "c": set()}
    decisions = decide_all(pods, kunlun(name="a", held=[hold(*busy)]), kunlun(name="b"), kunlun(name="c"))
    for (size, use, avoid), decision in zip(wishes, decisions, strict=True):
        if isinstance(decision, Send):
            devices = set(decision.devices)
            assert len(devices) == size
            assert devices <= (use or devices) - avoid - taken[decision.node]
            taken[decision.node] |= devices


@pytest.mark.parametrize(("omitted", "free"), [(1, 1), (2, 0)])
def test_omitted_replicas_are_held_once_however_many_containers_had_them(omitted, free):
    cut = hold("SIM-0", omitted=omitted, omittedDevices={"SIM-0": omitted})
    shared = inventory(devices=cards(1, replicas=3), held=[cut, cut | {"container": "init"}])
    assert build_node_view(shared, None).count_free_replicas(GPU) == free


def test_a_row_that_outlasts_its_device_is_no_device_that_a_pod_could_get():
    gone = {"health": "Unhealthy", "reason": "DeviceRemoved", "missingSince": "2026-01-01T00:00:00Z"}
    swapped = inventory(devices=cards(2, changed={0: gone}), foreign=[GPU], capacity=1)
    assert decide(pod(use="SIM-1"), swapped) == Send("node-1", [], ["SIM-1"])
    assert decide(pod(use="SIM-0"), inventory(devices=cards(2, changed={0: gone}))).reason == "DeviceUnhealthy"


@pytest.mark.parametrize(("reason", "sent"), [("StatusTooLarge", True), ("StatusNotWritten", False)])
def test_a_cut_status_still_serves_and_an_unwritten_one_does_not(reason, sent):
    assert isinstance(decide(pod(use="SIM-0"), inventory(not_ready=reason)), Send) == sent
