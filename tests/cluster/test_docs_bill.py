"""The how-to on billing: what it shows for its example month, and what it gives for pods on real kubelets."""

import csv
import io
import json
import shlex
from datetime import timedelta
from decimal import Decimal

import pytest

from devledger.api import names
from devledger.api.kinds import DeviceHistory
from devledger.api.model import format_time, now
from tests.support.archive import every, install
from tests.support.cluster import resource, sim_resource
from tests.support.manual import PAGES, blocks, examples, shell, transcript
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually, until_passes
from tests.unit.history.builders import held, hour

PAGE = "tasks/bill-teams.md"
(PRICES,) = blocks(PAGES[PAGE], "yaml")
H100 = "NVIDIA H100 80GB HBM3"
L4 = "NVIDIA L4"
SHARED_GPU = "example.com/shared-gpu"


def build_example_history():
    def run(team, start, end, *devices):
        return held(*devices, pod=f"{team}-{start}", namespace=team, start=start, end=end, labels={"team": team})

    def replica(number):
        return {"id": "GPU-L4", "kubeletID": f"GPU-L4::{number}", "model": L4, "deviceReplicas": 4}

    cards = [{"id": f"GPU-{number}", "model": H100} for number in range(4)]
    holds = [
        run("search", -30, 211.25, *cards),
        run("vision", 9, 349.5, {"id": "MIG-0", "model": f"{H100} MIG 1g.10gb"}),
        run("vision", 230, 417.75, *cards[:2]),
        run("search", 100, 500, replica(0)),
        run("speech", 1, 800, replica(1), replica(2)),
    ]
    fields = {"holds": [hold.to_json() for hold in holds], "completeSince": format_time(hour(-100))}
    return resource("DeviceHistory", "node-1", copiedLabels=["team"], **fields)


def test_the_page_shows_what_its_commands_print(bare_cluster, tmp_path, monkeypatch):
    bare_cluster.create(build_example_history())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prices.yaml").write_text(PRICES)
    assert len(transcript(PAGE)) == 2
    for command, shown in transcript(PAGE):
        done = bare_cluster.devledger(*shlex.split(command)[1:])
        source, *notes = done.stderr.splitlines(keepends=True)
        assert "".join([source, done.stdout, *notes]) == shown


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def wait_for_recorded_hold(cluster, pod):
    def find_hold():
        history = DeviceHistory.model_validate(cluster.get("devicehistories", cluster.node1))
        return next((hold for hold in history.holds if hold.pod_uid == pod.uid), None)

    return eventually(find_hold)


def compute_cost(hold, per_hour):
    seconds = int((hold.ended_at - hold.started_at).total_seconds())
    return round(seconds * per_hour / 3600, 9)


