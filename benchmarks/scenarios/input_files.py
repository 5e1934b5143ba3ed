"""The peak memory and the time of each command that reads a dump, at two sizes. It needs no cluster."""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import yaml

from benchmarks import floor, objects, past
from benchmarks.bare import BenchmarkError, Json
from benchmarks.figures import Figure, progress
from benchmarks.stage import Size
from devledger.api import limits

Syntax = Literal["json", "yaml"]

_SMALL_MIB = 12
_LARGE_MIB = 120
_ALLOWANCE_MIB = 100
_LINEAR_TOLERANCE = 1.3
_STORED_POD_METADATA = {"namespace": "default", "creationTimestamp": "2026-03-01T00:00:00Z"}
_POD = {
    "kind": "Pod",
    "metadata": {"name": "train"},
    "spec": {"containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpu": 1}}}]},
}
# A child's peak memory starts at its parent's, so the command is started by a process that has next to none.
_LAUNCHER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


class Cost(NamedTuple):
    peak_mib: float
    seconds: float


def generate_histories() -> Iterator[Json]:
    """Yields the full histories of ever more nodes."""
    for node in itertools.count():
        holds = past.new_holds(node, node * limits.HISTORY_HOLDS, limits.HISTORY_HOLDS)
        yield {"kind": "DeviceHistory", **past.history(node, holds).to_json()}


def generate_inventories() -> Iterator[Json]:
    """Yields the inventories of ever more nodes, each with one free GPU and one idle holder."""
    for number in itertools.count():
        node = f"gpu-{number:05}"
        assignments = []
        for index in range(objects.GPUS_A_NODE - 1):
            pod = objects.pod(f"train-{node}-{index}", node)
            pod["metadata"] |= {"uid": f"uid-{node}-{index}", **_STORED_POD_METADATA}
            assignments.append(floor.assignment(pod, objects.gpu_row(node, index)))
        idler = assignments[0]
        times = {"idleSince": idler["startedAt"], "countedUntil": idler["startedAt"]}
        idler["activity"] = [{"device": idler["devices"][0]["id"], "idleSeconds": 0, "activeSeconds": 0, **times}]
        yield objects.inventory(node) | {"status": objects.inventory_status(node, assignments)}


def write_dump(path: Path, items: Iterator[Json], mib: float, syntax: Syntax) -> None:
    """Writes a List in kubectl's order. The JSON is not indented, which gives the most objects for the size."""
    with path.open("w") as file:
        file.write('{"apiVersion":"v1","items":[' if syntax == "json" else "apiVersion: v1\nitems:\n")
        separator = ""
        while file.tell() < mib * 2**20:
            if syntax == "json":
                file.write(separator + json.dumps(next(items), separators=(",", ":")))
                separator = ","
            else:
                without_aliases = json.loads(json.dumps(next(items)))
                file.write(yaml.dump([without_aliases], Dumper=yaml.CSafeDumper))
        file.write('],"kind":"List"}' if syntax == "json" else "kind: List\n")


def run_command(arguments: Sequence[str], folder: Path) -> Cost:
    started = time.monotonic()
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", "devledger", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode != 0:
        raise BenchmarkError(f"`devledger {' '.join(arguments)}` has failed: {done.stderr[-2000:]}")
    return Cost(int(done.stdout) / 1024, time.monotonic() - started)


def _measure_commands(commands: Sequence[str], syntax: Syntax) -> list[Figure]:
    costs: dict[tuple[str, int], Cost] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pod.json").write_text(json.dumps(_POD))
        for mib in (_SMALL_MIB, _LARGE_MIB):
            progress(f"Reading {mib} MiB of {syntax.upper()}")
            write_dump(folder / "histories", generate_histories(), mib, syntax)
            write_dump(folder / "inventories", generate_inventories(), mib, syntax)
            for command in commands:
                costs[command, mib] = run_command(command.split(), folder)

    figures = []
    for command in commands:
        what = f"`{command}`, {syntax.upper()}"
        for mib in (_SMALL_MIB, _LARGE_MIB):
            cost = costs[command, mib]
            target = 2 * mib + _ALLOWANCE_MIB
            value = f"{cost.peak_mib:.0f} MiB, {cost.seconds:.1f} s"
            figures.append(Figure(f"{what}, {mib} MiB", value, "", f"<= {target} MiB", cost.peak_mib <= target))
        growth = costs[command, _LARGE_MIB].seconds / costs[command, _SMALL_MIB].seconds
        most = _LINEAR_TOLERANCE * _LARGE_MIB / _SMALL_MIB
        figures.append(Figure(f"{what}, growth of the time", f"{growth:.1f}x", "", f"<= {most:.0f}x", growth <= most))
    return figures


async def measure(_: Size) -> list[Figure]:
    commands = [
        "history --histories histories",
        "history --histories histories -o json",
        "usage --histories histories",
        "suspects --histories histories",
        f"why {past.pod(0)} --all-namespaces --histories histories",
        f"describe {past.card(0)} --histories histories",
        "idle --histories inventories",
        "ui --histories histories --export page.html",
        "explain -f pod.json --inventories inventories",
    ]
    return _measure_commands(commands, "json")


async def measure_yaml(_: Size) -> list[Figure]:
    """YAML is much slower, and only the reading differs, so one command is run for each kind of dump."""
    return _measure_commands(["usage --histories histories", "explain -f pod.json --inventories inventories"], "yaml")
