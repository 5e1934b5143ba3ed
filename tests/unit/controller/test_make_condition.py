from datetime import UTC, datetime, timedelta

import pytest

from devledger.controller.conditions import make_condition

EARLIER = datetime(2026, 1, 1, tzinfo=UTC)
LATER = EARLIER + timedelta(hours=1)
READY = {"type": "Ready", "status": "True", "reason": "Ready", "message": "all is well", "generation": 1}


def test_a_first_condition_dates_from_now():
    assert make_condition(None, **READY, now=EARLIER).to_json() == {
        "type": "Ready",
        "status": "True",
        "reason": "Ready",
        "message": "all is well",
        "observedGeneration": 1,
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    }


@pytest.mark.parametrize(
    ("change", "transition_time"),
    [
        ({}, EARLIER),
        ({"reason": "NoNodes", "message": "other words", "generation": 2}, EARLIER),
        ({"status": "False"}, LATER),
        ({"status": "Unknown"}, LATER),
    ],
)
def test_only_a_new_status_moves_the_transition_time(change, transition_time):
    previous = make_condition(None, **READY, now=EARLIER)
    condition = make_condition(previous, **READY | change, now=LATER)
    assert condition.last_transition_time == transition_time
    assert (condition == previous) == (not change)
