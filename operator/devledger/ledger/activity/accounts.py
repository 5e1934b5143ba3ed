"""`Accounts`: a tally for each measurable device of each live hold, and the step that keeps them current."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime

from devledger.api.activity import DeviceActivity
from devledger.api.status import Assignment
from devledger.devices.device import HostDevice
from devledger.devices.use import Method, UseReading
from devledger.kubelet.allocation import AllocationKey
from devledger.ledger.activity.intervals import DeviceUsers, Interval
from devledger.ledger.activity.tally import Tally
from devledger.ledger.attribution import Attributor
from devledger.ledger.holds import Hold
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.observations import Adopted, ClockStepped, Moment, Observations

# A transition is saved at once, because it changes its hold. An agent that is killed loses this much of the totals.
_SAVE_PERIOD_SECONDS = 300

Tallies = Mapping[str, Tally]
"""The tallies of one hold, by device ID."""


@dataclass(frozen=True)
class Accounts:
    by_order: Mapping[int, Tallies] = field(default_factory=dict)
    """The tallies by the `order` of their hold."""
    reading: UseReading | None = field(default=None, compare=False)
    """The last reading that was added up."""

    @property
    def save_period(self) -> int | None:
        """A number that changes whenever the tallies are due to be saved, which is far less often than they change."""
        if not (self.by_order and self.reading):
            return None
        return int(self.reading.clock // _SAVE_PERIOD_SECONDS)

    @property
    def awaits_first_reading(self) -> bool:
        """Whether an earlier run of the agent has left a device idle. That expires if this run measures nothing."""
        if self.reading is not None:
            return False
        return any(tally.idle_since for tallies in self.by_order.values() for tally in tallies.values())

    def get_tallies(self, hold: Hold) -> Tallies:
        return self.by_order.get(hold.order, {})


def apply_events(accounts: Accounts, ledger: Ledger, seen: Observations, now: datetime) -> Accounts:
    """Applies the events that concern the tallies. `ledger` must have had the same events."""
    for event in seen.news:
        match event:
            case ClockStepped(seconds):
                by_order = {}
                for order, tallies in accounts.by_order.items():
                    by_order[order] = {device: tally.with_clock_step(seconds) for device, tally in tallies.items()}
                accounts = replace(accounts, by_order=by_order)
            case Adopted():
                accounts = _adopt(accounts, ledger, event, now)
    return accounts


def _adopt(accounts: Accounts, ledger: Ledger, adopted: Adopted, now: datetime) -> Accounts:
    """Takes over what the inventory knows beyond the state file. A hold that has ended there has its summary."""
    by_order = {hold.order: accounts.get_tallies(hold) for hold in ledger.live.values()}
    for assignment in adopted.assignments:
        hold = ledger.live.get(_get_key(assignment))
        if hold is None or assignment.ended_at:
            continue
        tallies = dict(by_order[hold.order])
        for entry in assignment.activity:
            tally = tallies.get(entry.device, Tally())
            tallies[entry.device] = tally.catch_up_with(entry, adopted.silent_since or now)
        by_order[hold.order] = tallies
    return replace(accounts, by_order={order: tallies for order, tallies in by_order.items() if tallies})


def _get_key(assignment: Assignment) -> AllocationKey:
    return AllocationKey(assignment.pod_uid, assignment.container, assignment.resource, assignment.claim)


def settle(accounts: Accounts, ledger: Ledger, seen: Observations, now: Moment) -> tuple[Accounts, Ledger]:
    """Adds up a new reading, and puts each transition and the summary of each ended hold into its assignment."""
    accounts, ledger = _close_ended(accounts, ledger)
    is_new_reading = seen.device_use is not accounts.reading
    if seen.device_use and is_new_reading:
        accounts = _add_reading(accounts, ledger, seen, seen.device_use)
    if not (is_new_reading or seen.news or accounts.awaits_first_reading):
        return accounts, ledger

    by_order = {}
    updated = []
    for hold in ledger.live.values():
        tallies = {device_id: tally.expire(now.clock) for device_id, tally in accounts.get_tallies(hold).items()}
        if tallies:
            by_order[hold.order] = tallies
            updated.append(_with_transitions(hold, tallies, now.time))
    return Accounts(by_order, seen.device_use), ledger.update(updated)


def _add_reading(accounts: Accounts, ledger: Ledger, seen: Observations, reading: UseReading) -> Accounts:
    by_order = {order: dict(tallies) for order, tallies in accounts.by_order.items()}
    for hold, device_id, interval in _list_intervals(ledger, seen, reading, accounts.reading):
        tally = accounts.get_tallies(hold).get(device_id, Tally())
        by_order.setdefault(hold.order, {})[device_id] = tally.add(
            interval, reading.time, reading.clock, seen.idle_after_seconds
        )
    return replace(accounts, by_order=by_order)


def _list_intervals(
    ledger: Ledger, seen: Observations, reading: UseReading, previous: UseReading | None
) -> Iterator[tuple[Hold, str, Interval]]:
    """Yields what the reading says about each device of each hold."""
    attributor = Attributor(ledger.live.values(), seen.pods)
    users_by_use: dict[int, DeviceUsers] = {}  # Two rows of one GPU have the same `DeviceUse` object.
    held_devices: list[tuple[Hold, str, DeviceUsers]] = []
    for hold in ledger.live.values():
        for device_id, device in _list_accountable_devices(hold).items():
            use = reading.devices.get(device.hardware)
            if use is None or use.method is Method.OPEN_FILES:
                continue
            if id(use) not in users_by_use:
                previous_use = previous.devices.get(device.hardware) if previous else None
                users_by_use[id(use)] = DeviceUsers(device, use, previous_use, attributor)
            users_by_use[id(use)].holder_uids.add(hold.assignment.pod_uid)
            held_devices.append((hold, device_id, users_by_use[id(use)]))

    for hold, device_id, users in held_devices:
        # The hold's start is by the clock as it was then.
        held_for_seconds = (reading.time - hold.assignment.started_at).total_seconds() - hold.clock_step_seconds
        yield hold, device_id, users.describe_interval(hold.assignment.pod_uid, held_for_seconds)


def _list_accountable_devices(hold: Hold) -> dict[str, HostDevice]:
    """Returns the hold's devices by ID. A pod that only blocks, tests or reserves a device is not expected to work."""
    if hold.is_blocker or hold.is_test or hold.assignment.is_for_others:
        return {}
    return {held.device.row.id: held.device for held in hold.resolved if not held.unknown}


