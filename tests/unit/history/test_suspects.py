from datetime import UTC, datetime
from itertools import cycle

import pytest

from benchmarks.failing_fleet import Shape
from benchmarks.scenarios.suspects import SHAPES, shares
from benchmarks.scenarios.suspects_at_work import is_judged_rightly
from benchmarks.working_fleet import Habits
from devledger.api.device_errors import DeviceError, ErrorCause
from devledger.devices.identity import infer_hardware_id
from devledger.history import suspects
from devledger.history.stored import parse_outcome
from devledger.history.trials import Card, Trial, select_hardware_errors, sort_trials
from tests.unit.history.builders import GPU, UUID

FAILED = "Failed: Error, exit code 1"
MINUTE, HOUR, DAY = 60, 3600, 86400
START = datetime(2026, 3, 1, tzinfo=UTC).timestamp()


def stored_card(name, resource=GPU, *, node="node-1", **facts):
    return Card(name, infer_hardware_id(node, resource, name, serial=facts.get("serial")), resource, **facts)


def pod(*cards, start=0, seconds=10 * MINUTE, outcome="Succeeded", job=None, node="node-1", **fields):
    """It still runs if `outcome` is None."""
    held = tuple(card if isinstance(card, Card) else stored_card(card, node=node) for card in cards)
    trial = Trial(node, "team", "pod", job, START + start, None, None, False, None, held)._replace(**fields)
    if outcome is None:
        return trial
    ending = parse_outcome(outcome, None)
    return trial._replace(
        ended_at=trial.started_at + seconds, ended_by=ending.ended_by, failed=ending.failed, exit_code=ending.exit_code
    )


def runs(count, *cards, **fields):
    return [pod(*cards, **fields)] * count


def ranked(*groups, timed=(), most=None):
    """Ranks the groups beside eight sound cards on four nodes, and the `timed` pods, which keep their times.

    The pods of each group are spread over the same days, two hours apart. Unless a pod names its job, it gets a Job of
    its own, and those are all of one family.
    """
    sound = []
    for number in range(8):
        node = f"node-{1 + number // 2}"
        outcomes = [FAILED if place == 2 * number else "Succeeded" for place in range(20)]
        sound.append([pod(f"S{number}", outcome=outcome, node=node) for outcome in outcomes])
    spread = [((place + 0.5) / len(group), trial) for group in (*groups, *sound) for place, trial in enumerate(group)]
    spread.sort(key=lambda placed: placed[0])

    trials = list(timed)
    for number, (_, trial) in enumerate(spread):
        shift = 2 * HOUR * number
        owner = trial.owner or f"Job/train-{number}"
        trials.append(trial._replace(owner=owner, started_at=trial.started_at + shift, ended_at=trial.ended_at + shift))
    return suspects.rank(sort_trials(trials), most=most)


def flagged(*groups, timed=()):
    return [(row.node, row.device) for row in ranked(*groups, timed=timed).devices if row.verdict != "no"]


def row_of(device, ranking):
    return next(row for row in ranking.devices if row.device == device)


def test_a_card_that_shared_the_bad_ones_jobs_is_cleared_and_the_words_say_why():
    ranking = ranked(runs(6, "A", outcome=FAILED), runs(9, "A", "B", outcome=FAILED), runs(5, "B"))
    bad, sound = ranking.devices[0], row_of("B", ranking)
    assert (bad.scope, bad.device, bad.holds, bad.failed, bad.suspect) == ("device", "A", 15, 15, True)
    assert bad.evidence.startswith("15 of 15 runs failed, from 15 jobs, where")
    assert "Without it, 8 of 165 runs failed." in bad.evidence
    assert (sound.holds, sound.failed, sound.suspect) == (14, 9, False)
    assert "9 runs that also had node-1/A" in sound.evidence


