"""Notices when the node's wall clock is set, since that would otherwise change the duration of every running hold.

The state file has the boot that the last agent saw, so a step between two agents is noticed too.
"""

import logging
import time
from pathlib import Path

from devledger.agent.observers.inbox import Inbox
from devledger.ledger.observations import Boot, ClockStepped

log = logging.getLogger(__name__)

_MIN_STEP_SECONDS = 2  # Times are recorded in whole seconds.


def _read_boot_time() -> float:
    """Returns when the node booted, by the wall clock. That changes only when the clock is set.

    NTP's gradual corrections apply to both clocks, and CLOCK_BOOTTIME goes on while the node is suspended.
    """
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def _read_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class ClockObserver:
    def __init__(self, inbox: Inbox, saved: Boot | None) -> None:
        self._inbox = inbox
        boot_id = _read_boot_id()
        self.boot = saved if saved and saved.id == boot_id else Boot(boot_id, _read_boot_time())
        """The boot as of the last report."""
        self.seconds_set_during_outage = self.check()

    def check(self) -> int:
        """Tells the inbox if the clock has been set since the last such report, and returns by how many seconds."""
        boot_time = _read_boot_time()
        step_seconds = round(boot_time - self.boot.time)
        if abs(step_seconds) < _MIN_STEP_SECONDS:
            return 0
        log.warning("the node's clock was set by %+d s; the times of running holds are estimates", step_seconds)
        self.boot = self.boot._replace(time=boot_time)
        self._inbox.tell(ClockStepped(step_seconds))
        return step_seconds
