"""Notices when the node's wall clock is set, since that would otherwise change the duration of every running hold."""

import logging
import time

from devledger.agent.observers.inbox import Inbox
from devledger.ledger.observations import ClockStepped

log = logging.getLogger(__name__)

_MIN_STEP_SECONDS = 2  # Times are recorded in whole seconds.


def _read_boot_time() -> float:
    """Returns when the node booted, by the wall clock. That changes only when the clock is set.

    NTP's gradual corrections apply to both clocks, and CLOCK_BOOTTIME goes on while the node is suspended.
    """
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


class ClockObserver:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._boot_time = _read_boot_time()

    def check(self) -> None:
        """Tells the inbox if the clock has been set since the last such report."""
        boot_time = _read_boot_time()
        step_seconds = round(boot_time - self._boot_time)
        if abs(step_seconds) >= _MIN_STEP_SECONDS:
            log.warning("the node's clock was set by %+d s; the times of running holds are estimates", step_seconds)
            self._boot_time = boot_time
            self._inbox.tell(ClockStepped(step_seconds))
