"""The alerts, the dashboard and the manual's queries, on series that agents and operators really gave."""

import re

import pytest

from devledger.api.names import DEFAULT_NAMESPACE, EXCLUSIVE_ANNOTATION, PINNED_LABEL, SCHEDULING_GATE, USE_ANNOTATION
from devledger.sandbox.nodes import DEVICE_PLUGIN_DIR
from devledger.sandbox.options import Options
from tests.support import nvml, prometheus
from tests.support.cluster import Cluster, resource, sim_resource
from tests.support.pods import SIM_GPU, container
from tests.support.prometheus import Series, check, scrape
from tests.support.stage import QUICK, temporary_sandbox
from tests.support.waiting import eventually

ONE = {SIM_GPU: 1}
GPU = "nvidia.com/gpu"
WHOLE, PARTITIONED = nvml.uuid(0), nvml.uuid(1)
FIRING = 'count by (alertname, node, device, reason, reaction, pod) (ALERTS{alertstate="firing"})'
SOMETHING = [({}, 1)]


def pinned(cluster, name, device, **manifest):
    return cluster.run_pod(name, resources=ONE, annotations={USE_ANNOTATION: device}, **manifest)


def start_work(cluster, gpus):
    """node-1 serves cards. On node-2 another plugin hands out a GPU, twice, and the two MIG devices of another."""
    gpus.add_nodes()
    instances = gpus.partition(1, [7, 8])
    spec = {"expect": [{"model": "Simulated*", "count": 8}], "onChange": {"taint": True, "after": "0s"}}
    cluster.set_spec(cluster.node1, spec | {"resources": [sim_resource()]}, allocatable={SIM_GPU: 8})
    cluster.set_spec(cluster.node2, {"fingerprintPeriod": "1s"})
    cluster.wait_for_inventory(cluster.node2, lambda status: len(status.devices) == 4)
    cluster.device_plugin(cluster.node2, GPU, ids=[f"{WHOLE}::0", f"{WHOLE}::1"])
    pods = [
        cluster.run_pod("train", resources={GPU: 1}, init=[container("fetch", {GPU: 1}, "true")]),
        cluster.run_pod("tune", resources={GPU: 1}),
    ]
    for name, instance in zip(("chat", "embed"), instances, strict=True):
        cluster.device_plugin(cluster.node2, f"nvidia.com/{name}", ids=[instance])
        pods.append(cluster.run_pod(name, resources={f"nvidia.com/{name}": 1}))
    pods += [pinned(cluster, f"holder-{index}", f"SIM-{index}") for index in range(2)]
    for pod in pods:
        cluster.wait_for_binding(pod.wait_for("Running"), phase="Bound")
    cluster.wait_for_binding(pinned(cluster, "next", "SIM-1"), reason="DeviceBusy")
    cluster.create(resource("DeviceInventory", "not-joined-yet", spec={"ignore": ["SIM-0"]}))
    cluster.wait_for_condition("not-joined-yet", "Ready", "False", "NodeNotFound")


def give_out_twice(cluster, node):
    """A kubelet that has lost its checkpoint gives one pod every sound card, the held one too."""
    checkpoint = node.path(f"{DEVICE_PLUGIN_DIR}/kubelet_internal_checkpoint")
    node.kubelet.stop()
    checkpoint.unlink()
    node.kubelet.start()
    eventually(lambda: checkpoint.exists() and "SIM-7" in checkpoint.read_text())
    cluster.wait_for_binding(
        cluster.run_pod("greedy", resources={SIM_GPU: 7}, node_name=node), reason="DoubleAllocated"
    )
    eventually(lambda: node.agent.metrics("devledger_refusals_total"))


def gated_with_an_invalid_pin(cluster):
    """As a more lenient release has left it. The webhook would refuse it now."""
    unlabelled = {"matchExpressions": [{"key": PINNED_LABEL, "operator": "DoesNotExist"}]}
    patch = [{"op": "add", "path": "/webhooks/0/objectSelector", "value": unlabelled}]
    cluster.patch("mutatingwebhookconfigurations", "devledger-pins", patch, how="json")
    gated = {"labels": {PINNED_LABEL: "true"}, "spec": {"schedulingGates": [{"name": SCHEDULING_GATE}]}}
    return eventually(lambda: cluster.run_pod(resources=ONE, annotations={EXCLUSIVE_ANNOTATION: "maybe"}, **gated))


