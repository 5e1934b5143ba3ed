"""How a hold ends, for the sequences of pod updates that the kubelet and the controllers really write."""

import asyncio

import pytest

from devledger.api.kinds import DeviceHistory
from devledger.api.model import Metadata
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.history.buffer import with_holds
from devledger.ledger.observations import Recorded
from tests.support.memory_client import MemoryClient
from tests.unit.agent.lab import CARD, ago, cards

JOB = {"kind": "Job", "name": "train", "uid": "uid-train", "controller": True}
TRACKED = ["batch.kubernetes.io/job-tracking"]


def running(name="main", restarts=0, last=None):
    last_state = {"terminated": {"exitCode": last, "reason": "Error"}} if last else {}
    return {
        "name": name,
        "state": {"running": {"startedAt": ago(0)}},
        "restartCount": restarts,
        "lastState": last_state,
    }


def exited(code, name="main", reason=None, **fields):
    state = {
        "terminated": {"exitCode": code, "reason": reason or ("Error" if code else "Completed"), "finishedAt": ago(0)}
    }
    return running(name, **fields) | {"state": state}


def backing_off(code, restarts):
    return running(restarts=restarts, last=code) | {"state": {"waiting": {"reason": "CrashLoopBackOff"}}}


async def start(lab, restart_policy="Never", **metadata):
    await lab.apply(cards())
    containers = [{"name": "main", "resources": {"limits": {CARD: 1}}}, {"name": "helper"}]
    lab.admit("pod", CARD, ["SIM-1"], spec={"restartPolicy": restart_policy, "containers": containers})
    set_metadata(lab, **metadata)
    lab.set_status("pod", phase="Running", containerStatuses=[running(), running("helper")])


def set_metadata(lab, **metadata):
    lab.put(lab.pods["pod"] | {"metadata": lab.pods["pod"]["metadata"] | metadata})


def delete_running_pod(lab, **metadata):
    """The API server marks the pod, and the kubelet kills what still runs and reports the end."""
    set_metadata(lab, deletionTimestamp=ago(-30), deletionGracePeriodSeconds=30, **metadata)
    killed = []
    for status in lab.pods["pod"]["status"]["containerStatuses"]:
        killed.append(status | {"state": exited(143)["state"]} if "running" in status["state"] else status)
    lab.set_status("pod", phase="Failed", containerStatuses=killed)


def ending(lab):
    (hold,) = lab.status().assignments
    return hold.outcome, hold.ended_by, hold.failed, hold.exit_code, hold.restarts


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (
            {"containerStatuses": [exited(0), exited(143, "helper")]},
            ("Succeeded", "Workload", False, 0, 0),
        ),
        (
            {"containerStatuses": [exited(0), exited(137, "helper", "OOMKilled")]},
            ("Failed: OOMKilled, exit code 137", "Workload", True, 0, 0),
        ),
        (
            {"containerStatuses": [exited(143), exited(0, "helper")]},
            ("Failed: Error, exit code 143", "Workload", True, 143, 0),
        ),
        (
            {"reason": "UnexpectedAdmissionError", "containerStatuses": []},
            ("Failed: UnexpectedAdmissionError", "Cluster", False, None, 0),
        ),
        (
            {"reason": "TopologyAffinityError", "containerStatuses": []},
            ("Failed: TopologyAffinityError", "Cluster", False, None, 0),
        ),
        (
            {"containerStatuses": [exited(255, reason="Unknown"), exited(255, "helper", "Unknown")]},
            ("Failed: Unknown, exit code 255", "Node", False, None, 0),
        ),
        (
            {"reason": "DeadlineExceeded", "containerStatuses": [exited(137)]},
            ("Failed: DeadlineExceeded", "Workload", True, 137, 0),
        ),
    ],
    ids=["helper killed", "helper out of memory", "holder killed", "refused", "misaligned", "reboot", "own deadline"],
)
async def test_a_pod_whose_phase_is_failed(lab, status, expected):
    await start(lab)
    lab.set_status("pod", phase="Failed", **status)
    assert ending(lab) == expected


@pytest.mark.parametrize(
    ("policy", "holder", "expected"),
    [
        ("Never", running(), ("Deleted", "User", False, None, 0)),
        ("Never", exited(1), ("Failed: Error, exit code 1", "Workload", True, 1, 0)),
        ("Never", exited(0), ("Succeeded", "Workload", False, 0, 0)),
        ("Always", exited(0), ("Deleted", "User", False, 0, 0)),
        ("Always", backing_off(9, restarts=4), ("Failed: Error, exit code 9", "Workload", True, 9, 4)),
        ("Always", running(restarts=1, last=9), ("Deleted", "User", False, 9, 1)),
    ],
    ids=["running", "crashed", "finished", "between two runs", "crash loop", "recovered"],
)
async def test_a_pod_that_is_deleted_while_its_helper_runs(lab, policy, holder, expected):
    await start(lab, policy)
    lab.set_status("pod", containerStatuses=[holder, running("helper")])
    delete_running_pod(lab)
    assert ending(lab) == expected


