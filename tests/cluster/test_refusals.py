"""What `kubectl apply` says about text of the wrong form."""

import json
import re

import pytest

from devledger.sandbox.api import RefusedError
from tests.support.cluster import resource
from tools.crds import DEFINITIONS, schema

WRONG = "{!"


def patterned(node, place=()):
    """The place and the schema of each field that must have a certain form."""
    if "pattern" in node or "anyOf" in node:
        yield place, node
    for name, field in node.get("properties", {}).items():
        yield from patterned(field, (*place, name))
    for key, step in (("items", 0), ("additionalProperties", "key")):
        if key in node:
            yield from patterned(node[key], (*place, step))


def only(place, value):
    for step in reversed(place):
        value = [value] if step == 0 else {step: value}
    return value


@pytest.mark.parametrize("definition", DEFINITIONS, ids=lambda definition: definition.kind.kind)
def test_no_field_is_refused_with_a_regular_expression(bare_cluster, definition):
    for place, field in patterned(schema(definition.model)):
        assert "pattern" not in field, f"{place} needs words: use api.spec.text"
        if place[0] != "spec":
            continue
        with pytest.raises(RefusedError) as refusal:
            bare_cluster.create(resource(definition.kind.kind, "wrong", **only(place, WRONG)))
        name = "".join("[0]" if step == 0 else f".{step}" for step in place)[1:]
        said = re.findall(rf"{re.escape(name)} in body should match '(.*?)'", str(refusal.value))
        assert said == [field["anyOf"][0]["pattern"]]
        assert not re.search(r"[\^$\\|]", said[0])


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"fingerprintPeriod": "soon"}, "should match 'a duration, like 30s or 5m'"),
        (
            {"resources": [{"name": "a.b/c", "groups": [{"usb": [{"vendor": "10c4", "product": "ea6"}]}]}]},
            "usb[0].product in body should match 'four hexadecimal digits in quotes, like \"10c4\"'",
        ),
    ],
)
def test_kubectl_says_what_the_field_must_be(bare_cluster, spec, words):
    wrong = json.dumps(resource("DeviceProfile", "wrong", spec=spec))
    said = bare_cluster.kubectl("apply", "-f-", stdin=wrong, check=False).stderr
    print(said)
    assert words in said
    assert "evaluating rule" not in said


def test_the_words_themselves_are_no_value(bare_cluster):
    with pytest.raises(RefusedError):
        bare_cluster.create(
            resource("DeviceProfile", "wrong", spec={"onChange": {"after": "a duration, like 30s or 5m"}})
        )