def break_devices(cluster, leader, gpus):
    node = cluster.node1
    cluster.wait_for_binding(pinned(cluster, "mistyped", "SIM-99"), reason="CardUuidMismatch")
    cluster.wait_for_binding(gated_with_an_invalid_pin(cluster), reason="InvalidPin")
    node.remove_card(0)
    gpus.change_driver(init=nvml.VERSION_MISMATCH)
    eventually(lambda: leader.metrics("devledger_disruption_blocked", device="SIM-0"))
    give_out_twice(cluster, node)
    eventually(lambda: leader.metric("devledger_bindings", reason="DoubleAllocated") == 2)
    eventually(lambda: leader.metrics("devledger_inventory_condition", reason="SourceFailed"))


def hinder_the_operator(cluster, leader):
    cluster.create(resource("DeviceHandler", "diagnose", spec={"job": {"fromCronJob": "none"}}), DEFAULT_NAMESPACE)
    eventually(lambda: leader.metrics("devledger_handler_failing"))
    rules = cluster.get("clusterroles", "devledger-operator")["rules"]
    without = [rule for rule in rules if "deviceinventories/status" not in rule["resources"]]
    cluster.patch("clusterroles", "devledger-operator", {"rules": without})
    for number in range(120):
        cluster.api.create(resource("DeviceInventory", f"rack-{number}", spec={"ignore": ["SIM-0"]}))
    eventually(lambda: leader.metric("devledger_queue_depth") > 100)


def archive_without_its_volume(cluster):
    cluster.sandbox.start_archive(f"--database-url=sqlite:///{cluster.sandbox.folder}/unmounted/archive.db")
    eventually(lambda: cluster.sandbox.archive.metric("devledger_archive_stalled"))
    return cluster.sandbox.archive


@pytest.fixture(scope="module")
def scraped(stage):
    """The series of one cluster at each step of its decline."""
    stage.clear()
    flags = [*QUICK["operator_flags"], "--disruption-budget=0"]
    with temporary_sandbox(Options(**QUICK | {"operator_flags": flags}, kind="simulated", operators=2)) as sandbox:
        cluster = Cluster(sandbox)
        programs = [*sandbox.operators, *(node.agent for node in cluster.nodes)]
        (leader,) = eventually(lambda: [each for each in sandbox.operators if each.metric("devledger_leader")])
        gpus = nvml.Nvml(cluster.node2.path("/run").parent, 2)

        start_work(cluster, gpus)
        eventually(lambda: leader.metric("devledger_inventories", status="True") == 4)
        steps = {"calm": scrape(programs), "leaderless": scrape(each for each in programs if each is not leader)}
        break_devices(cluster, leader, gpus)
        steps["broken"] = scrape(programs)
        programs.append(archive_without_its_volume(cluster))
        hinder_the_operator(cluster, leader)
        steps["worst"] = scrape(programs, since=steps["broken"])
    return steps


def alert(name, **labels):
    return {"alertname": f"Devledger{name}", **labels}, 1


def dcgm_exporter():
    """Labelled as by its template: a MIG device has its GPU's UUID, a GPU_I_ID, and no DCGM_FI_DEV_GPU_UTIL."""
    own = {"namespace": "gpu-operator", "pod": "dcgm-exporter"}
    whole = own | {"gpu": "0", "UUID": WHOLE}
    mig = own | {"gpu": "1", "UUID": PARTITIONED, "GPU_I_PROFILE": "1g.10gb"}
    return [
        Series("DCGM_FI_DEV_GPU_UTIL", whole, 87),
        Series("DCGM_FI_PROF_GR_ENGINE_ACTIVE", whole, 0.75),
        Series("DCGM_FI_PROF_GR_ENGINE_ACTIVE", mig | {"GPU_I_ID": "7"}, 0.5),
        Series("DCGM_FI_PROF_GR_ENGINE_ACTIVE", mig | {"GPU_I_ID": "8"}, 0.25),
        Series("DCGM_FI_DEV_GPU_UTIL", own | {"gpu": "2", "UUID": nvml.uuid(2)}, 0),
    ]


def test_a_busy_cluster_raises_no_alert(scraped):
    check(scraped["calm"], {"ALERTS": []})


