"""`why` on real kubelets: the story of the manual's first how-to, and the sandbox's commands for trying it."""

import json
import re
import shlex
import time

from tests.support.archive import every, install
from tests.support.cluster import sim_resource
from tests.support.manual import transcript
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually, until_passes

PAGE = "tasks/find-out-why-a-job-failed.md"
GPU = "example.com/gpu"
CRASH_ON_CUE = "until [ -e /cue ]; do sleep 0.1; done; sleep 3; exit 1"


def mask(text):
    """Hides what differs from run to run: times, the suffixes of pods' names, and the kubelet's choice of cards."""
    text = re.sub(r"\d{4}-\d\d-\d\dT[\d:]+Z", "TIME", text)
    text = re.sub(r"(\d+ seconds? (before|after)|in the second of) the failure", "THEN", text)
    text = re.sub(r"\b(train|sweep|eval)(-\d)?-[a-z0-9]{5}\b", r"\1", text)
    return re.sub(r"SIM-\d", "SIM", text)


def serve_gpus(cluster):
    """Each node gets one card of `GPU`, so that a Job of two such pods spans both. node-1 serves its others too."""
    for node, card in zip(cluster.nodes, ("GPU-51c7", "GPU-8a2f"), strict=True):
        node.add_device("/dev/simgpu0", 20)
        resources = [sim_resource(GPU, path="/dev/simgpu0", group={"id": card})]
        if node.name == "node-1":
            resources.append(sim_resource())
        cluster.set_spec(node, {"resources": resources}, allocatable={GPU: 1})
    cluster.wait_for_allocatable(cluster.node1, 8)


def run_the_night(cluster):
    """Three Jobs fail, and are deleted."""
    indexed = {"completionMode": "Indexed"}
    pair = indexed | {"completions": 2, "parallelism": 2, "backoffLimit": 0}
    cluster.run_job("train", job=pair, resources={GPU: 1}, command=CRASH_ON_CUE)
    eventually(lambda: len(cluster.pods("job-name=train")) == 2)
    for pod in cluster.pods("job-name=train"):
        cluster.wait_for_binding(pod.wait_for("Running"), phase="Bound", kernel_log="Complete")
    (victim,) = [pod for pod in cluster.pods("job-name=train") if pod.node.name == "node-2"]
    cluster.devledger("sandbox", "xid", "GPU-8a2f", "48", "--dir", cluster.sandbox.folder)
    cluster.kubectl("exec", victim.name, "--", "touch", "/cue")

    # The pods die at one time, however unevenly a busy machine starts them.
    crash_together = f"until [ $(date +%s) -ge {int(time.time()) + 10} ]; do sleep 0.2; done; exit 3"
    trio = indexed | {"completions": 3, "parallelism": 3, "backoffLimitPerIndex": 0}
    cluster.run_job("sweep", job=trio, resources={SIM_GPU: 1}, command=crash_together)
    cluster.run_job("eval", job={"backoffLimit": 0}, resources={SIM_GPU: 1}, command="sleep 2; exit 1")

    def have_all_ended():
        holds = every(cluster.api, "deviceholds", cluster.namespace)
        return len([hold for hold in holds if "endedAt" in hold]) == 6

    eventually(have_all_ended, 60)
    cluster.kubectl("delete", "jobs", "--all")
    eventually(lambda: not cluster.pods())


def test_the_owner_of_deleted_jobs_learns_why_they_failed_and_nothing_of_others(cluster, tmp_path):
    install(cluster, f"sqlite:///{tmp_path}/archive.db")
    other, cluster.namespace = cluster.namespace, cluster.new_namespace("vision")
    serve_gpus(cluster)
    cluster.run_pod("secret-recipe", namespace=other, resources={SIM_GPU: 1}, command="sleep 1; exit 1")
    owner = {"KUBECONFIG": str(cluster.kubeconfig(cluster.token("view")))}
    run_the_night(cluster)

    def ask(*arguments, env=owner):
        return json.loads(cluster.devledger("why", *arguments, "-n", "vision", "-o", "json", env=env).stdout)

    for command, shown in transcript(PAGE):
        done = cluster.devledger(*shlex.split(command)[1:], env=owner)
        assert mask(done.stderr + done.stdout) == mask(shown)
    train = ask("Job/train")
    assert (train["verdict"], train["devices"], train["firstFailure"]["node"]) == ("Hardware", ["GPU-8a2f"], "node-2")
    assert re.search(r"logged Xid 48 \d+ seconds before", train["evidence"][1])

    for name in ("Job/train", "Job/sweep", "Job/eval"):
        for step in ask(name)["nextSteps"]:
            cluster.devledger(*shlex.split(step["command"])[1:], env=None if step.get("needsAdmin") else owner)
    assert [cordon["spec"]["device"] for cordon in cluster.list("devicecordons")] == ["GPU-8a2f"]

    # A pod of another namespace gets the same answer as one that never existed.
    assert "secret-recipe" in cluster.devledger("why", "secret-recipe").stdout
    for flags in ((), ("-n", "vision"), ("-n", other), ("-A",)):
        real, invented = (
            cluster.devledger("why", name, *flags, env=owner, check=False) for name in ("secret-recipe", "nothing")
        )
        assert (real.returncode, real.stdout) == (1, "")
        assert real.stderr.replace("secret-recipe", "nothing") == invented.stderr

    # The name is used again at once, and the old failure does not stick to the new Job.
    cluster.run_job("train", resources={SIM_GPU: 1})
    eventually(lambda: ask("Job/train")["summary"] == "Nothing failed or restarted.")


def test_a_card_is_failed_pulled_and_plugged_and_why_needs_no_archive(cluster):
    node = cluster.node1
    cluster.serve_cards(node, path="/dev/sim0", offered=1)
    cluster.run_job("service", resources={SIM_GPU: 1}, spec={"restartPolicy": "OnFailure"})
    (service,) = eventually(cluster.pods)
    cluster.wait_for_binding(service.wait_for("Running"), phase="Bound")
    number = node.device_number("/dev/sim0")
    owner = {"KUBECONFIG": str(cluster.kubeconfig(cluster.token("view")))}

    def sandbox(*arguments):
        return cluster.devledger("sandbox", *arguments, "--dir", cluster.sandbox.folder, check=False)

    def expect_verdict(verdict, name="Job/service"):
        for env in (None, owner):
            done = cluster.devledger("why", name, "-n", cluster.namespace, "-o", "json", env=env)
            assert json.loads(done.stdout)["verdict"] == verdict, done.stdout

    expect_verdict("NoFailure")
    cluster.run_pod("refused", resources={SIM_GPU: 1}, node_name=node).wait_for("Failed")
    expect_verdict("Cluster", "refused")

    assert f"killed the container of {cluster.namespace}/{service.name}" in sandbox("fail", "node-1/SIM-0").stderr
    cluster.wait_for_allocatable(node, 0)
    until_passes(lambda: expect_verdict("Hardware"))

    assert sandbox("plug", "SIM-0").returncode == 2
    assert sandbox("pull", "SIM-0").returncode == 0
    cluster.wait_for_binding(service, reason="DeviceRemoved")
    again = sandbox("pull", "SIM-0")
    assert again.returncode
    assert again.stderr.count("\n") == 1
    assert sandbox("plug", "SIM-0").returncode == 0
    cluster.wait_for_allocatable(node, 1)
    assert node.device_number("/dev/sim0") == number
