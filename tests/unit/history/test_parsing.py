import pytest

from devledger.api.errors import InputError
from devledger.api.model import format_time
from devledger.history.parsing import parse_label_selector, parse_moment
from tests.unit.history.builders import hour


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1d12h", "2026-02-27T12:00:00Z"),
        ("999999d", "1970-01-01T00:00:00Z"),
        ("2026-02", "2026-02-01T00:00:00Z"),
        (" 2026-02-14 ", "2026-02-14T00:00:00Z"),
        ("2026-02-14 22:30", "2026-02-14T22:30:00Z"),
        ("2026-02-14t22:30:01.5z", "2026-02-14T22:30:01Z"),
        ("2026-02-14T22:30+02:00", "2026-02-14T20:30:00Z"),
        ("0001-01-01T00:00+05:00", "1970-01-01T00:00:00Z"),
    ],
)
def test_a_moment_is_a_duration_a_date_or_a_time(text, expected):
    assert format_time(parse_moment(text, hour(0))) == expected


@pytest.mark.parametrize("text", ["", "7", "-1h", "yesterday", "01/02/2026", "2026-02-30", "2026-13"])
def test_anything_else_is_refused(text):
    with pytest.raises(InputError, match="is not a duration, a date or a time"):
        parse_moment(text, hour(0))


@pytest.mark.parametrize(
    ("selector", "selects"),
    [
        ("app=web", True),
        ("app == web, example.com/team", True),
        ("app!=web", False),
        ("tier!=db,!tier", True),
        ("app in (db, web),example.com/team notin (a,b)", False),
        ("app=", False),
    ],
)
def test_labels_are_selected_as_by_kubectl(selector, selects):
    assert (
        all(term.admits({"app": "web", "example.com/team": "a"}) for term in parse_label_selector(selector)) is selects
    )


@pytest.mark.parametrize("selector", ["=web", "app=web,", "app in web", "app=a b", "app in (a"])
def test_a_wrong_selector_is_refused(selector):
    with pytest.raises(InputError, match="does not select by a label"):
        parse_label_selector(selector)
