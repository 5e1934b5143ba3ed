"""The answer of the Timeline view, and what all answers about the past share. page/answers.js describes the JSON."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from datetime import datetime, tzinfo
from typing import Any

import orjson

from devledger.api.errors import InputError
from devledger.api.model import Json, format_time, now
from devledger.api.packed import pack_each
from devledger.cluster.errors import ForbiddenError
from devledger.history import owners, parsing
from devledger.history.filters import Filter
from devledger.history.tier import Coverage, MissingPeriod
from devledger.queries.history import Changes, History
from devledger.queries.past import HistorySource
from devledger.queries.query import Answer, Gap, GapReason

MAX_TIMELINE_ROWS = 20_000

Params = Mapping[str, str]
"""The query parameters of a request."""
View = Callable[[HistorySource, Filter, Params], Awaitable[Json]]


def parse_filter(params: Params, namespace: str | None) -> Filter:
    """Returns the filter that a request asks for. `namespace` is that of `-n`, which no request can override."""
    asked_namespace = params.get("namespace")
    if namespace and asked_namespace and asked_namespace != namespace:
        raise InputError(
            f"namespace: this page shows only {namespace}. Run `devledger ui -n {asked_namespace}` to see the other."
        )
    since = _parse_time(params, "since")
    until = _parse_time(params, "until")
    if since and until and since >= until:
        raise InputError(f"since: the period's start, {params['since']}, is not before its end, {params['until']}.")
    failed = params.get("failed", "false")
    if failed not in ("true", "false"):
        raise InputError(f'failed: "{failed}" is neither true nor false.')
    return Filter(
        devices=(params["device"],) if "device" in params else (),
        node=params.get("node"),
        namespace=namespace or asked_namespace,
        pod=params["pod"].removeprefix("pod/") if "pod" in params else None,
        owners=owners.expand_owner(params["owner"]) if "owner" in params else (),
        failed=failed == "true",
        since=since,
        until=until,
    )


def parse_zone(params: Params) -> tzinfo:
    """Returns the zone in which a request's dates and times are meant."""
    try:
        return parsing.parse_zone(params.get("timezone", "UTC"))
    except InputError as error:
        raise InputError(f"timezone: {error}") from None


async def answer_timeline(past: HistorySource, wanted: Filter, _: Params) -> Json:
    """Returns the holds, the hardware changes, and the periods from which holds may be missing."""
    holds = await History(wanted, MAX_TIMELINE_ROWS).answer_from_source(past)
    try:
        changes = await Changes(wanted, MAX_TIMELINE_ROWS).answer_from_source(past)
    except ForbiddenError:  # The archive shows a tenant its own holds, but no hardware changes.
        changes = Answer(
            [], [Gap(GapReason.FORBIDDEN, "You may not list devicechanges, so no hardware change is shown.")]
        )

    coverage = await _read_coverage(past, wanted)
    missing_periods = list(coverage.lapses)
    if len(holds.rows) >= MAX_TIMELINE_ROWS:
        oldest_shown = holds.rows[-1]
        missing_periods.append(MissingPeriod(until=oldest_shown.started_at))

    return answer_to_json(replace(holds, gaps=holds.gaps + changes.gaps)) | {
        # The holders are left out because they may be of any namespace.
        "changes": [change.replace(holders=[]).to_json() for change in changes.rows],
        "lapses": [period.to_json() for period in missing_periods],
        "period": wanted.model_dump(mode="json", include={"since", "until"}),
    }


def gap_to_json(gap: Gap) -> Json:
    """Returns a gap with the keys that page/notices.js reads."""
    return {"reason": gap.reason, "message": gap.message, "node": gap.node, "whole_from": gap.complete_since}


def _parse_time(params: Params, name: str) -> datetime | None:
    if name not in params:
        return None
    zone = parse_zone(params)
    try:
        return parsing.parse_moment(params[name], now(), zone)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def answer_to_json(answer: Answer[Any]) -> Json:
    # A timeline has many rows, and their text takes far less memory than their values.
    rows = [orjson.Fragment(row) for row in pack_each(answer.rows)]
    distinct_gaps = [gap_to_json(gap) for gap in dict.fromkeys(answer.gaps)]
    return {"rows": rows, "gaps": distinct_gaps, "source": answer.source, "now": format_time(now())}


async def _read_coverage(past: HistorySource, wanted: Filter) -> Coverage:
    resolved = await past.resolve_filter(wanted)
    return await past.tier.coverage(resolved) if resolved else Coverage()
