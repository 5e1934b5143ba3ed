import csv
import io
import json
from datetime import UTC, datetime

import pytest
import yaml
from rich.cells import cell_len

from devledger.cli.output import Column, Format, format_table, print_result, say, warn_about_gaps
from devledger.queries.query import Gap, GapReason

COLUMNS = ("ID", Column("PATH", wide=True))


def test_a_table_is_aligned_like_kubectls():
    assert format_table(["ID", "N"], [("SIM-10", 0), ("a", None)]) == "ID       N\nSIM-10   0\na        <none>"


def test_only_the_widest_column_is_shortened_to_fit_a_terminal():
    lines = format_table(["NODE", "MODEL"], [("node-1", "显卡" * 40)], width=40).splitlines()
    assert max(map(cell_len, lines)) == 40
    assert lines[1].startswith("node-1   显卡")
    assert lines[1].endswith("…")


def test_nothing_is_cut_in_a_pipe(capsys):
    print_result(Format.TABLE, COLUMNS, [("x" * 500, "/dev/x")], None)
    assert capsys.readouterr().out.split() == ["ID", "x" * 500]


def test_markup_and_control_codes_stay_text(capsys):
    print_result(Format.WIDE, COLUMNS, [("[red]a[/]", "\x1b[2J\n")], None)
    say("\x07")
    out, err = capsys.readouterr()
    assert (out.splitlines()[1].split(), err) == (["[red]a[/]", r"\x1b[2J\n"], "\\x07\n")


def test_csv_has_every_column_and_no_formula(capsys):
    print_result(Format.CSV, COLUMNS, [("=1+1", 'a,"b"'), (-1, None)], None)
    assert list(csv.reader(capsys.readouterr().out.splitlines())) == [["ID", "PATH"], ["'=1+1", 'a,"b"'], ["-1", ""]]


@pytest.mark.parametrize(("output", "load"), [(Format.JSON, json.loads), (Format.YAML, yaml.safe_load)])
def test_documents_read_back_as_they_were(output, load, capsys):
    print_result(output, COLUMNS, [], [{"serial": "0403", "model": "é\x1b"}])
    assert load(capsys.readouterr().out) == [{"serial": "0403", "model": "é\x1b"}]


def test_an_empty_table_is_a_message_and_no_result(capsys):
    print_result(Format.TABLE, COLUMNS, [], [], "Nothing.")
    assert tuple(capsys.readouterr()) == ("", "Nothing.\n")


@pytest.mark.parametrize("text", ["1e3", "0o7", "y", "N", "0x1F", "1_000", "-.5", "0890", "null", "a\x85b"])
def test_yaml_quotes_what_any_reader_would_take_for_something_else(text, capsys):
    print_result(Format.YAML, COLUMNS, [], {"id": text})
    (_, value), *_ = yaml.compose(capsys.readouterr().out).value
    assert (value.value, value.style in ("'", '"')) == (text, True)


@pytest.mark.parametrize("output", Format)
def test_an_ascii_terminal_gets_escapes(output, monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    print_result(output, COLUMNS, [("显卡", "/dev/x")], {"model": "显卡"})
    assert rb"\u663e\u5361" in terminal.buffer.getvalue().lower()
    assert format_table(["MODEL"], [("显卡" * 40,)], width=20).isascii()


def test_a_warning_for_many_nodes_is_printed_once_with_the_latest_time(capsys):
    gaps = []
    for node, day in {"a": 3, "b.example": 24, "c": 9, "d": 1, "node-5": 2, "node-6": 2}.items():
        start = datetime(2026, 12, day, tzinfo=UTC)
        gaps.append(Gap(GapReason.HISTORY_SHORT, f"Data before {start:%F} is missing on {node}.", node, start))
    warn_about_gaps(gaps)
    assert capsys.readouterr().err == (
        "warning: Data before 2026-12-24 is missing on b.example. (similar on 5 other nodes: a, c, d, ...)\n"
    )


def test_warnings_that_say_different_things_are_not_merged(capsys):
    causes = {"node-1": "AgentSilent", "node-2": "InvalidSpec", "node-3": "AgentSilent"}
    gaps = [Gap(GapReason.NOT_READY, f"{node}: {cause}", node) for node, cause in causes.items()]
    gaps += [Gap(GapReason.UNKNOWN_DEVICE, f"node-1/SIM-{number} is ambiguous", "node-1") for number in (1, 2)]
    warn_about_gaps(gaps)
    assert capsys.readouterr().err.splitlines() == [
        "warning: node-1: AgentSilent (similar on 1 other node: node-3)",
        "warning: node-2: InvalidSpec",
        "warning: node-1/SIM-1 is ambiguous",
        "warning: node-1/SIM-2 is ambiguous",
    ]
