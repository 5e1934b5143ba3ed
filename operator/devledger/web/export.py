"""Collects the answers of an exported page, which has no server to ask. page/recorded.js looks them up.

A file cannot hold the answer to every question. It always has the timeline, the suspects, and the usage by each single
key. Of the verdicts, the device pages and the pairs of keys it has the most important ones. For any other, the page
gives the command.
"""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations

from devledger.api.errors import InputError
from devledger.api.model import Json
from devledger.cluster.errors import ForbiddenError
from devledger.devices.identity import display_name
from devledger.history.filters import Filter
from devledger.history.prices import PriceList
from devledger.history.records import UNKNOWN, HoldRecord
from devledger.history.trials import Scope
from devledger.history.usage import DEFAULT_GROUPINGS
from devledger.queries.past import HistorySource
from devledger.queries.query import GapReason
from devledger.web import answers, bills
from devledger.web.explanations import Explainer
from devledger.web.ranking import answer_suspects

MAX_ANSWERS_OF_A_KIND = 300
SECONDS_FOR_A_KIND = 5.0
"""No further answer of a kind is begun after this long. On a large past, a single verdict takes seconds."""
_MAX_ROWS_OF_A_PAIR = 2_000
_CHANGES_SEARCHED = 50


@dataclass(frozen=True)
class Exporter:
    explainer: Explainer
    prices: PriceList | None

    async def collect_answers(self, past: HistorySource, wanted: Filter) -> Json:
        """`wanted` has the period. The source must have all time, as a verdict and a device's life need it."""
        own_holds = wanted.replace(namespace=wanted.namespace or past.namespace)
        failed_holds = list(await past.tier.holds(own_holds.replace(failed=True), MAX_ANSWERS_OF_A_KIND))
        suspects = await answer_suspects(past, wanted, {})
        device_names = _iter_device_names(past, own_holds, suspects["rows"], failed_holds)
        recorded = {
            "suspects": suspects,
            "usage": await self._collect_bills(past, wanted),
            "verdicts": await self._collect_verdicts(past, wanted, failed_holds),
            "devices": await self._collect_devices(past, wanted, device_names),
        }

        timeline = await answers.answer_timeline(past, wanted, {})  # It is by far the largest, so it comes last.
        is_cut = any(gap["reason"] is GapReason.LIST_CUT for gap in timeline["gaps"])
        evidence = await _collect_evidence(past, wanted, suspects["rows"]) if is_cut else []
        return recorded | {"timeline": timeline, "evidence": evidence}

    async def _collect_bills(self, past: HistorySource, wanted: Filter) -> Json:
        """Returns the bills by their `by` parameter, and the groupings that the page can offer."""
        groupings = await bills.list_groupings(past, wanted)
        bill_by_keys = {}
        for by in [DEFAULT_GROUPINGS, *((grouping,) for grouping in groupings)]:
            bill_by_keys[",".join(by)] = await bills.compute_bill(self.prices, past, wanted, by)

        # A pair has at least as many rows as either of its keys.
        short_groupings = [key for key in groupings if bill_by_keys[key]["rowCount"] <= _MAX_ROWS_OF_A_PAIR]
        pairs = [pair for pair in permutations(short_groupings, 2) if pair != DEFAULT_GROUPINGS]
        pairs.sort(key=lambda pair: "device" in pair or "node" in pair)
        budget = _Budget()
        for pair in pairs:
            if not budget.allow_another():
                break
            with suppress(InputError):  # The archive refuses a bill with too many rows.
                bill = await bills.compute_bill(self.prices, past, wanted, pair)
                if bill["rowCount"] <= _MAX_ROWS_OF_A_PAIR:
                    bill_by_keys[",".join(pair)] = bill
        return {"groupings": groupings, "bills": bill_by_keys}

    async def _collect_verdicts(self, past: HistorySource, wanted: Filter, failed_holds: list[HoldRecord]) -> Json:
        """Returns the verdicts on the latest failed pods and on their owners, by NAMESPACE/KIND/NAME."""
        subjects = []
        for hold in failed_holds:
            subjects.append((hold.namespace, f"pod/{hold.pod_uid}"))
            if hold.owner:
                subjects.append((hold.namespace, hold.owner))

        verdicts = {}
        budget = _Budget()
        for namespace, name in dict.fromkeys(subjects):
            if not budget.allow_another():
                break
            with suppress(InputError):
                subject = wanted.replace(namespace=namespace)
                verdicts[f"{namespace}/{name}"] = await self.explainer.answer_why(past, subject, {"name": name})
        return verdicts

    async def _collect_devices(self, past: HistorySource, wanted: Filter, names: AsyncIterator[str]) -> Json:
        """Returns the devices' pages, and the position of a page by each name that the page's links use for it."""
        pages: list[Json] = []
        position_by_name: dict[str, int] = {}
        budget = _Budget()
        async for name in names:
            if name in position_by_name:
                continue
            if not budget.allow_another():
                break
            with suppress(InputError):
                page = await self.explainer.answer_device(past, wanted, {"name": name})
                if not page["rows"]:
                    continue
                position = position_by_name.setdefault(page["hardwareID"], len(pages))
                if position == len(pages):
                    pages.append(page)
                position_by_name[name] = position_by_name[page["name"]] = position
        return {"pages": pages, "positions": position_by_name}


class _Budget:
    """Bounds the size and the time of one kind of answers."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + SECONDS_FOR_A_KIND
        self._count = 0

    def allow_another(self) -> bool:
        self._count += 1
        return self._count <= MAX_ANSWERS_OF_A_KIND and time.monotonic() < self._deadline


async def _iter_device_names(
    past: HistorySource, wanted: Filter, suspects: list[Json], failed_holds: list[HoldRecord]
) -> AsyncIterator[str]:
    """Yields first the suspects, then the devices of the latest changes, failures and holds, and then all others."""
    for suspect in suspects:
        if suspect["scope"] == Scope.DEVICE:
            yield suspect["hardwareID"]
    if wanted.namespace is None:
        with suppress(ForbiddenError):
            for change in await past.tier.changes(wanted, _CHANGES_SEARCHED):
                if change.hardware_id:
                    yield change.hardware_id

    for hold in [*failed_holds, *await past.tier.holds(wanted, MAX_ANSWERS_OF_A_KIND)]:
        for name in _iter_names_in_hold(hold):
            yield name

    if wanted.namespace is None:
        with suppress(ForbiddenError):
            for node in (await past.tier.names(None)).nodes:
                for _, row in (await past.read_census(node)).devices:
                    yield display_name(node, row.id)


def _iter_names_in_hold(hold: HoldRecord) -> Iterator[str]:
    for use in hold.uses:
        if use.id != UNKNOWN:
            yield use.hardware_id
            yield display_name(hold.node, use.id)
        if use.parent:
            yield display_name(hold.node, use.parent)


async def _collect_evidence(past: HistorySource, wanted: Filter, suspects: list[Json]) -> list[Json]:
    """Returns the timeline of each suspect, for a file whose main timeline lacks the older holds."""
    evidence = []
    row_count = 0
    for suspect in suspects:
        if row_count >= answers.MAX_TIMELINE_ROWS:
            break
        params = suspect["timeline"]
        of_suspect = wanted.replace(devices=(params["device"],) if "device" in params else (), node=params.get("node"))
        timeline = await answers.answer_timeline(past, of_suspect, {})
        row_count += len(timeline["rows"])
        evidence.append({"params": params, "timeline": timeline})
    return evidence
