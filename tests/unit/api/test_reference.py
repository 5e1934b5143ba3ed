"""The generated API reference lists each kind's own fields."""

import re

import pytest

from tools import reference
from tools.crds import DEFINITIONS, schema


@pytest.fixture(scope="module")
def sections():
    """The text below each kind's heading."""
    _, *parts = re.split(r"^## (\w+)$", reference.render()[reference.PAGE], flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def test_only_a_profile_is_said_to_have_the_spec_of_an_inventory(sections):
    assert [kind for kind, text in sections.items() if "Its spec also has every field" in text] == ["DeviceProfile"]


@pytest.mark.parametrize("definition", DEFINITIONS, ids=lambda definition: definition.kind.kind)
def test_a_status_field_is_listed_even_if_another_kind_has_the_same_one(sections, definition):
    status = schema(definition.model)["properties"].get("status", {})
    paths = []
    for name, field in status.get("properties", {}).items():
        paths.append(f"status.{name}")
        paths += [f"status.{name}[].{child}" for child in field.get("items", {}).get("properties", {})]
    assert [path for path in paths if f"| `{path}` |" not in sections[definition.kind.kind]] == []
