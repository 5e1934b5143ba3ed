"""A small past in which `suspects` finds a bad node."""

from devledger.api.model import format_time
from tests.unit.history.builders import held, hour


def build_fleet_with_bad_node():
    """Returns the DeviceHistories of three nodes that take turns to run a Job. All 24 of node-2's have failed."""
    histories = []
    for turn, node in enumerate(("node-1", "node-2", "node-3")):
        outcome = "Failed: Error, exit code 1" if node == "node-2" else "Succeeded"
        holds = []
        for number in range(24):
            start = 3 * number + turn
            job = f"train-{start}"
            hold = held(f"SIM-{number % 6}", pod=job, owner=f"Job/{job}", start=start, end=start + 1, outcome=outcome)
            holds.append(hold.to_json())
        fields = {"holds": holds, "completeSince": format_time(hour(-1))}
        histories.append({"kind": "DeviceHistory", "metadata": {"name": node}, **fields})
    return histories
