"""The answer to each kind of question. A tenant's has `created_since`, and must tell nothing of others' pods."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import asdict
from itertools import groupby, islice
from typing import TypeVar

from devledger.api.archive import ArchiveStatus, FreeDevice
from devledger.api.model import Model, format_time
from devledger.archive import free
from devledger.archive.copier import Copier
from devledger.archive.question import Question, token_of
from devledger.archive.store.database import StoreError
from devledger.archive.store.reading import ChangePlace, HoldPlace
from devledger.archive.store.store import Store
from devledger.archive.wire import Page
from devledger.cluster.client import Client
from devledger.history.filters import Filter
from devledger.history.records import HoldRecord, NodeChange
from devledger.history.suspects import rank
from devledger.history.tier import Coverage, Lapse
from devledger.history.trials import Suspect
from devledger.history.usage import Total
from devledger.queries.free import Capacity
from devledger.queries.past import coverage_gaps

T = TypeVar("T")
M = TypeVar("M", bound=Model)


def for_tenant(coverage: Coverage, since_creation: Filter) -> Coverage:
    """Where and when holds were lost tells of others' work. From when the answer is whole does not."""
    latest = max((lapse.until for lapse in coverage.lapses), default=None)
    bare, since = coverage.bare_until, since_creation.since
    return coverage.replace(
        lapses=[Lapse(until=latest)] if latest else [], bare_until=bare if bare and since and bare >= since else None
    )


def _paged(rows: Sequence[M], asked: Question, place: Callable[[M], tuple[object, ...]], told: list[str]) -> Page[M]:
    """`rows` has one more than a page, if there are more."""
    page = rows[: asked.page_size]
    more = token_of(place(page[-1])) if len(rows) > len(page) else None
    cut = [f"Only the first {len(page)} are listed. Ask for pages to get the rest."] if more and not asked.limit else []
    return Page(page, more, [*cut, *told])


class Answers:
    def __init__(self, client: Client, store: Store, copier: Copier) -> None:
        self._client = client
        self._store = store
        self._copier = copier
        # Apart from the copier's threads, so that no question delays a copy. What takes much memory goes one by one.
        self._light, self._heavy = ThreadPoolExecutor(3), ThreadPoolExecutor(1)

    async def holds(self, asked: Question) -> Page[HoldRecord]:
        after = asked.after(HoldPlace)
        rows = await self._read(lambda: self._store.holds(asked.wanted, asked.page_size + 1, after))
        return _paged(rows, asked, HoldPlace.of, [] if after else await self._doubts(asked))

    async def changes(self, asked: Question) -> Page[NodeChange]:
        after = asked.after(ChangePlace)
        rows = await self._read(lambda: self._store.changes(asked.wanted, asked.page_size + 1, after))
        return _paged(rows, asked, ChangePlace.of, [])

    async def usage(self, asked: Question) -> Page[Total]:
        rows = await self._read(lambda: self._store.usage(asked.wanted, asked.by, asked.now))
        return Page(rows, warnings=await self._doubts(asked))

    async def suspects(self, asked: Question) -> Page[Suspect]:
        ranking = await self._read(lambda: rank(self._store.trials(asked.wanted)), self._heavy)
        cut = [f"Only holds that ended after {format_time(ranking.cut_at)} were read."] if ranking.cut_at else []
        facts = ranking.model_dump(mode="json", exclude={"devices"})
        return Page(ranking.devices, warnings=[*cut, *await self._doubts(asked)], facts=facts)

    async def gaps(self, asked: Question) -> Page[Lapse]:
        coverage = await self._coverage(asked)
        return Page(coverage.lapses, facts=coverage.model_dump(mode="json", exclude={"lapses"}))

    async def status(self, _: Question) -> Page[ArchiveStatus]:
        problem = self._copier.problem
        try:
            await self._read(lambda: self._store.holds(Filter(), 1))
        except StoreError as error:
            problem = problem or str(error)
        status = ArchiveStatus(
            database=self._store.name.partition(":")[0],
            kept_since=self._copier.kept_since,
            problem=problem,
            behind=[] if problem else await self._copier.behind(),
        )
        return Page([status])

    async def free_devices(self, asked: Question) -> Page[FreeDevice]:
        answer = await free.counted(self._client, self._heavy, free.devices, asked.selector)
        wanted = asked.wanted
        rows = [
            row
            for row in answer.rows
            if wanted.node in (None, row.node)
            and wanted.resource in (None, row.resource)
            and wanted.model in (None, row.model)
        ]
        return Page(rows, warnings=[gap.message for gap in answer.gaps])

    async def capacities(self, asked: Question) -> Page[Capacity]:
        answer = await free.counted(self._client, self._heavy, free.models, asked.selector)
        facts = {"gaps": list(map(asdict, answer.gaps)), "whyEmpty": answer.why_empty}
        return Page(answer.rows, warnings=[gap.message for gap in answer.gaps], facts=facts)

    async def _read(self, read: Callable[[], T], threads: Executor | None = None) -> T:
        if not self._copier.migrated:
            raise StoreError(self._copier.problem or "the database is being opened")
        return await asyncio.get_running_loop().run_in_executor(threads or self._light, read)

    async def _coverage(self, asked: Question) -> Coverage:
        wanted = asked.wanted
        if created := wanted.created_since:
            wanted = Filter(since=max(wanted.since or created, created))
        coverage = await self._read(lambda: self._store.coverage(wanted, asked.now))
        unready = {node: why for node, why in self._copier.unready.copy().items() if asked.wanted.node in (None, node)}
        coverage = coverage.replace(behind=not self._copier.keeps_up, unready=unready)
        return for_tenant(coverage, wanted) if created else coverage

    async def _doubts(self, asked: Question) -> list[str]:
        """The first few of each kind, since they travel as headers."""
        kinds = groupby(coverage_gaps(await self._coverage(asked)), lambda gap: gap.reason)
        return [gap.message for _, gaps in kinds for gap in islice(gaps, 3)]
