"""The archive's copier and router on SQLite, with an API server in memory and a clock that the test moves."""

import asyncio
import json
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlencode

from aiohttp.test_utils import make_mocked_request
from sqlalchemy import event

from devledger.api.model import format_time
from devledger.archive.answers import Answers
from devledger.archive.copier import Copier
from devledger.archive.resources import build_resources
from devledger.archive.router import Router
from devledger.archive.store.store import Store
from devledger.cluster import kinds
from tests.support.clock import ManualClock, settle
from tests.support.memory_client import MemoryClient
from tests.unit.archive.store.builders import at

DAY = 86400
START = 100
"""The second at which the clock starts, as `builders.at` counts."""


class InlineExecutor(ThreadPoolExecutor):
    """Runs the copier's database calls on the event loop, where `settle` can see when they are done."""

    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


class Reply(NamedTuple):
    status: int
    body: dict
    warnings: list[str]

    def values(self, field):
        assert self.status == 200, self.body
        return [item.get(field) for item in self.body["items"]]


class ArchiveWorld:
    def __init__(self, database_file):
        self.clock = ManualClock(at(START))
        self.client = MemoryClient(self.clock)
        self.store = Store(f"sqlite:///{database_file}")
        self.database_state = "up"
        """`up`, `read-only` or `down`."""
        self._task = None
        event.listen(self.store._database.engine, "before_cursor_execute", self._refuse_statement, retval=True)

    def _refuse_statement(self, _connection, _cursor, statement, parameters, *_):
        """Swaps a statement for one that SQLite refuses, so that a real driver error takes its usual way."""
        is_write = statement == "BEGIN IMMEDIATE"
        if self.database_state == "down" or (self.database_state == "read-only" and is_write):
            return "SELECT * FROM outage", ()
        return statement, parameters

    async def start(self, retention=DAY, own_clock=None):
        """`own_clock` is that of the archive's machine, if it differs from the API server's."""
        self.copier = Copier(self.client, self.store, retention, 60, own_clock or self.clock)
        resources = build_resources(Answers(self.client, self.store, self.copier))
        self.router = Router(self.client, resources, self.copier.clock)
        self._task = asyncio.create_task(self.copier.run())
        await settle()

    async def stop(self):
        """Also raises whatever has crashed the copier."""
        if self._task:
            self._task.cancel()
            with suppress(asyncio.CancelledError):
                await self._task

    async def put(self, model):
        """Stores a DeviceHistory or DeviceInventory, and lets the archive react."""
        kind = {"DeviceHistory": kinds.HISTORIES, "DeviceInventory": kinds.INVENTORIES}[type(model).__name__]
        self.client.put(kind, model.to_json())
        await settle()

    async def delete(self, kind, name):
        self.client.remove(kind, name)
        await settle()

    def create_namespace(self, name, second=0):
        self.client.put(kinds.NAMESPACES, {"metadata": {"name": name, "creationTimestamp": format_time(at(second))}})

    async def request(self, path, method="GET", headers=None, **query):
        response = await self.router.handle(make_mocked_request(method, f"{path}?{urlencode(query)}", headers))
        warnings = [json.loads(header.removeprefix("299 - ")) for header in response.headers.getall("Warning", [])]
        return Reply(response.status, json.loads(response.body), warnings)

    async def list(self, kind, namespace=None, **options):
        return await self.request(kind.path(namespace), **options)

    async def pods(self, namespace=None, **query):
        """Returns the pods of the listed holds, the latest start first."""
        return (await self.list(kinds.HOLDS, namespace, **query)).values("pod")

    async def status(self):
        (status,) = (await self.list(kinds.ARCHIVE_STATUSES)).body["items"]
        return status
