"""Which nodes a pin needs steering on, and which pods are left to their scheduler."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devledger.api import names
from devledger.api.core import NodeTerm, PodCondition
from devledger.placement import hand_off
from devledger.placement.decide import decide_placements
from devledger.placement.decision import AwaitedDevices, Release, Send, Wait
from devledger.placement.nodes import build_node_view
from devledger.placement.survey import survey_nodes
from tests.unit.placement.builders import GPU, cards, hold, inventory, mixed_cards, node, pinned

H100 = "model=*H100*"
GATED = {"schedulingGates": [{"name": names.SCHEDULING_GATE}]}
REFUSED = PodCondition(type="PodScheduled", status="False", reason="Unschedulable")
ALL_BUSY = [hold("SIM-0", "SIM-1", "SIM-2", "SIM-3")]


def h100s(name="h100", **fields):
    return inventory(name, cards(4, model="H100", numaNode=0), **fields)


def a100s(name="a100", **fields):
    return inventory(name, cards(4, model="A100"), **fields)


def both(name="both", **fields):
    return inventory(name, mixed_cards(), **fields)


def view_all(inventories):
    return [build_node_view(state, node(state.metadata.name, {"name": state.metadata.name})) for state in inventories]


def decide(pod, *inventories):
    views = view_all(inventories)
    return decide_placements([pod], views, surveys=survey_nodes([pod], views))[pod.uid]


def prefer(name):
    term = {"weight": 1, "preference": {"matchExpressions": [{"key": "name", "operator": "In", "values": [name]}]}}
    return {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}}


def handed_off(**changes):
    pod = pinned(select=H100)
    return pod.replace(node_terms=hand_off.build_open_terms(pod, f"{names.EXCLUDED_LABEL_PREFIX}1"), **changes)


@pytest.mark.parametrize(
    ("pod", "state", "sort"),
    [
        (pinned(select=H100), h100s(), "uniform"),
        (pinned(select=H100), h100s(held=ALL_BUSY), "uniform"),
        (pinned(select=H100), h100s(foreign=[GPU]), "uniform"),
        (pinned(select=H100), h100s(not_ready="AgentUnreachable"), "uniform"),
        (pinned(select=H100), a100s(), "unsuitable"),
        (pinned(select=H100), h100s(via="DRA"), "unsuitable"),
        (pinned(select=H100), both(), "mixed"),
        (pinned(3, select=H100), both(), "unsuitable"),
        (pinned(select=H100), both(foreign=[GPU]), "unsuitable"),
        (pinned(select=H100), inventory(devices=[]), None),
        (
            pinned(select=H100),
            inventory(devices=cards(2, model="H100", changed={0: {"model": "A100", "health": "Unhealthy"}})),
            "mixed",
        ),
        (
            pinned(select=H100),
            inventory(devices=cards(2, model="H100", changed={0: {"model": "A100", "ignored": True}})),
            "uniform",
        ),
        (pinned(avoid="SIM-0"), h100s(), "mixed"),
        (pinned(avoid="SIM-9"), h100s(), "uniform"),
        (pinned(2, together="numa"), h100s(), "uniform"),
        (pinned(2, together="numa"), both(), "mixed"),
        (pinned(1, together="numa"), both(), "uniform"),
        (pinned(2, select=H100), h100s(topology={"islands": [[0, 1, 2, 3]]}), "uniform"),
        (pinned(2, select=H100), h100s(topology={"islands": [[0, 1], [2, 3]]}), "mixed"),
        (pinned(exclusive="true"), h100s(), "uniform"),
        (pinned(exclusive="true"), inventory(devices=cards(2, replicas=2), allowExclusive=True), "mixed"),
        (pinned(2, avoid="SIM-9"), inventory(devices=cards(2, replicas=2)), "mixed"),
    ],
)
def test_a_node_is_uniform_only_if_any_choice_of_its_devices_satisfies_the_pin(pod, state, sort):
    survey = survey_nodes([pod], view_all([state]))[pod.uid]
    assert [name for name in ("uniform", "mixed", "unsuitable") if getattr(survey, name)] == ([sort] if sort else [])


@given(st.lists(st.sampled_from(["H100", "A100"]), min_size=1, max_size=4), st.sets(st.integers(0, 4)), st.booleans())
def test_no_node_with_a_forbidden_device_counts_as_uniform(models, avoided, is_foreign):
    devices = cards(len(models), changed={number: {"model": model} for number, model in enumerate(models)})
    pod = pinned(select=H100, avoid=",".join(f"SIM-{number}" for number in avoided))
    survey = survey_nodes([pod], view_all([inventory(devices=devices, foreign=[GPU] if is_foreign else [])]))[pod.uid]
    has_forbidden_device = "A100" in models or any(number < len(models) for number in avoided)
    assert bool(survey.uniform) != has_forbidden_device


def test_the_label_of_a_pin_is_the_same_in_every_release_and_differs_between_pins():
    pods = [pinned(name="a", select=H100), pinned(name="b", select=H100), pinned(2, "c", select=H100)]
    first, second, larger = (survey.exclusion_label for survey in survey_nodes(pods, []).values())
    assert first == second == "excluded.devledger.io/a959feac0c04fe476198b056" != larger


@pytest.mark.parametrize(
    ("spec", "inventories", "outcome"),
    [
        ({}, [], "scheduler"),
        ({}, [a100s()], "scheduler"),
        ({}, [a100s(), h100s(held=ALL_BUSY)], "scheduler"),
        ({}, [both(held=[hold("SIM-0")]), h100s()], "scheduler"),
        ({}, [both(held=ALL_BUSY), h100s(held=ALL_BUSY)], "scheduler"),
        ({"nodeSelector": {"name": "h100"}}, [both(), h100s(held=ALL_BUSY)], "scheduler"),
        ({}, [both(), h100s(held=ALL_BUSY)], "both"),
        (prefer("both"), [both(), h100s()], "both"),
        (prefer("second"), [both("first", held=[hold("SIM-0")]), both("second")], "second"),
        (prefer("third"), [both("first"), both("second"), both("third")], "third"),
        ({}, [a100s(), both(held=ALL_BUSY)], "waits"),
    ],
)
def test_a_gated_pod_is_left_to_its_scheduler_unless_it_is_better_off_steered(spec, inventories, outcome):
    decision = decide(pinned(select=H100, spec=GATED | spec), *inventories)
    assert {Release: "scheduler", Wait: "waits"}.get(type(decision)) == outcome or decision.node == outcome


def test_a_pod_that_names_another_plugins_devices_is_left_to_its_scheduler_on_their_nodes():
    states = [inventory(name, cards(1, prefix=f"{name}-"), foreign=[GPU]) for name in "abc"]
    assert decide(pinned(use="a-0,c-0", spec=GATED), *states).hostnames == ("a", "c")
    assert isinstance(decide(pinned(use="typo", spec=GATED), *states), Wait)
    assert isinstance(decide(pinned(use="SIM-0", spec=GATED), inventory(devices=cards(1))), Send)


def test_the_affinity_has_the_same_size_in_any_fleet():
    pod = pinned(select=H100, spec=GATED)
    assert decide(pod, *(a100s(f"node-{number}") for number in range(50))) == decide(pod, a100s())


def test_a_handed_off_pod_is_steered_only_once_its_scheduler_has_given_up():
    inventories = [both(), h100s(held=ALL_BUSY)]
    assert isinstance(decide(handed_off(), *inventories), Release)
    assert isinstance(decide(handed_off(conditions=[REFUSED], nominated_node="h100"), *inventories), Release)
    assert decide(handed_off(conditions=[REFUSED]), *inventories).devices == ["SIM-2"]


def test_no_device_of_a_uniform_node_is_kept_for_a_pod_that_waits():
    waiting = decide(handed_off(conditions=[REFUSED]), h100s(held=ALL_BUSY))
    assert (waiting.reason, waiting.awaited) == ("DeviceBusy", [])
    with_claim = pinned(select=H100).replace(claimed=frozenset([GPU]))
    waiting = decide(with_claim, h100s(held=ALL_BUSY, via="DRA"), both(held=ALL_BUSY, via="DRA"))
    assert waiting.awaited == [AwaitedDevices("both", GPU, ["SIM-2", "SIM-3"])]


def test_a_device_that_a_victim_has_left_goes_to_no_later_pod():
    pods = [pinned(2, "preemptor", select=H100), pinned(1, "later", select=H100)]
    views = view_all([both(held=[hold("SIM-2")])])
    promised = {"preemptor": [AwaitedDevices("both", GPU, ["SIM-2", "SIM-3"])]}
    assert isinstance(decide_placements(pods, views, promised_devices=promised)["later"], Wait)


def test_a_pods_own_terms_are_repeated_once_however_often_it_is_copied():
    terms = [{"matchExpressions": [{"key": "name", "operator": "Exists"}]}]
    spec = {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    }
    repeated = hand_off.repeat_node_terms(spec)
    assert pinned(spec=repeated).node_terms == [NodeTerm.model_validate(terms[0])] * 2
    assert hand_off.repeat_node_terms(repeated) == repeated
    # A pod from before an upgrade lacks the second half, so it could never be invited.
    assert isinstance(decide(pinned(select=H100, spec=GATED | spec), h100s()), Send)
    assert isinstance(decide(pinned(select=H100, spec=GATED | repeated), h100s()), Release)
