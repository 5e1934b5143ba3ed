"""What the commands tell of an idle pod on a real kubelet, while it runs and after it has ended."""

import json
from decimal import Decimal

import pytest

from devledger.api import names
from tests.cluster.test_idle_holders import IDLE_AFTER, SERVED, find_pid, gpus, serve_first_gpu, wait_until_idle
from tests.support.archive import install
from tests.support.manual import examples, shell
from tests.support.nvml import uuid
from tests.support.waiting import eventually, until_passes

__all__ = ["gpus"]

FIGURES = ("activeSeconds", "idleSeconds", "peakMemoryMiB", "energyWh")


def test_an_idle_pod_is_listed_priced_and_billed_alike_from_every_source(cluster, gpus, tmp_path):
    serve_first_gpu(cluster)
    notebook = cluster.run_pod("notebook", resources={SERVED: 1})
    gpus.use(0, find_pid(cluster, notebook), memory_mib=900, working=False)
    wait_until_idle(cluster, notebook)
    prices = tmp_path / "prices.yaml"
    prices.write_text("currency: USD\nprices: [{select: 'model=*H100*', perHour: 3600}]")

    def ask(command, *flags):
        return json.loads(cluster.devledger(command, "-n", cluster.namespace, "-o", "json", *flags).stdout)

    def save(kinds):
        path = tmp_path / f"{kinds}.json"
        path.write_text(cluster.kubectl("get", kinds, "-n", names.DEFAULT_NAMESPACE, "-o", "json").stdout)
        return "--histories", str(path)

    tenant = "--kubeconfig", str(cluster.kubeconfig(cluster.token("view")))
    for source in ((), save("dinv,leases"), tenant):
        (row,) = ask("idle", "--prices", str(prices), *source)
        assert (row["pod"], row["node"], row["device"]) == ("notebook", cluster.node1.name, uuid(0))
        assert Decimal(row["cost"]) == row["idleSeconds"] >= IDLE_AFTER - 1
        assert row.get("incomplete") == (["Forbidden"] if source is tenant else None)
    (script,) = examples("reference/idle.md")
    assert "notebook" in shell(script, tmp_path, cluster.sandbox.environment())
    too_short = cluster.devledger("idle", "-n", cluster.namespace, "--for", "1h")
    assert (too_short.stdout, too_short.stderr) == ("", "No holder is idle.\n")
    assert cluster.devledger("idle", "-A", *tenant, check=False).returncode == 1

    cluster.patch("pods", notebook.name, {"spec": {"activeDeadlineSeconds": 1}})
    used = cluster.wait_for_binding(notebook, phase="Released").status.to_json()
    assert ask("idle") == []
    eventually(lambda: notebook.uid in json.dumps(cluster.get("devicehistories", cluster.node1)))

    def check_past(*source):
        (record,), (total,) = ask("history", *source), ask("usage", *source)
        assert [record.get(key) for key in FIGURES] == [used.get(key) for key in FIGURES]
        assert total["idleHours"] == pytest.approx(used["idleSeconds"] / 3600)
        assert total["idleHours"] <= total["measuredHours"] <= total["deviceHours"]

    for source in ((), save("dhist,dinv"), tenant):
        check_past(*source)
    install(cluster, f"sqlite:///{tmp_path}/archive.db")
    header, line = eventually(lambda: cluster.kubectl("get", "deviceholds", "-o", "wide").stdout.splitlines())
    assert header.split()[-5:-1] == ["ACTIVE-SECONDS", "IDLE-SECONDS", "PEAK-MEMORY-MIB", "ENERGY-WH"]
    assert line.split()[-5:-2] == ["0", str(used["idleSeconds"]), "900"]
    until_passes(check_past)
    assert cluster.kubectl("get", "deviceusages").stdout.splitlines()[0].split()[-2:] == ["IDLE", "MEASURED"]
    (script,) = examples("reference/archive.md")
    assert "H100" in shell(script, tmp_path, cluster.sandbox.environment())
