"""Looks inside the containers that hold devices, and tells the node loop which of their files they have.

A container is inspected as soon as its pod's status says that it runs, since one without its device often crashes
within seconds. All are inspected again at intervals. The file system is read in a thread, so no binding waits for it.

A missing file is passed on at once. Good news waits a moment, so that the containers which start together share one
write, and a pod that ends at once costs none. `run` ends when it is cancelled.
"""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path

from devledger.agent.observers.inbox import Inbox
from devledger.devices.container_files import ContainerCheck, Inspection
from devledger.ledger.snapshot import NodeSnapshot
from devledger.ledger.verification import checks, verdicts
from devledger.runtime.process import wait_and_clear
from devledger.sources.host import Host
from devledger.sources.processes.containers import ContainerInspector
from devledger.sources.processes.table import ProcessTable

log = logging.getLogger(__name__)

_BATCH_SECONDS = 2
_PAUSE_SECONDS = 0.1
_REPEAT_SECONDS = 20


class ContainerObserver:
    def __init__(self, proc: Path | None, host: Host, inbox: Inbox) -> None:
        processes = ProcessTable(proc)
        self.inspections: Mapping[int, Inspection] | None = {} if processes.can_see_host() else None
        """What the ledger has been told, by the `order` of each hold. It is None if the agent cannot look."""
        self._inspector = ContainerInspector(processes, host)
        self._inbox = inbox
        self._node: NodeSnapshot | None = None
        self._stepped = asyncio.Event()
        self._found: dict[int, Inspection] = {}
        """The latest inspections, including those that the ledger has yet to be told."""
        self._checked: dict[int, tuple[str, object]] = {}
        """For each hold, the container and the devices that it was last checked with."""
        self._deliver_at = math.inf

    def follow_up(self, node: NodeSnapshot) -> None:
        self._node = node
        self._stepped.set()

    async def run(self) -> None:
        if self.inspections is None:
            return
        repeat_at = time.monotonic() + _REPEAT_SECONDS
        while True:
            await wait_and_clear(self._stepped, max(min(repeat_at, self._deliver_at) - time.monotonic(), 0))
            is_repeat_due = time.monotonic() >= repeat_at
            if is_repeat_due:
                repeat_at = time.monotonic() + _REPEAT_SECONDS
            await self.inspect(repeat=is_repeat_due)
            if time.monotonic() >= self._deliver_at:
                self.deliver()
            await asyncio.sleep(_PAUSE_SECONDS)

    async def inspect(self, *, repeat: bool) -> None:
        """Inspects the containers that are new, or with `repeat` all of them, and notes when the results are due."""
        due = self._plan_checks(repeat=repeat)
        if not due:
            return
        try:
            inspections = await asyncio.to_thread(self._inspector.inspect, list(due.values()))
        except OSError as error:
            log.warning("cannot look inside containers: %s", error)
            return
        for order, inspection in zip(due, inspections, strict=True):
            if inspection is None or inspection == self._found.get(order):
                continue
            self._found[order] = inspection
            delay = 0 if verdicts.judge(inspection) is False else _BATCH_SECONDS
            self._deliver_at = min(self._deliver_at, time.monotonic() + delay)

    def deliver(self) -> None:
        self._deliver_at = math.inf
        self.inspections = dict(self._found)
        self._inbox.wake_loop()

    def _plan_checks(self, *, repeat: bool) -> dict[int, ContainerCheck]:
        node = self._node
        if node is None:
            return {}
        live_orders = {hold.order for hold in node.ledger.live.values()}
        self._found = {order: found for order, found in self._found.items() if order in live_orders}
        self._checked = {order: checked for order, checked in self._checked.items() if order in live_orders}

        due = {}
        for key, hold in node.ledger.live.items():
            container_id = checks.find_running_container_id(hold, node.seen.pods.by_uid.get(key.pod_uid))
            if container_id is None:
                continue
            subject = container_id, hold.resolved
            if repeat or self._checked.get(hold.order) != subject:
                self._checked[hold.order] = subject
                if check := checks.plan_check(node, hold, container_id):
                    due[hold.order] = check
        return due
