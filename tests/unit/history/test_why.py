"""Each verdict of `why`, and the near misses that must not get it. Times are seconds after `START`."""

from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devledger.api.core import Pod
from devledger.api.model import format_time
from devledger.history.merge import build_records
from devledger.history.trials import Suspect
from devledger.history.why.case import Case
from devledger.history.why.subject import add_failed_pods, split_into_runs
from devledger.history.why.verdict import diagnose
from tests.unit.history.builders import GPU, held, hour

START = hour(0)
END = 7200
CRASHED = {"outcome": "Failed: Error, exit code 1", "endedBy": "Workload", "failed": True, "exitCode": 1}
OUT_OF_MEMORY = CRASHED | {"outcome": "Failed: OOMKilled, exit code 137", "exitCode": 137}
SUCCEEDED = {"outcome": "Succeeded", "endedBy": "Workload", "exitCode": 0}
DELETED = {"outcome": "Deleted", "endedBy": "User"}
EVICTED = {"outcome": "Evicted", "endedBy": "Cluster"}


def at(seconds):
    return START + timedelta(seconds=seconds)


def pod(name="train-0", device="A", node="node-1", start=0, end=END, ending=CRASHED, **fields):
    times = {"startedAt": at(start), "podCreatedAt": at(start)}
    if end is not None:
        times |= {"endedAt": at(end)} | ending
    fields = {"owner": "Job/train", "kernelLog": "Complete"} | times | fields
    (record,) = build_records(node, [held(device, pod=name, end=None, **fields)])
    return record


def error(time, code=48, cause="Hardware", device="A", **fields):
    return {"device": device, "code": f"Xid {code}", "cause": cause, "time": at(time), **fields}


def page_fault(time, process="Own"):
    return error(time, 31, "Application", process=process)


def became(health, time, device="A"):
    return {"device": device, "time": at(time), "health": health}


def broken(time, device="A"):
    """The fields of a hold whose card logged Xid 48."""
    return {"errors": [error(time, device=device)], "healthChanges": [became("Unhealthy", time, device)]}


def retries(*devices, **fields):
    return [
        pod(f"try-{index}", device, start=100 * index, end=100 * index + 90, **fields)
        for index, device in enumerate(devices)
    ]


def gang(*ends, **fields):
    return [pod(f"train-{index}", "ABC"[index], f"node-{index}", end=end, **fields) for index, end in enumerate(ends)]


def suspect(device="A", node="node-1", **fields):
    row = {"scope": "device", "resource": GPU, "holds": 20, "failed": 12, "suspect": True, "score": 9, "evidence": "x."}
    hardware_id = pod(device=device, node=node).uses[0].hardware_id if device else ""
    return Suspect(node=node, device=device, hardware_id=hardware_id, **row | fields)


def live_pod(name="train-0", **status):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "train", "uid": "job", "controller": True}
    metadata = {"name": name, "namespace": "team-a", "uid": f"uid-{name}", "ownerReferences": [owner]}
    metadata["creationTimestamp"] = format_time(START)
    spec = {"nodeName": "node-1", "containers": [{"name": "main"}]}
    return Pod.model_validate({"metadata": metadata, "spec": spec, "status": status})


def restarted(time, reason="Error", exit_code=1):
    last_run = {"exitCode": exit_code, "reason": reason, "finishedAt": format_time(at(time))}
    status = {"name": "main", "restartCount": 2, "lastState": {"terminated": last_run}}
    return {"uid-train-0": live_pod(phase="Running", containerStatuses=[status])}


def case(*holds, **fields):
    return Case("Job/train", holds, **fields)


def about_last(*holds):
    return Case(f"Pod/{holds[-1].pod}", holds, pod=holds[-1])


RESTARTING = {"end": None, "restarts": 2, "exitCode": 1}
BLIP = [became("Unhealthy", 100), became("Healthy", 700)]
MIG_SLICES = [{"id": f"MIG-{index}", "parent": "A"} for index in range(3)]

