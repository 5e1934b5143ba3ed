"""Which device `cordon` and `uncordon` mean, when a cordoned one was renamed, moved or replaced."""

import pytest

from devledger.api.cordon import DeviceCordon
from devledger.queries.census import build_census
from devledger.queries.cordons import FindCordonTarget
from tests.unit.placement.builders import cards, inventory

OLD = {"serial": "OLD111", "hardwareID": "serial:x:OLD111"}
NEW = {"serial": "NEW222", "hardwareID": "serial:x:NEW222"}
PULLED = cards(1, **OLD, missingSince="2026-01-01T00:00:00Z")
MOVED = inventory("b", cards(1, prefix="THERE-", **OLD))


def find_target(name, inventories, *, cordoned, roaming=True):
    spec = {"node": "a", "device": "SIM-0", "hardwareID": OLD["hardwareID"]}
    cordon = DeviceCordon.model_validate({"metadata": {"name": "rma"}, "spec": spec, "status": {"roaming": roaming}})
    (target,) = FindCordonTarget(name, cordoned).answer_from_census(build_census(inventories), [cordon]).rows
    return str(target), len(target.cordons)


@pytest.mark.parametrize("cordoned", [False, True])
@pytest.mark.parametrize(
    ("inventories", "meant"),
    [
        ([inventory("a", PULLED), MOVED], "b/THERE-0"),
        ([inventory("a", cards(1, **OLD), not_ready="AgentSilent"), MOVED], "b/THERE-0"),
        ([MOVED], "b/THERE-0"),
        ([inventory("a", cards(1, prefix="RENAMED-", **OLD))], "a/RENAMED-0"),
        ([inventory("a", cards(1, **NEW))], "a/SIM-0"),
        ([], "a/SIM-0"),
    ],
)
def test_a_serial_number_finds_the_card_where_it_is_with_its_cordon(inventories, meant, cordoned):
    assert find_target("OLD111", inventories, cordoned=cordoned) == (meant, 1)


@pytest.mark.parametrize(("cordoned", "cordon_count"), [(False, 0), (True, 1)])
def test_an_inherited_name_means_the_new_card_to_cordon_and_the_old_one_to_uncordon(cordoned, cordon_count):
    assert find_target("SIM-0", [inventory("a", cards(1, **NEW))], cordoned=cordoned) == ("a/SIM-0", cordon_count)


def test_uncordon_passes_over_a_clone():
    assert find_target("OLD111", [inventory("a", PULLED), MOVED], cordoned=True, roaming=False) == ("a/SIM-0", 1)
