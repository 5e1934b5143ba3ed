"""A container that was started without its device says nothing about that device."""

from devledger.history.why.verdict import diagnose
from tests.unit.history import test_why as why
from tests.unit.history.test_suspects import FAILED, flagged, runs


def test_failures_without_the_files_make_no_suspect():
    assert flagged(runs(15, "A", outcome=FAILED)) == [("node-1", "A")]
    assert flagged(runs(15, "A", outcome=FAILED, lacks_files=True)) == []


def test_why_blames_the_cluster_for_a_container_that_keeps_crashing_without_its_files():
    diagnosis = diagnose(why.case(why.pod(**why.RESTARTING, verified=False)))
    assert diagnosis.verdict == "Cluster"
    assert "lacked its device's files" in diagnosis.evidence[0]
