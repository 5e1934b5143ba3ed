"""Cleans up after a supervisor, however that ended: `janitor PROCESS_GROUP [CGROUP ...]`.

The supervisor starts the janitor and holds the other end of its standard input, so the janitor reads end-of-file even
after a kill -9. It then kills the supervisor's process group and removes the cgroups. It shares the lock on the
sandbox's folder, so whoever gets that lock knows that nothing is left.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path

from devledger.sandbox import cgroups


def main() -> None:
    process_group = int(sys.argv[1])
    groups = [Path(group) for group in sys.argv[2:]]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.read()
    # The group's ID cannot have been reused, because it is also the ID of this process's session.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process_group, signal.SIGKILL)
    cgroups.remove(groups)


if __name__ == "__main__":
    main()
