"""`Tally`: the running totals of one hold on one device, and what its assignment shows of them.

Measured time without work first collects in a quiet stretch. If the pod works again before that stretch is as long as
`--idle-after`, it was a pause, and counts as active. Otherwise all of it is an idle period. Durations are sums of the
readings' intervals, which come from the monotonic clock, so setting the node's clock changes none of them.
"""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from devledger.api.activity import DeviceActivity
from devledger.ledger.activity.intervals import Interval, Verdict

JOULES_PER_WATT_HOUR = 3600

UNMEASURED_LIMIT_SECONDS = 600
"""A running agent stops calling a device idle when it has been unable to measure it for this long."""

# Readers take a device to have been idle ever since `countedUntil`. Gaps in the measurements make that an overestimate,
# which is corrected once it is this large. A routine restart of the agent stays below it, and so writes nothing.
_MAX_OVERESTIMATE_SECONDS = 900

# The start and the end of a hold fall between two readings, so a hold is never measured entirely.
_UNMEASURED_EDGES_SECONDS = 60
_MIN_COVERAGE = 0.9


@dataclass(frozen=True, slots=True)
class Tally:
    """The state file stores these fields by name, except the last three."""

    active_seconds: float = 0
    idle_seconds: float = 0
    """The measured time in the idle periods that are over."""
    quiet_seconds: float = 0
    """The measured time in the present quiet stretch."""
    quiet_since: datetime | None = None
    is_idle: bool = False
    """Whether the quiet stretch has become an idle period."""
    is_stale: bool = False
    """Whether the device is idle, but has not been measured for too long to say so."""
    has_worked: bool = False
    peak_memory_mib: int | None = None
    energy_joules: float = 0
    metered_seconds: float = 0
    """The time that `energy_joules` covers."""
    was_shared: bool = False
    """Whether somebody else has had, or may have had, a part in the device's energy."""
    busy_seconds: float = 0
    """For about how long the pod has kept the device busy since the agent started."""
    memory_mib: int | None = None
    """The pod's memory in the latest reading."""
    measured_at: float | None = None
    """The monotonic time of the last measured interval, or else of the first step of this run of the agent."""

    @property
    def total_idle_seconds(self) -> float:
        return self.idle_seconds + self.quiet_seconds if self.is_idle else self.idle_seconds

    @property
    def is_measured(self) -> bool:
        """Whether work could be told from rest at any time."""
        return self.active_seconds + self.idle_seconds + self.quiet_seconds > 0

    @property
    def idle_since(self) -> datetime | None:
        return self.quiet_since if self.is_idle and not self.is_stale else None

    def add(self, interval: Interval, ended_at: datetime, clock: float, idle_after: float) -> "Tally":
        """Returns the tally with one more interval. `clock` is its end in monotonic seconds."""
        tally = self._add_memory_and_energy(interval)
        if interval.verdict is Verdict.UNMEASURED:
            return tally
        if interval.verdict is Verdict.QUIET:
            quiet_seconds = self.quiet_seconds + interval.seconds
            return replace(
                tally,
                quiet_seconds=quiet_seconds,
                quiet_since=self.quiet_since or _to_whole_seconds(ended_at - timedelta(seconds=interval.seconds)),
                is_idle=self.is_idle or quiet_seconds >= idle_after,
                is_stale=False,
                measured_at=clock,
            )
        if interval.verdict is Verdict.WORKED:
            tally = replace(
                tally,
                has_worked=True,
                active_seconds=self.active_seconds + interval.seconds,
                busy_seconds=self.busy_seconds + (interval.busy_seconds or 0),
            )
        return replace(tally._end_quiet_stretch(), measured_at=clock)

    def _add_memory_and_energy(self, interval: Interval) -> "Tally":
        peak_memory_mib = self.peak_memory_mib
        if interval.memory_mib is not None:
            peak_memory_mib = max(peak_memory_mib or 0, interval.memory_mib)
        is_metered = interval.energy_joules is not None
        return replace(
            self,
            memory_mib=interval.memory_mib,
            peak_memory_mib=peak_memory_mib,
            energy_joules=self.energy_joules + (interval.energy_joules or 0),
            metered_seconds=self.metered_seconds + (interval.seconds if is_metered else 0),
            was_shared=self.was_shared or interval.is_shared,
        )

    def _end_quiet_stretch(self) -> "Tally":
        """A short stretch is a pause only in work that was seen. Otherwise nobody can say what it was."""
        is_pause = self.has_worked and not self.is_idle
        return replace(
            self,
            active_seconds=self.active_seconds + (self.quiet_seconds if is_pause else 0),
            idle_seconds=self.total_idle_seconds,
            quiet_seconds=0,
            quiet_since=None,
            is_idle=False,
            is_stale=False,
        )

    def expire(self, clock: float) -> "Tally":
        """Marks an idle device as stale if it has not been measured for too long. Mostly it returns the same tally."""
        if self.measured_at is None:
            return replace(self, measured_at=clock)
        if self.idle_since and clock - self.measured_at > UNMEASURED_LIMIT_SECONDS:
            return replace(self, is_stale=True)
        return self

    def with_clock_step(self, seconds: int) -> "Tally":
        """Moves the start of the quiet stretch along with the node's clock, so that its length stays true."""
        if self.quiet_since is None:
            return self
        return replace(self, quiet_since=self.quiet_since + timedelta(seconds=seconds))

    # What the assignment shows

    def show_while_running(self, device_id: str, shown: DeviceActivity | None, now: datetime) -> DeviceActivity | None:
        """Returns the entry of a live hold. That is `shown`, the present one, unless there has been a transition."""
        if not self.total_idle_seconds:
            return None
        if shown and shown.idle_since == self.idle_since:
            overestimate = _estimate_idle_seconds(shown, now) - self.total_idle_seconds
            if abs(overestimate) <= _MAX_OVERESTIMATE_SECONDS:
                return shown
        return DeviceActivity(
            device=device_id,
            idle_since=self.idle_since,
            idle_seconds=round(self.total_idle_seconds),
            counted_until=_to_whole_seconds(now) if self.idle_since else None,
            active_seconds=round(self.active_seconds),
            peak_memory_mib=self._find_credible_peak(),
        )

    def summarise(self, device_id: str, held_for_seconds: float) -> DeviceActivity | None:
        """Returns the entry of a hold that has ended, or None if nothing was measured."""
        final = self
        if not self.has_worked and _covers(self.quiet_seconds, held_for_seconds):
            final = replace(self, is_idle=True)  # It was too short to be reported, but it was idle from start to end.
        final = final._end_quiet_stretch()

        energy_wh = None
        if not self.was_shared and _covers(self.metered_seconds, held_for_seconds):
            energy_wh = round(self.energy_joules / JOULES_PER_WATT_HOUR, 3)
        summary = DeviceActivity(
            device=device_id,
            idle_since=self.idle_since,
            idle_seconds=round(final.idle_seconds) if final.is_measured else None,
            active_seconds=round(final.active_seconds) if final.is_measured else None,
            peak_memory_mib=self._find_credible_peak(),
            energy_wh=energy_wh,
        )
        return None if summary == DeviceActivity(device=device_id) else summary

    def _find_credible_peak(self) -> int | None:
        """A pod that has worked has had memory. If no reading found any, its processes ran between the readings."""
        if self.peak_memory_mib == 0 and (self.has_worked or not self.is_measured):
            return None
        return self.peak_memory_mib

    def catch_up_with(self, published: DeviceActivity, measured_until: datetime) -> "Tally":
        """Returns the tally with what an earlier run of the agent has published, if that is newer than the tally.

        Idle time only grows, so it tells which of the two is newer without trusting a clock. The earlier run has
        watched the device until `measured_until`.
        """
        if (published.idle_seconds or 0) <= round(self.total_idle_seconds):
            return self
        active_seconds = max(self.active_seconds, published.active_seconds or 0)
        peaks = [peak for peak in (self.peak_memory_mib, published.peak_memory_mib) if peak is not None]
        return replace(
            self,
            active_seconds=active_seconds,
            idle_seconds=_estimate_idle_seconds(published, measured_until),
            quiet_seconds=0,
            quiet_since=published.idle_since,
            is_idle=published.idle_since is not None,
            is_stale=False,
            has_worked=active_seconds > 0,
            was_shared=self.was_shared or not self.metered_seconds,  # The inventory does not tell.
            peak_memory_mib=max(peaks, default=None),
        )


def _estimate_idle_seconds(entry: DeviceActivity, now: datetime) -> float:
    """Returns the idle time that a reader of a live hold's entry arrives at."""
    seconds: float = entry.idle_seconds or 0
    if entry.counted_until:
        seconds += max((now - entry.counted_until).total_seconds(), 0)
    return seconds


def _covers(measured_seconds: float, held_for_seconds: float) -> bool:
    """Tells whether a measurement can stand for the entire hold."""
    return measured_seconds > 0 and measured_seconds >= _MIN_COVERAGE * held_for_seconds - _UNMEASURED_EDGES_SECONDS


def _to_whole_seconds(moment: datetime) -> datetime:
    return moment.replace(microsecond=0)
