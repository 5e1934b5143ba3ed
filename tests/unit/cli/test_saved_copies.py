"""`--histories` with several copies of a node, in several files or in one."""

import itertools
import json
import resource
import subprocess
import sys

import pytest
import yaml

from benchmarks.scenarios import input_files
from devledger.api import limits
from devledger.api.model import format_time
from devledger.api.status import InventoryStatus
from devledger.controller.inventories.plan import end_holds_of_lost_node
from tests.support.commands import run
from tests.unit.cli.test_past import history, inventory, lease
from tests.unit.history.builders import held, hour

RUNNING = held("SIM-1", start=1, end=None)
(LOST,) = end_holds_of_lost_node(InventoryStatus(assignments=[RUNNING]), hour(3))
BEFORE = held("SIM-2", pod="before", start=0, end=2)
AFTER = held("SIM-2", pod="after", start=40, end=41)


def node(holds, *, version, ready="True", since=0, name="node-1"):
    saved = inventory(name, holds)
    saved["metadata"]["resourceVersion"] = str(version)
    reason = "Reporting" if ready == "True" else "AgentNotReporting"
    condition = {"type": "Ready", "status": ready, "reason": reason, "lastTransitionTime": format_time(hour(since))}
    saved["status"]["conditions"] = [condition]
    return saved


EARLY = [history("node-1", [BEFORE]), node([RUNNING], version=9)]
SILENT = [history("node-1", [BEFORE, LOST]), node([RUNNING], version=10, ready="Unknown", since=3.1)]
LAST_SEEN = ("Unknown", format_time(hour(2)), True)
NODE_LOST = ("NodeLost", format_time(hour(3)), True)


def ended_when_saved(saved_at_hour):
    return "Unknown", format_time(hour(saved_at_hour)), True


def as_list(objects):
    return json.dumps({"items": objects, "kind": "List"})


def find_end_of_pod(*arguments, stdin=""):
    done = run("history", "--pod", "train", "-o", "json", *arguments, stdin=stdin)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)
    return row.get("outcome"), row.get("endedAt"), row.get("endEstimated", False)


CASES = {
    "lost, and the node is deleted": ([EARLY, [history("node-1", [BEFORE, LOST])]], NODE_LOST),
    "lost, and the node is silent": ([EARLY, SILENT], NODE_LOST),
    "lost, and the node is back without it": (
        [EARLY, [history("node-1", [BEFORE, LOST]), node([], version=11, since=5)]],
        NODE_LOST,
    ),
    "lost, and back with its node": (
        [EARLY, SILENT, [history("node-1", [BEFORE]), node([RUNNING], version=11, since=5)]],
        ended_when_saved(5),
    ),
    "ended": (
        [EARLY, [history("node-1", [held("SIM-1", start=1, end=7)]), node([], version=10)]],
        ("Succeeded", format_time(hour(7)), False),
    ),
    "in no later copy": ([EARLY, [history("node-1", [AFTER], start=30), node([], version=10)]], LAST_SEEN),
    "in no copy after etcd was restored": ([EARLY, [history("node-1", [AFTER]), node([], version=3)]], LAST_SEEN),
    "only the history was saved again": ([EARLY, [history("node-1", [AFTER], start=30)]], LAST_SEEN),
    "only the inventory was saved again": ([EARLY, [node([], version=10)]], LAST_SEEN),
    "its node is in no later copy": (
        [[history("node-2", []), *EARLY], [history("node-2", [AFTER]), node([], version=10, name="node-2")]],
        LAST_SEEN,
    ),
    "in the later copy too": ([EARLY, [history("node-1", [AFTER]), node([RUNNING], version=10)]], ended_when_saved(41)),
    "a file for each node": (
        [EARLY, [history("node-2", [AFTER]), node([], version=10, name="node-2")]],
        ended_when_saved(41),
    ),
    "a single file": ([EARLY], LAST_SEEN),
    "a Lease dates the file": ([[*EARLY, lease(50)]], ended_when_saved(50)),
    "its node was silent when the file was saved": ([[history("node-1", [AFTER]), SILENT[1]]], ended_when_saved(3.1)),
    "a file for each kind": ([[history("node-1", [AFTER])], [node([RUNNING], version=9)]], ended_when_saved(41)),
}


@pytest.mark.parametrize(("copies", "end"), CASES.values(), ids=CASES)
def test_the_later_fact_wins_in_any_order(tmp_path, copies, end):
    for ordered in itertools.permutations(copies):
        flags = []
        for number, objects in enumerate(ordered):
            (file := tmp_path / f"{number}.json").write_text(as_list(objects))
            flags += ["--histories", file]
        assert find_end_of_pod(*flags) == end
        assert find_end_of_pod("--histories", "-", stdin="\n".join(map(as_list, ordered))) == end


