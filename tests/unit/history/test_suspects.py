from itertools import cycle

import pytest

from benchmarks.failing_fleet import Shape
from benchmarks.scenarios.suspects import SHAPES, shares
from devledger.devices.identity import infer_hardware_id
from devledger.history import suspects
from devledger.history.stored import parse_outcome
from devledger.history.trials import Card, Trial
from tests.unit.history.builders import GPU, UUID

FAILED = "Failed: Error, exit code 1"


def stored_card(name, resource=GPU, *, node="node-1", **facts):
    return Card(name, infer_hardware_id(node, resource, name, serial=facts.get("serial")), resource, **facts)


def runs(count, *cards, outcome="Succeeded", job=None, node="node-1"):
    """Unless a job is named, each run is a Job of its own, of one family."""
    held = tuple(card if isinstance(card, Card) else stored_card(card, node=node) for card in cards)
    ending = parse_outcome(outcome, None)
    return [Trial(node, "team", "pod", job, 0, 0, ending.ended_by, ending.failed, ending.exit_code, held)] * count


def ranked(*groups, most=None):
    """Beside eight sound cards. Each group is spread over the same stretch of time."""
    sound = [runs(1, f"S{number}", outcome=FAILED) + runs(19, f"S{number}") for number in range(8)]
    spread = [((place + 0.5) / len(group), trial) for group in (*groups, *sound) for place, trial in enumerate(group)]
    spread.sort(key=lambda each: -each[0])
    trials = (
        trial._replace(owner=trial.owner or f"Job/train-{number}", started_at=-1e3 * number, ended_at=1 - 1e3 * number)
        for number, (_, trial) in enumerate(spread)
    )
    return suspects.rank(trials, most)


def flagged(*groups):
    return [(row.node, row.device) for row in ranked(*groups).devices if row.suspect]


def test_a_card_that_shared_the_bad_ones_jobs_is_cleared_and_the_words_say_why():
    rows = ranked(runs(6, "A", outcome=FAILED), runs(9, "A", "B", outcome=FAILED), runs(5, "B")).devices
    bad, sound = rows[0], next(row for row in rows if row.device == "B")
    assert (bad.device, bad.holds, bad.failed, bad.suspect) == ("A", 15, 15, True)
    assert bad.evidence.startswith("15 of 15 runs failed, from 15 jobs; on other devices")
    assert (sound.holds, sound.failed, sound.suspect) == (14, 9, False)
    assert "9 failures beside node-1/A" in sound.evidence


@pytest.mark.parametrize(
    "groups",
    [
        pytest.param([runs(1, "A", outcome=FAILED), runs(1, "A")], id="one failure in two holds"),
        pytest.param([runs(20, "A", outcome="Deleted"), runs(20, "A", outcome="Failed: Evicted")], id="cut short"),
        pytest.param([runs(20, "A", outcome=FAILED, job="Job/broken")], id="one job that ran nowhere else"),
        pytest.param(
            [runs(count, card, outcome=FAILED, job="Job/broken") for count, card in ((30, "A"), (1, "S1"), (1, "S2"))],
            id="a job that fails everywhere",
        ),
        pytest.param(
            [runs(2, card, outcome=FAILED, job=f"Job/nightly-{day}") for day, card in zip(range(30), cycle("AAAB"))],
            id="a name that recurs and fails everywhere",
        ),
        pytest.param([runs(20, "unknown", outcome=FAILED)], id="devices that nothing names"),
    ],
)
def test_what_makes_no_suspect(groups):
    assert flagged(*groups) == []


def test_a_dead_card_that_takes_every_retry_of_its_jobs_is_found():
    worst = ranked(*(runs(6, "A", outcome=FAILED, job=f"Job/{name}") for name in "abcd")).devices[0]
    assert (worst.device, worst.failed, worst.suspect) == ("A", 24, True)
    assert "Set aside: 20 repeated failures" in worst.evidence


def test_cards_that_never_ran_apart_are_named_together_and_neither_is_blamed():
    first, second, *_ = ranked(runs(10, "A", "B", outcome=FAILED), runs(10, "A", "B")).devices
    assert [(row.device, row.suspect, row.undecided) for row in (first, second)] == [
        ("A", False, True),
        ("B", False, True),
    ]
    assert "node-1/B" in first.evidence


def test_a_card_that_has_nothing_to_be_compared_with_is_no_suspect():
    alone = [runs(1, "A", outcome=FAILED, job=f"Job/{name}")[0] for name in "abcdefghijklmnop"]
    (row,) = suspects.rank(alone).devices
    assert (row.suspect, row.evidence) == (False, "16 of 16 runs failed, from 16 jobs; nothing ran without it.")


def test_an_id_on_two_nodes_is_two_cards_unless_it_is_a_uuid():
    assert flagged(runs(8, "A", outcome=FAILED, node="node-2"), runs(40, "A")) == [("node-2", "A")]
    moved = ranked(runs(4, UUID, outcome=FAILED, node="node-2"), runs(4, UUID, outcome=FAILED)).devices[0]
    assert (moved.device, moved.failed, moved.suspect) == (UUID, 8, True)


def test_a_new_card_does_not_inherit_the_record_of_the_one_that_had_its_id():
    old, new = (stored_card("A", serial=serial) for serial in ("old", "new"))
    rows = ranked(runs(8, old, outcome=FAILED), runs(8, new)).devices
    assert [(row.serial, row.suspect) for row in rows if row.device == "A"] == [("old", True), ("new", False)]


def test_a_gpu_answers_for_its_mig_devices():
    slices = [runs(2, stored_card(f"MIG-{number}", parent=UUID), outcome=FAILED) for number in range(4)]
    assert flagged(*slices) == [("node-1", UUID)]


def test_a_card_that_has_just_gone_bad_is_not_saved_by_its_past():
    worst = ranked(runs(200, "A") + runs(8, "A", outcome=FAILED)).devices[0]
    assert (worst.device, worst.suspect) == ("A", True)
    assert worst.evidence.startswith("8 of its last 8 runs failed")


def test_only_the_latest_holds_are_read_and_the_ranking_says_so():
    assert ranked().cut_at is None
    ranking = ranked(most=100)
    assert (sum(row.holds for row in ranking.devices), ranking.cut_at.timestamp()) == (100, 1 - 1e3 * 100)


def test_simulated_fleets_of_every_shape_meet_the_stated_figures():
    every = [shares(shape, range(10 * place + 1, 10 * place + 4))[0] for place, shape in enumerate(SHAPES.values())]
    found, wronged, quiet = (sum(column) / len(every) for column in zip(*every, strict=True))
    assert found >= 0.95
    assert wronged <= 0.05
    assert quiet >= 0.95


def test_a_plain_failure_rate_does_not():
    assert not shares(Shape(), range(1, 4))[1].met
