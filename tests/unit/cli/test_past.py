"""`history`, `usage` and `suspects` on saved files."""

import csv
import io
import json

import pytest
import yaml

from devledger.api.model import format_time
from tests.support.commands import run
from tests.unit.history.builders import GPU, held, hour
from tools.manifests import ROOT

RELEASED = ROOT / "tests/upgrade/released/31d9ff5"
HOLDS = [
    held({"id": "SIM-1", "serial": "1654", "model": "A100"}, pod="web-1", owner="ReplicaSet/web-5d4f8c7b9", end=4),
    held("SIM-2", "SIM-10", pod="train", owner="Job/train", start=2, end=3, outcome="Failed", labels={"app": "llm"}),
    held({"id": "MIG-0", "parent": "SIM-2"}, pod="small", namespace="team-b", start=5, end=6, outcome="Deleted"),
]


def history(node, holds, start=-1):
    fields = {"holds": [hold.to_json() for hold in holds], "completeSince": format_time(hour(start))}
    return {"kind": "DeviceHistory", "metadata": {"name": node}, "copiedLabels": ["app"], **fields}


def inventory(node, holds):
    status = {"assignments": [hold.to_json() for hold in holds]}
    return {"kind": "DeviceInventory", "metadata": {"name": node}, "status": status}


def lease(renewed_at_hour):
    renewed_at = format_time(hour(renewed_at_hour)).replace("Z", ".123456Z")
    return {"kind": "Lease", "metadata": {"name": "agent-node-1"}, "spec": {"renewTime": renewed_at}}


FLEET = [history("node-1", HOLDS), history("node-2", [held("SIM-1", pod="other", start=1, end=2)])]


def ask(*arguments, objects=FLEET):
    return run(*arguments, "--histories", "-", stdin=json.dumps({"kind": "List", "items": objects}))


def rows(*arguments, **options):
    done = ask(*arguments, "-o", "json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("flags", "pods"),
    [
        ("", "small train other web-1"),
        ("--device SIM-1", "other web-1"),
        ("--device node-2/SIM-1", "other"),
        ("--device 1654", "web-1"),
        ("--device SIM-2", "small train"),
        ("--device mig", "small"),
        ("--device SIM-1 --since 2026-03-01T05:00", ""),
        ("--node node-2", "other"),
        ("--model A100", "web-1"),
        ("--model *a1*", "web-1"),
        ("-n team-b --model A100", ""),
        (f"--resource {GPU} -n team-b", "small"),
        ("--pod uid-train", "train"),
        ("--owner Job/train", "train"),
        ("--owner deploy/web", "web-1"),
        ("-l app=llm", "train"),
        ("--failed", "train"),
        ("--since 2026-03-01T03:30 --until 2026-03-01T05:00", "web-1"),
        ("--limit 2", "small train"),
    ],
)
def test_each_flag_narrows_the_history(flags, pods):
    assert [row["pod"] for row in rows("history", *flags.split())] == pods.split()


def test_running_holds_count_and_none_counts_twice():
    running = held("SIM-3", pod="now", start=7, end=None)
    objects = [history("node-1", HOLDS), inventory("node-1", [HOLDS[1], running]), lease(10)]
    assert [row["pod"] for row in rows("history", objects=objects)] == ["now", "small", "train", "web-1"]
    period = "--since", "2026-03-01T02:30", "--until", "2026-03-01T09:00"
    assert rows("usage", *period, objects=objects)[0] == {
        "key": "team-a",
        "keys": {"namespace": "team-a", "resource": GPU},
        "deviceHours": 1.5 + 2 * 0.5 + 2,
        "since": "2026-03-01T02:30:00Z",
        "until": "2026-03-01T09:00:00Z",
    }


