"""Pods come and go while the cluster's memory of them breaks, and no hour may leave a bill unmarked in either tier.

Each fault has a namespace, and so a bill, of its own. The truth is measured on the test's monotonic clock. A fault may
bring back a pod or a binding that was deleted, so these faults are apart from those that `witness.py` judges.
"""

import json
import time
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path

import pytest

from devledger.api import names
from devledger.api.model import format_time, now
from devledger.sandbox import installation
from tests.support import archive
from tests.support.cluster import resource, sim_resource
from tests.support.etcd import copy_etcd
from tests.support.pods import SIM_GPU, Pod
from tests.support.waiting import eventually, until_passes

_AGENT_FLAGS = ["--lease-period=2s", "--history-period=2s"]
_HOLD_SECONDS = 6
_ROUNDING_SECONDS = 2  # A hold's start and end are stored without their fractions of a second.
_STEP_SECONDS = 1800
_PATIENCE_SECONDS = 90


@dataclass
class Run:
    """One pod, which held its card at least from `running_at` to `leaving_at`, and at most for its whole life."""

    pod: Pod
    created_at: float
    running_at: float
    leaving_at: float = 0
    gone_at: float = 0


class Team:
    """A namespace, with the true bounds of its bill."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.namespace = cluster.new_namespace()
        self.runs = []

    def start(self, node):
        created_at = time.monotonic()
        spec = {"terminationGracePeriodSeconds": 1}
        pod = self.cluster.run_pod(namespace=self.namespace, resources={SIM_GPU: 1}, on=node, spec=spec)
        pod.wait_for("Running", timeout=_PATIENCE_SECONDS)
        run = Run(pod, created_at, time.monotonic())
        self.runs.append(run)
        self.cluster.wait_for_inventory(node, lambda status: pod.uid in {hold.pod_uid for hold in status.assignments})
        return run

    def finish(self, run):
        """Ends the pod once it has run for so long that its loss would show in the bill."""
        eventually(lambda: time.monotonic() - run.running_at > _HOLD_SECONDS)
        run.leaving_at = time.monotonic()
        run.pod.delete()
        eventually(lambda: self._is_recorded(run.pod), _PATIENCE_SECONDS)
        run.gone_at = time.monotonic()

    def _is_recorded(self, pod):
        holds = self.cluster.get("devicehistories", pod.node).get("holds", ())
        return any(hold["podUID"] == pod.uid for hold in holds)

    def check_bill(self, since, tier, *flags):
        """Checks each pod by itself, so that a mark on one of them excuses no other."""
        for run in self.runs:
            selection = "-n", self.namespace, "--pod", run.pod.uid, "--since", since
            done = self.cluster.devledger("usage", *selection, "-o", "json", *flags)
            assert tier in done.stderr
            (row,) = json.loads(done.stdout) or [{"deviceHours": 0}]
            seconds = row["deviceHours"] * 3600
            least = run.leaving_at - run.running_at - _ROUNDING_SECONDS
            most = run.gone_at - run.created_at + _ROUNDING_SECONDS
            is_marked = bool(row.get("estimatedHours")) or "may be missing" in done.stderr
            assert least <= seconds <= most or is_marked, (
                f"{tier} bills {seconds:.0f} s for {run.pod}, unmarked; the truth is {least:.0f} to {most:.0f} s"
            )


def restore_etcd(cluster, team):
    """One pod runs through the restore, and the restored cluster has never heard of another."""
    node = cluster.node1
    spanning = team.start(node)
    copy_etcd(cluster, "etcd", "backup")
    team.finish(team.start(node))
    copy_etcd(cluster, "backup", "etcd")
    # Kubernetes' own components keep the caches from before a restore, so its manual says to restart them.
    for process in (cluster.sandbox.process("scheduler"), cluster.sandbox.process("controller-manager"), node.kubelet):
        process.restart(force=True)
    team.finish(spanning)


def delete_node_and_bring_it_back(cluster, team):
    """The node goes while no operator runs, and comes back under its name."""
    node = cluster.node1
    earlier, spanning = team.start(node), team.start(node)
    team.finish(earlier)
    for process in (cluster.operator, node.agent, node.kubelet):
        process.stop(force=True)
    cluster.delete("nodes", node)
    cluster.operator.start()
    eventually(lambda: "nodeGoneAt" in cluster.get("devicehistories", node), _PATIENCE_SECONDS)

    node.kubelet.start()
    eventually(lambda: cluster.get("nodes", node), _PATIENCE_SECONDS)
    installation.renew_agent_token(cluster.api, node)
    node.agent.start()
    cluster.wait_for_condition(node, timeout=_PATIENCE_SECONDS)
    team.finish(spanning)


def step_clock(cluster, team):
    """The agent's wall clock jumps ahead during one hold, and back during the next. No other clock changes."""
    node = cluster.node1
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    assert library, "the clock step needs libfaketime. On Debian: apt-get install libfaketime"
    offset_file = cluster.sandbox.folder / "clock-offset"

    def set_offset(seconds):
        draft = offset_file.with_suffix(".new")
        draft.write_text(f"{seconds:+}\n")
        draft.replace(offset_file)

    def measure_offset():
        lease = cluster.get("leases", names.AGENT_LEASE_PREFIX + node.name, names.DEFAULT_NAMESPACE)
        return (datetime.fromisoformat(lease["spec"]["renewTime"]) - now()).total_seconds()

    set_offset(0)
    variables = {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(offset_file),
        "FAKETIME_CACHE_DURATION": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        "NO_FAKE_STAT": "1",
    }
    node.agent.restart(env=variables)
    node.agent.wait_until_ready()
    for offset in (_STEP_SECONDS, 0):
        run = team.start(node)
        set_offset(offset)
        eventually(lambda offset=offset: abs(measure_offset() - offset) < _STEP_SECONDS / 2)
        team.finish(run)


@pytest.mark.timeout(0)  # Each of its waits has a limit.
@pytest.mark.real_node
@pytest.mark.skipif("not config.getoption('--soak-rounds')", reason="`make soak` runs it")
def test_no_hour_leaves_a_bill_unmarked(new_cluster, tmp_path, request):
    cluster = new_cluster(kind="real", nodes=1, agent_flags=_AGENT_FLAGS, operator_flags=["--sweep-period=3s"])
    cluster.create(resource("DeviceProfile", "cards", spec={"resources": [sim_resource()]}))
    cluster.wait_for_allocatable(cluster.node1, 8)
    archive.install(cluster, f"sqlite:///{tmp_path}/archive.db")
    # A period that began before the history would always be marked, and so could not fail.
    complete_since = eventually(lambda: cluster.get("devicehistories", cluster.node1))["completeSince"]
    eventually(lambda: format_time(now()) > complete_since)
    since = format_time(now())
    assert "may be missing" not in cluster.devledger("usage", "--since", since).stderr
    saved = tmp_path / "histories.json"

    def check_bills(team):
        saved.write_text(cluster.kubectl("get", "devicehistories,deviceinventories", "-o", "json").stdout)
        team.check_bill(since, saved.name, "--histories", str(saved))
        team.check_bill(since, "From the archive")

    for _ in range(request.config.getoption("--soak-rounds")):
        for fault in (delete_node_and_bring_it_back, restore_etcd, step_clock):
            started_at = time.monotonic()
            team = Team(cluster)
            fault(cluster, team)
            until_passes(partial(check_bills, team), 30)
            print(f"\n{fault.__name__.replace('_', ' '):<32} {time.monotonic() - started_at:>5.0f} s", flush=True)
