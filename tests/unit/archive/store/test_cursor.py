"""When the archive says that holds may be missing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devledger.api import limits
from devledger.archive.store.cursor import Cursor
from devledger.history.buffer import with_holds
from devledger.history.filters import Filter
from tests.unit.archive.store.builders import as_released, at, history, hold, numbered

FULL = history(*numbered(0, 500))
GUESSED = with_holds(history(*numbered(0, 2)), [hold("late", 2, 9, end_estimated=True)])
AT_ONCE = [hold(f"pod-{number}", 0, 1) for number in range(1100)]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        pytest.param(FULL, FULL, None, id="unchanged"),
        pytest.param(FULL, with_holds(FULL, numbered(500, 999)), None, id="drops what was copied"),
        pytest.param(FULL, with_holds(FULL, numbered(500, 1010)), (at(-1), at(510)), id="outlasts the buffer"),
        pytest.param(FULL, with_holds(FULL, numbered(600, 1100), at(600)), (at(-1), at(600)), id="the agent lost some"),
        pytest.param(history(*AT_ONCE[:400]), history(*AT_ONCE[:800]), None, id="in one second, in time"),
        pytest.param(history(*AT_ONCE[:400]), history(*AT_ONCE), (at(-1), at(1)), id="in one second, too late"),
        pytest.param(history(*numbered(0, 2)), with_holds(GUESSED, [hold("late", 2, 5)]), None, id="corrected unseen"),
        pytest.param(FULL, history(*numbered(498, 501), uid="new", whole_from=498), None, id="made anew in time"),
        pytest.param(FULL, history(*numbered(498, 501), uid="new", whole_from=498, sequence=498), None, id="counts on"),
        pytest.param(FULL, history(uid="new", whole_from=700), (at(-1), at(700)), id="made anew too late"),
        pytest.param(as_released(FULL), as_released(history(*numbered(400, 900))), None, id="released, in time"),
        pytest.param(
            as_released(FULL), as_released(history(*numbered(600, 1100))), (at(1), at(601)), id="released, too late"
        ),
        pytest.param(as_released(FULL), with_holds(as_released(FULL), numbered(500, 510)), None, id="upgraded"),
    ],
)
def test_a_lapse_is_where_holds_left_unseen(before, after, expected):
    lapse = Cursor.after(before).find_lapse(after, Cursor.after(after))
    assert (lapse and (lapse.since, lapse.until)) == expected


@given(st.lists(st.tuples(st.lists(st.integers(-3, 2), max_size=6), st.booleans()), max_size=12))
def test_no_hold_is_missed_in_silence_in_whatever_order_they_end(steps):
    written, clock, ended, copied, found = history(whole_from=-99), 0, {}, set(), []
    cursor = Cursor.after(written)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "HISTORY_HOLDS", 4)
        for delays, looks in [*steps, ([], True)]:
            new = [hold(f"pod-{len(ended) + number}", -50, clock + delay) for number, delay in enumerate(delays)]
            ended |= {each.pod: each.ended_at for each in new}
            written, clock = with_holds(written, new), clock + 1
            if looks:
                copied.update(each.pod for each in cursor.select_uncopied(written))
                before, cursor = cursor, Cursor.after(written)
                found += filter(None, [before.find_lapse(written, cursor)])
    for pod in ended.keys() - copied:
        assert any(lapse.affects_filter(Filter(since=ended[pod])) for lapse in found)
