"""What reaches a node's history, and how."""

import asyncio

from devledger.agent.history import HistoryWriter
from devledger.api import limits
from devledger.api.kinds import DeviceHistory
from devledger.api.status import Change
from devledger.cluster.client import connect
from devledger.cluster.kinds import HISTORIES
from devledger.cluster.watch import Cache, Watch
from devledger.ledger.observations import Adopted
from tests.support.cluster import resource
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually
from tests.unit.agent.lab import NAME, Lab
from tests.unit.ledger.builders import at, ended, hold

POLITE = "trap 'exit 0' TERM; sleep inf & wait"


def history_of(cluster, node):
    return DeviceHistory.model_validate(cluster.get("devicehistories", node))


def test_a_pod_that_is_deleted_evicted_or_preempted_has_not_failed(cluster):
    node = cluster.node1
    cluster.serve_cards(node, path="/dev/sim[0-4]", offered=5)
    cluster.create(resource("PriorityClass", cluster.namespace, "scheduling.k8s.io/v1", value=1000))
    options = {"resources": {SIM_GPU: 1}, "labels": {"app": "train", "other": "x"}}
    brief = {"terminationGracePeriodSeconds": 1}
    commands = {"killed": "sleep inf", "polite": POLITE, "evicted": "sleep inf", "preempted": "sleep inf"}
    pods = {name: cluster.run_pod(name, command=command, spec=brief, **options) for name, command in commands.items()}
    pods["failed"] = cluster.run_pod("failed", command="exit 3", **options).wait_for("Failed")
    for name in commands:
        pods[name].wait_for("Running")

    eviction = resource("Eviction", "evicted", "policy/v1")
    cluster.api.request("POST", cluster.api.path("pods", "evicted", cluster.namespace, "eviction"), eviction)
    for name in ("killed", "polite"):
        pods[name].delete(wait=False)
    # The scheduler would preempt those too.
    eventually(lambda: not any(pods[name].get() for name in ("killed", "polite", "evicted")))
    cluster.run_pod(resources={SIM_GPU: 5}, spec={"priorityClassName": cluster.namespace})

    def all_ended():
        holds = *cluster.inventory(node).status.assignments, *history_of(cluster, node).holds
        ended = {each.pod: each for each in holds if each.namespace == cluster.namespace and each.ended_at}
        return ended if len(ended) == len(pods) else None

    seen = eventually(all_ended)
    assert {name: (each.outcome, each.exit_code) for name, each in seen.items()} == {
        "failed": ("Failed: Error, exit code 3", 3),
        "killed": ("Deleted", None),
        "polite": ("Deleted", None),
        "evicted": ("Evicted", None),
        "preempted": ("Preempted", None),
    }
    shown, created = seen["failed"].to_json(), pods["failed"].created["metadata"]["creationTimestamp"]
    assert (shown["labels"], shown["podCreatedAt"]) == ({"app": "train"}, created)


async def test_a_watcher_sees_every_hold_and_change_of_a_burst(bare_cluster, tmp_path):
    holds, changes = 3 * limits.HISTORY_HOLDS, 2 * limits.HISTORY_CHANGES
    lab, copied, changed, last = Lab(tmp_path), {}, set(), asyncio.Queue()
    await lab.start()
    async with connect(bare_cluster.sandbox.kubeconfig) as client, asyncio.TaskGroup() as tasks, asyncio.timeout(30):
        versions = Cache(DeviceHistory.model_validate, lambda _, old, new: last.put_nowait(new))
        watch = Watch(client, HISTORIES, versions, idle_timeout=90, fields=f"metadata.name={NAME}")
        writer = HistoryWriter(client, lab.agent.loop, lab.observers, lab.settings)
        running = [tasks.create_task(each.run()) for each in (watch, lab.agent.loop)]
        await watch.synced.wait()
        lab.agent.loop.tell(Adopted(tuple(ended(hold(f"job-{n}"), n).assignment for n in range(holds))))
        what = {"time": at(0), "type": "DeviceAdded", "device": "A", "message": "A has appeared"}
        writer.queue_published_changes([Change(sequence=number, **what) for number in range(changes)])
        running.append(tasks.create_task(writer.run()))
        while len(copied) < holds or len(changed) < changes:
            history = await last.get()
            copied |= {each.sequence: each.pod for each in history.holds}
            changed |= {each.sequence for each in history.changes}
        for task in running:
            task.cancel()
    await lab.stop()
    bare_cluster.delete("devicehistories", NAME)
    assert copied == {number + 1: f"job-{number}" for number in range(holds)}
    assert (history.count, history.sequence) == (limits.HISTORY_HOLDS, holds)
    assert history.copied_labels == lab.settings.copy_label
