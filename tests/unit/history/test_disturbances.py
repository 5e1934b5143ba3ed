"""A failure that a stranger may have caused counts neither against the card nor against the workload."""

from datetime import UTC, datetime

from devledger.api.unheld import Disturbance
from devledger.history.why.verdict import diagnose
from tests.unit.history import test_why as why
from tests.unit.history.test_suspects import FAILED, START, flagged, runs


def disturbed(until=None):
    since = datetime.fromtimestamp(START - 7200, UTC)
    return (Disturbance(device="A", since=since, until=until and datetime.fromtimestamp(until, UTC)),)


def test_failures_beside_a_stranger_make_no_suspect_but_those_long_after_it_do():
    assert flagged(runs(15, "A", outcome=FAILED, disturbances=disturbed())) == []
    assert flagged(runs(15, "A", outcome=FAILED, disturbances=disturbed(until=START - 3600))) == [("node-1", "A")]


def test_why_tells_of_the_stranger_and_does_not_blame_a_workload_that_met_it_on_every_card():
    assert diagnose(why.case(*why.retries("A", "B", "C"))).verdict == "Workload"
    diagnosis = diagnose(why.case(*why.retries("A", "B", "C", disturbances=[{"device": "C", "since": why.at(0)}])))
    assert diagnosis.verdict == "Unknown"
    assert any(line.startswith("A process that did not hold C used it from") for line in diagnosis.evidence)