def test_alerts_name_the_node_and_the_device(scraped):
    on = {"node": "node-1"}
    alerts = [
        alert("DeviceUnhealthy", **on, device="SIM-0"),
        alert("DevicesMissing", **on),
        alert("DisruptionBudgetSpent", **on, device="SIM-0", reaction="taint"),
        alert("BindingsDegraded", **on, device="SIM-0", pod="holder-0", reason="DeviceRemoved"),
        alert("DeviceDoubleAllocated", **on, device="SIM-1"),
        alert("InventoriesNotReady", node="node-2", reason="SourceFailed"),
        alert("PinCannotBeMet", reason="CardUuidMismatch"),
        alert("PinCannotBeMet", reason="InvalidPin"),
    ]
    check(scraped["broken"], {FIRING: alerts})


def test_a_standby_alone_or_no_operator_at_all_is_no_leader(scraped):
    for series in (scraped["leaderless"], []):
        check(series, {FIRING: [alert("NoLeader")]})


def test_a_certificate_that_is_not_renewed_raises_an_alert_in_its_last_week(scraped):
    check(scraped["calm"], {FIRING: []}, days_later=357)
    check(scraped["calm"], {FIRING: [alert("WebhookCertificateExpiring")]}, days_later=359)


def gives(query, text):
    """Queries that are 1 if this one gives anything, and gives each label that the text fills in."""
    labels = re.findall(r"\{\{ *(?:\$labels\.)?(\w+) *\}\}", text)
    parts = [query, *(f"({query}) unless on ({label}) vector(1)" for label in labels)]
    return {f"count({part}) > bool 0": SOMETHING for part in parts}


def test_every_alert_can_fire_with_the_labels_that_its_text_uses(scraped):
    answers = {}
    for rule in prometheus.rules():
        # test_strangers.py has the real processes that the second of these needs.
        if rule["alert"] not in ("DevledgerNoLeader", "DevledgerDeviceUsedWithoutHold"):
            firing = f'ALERTS{{alertname="{rule["alert"]}", alertstate="firing"}}'
            answers |= gives(firing, " ".join(rule["annotations"].values()))
    check(scraped["worst"], answers, days_later=359)


def test_every_panel_has_data_with_the_labels_that_its_legend_uses(scraped):
    answers = {}
    for title, targets in prometheus.panels().items():
        if title in prometheus.ACTIVITY_PANELS:
            continue
        for target in targets:
            answers |= gives(target["expr"].removesuffix(" or vector(0)"), target.get("legendFormat", ""))
    check(scraped["worst"] + dcgm_exporter(), answers)


def test_the_dashboards_figures_count_everything_once(scraped):
    figures = {
        "Devices": 8 + 2 + 2,  # Cards, GPUs and MIG devices.
        "In use": 11,
        "Unhealthy": 1,
        "Degraded bindings, cluster": 3,
        "Waiting pods, cluster": 3,
        "Inventories not ready, cluster": 2,
    }
    panels = prometheus.panels()
    check(scraped["broken"], {panels[title][0]["expr"]: [({}, figure)] for title, figure in figures.items()})


def test_no_query_names_a_label_value_that_nothing_gives(scraped):
    queries = [rule["expr"] for rule in prometheus.rules()]
    queries += [target["expr"] for targets in prometheus.panels().values() for target in targets]
    named = {
        (name, label, value)
        for name, matchers in re.findall(r"(devledger_\w+)\{(.*?)\}", " ".join(queries))
        for label, values in re.findall(r'(\w+)[=!~]+"(.*?)"', matchers)
        for value in values.split("|")
        if value != ".*"
    }
    given = {(each.name, *label) for each in scraped["worst"] for label in each.labels.items()}
    assert ("devledger_bindings", "reason", "InvalidPin") in named
    assert named - given == set()


def test_the_join_with_dcgm_exporter_gives_each_holder_the_reading_of_its_gpu_or_mig_device(scraped):
    readings = [
        ({"pod": "train", "UUID": WHOLE}, 87),
        ({"pod": "tune", "UUID": WHOLE}, 87),
        ({"pod": "chat", "UUID": PARTITIONED, "GPU_I_ID": "7"}, 50),
        ({"pod": "embed", "UUID": PARTITIONED, "GPU_I_ID": "8"}, 25),
    ]
    (panel,) = prometheus.panels()["GPU utilization by holder"]
    joins = (*prometheus.documented_queries(), panel["expr"])
    check(scraped["calm"] + dcgm_exporter(), {f"sum without (namespace) ({join})": readings for join in joins})
