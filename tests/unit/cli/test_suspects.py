"""What `suspects` prints about a bad node."""

import csv
import io
import json

from tests.support.commands import run
from tests.support.suspects import build_fleet_with_bad_node


def ask(*arguments):
    saved = json.dumps({"kind": "List", "items": build_fleet_with_bad_node()})
    done = run("suspects", *arguments, "--histories", "-", stdin=saved)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_bad_node_has_one_row_and_advice_that_names_no_device():
    table = ask()
    assert table.splitlines()[1].split() == ["node-2", "(whole", "node)", "24", "24", "yes"]
    assert "The node node-2: 24 of 24 runs failed" in table
    assert "run `kubectl cordon node-2`" in table

    worst = next(csv.DictReader(io.StringIO(ask("-o", "csv"))))
    assert (worst["NODE"], worst["DEVICE"], worst["SCOPE"]) == ("node-2", "", "node")


def test_a_question_about_a_device_also_tells_of_its_bad_node():
    rows = json.loads(ask("--device", "node-2/SIM-1", "-o", "json"))
    assert [(row["scope"], row["device"], row["suspect"]) for row in rows] == [
        ("node", "", True),
        ("device", "SIM-1", False),
    ]
    assert [row["scope"] for row in json.loads(ask("--device", "node-1/SIM-1", "-o", "json"))] == ["device"]
