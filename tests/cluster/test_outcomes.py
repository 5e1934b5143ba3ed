"""How holds end under the real kubelet and the real Job controller, as `devledger history` tells it."""

import json

from tests.support.pods import SIM_GPU, container
from tests.support.waiting import until_passes

ONE = {SIM_GPU: 1}


def assert_history(cluster, expected):
    """`expected` has the fields of a row by the start of its pod's name. None stands for a field that is absent."""

    def check():
        rows = json.loads(cluster.devledger("history", "-n", cluster.namespace, "-o", "json").stdout)
        by_name = {row["pod"].partition("-")[0]: row for row in rows}
        told = {name: {key: by_name.get(name, {}).get(key) for key in fields} for name, fields in expected.items()}
        assert told == expected

    until_passes(check, 90)


def test_the_history_tells_whether_the_workload_failed(cluster):
    cluster.serve_cards(cluster.node1)
    in_place = {"restartPolicy": "OnFailure"}
    cluster.run_job("backoff", resources=ONE, command="sleep 3; exit 7", spec=in_place, job={"backoffLimit": 1})
    cluster.run_job("deadline", resources=ONE, job={"activeDeadlineSeconds": 12})
    cluster.run_job("cancelled", resources=ONE)
    cluster.run_pod(
        "argo", containers=[container("main", ONE, "true"), container("helper", command="sleep 2; exit 143")]
    )
    ray = cluster.run_pod("ray", containers=[container("main", ONE, "exit 5"), container("helper")])
    scratch = {"restartPolicy": "Always", "volumes": [{"name": "scratch", "emptyDir": {}}]}
    crashes_once = "[ -e /scratch/ran ] && sleep inf; touch /scratch/ran; exit 9"
    mounts = [{"name": "scratch", "mountPath": "/scratch"}]
    server = cluster.run_pod(
        "server", containers=[container("main", ONE, crashes_once, volumeMounts=mounts)], spec=scratch
    )

    def has_crashed():
        statuses = {status["name"]: status["state"] for status in ray.status.get("containerStatuses", ())}
        assert "terminated" in statuses.get("main", {})
        assert "running" in statuses["helper"]

    until_passes(has_crashed, 60)
    ray.delete(wait=False)
    (cancelled,) = cluster.pods("job-name=cancelled")
    cancelled.wait_for("Running")
    cluster.kubectl("delete", "job", "cancelled", "-n", cluster.namespace, "--wait=false")

    assert_history(
        cluster,
        {
            "backoff": {"endedBy": "Workload", "failed": True, "exitCode": 7, "restarts": 1},
            "deadline": {"outcome": "Failed: DeadlineExceeded", "endedBy": "Workload", "failed": True},
            "cancelled": {"outcome": "Deleted", "endedBy": "User", "failed": None},
            "argo": {"outcome": "Succeeded", "failed": None, "exitCode": 0},
            "ray": {"outcome": "Failed: Error, exit code 5", "failed": True, "exitCode": 5},
            "server": {"endedAt": None, "restarts": 1, "exitCode": 9},
        },
    )
    cluster.wait_for_binding(server, phase="Bound", restarts=1, exit_code=9)
