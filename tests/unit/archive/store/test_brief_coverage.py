"""A brief coverage is quick in a large fleet, and never claims more than the full one."""

from devledger.archive.store import reading
from devledger.history.filters import Filter
from devledger.history.tier import MissingPeriod
from tests.unit.archive.store.builders import at, history


def test_a_brief_coverage_lists_few_lapses_and_sums_up_many(store, monkeypatch):
    monkeypatch.setattr(reading, "MOST_LAPSES_IN_BRIEF", 2)
    store.copy_history(history(node="a", whole_from=10))
    store.copy_history(history(node="b", whole_from=30))
    assert [lapse.node for lapse in store.coverage(Filter(), at(99), brief=True).lapses] == ["b", "a"]

    store.copy_history(history(node="c", whole_from=20))
    assert store.coverage(Filter(), at(99), brief=True).lapses == [MissingPeriod(until=at(30))]
    assert len(store.coverage(Filter(), at(99)).lapses) == 3
