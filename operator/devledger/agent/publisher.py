"""Writes the agent's part of the inventory's status.

The publisher compares the status that the snapshot calls for with the one that the API server has, and patches the
fields that differ. Between writes it batches: a new assignment or a first fault goes out at once, and anything else
waits a moment for further changes. `run` ends when it is cancelled.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus

from devledger.agent.assignment_encoder import AssignmentEncoder
from devledger.agent.loop import NodeLoop
from devledger.agent.observers.node import Observers
from devledger.api.model import Json, now
from devledger.api.status import AgentStatus, Change
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, BadRequestError, ForbiddenError, InvalidError
from devledger.cluster.kinds import INVENTORIES
from devledger.cluster.patches import compute_merge_patch
from devledger.cluster.retry import retry_until_done
from devledger.history.buffer import identify_hold
from devledger.ledger import report
from devledger.ledger.changes import ChangeLog
from devledger.ledger.observations import Published
from devledger.ledger.shown import is_past
from devledger.ledger.snapshot import NodeSnapshot
from devledger.runtime.process import wait_and_clear

_BATCH_SECONDS = 0.25
_INCOMPLETE_POD_SECONDS = 0.5  # How long a new assignment waits for those of its pod's other containers.
_KUBELET_HEAD_START_SECONDS = 0.02  # Lets the device plugin tell the kubelet about a new device first.
_FIRST_SCAN_TIMEOUT_SECONDS = 30
_MAX_OBJECT_BYTES = 1_400_000  # etcd accepts 1.5 MiB, and the operator's fields need some of that.
_REFUSAL_GRACE_SECONDS = 3
_MAX_REFUSAL_LENGTH = 1024
_MAPPING_FIELDS = frozenset({"summary", "on_change", "profile_versions"})


def find_changed_fields(published: AgentStatus, wanted: AgentStatus) -> set[str]:
    """Returns the names of the fields to write.

    It returns none if the write would only remove ended assignments and old changes. Such a clean-up can wait for the
    next write that has a better reason.
    """
    fields = {name for name in AgentStatus.model_fields if getattr(wanted, name) != getattr(published, name)}
    if fields - {"assignments", "changes"} or published.changes[-1:] != wanted.changes[-1:]:
        return fields

    wanted_keys = {identify_hold(assignment) for assignment in wanted.assignments}
    after_cleanup = []
    for assignment in published.assignments:
        if assignment.ended_at is None or identify_hold(assignment) in wanted_keys:
            after_cleanup.append(assignment)
    if after_cleanup == wanted.assignments:
        return set()
    return fields


def _build_status_patch(published: AgentStatus, wanted: AgentStatus, fields: set[str], assignments: list[Json]) -> Json:
    """`assignments` are those of `wanted`, already serialized."""
    # A merge patch replaces a list completely. Old values matter only for mappings, whose lost keys must be nulled.
    old_mappings = published.model_dump(mode="json", exclude_defaults=True, include=fields & _MAPPING_FIELDS)
    new_values = wanted.model_dump(mode="json", exclude_defaults=True, include=fields - {"assignments"})
    if "assignments" in fields and assignments:
        new_values["assignments"] = assignments
    # A field that is back at its default is absent from `new_values`, so it stays null and is removed.
    nulls = {AgentStatus.model_fields[name].alias or name: None for name in fields}
    return nulls | compute_merge_patch(old_mappings, new_values)


def _is_refusal(error: ApiError) -> bool:
    """Whether the API server rejects this status, as opposed to being unavailable or busy."""
    if isinstance(error, BadRequestError | ForbiddenError | InvalidError):
        return True
    # These two statuses have no error type of their own.
    return error.status in (HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.INTERNAL_SERVER_ERROR)


def _is_partly_allocated(snapshot: NodeSnapshot, pod_uid: str) -> bool:
    pod = snapshot.seen.pods.by_uid.get(pod_uid)
    return pod is not None and next(snapshot.list_unallocated_requests(pod), None) is not None


class Publisher:
    def __init__(
        self, client: Client, loop: NodeLoop, observers: Observers, on_published: Callable[[Sequence[Change]], None]
    ) -> None:
        """`on_published` is called with the inventory's changes each time that the inventory is up to date."""
        self.refusal: str | None = None
        """The API server's error message, once it has been refusing the status for some seconds."""
        self.refusal_changed = asyncio.Event()
        self._client = client
        self._loop = loop
        self._observers = observers
        self._inventory = observers.inventory
        self._on_published = on_published
        self._change_log = ChangeLog()
        self._encoder = AssignmentEncoder()
        self._saved_devices = loop.snapshot.list_known_devices()
        """The devices in the state file. They are needed once, to resume the change log."""
        self._refused_since: float | None = None
        self._fault_burst_ends_at = 0.0
        """Until this monotonic time, a fault belongs to a burst whose first fault is already published."""

    async def run(self) -> None:
        await self._wait_for_complete_snapshot()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_change_log_current())
            with self._loop.subscribe() as stepped:
                while True:
                    snapshot = self._loop.snapshot
                    revision = self._inventory.revision
                    await retry_until_done("writing the inventory's status")(self._write)
                    while self._gives_same_status(snapshot) and revision == self._inventory.revision:
                        await wait_and_clear(stepped, None)
                    await self._wait_for_batch(stepped)

    def _gives_same_status(self, earlier: NodeSnapshot) -> bool:
        """Tells without building the status that it is still that of `earlier`, as it is after most readings."""
        latest = self._loop.snapshot
        if latest is earlier:
            return True
        if latest.seen.device_use is earlier.seen.device_use or not latest.differs_only_in_readings(earlier):
            return False
        list_measuring = self._observers.device_use.list_measuring
        return list_measuring(latest) == list_measuring(earlier)

    async def _wait_for_complete_snapshot(self) -> None:
        """Waits until every input has been read once, so that a restart does not publish an incomplete status."""
        for watch in self._observers.watches.values():
            await watch.synced.wait()
        await self._observers.allocations.first_probe_done.wait()
        await self._loop.started.wait()
        self._loop.step()
        host = self._observers.host

        def uses_latest_spec(snapshot: NodeSnapshot) -> bool:
            return host.is_current and snapshot.seen.configuration is host.configuration

        await self._loop.until(uses_latest_spec, _FIRST_SCAN_TIMEOUT_SECONDS)

    async def _keep_change_log_current(self) -> None:
        """Runs apart from the writes, so that a change is logged even while they fail."""
        async for _ in self._loop.snapshots():
            await asyncio.sleep(_KUBELET_HEAD_START_SECONDS)
            self.update_change_log(self._loop.snapshot)

    def update_change_log(self, snapshot: NodeSnapshot) -> ChangeLog:
        """Logs how the snapshot's devices differ from the last ones, and returns the log."""
        inventory = self._inventory
        rows = snapshot.index.rows
        if inventory.status_to_resume:
            known_devices = [*rows.devices, *self._saved_devices]
            self._change_log = self._change_log.resume_from(inventory.status_to_resume, known_devices)
            inventory.status_to_resume = None
            self._saved_devices = []
        self._change_log = self._change_log.record_errors(snapshot.errors.changes)
        live_holds = snapshot.ledger.in_use
        self._change_log = self._change_log.record_suspects(inventory.suspects, live_holds, now())
        self._change_log = self._change_log.record_idle_holds(snapshot.activity, live_holds, now())
        self._change_log = self._change_log.record_unheld_uses(snapshot.strangers.shown, live_holds, now())
        self._change_log = self._change_log.record_changes(rows.present, live_holds, inventory.handled_sequence, now())
        return self._change_log

    async def _wait_for_batch(self, stepped: asyncio.Event) -> None:
        """Waits until the next write is due.

        A new assignment is due as soon as all containers of its pod have their devices. The first fault of a burst is
        due at once. Anything else waits a moment, so that it can share a write with what follows.
        """
        published_keys = {
            (assignment.pod_uid, assignment.container, assignment.resource, assignment.claim)
            for assignment in self._inventory.published.assignments
        }
        published_blocker_uids: set[str] = set()
        for entry in self._inventory.published.blocking:
            published_blocker_uids.update(blocker.pod_uid for blocker in entry.blockers)
        started_at = time.monotonic()
        batch_delay = self._loop.compute_batch_delay(_BATCH_SECONDS)
        while True:
            snapshot = self._loop.snapshot
            new_pod_uids = set()
            for key, hold in snapshot.ledger.live.items():
                if key not in published_keys and key.pod_uid not in published_blocker_uids and hold.has_devices:
                    new_pod_uids.add(hold.assignment.pod_uid)

            if any(_is_partly_allocated(snapshot, uid) for uid in new_pod_uids):
                delay = _INCOMPLETE_POD_SECONDS
            elif new_pod_uids or self._starts_fault_burst(snapshot):
                delay = 0
            else:
                delay = batch_delay

            seconds_left = started_at + delay - time.monotonic()
            if seconds_left <= 0:
                return
            await wait_and_clear(stepped, seconds_left)

    def _starts_fault_burst(self, snapshot: NodeSnapshot) -> bool:
        return snapshot.index.flaps.last_failure_at > self._fault_burst_ends_at

    async def _write(self) -> None:
        snapshot = self._loop.snapshot
        inventory = self._inventory
        if self._starts_fault_burst(snapshot):
            burst_seconds = self._loop.compute_batch_delay(_BATCH_SECONDS)
            self._fault_burst_ends_at = snapshot.index.flaps.last_failure_at + burst_seconds
        if inventory.uid is None:
            return

        complete_status = report.build_agent_status(snapshot, self.update_change_log(snapshot))
        measuring = self._observers.device_use.list_measuring(snapshot)
        if measuring is None:  # A restarted agent keeps the report of its last run until it has taken a reading.
            measuring = inventory.published.measuring
        complete_status = complete_status.replace(measuring=measuring)
        encoded = self._encoder.encode(complete_status.assignments)
        # Assignments are never left out, so only the rest of the status is measured and shrunk.
        spare_bytes = _MAX_OBJECT_BYTES - inventory.bytes_without_status - encoded.byte_count
        rest = report.shrink_to_fit(complete_status.replace(assignments=[]), spare_bytes)
        wanted = rest.replace(assignments=complete_status.assignments)
        fields = find_changed_fields(inventory.published, wanted)
        if fields:
            status_patch = _build_status_patch(inventory.published, wanted, fields, encoded.items)
            patch = {"metadata": {"uid": inventory.uid}, "status": status_patch}
            try:
                request = self._client.patch(INVENTORIES, snapshot.seen.node, patch, subresource="status")
                await inventory.track_write(wanted, request)
            except ApiError as error:
                if _is_refusal(error):
                    self._update_refusal(str(error))
                raise
            if any(is_past(hold) for hold in snapshot.ledger.ended):
                self._loop.tell(Published())
        self._update_refusal(None)
        self._on_published(wanted.changes)

    def _update_refusal(self, message: str | None) -> None:
        """Takes a refused write's message, or None after a success. A brief refusal is not reported."""
        lasting_refusal = None
        if message:
            self._refused_since = self._refused_since or time.monotonic()
            if time.monotonic() - self._refused_since > _REFUSAL_GRACE_SECONDS:
                lasting_refusal = message[:_MAX_REFUSAL_LENGTH]
        else:
            self._refused_since = None

        was_refused = self.refusal is not None
        is_refused = lasting_refusal is not None
        if is_refused != was_refused:
            self.refusal = lasting_refusal
            self.refusal_changed.set()
