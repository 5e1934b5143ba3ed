"""`devledger idle`: lists the running pods that do no work on their devices, and what that has cost."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api.durations import format_duration, parse_duration
from devledger.api.errors import InputError
from devledger.cli.connection import Connection, add_pod_scope_flags
from devledger.cli.output import (
    Cell,
    Column,
    Format,
    OutputFlag,
    exit_with_failure,
    format_time_cell,
    print_result,
    say,
    warn_about_gaps,
)
from devledger.cli.past import (
    HistoriesFlag,
    LabelSelectorFlag,
    ModelFlag,
    NodeFlag,
    OwnerFlag,
    PastFlags,
    PodFlag,
    ResourceFlag,
    list_history_files,
)

if TYPE_CHECKING:
    from devledger.api.model import Json
    from devledger.history.prices import Cost, PriceList
    from devledger.queries.idle import Idle, IdleHolder
    from devledger.queries.query import Answer

_BLANK = " "  # A table would show an empty cell as <none>.
_UNPRICED = "Unpriced"

_Cells = dict[str, Cell]
"""The cells of one row, by the header of their column."""


def _list_columns(prices: "PriceList | None") -> list[Column]:
    columns = [Column(header) for header in ("NAMESPACE", "POD", "OWNER", "NODE", "DEVICE", "MODEL", "IDLE")]
    columns.append(Column("SHARE", sparse=True))
    if prices:
        columns += [Column("COST"), Column("CURRENCY")]
    columns += [Column(header, wide=True) for header in ("IDLE_SINCE", "IDLE_SECONDS", "RESOURCE", "LABELS")]
    columns.append(Column("INCOMPLETE", sparse=True))
    return columns


def _build_cells(holder: "IdleHolder") -> _Cells:
    return {
        "NAMESPACE": holder.namespace,
        "POD": holder.pod,
        "OWNER": holder.workload or holder.owner,
        "NODE": holder.node,
        "DEVICE": holder.device,
        "MODEL": holder.model,
        "IDLE": format_duration(holder.idle_seconds),
        "SHARE": None if holder.share == 1 else f"{holder.share:.4g}",
        "IDLE_SINCE": format_time_cell(holder.idle_since),
        "IDLE_SECONDS": holder.idle_seconds,
        "RESOURCE": holder.resource,
        "LABELS": ",".join(f"{key}={value}" for key, value in holder.labels.items()),
        "INCOMPLETE": ",".join(holder.incomplete),
    }


def _build_total_cells(cells_of_rows: Sequence[_Cells], costs: Sequence["Cost"], currency: str) -> _Cells:
    """The total is the sum of the costs as they are shown, and is not known if one of them is not."""
    cells: _Cells = {}
    for header in cells_of_rows[0]:
        if header not in ("SHARE", "INCOMPLETE") or any(row[header] for row in cells_of_rows):
            cells[header] = _BLANK
    amounts = [cost.amount for cost in costs if cost.amount is not None]
    total = f"{sum(amounts):f}" if len(amounts) == len(costs) else _UNPRICED
    return cells | {"NAMESPACE": "TOTAL", "COST": total, "CURRENCY": currency}


def _print_holders(answer: "Answer[IdleHolder]", prices: "PriceList | None", output: Format) -> None:
    from devledger.queries.price_warnings import find_unpriced_gaps, list_price_warnings
    from devledger.queries.query import GapReason

    costs = []
    cells_of_rows = []
    document: list[Json] = []
    for holder in answer.rows:
        cost_cells: _Cells = {}
        cost_fields = {}
        if prices:
            cost = prices.compute_cost(holder.parts)
            costs.append(cost)
            if cost.amount is None:
                holder = holder.replace(incomplete=sorted([*holder.incomplete, GapReason.UNPRICED]))
            else:
                cost_fields["cost"] = f"{cost.amount:f}"  # Most JSON parsers would turn a number into a float.
            cost_fields["currency"] = prices.currency
            missing_cost = _UNPRICED if output.is_table else None
            cost_cells = {"COST": cost_fields.get("cost", missing_cost), "CURRENCY": prices.currency}
        cells_of_rows.append(_build_cells(holder) | cost_cells)
        document.append(holder.replace(parts=[]).to_json() | cost_fields)
    if prices and cells_of_rows and output.is_table:
        cells_of_rows.append(_build_total_cells(cells_of_rows, costs, prices.currency))

    columns = _list_columns(prices)
    rows = ([cells.get(column.header) for column in columns] for cells in cells_of_rows)
    print_result(output, columns, rows, document, "No idle holder is known." if answer.gaps else "No holder is idle.")
    if prices:
        for warning in list_price_warnings(prices, chain.from_iterable(holder.parts for holder in answer.rows)):
            say(f"warning: {warning}")
    warn_about_gaps([*answer.gaps, *find_unpriced_gaps(chain.from_iterable(cost.unpriced for cost in costs))])


def _ask_saved_files(question: "Idle", histories: Sequence[str]) -> "Answer[IdleHolder]":
    import asyncio

    from devledger.history.filters import Filter
    from devledger.queries.saved import SavedFiles
    from devledger.queries.saved_inventories import SavedInventories

    inventories = SavedInventories()
    files = SavedFiles(list_history_files(histories), is_about_present=True)
    past = files.build_source(Filter(node=question.wanted.node), None, inventories.add, is_last_use=True)
    say(f"From {past.source}.")
    if past.saved_at:
        say(f"Idle time counts until {format_time_cell(past.saved_at)}, the latest time that was saved.")
    return asyncio.run(question.answer_from_saved(past, inventories))


def _parse_min_seconds(text: str | None) -> float:
    try:
        return 0 if text is None else parse_duration(text.strip())
    except ValueError as error:
        raise InputError(f"--for: {error}") from None


@add_pod_scope_flags
def idle(
    connection: Connection,
    at_least: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Only holders that are idle this long, like 4h.")
    ] = None,
    prices: Annotated[
        str | None, typer.Option(metavar="FILE", help="Add what each idle period has cost, from this file of prices.")
    ] = None,
    node: NodeFlag = None,
    resource: ResourceFlag = None,
    model: ModelFlag = None,
    pod: PodFlag = None,
    owner: OwnerFlag = None,
    selector: LabelSelectorFlag = None,
    histories: HistoriesFlag = None,
    output: OutputFlag = Format.TABLE,
) -> None:
    """List the pods that hold a device and do no work on it, longest first."""
    from devledger.cli.price_file import read_price_flag
    from devledger.queries.bill import list_facts_to_split_by
    from devledger.queries.idle import Idle

    flags = PastFlags(connection, node=node, resource=resource, model=model, pod=pod, owner=owner, selector=selector)
    price_list = read_price_flag(prices, histories or ())
    question = Idle(
        flags.build_filter(),
        min_seconds=_parse_min_seconds(at_least),
        split_by=list_facts_to_split_by(price_list),
        everywhere=connection.all_namespaces,
    )
    answer = _ask_saved_files(question, histories) if histories else connection.ask(question)

    if answer.why_empty and not answer.found:
        warn_about_gaps(answer.gaps)
        exit_with_failure(answer.why_empty)
    if answer.why_empty:
        say(f"devledger: {answer.why_empty}")
    _print_holders(answer, price_list, output)
