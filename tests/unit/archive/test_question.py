from datetime import UTC, datetime, timedelta

import pytest

from devledger.api.errors import InputError
from devledger.archive.question import MOST_ROWS, OF_CHANGES, OF_HOLDS, parse, token_of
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
    assert parse(query, OF_HOLDS, NOW).wanted == wanted


@pytest.mark.parametrize(
    ("query", "known", "message"),
    [
        ({"fieldSelector": "node!=a"}, OF_HOLDS, 'fieldSelector: cannot select by "node!=a"'),
        ({"fieldSelector": "node=a,node=b"}, OF_HOLDS, 'cannot select by "node=b"'),
        ({"fieldSelector": "metadata.name=a"}, OF_HOLDS, "for node, device"),
        ({"fieldSelector": "pod=a"}, OF_CHANGES, 'cannot select by "pod=a"'),
        ({"fieldSelector": "node=a"}, (), "takes none"),
        ({"fieldSelector": "failed=false"}, OF_HOLDS, "can only be true"),
        ({"fieldSelector": "since=soon"}, OF_HOLDS, "not a duration"),
        ({"labelSelector": "a=b"}, OF_CHANGES, "has no labels"),
        ({"labelSelector": "a===b"}, OF_HOLDS, "labelSelector: "),
        ({"filter": "{"}, OF_HOLDS, "filter: "),
        ({"filter": '{"since": 5.5e300}'}, OF_HOLDS, "filter: since"),
        ({"limit": "-1"}, OF_HOLDS, "limit: "),
        ({"select": "memory>"}, (), "select: "),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(query, known, message):
    with pytest.raises(InputError, match=message):
        parse(query, known, NOW)


@pytest.mark.parametrize(("limit", "size"), [("", MOST_ROWS), ("0", MOST_ROWS), ("5", 5), ("99999", MOST_ROWS)])
def test_a_page_is_bounded(limit, size):
    assert parse({"limit": limit}, (), NOW).page_size == size


def test_a_token_leads_back_to_its_place():
    place = HoldPlace(5, "node", "uid")
    assert parse({"continue": token_of(place)}, (), NOW).after(HoldPlace) == place


@pytest.mark.parametrize("token", ["x", "é", token_of(("a", 1)), token_of((2**63, "node", "uid"))])
def test_a_foreign_token_is_refused(token):
    with pytest.raises(InputError, match="continue: "):
        parse({"continue": token}, (), NOW).after(HoldPlace)