@pytest.mark.parametrize(
    "groups",
    [
        pytest.param([runs(1, "A", outcome=FAILED), runs(1, "A")], id="one failure in two holds"),
        pytest.param([runs(20, "A", outcome="Deleted"), runs(20, "A", outcome="Failed: Evicted")], id="cut short"),
        pytest.param([runs(20, "A", outcome=FAILED, job="Job/broken")], id="one job that ran nowhere else"),
        pytest.param(
            [runs(count, card, outcome=FAILED, job="Job/broken") for count, card in ((30, "A"), (1, "S0"), (1, "S1"))],
            id="a job that fails everywhere",
        ),
        pytest.param(
            [runs(2, card, outcome=FAILED, job=f"Job/nightly-{day}") for day, card in zip(range(30), cycle("AAAB"))],
            id="a name that recurs and fails everywhere",
        ),
        pytest.param([runs(20, "unknown", outcome=FAILED)], id="devices that nothing names"),
        pytest.param(
            [runs(5, "A", outcome=FAILED), runs(60, "A", outcome="Deleted")], id="most pods ran until deleted"
        ),
    ],
)
def test_what_makes_no_suspect(groups):
    assert flagged(*groups) == []


@pytest.mark.parametrize("job", ["Job/train-{}", "Job/train", None])
def test_an_afternoon_of_retries_on_one_card_counts_once(job):
    retries = []
    for number, name in enumerate(["test", "foo", "debug", "again", "tmp"] * 4):
        owner = job and job.format(1000 + number)
        retries.append(pod("A", start=number * 20 * MINUTE, outcome=FAILED, job=owner, pod=name))
    row = row_of("A", ranked(timed=retries))
    assert (row.failed, row.suspect) == (20, False)
    assert row.evidence.startswith("1 of 1 run failed")
    assert "19 runs that retried a failure" in row.evidence


def test_a_dead_card_that_takes_every_retry_of_its_jobs_is_found():
    pods = []
    for job in range(5):
        for retry in range(6):
            start = job * DAY + retry * MINUTE
            pods.append(pod("A", start=start, seconds=30, outcome=FAILED, job=f"Job/train-{1000 + job}"))
    worst = ranked(timed=pods).devices[0]
    assert (worst.device, worst.failed, worst.suspect) == ("A", 30, True)
    assert "Set aside: 25 runs that retried a failure" in worst.evidence


@pytest.mark.parametrize(("failures", "waves", "seconds"), [(3, 3, 2), (200, 2, 600)], ids=["small", "large"])
def test_a_dead_card_that_takes_pod_after_pod_of_a_sweep_is_found(failures, waves, seconds):
    pods = [pod("A", start=3 * number, seconds=1, outcome=FAILED, job="Job/sweep") for number in range(failures)]
    for wave in range(waves):
        pods += [pod(card, start=wave * (seconds + 1), seconds=seconds, job="Job/sweep") for card in "BC"]
    rows = suspects.rank(sort_trials(pods)).devices
    assert [(row.device, row.verdict) for row in rows] == [("A", "yes"), ("B", "no"), ("C", "no")]


@pytest.mark.parametrize(("peer_outcome", "delay"), [(FAILED, 10 * MINUTE), ("Deleted", 20)])
def test_a_gangs_pods_are_one_run_however_the_peers_end(peer_outcome, delay):
    pods = []
    for number in range(12):
        gang = {"start": number * DAY + HOUR, "job": f"Job/train-{1000 + number}"}
        pods.append(pod("A", outcome=FAILED, **gang))
        pods.append(pod("S7", node="node-4", seconds=10 * MINUTE + delay, outcome=peer_outcome, **gang))
        healthy_gang = {"start": number * DAY + 3 * HOUR, "job": f"Job/train-{2000 + number}"}
        pods += [pod("S2", node="node-2", **healthy_gang), pod("S7", node="node-4", **healthy_gang)]
    ranking = ranked(timed=pods)
    assert [row.device for row in ranking.devices if row.verdict != "no"] == ["A"]
    assert "12 runs that also had node-1/A" in row_of("S7", ranking).evidence