# Each row has a case, the devices that the verdict is about, and words of the evidence.
HARDWARE = {
    "an error just before": (case(pod(**broken(END - 3))), "A", "A logged Xid 48 3 seconds before the failure"),
    "an error in the same second": (case(pod(**broken(END))), "A", "in the second of the failure"),
    "an old error without a recovery": (case(pod(**broken(100))), "A", "118 minutes before"),
    "an old error that recurred": (
        case(pod(errors=[error(9, lastTime=at(END - 5), count=2)])),
        "A",
        "5 seconds before",
    ),
    "a removal, with no log": (case(pod(healthChanges=[became("Removed", END - 9)], kernelLog=None)), "A", "vanished"),
    "a hang that outlasted the fault": (
        case(pod(healthChanges=[became("Unhealthy", END - 630), became("Healthy", END - 30)])),
        "A",
        "became unhealthy 10 minutes before",
    ),
    "another tenant's process hit a fault of the whole card": (
        case(pod(errors=[error(END - 3, process="Other")], healthChanges=[became("Unhealthy", END - 3)])),
        "A",
        "Xid 48",
    ),
    "an application's error after the card's": (case(pod(errors=[error(END - 3), page_fault(END - 2)])), "A", "Xid 31"),
    "an eviction from a failed card": (case(pod(ending=EVICTED, **broken(END - 60))), "A", "was evicted"),
    "peers that fail later": (
        case(pod(**broken(END - 3)), *gang(END, END + 600, END + 601)[1:]),
        "A",
        "The first pod to fail was train-0, with A on node-1",
    ),
    "a peer that is deleted": (
        case(pod("train-1", "B", "node-2", end=END + 2, ending=DELETED), pod(**broken(END - 3))),
        "A",
        "train-1 ran beside it on node-2, and was deleted 2 seconds after",
    ),
    "a peer that hung on its card, and was deleted": (
        case(pod(), pod("train-1", "B", "node-2", end=END + 2, ending=DELETED, **broken(END - 600, "B"))),
        "B",
        "B on node-2, which train-1 had, logged Xid 48 10 minutes before",
    ),
    "a peer whose clock is a second behind": (
        case(pod("train-1", "B", "node-2", end=END - 1), pod(**broken(END))),
        "A",
        "The first pod to fail was train-0",
    ),
    "replacements that cannot join the waiting peer": (
        case(
            pod(**broken(END - 3)),
            pod("train-1", "Z", "node-2", end=END + 310, ending=DELETED),
            *[pod(f"new-{n}", "BCD"[n], start=END + 100 * n + 9, end=END + 100 * n + 20) for n in range(3)],
        ),
        "A",
        "The first pod to fail was train-0",
    ),
    "a failure and then a success": (
        case(pod(**broken(END - 3)), pod("again", "B", start=END + 10, end=2 * END, ending=SUCCEEDED)),
        "A",
        "Afterwards, again succeeded with B on node-1",
    ),
    "a restart after an error": (
        case(pod(**RESTARTING, **broken(50)), live_pods=restarted(53)),
        "A",
        "3 seconds before",
    ),
    "a suspect": (case(pod(), suspects=[suspect()]), "A", "A on node-1 is a suspect"),
    "a MIG device of a suspect": (case(pod(device=MIG_SLICES[0]), suspects=[suspect()]), "MIG-0", "is a suspect"),
    "a suspect node": (case(pod(), suspects=[suspect("", scope="node")]), "A", "The node node-1 is a suspect"),
}
WORKLOAD = {
    "out of memory": (case(pod(ending=OUT_OF_MEMORY)), "A", "OOMKilled"),
    "out of memory on a suspect": (case(pod(ending=OUT_OF_MEMORY), suspects=[suspect()]), "A", "OOMKilled"),
    "restarted for memory": (case(pod(**RESTARTING), live_pods=restarted(9, "OOMKilled", 137)), "A", "lack of memory"),
    "its own page fault": (case(pod(errors=[page_fault(END - 1)])), "A", "in a process of this pod"),
    "a page fault on its own card": (case(pod(errors=[page_fault(END, "PresumedOwn")])), "A", "no other pod had"),
    "retries on three cards": (case(*retries("A", "B", "C")), "C B A", "3 pods exited with 1, each on different"),
    "three pods that die at start-up": (case(*gang(5, 6, 5)), "A B C", "node-0/A, node-1/B, node-2/C"),
    "one pod of three retries": (about_last(*retries("A", "B", "C")), "C B A", "3 pods exited with 1"),
    "three replicas": (case(*gang(END, END + 5, END + 9, owner="ReplicaSet/web-5d4f8")), "C B A", "3 pods exited"),
}
CLUSTER = {
    "an eviction": (case(pod(ending=EVICTED)), "A", "was evicted"),
    "an eviction from a suspect": (case(pod(ending=EVICTED), suspects=[suspect()]), "A", "was evicted"),
    "a preemption after an error": (
        case(pod(ending=EVICTED | {"outcome": "Preempted"}, **broken(END - 3))),
        "A",
        "was preempted",
    ),
    "a lost node": (case(pod(ending={"outcome": "NodeLost", "endedBy": "Node"})), "A", "lost with its node"),
    "a restart at a reboot": (case(pod(**RESTARTING), live_pods=restarted(9, "Unknown", 255)), "A", "was lost"),
    "peers of an evicted pod": (case(pod(ending=EVICTED), *gang(END, END + 600, END + 600)[1:]), "A", "2 pods that"),
    "a refusal before it had a device": (
        case(*add_failed_pods([], [live_pod(phase="Failed", reason="UnexpectedAdmissionError")])),
        "",
        "was refused (UnexpectedAdmissionError)",
    ),
}
UNKNOWN = {
    "one crash": (case(pod()), "A", "The kernel log shows no error"),
    "an unread log": (case(pod(kernelLog=None)), "A", "The kernel log of node-1 was not read"),
    "a partly read log": (case(pod(kernelLog="Partial")), "A", "Part of the kernel log of node-1 was missed"),
    "an error after the failure": (case(pod(**broken(END + 1))), "A", "1 second after the failure"),
    "an error on a neighbouring card": (
        case(pod(), pod("other", "B", end=END + 50, ending=SUCCEEDED, **broken(END - 3, "B"))),
        "A",
        "shows no error",
    ),
    "an error on a peer that still runs": (case(pod(), pod("b", "B", end=None, **broken(99, "B"))), "A", "still runs"),
    "a peer's error after the failure": (
        case(pod(), pod("train-1", "B", end=END + 600, **broken(END + 500, "B"))),
        "A",
        "too late",
    ),
    "a peer that failed later for its own reason": (
        case(pod(), pod("b", "B", end=END + 600, ending=OUT_OF_MEMORY)),
        "A",
        "Apart from that, b failed (OOMKilled",
    ),
    "another tenant's page fault": (case(pod(errors=[page_fault(END, "Other")])), "A", "a process outside the pod"),
    "another tenant's contained error": (case(pod(errors=[error(END, 94, process="Other")])), "A", "outside the pod"),
    "a page fault of either tenant": (case(pod(errors=[page_fault(END, "Unknown")])), "A", "may have been another"),
    "an old page fault": (case(pod(errors=[page_fault(100)])), "A", "The pod ran on"),
    "a page fault on a suspect": (case(pod(errors=[page_fault(END)]), suspects=[suspect()]), "A", "A bad device can"),
    "an error of unknown cause": (case(pod(errors=[error(END, 45, "Unknown")])), "A", "Both hardware and software"),
    "an old error and a recovery": (case(pod(errors=[error(100, 74)], healthChanges=BLIP)), "A", "The pod ran on"),
    "an old error that recurred afterwards": (
        case(pod(errors=[error(100, 74, lastTime=at(END + 2), count=2)], healthChanges=BLIP)),
        "A",
        "The pod ran on",
    ),
    "an end that may have been earlier": (case(pod(endEstimated=True, **broken(END - 3))), "A", "is not known"),
    "a helper container's failure": (case(pod(ending=CRASHED | {"exitCode": 0}, **broken(9))), "A", "exited with 0"),
    "a restart before an error": (case(pod(**RESTARTING, **broken(60)), live_pods=restarted(53)), "A", "too late"),
    "a restart at an unknown time": (case(pod(**RESTARTING, **broken(50))), "A", "restarted 2 times"),
    "an undecided card": (case(pod(), suspects=[suspect(suspect=False, undecided=True)]), "A", "may be bad"),
    "a suspect of the same name on another node": (
        case(pod(), suspects=[suspect(node="node-2")]),
        "A",
        "known suspect",
    ),
    "retries on one card": (case(*retries("A", "A", "A")), "A", "do not rule out one bad device"),
    "retries on two cards": (case(*retries("A", "B", "A")), "A", "3 of the 3 pods failed"),
    "retries on slices of one GPU": (case(*retries(*MIG_SLICES)), "MIG-2", "do not rule out"),
    "retries that were killed": (case(*retries("A", "B", "C", exitCode=137)), "C", "do not rule out"),
    "retries with other exit codes": (case(*retries("A", "B"), pod(device="C", start=300, exitCode=2)), "C", "3 of"),
    "retries of which one was on a suspect": (case(*retries("A", "B", "C"), suspects=[suspect()]), "C", "3 of"),
    "retries on one node, and a success on another": (
        case(*retries("A", "B", "C"), pod("good", "A", "node-2", ending=SUCCEEDED)),
        "C",
        "one bad device or node",
    ),
    "attempts that all had one card": (
        case(
            *retries("A", "B", "C"),
            *[pod(f"peer-{n}", "Z", start=100 * n, end=100 * n + 92, ending=DELETED) for n in range(3)],
        ),
        "C",
        "do not rule out",
    ),
    "quick retries beside one waiting peer": (
        case(
            pod("peer", "Z", end=310, ending=DELETED),
            *[pod(f"new-{n}", "ABC"[n], start=100 * n, end=100 * n + 9) for n in range(3)],
        ),
        "A",
        "do not rule out",
    ),
    "a gang whose peers fail later": (case(*gang(5, 605, 605)), "A", "The first pod to fail was train-0"),
    "a gang that fails at once after hours": (case(*gang(END, END, END + 1)), "A", "2 pods that ran beside it"),
    "a gang that dies at start-up, with no log": (case(*gang(5, 6, 5, kernelLog=None)), "A", "was not read"),
    "a peer of a deleted pod": (case(pod("b", "B", end=END - 9, ending=DELETED), pod()), "A", "may have taken this"),
    "one pod whose peer's card failed": (about_last(pod("b", "B", end=99 * 60, **broken(9, "B")), pod()), "A", "b of"),
    "a retry after a hardware failure": (
        case(pod(**broken(END - 3)), pod("again", "B", start=END + 10, end=END + 99)),
        "B",
        "Apart from that, train-0 failed",
    ),
    "a pod that disappeared": (case(pod(ending={"outcome": "Unknown", "endedBy": "Unknown"})), "A", "disappeared"),
    "a gap in the history": (case(pod(ending=SUCCEEDED), may_lack_failures=True), "A", "a failure may be missing"),
}
NO_FAILURE = {
    "a success": (case(pod(ending=SUCCEEDED)), "A", "train-0 succeeded at"),
    "a running pod on a failed card": (case(pod(end=None, **broken(9))), "A", "logged Xid 48 at"),
    "a deletion": (case(pod(ending=DELETED), pod("b", "B", end=None)), "A B", "1 deleted, 1 running"),
    "a success on a suspect": (case(pod(ending=SUCCEEDED), suspects=[suspect()]), "A", "succeeded"),
    "a pod whose sibling failed": (about_last(pod("b", "B"), pod(ending=SUCCEEDED)), "A", "succeeded"),
    "a name that was reused": (case(pod(ending=SUCCEEDED), earlier_holds=[pod("old")]), "A", "was used before"),
}
CASES_BY_VERDICT = {
    "Hardware": HARDWARE,
    "Workload": WORKLOAD,
    "Cluster": CLUSTER,
    "Unknown": UNKNOWN,
    "NoFailure": NO_FAILURE,
}


