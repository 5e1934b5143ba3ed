"""A crowd of processes for the agent to look through: `crowd.py COUNT AWAKE DEVICE`, run on a node of the sandbox.

Each has 16 descriptors of the usual kinds. AWAKE of them run for a moment every few seconds, and the rest sleep. One
also has the file DEVICE open. All end with the first, which prints `ready` once they have started.
"""

import ctypes
import os
import signal
import socket
import sys
import time

_WAKE_SECONDS = 5
_PR_SET_PDEATHSIG = 1


def _open_descriptors() -> None:
    """Adds 13 to the three that a process starts with."""
    for _ in range(3):
        for end in socket.socketpair():
            end.detach()
        os.open(sys.executable, os.O_RDONLY)
    os.pipe()
    os.open("/dev/urandom", os.O_RDONLY)
    os.open("/dev/null", os.O_RDONLY)


def main() -> None:
    count, awake_count = int(sys.argv[1]), int(sys.argv[2])
    _open_descriptors()
    libc = ctypes.CDLL(None)
    signal.signal(signal.SIGUSR1, lambda *_: None)
    pids = []
    for _ in range(count - 1):
        pid = os.fork()
        if pid == 0:
            libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            while True:
                signal.pause()
        pids.append(pid)
    os.open(sys.argv[3], os.O_PATH)  # No driver answers to a simulated card, so it cannot be opened for reading.
    print("ready", flush=True)
    while True:
        for pid in pids[:awake_count]:
            os.kill(pid, signal.SIGUSR1)
        time.sleep(_WAKE_SECONDS)


if __name__ == "__main__":
    main()