def test_a_bill_shows_its_period_and_its_doubts_and_runs_no_formula():
    holds = [held({"id": "A", "model": '=HYPERLINK("x"),1'}, endEstimated=True)]
    flags = "--by", "model", "--since", "2026-02", "--until", "2026-04", "-o", "csv"
    (row,) = csv.DictReader(io.StringIO(ask("usage", *flags, objects=[history("node-1", holds)]).stdout))
    assert row == {
        "MODEL": '\'=HYPERLINK("x"),1',
        "DEVICE_HOURS": "1.000000",
        "ESTIMATED_HOURS": "1.000000",
        "SINCE": "2026-02-01T00:00:00Z",
        "UNTIL": "2026-04-01T00:00:00Z",
        "COMPLETE_SINCE": "2026-02-28T23:00:00Z",
        "INCOMPLETE": "HistoryShort",
        "IDLE_HOURS": "",
        "MEASURED_HOURS": "",
    }


def test_the_history_shows_what_a_hold_used_and_leaves_out_what_was_not_measured():
    busy = {"device": "A", "activeSeconds": 3600, "idleSeconds": 0, "peakMemoryMiB": 900, "energyWh": 310.5}
    holds = [held("A", "B", pod="half-metered", activity=[busy, {"device": "B", "activeSeconds": 60}])]
    holds += [held("A", pod="busy", start=1, end=2, activity=[busy]), held("A", pod="unmeasured", start=2, end=3)]
    objects = [history("node-1", holds)]

    keys = "activeSeconds", "idleSeconds", "peakMemoryMiB", "energyWh"
    figures = [[row.get(key) for key in keys] for row in rows("history", objects=objects)]
    assert figures == [[None] * 4, [3600, 0, 900, 310.5], [3660, 0, 900, None]]
    header, unmeasured, measured, _ = ask("history", "-o", "wide", objects=objects).stdout.splitlines()
    assert header.split()[-4:] == ["ACTIVE_SECONDS", "IDLE_SECONDS", "PEAK_MEMORY_MIB", "ENERGY_WH"]
    assert (unmeasured.split()[-4:], measured.split()[-4:]) == (["<none>"] * 4, ["3600", "0", "900", "310.5"])


@pytest.mark.parametrize("command", ["history", "usage", "suspects"])
def test_an_answer_says_from_when_it_is_whole(command):
    assert "The history of node-1 is complete from 2026-02-28T23:00:00Z" in ask(command, "--since", "2026-02").stderr
    assert rows(command)[0]["completeSince"] == "2026-02-28T23:00:00Z"
    assert "warning" not in ask(command, "--since", "2026-03").stderr


def test_copies_of_a_history_add_up_and_a_hole_between_them_is_told():
    copies = [history("node-1", HOLDS[:2]), history("node-1", HOLDS[1:], start=2), history("node-1", [], start=9)]
    done = ask("history", "--since", "2026-03", objects=copies)
    assert len(done.stdout.splitlines()) == 1 + len(HOLDS)
    (warning,) = (line for line in done.stderr.splitlines() if line.startswith("warning"))
    assert "complete from 2026-03-01T09:00:00Z. Pods that ended between 2026-03-01T06:00:00Z and then" in warning


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("usage --by label:team", 'No hold has the label "team"'),
        ("history --owner Workflow/etl", "ask for its Job or StatefulSet, or use -l"),
        ("history --limit 1", "There are more holds than the latest 1 shown"),
        ("history --device SIM-1", "The devices of some pods are not known, such as those of team-a/vague on node-3"),
    ],
)
def test_what_cannot_be_known_is_said(arguments, told):
    vague = history("node-3", [held({"id": "unknown", "unknown": True}, pod="vague")])
    assert told in ask(*arguments.split(), objects=[*FLEET, vague]).stderr


@pytest.mark.parametrize("command", ["history", "usage", "suspects"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--node node2", 'no node matches "node2"; these exist: node-2, node-1'),
        ("--node node2 --device SIM-1", 'no node matches "node2"; these exist: node-2, node-1'),
        ("--resource gpu", f'no resource matches "gpu"; these exist: {GPU}'),
        ("--model *H100* --node node-2", 'no model matches "*H100*"; these exist: A100'),
    ],
)
def test_a_name_that_does_not_exist_gets_those_that_do(command, flags, message):
    done = ask(command, *flags.split(), "-o", "json")
    assert (done.returncode, done.stdout, done.stderr.splitlines()[-1]) == (1, "", f"devledger: {message}")


