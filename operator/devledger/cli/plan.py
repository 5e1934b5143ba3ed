"""`devledger plan`: what an edit of specs would do to the live cluster."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api.model import Json
from devledger.cli.connection import Connection, connected
from devledger.cli.output import Cell, Column, Format, Output, say, show

if TYPE_CHECKING:
    from devledger.queries.plan.forecast import Effect
    from devledger.queries.plan.query import Preview

_COLUMNS: tuple[Column | str, ...] = (
    *("NODE", "OUTCOME"),
    *(Column(header, sparse=True) for header in ("RESOURCE", "DEVICE", "HOLDERS", "BLOCKS", "MESSAGE")),
)


def _cells(effect: "Effect") -> tuple[Cell, ...]:
    outcome, blocks = effect.outcome + "?" * effect.uncertain, "yes" if effect.blocks else None
    return effect.node, outcome, effect.resource, effect.device, ",".join(effect.holders), blocks, effect.message


def _unknown(preview: "Preview") -> list[Json]:
    """Each gap once, with its nodes."""
    nodes: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for gap in preview.gaps:
        nodes[gap.reason, gap.message] += filter(None, [gap.node])
    return [{"reason": str(reason), "message": message, "nodes": its} for (reason, message), its in nodes.items()]


def _count(number: int, what: str) -> str:
    return f"{number} {what}{'' if number == 1 else 's'}"


def _summary(preview: "Preview", passes: bool) -> str:
    counts = Counter(effect.outcome.lower() for effect in preview.rows)
    devices = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("gained", "lost", "renamed"))
    verdict = "passes" if passes else "fails"
    return f"{_count(len(preview.affected_nodes), 'node')} affected. Devices: {devices}. The plan {verdict}."


@connected()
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
    strict: Annotated[bool, typer.Option("--strict", help="Also fail where the inventories cannot tell.")] = False,
    allow_path: Annotated[
        list[str] | None, typer.Option(metavar="PREFIX", help="A prefix that the agents' flag allows. Repeatable.")
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Show what an edit of specs would do. Exits 1 if it loses a held device, breaks an `expect` or is invalid."""
    from devledger.cli.spec_files import read_edit
    from devledger.queries.plan.query import Plan

    profiles, inventories = read_edit(
        files or [], delete or [], may_be_empty=prune and any(map(Path.is_dir, files or []))
    )
    allowed = [prefix for given in allow_path or () for prefix in given.split(",") if prefix]
    preview = connection.run(Plan(profiles, inventories, prune, allowed).answer)
    unknown = _unknown(preview)
    passes = not (strict and unknown) and not any(it.blocks or (strict and it.uncertain) for it in preview.rows)
    effects = [effect.to_json() for effect in preview.rows]
    document = {"passes": passes, "nodes": preview.affected_nodes, "effects": effects, "unknown": unknown}
    # A message that is cut short is of no use.
    show(Format.WIDE if output is Format.TABLE else output, _COLUMNS, map(_cells, preview.rows), document)
    for gap in unknown:
        nodes = gap["nodes"]
        say(
            f"unknown: {gap['message']}"
            + (f" ({_count(len(nodes), 'node') if nodes[1:] else nodes[0]})" if nodes else "")
        )
    say(_summary(preview, passes))
    if not passes:
        raise typer.Exit(1)
