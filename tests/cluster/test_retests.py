"""A card fails, is cordoned, is tested and comes back, on real kubelets and in each way that it can be served."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from devledger.api import names
from devledger.api.cordon import DeviceCordon
from devledger.sandbox.api import RefusedError
from tests.support import dra
from tests.support.cluster import resource
from tests.support.handlers import add_handler, remove_handlers
from tests.support.manual import PAGES, blocks, transcript
from tests.support.pods import SIM_GPU, Pod, pod_manifest
from tests.support.waiting import eventually, until_passes

SYSTEM = names.DEFAULT_NAMESPACE
PAGE = "tasks/test-a-cordoned-device.md"
EXIT_ON_CUE = "until [ -s /cue ]; do sleep 0.2; done; exit $(cat /cue)"


class OwnPlugin:
    """A way of serving node-1's cards. `ask` has the arguments of `run_pod` for so many of them."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.serve()

    def serve(self):
        self.cluster.serve_cards(self.cluster.node1)

    def ask(self, count=1):
        return {"resources": {SIM_GPU: count}}

    def break_card(self, device):
        self.run_sandbox("xid", device.id, "48")

    def repair_card(self, device):
        """Reseats the card, which clears its error."""
        self.run_sandbox("pull", device.id)
        self.cluster.wait_for_inventory(
            self.cluster.node1, lambda status: any(row.missing_since for row in status.devices)
        )
        self.run_sandbox("plug", device.id)

    def run_sandbox(self, *arguments):
        self.cluster.devledger("sandbox", *arguments, "--dir", self.cluster.sandbox.folder)


class OwnDriver(OwnPlugin):
    def serve(self):
        dra.serve(self.cluster, self.cluster.node1, dra.dra_resource())

    def ask(self, count=1):
        return {"claims": dra.template(self.cluster, dra.request(count=count))}


class OtherPlugin:
    def __init__(self, cluster):
        self.plugin = cluster.device_plugin(cluster.node1, "other.example/card")

    def ask(self, count=1):
        return {"resources": {self.plugin.resource: count}}

    def break_card(self, device):
        self.plugin.set_health(device.kubelet_id, False)

    def repair_card(self, device):
        self.plugin.set_health(device.kubelet_id, True)


class OtherDriver:
    def __init__(self, cluster):
        self.cluster = cluster
        self.driver = cluster.dra_driver(cluster.node1)

    def ask(self, count=1):
        return {"claims": self.driver.template(f"cards-{count}", count=count)}

    def break_card(self, device):
        self.set_taints(device, [{"key": "dra.example.com/xid", "value": "48", "effect": "NoSchedule"}])

    def repair_card(self, device):
        self.set_taints(device, [])

    def set_taints(self, device, taints):
        entries = self.cluster.get("resourceslices", "node-1-cards")["spec"]["devices"]
        for entry in entries:
            if f"node-1/{entry['name']}" == device.kubelet_id:
                entry["taints"] = taints
        self.cluster.patch("resourceslices", "node-1-cards", {"spec": {"devices": entries}})


@pytest.fixture(autouse=True)
def _remove_handlers_and_their_cordons(cluster):
    yield
    remove_handlers(cluster)


def add_test(cluster, command, name="burn", **job):
    pod = pod_manifest(resources={"nvidia.com/gpu": 1}, command=command)
    spec = {"schedule": "@yearly", "suspend": True, "jobTemplate": {"spec": {"template": {"spec": pod["spec"]}, **job}}}
    cluster.create(resource("CronJob", name, "batch/v1", spec=spec), SYSTEM)


def get_status(cluster):
    [cordon] = eventually(lambda: cluster.list("devicecordons"))
    return DeviceCordon.model_validate(cordon).status


def wait_for_results(cluster, *results):
    def matches():
        status = get_status(cluster)
        assert [run.result for run in status.tests] == list(results), status.to_json()
        return status

    return eventually(matches, 60)


def wait_for_test_pod(cluster, *earlier_results):
    job = wait_for_results(cluster, *earlier_results, "Running").tests[-1].job
    [pod] = eventually(lambda: cluster.list("pods", SYSTEM, labels=f"job-name={job}"))
    return Pod(cluster.sandbox, pod).wait_for("Running")


def cue(cluster, pod, exit_code):
    cluster.kubectl("exec", "-n", pod.namespace, pod.name, "--", "sh", "-c", f"echo {exit_code} > /cue")


def is_unschedulable(pod):
    return any(condition.get("reason") == "Unschedulable" for condition in pod.status.get("conditions", ()))