def test_cards_that_never_ran_apart_are_named_together_and_neither_is_blamed():
    first, second, *_ = ranked(runs(10, "A", "B", outcome=FAILED), runs(10, "A", "B")).devices
    assert [(row.device, row.verdict) for row in (first, second)] == [("A", "undecided"), ("B", "undecided")]
    assert "node-1/B" in first.evidence


def test_a_node_on_whose_every_card_pods_fail_is_the_suspect_and_its_cards_are_not():
    ranking = ranked(*(runs(6, card, outcome=FAILED, node="node-9") + runs(2, card, node="node-9") for card in "ABCD"))
    (node,) = [row for row in ranking.devices if row.verdict != "no"]
    assert (node.scope, node.node, node.device, node.holds, node.failed) == ("node", "node-9", "", 32, 24)
    assert "8 runs that also had the node node-9" in row_of("A", ranking).evidence


def test_a_node_whose_pods_take_all_of_its_cards_is_named_in_their_place():
    bad, sound = runs(12, "A", "B", "C", outcome=FAILED, node="node-9"), runs(36, "A", "B", "C", node="node-8")
    assert flagged(bad, sound) == [("node-9", "")]


def test_two_bad_cards_do_not_make_their_node_a_suspect():
    bad = [runs(14, card, outcome=FAILED, node="node-9") for card in "AB"]
    sound = [runs(12, card, node="node-9") for card in "CD"]
    assert sorted(flagged(*bad, *sound)) == [("node-9", "A"), ("node-9", "B")]


def test_a_card_that_has_nothing_to_be_compared_with_is_no_suspect():
    alone = [
        pod("A", start=day * DAY, outcome=FAILED, job=f"Job/{name}") for day, name in enumerate("abcdefghijklmnop")
    ]
    (row,) = suspects.rank(sort_trials(alone)).devices
    assert (row.suspect, row.evidence) == (False, "16 of 16 runs failed, from 16 jobs; nothing ran without it.")


def test_an_id_on_two_nodes_is_two_cards_unless_it_is_a_uuid():
    assert flagged(runs(8, "A", outcome=FAILED, node="node-2"), runs(40, "A")) == [("node-2", "A")]
    moved = ranked(runs(4, UUID, outcome=FAILED, node="node-2"), runs(4, UUID, outcome=FAILED)).devices[0]
    assert (moved.device, moved.failed, moved.suspect) == (UUID, 8, True)


def test_a_new_card_does_not_inherit_the_record_of_the_one_that_had_its_id():
    old, new = (stored_card("A", serial=serial) for serial in ("old", "new"))
    rows = ranked(runs(8, old, outcome=FAILED) + runs(8, new)).devices
    assert [(row.serial, row.suspect, row.gone) for row in rows if row.device == "A"] == [
        ("old", True, True),
        ("new", False, False),
    ]


def test_a_gpu_answers_for_its_mig_devices():
    slices = [runs(2, stored_card(f"MIG-{number}", parent=UUID), outcome=FAILED) for number in range(4)]
    assert flagged([trial for pods in slices for trial in pods]) == [("node-1", UUID)]


def test_a_card_that_has_just_gone_bad_is_not_saved_by_its_past():
    worst = ranked(runs(60, "A") + runs(12, "A", outcome=FAILED)).devices[0]
    assert (worst.device, worst.suspect) == ("A", True)
    assert worst.evidence.startswith("12 of its last 12 runs failed")


def replicas(restarts_on_a, restarts_elsewhere):
    """Each pair of counts is one rollout, with a pod on A and on three other cards. The last rollout still runs."""
    pods = []
    for number, (on_a, elsewhere) in enumerate(zip(restarts_on_a, restarts_elsewhere, strict=True)):
        outcome = "Deleted" if number < len(restarts_on_a) - 1 else None
        rollout = {"start": number * DAY, "seconds": DAY, "job": f"ReplicaSet/web-5d8f7c{number}", "outcome": outcome}
        pods.append(pod("A", restarts=on_a, **rollout))
        pods += [pod(f"S{card}", node=f"node-{1 + card // 2}", restarts=elsewhere, **rollout) for card in (2, 4, 6)]
    return pods


