"""How long `devledger devices` takes on a small cluster, beside that of a fixed commit from git history."""

import os
import statistics
import subprocess
import sys
import time

from benchmarks.figures import Figure, milliseconds
from benchmarks.gpu_node import gpu_node
from benchmarks.stage import Size
from tests.upgrade.release import Release

_RUNS = 15
# The last commit whose command line imported everything at its start. The target is a fraction of that cost, so the
# baseline stays here when a release is made.
_BASELINE = "31d9ff5"


def _seconds(env: dict[str, str]) -> float:
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "devledger", "devices"], env=env, check=True, capture_output=True)
    return time.monotonic() - started


async def measure(size: Size) -> list[Figure]:
    release = Release(_BASELINE)  # type: ignore[no-untyped-call]
    async with gpu_node() as shared:
        await shared.fill(8)
        env = os.environ | shared.stage.sandbox.environment()
        pairs = [(_seconds(env), _seconds(env | release.env)) for _ in range(_RUNS)]
    ours = statistics.median(seconds for seconds, _ in pairs)
    theirs = statistics.median(seconds for _, seconds in pairs)
    value = f"{milliseconds(ours)}, {ours / theirs:.2f}x"
    return [Figure("`devledger devices`, median", value, milliseconds(theirs), "<= 0.6x", ours <= 0.6 * theirs)]