def build_cordoners_env(cluster):
    token = cluster.token()
    subject = {"kind": "Group", "name": f"system:serviceaccounts:{cluster.namespace}"}
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "devledger-cordoner"}
    cluster.create(
        resource("ClusterRoleBinding", "on-call", "rbac.authorization.k8s.io/v1", subjects=[subject], roleRef=role)
    )
    return {"KUBECONFIG": str(cluster.kubeconfig(token))}


@pytest.mark.parametrize(
    "serve",
    [OwnPlugin, *(pytest.param(way, marks=pytest.mark.long) for way in (OwnDriver, OtherPlugin, OtherDriver))],
)
def test_a_failed_card_is_kept_out_until_it_passes_a_test_that_runs_on_that_very_card(cluster, serve):
    way = serve(cluster)
    add_test(cluster, EXIT_ON_CUE)
    add_handler(cluster, "retest", changes=["DeviceUnhealthy"], cordon=True, retest={"fromCronJob": "burn"})
    cluster.run_job("train", command=EXIT_ON_CUE, **way.ask())
    [victim] = eventually(cluster.pods)
    [device] = cluster.wait_for_binding(victim.wait_for("Running"), phase="Bound").status.devices
    bad_cards = victim.cards()

    way.break_card(device)
    eventually(lambda: "waits until the device is healthy" in (get_status(cluster).message or ""))
    cue(cluster, victim, 1)
    [retry] = eventually(lambda: [pod for pod in cluster.pods() if pod.uid != victim.uid], 60)
    others = cluster.run_pod(**way.ask(6))
    assert len({*retry.cards(), *others.cards()} - {*bad_cards}) == 7
    waiting = cluster.run_pod(**way.ask())
    eventually(lambda: is_unschedulable(waiting))

    way.repair_card(device)
    first_run = wait_for_test_pod(cluster)
    assert first_run.cards() == bad_cards
    eventually(lambda: get_status(cluster).phase == "Testing")
    cluster.operator.restart(force=True)
    cue(cluster, first_run, 3)
    assert "failed with exit code 3" in wait_for_results(cluster, "Failed").message
    eventually(lambda: get_status(cluster).phase == "Cordoned")
    assert (len(cluster.list("jobs", SYSTEM)), waiting.has_started()) == (1, False)

    # With good cards free, a test that only asked for some card would get one of those.
    waiting.delete()
    others.delete(grace=1)
    on_call = build_cordoners_env(cluster)
    command = ("uncordon", f"node-1/{device.id}", "--after-test", "burn")
    cluster.devledger(*command, "--timeout", "0s", env=on_call)
    second_run = wait_for_test_pod(cluster, "Failed")
    assert second_run.cards() == bad_cards
    cluster.kubectl(
        "exec", "-n", SYSTEM, second_run.name, "--", "sh", "-c", "(sleep 5; echo 0 > /cue) >/dev/null 2>&1 &"
    )
    assert "is back in service" in cluster.devledger(*command, env=on_call).stdout
    assert set(bad_cards) < set(cluster.run_pod(**way.ask(7)).cards())

    def check_story():
        events = json.loads(cluster.devledger("describe", f"node-1/{device.id}", "-o", "json").stdout)["events"]
        story = "\n".join(f"{event['type']} {event['message']}" for event in events)
        parts = "the test burn failed with exit code 3", "the test burn passed", "DeviceUncordoned", "handler/retest"
        assert re.search(".*".join(parts), story, re.DOTALL), story

    until_passes(check_story)
    usage = cluster.devledger("usage", "-A", "-o", "json").stdout
    assert (cluster.namespace in usage, SYSTEM in usage) == (True, False), json.loads(usage)


def test_a_test_that_hangs_or_cannot_start_keeps_the_cordon_and_a_tenant_cannot_pose_as_one(cluster):
    cluster.serve_cards(cluster.node1)
    add_test(cluster, "sleep 600", activeDeadlineSeconds=12)
    cluster.devledger("cordon", "node-1/SIM-2", "--reason", "fan")

    missing = cluster.devledger("uncordon", "node-1/SIM-2", "--after-test", "typo", check=False)
    assert (missing.returncode, "has no CronJob typo" in missing.stderr) == (1, True)

    # The tenant's pod waits for the device's alias, so it is there before the test pod is.
    forged = pod_manifest(
        resources={names.build_retest_alias(SIM_GPU, "SIM-2"): 1}, annotations={names.RETEST_ANNOTATION: "fan"}
    )
    forged["spec"]["priorityClassName"] = names.BLOCKER_CLASS
    impostor = Pod(cluster.sandbox, cluster.create(forged))
    cluster.devledger("uncordon", "node-1/SIM-2", "--after-test", "burn", "--timeout", "0s")
    eventually(lambda: "only its test may have a cordoned device" in str(cluster.events(impostor)))
    assert impostor.phase != "Running"
    impostor.delete(grace=0)

    hung = cluster.devledger("uncordon", "node-1/SIM-2", "--after-test", "burn", check=False)
    assert (hung.returncode, "did not end within 12s" in hung.stderr) == (1, True)
    assert get_status(cluster).phase == "Cordoned"