@pytest.mark.parametrize(
    ("restarts_on_a", "restarts_elsewhere", "expected"),
    [
        pytest.param((0, 9, 14, 6), (0, 0, 1, 0), [("node-1", "A")], id="three pods, of which one still runs"),
        pytest.param((0, 0, 140, 60), (0, 0, 0, 0), [], id="only two pods"),
        pytest.param((12, 9, 14, 11), (8, 10, 9, 12), [], id="every replica restarts"),
        pytest.param((1, 1, 1, 1), (0, 0, 0, 0), [], id="single restarts"),
    ],
)
def test_pods_that_restart_in_place_are_compared_with_their_siblings(restarts_on_a, restarts_elsewhere, expected):
    assert flagged(timed=replicas(restarts_on_a, restarts_elsewhere)) == expected


def logged(*offsets, cause=ErrorCause.HARDWARE, device="A"):
    """Returns a successful pod on A and B for each offset, with an Xid at that time."""
    pods = []
    for offset in offsets:
        error = DeviceError(device=device, code="Xid 48", cause=cause, time=datetime.fromtimestamp(START + offset, UTC))
        pods.append(pod("A", "B", start=offset, seconds=30, errors=select_hardware_errors([error])))
    return pods


def test_repeated_hardware_errors_make_a_suspect_although_no_job_failed():
    ranking = ranked(runs(50, "A"), timed=logged(0, 3 * DAY))
    (worst,) = [row for row in ranking.devices if row.verdict != "no"]
    assert (worst.device, worst.failed, worst.hardware_errors) == ("A", 0, 2)
    assert worst.evidence.startswith("It logged hardware errors (Xid 48) on 2 occasions, last at 2026-03-04T00:00:00Z.")


@pytest.mark.parametrize(
    "pods",
    [
        pytest.param(logged(0, MINUTE, 30 * MINUTE), id="one burst"),
        pytest.param(logged(0, 200 * DAY), id="months apart"),
        pytest.param(logged(0, DAY, 2 * DAY, cause=ErrorCause.APPLICATION), id="an application's"),
        pytest.param(logged(0, DAY, 2 * DAY, cause=ErrorCause.UNKNOWN), id="of unknown cause"),
        pytest.param(logged(0) + logged(DAY, device="B"), id="on two cards"),
    ],
)
def test_which_errors_make_no_suspect(pods):
    assert flagged(timed=pods) == []


def test_only_the_latest_holds_are_read_and_the_ranking_says_so():
    assert ranked().cut_at is None
    ranking = ranked(most=100)
    assert sum(row.holds for row in ranking.devices) == 100
    assert ranking.cut_at.timestamp() == START + 2 * HOUR * 59 + 10 * MINUTE


@pytest.mark.parametrize("shape", SHAPES)
def test_the_bad_card_is_found_in_a_simulated_fleet_of_every_shape(shape):
    assert shares(SHAPES[shape], [1])[0].met


def test_a_plain_failure_rate_is_not_as_good():
    assert not shares(Shape(), range(1, 3))[1].met


@pytest.mark.parametrize(
    ("habits", "days"),
    [
        pytest.param(Habits("bare pods"), (2, 4), id="healthy bare pods"),
        pytest.param(Habits(gang_share=0.5, fault="card"), (10,), id="gangs"),
        pytest.param(Habits(fault="node"), (5,), id="a bad node"),
        pytest.param(Habits("deployments", fault="card"), (30,), id="Deployments"),
    ],
)
def test_a_fleet_with_realistic_habits_is_judged_rightly(habits, days):
    assert is_judged_rightly(habits, seed=2, days=days)
