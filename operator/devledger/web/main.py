"""Puts the page together, on a cluster or on a file of histories, to be served or exported."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.history.filters import Filter
from devledger.queries.census import Scope, from_inventories
from devledger.queries.past import Past, with_past
from devledger.queries.reader import Reader
from devledger.queries.saved import read_past
from devledger.web import answers, server
from devledger.web.answers import Params
from devledger.web.document import document
from devledger.web.fleet import LiveFleet, of_census, read_fleet
from devledger.web.mirror import mirrored

_WithPast = Callable[[Filter, Callable[[Past], Awaitable[Json]]], Awaitable[Json]]


@dataclass(frozen=True)
class Page:
    fleet: server.Question
    with_past: _WithPast
    scope: Scope

    async def serve(self, port: int, announce: Callable[[str], None]) -> None:
        views = answers.timeline, answers.search, answers.usage, answers.suspects
        questions: dict[str, server.Question] = {view.__name__: partial(self._ask, view) for view in views}
        await server.serve(questions | {"fleet": self.fleet}, port, announce)

    async def export(self, period: Params) -> str:
        return document({"fleet": await self.fleet({}), **await self._ask(answers.recorded, period)}).html

    async def _ask(self, view: answers.View, params: Params) -> Json:
        wanted = answers.filter_of(params, self.scope.only)
        return await self.with_past(wanted, lambda past: view(past, wanted, params))


def of_file(path: str, scope: Scope) -> Page:
    past = read_past(path, Filter(namespace=scope.only))
    present = of_census(from_inventories(past.inventories), scope) | {"fromFile": True, "revision": 0, "gone": []}

    async def fleet(params: Params) -> Json:
        return present | {"nodes": []} if "after" in params else present

    return Page(fleet, lambda _, work: work(past), scope)


def _pasts(reader: Callable[[], Reader], scope: Scope) -> _WithPast:
    return lambda wanted, work: with_past(reader(), wanted, work, everywhere=scope.all_namespaces)


def of_cluster(client: Client, scope: Scope) -> Page:
    """It lists anew for each answer, which is all that an export needs."""
    return Page(lambda _: read_fleet(Reader(client), scope), _pasts(partial(Reader, client), scope), scope)


@asynccontextmanager
async def following(client: Client, scope: Scope) -> AsyncIterator[Page]:
    """It watches the cluster until the block ends."""
    async with mirrored(client) as mirror:
        live = LiveFleet(mirror, scope)

        async def fleet(params: Params) -> Json:
            after = params.get("after", "")
            news, trouble = await live.since(int(after) if after.isdecimal() else -1), mirror.trouble()
            return news | {"trouble": trouble and server.trouble(trouble)}

        yield Page(fleet, _pasts(mirror.reader, scope), scope)
