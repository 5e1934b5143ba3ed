"""The archive's peak memory when it ranks the suspects of a very large fleet."""

import asyncio
import tempfile
from pathlib import Path

from benchmarks import past, usage
from benchmarks.figures import Figure, progress
from benchmarks.stage import Size, staged
from devledger.cluster import kinds
from devledger.history.trials import MAX_TRIALS
from devledger.sandbox.options import Options

_NODES = 5000
_QUESTIONS = 3
"""The peak rises a little after the first question, since freed memory is fragmented."""
_TARGET_MIB = 250


async def measure(size: Size) -> list[Figure]:
    with tempfile.TemporaryDirectory(prefix="devledger-archive-") as folder:
        url = f"sqlite:///{Path(folder, 'archive.db')}"
        progress(f"making up {MAX_TRIALS:,} holds")
        past.fill(url, MAX_TRIALS, _NODES)
        async with staged(Options(nodes=0)) as stage:
            await asyncio.to_thread(stage.sandbox.start_archive, f"--database-url={url}", "--retention=3650d")
            for _ in range(_QUESTIONS):
                ranking = await stage.admin.send("GET", kinds.SUSPECTS.path())
            peak = usage.peak_mib(usage.pid_of(stage.sandbox.archive))
    what = f"Archive's peak memory for suspects among {len(ranking['items']):,} cards"
    return [Figure(what, f"{peak:.1f} MiB", target=f"< {_TARGET_MIB} MiB", met=peak < _TARGET_MIB)]
