import pytest

from devledger.devices.selector_cel import write_has_attribute, write_is_one_of
from devledger.placement.claims import build_claim, check_claim_size, list_requests_by_container
from devledger.placement.decide import decide_placements
from devledger.placement.nodes import build_node_view
from tests.unit.placement.builders import GPU, cards, container, hold, inventory, pinned, sharing, sims

ISLANDS = {"islands": [[0, 1, 2, 3], [4, 5, 6, 7]]}


def served(name="node-1", devices=None, **more):
    return inventory(name, devices, via="DRA", **more)


def claim_of(wanted, *inventories):
    views = [build_node_view(state, None) for state in inventories]
    return build_claim(wanted, [GPU], views, decide_placements([wanted], views)[wanted.uid])


def expressions(claim):
    return [
        [selector["cel"]["expression"] for selector in request["exactly"]["selectors"]]
        for request in claim.devices["requests"]
    ]


def constraints(claim):
    return [
        f"{kind} {name.partition('/')[2]}"
        for constraint in claim.devices.get("constraints", ())
        for kind, name in constraint.items()
        if kind != "requests"
    ]


def test_an_init_container_names_a_request_of_the_main_one_and_a_sidecar_its_own():
    first = [container("init", 1), container("side", 1, restartPolicy="Always"), container("late", 1)]
    assert list_requests_by_container(pinned(2, spec={"initContainers": first}), [GPU]) == {
        "init": ["device-0"],
        "side": ["device-0"],
        "late": ["device-1"],
        "main": ["device-1", "device-2"],
    }


def test_a_claim_has_room_for_32_devices():
    assert check_claim_size(pinned(32), [GPU]) is None
    assert "a claim holds 32" in check_claim_size(pinned(10**18), [GPU])


@pytest.mark.parametrize(
    ("wanted", "state", "expected"),
    [
        (pinned(2, avoid="X"), served(), []),
        (pinned(2, avoid="X"), served(devices=cards(replicas=2)), ["distinctAttribute id"]),
        (pinned(2, memory="1Gi"), sharing(), ["distinctAttribute id"]),
        (pinned(2, together="numa"), served(), ["matchAttribute numaNode"]),
        (pinned(1, together="numa"), served(), []),
        (pinned(2, avoid="X"), served(topology=ISLANDS), ["matchAttribute island"]),
        (pinned(2, together="island"), served(topology="kunlun-p800"), ["matchAttribute island"]),
        (pinned(1, avoid="X"), served(topology="kunlun-p800"), []),
        (pinned(2, use="SIM-1,SIM-2"), served(held=[hold("SIM-1")]), []),
    ],
)
def test_the_scheduler_is_left_the_choice_where_constraints_say_it_all(wanted, state, expected):
    claim = claim_of(wanted, state)
    assert (claim.names_devices, constraints(claim)) == (False, expected)


def test_all_devices_of_a_topology_are_those_with_an_island():
    assert expressions(claim_of(pinned(8, avoid="X"), served(topology="kunlun-p800")))[0][-1] == write_has_attribute(
        "island"
    )


@pytest.mark.parametrize(
    ("wanted", "states", "expected"),
    [
        (pinned(4, use="SIM-0,SIM-1,SIM-4,SIM-5"), [served(topology="kunlun-p800")], [0, 1, 4, 5]),
        (pinned(2, avoid="SIM-0"), [served(topology=ISLANDS), served("node-2")], [1, 2]),
        (pinned(exclusive="true"), [served(), served("node-2", cards(replicas=2))], [0]),
        (pinned(use=",".join(["SIM-3", *(f"GPU-{n:036}" for n in range(300))])), [served()], [3]),
    ],
    ids=["links", "topologies that differ", "a node that forbids exclusive use", "too long for CEL"],
)
def test_what_a_claim_cannot_express_is_kept_by_naming_the_devices(wanted, states, expected):
    claim = claim_of(wanted, *states)
    assert (claim.names_devices, constraints(claim)) == (True, [])
    assert expressions(claim) == [
        [write_is_one_of("node", ["node-1"]), write_is_one_of("id", [device_id])] for device_id in sims(*expected)
    ]


@pytest.mark.parametrize(
    ("wanted", "state"),
    [
        (pinned(use="SIM-99"), served()),
        (pinned(select="H100"), served()),
        (pinned(3, avoid="X"), served(topology="kunlun-p800")),
        (pinned(2, use="SIM-0,SIM-4"), served(topology="kunlun-p800", held=[hold("SIM-4")])),
        (pinned(exclusive="true"), served(devices=cards(replicas=2))),
        (pinned(memory="1Gi"), served()),
    ],
)
def test_there_is_no_claim_while_none_could_keep_the_pin(wanted, state):
    assert claim_of(wanted, state) is None


def test_a_request_asks_for_its_share_and_tolerates_only_its_own_taint():
    (request,) = claim_of(pinned(name="uid", memory="1Gi", exclusive="true"), sharing()).devices["requests"]
    assert request["exactly"]["deviceClassName"] == "sim-gpu.example.com"
    assert request["exactly"]["capacity"] == {"requests": {"memory": "1024Mi", "share": "100000000"}}
    assert [toleration["value"] for toleration in request["exactly"]["tolerations"]] == ["uid"]


def test_an_id_on_one_node_is_asked_for_on_that_node_only():
    ((expression,),) = expressions(claim_of(pinned(use="node-2/SIM-5"), served(), served("node-2")))
    assert f"{write_is_one_of('node', ['node-2'])} && ({write_is_one_of('id', ['SIM-5'])} || " in expression
    assert expression.count('"SIM-5"') == 2, "once as an ID, and once as a parent"