def _with_transitions(hold: Hold, tallies: Tallies, now: datetime) -> Hold:
    """Returns the hold with the entries that its tallies call for. Mostly that is the same object."""
    shown = {entry.device: entry for entry in hold.assignment.activity}
    entries = []
    for device_id in sorted(tallies):
        if entry := tallies[device_id].show_while_running(device_id, shown.get(device_id), now):
            entries.append(entry)
    return hold if entries == hold.assignment.activity else hold.with_assignment(activity=entries)


def _close_ended(accounts: Accounts, ledger: Ledger) -> tuple[Accounts, Ledger]:
    ended_orders = accounts.by_order.keys() - {hold.order for hold in ledger.live.values()}
    if not ended_orders:
        return accounts, ledger
    summarised = []
    for hold in ledger.ended:
        if hold.order in ended_orders:
            summarised.append(hold.with_assignment(activity=_summarise(hold, accounts.get_tallies(hold))))
    remaining = {order: tallies for order, tallies in accounts.by_order.items() if order not in ended_orders}
    return replace(accounts, by_order=remaining), ledger.with_corrected_holds(summarised)


def _summarise(hold: Hold, tallies: Tallies) -> list[DeviceActivity]:
    started_at = hold.assignment.started_at
    ended_at = hold.assignment.ended_at or started_at
    entries = []
    for device_id in sorted(tallies):
        entry = tallies[device_id].summarise(device_id, (ended_at - started_at).total_seconds())
        if entry is None:
            continue
        if entry.idle_since:
            idle_since = entry.idle_since - hold.clock_correction
            entry = entry.replace(idle_since=min(max(idle_since, started_at), ended_at))
        entries.append(entry)
    return entries
