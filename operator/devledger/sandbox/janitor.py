"""Clears up after a supervisor, however it ended: `janitor PROCESS_GROUP [CGROUP ...]`.

The supervisor starts it and holds the other end of its standard input. It shares the folder's lock, so whoever gets
that lock knows that nothing is left.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path

from devledger.sandbox import cgroups


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.read()
    # The group's number cannot have been given out again: it is also the number of this process's session.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(int(sys.argv[1]), signal.SIGKILL)
    cgroups.remove([Path(group) for group in sys.argv[2:]])


if __name__ == "__main__":
    main()
