"""`why` on saved files."""

import json
import shlex

import pytest

from devledger.api.model import format_time
from tests.support.commands import run
from tests.unit.history.builders import held, hour

CRASHED = {"outcome": "Failed: Error, exit code 1", "endedBy": "Workload", "failed": True, "exitCode": 1}
XID = {"errors": [{"device": "SIM-1", "code": "Xid 48", "cause": "Hardware", "time": hour(1)}]}
HOLDS = [
    held("SIM-1", pod="train-0", owner="Job/train", **CRASHED, **XID),
    held("SIM-2", pod="train-0", podUID="second", owner="Job/train", start=24, end=25),
    held("SIM-3", pod="web-1", owner="ReplicaSet/web-5d4f8c7b9"),
    held("SIM-4", pod="web"),
    held("SIM-5", pod="eval-0", owner="Job/eval", **CRASHED),
    held("SIM-6", pod="eval-1", owner="Job/eval", namespace="team-b"),
]


def history(node, holds, start=-1):
    fields = {"holds": [hold.to_json() for hold in holds], "completeSince": format_time(hour(start))}
    return {"kind": "DeviceHistory", "metadata": {"name": node}, **fields}


@pytest.fixture
def why(tmp_path):
    def ask(*arguments, objects=None):
        file = tmp_path / "saved.json"
        file.write_text(json.dumps({"kind": "List", "items": objects or [history("node-1", HOLDS)]}))
        return run("why", *arguments, "--histories", file)

    return ask


def read_json(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("arguments", "name", "verdict"),
    [
        ("train", "Job/train", "NoFailure"),
        ("job/train --until 2026-03-02", "Job/train", "Hardware"),
        ("train-0", "Pod/train-0", "NoFailure"),
        ("uid-train-0", "Pod/train-0", "Hardware"),
        ("deploy/web", "Deployment/web", "NoFailure"),
        ("po/web", "Pod/web", "NoFailure"),
        ("eval -n team-a", "Job/eval", "Unknown"),
        ("eval -n team-b", "Job/eval", "NoFailure"),
    ],
)
def test_a_name_stands_for_its_latest_run(why, arguments, name, verdict):
    diagnosis = read_json(why(*arguments.split(), "-o", "json"))
    assert (diagnosis["name"], diagnosis["verdict"]) == (name, verdict)


@pytest.mark.parametrize("name", ["Job/train", "train-0"])
def test_the_suggested_commands_read_the_same_files_and_reach_the_earlier_failure(why, name):
    listing, earlier = read_json(why(name, "-o", "json"))["nextSteps"]
    assert "SIM-2" in run(*shlex.split(listing["command"])[1:]).stdout
    diagnosis = read_json(run(*shlex.split(earlier["command"])[1:], "-o", "json"))
    assert (diagnosis["verdict"], diagnosis["devices"]) == ("Hardware", ["SIM-1"])
    assert diagnosis["firstFailure"]["podUID"] == "uid-train-0"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["eval"], 2, "ran in team-a, team-b; choose a namespace with -n"),
        (["web"], 2, "may be Deployment/web or Pod/web"),
        ([" "], 2, "NAME"),
        (["Job/"], 2, "NAME"),
        (["train", "--until", "soon"], 2, "--until"),
        (["trian"], 1, 'no pod or owner "trian"'),
        (["train", "--until", "2020-01"], 1, 'no pod or owner "train"'),
    ],
)
def test_a_name_that_stands_for_nothing_or_several_things_is_refused(why, arguments, status, words):
    done = why(*arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert words in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "history_start", "verdict"),
    [("Job/train", 24.5, "Unknown"), ("Job/train", 20, "NoFailure"), ("train-0", 24.5, "NoFailure")],
)
def test_a_gap_matters_only_if_it_could_hide_a_pod_of_the_run(why, name, history_start, verdict):
    objects = [history("node-1", HOLDS), history("node-2", [], start=history_start)]
    diagnosis = read_json(why(name, "-o", "json", objects=objects))
    assert (diagnosis["verdict"], "incomplete" in diagnosis) == (verdict, verdict == "Unknown")


def test_the_failures_of_other_namespaces_make_its_card_a_suspect(why):
    holds = [held("SIM-0", pod="mine", start=100, end=101, **CRASHED)]
    for number in range(80):
        card = f"SIM-{number % 4}"
        ending = CRASHED if card == "SIM-0" else {}
        holds.append(
            held(card, pod=f"p{number}", namespace=f"team-{number % 7}", start=number, end=number + 1, **ending)
        )
    done = why("mine", "-n", "team-a", objects=[history("node-1", holds)])
    assert done.stdout.startswith("Pod/mine in team-a: Hardware\n")
    assert "devledger cordon node-1/SIM-0" in done.stdout


def test_text_from_a_device_cannot_act_on_the_terminal(why):
    changes = [{"device": "SIM-1", "time": hour(1), "health": "Unhealthy", "message": "hot\x1b[2J\nfake"}]
    done = why("train", objects=[history("node-1", [held("SIM-1", healthChanges=changes, **CRASHED)])])
    assert r"hot\x1b[2J\nfake" in done.stdout


@pytest.mark.parametrize(("name", "is_complete"), [("uid-train-0", True), ("serving", False)])
def test_a_pod_that_still_ran_when_the_file_was_saved_leaves_only_its_own_answer_incomplete(why, name, is_complete):
    status = {"assignments": [held("SIM-7", pod="serving", start=30, end=None).to_json()]}
    inventory = {"kind": "DeviceInventory", "metadata": {"name": "node-1"}, "status": status}
    done = why(name, objects=[history("node-1", HOLDS), inventory])
    assert ("Nothing after" not in done.stderr) == is_complete


def test_a_description_is_suggested_from_the_same_files_and_a_cordon_in_the_cluster(why):
    cordon, description, _ = read_json(why("uid-train-0", "-o", "json"))["nextSteps"]
    assert cordon["command"] == "devledger cordon node-1/SIM-1 --reason 'Xid 48'"
    assert "Xid 48" in run(*shlex.split(description["command"])[1:]).stdout
