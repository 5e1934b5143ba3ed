"""`devledger usage` as an invoice: its period, its groupings, its prices and its total."""

import csv
import io
import json
import zoneinfo
from datetime import timedelta

import pytest

from devledger.api.model import now
from tests.support.commands import run
from tests.unit.cli.test_past import ask, history, inventory, lease, rows
from tests.unit.history.builders import GPU, held, hour

H100 = {"id": "GPU-0", "model": "NVIDIA H100 80GB"}
MIG = {"id": "MIG-0", "model": "NVIDIA H100 80GB MIG 1g.10gb"}
STICK = {"id": "usb-1", "model": "Zigbee stick"}
USB = "example.com/usb"
PRICES = """\
currency: USD
prices:
  - {select: "model=*H100*MIG 1g*", perHour: 0.10}
  - {select: "model=*H100*", perHour: 2.49}
"""
GPU_HOLDS = [
    held(H100, pod="llm", start=0, end=10, labels={"team": "nlp"}),
    held(MIG, pod="notebook", start=0, end=3, labels={"team": "nlp"}),
    held(H100, pod="detect", namespace="team-b", start=10, end=10.5, labels={"team": "vision"}),
]
RADIO = held(STICK, pod="radio", resource=USB, start=0, end=2, labels={"team": "nlp"})


def fleet(*holds):
    return [history("node-1", holds, start=-1000) | {"copiedLabels": ["team"]}]


@pytest.fixture
def bill(tmp_path, monkeypatch):
    """Runs `usage` for March with a price file."""
    monkeypatch.chdir(tmp_path)

    def run_usage(*flags, prices=PRICES, holds=GPU_HOLDS):
        (tmp_path / "prices.yaml").write_text(prices)
        march = "--since", "2026-03", "--until", "2026-04"
        return ask("usage", *march, "--prices", "prices.yaml", *flags, objects=fleet(*holds))

    return run_usage


def test_one_command_makes_the_months_invoice(bill):
    done = bill("--timezone", "Europe/Berlin", "--by", "label:team,model", "-o", "csv")
    period = "2026-02-28T23:00:00Z,2026-03-31T22:00:00Z"
    assert done.stdout.splitlines() == [
        "LABEL:TEAM,MODEL,DEVICE_HOURS,ESTIMATED_HOURS,COST,CURRENCY,SINCE,UNTIL,COMPLETE_SINCE,INCOMPLETE,"
        "IDLE_HOURS,MEASURED_HOURS",
        f"nlp,NVIDIA H100 80GB,10.000000,0.000000,24.90,USD,{period},,,,",
        f"nlp,NVIDIA H100 80GB MIG 1g.10gb,3.000000,0.000000,0.30,USD,{period},,,,",
        f"vision,NVIDIA H100 80GB,0.500000,0.000000,1.25,USD,{period},,,,",
    ]
    assert "warning" not in done.stderr


def test_a_row_of_several_models_has_the_sum_of_their_costs(bill):
    first, _ = json.loads(bill("--by", "label:team", "-o", "json").stdout)
    assert first == {
        "key": "nlp",
        "keys": {"label:team": "nlp"},
        "deviceHours": 13,
        "cost": "25.20",
        "currency": "USD",
        "since": "2026-03-01T00:00:00Z",
        "until": "2026-04-01T00:00:00Z",
    }


def test_the_tables_total_is_the_sum_of_the_rows_as_they_are_shown(bill):
    holds = [held(MIG, pod=f"p{n}", namespace=f"team-{n}", start=n, end=n + 1 / 3) for n in range(3)]
    *shown, total = (line.split() for line in bill("--by", "namespace", holds=holds).stdout.splitlines()[1:])
    assert [row[1:] for row in shown] == [["0.333", "0.03", "USD"]] * 3
    assert total == ["TOTAL", "0.999", "0.09", "USD"]


@pytest.mark.parametrize(
    ("per_hour", "decimals", "cost"),
    [
        ("0.10", 9, "0.300000000"),
        ("0.335", 2, "1.01"),
        ("0.415", 2, "1.25"),
        ("'0.415'", 2, "1.25"),
        ("010", 0, "30"),  # YAML would read this as the octal number 8.
        ("1e-3", 3, "0.003"),
        ("0", 2, "0.00"),
        ("123456789012.123456789", 9, "370370367036.370370367"),
    ],
)
def test_a_price_is_the_decimal_that_was_written(bill, per_hour, decimals, cost):
    prices = f"currency: EUR\ndecimals: {decimals}\nprices:\n- perHour: {per_hour}\n"
    (row,) = json.loads(bill("--pod", "notebook", "-o", "json", prices=prices).stdout)
    assert row["cost"] == cost


