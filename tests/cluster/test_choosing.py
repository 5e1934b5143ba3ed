"""Pods choose by model, island and ordinal where a device plugin serves the cards."""

import json

import pytest

from devledger.api import names
from devledger.sandbox.api import RefusedError
from tests.support.cluster import sim_resource
from tests.support.manual import PAGES, blocks, shell
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually

ONE = {SIM_GPU: 1}


def group(digits, model, memory):
    fields = {"model": model, "attributes": {"memoryMiB": memory}}
    return sim_resource(path=f"/dev/sim[{digits}]", group=fields)["groups"][0]


def follow_the_manual(cluster, folder):
    page = PAGES["tasks/choose-devices.md"]
    (folder / "cameras.yaml").write_text(next(text for text in blocks(page, "yaml") if "StatefulSet" in text))
    for block in blocks(page, "console"):
        command, _, shown = block.removeprefix("$ ").partition("\n")
        assert shell(f"{command} 2>&1", folder, cluster.sandbox.environment()) == shown


def test_each_container_gets_the_cards_that_its_pod_chose(cluster, tmp_path):
    groups = [group("0-5", "Simulated A100", 40960), group("67", "Simulated H100", 81559)]
    served = sim_resource(groups=groups, topology={"islands": [[0, 1], [2, 3], [4, 5], [6, 7]], "links": [[1, 3]]})
    cluster.set_spec(cluster.node1, {"resources": [served]}, allocatable={SIM_GPU: 8})
    cluster.wait_for_condition(cluster.node1)
    follow_the_manual(cluster, tmp_path)
    indexed = {"completionMode": "Indexed", "completions": 3, "parallelism": 3}
    cluster.run_job("replica", job=indexed, resources=ONE, annotations={names.ORDINAL_ANNOTATION: "SIM-2; SIM-0"})
    by_model = cluster.run_pod(resources=ONE, annotations={names.SELECT_ANNOTATION: "model=*h100*, index!=6"})
    too_large = cluster.run_pod(resources=ONE, annotations={names.SELECT_ANNOTATION: "memory>=80Gi"})

    eventually(lambda: len(cluster.pods("job-name=replica")) == 3)
    first, second, third = sorted(cluster.pods("job-name=replica"), key=lambda pod: pod.name)
    assert [pod.cards() for pod in (first, second, by_model)] == [["SIM-2"], ["SIM-0"], ["SIM-7"]]
    by_hami = cluster.run_pod(resources=ONE, annotations={"nvidia.com/use-gputype": "H100"})
    # SIM-1 and SIM-3 are free and linked, which is all that the topology asks.
    close = cluster.run_pod(resources={SIM_GPU: 2}, annotations={names.TOGETHER_ANNOTATION: "island"})
    assert (by_hami.cards(), close.cards()) == (["SIM-6"], ["SIM-4", "SIM-5"])
    for pod in (first, second, by_model, by_hami, close):
        cluster.wait_for_binding(pod, phase="Bound", pin="Satisfied", device_ids=",".join(pod.cards()))

    apart = cluster.run_pod(resources={SIM_GPU: 2}, annotations={names.TOGETHER_ANNOTATION: "island"})
    cluster.wait_for_binding(apart, phase="Pending", reason="NumaNotFit")
    assert "for replica 2" in cluster.wait_for_binding(third, reason="CardUuidMismatch").status.message
    assert "memory=81559Mi" in cluster.wait_for_binding(too_large, reason="CardTypeMismatch").status.message
    with pytest.raises(RefusedError, match=r"did you mean devledger\.io/use\?"):
        cluster.run_pod(resources=ONE, annotations={"devledger.io/uses": "SIM-1"})

    listed = json.loads(cluster.devledger("devices", "--select", "memory>=80G", "-o", "json").stdout)
    assert {row["id"]: row["holders"][0]["pod"] for row in listed} == {"SIM-6": by_hami.name, "SIM-7": by_model.name}
    (row,) = json.loads(cluster.devledger("free", "--select", "model=*A100, index<4", "-o", "json").stdout)
    assert (row["capacity"], row["used"], row["free"]) == (4, 2, 2)
