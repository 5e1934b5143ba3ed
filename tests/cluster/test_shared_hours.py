"""On real kubelets, a device that pods share is billed once, by the nodes' histories and by the archive."""

import json
from datetime import timedelta

import pytest

from devledger.api.model import format_time, now
from tests.support.archive import install
from tests.support.cluster import sim_resource
from tests.support.nvml import uuid
from tests.support.pods import SIM_GPU
from tests.support.waiting import until_passes

SLICED = "nvidia.com/gpu.shared"
SECONDS = 2


def test_time_slices_and_a_shared_claim_are_billed_once(cluster, tmp_path):
    own, other = cluster.namespace, cluster.new_namespace()
    cluster.set_spec(
        cluster.node1, {"resources": [sim_resource(path="/dev/sim0", group={"count": 4})]}, allocatable={SIM_GPU: 4}
    )
    cluster.device_plugin(cluster.node2, SLICED, ids=[f"{uuid(0)}::{number}" for number in range(4)])
    driver = cluster.dra_driver(cluster.node1)
    claim = driver.claim("shared", count=2)
    pods = [cluster.run_pod(claims=claim) for _ in range(3)]
    pods += [cluster.run_pod(resources={SLICED: 1}), cluster.run_pod(resources={SLICED: 3}, namespace=other)]
    pods.append(cluster.run_pod(resources={SIM_GPU: 1}))
    for pod in pods:
        cluster.wait_for_binding(pod, phase="Bound")
    start = now() + timedelta(seconds=1)
    since, until = format_time(start), format_time(start + timedelta(seconds=SECONDS))
    expected = {(own, driver.name): 2, (own, SLICED): 0.25, (other, SLICED): 0.75, (own, SIM_GPU): 0.25}

    def count_devices(rows):
        assert not any(row.get("estimatedHours") for row in rows)
        return {tuple(row["keys"].values()): row["deviceHours"] * 3600 / SECONDS for row in rows}

    def command_has_the_bill():
        answer = cluster.devledger("usage", "-A", f"--since={since}", f"--until={until}", "-o", "json")
        assert count_devices(json.loads(answer.stdout)) == pytest.approx(expected)

    until_passes(command_has_the_bill)

    install(cluster, f"sqlite:///{tmp_path}/archive.db")
    tenant = f"--kubeconfig={cluster.kubeconfig(cluster.token('view'))}"
    period = f"--field-selector=since={since},until={until},by=namespace,by=resource"

    def tenant_has_its_rows():
        answer = cluster.kubectl(tenant, "get", "deviceusages", period, "-o", "json")
        own_rows = {keys: devices for keys, devices in expected.items() if own in keys}
        assert count_devices(json.loads(answer.stdout)["items"]) == pytest.approx(own_rows)

    until_passes(tenant_has_its_rows)
    command_has_the_bill()

    table = cluster.kubectl("get", "deviceusages", "-A", f"{period},unheld=true,resource={SIM_GPU}").stdout
    key_start = table.index("KEY")
    assert [line[key_start:].split()[0] for line in table.splitlines()] == [
        "KEY",
        f"{own},{SIM_GPU}",
        f"<none>,{SIM_GPU},<unheld>",
    ]
