"""The answer of the Usage view: the bill that `devledger usage` prints, as a table and as CSV."""

from devledger.api.errors import InputError
from devledger.api.model import Json, format_time
from devledger.history.filters import Filter
from devledger.history.parsing import parse_groupings
from devledger.history.prices import PriceList
from devledger.history.usage import BY_LABEL, DEFAULT_GROUPINGS, GROUPINGS, UsageOptions
from devledger.queries.bill import Bill, list_facts_to_split_by
from devledger.queries.past import HistorySource
from devledger.queries.query import Answer, Gap, GapReason
from devledger.queries.usage import Usage
from devledger.web.answers import Params, answer_to_json

MAX_USAGE_ROWS = 5_000
"""The page gets this many rows. The total and the CSV cover all."""

_COLUMNS_OF_FIGURES = ("DEVICE_HOURS", "ESTIMATED_HOURS", "IDLE_HOURS", "MEASURED_HOURS", "COST")


async def answer_usage(prices: PriceList | None, past: HistorySource, wanted: Filter, params: Params) -> Json:
    """Returns the bill in the requested groupings, and the groupings that the page can offer."""
    try:
        groupings = parse_groupings(params["by"]) if "by" in params else DEFAULT_GROUPINGS
    except InputError as error:
        raise InputError(f"by: {error}") from None
    bill = await compute_bill(prices, past, wanted, groupings)
    return bill | {"groupings": await list_groupings(past, wanted)}


async def compute_bill(prices: PriceList | None, past: HistorySource, wanted: Filter, by: tuple[str, ...]) -> Json:
    """The CSV is part of the answer, so that a download has the very figures that are on the screen."""
    question = Usage(wanted, UsageOptions(by=by, split_by=list_facts_to_split_by(prices)))
    answer = await question.answer_from_source(past)
    bill = Bill.from_answer(question, answer, prices)
    cells_of_rows, total_cells = bill.build_table()

    rows = []
    for total, cells in zip(answer.rows[:MAX_USAGE_ROWS], cells_of_rows, strict=False):
        row = total.model_dump(mode="json", include={"keys", "hardware_id", "gone"}, exclude_defaults=True)
        rows.append(row | {"figures": _select_figures(cells)})

    gaps = [*answer.gaps, *bill.find_price_gaps()]
    gaps += [Gap(GapReason.UNPRICED, warning) for warning in bill.list_price_warnings()]
    if len(answer.rows) > MAX_USAGE_ROWS:
        message = f"Only the largest {MAX_USAGE_ROWS:,} rows are shown. The total and the CSV have all."
        gaps.append(Gap(GapReason.LIST_CUT, message))
    return answer_to_json(Answer([], gaps, source=answer.source)) | {
        "by": by,
        "rows": rows,
        "rowCount": len(answer.rows),
        "total": _select_figures(total_cells or {}),
        "currency": prices.currency if prices else None,
        "period": {"since": format_time(bill.since) if bill.since else None, "until": format_time(bill.until)},
        "csv": bill.format_csv(),
    }


async def list_groupings(past: HistorySource, wanted: Filter) -> list[str]:
    resolved = await past.resolve_filter(wanted)
    label_keys = (await past.tier.coverage(resolved)).copied_labels if resolved else []
    return [*GROUPINGS, *(BY_LABEL + key for key in label_keys)]


def _select_figures(cells: Json) -> Json:
    """Returns the numbers as the command's table has them. They stay text, so that no cost passes through a float."""
    figures = {}
    for column in _COLUMNS_OF_FIGURES:
        text = str(cells.get(column) or "").strip()
        if text:
            figures[column] = text
    return figures
