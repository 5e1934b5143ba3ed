from datetime import UTC, datetime, timedelta

import pytest

from devledger.api.errors import InputError
from devledger.archive.question import CHANGE_FIELDS, HOLD_FIELDS, MAX_PAGE_SIZE, encode_continue_token, parse_question
from devledger.archive.store.reading import HoldPlace
from devledger.history.filters import Filter, LabelTerm

NOW = datetime(2026, 3, 8, tzinfo=UTC)


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ({}, Filter()),
        ({"fieldSelector": "node=a,device==GPU-1,failed=true"}, Filter(node="a", devices=("GPU-1",), failed=True)),
        ({"fieldSelector": r"model=A100\, 80\=GB,owner=Job/x"}, Filter(model="A100, 80=GB", owners=("Job/x",))),
        ({"fieldSelector": "since=7d,until=2026-03-08"}, Filter(since=NOW - timedelta(days=7), until=NOW)),
        ({"fieldSelector": "metadata.namespace=a", "filter": '{"pod": "p"}'}, Filter(namespace="a", pod="p")),
        ({"labelSelector": "!app"}, Filter(labels=(LabelTerm(key="app", operator="DoesNotExist"),))),
    ],
)
def test_selectors_become_a_filter(query, wanted):
    assert parse_question(query, HOLD_FIELDS, NOW).wanted == wanted


@pytest.mark.parametrize(
    ("query", "known", "message"),
    [
        ({"fieldSelector": "node!=a"}, HOLD_FIELDS, 'fieldSelector: cannot select by "node!=a"'),
        ({"fieldSelector": "node=a,node=b"}, HOLD_FIELDS, 'cannot select by "node=b"'),
        ({"fieldSelector": "metadata.name=a"}, HOLD_FIELDS, "for node, device"),
        ({"fieldSelector": "pod=a"}, CHANGE_FIELDS, 'cannot select by "pod=a"'),
        ({"fieldSelector": "node=a"}, (), "takes none"),
        ({"fieldSelector": "failed=false"}, HOLD_FIELDS, "can only be true"),
        ({"fieldSelector": "since=soon"}, HOLD_FIELDS, "not a duration"),
        ({"labelSelector": "a=b"}, CHANGE_FIELDS, "has no labels"),
        ({"labelSelector": "a===b"}, HOLD_FIELDS, "labelSelector: "),
        ({"filter": "{"}, HOLD_FIELDS, "filter: "),
        ({"filter": '{"since": 5.5e300}'}, HOLD_FIELDS, "filter: since"),
        ({"limit": "-1"}, HOLD_FIELDS, "limit: "),
        ({"select": "memory>"}, (), "select: "),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(query, known, message):
    with pytest.raises(InputError, match=message):
        parse_question(query, known, NOW)


@pytest.mark.parametrize(
    ("limit", "size"), [("", MAX_PAGE_SIZE), ("0", MAX_PAGE_SIZE), ("5", 5), ("99999", MAX_PAGE_SIZE)]
)
def test_a_page_is_bounded(limit, size):
    assert parse_question({"limit": limit}, (), NOW).page_size == size


def test_a_token_leads_back_to_its_place():
    place = HoldPlace(5, "node", "uid")
    assert parse_question({"continue": encode_continue_token(place)}, (), NOW).decode_continue_token(HoldPlace) == place


@pytest.mark.parametrize(
    "token", ["x", "é", encode_continue_token(("a", 1)), encode_continue_token((2**63, "node", "uid"))]
)
def test_a_foreign_token_is_refused(token):
    with pytest.raises(InputError, match="continue: "):
        parse_question({"continue": token}, (), NOW).decode_continue_token(HoldPlace)