@pytest.mark.real_node
def test_real_pods_are_billed_alike_from_each_source_and_for_their_tenant(new_cluster, tmp_path, monkeypatch):
    cluster = new_cluster(kind="real", nodes=1, agent_flags=["--lease-period=2s", "--history-period=1s"])
    node = cluster.node1
    whole = sim_resource(path="/dev/sim[01]", group={"model": H100})
    shared = sim_resource(SHARED_GPU, path="/dev/sim2", group={"model": L4, "count": 4})
    cluster.set_spec(node, {"resources": [whole, shared]}, allocatable={SIM_GPU: 2, SHARED_GPU: 4})
    vision = cluster.new_namespace("vision")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prices.yaml").write_text(f"decimals: 9\n{PRICES}")  # Seconds cost less than a cent.

    lasting = cluster.run_pod(resources={SHARED_GPU: 1}, labels={"team": "speech", "unit": "8"})
    cluster.wait_for_binding(lasting, phase="Bound")
    labels = {"team": "vision", "unit": "7"}
    brief = cluster.run_pod(resources={SIM_GPU: 2}, labels=labels, namespace=vision, command="sleep 2")
    vision_hold = wait_for_recorded_hold(cluster, brief)
    node.agent.restart(["--copy-label=unit"])
    cluster.wait_for_inventory(node, lambda status: any("unit" in hold.labels for hold in status.assignments))
    # Times are whole seconds, so a hold that ends in the second of the restart may have ended before it.
    restarted_by = now()
    eventually(lambda: now() > restarted_by)
    lasting.delete()
    speech_hold = wait_for_recorded_hold(cluster, lasting)

    _, (command, _) = transcript(PAGE)
    command = command.replace("2026-03", f"{now() - timedelta(days=1):%Y-%m}")
    invoice = shlex.split(command.replace("2026-04", f"{now() + timedelta(days=32):%Y-%m}"))[1:]
    expected_costs = {
        ("vision", H100): compute_cost(vision_hold, 2 * Decimal("2.49")),
        ("speech", L4): compute_cost(speech_hold, Decimal("0.70") / 4),
    }

    def check_bills(source, *flags):
        done = cluster.devledger(*invoice, *flags)
        assert done.stderr.startswith(f"From {source}")
        rows = read_csv(done.stdout)
        assert {(row["LABEL:TEAM"], row["MODEL"]): Decimal(row["COST"]) for row in rows} == expected_costs
        assert not any("NotRecorded" in row["INCOMPLETE"] for row in rows)

        by_unit = cluster.devledger("usage", "--by", "label:unit", "--since", "1h", "-o", "json", *flags)
        assert {row["key"] for row in json.loads(by_unit.stdout) if "NotRecorded" in row["incomplete"]} == {"", "8"}
        # A hold whose end is estimated may have ended before the agent's restart.
        last_unlabelled = speech_hold if speech_hold.end_estimated else vision_hold
        assert f'ended until {format_time(last_unlabelled.ended_at)} may lack the label "unit"' in by_unit.stderr

        misspelt = cluster.devledger(*invoice, *flags, "-n", "visoin", check=False)
        assert misspelt.returncode == (0 if flags else 1)  # Only a cluster knows which namespaces exist.
        assert 'matches "visoin"; these exist: vision, ' in misspelt.stderr
        (matched,) = read_csv(cluster.devledger(*invoice, *flags, "--model", "*h100*").stdout)
        assert matched["MODEL"] == H100

    check_bills("the nodes' DeviceHistories")
    saved = cluster.kubectl("get", "dhist,dinv,leases", "-n", names.DEFAULT_NAMESPACE, "-o", "json").stdout
    (tmp_path / "saved.json").write_text(saved)
    check_bills("saved.json", "--histories", "saved.json")
    install(cluster, f"sqlite:///{tmp_path}/archive.db")
    eventually(lambda: len(every(cluster.api, "deviceholds")) == 2)
    until_passes(lambda: check_bills("the archive"))

    unheld_script, tenant_script = examples(PAGE)
    environment = cluster.sandbox.environment()
    unheld_table = shell(unheld_script, tmp_path, environment)
    assert (unheld_table.count(" yes "), unheld_table.count(" no ")) == (2, 2)

    tenant_kubeconfig = str(cluster.kubeconfig(cluster.token("view", vision)))
    printed = shell(tenant_script, tmp_path, environment | {"KUBECONFIG": tenant_kubeconfig})
    own_bill, _, own_hours = printed.partition("\nKEY")
    (own_row,) = read_csv(own_bill)
    assert Decimal(own_row["COST"]) == expected_costs["vision", H100]
    assert f"vision,{H100}" in own_hours
    assert "speech" not in printed

    by_unit = cluster.kubectl("get", "deviceusages", "-A", "--field-selector", "by=label:unit")
    assert 'may lack the label "unit"' in by_unit.stderr

    # A model that only others have used gets the same answer as one that does not exist.
    for model in (L4, "NVIDIA L40"):
        done = cluster.devledger("usage", "-n", vision, "--model", model, "--kubeconfig", tenant_kubeconfig)
        assert f'no model in the holds of vision matches "{model}"; these exist: {H100}\n' in done.stderr


def test_each_command_points_out_a_misspelt_name_but_not_one_that_is_only_idle(simulated_cluster, tmp_path):
    cluster = simulated_cluster
    cluster.serve_cards(cluster.node1)
    misspelt = cluster.namespace + "x"
    commands = [
        ["devices"],
        ["who", "SIM-0"],
        ["history"],
        ["cleanup", "--dry-run"],
        ["ui", "--export", tmp_path / "a"],
    ]
    for command in commands:
        done = cluster.devledger(*command, "-n", misspelt, check=False)
        assert f'no namespace matches "{misspelt}"; these exist: {cluster.namespace}, ' in done.stderr
        assert "matches" not in cluster.devledger(*command, "-n", cluster.namespace).stderr

    for command in ("devices", "usage"):
        done = cluster.devledger(command, "--node", "node1", check=False)
        assert (done.returncode, 'no node matches "node1"; these exist: node-1' in done.stderr) == (1, True)
    assert "matches" not in cluster.devledger("usage", "--node", "node-2", "--model", "Simulated A100").stderr

    tenant = "-n", cluster.namespace, "--kubeconfig", cluster.kubeconfig(cluster.token("view"))
    for command in ("devices", "usage"):
        done = cluster.devledger(command, *tenant, "--node", "node1", check=False)
        assert f'no node in the holds of {cluster.namespace} matches "node1"; none is known' in done.stderr
