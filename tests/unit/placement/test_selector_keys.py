"""A selector's key that no device has, and the amounts of memory that a selector reads."""

import pytest

from devledger.api.errors import InputError
from devledger.cli.select_flag import parse_select_flags
from devledger.devices.selector import parse_mebibytes
from devledger.placement.admission import find_refusal_in_fleet, list_warnings
from devledger.placement.nodes import build_node_view
from devledger.queries.explain import PlacementInputs, predict
from tests.unit.placement.builders import cards, inventory, mixed_cards, pinned, pod

FLEET = [
    build_node_view(inventory("node-1", mixed_cards()), None),
    build_node_view(inventory("node-2", cards(1, attributes={"driverVersion": "570.86"})), None),
]


@pytest.mark.parametrize(
    ("selector", "intended_key"),
    [
        ("modle!=*A100*", "model"),
        ("index>0, numanod!=1", "numaNode"),
        ("driverversion!=570.*", "driverVersion"),
        ("memroy!=40Gi", "memory"),
    ],
)
def test_a_misspelled_key_that_would_exclude_nothing_is_refused(selector, intended_key):
    refusal = find_refusal_in_fleet(pinned(select=selector), FLEET)
    assert refusal.endswith(f"excludes nothing; did you mean {intended_key}?")


@pytest.mark.parametrize(
    ("selector", "words"),
    [
        ("modle=*H100*", "no device has modle, so modle=*H100* matches nothing; did you mean model?"),
        ("rack!=7", "no device has rack, so rack!=7 excludes nothing; `devledger devices -o yaml` shows the keys"),
        ("serial!=A", "no device has serial, so serial!=A excludes nothing"),
    ],
)
def test_any_other_key_that_no_device_has_gets_a_warning(selector, words):
    assert find_refusal_in_fleet(pinned(select=selector), FLEET) is None
    (warning,) = list_warnings(pinned(select=selector), FLEET)
    assert words in warning


@pytest.mark.parametrize("selector", ["model!=*A100*", "driverVersion!=535.*", "memory!=40Gi", "serial=A"])
def test_a_key_that_some_device_has_or_that_cannot_pass_unnoticed_gets_no_warning(selector):
    assert list_warnings(pinned(select=selector), FLEET) == []


def test_hamis_list_of_models_to_avoid_gets_a_warning_if_no_device_has_a_model():
    (warning,) = list_warnings(pod(annotations={"nvidia.com/nouse-gputype": "A100"}), FLEET[1:])
    assert warning.startswith("annotation nvidia.com/nouse-gputype: no device has model")


def test_a_pod_is_not_refused_while_no_node_has_its_resource():
    assert find_refusal_in_fleet(pinned(select="mode!=mig"), []) is None


@pytest.mark.parametrize(
    ("text", "byte_count"),
    [("1T", 10**12), ("1Ti", 2**40), ("1P", 10**15), ("1Pi", 2**50), ("1E", 10**18), ("80e9", 80 * 10**9)],
)
def test_an_amount_of_device_memory_takes_every_suffix_of_kubernetes(text, byte_count):
    assert parse_mebibytes(text) * 2**20 == byte_count


@pytest.mark.parametrize(("text", "words"), [("512m", "thousandths of a byte"), ("-1Gi", "not an amount")])
def test_an_amount_that_cannot_be_meant_is_refused(text, words):
    with pytest.raises(InputError, match=words):
        parse_mebibytes(text)


def test_explain_refuses_a_misspelled_key_as_the_webhook_would():
    answer = predict(pinned(select="modle!=*A100*"), PlacementInputs([inventory("node-1", mixed_cards())], {}))
    assert (answer.reason, answer.message.endswith("did you mean model?")) == ("InvalidPin", True)


@pytest.mark.parametrize(("selector", "is_warned"), [("modle!=*A100*", True), ("model!=*A100*, rack!=7", False)])
def test_the_select_flag_warns_of_a_misspelled_field(capsys, selector, is_warned):
    parse_select_flags([selector])
    assert ("did you mean" in capsys.readouterr().err) == is_warned
