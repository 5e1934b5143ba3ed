"""What each view of the past asks of the queries, and their answers as page/answers.js describes them."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from devledger.api.errors import InputError
from devledger.api.model import Json, format_time, now
from devledger.cluster.errors import ForbiddenError
from devledger.history import owners, parsing
from devledger.history.filters import Filter
from devledger.history.tier import Coverage, Lapse
from devledger.history.usage import BY_LABEL, GROUPINGS
from devledger.queries.history import Changes, History
from devledger.queries.past import Past
from devledger.queries.query import Answer, Gap, Lack
from devledger.queries.suspects import Suspects
from devledger.queries.usage import Usage

MOST_HOLDS = 20_000
SEARCHED_HOLDS = 5_000
"""A part of a name is looked for among so many of the latest holds. A whole name is looked for among all."""

Params = Mapping[str, str]
View = Callable[[Past, Filter, Params], Awaitable[Json]]


def _document(answer: Answer[Any]) -> Json:
    rows, gaps = [row.to_json() for row in answer.rows], list(dict.fromkeys(answer.gaps))
    return {"rows": rows, "gaps": gaps, "source": answer.source, "now": format_time(now())}


def filter_of(params: Params, namespace: str | None) -> Filter:
    """No address widens the `namespace` of -n."""
    since, until = (parsing.moment(params[end], now()) if end in params else None for end in ("since", "until"))
    return Filter(
        devices=(params["device"],) if "device" in params else (),
        node=params.get("node"),
        namespace=namespace or params.get("namespace"),
        pod=params.get("pod"),
        owners=owners.spellings(params["owner"]) if "owner" in params else (),
        failed="failed" in params,
        since=since,
        until=until,
    )


async def _coverage(past: Past, wanted: Filter) -> Coverage:
    resolved = await past.resolved(wanted)
    return await past.tier.coverage(resolved) if resolved else Coverage()


async def _groupings(past: Past, wanted: Filter) -> list[str]:
    return [*GROUPINGS, *(BY_LABEL + key for key in (await _coverage(past, wanted)).copied_labels)]


async def timeline(past: Past, wanted: Filter, _: Params) -> Json:
    holds = await History(wanted, MOST_HOLDS).of(past)
    try:
        changes = await Changes(wanted, MOST_HOLDS).of(past)
    except ForbiddenError:  # The archive tells a tenant of its holds all the same.
        changes = Answer([], [Gap(Lack.FORBIDDEN, "You may not list devicechanges, so no hardware change is shown.")])
    cut = [Lapse(until=oldest.started_at) for oldest in holds.rows[MOST_HOLDS - 1 :]]
    return _document(replace(holds, gaps=holds.gaps + changes.gaps)) | {
        "changes": [change.replace(holders=[]).to_json() for change in changes.rows],  # They may be of any namespace.
        "lapses": [lapse.to_json() for lapse in (await _coverage(past, wanted)).lapses + cut],
        "period": wanted.model_dump(mode="json", include={"since", "until"}),
    }


async def search(past: Past, wanted: Filter, params: Params) -> Json:
    text = params.get("q", "")
    named = []
    for reading in {"pod": text}, {"owners": owners.spellings(text)}, {"node": text}, {"devices": (text,)}:
        with suppress(InputError):  # The start of several devices' IDs is only a part of a name.
            named.append(await History(wanted.replace(**reading), SEARCHED_HOLDS).of(past))
    latest = await History(wanted, SEARCHED_HOLDS).of(past)
    gaps = [gap for answer in named for gap in answer.gaps]
    if len(latest.rows) == SEARCHED_HOLDS:
        message = f"A part of a name is looked for in the last {SEARCHED_HOLDS:,} holds, and a whole name in all."
        gaps.append(Gap(Lack.LIST_CUT, message))
    found = replace(latest, rows=[row for answer in named for row in answer.rows], gaps=gaps)
    return _document(found) | {"latest": _document(latest)["rows"]}


async def usage(past: Past, wanted: Filter, params: Params) -> Json:
    if (by := params.get("by", "")) not in GROUPINGS and not by.startswith(BY_LABEL):
        raise InputError(f'Usage cannot be grouped by "{by}".')
    return _document(await Usage(wanted, by).of(past)) | {"groupings": await _groupings(past, wanted)}


async def suspects(past: Past, wanted: Filter, _: Params) -> Json:
    return _document(await Suspects(wanted).of(past))


async def recorded(past: Past, wanted: Filter, _: Params) -> Json:
    """All that an export has."""
    return {
        "timeline": await timeline(past, wanted, {}),
        "usage": {by: await usage(past, wanted, {"by": by}) for by in await _groupings(past, wanted)},
        "suspects": await suspects(past, wanted, {}),
    }
