"""Computes the list of each kind that the archive serves.

A tenant is a user who lists within one namespace. The router gives such a question a filter with that namespace and
with `created_since`. Its answer, warnings included, must reveal nothing about the pods of other namespaces.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import groupby, islice
from typing import TypeVar

from devledger.api.archive import ArchiveStatus, FreeDevice
from devledger.api.model import Model, format_time
from devledger.archive import free
from devledger.archive.copier import Copier
from devledger.archive.question import Question, encode_continue_token
from devledger.archive.store.database import StoreError
from devledger.archive.store.reading import ChangePlace, HoldPlace
from devledger.archive.store.store import Store
from devledger.archive.wire import Page
from devledger.cluster.client import Client
from devledger.history.filters import Filter
from devledger.history.records import HoldRecord, NodeChange
from devledger.history.suspects import rank
from devledger.history.tenants import redact_for_tenant
from devledger.history.tier import Coverage, MissingPeriod, Ranking
from devledger.history.trials import Suspect
from devledger.history.usage import UsageTotal
from devledger.queries.free import Capacity
from devledger.queries.past import find_coverage_gaps, find_not_recorded_gaps
from devledger.queries.usage_gaps import find_clock_gaps, find_usage_gaps

T = TypeVar("T")
M = TypeVar("M", bound=Model)

_WARNINGS_PER_REASON = 3  # Warnings travel as HTTP headers, so there must be few.


def _build_page(
    rows: Sequence[M], question: Question, place_of: Callable[[M], tuple[object, ...]], warnings: list[str]
) -> Page[M]:
    """Cuts the rows to one page. The caller reads one row too many, which shows whether another page follows."""
    if len(rows) <= question.page_size:
        return Page(rows, warnings=warnings)
    page_rows = rows[: question.page_size]
    if not question.limit:  # A client that did not ask for pages will not look at the token.
        warnings = [f"Only the first {len(page_rows)} are listed. Ask for pages to get the rest.", *warnings]
    return Page(page_rows, encode_continue_token(place_of(page_rows[-1])), warnings)


def _is_wanted(device: FreeDevice, wanted: Filter) -> bool:
    return (
        wanted.node in (None, device.node)
        and wanted.resource in (None, device.resource)
        and wanted.admits_model(device.model)
    )


def _select_own_holds(question: Question) -> Filter | None:
    """Returns a filter for all holds of the tenant who asks, or None if the question is not a tenant's."""
    if question.wanted.created_since is None:
        return None
    return Filter(namespace=question.wanted.namespace, created_since=question.wanted.created_since)


