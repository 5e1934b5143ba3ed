"""A handler's status, and what `doctor` makes of it."""

from datetime import UTC, datetime, timedelta

import pytest

from devledger.api.handler import DeviceHandler
from devledger.controller.handlers.plan import HandlerHealth, WaitingNode, plan_status
from devledger.queries.handlers import check_handler

T0 = datetime(2026, 1, 1, tzinfo=UTC)
LATER = T0 + timedelta(hours=1)
NEW = DeviceHandler.model_validate(
    {"metadata": {"name": "it", "namespace": "home", "generation": 1, "creationTimestamp": T0}, "spec": {}}
)
FAILING = NEW.replace(
    status=plan_status(NEW, HandlerHealth(waiting_nodes=[WaitingNode("a", "webhook: no")]), {"failed": 2}, T0)
)


@pytest.mark.parametrize(
    ("health", "reason"),
    [
        (HandlerHealth(untried_actions=["webhook"]), "Failing"),
        (HandlerHealth(untried_actions=["job"]), "Ready"),
        (HandlerHealth(give_up_errors=["webhook: refused"]), "Failing"),
        (HandlerHealth(waiting_nodes=[WaitingNode("b", "webhook: no")]), "Failing"),
        (
            HandlerHealth(reference_error="webhook: no Secret", waiting_nodes=[WaitingNode("b", "webhook: no Secret")]),
            "BrokenReference",
        ),
        (HandlerHealth(spec_error="spec.select: no", reference_error="job: no CronJob"), "InvalidSpec"),
    ],
)
def test_a_handler_is_failing_until_that_action_succeeds(health, reason):
    status = plan_status(FAILING, health, {"failed": 1}, LATER)
    assert (status.ready.reason, status.failed, bool(status.last_error)) == (reason, 3, reason != "Ready")
    assert status.ready.last_transition_time == (LATER if reason == "Ready" else T0)


def test_an_edit_gives_it_a_fresh_start():
    edited = FAILING.replace(metadata=FAILING.metadata.replace(generation=2))
    assert plan_status(edited, HandlerHealth(untried_actions=["webhook"]), {}, LATER).ready.status == "True"


def test_doctor_tells_of_a_handler_that_nobody_runs_and_for_a_day_of_what_was_given_up():
    dropped = NEW.replace(status=plan_status(NEW, HandlerHealth(last_dropped="this"), {"dropped": 2}, T0))
    told = [
        [(each.level, each.message) for each in check_handler(handler, "home", time)]
        for handler, time in ((NEW, T0), (NEW, LATER), (dropped, LATER), (dropped, T0 + timedelta(days=2)))
    ]
    assert told == [
        [],
        [("problem", "the operator has not processed it")],
        [("warning", "it has dropped 2 of its actions; the last was this")],
        [],
    ]
