"""The answer of the Suspects view: the ranking of `devledger suspects`, with the way to each row's holds."""

from dataclasses import replace

from devledger.api.model import Json
from devledger.history.filters import Filter
from devledger.history.trials import Scope, Suspect
from devledger.queries.past import HistorySource
from devledger.queries.suspects import Suspects
from devledger.web.answers import Params, answer_to_json
from devledger.web.explanations import build_timeline_params

MAX_CLEARED_DEVICES = 1_000
"""Of the devices that are not under suspicion, the page gets this many."""


async def answer_suspects(past: HistorySource, wanted: Filter, _: Params) -> Json:
    answer = await Suspects(wanted).answer_from_source(past)
    accused = [row for row in answer.rows if row.suspect or row.undecided]
    cleared = [row for row in answer.rows if not row.suspect and not row.undecided]
    return answer_to_json(replace(answer, rows=[])) | {
        "rows": [_row_to_json(row) for row in accused],
        "cleared": [_row_to_json(row) for row in cleared[:MAX_CLEARED_DEVICES]],
        "clearedCount": len(cleared),
    }


def _row_to_json(row: Suspect) -> Json:
    if row.scope is Scope.NODE:
        return row.to_json() | {"timeline": {"node": row.node}}
    return row.to_json() | {"timeline": build_timeline_params(row.node, row.device, row.hardware_id)}