def test_idle_hours_come_with_the_hours_that_were_measured_and_are_absent_without_any(bill):
    used = {"device": "GPU-0", "idleSeconds": 4 * 3600, "activeSeconds": 6 * 3600}
    holds = [held(H100, pod="llm", end=10, labels={"team": "nlp"}, activity=[used]), *GPU_HOLDS[1:]]
    nlp, vision = json.loads(bill("--by", "label:team", "-o", "json", holds=holds).stdout)
    assert (nlp["deviceHours"], nlp["measuredHours"], nlp["idleHours"]) == (13, 10, 4)
    assert vision.keys().isdisjoint({"idleHours", "measuredHours"})

    done = bill("--by", "label:team", holds=holds)
    assert [line.split() for line in done.stdout.splitlines()] == [
        ["LABEL:TEAM", "DEVICE_HOURS", "COST", "CURRENCY", "IDLE_HOURS", "MEASURED_HOURS"],
        ["nlp", "13.000", "25.20", "USD", "4.000", "10.000"],
        ["vision", "0.500", "1.25", "USD", "<none>", "<none>"],
        ["TOTAL", "13.500", "26.45", "USD", "4.000", "10.000"],
    ]
    assert "IDLE_HOURS counts only within MEASURED_HOURS" in done.stderr


def test_a_missing_price_is_never_zero(bill):
    holds = [*GPU_HOLDS, RADIO]
    done = bill("--by", "label:team", "-o", "json", holds=holds)
    costs = [(row["key"], row.get("cost"), row.get("incomplete")) for row in json.loads(done.stdout)]
    assert costs == [("nlp", None, ["Unpriced"]), ("vision", "1.25", None)]
    assert "warning: No price matches Zigbee stick" in done.stderr

    first, _ = csv.DictReader(io.StringIO(bill("--by", "label:team", "-o", "csv", holds=holds).stdout))
    assert (first["COST"], first["INCOMPLETE"]) == ("", "Unpriced")
    assert bill(holds=holds).stdout.splitlines()[-1].split() == ["TOTAL", "Unpriced", "USD"]


def test_a_device_gets_no_later_price_while_an_earlier_one_might_match(bill):
    done = bill("-o", "json", prices="{currency: USD, prices: [{select: memory>=80G, perHour: 3}, {perHour: 1}]}")
    assert [(row.get("cost"), row["incomplete"]) for row in json.loads(done.stdout)] == [(None, ["Unpriced"])] * 2
    assert "A device that no inventory lists can be priced only by" in done.stderr


def bill_listed_card(tmp_path, selector, *flags):
    """Bills a card that an inventory lists, and that was held for 10 of the 20 hours until the file was saved."""
    card = H100 | {"hardwareID": "GPU-0"}
    node = inventory("node-1", [])
    row = card | {"resource": GPU, "source": "nvml", "health": "Healthy", "attributes": {"memoryMiB": 81559}}
    node["status"] |= {"fingerprint": "f", "devices": [row]}
    prices = tmp_path / "prices.json"
    prices.write_text(json.dumps({"currency": "USD", "prices": [{"select": selector, "perHour": 3}, {"perHour": 1}]}))
    objects = [*fleet(held(card, start=0, end=10)), node, lease(20)]
    return ask("usage", "--since", "2026-03", "--prices", prices, "-o", "json", *flags, objects=objects)


@pytest.mark.parametrize(
    ("selector", "cost", "is_misspelt"),
    [("memory>=80G", "30.00", False), ("memory>=90G", "10.00", False), ("modle=*H100*", "10.00", True)],
)
def test_a_price_may_go_by_an_inventorys_facts_and_a_misspelt_one_is_pointed_out(tmp_path, selector, cost, is_misspelt):
    done = bill_listed_card(tmp_path, selector)
    assert [row["cost"] for row in json.loads(done.stdout)] == [cost]
    assert ("A price selects by modle, which no billed device has" in done.stderr) == is_misspelt


def test_unheld_hours_are_priced_and_end_when_the_file_was_saved(tmp_path):
    done = bill_listed_card(tmp_path, "model=*H100*", "--unheld")
    assert [(row.get("unheld"), row["cost"], row["incomplete"]) for row in json.loads(done.stdout)] == [
        (None, "30.00", ["PresenceUnknown"]),
        (True, "30.00", ["PresenceUnknown"]),
    ]
    assert "Unheld hours after 2026-03-01T20:00:00Z are missing" in done.stderr


