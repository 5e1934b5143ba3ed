"""Replacing generic-device-plugin under a running pod, as docs/tasks/migrate-from-generic-device-plugin.md tells it."""

import json

import pytest
import yaml

from devledger.api import names
from tests.support.plugins import gdp_hash
from tests.support.waiting import consistently


@pytest.mark.parametrize("way", ["plugin-stops-first", "devledger-starts-first", "readable-ids"])
def test_a_running_pod_survives_and_its_device_is_not_given_out_twice(cluster, tmp_path, way):
    node, name = cluster.node2, f"{way}.example/card"
    plugin = cluster.device_plugin(node, name, paths=["/dev/sim0", "/dev/sim1"])
    holder = cluster.run_pod(resources={name: 1}).wait_for("Running")
    (path,) = holder.devices()
    cluster.wait_for_binding(holder, phase="Bound")
    config = tmp_path / "config.json"
    devices = [{"name": "card", "groups": [{"paths": [{"path": "/dev/sim[01]"}]}]}]
    config.write_text(json.dumps({"domain": f"{way}.example", "devices": devices}))
    profile = yaml.safe_load(cluster.devledger("import-gdp", config).stdout)
    profile["spec"]["nodeSelector"] = {"kubernetes.io/hostname": node.name}
    if way == "readable-ids":
        del profile["spec"]["resources"][0]["kubeletIDs"]

    if way != "devledger-starts-first":
        plugin.stop()
        cluster.wait_for_allocatable(node, 0, name)
    cluster.apply(profile)
    cluster.wait_for_inventory(
        node, lambda status: any(each.name == name and each.served_by == "Devledger" for each in status.resources)
    )
    if way == "devledger-starts-first":
        consistently(lambda: cluster.allocatable(node, name) == 2, 1)
        plugin.stop()
        consistently(lambda: holder.phase == "Running", 1)

    # Under other IDs than the plugin's, the held card is not offered until its holder ends.
    cluster.wait_for_allocatable(node, 1 if way == "readable-ids" else 2, name)
    second = cluster.run_pod(resources={name: 1}, node_name=node)
    assert list(second.devices()) == list({"/dev/sim0", "/dev/sim1"} - {path})
    assert second.env(names.ids_variable(name))
    cluster.run_pod(resources={name: 1}, node_name=node).wait_for("Failed")
    (device,) = cluster.wait_for_binding(holder, phase="Bound").status.devices
    assert (device.id, device.kubelet_id) == (path.removeprefix("/dev/"), gdp_hash(path))
    assert (holder.phase, holder.status["containerStatuses"][0]["restartCount"]) == ("Running", 0)

    holder.delete()
    cluster.wait_for_allocatable(node, 2, name)