async def test_a_crash_counts_even_if_the_agent_missed_the_deletion(lab):
    await start(lab)
    await lab.stop()
    crashed = exited(1)
    crashed["state"]["terminated"]["finishedAt"] = ago(20)
    pod = lab.pods["pod"]
    pod["metadata"] |= {"deletionTimestamp": ago(-20), "deletionGracePeriodSeconds": 30}
    pod["status"] |= {"phase": "Failed", "containerStatuses": [crashed, exited(143, "helper")]}
    await lab.start()
    assert ending(lab) == ("Failed: Error, exit code 1", "Workload", True, 1, 0)


async def test_a_running_hold_shows_its_restarts_and_the_last_exit_code(lab):
    await start(lab, "Always")
    lab.set_status("pod", containerStatuses=[running(restarts=2, last=9), running("helper", restarts=7, last=1)])
    assert ending(lab) == (None, None, False, 9, 2)


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("WorkloadEvictedDueToPreempted", ("Preempted", "Cluster")),
        ("WorkloadEvictedDueToPodsReadyTimeout", ("Evicted", "Cluster")),
        ("StoppedByKueue", ("Evicted", "Cluster")),
        ("WorkloadDeleted", ("Deleted", "User")),
    ],
)
async def test_a_pod_that_kueue_stops(lab, reason, expected):
    await start(lab)
    lab.set_status("pod", conditions=[{"type": "TerminationTarget", "status": "True", "reason": reason}])
    delete_running_pod(lab)
    assert ending(lab) == (*expected, False, None, 0)


async def test_a_pod_that_the_operator_ends_for_a_wrong_device_has_not_failed(lab):
    await lab.apply(cards())
    lab.admit("pod", CARD, ["SIM-1"], annotations={"devledger.io/use": "SIM-2"})
    lab.set_status("pod", phase="Failed", reason="DeadlineExceeded")
    assert ending(lab) == ("Failed: WrongDevice", "Cluster", False, None, 0)


async def read_jobs(lab, client):
    """Lets the agent make the requests that it has queued."""
    task = asyncio.create_task(lab.observers.jobs.run(client))
    for _ in range(5):
        await asyncio.sleep(0)
    task.cancel()
    lab.refresh()


def client_with_job(reason, uid=JOB["uid"]):
    client = MemoryClient()
    conditions = [{"type": "FailureTarget", "status": "True", "reason": reason}] if reason else []
    metadata = {"name": "train", "namespace": "default", "uid": uid}
    client.put(kinds.JOBS, {"metadata": metadata, "status": {"conditions": conditions}})
    return client


@pytest.mark.parametrize(
    ("client", "holder", "expected"),
    [
        (
            lambda: client_with_job("BackoffLimitExceeded"),
            running(restarts=2, last=7),
            ("Failed: BackoffLimitExceeded, exit code 7", "Workload", True, 7, 2),
        ),
        (lambda: client_with_job("BackoffLimitExceeded"), running(), ("Deleted", "User", False, None, 0)),
        (
            lambda: client_with_job("DeadlineExceeded"),
            running(),
            ("Failed: DeadlineExceeded", "Workload", True, None, 0),
        ),
        (lambda: client_with_job(None), running(restarts=2, last=7), ("Deleted", "User", False, 7, 2)),
        (lambda: client_with_job("DeadlineExceeded", "namesake"), running(), ("Deleted", "User", False, None, 0)),
        (MemoryClient, running(), ("Deleted", "User", False, None, 0)),
    ],
    ids=["backoffLimit", "a peer used up the limit", "deadline", "a sound Job", "another Job", "the Job is gone"],
)
async def test_a_pod_that_its_job_deletes(lab, client, holder, expected):
    await start(lab, "OnFailure", ownerReferences=[JOB], finalizers=TRACKED)
    lab.set_status("pod", containerStatuses=[holder])
    delete_running_pod(lab, finalizers=[])
    await read_jobs(lab, client())
    assert ending(lab) == expected


async def test_the_job_is_read_only_once_its_controller_is_done_with_the_pod_and_corrects_the_history(lab):
    await start(lab, ownerReferences=[JOB], finalizers=TRACKED)
    delete_running_pod(lab)
    await read_jobs(lab, client_with_job(None))
    (hold,) = lab.node.ledger.unrecorded
    history = with_holds(DeviceHistory(metadata=Metadata(name="lab-1")), [hold.assignment])
    lab.agent.loop.tell(Recorded({hold.order: hold.assignment}))
    lab.refresh()
    assert not lab.node.ledger.unrecorded

    set_metadata(lab, finalizers=[])
    await read_jobs(lab, client_with_job("DeadlineExceeded"))
    history = with_holds(history, [hold.assignment for hold in lab.node.ledger.unrecorded])
    assert [(past.outcome, past.sequence) for past in history.holds] == [("Failed: DeadlineExceeded", 2)]


async def test_a_job_that_may_not_be_read_costs_only_the_cause(lab, caplog):
    await start(lab, ownerReferences=[JOB])
    delete_running_pod(lab)
    client = client_with_job("DeadlineExceeded")
    client.fail("get", kinds.JOBS, ForbiddenError("jobs.batch is forbidden"))
    await read_jobs(lab, client)
    assert ending(lab)[0] == "Deleted"
    assert "cannot read the Job of default/pod" in caplog.text