@pytest.mark.parametrize(
    ("verdict", "name"), [(verdict, name) for verdict, cases in CASES_BY_VERDICT.items() for name in cases]
)
def test_the_verdict_claims_what_the_evidence_shows_and_no_more(verdict, name):
    given_case, devices, words = CASES_BY_VERDICT[verdict][name]
    diagnosis = diagnose(given_case)
    assert (diagnosis.verdict, sorted(diagnosis.devices)) == (verdict, sorted(devices.split())), diagnosis.evidence
    assert words in " ".join(diagnosis.evidence)
    assert diagnosis.next_steps


@settings(max_examples=40)
@given(st.permutations([pod(**broken(END - 3)), *gang(END, END + 600, END + 601)[1:], *retries("D", "E")]))
def test_the_order_of_the_holds_does_not_matter(holds):
    diagnosis = diagnose(case(*holds))
    assert (diagnosis.verdict, diagnosis.first_failure.pod) == ("Hardware", "train-0")


@pytest.mark.parametrize(
    ("given_case", "command"),
    [
        (case(pod(**broken(9))), "devledger cordon node-1/A --reason 'Xid 48'"),
        (
            case(pod(device={"id": "A", "serial": "1654"}, **broken(9))),
            "devledger cordon node-1/1654 --reason 'Xid 48'",
        ),
        (case(pod(device=MIG_SLICES[0], **broken(9, "MIG-0"))), "devledger cordon node-1/A --reason 'Xid 48'"),
        (case(pod(device="$(x)", **broken(9, "$(x)"))), "devledger cordon 'node-1/$(x)' --reason 'Xid 48'"),
        (case(pod(), suspects=[suspect("", scope="node")]), "kubectl cordon node-1"),
        (case(pod(), suspects=[suspect(gone=True)]), "devledger history -n team-a --owner Job/train"),
        (case(pod(**RESTARTING), live_pods=restarted(9)), "kubectl logs train-0 -n team-a -c main --previous"),
        (about_last(pod("b", "B", end=END - 9), pod()), "devledger why Job/train -n team-a"),
    ],
)
def test_the_first_next_step_fits_the_case(given_case, command):
    step, *_ = diagnose(given_case).next_steps
    assert (step.command, step.needs_admin) == (command, "cordon" in command)


