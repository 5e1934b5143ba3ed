"""The sandbox of a scenario, and the processes in it that a scenario starts and stops."""

import asyncio
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks import bare, floor
from benchmarks.bare import Bare
from benchmarks.sightings import until
from devledger.api import names
from devledger.sandbox import installation, lifecycle
from devledger.sandbox.cluster import Sandbox
from devledger.sandbox.options import DRA_GATES, Options
from devledger.sandbox.processes import Component
from tools.manifests import ROOT

WITH_DRA = dict.fromkeys(DRA_GATES, True)


@dataclass(frozen=True)
class Size:
    nodes: int
    idle_seconds: int
    holds: int = 10_000_000


@dataclass(frozen=True)
class Stage:
    sandbox: Sandbox
    admin: Bare

    @property
    def operator(self) -> Component:
        return self.sandbox.operators[0]

    def token(self, account: str, node: str | None = None) -> str:
        """A floor runs under devledger's accounts, so that it meets the same policies and flow control."""
        return self.sandbox.api.issue_token(names.DEFAULT_NAMESPACE, account, node)

    async def start_operator(self) -> float:
        """Returns the time from its start to its readiness, once it also leads and has done all its work."""
        operator = self.operator
        installation.start_operator(self.sandbox.state, self.sandbox.api, operator)
        started = time.monotonic()
        await until("the operator to be ready", lambda: operator.fetch("/readyz")[0] == 200)
        took = time.monotonic() - started
        await until("the operator to be idle", self._operator_is_idle, pause=0.3)
        return took

    def _operator_is_idle(self) -> bool:
        """Its last step is to list the pinned pods, for which the API server may go through all others."""
        listed = self.operator.metric("devledger_api_requests_total", verb="list", resource="pods", code="200")
        return bool(listed) and [each.value for each in self.operator.metrics("devledger_queue_depth")] == [0]

    async def stop_operator(self) -> None:
        await asyncio.to_thread(self.operator.stop)

    @asynccontextmanager
    async def floor(self, token: str, *arguments: str | Path, program: str = floor.__name__) -> AsyncIterator[None]:
        """Runs one half of floor.py, or of a module like it, for the length of the block."""
        sandbox = self.sandbox
        command = [sys.executable, "-m", program, sandbox.server, str(sandbox.authority), *map(str, arguments)]
        name = f"floor-{arguments[0]}"
        earlier = sandbox.process(name).log().count(floor.READY)
        process = sandbox.spawn(name, command, {"TOKEN": token, "PYTHONPATH": str(ROOT)})
        await asyncio.to_thread(process.wait_for, "the floor", lambda: process.log().count(floor.READY) > earlier)
        yield
        if process.status.crashes:
            raise bare.BenchmarkError(f"{process.name} has failed: {process.log()[-2000:]}")
        process.forget()


@asynccontextmanager
async def staged(options: Options) -> AsyncIterator[Stage]:
    """devledger is installed, and not started."""
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as folder,
        lifecycle.running(Path(folder), options.replace(devledger=False, audit=True)) as sandbox,
    ):
        async with bare.connect(sandbox.server, sandbox.authority, sandbox.state.admin_token) as admin:
            yield Stage(sandbox, admin)
