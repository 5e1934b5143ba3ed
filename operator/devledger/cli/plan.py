"""`devledger plan`: shows what an edit of specs would do to the live cluster."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from devledger.cli.connection import Connection, add_connection_flags
from devledger.cli.output import Cell, Column, Columns, Format, OutputFlag, format_count, print_result, say

if TYPE_CHECKING:
    from devledger.queries.plan.forecast import Effect
    from devledger.queries.plan.query import Preview

_COLUMNS: Columns = (
    "NODE",
    "OUTCOME",
    Column("RESOURCE", sparse=True),
    Column("DEVICE", sparse=True),
    Column("HOLDERS", sparse=True),
    Column("BLOCKS", sparse=True),
    Column("MESSAGE", sparse=True),
)


class _Unknown(NamedTuple):
    """Something that the plan cannot predict. The field names are its keys in JSON."""

    reason: str
    message: str
    nodes: list[str]


def _build_cells(effect: "Effect") -> tuple[Cell, ...]:
    outcome = f"{effect.outcome}?" if effect.uncertain else str(effect.outcome)
    blocks = "yes" if effect.blocks else None
    return effect.node, outcome, effect.resource, effect.device, ",".join(effect.holders), blocks, effect.message


def _collect_unknowns(preview: "Preview") -> list[_Unknown]:
    """Merges the gaps that are the same on several nodes."""
    nodes_by_gap: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for gap in preview.gaps:
        nodes = nodes_by_gap[gap.reason, gap.message]
        if gap.node:
            nodes.append(gap.node)
    return [_Unknown(str(reason), message, nodes) for (reason, message), nodes in nodes_by_gap.items()]


def _format_unknown(unknown: _Unknown) -> str:
    if not unknown.nodes:
        return f"unknown: {unknown.message}"
    where = unknown.nodes[0] if len(unknown.nodes) == 1 else f"{len(unknown.nodes)} nodes"
    return f"unknown: {unknown.message} ({where})"


def _is_passing(preview: "Preview", *, strict: bool) -> bool:
    if any(effect.blocks for effect in preview.rows):
        return False
    is_uncertain = bool(preview.gaps) or any(effect.uncertain for effect in preview.rows)
    return not (strict and is_uncertain)


def _format_summary(preview: "Preview", passes: bool) -> str:
    counts = Counter(effect.outcome.lower() for effect in preview.rows)
    nodes = format_count(len(preview.affected_nodes), "node")
    devices = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("gained", "lost", "renamed"))
    verdict = "passes" if passes else "fails"
    delay = " Pods with a plain limit will wait." if counts["delayed"] else ""
    return f"{nodes} affected. Devices: {devices}.{delay} The plan {verdict}."


@add_connection_flags()
def plan(
    connection: Connection,
    files: Annotated[
        list[Path] | None,
        typer.Option(
            "--filename",
            "-f",
            metavar="FILE",
            help="A file or folder of profiles and inventories; `-` is standard input. Repeatable.",
        ),
    ] = None,
    delete: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND/NAME", help="Preview the deletion of dprof/NAME or dinv/NAME. Repeatable."),
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Preview the deletion of every spec not in the files.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Also fail if any effect cannot be predicted.")] = False,
    allow_loss: Annotated[
        bool, typer.Option("--allow-loss", help="Do not fail for the loss of devices that no pod holds.")
    ] = False,
    allow_path: Annotated[
        list[str] | None,
        typer.Option(metavar="PREFIX", help="A prefix that the agents' --allow-path permits. Repeatable."),
    ] = None,
    output: OutputFlag = Format.TABLE,
) -> None:
    """Show what an edit of specs would do. Exits 1 if it loses a device, breaks an `expect` or is invalid."""
    from devledger.cli.spec_files import read_edit
    from devledger.queries.plan.query import Plan

    paths = files or []
    # With --prune, a folder without specs is a valid edit: it deletes all of them.
    may_be_empty = prune and any(path.is_dir() for path in paths)
    edit = read_edit(paths, delete or [], may_be_empty=may_be_empty)
    allowed_paths = []
    for value in allow_path or ():
        allowed_paths += [prefix for prefix in value.split(",") if prefix]

    preview = connection.run(Plan(edit.profiles, edit.inventories, prune, allowed_paths, allow_loss).answer)
    unknowns = _collect_unknowns(preview)
    passes = _is_passing(preview, strict=strict)
    document = {
        "passes": passes,
        "nodes": preview.affected_nodes,
        "effects": [effect.to_json() for effect in preview.rows],
        "unknown": [unknown._asdict() for unknown in unknowns],
    }
    if output is Format.TABLE:
        output = Format.WIDE  # The default table would shorten the messages, which makes them useless.
    print_result(output, _COLUMNS, map(_build_cells, preview.rows), document)
    for unknown in unknowns:
        say(_format_unknown(unknown))
    if any(effect.blocks and effect.loses_idle_device for effect in preview.rows):
        say("If you mean to give up the devices that no pod holds, pass --allow-loss.")
    say(_format_summary(preview, passes))
    if not passes:
        raise typer.Exit(1)