@pytest.mark.parametrize(
    ("holds", "owner_created_at", "runs"),
    [
        ([pod("a"), pod("b", start=END + 360, end=None)], None, ["a b"]),
        ([pod("a"), pod("b", start=2 * END, end=None)], None, ["a", "b"]),
        ([pod("a"), pod("b", start=END + 5, end=None)], at(END + 5), ["a", "b"]),
        ([pod("a"), pod("b", start=2 * END, end=None)], START, ["a b"]),
        ([pod("a"), pod("b", start=2 * END, end=None, podCreatedAt=at(END + 9))], None, ["a b"]),
        ([pod("a", end=None), pod("b", end=9), pod("c", start=END, end=None)], None, ["a b c"]),
        ([pod("a", owner="Job/night-1"), pod("b", start=60, owner="Job/night-2")], None, ["a", "b"]),
    ],
)
def test_a_reused_name_is_split_into_runs(holds, owner_created_at, runs):
    assert [" ".join(hold.pod for hold in run) for run in split_into_runs(holds, owner_created_at)] == runs


def test_a_pod_that_has_failed_counts_although_its_record_still_runs():
    final_run = {"exitCode": 3, "reason": "Error", "finishedAt": format_time(at(60))}
    failed_pod = live_pod(phase="Failed", containerStatuses=[{"name": "main", "state": {"terminated": final_run}}])
    diagnosis = diagnose(case(*add_failed_pods([pod(end=None, **broken(58))], [failed_pod])))
    assert (diagnosis.verdict, diagnosis.first_failure.time) == ("Hardware", at(60))
