"""`devledger explain`: shows where a pod would be placed, or why it cannot be."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api.errors import InputError
from devledger.cli.connection import Connection, add_connection_flags
from devledger.cli.output import (
    Cell,
    Format,
    OutputFlag,
    build_incomplete_field,
    exit_with_failure,
    format_memory,
    make_printable,
    print_result,
    say,
    warn_about_gaps,
)

if TYPE_CHECKING:
    from devledger.queries.explain import NotPlaced, Placed


def _print_placement(output: Format, place: "Placed", incomplete_reasons: Sequence[str]) -> None:
    columns = ["NODE", "DEVICES"]
    cells: list[Cell] = [place.node, ",".join(place.devices)]
    document: dict[str, object] = {"node": place.node, "devices": place.devices}
    if place.memory_mib:
        columns.append("SHARE")
        cells.append(format_memory(place.memory_mib))
        document["memoryMiB"] = place.memory_mib
    print_result(output, columns, [cells], document | build_incomplete_field(incomplete_reasons))
    for note in place.notes:
        say(note)


def _print_refusal(output: Format, refusal: "NotPlaced", incomplete_reasons: Sequence[str]) -> None:
    if output.is_table:
        # The message is the answer, and a table would shorten it to fit.
        print(make_printable(f"{refusal.reason}: {refusal.message}"))
    else:
        document = {
            "reason": str(refusal.reason),
            "message": refusal.message,
            **build_incomplete_field(incomplete_reasons),
        }
        print_result(output, ("REASON", "MESSAGE"), [(refusal.reason, refusal.message)], document)


@add_connection_flags(namespace_help="POD's namespace.")
def explain(
    connection: Connection,
    pod: Annotated[
        str | None, typer.Argument(metavar="[POD]", help="A pod in the cluster, or one of several in the file.")
    ] = None,
    filename: Annotated[
        str | None, typer.Option("--filename", "-f", metavar="FILE", help="A pod, Job or Deployment; - is stdin.")
    ] = None,
    inventories: Annotated[
        str | None, typer.Option(metavar="FILE", help="Read inventories from this file instead of the cluster.")
    ] = None,
    ordinal: Annotated[
        int | None, typer.Option(min=0, max=2**31, metavar="N", help="Which replica of the file's StatefulSet or Job.")
    ] = None,
    output: OutputFlag = Format.TABLE,
) -> None:
    """Show where a pod would be placed, or why it cannot be."""
    from devledger.cli.explain.inventory_file import read_inventory_file
    from devledger.cli.explain.pod_file import read_pod_file
    from devledger.queries.explain import Explain, Placed, build_answer, predict
    from devledger.queries.query import list_gap_reasons

    if not pod and not filename:
        raise InputError("name a pod, or give -f FILE")
    if filename == inventories == "-":
        raise InputError("only one of -f and --inventories can read standard input")
    if ordinal is not None and not filename:
        raise InputError("--ordinal requires -f, because a pod in the cluster already has its ordinal")

    pod_name = pod and pod.removeprefix("pod/").removeprefix("pods/")
    pod_from_file = None
    if filename:
        # For a file, the question is where its pod goes once the gates of other controllers have been lifted.
        pod_from_file = read_pod_file(filename, pod_name, ordinal).replace(gates=[])
    dump = None if inventories is None else read_inventory_file(inventories)
    if pod_from_file and dump:
        answer = build_answer(predict(pod_from_file, dump), dump.gaps)
    else:
        answer = connection.ask(Explain(pod_from_file or pod_name or "", connection.namespace, dump))

    warn_about_gaps(answer.gaps)
    if not answer.found:
        namespace = f"namespace {connection.namespace}" if connection.namespace else "the context's namespace"
        exit_with_failure(f'no pod "{pod_name}" in {namespace}; for a file, use -f')
    (prediction,) = answer.rows
    if isinstance(prediction, Placed):
        _print_placement(output, prediction, list_gap_reasons(answer.gaps))
    else:
        _print_refusal(output, prediction, list_gap_reasons(answer.gaps))
        raise typer.Exit(1)
