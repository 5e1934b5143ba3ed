"""`devledger doctor`: checks an installation, and names the remedy for each problem."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING

import typer

from devledger.api import names
from devledger.cli.connection import Connection, add_connection_flags
from devledger.cli.output import Format, OutputFlag, make_printable, print_result

if TYPE_CHECKING:
    from devledger.queries.checks import Finding

_MAX_FINDINGS_PER_CHECK = 10
_LEVEL_WIDTH = 9
_FINDING_KEYS = ("check", "level", "subject", "message", "remedy")


def format_report_lines(report: Iterable["Finding"], max_per_check: int | None) -> Iterator[str]:
    """Formats the report as lines of text. It is not a table, because that would cut the remedies short."""
    indent = " " * _LEVEL_WIDTH
    for check, group in groupby(report, key=lambda finding: finding.check):
        findings = list(group)
        for finding in findings[:max_per_check]:
            text = ": ".join(part for part in (check, finding.subject, finding.message) if part)
            yield f"{finding.level:<{_LEVEL_WIDTH}}{text}"
            if finding.remedy:
                yield f"{indent}{finding.remedy}"
        if max_per_check and len(findings) > max_per_check:
            yield f"{indent}{check}: {len(findings) - max_per_check} more; -o wide lists them all."


@add_connection_flags(namespace_help=f"The namespace that devledger is installed in, if not {names.DEFAULT_NAMESPACE}.")
def doctor(connection: Connection, output: OutputFlag = Format.TABLE) -> None:
    """Check an installation, and say how to fix each problem."""
    from devledger.queries.doctor import Doctor, has_passed

    report = connection.ask(Doctor(connection.namespace or names.DEFAULT_NAMESPACE)).rows
    if output.is_table:
        max_per_check = _MAX_FINDINGS_PER_CHECK if output is Format.TABLE else None
        print("\n".join(make_printable(line) for line in format_report_lines(report, max_per_check)))
    else:
        document = [finding.to_json() for finding in report]
        rows = []
        for json_finding in document:
            rows.append([json_finding.get(key) for key in _FINDING_KEYS])
        print_result(output, [key.upper() for key in _FINDING_KEYS], rows, document)
    if not has_passed(report):
        raise typer.Exit(1)