def test_a_namespace_that_no_file_has_gets_those_that_do_and_its_empty_answer_since_it_may_exist():
    done = ask("usage", "-n", "teamb", "--since", "2026-03", "-o", "json")
    assert (done.returncode, done.stdout) == (0, "[]\n")
    assert 'no namespace with holds matches "teamb"; these exist: team-b, team-a' in done.stderr


def test_an_export_of_a_misspelt_namespace_is_pointed_out_but_not_in_the_file(tmp_path):
    done = ask("ui", "-n", "teamb", "--export", tmp_path / "page.html")
    assert "these exist: team-b, team-a" in done.stderr
    assert "team-b" not in (tmp_path / "page.html").read_text()


def test_a_label_that_was_added_during_the_period_marks_the_bill():
    holds = [held("SIM-1", pod="before", end=2), held("SIM-1", pod="after", start=3, end=4, labels={"unit": "a"})]
    added = {"copiedLabels": ["app", "unit"], "labelsAddedAfter": {"unit": format_time(hour(2))}}

    def list_marks(*flags):
        bill = rows("usage", "--since", "2026-03", *flags, objects=[history("node-1", holds) | added])
        return {(*row.get("incomplete", ()), row.get("completeSince")) for row in bill}

    marked = {("NotRecorded", format_time(hour(2)))}
    assert list_marks("--by", "model,label:unit") == list_marks("-l", "unit=a") == marked
    assert list_marks("--by", "label:app") == {(None,)}
    assert list_marks("--by", "label:unit", "--since", "2026-03-01T02:00") == {(None,)}


def test_the_released_versions_histories_answer_and_say_what_they_lack():
    saved = json.loads((RELEASED / "devicehistories.json").read_text())["items"]
    (failed,) = rows("history", "--failed", objects=saved)
    assert (failed["devices"], failed["exitCode"], failed["incomplete"]) == (
        ["SIM-3"],
        3,
        ["HistoryShort", "NotRecorded"],
    )
    seconds = {row["key"]: round(row["deviceHours"] * 3600) for row in rows("usage", "--by", "device", objects=saved)}
    assert seconds == {"node-1/SIM-0": 9, "node-2/SIM-0": 8, "node-1/sim7": 1}
    assert [(row["holds"], row["suspect"]) for row in rows("suspects", objects=saved)] == [(1, False)] * 5
    assert "those have no labels" in ask("usage", "--by", "label:app", objects=saved).stderr
    assert "those may have no owner" in ask("history", "--owner", "Job/train", objects=saved).stderr


def test_a_file_as_windows_saves_it_reads_the_same(tmp_path):
    (file := tmp_path / "saved.yaml").write_text(yaml.safe_dump_all(FLEET), encoding="utf-16", newline="\r\n")
    assert json.loads(run("history", "--histories", file, "-o", "json").stdout) == rows("history")


@pytest.mark.parametrize(
    ("arguments", "objects", "status", "message"),
    [
        ("usage --by colour", FLEET, 2, '--by: "colour" is not namespace, device'),
        ("usage --by label:", FLEET, 2, '--by: "" is not the key of a label'),
        ("history --until soon", FLEET, 2, '--until: "soon" is not a duration'),
        ("usage --since 1h --until 2h", FLEET, 2, "is not before --until"),
        ("history --pod=", FLEET, 2, "--pod: is empty"),
        ("history --device SIM-99", FLEET, 1, 'no device matches "SIM-99"'),
        ("history", [{"kind": "Pod"}], 2, "standard input: object 1: is no DeviceHistory"),
        ("history", [inventory("node-1", [])], 2, "standard input: has no DeviceHistory"),
        ("suspects", [FLEET[0] | {"holds": [{}]}], 2, "object 1: holds[0].namespace: is required"),
    ],
)
def test_bad_input_gets_one_clear_line(arguments, objects, status, message):
    done = ask(*arguments.split(), objects=objects)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