def test_the_command_fails_if_the_card_has_been_cordoned_again_during_its_test(cluster):
    cluster.serve_cards(cluster.node1)
    add_test(cluster, EXIT_ON_CUE)
    cluster.devledger("cordon", "node-1/SIM-2", "--reason", "fan")
    with ThreadPoolExecutor() as threads:
        arguments = ("uncordon", "node-1/SIM-2", "--after-test", "burn", "--timeout", "60s")
        command = threads.submit(cluster.devledger, *arguments, check=False)
        test_pod = wait_for_test_pod(cluster)
        cluster.create(resource("DeviceCordon", "later", spec={"node": "node-1", "device": "SIM-2", "reason": "RMA-7"}))
        cue(cluster, test_pod, 0)
        done = command.result()
    assert (done.returncode, "the test burn passed" in done.stdout, "RMA-7" in done.stderr) == (1, True, True)
    assert [cordon["metadata"]["name"] for cordon in cluster.list("devicecordons")] == ["later"]


def test_the_operators_rights_reach_only_tests(cluster):
    operator = cluster.api_as(cluster.api.issue_token(SYSTEM, "devledger-operator"))
    cluster.create(resource("DeviceCordon", "rma", spec={"node": "node-1", "device": "SIM-2"}))
    with pytest.raises(RefusedError, match="only a cordon that asks for a test"):
        operator.delete("devicecordons", "rma")

    spec = {"suspend": True, "template": {"spec": pod_manifest()["spec"]}}
    cluster.create(resource("Job", "other", "batch/v1", spec=spec), SYSTEM)
    stop = {"spec": {"activeDeadlineSeconds": 1}}
    with pytest.raises(RefusedError, match="only the activeDeadlineSeconds of a test"):
        operator.patch("jobs", "other", stop, SYSTEM)
    cluster.patch("jobs", "other", {"metadata": {"annotations": {names.RETEST_ANNOTATION: "rma"}}}, SYSTEM)
    with pytest.raises(RefusedError, match="only the activeDeadlineSeconds of a test"):
        operator.patch("jobs", "other", {"spec": {"suspend": False}}, SYSTEM)
    assert operator.patch("jobs", "other", stop, SYSTEM)["spec"]["activeDeadlineSeconds"] == 1

    template = resource(
        "ResourceClaimTemplate", "two", dra.API, spec={"spec": {"devices": {"requests": [dra.request(count=2)]}}}
    )
    template["metadata"]["ownerReferences"] = [
        {"apiVersion": names.API_VERSION, "kind": "DeviceCordon", "name": "rma", "uid": "1"}
    ]
    with pytest.raises(RefusedError, match="only one device"):
        operator.create(template, SYSTEM)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (("--after-test", "burn"), "is not cordoned, so it was not tested"),
        (("--after-test", "kube-system/burn"), "--after-test: must be the name of a CronJob"),
        (("--passes", "2"), "need --after-test"),
    ],
)
def test_the_command_refuses_what_it_cannot_do(cluster, flags, problem):
    cluster.serve_cards(cluster.node1)
    done = cluster.devledger("uncordon", "node-1/SIM-2", *flags, check=False)
    assert (done.returncode != 0, problem in done.stderr) == (True, True), done.stderr


def test_the_how_to_runs_as_written(cluster):
    def mask(text):
        text = re.sub(r"gpu-burn-[0-9a-f]{10}", "JOB", text)
        return [line for line in text.splitlines() if not line.startswith("waiting: ")]

    cluster.serve_cards(cluster.node1)
    for manifest in blocks(PAGES[PAGE], "yaml"):
        cluster.kubectl("apply", "-n", SYSTEM, "-f", "-", stdin=manifest)
    for command, shown in transcript(PAGE):
        assert mask(cluster.devledger(*shlex.split(command)[1:]).stdout) == mask(shown)
    assert cluster.list("devicecordons") == []
