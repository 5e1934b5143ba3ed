import pytest

from devledger.api.cordon import DeviceCordon, build_cordon_name
from devledger.api.errors import InputError
from devledger.queries.census import build_census
from devledger.queries.cordons import FindCordonTarget
from devledger.queries.explain import PlacementInputs, predict
from devledger.queries.free import compute_capacities
from tests.unit.placement.builders import GPU, cards, hold, inventory, pinned, pod
from tests.unit.placement.test_cordoned import CORDONED, WORDS

CARD = {"id": "GPU-8a2f", "serial": "1650", "pciBusID": "0000:3b:00.0", "paths": ["/dev/nvidia0"]}
CENSUS = build_census(
    [
        inventory("a", cards(11)),
        inventory("b", cards(2)),
        inventory("c", cards(1, changed={0: CARD}) + cards(2, "nvidia.com/mig", "MIG-", parent="GPU-8a2f")),
        inventory("d", cards(2, prefix="VF-", parent="PF-1")),
        inventory(
            "e",
            cards(1, prefix="X-", serial="77", sameAs=["x.example/y=Y-0"])
            + cards(1, "x.example/y", "Y-", serial="77", sameAs=[f"{GPU}=X-0"]),
        ),
    ]
)


@pytest.mark.parametrize(
    ("query", "meant"),
    [
        *((spelt, "c/GPU-8a2f") for spelt in ("GPU-8a2f", "gpu-8", "c/GPU", "1650", "3b:00.0", "c/dev/nvidia0")),
        ("a/SIM-1", "a/SIM-1"),
        ("SIM-7", "a/SIM-7"),
        ("MIG-1", "c/MIG-1"),
        ("PF-1", "d/PF-1"),
        ("77", "e/X-0"),
        ("GPU-9", None),
    ],
)
def test_an_id_names_one_physical_device(query, meant):
    answer = FindCordonTarget(query).answer_from_census(CENSUS, [])
    assert (list(map(str, answer.rows)), answer.found) == ([meant] * bool(meant), bool(meant))


@pytest.mark.parametrize(("fields", "warned"), [({}, True), ({"source": "nvml"}, False)])
def test_another_device_with_the_same_id_is_warned_of(fields, warned):
    census = build_census([inventory(devices=cards(1, **fields) + cards(1, "x.example/y", **fields))])
    assert ["covers both" in gap.message for gap in FindCordonTarget("SIM-0").answer_from_census(census, []).gaps] == [
        True
    ] * warned


@pytest.mark.parametrize(("query", "candidates"), [("SIM-1", "a/SIM-1, b/SIM-1"), ("MIG", "c/MIG-0, c/MIG-1")])
def test_an_ambiguous_id_is_refused_with_the_candidates(query, candidates):
    with pytest.raises(InputError, match=f"matches 2 devices; name one of {candidates}$"):
        FindCordonTarget(query).answer_from_census(CENSUS, [])


@pytest.mark.parametrize(
    ("query", "cordoned", "lifted", "whole"),
    [
        ("SIM-1", ["b/SIM-1", "b/SIM-1", "b/SIM-0"], ["b/SIM-1", "b/SIM-1"], None),
        ("a/SIM-1", ["a/SIM-10"], [], None),
        ("gone/GPU", ["gone/GPU-1234"], ["gone/GPU-1234"], None),
        ("GPU-12", ["a/GPU-1234"], ["a/GPU-1234"], None),
        ("1650", ["c/GPU-8a2f", "c/MIG-0"], ["c/GPU-8a2f", "c/MIG-0"], None),
        ("MIG-0", ["c/GPU-8a2f"], [], "c/GPU-8a2f"),
        ("Y-0", ["e/X-0"], ["e/X-0"], None),
    ],
)
def test_which_cordons_an_uncordon_lifts(query, cordoned, lifted, whole):
    specs = (dict(zip(("node", "device"), each.split("/"), strict=True)) for each in cordoned)
    (target,) = (
        FindCordonTarget(query, cordoned=True)
        .answer_from_census(CENSUS, [DeviceCordon(metadata={}, spec=s) for s in specs])
        .rows
    )
    assert ([f"{one.spec.node}/{one.spec.device}" for one in target.cordons], target.cordoned_parent) == (lifted, whole)


@pytest.mark.parametrize("device", ["GPU-8a2f", "usb:1-2.3/ü", "_", "x" * 253])
def test_any_id_gives_a_valid_name(device):
    name = build_cordon_name("gpu-07.example.com", device, "alice")
    assert (len(name) <= 63, name.replace("-", "").isalnum(), name.isascii(), name.islower()) == (True,) * 4
    assert name != build_cordon_name("gpu-07.example.com", device, "bob")


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({"capacity": 7}, (0, 1, 7)),
        ({"capacity": 7, "held": [hold("SIM-0")]}, (1, 1, 6)),
        ({"capacity": 7, "held": [hold("SIM-0")], "via": "DRA"}, (1, 0, 7)),
        ({"capacity": 8, "foreign": [GPU]}, (0, 1, 7)),
    ],
)
def test_a_cordoned_device_is_not_free(settings, counts):
    (row,) = compute_capacities([inventory(devices=cards(changed={0: CORDONED}), **settings)], {}).rows
    assert (row.used, row.unavailable, row.free) == counts
    assert [(one.node, one.device, one.cordon.by) for one in row.cordoned] == [("node-1", "SIM-0", "alice")]


@pytest.mark.parametrize(
    ("asking", "settings"), [(pod(name="holder"), {"held": [hold("SIM-0")]}), (pinned(), {"foreign": [GPU]})]
)
def test_explain_tells_of_a_cordoned_device_that_the_pod_has_or_may_get(asking, settings):
    place = predict(asking, PlacementInputs([inventory(devices=cards(changed={0: CORDONED}), **settings)], {}))
    assert any(note.startswith(WORDS) for note in place.notes), place