@pytest.mark.parametrize(
    ("until", "bill"),
    [
        ("2026-12", (49, 49, ["HistoryShort"])),
        ("2026-03-04", (49, 49, ["HistoryShort"])),
        ("2026-03-02", (23, None, None)),
    ],
)
def test_a_running_hold_is_billed_until_the_file_was_saved_and_is_exact_before_that(until, bill):
    flags = "--pod", "train", "--since", "2026-03", "--until", until, "--histories", "-", "-o", "json"
    (row,) = json.loads(run("usage", *flags, stdin=as_list([*EARLY, lease(50)])).stdout)
    assert (row["deviceHours"], row.get("estimatedHours"), row.get("incomplete")) == bill


def test_copies_that_were_joined_into_one_list_are_told_apart():
    later = [history("node-1", [AFTER], start=30), node([], version=10)]
    for objects in (EARLY + later, later + EARLY):
        assert find_end_of_pod("--histories", "-", stdin=as_list(objects)) == LAST_SEEN


def test_a_pattern_names_several_files_and_the_limit_applies_to_each(tmp_path, monkeypatch):
    for day in range(30):
        hold = held("SIM-1", pod=f"pod-{day}", start=24 * day, end=24 * day + 1)
        (tmp_path / f"day-{day:02}.json").write_text(as_list([history("node-1", [hold])]))
    monkeypatch.setattr(limits, "DUMP_FILE_BYTES", 1000)
    monkeypatch.chdir(tmp_path)
    done = run("usage", "--histories", "day-*.json", "-o", "json")
    assert [row["deviceHours"] for row in json.loads(done.stdout)] == [30]
    assert "From day-00.json and 29 more files, with no running holds." in done.stderr

    (tmp_path / "day-07.json").write_text(" " * 1001)
    assert "day-07.json: larger than the limit" in run("usage", "--histories", "day-*.json").stderr
    assert "week-*: No such file" in run("usage", "--histories", "week-*").stderr


def test_holds_that_were_packed_are_listed_in_every_format():
    holds = [held("SIM-1", pod=f"pod-{number}", start=number, end=number + 1) for number in range(600)]
    saved = as_list([history("node-1", holds)])

    def list_holds(*flags):
        return run("history", "--histories", "-", *flags, stdin=saved).stdout

    rows = json.loads(list_holds("-o", "json"))
    assert [row["pod"] for row in rows] == [hold.pod for hold in reversed(holds)]
    assert list_holds("-o", "json", "--limit", "600") == json.dumps(rows, indent=2) + "\n"
    assert yaml.safe_load(list_holds("-o", "yaml", "--since", format_time(hour(597))))[0]["uses"] == rows[0]["uses"]
    assert len(list_holds("-o", "csv").splitlines()) == 601
    assert list_holds("-o", "json", "--pod", "none") == list_holds("-o", "yaml", "--pod", "none") == "[]\n"


def test_overlapping_copies_count_each_pod_once_with_its_corrected_end():
    card = {"id": "SIM-1", "hardwareID": "card-1"}
    holds = [held(card, pod=f"pod-{number}", start=2 * number, end=2 * number + 1) for number in range(10)]
    estimated = holds[4].replace(ended_at=hour(10), end_estimated=True)
    copies = [history("node-1", [*holds[:4], estimated, holds[5]]), history("node-1", holds[3:], start=6)]
    for ordered in itertools.permutations(copies):
        done = run("usage", "--since", "2026-03", "--histories", "-", "-o", "json", stdin=as_list(ordered))
        assert [(row["deviceHours"], row.get("incomplete")) for row in json.loads(done.stdout)] == [(10, None)]


def test_many_copies_of_a_busy_node_take_at_most_twice_their_size_and_100_mib(tmp_path):
    copies = (saved | {"metadata": {"name": "node-1"}} for saved in input_files.generate_histories())
    input_files.write_dump(tmp_path / "dump", copies, 6, "json")
    cost = input_files.run_command(["history", "--histories", "dump", "-o", "json"], tmp_path)
    assert cost.peak_mib <= 2 * 6 + 100


@pytest.mark.parametrize(
    ("command", "generate"),
    [("suspects", input_files.generate_histories), ("idle", input_files.generate_inventories)],
)
def test_a_question_about_a_whole_fleet_takes_at_most_twice_the_file_and_100_mib(tmp_path, command, generate):
    input_files.write_dump(tmp_path / "dump", generate(), 14, "json")
    cost = input_files.run_command([command, "--histories", "dump"], tmp_path)
    assert cost.peak_mib <= 2 * 14 + 100


def test_running_out_of_memory_is_one_line(tmp_path):
    (file := tmp_path / "dump").write_text('{"holds": [' + f"[{'{},' * 1000}0]," * 5000 + "0]}")

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (120 * 2**20, 120 * 2**20))

    command = [sys.executable, "-m", "devledger", "usage", "--histories", file]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_memory)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("devledger: out of memory")