class Answers:
    """Has one method for each kind. A method raises `StoreError` or `ApiError` if it cannot read its source."""

    def __init__(self, client: Client, store: Store, copier: Copier) -> None:
        self._client = client
        self._store = store
        self._copier = copier
        # These threads are separate from the copier's, so that no question delays a copy.
        self._query_threads = ThreadPoolExecutor(3)
        # Questions that take much memory are answered one at a time.
        self._large_query_thread = ThreadPoolExecutor(1)

    async def list_holds(self, question: Question) -> Page[HoldRecord]:
        after = question.decode_continue_token(HoldPlace)
        rows = await self._read_store(lambda: self._store.holds(question.wanted, question.page_size + 1, after))
        is_first_page = after is None
        warnings = await self._build_warnings(question) if is_first_page else []
        return _build_page(rows, question, HoldPlace.of, warnings)

    async def list_changes(self, question: Question) -> Page[NodeChange]:
        after = question.decode_continue_token(ChangePlace)
        rows = await self._read_store(lambda: self._store.changes(question.wanted, question.page_size + 1, after))
        return _build_page(rows, question, ChangePlace.of, [])

    async def list_usage(self, question: Question) -> Page[UsageTotal]:
        options = question.usage
        may_be_large = "device" in options.by or options.unheld
        executor = self._large_query_thread if may_be_large else None
        tally = await self._read_store(
            lambda: self._store.tally_usage(question.wanted, options, question.now), executor
        )
        report = tally.build_empty_report()
        gaps = list(find_usage_gaps(report))
        if question.asks_for_warnings:
            gaps += await find_clock_gaps(self._read_latest_holds, question.wanted, question.now)
        warnings = [gap.message for gap in gaps]
        warnings += await self._build_warnings(question)
        list_fields = report.model_dump(mode="json", exclude={"totals"})
        return Page(tally.iter_totals(), warnings=warnings, list_fields=list_fields)

    async def list_suspects(self, question: Question) -> Page[Suspect]:
        def rank_stored_holds() -> Ranking:
            error_changes = self._store.error_changes(question.wanted)
            return rank(self._store.trials(question.wanted), error_changes)

        ranking = await self._read_store(rank_stored_holds, self._large_query_thread)
        warnings = []
        if ranking.cut_at:
            warnings.append(f"Only holds that ended after {format_time(ranking.cut_at)} were read.")
        warnings += await self._build_warnings(question)
        list_fields = ranking.model_dump(mode="json", exclude={"devices"})
        return Page(ranking.devices, warnings=warnings, list_fields=list_fields)

    async def list_gaps(self, question: Question) -> Page[MissingPeriod]:
        coverage = await self._read_coverage(question, await self._read_own_label_keys(question))
        list_fields = coverage.model_dump(mode="json", exclude={"lapses"})
        if question.asks_for_names:
            known_names = await self._read_store(lambda: self._store.names(_select_own_holds(question)))
            list_fields["names"] = known_names.to_json()
        return Page(coverage.lapses, list_fields=list_fields)

    async def list_status(self, _question: Question) -> Page[ArchiveStatus]:
        """Returns the archive's one status. Unlike the other lists, it also answers while the database is down."""
        problem = self._copier.problem
        try:
            # In a quiet cluster the copier writes nothing, and so would not notice an outage.
            await self._read_store(lambda: self._store.holds(Filter(), 1))
        except StoreError as error:
            problem = problem or str(error)
        url_scheme, _, _ = self._store.name.partition(":")
        status = ArchiveStatus(
            database=url_scheme,
            kept_since=self._copier.kept_since,
            problem=problem,
            behind=[] if problem else await self._copier.find_lagging_nodes(),
        )
        return Page([status])

    async def list_free_devices(self, question: Question) -> Page[FreeDevice]:
        answer = await free.count_in_cluster(
            self._client, self._large_query_thread, free.find_free_devices, question.selector
        )
        devices = [device for device in answer.rows if _is_wanted(device, question.wanted)]
        return Page(devices, warnings=[gap.message for gap in answer.gaps])

    async def list_capacities(self, question: Question) -> Page[Capacity]:
        answer = await free.count_in_cluster(
            self._client, self._large_query_thread, free.count_by_model, question.selector
        )
        gaps = [{"reason": gap.reason, "message": gap.message, "node": gap.node} for gap in answer.gaps]
        list_fields = {"gaps": gaps, "whyEmpty": answer.why_empty}
        return Page(answer.rows, warnings=[gap.message for gap in answer.gaps], list_fields=list_fields)

    async def _read_store(self, read: Callable[[], T], executor: Executor | None = None) -> T:
        """Runs a blocking call of the store in a thread."""
        if not self._copier.migrated:
            raise StoreError(self._copier.problem or "the database is being opened")
        return await asyncio.get_running_loop().run_in_executor(executor or self._query_threads, read)

    async def _read_own_label_keys(self, question: Question) -> list[str]:
        own_holds = _select_own_holds(question)
        if own_holds is None:
            return []
        return await self._read_store(lambda: self._store.label_keys(own_holds))

    async def _read_coverage(self, question: Question, own_label_keys: Sequence[str] = ()) -> Coverage:
        """Returns what the answer to this question may lack. A tenant is told of no label keys but its own."""
        wanted = question.wanted
        namespace_created_at = wanted.created_since
        if namespace_created_at is None:
            return await self._read_complete_coverage(wanted, question)
        # A tenant's node is left out of the filter, since asking node by node would reveal where holds were lost.
        since = max(wanted.since or namespace_created_at, namespace_created_at)
        coverage = await self._read_complete_coverage(Filter(since=since, until=wanted.until), question)
        if coverage.bare_until and coverage.bare_until < since:
            coverage = coverage.replace(bare_until=None)
        return redact_for_tenant(coverage, own_label_keys)

    async def _read_complete_coverage(self, lapse_filter: Filter, question: Question) -> Coverage:
        """Returns the stored lapses that concern the filter, together with what only the copier knows."""
        brief = question.asks_for_brief_gaps
        coverage = await self._read_store(lambda: self._store.coverage(lapse_filter, question.now, brief=brief))
        unready_reasons = {}
        for node, reason in self._copier.unready_reasons.copy().items():
            if question.wanted.node in (None, node):
                unready_reasons[node] = reason
        return coverage.replace(behind=not self._copier.is_caught_up, unready=unready_reasons)

    async def _read_latest_holds(self, wanted: Filter, limit: int) -> list[HoldRecord]:
        return await self._read_store(lambda: self._store.holds(wanted, limit))

    async def _build_warnings(self, question: Question) -> list[str]:
        """Returns the first few messages of each reason for which the answer may be incomplete."""
        if not question.asks_for_warnings:
            return []
        needed_labels = {term.key for term in question.wanted.labels}.union(question.usage.label_keys)
        own_label_keys = await self._read_own_label_keys(question) if needed_labels else []
        coverage = await self._read_coverage(question, own_label_keys)
        all_gaps = [*find_coverage_gaps(coverage), *find_not_recorded_gaps(coverage, question.wanted, needed_labels)]
        warnings = []
        for _reason, gaps in groupby(all_gaps, key=lambda gap: gap.reason):
            for gap in islice(gaps, _WARNINGS_PER_REASON):
                warnings.append(gap.message)
        return warnings