@pytest.mark.parametrize(
    ("first", "second", "is_shadowed"),
    [
        ("model=*H100*", "model=*H100*MIG*", True),
        ("model=*H100*MIG*", "model=*H100*", False),
        ("", "model=A", True),
        ("model=A|B", "resource=x, model=a", True),
        ("model=A", "model=A|B", False),
        ("model=A?", "model=A*", False),
        ("model!=A*", "model!=AB", False),
    ],
)
def test_a_price_that_can_never_apply_is_pointed_out(bill, first, second, is_shadowed):
    prices = json.dumps({"currency": "USD", "prices": [{"select": text, "perHour": 1} for text in (first, second)]})
    assert ("prices[1] never applies, because prices[0] matches first" in bill(prices=prices).stderr) == is_shadowed


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2.49", "-2.49", "prices[1].perHour: -2.49 is negative"),
        ("2.49", "$2.49", "prices[1].perHour: '$2.49' is not a price"),
        ("2.49", "'2,49'", "prices[1].perHour: '2,49' is not a price"),
        ("2.49", "2,49", "prices[1]: its price has a comma"),
        ("2.49", ".nan", "prices[1].perHour: '.nan' is not a price"),
        ("2.49", "1e999999", "prices[1].perHour: '1e999999' is not a price"),
        ("2.49", "yes", "prices[1].perHour: 'yes' is not a price"),
        ("2.49", "", "prices[1].perHour: is empty"),
        ("2.49", "[1]", "prices[1].perHour: must be a single value"),
        (", perHour: 2.49", "", "prices[1].perHour: is required"),
        ("perHour: 2.49", "perhour: 2.49", "prices[1].perhour: unknown field"),
        ("perHour: 2.49", "perHour: 1, perHour: 2", "line 4: the key 'perHour' is there twice"),
        ('"model=*H100*"', "H100", "prices[1].select: 'H100' is not a valid term"),
        ('"model=*H100*"', "", "prices[1].select: is empty"),
        ('"model=*H100*"', "model=A, memory>=80G", "prices[1]: its selector has a comma, so put it in quotes"),
        ("currency: USD", "", "currency: is required"),
        (PRICES, '{"currency": "USD", "prices": [{"perHour": NaN}]}', "prices[0].perHour: 'nan' is not a price"),
        ("USD", "USD.", "currency: 'USD.' is not the name of a currency"),
        ("USD", "USD\ndecimals: 30", "decimals: must be less than or equal to 9"),
        (PRICES, "", "is empty"),
        (PRICES, f"{PRICES}---\n{PRICES}", "has a list or several documents"),
        (PRICES, "{currency: USD, prices: []}", "prices: has 0 entries"),
        (PRICES, "{currency: USD, prices: {H100: 2.49}}", "prices: must be a valid list"),
        (PRICES, "{currency: USD, prices: [2.49]}", "prices[0]: must be a mapping"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_price_file_gets_one_line_with_the_entry_and_the_cause(bill, old, new, message):
    done = bill(prices=PRICES.replace(old, new))
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert line.startswith(f"devledger: prices.yaml: {message}")


def test_by_default_each_resource_has_its_own_row_and_their_hours_are_not_added():
    objects = fleet(GPU_HOLDS[0], RADIO)
    assert [line.split() for line in ask("usage", objects=objects).stdout.splitlines()] == [
        ["NAMESPACE", "RESOURCE", "DEVICE_HOURS"],
        ["team-a", GPU, "10.000"],
        ["team-a", USB, "2.000"],
    ]


@pytest.mark.parametrize(
    "flags", ["--by label:team,model", "--by LABEL:team --by Model", "--by label:team,model,model"]
)
def test_groupings_take_commas_or_are_repeated(flags):
    first, *_ = rows("usage", *flags.split(), objects=fleet(*GPU_HOLDS))
    assert (first["key"], first["keys"]) == ("nlp", {"label:team": "nlp", "model": H100["model"]})


def test_a_selector_narrows_the_bill_or_gives_the_nearest_value():
    objects = fleet(*GPU_HOLDS, RADIO)
    (row,) = rows("usage", "--select", "model=*h100*", "--select", "id=MIG-*", objects=objects)
    assert row["deviceHours"] == 3
    assert "the nearest is model=Zigbee stick" in ask("usage", "--select", "model=zigbe", objects=objects).stderr


def test_an_empty_bill_that_may_be_incomplete_says_so_on_standard_output(bill):
    january = "--since", "2026-01", "--until", "2026-02"
    (row,) = json.loads(bill(*january, "-o", "json").stdout)
    assert (row["key"], row["deviceHours"], row.get("cost"), row["incomplete"]) == ("", 0, None, ["HistoryShort"])
    (row,) = csv.DictReader(io.StringIO(bill(*january, "-o", "csv").stdout))
    assert (row["DEVICE_HOURS"], row["COST"], row["INCOMPLETE"]) == ("0.000000", "", "HistoryShort")
    assert bill("--since", "2026-02", "--until", "2026-03", "-o", "json").stdout == "[]\n"


@pytest.mark.parametrize(
    ("minutes_ahead", "flags", "marks"),
    [
        (30, "", ["ClockAhead"]),
        (30, "--until 2999-01", ["ClockAhead"]),
        (2, "", None),
        (30, "--until 2026-04", None),
        (30, "--pod llm", None),
        (30, "-n team-b", None),
    ],
)
def test_a_bill_is_marked_if_it_lacks_a_hold_that_is_dated_in_the_future(minutes_ahead, flags, marks):
    start = (now() - hour(0)) / timedelta(hours=1) + minutes_ahead / 60
    objects = fleet(*GPU_HOLDS, held(H100, pod="early", start=start, end=start + 0.1))
    (row,) = rows("usage", "--since", "2026-03", "--by", "resource", *flags.split(), objects=objects)
    assert row.get("incomplete") == marks


def test_no_cell_of_a_bill_runs_as_a_formula(bill):
    holds = [held({"id": "A", "model": "\t=1+1"}, labels={"team": "@SUM(1)"})]
    done = bill("--by", "label:team,model", "-o", "csv", prices="{currency: €, prices: [perHour: 1]}", holds=holds)
    (row,) = csv.DictReader(io.StringIO(done.stdout))
    assert (row["LABEL:TEAM"], row["MODEL"], row["CURRENCY"]) == ("'@SUM(1)", "\\t=1+1", "€")


@pytest.fixture
def no_system_time_zones():
    """As in a slim image."""
    zoneinfo.reset_tzpath([])
    zoneinfo.ZoneInfo.clear_cache()
    yield
    zoneinfo.reset_tzpath()


@pytest.mark.usefixtures("no_system_time_zones")
@pytest.mark.parametrize(
    ("zone", "since", "until", "hours"),
    [
        ("Europe/Berlin", "2026-03", "2026-04", 31 * 24 - 1),
        ("europe/berlin", "2025-10", "2025-11", 31 * 24 + 1),
        ("Australia/Lord_Howe", "2026-04", "2026-05", 30 * 24 + 0.5),
        ("America/Havana", "2026-03-08", "2026-03-09", 23),  # That day has no midnight.
        ("America/Havana", "2025-11-02", "2025-11-03", 25),  # That day has two.
        ("+05:30", "2026-03-01", "2026-03-01T00:00Z", 5.5),
    ],
)
def test_a_period_has_the_hours_that_passed_in_its_zone(zone, since, until, hours):
    objects = fleet(held(H100, start=-5000, end=2000))
    (row,) = rows("usage", "--since", since, "--until", until, "--timezone", zone, objects=objects)
    assert row["deviceHours"] == hours


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--timezone Europe/Berln", '--timezone: "Europe/Berln" is not a time zone; write it like Europe/Berlin,'),
        ("--timezone Europe", '--timezone: "Europe" is not a time zone'),
        ("--timezone ../../etc/passwd", "is not a time zone"),
        ("--timezone UTC+2", "or as an offset like +01:00"),
        ("--timezone=", "--timezone: is empty"),
        ("--timezone Europe/Berlin --since 2026-03-29T02:30", "--since: the clocks of Europe/Berlin skip or repeat"),
        ("--timezone Europe/Berlin --until 2025-10-26T02:30", "add its offset, as in 2025-10-26T02:30:00+02:00"),
        ("--by model,", '--by: "" is not namespace'),
        ("--unheld -n team-a", "unheld hours belong to no pod"),
        ("--prices absent.yaml", "absent.yaml: No such file"),
        ("--prices=", "--prices: is empty"),
        ("--prices - --histories -", "cannot both read standard input"),
    ],
)
def test_a_bad_flag_gets_one_line_before_anything_is_read(flags, message):
    done = run("usage", "--histories", "unread.json", *flags.split())
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert message in line
