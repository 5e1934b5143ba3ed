"""What the manual says about saved histories holds on a cluster that has inventories and running pods."""

import json
import re

from tests.support.manual import PAGES, shell, transcript
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually

PAGE = "tasks/see-what-ran.md"


def test_a_saved_file_has_running_pods_only_if_it_includes_the_inventories(simulated_cluster, tmp_path):
    cluster, env = simulated_cluster, simulated_cluster.sandbox.environment()
    cluster.serve_cards(cluster.node1)
    running = cluster.run_pod("running", resources={SIM_GPU: 1})
    cluster.wait_for_binding(running, phase="Bound")
    eventually(lambda: cluster.list("devicehistories"))

    def ask():
        saved = str(tmp_path / "saved.json")
        done = cluster.devledger("history", "--histories", saved, "-n", cluster.namespace, "-o", "json")
        source = done.stderr.splitlines()[0].replace(saved, "saved.json")
        return source, [record["pod"] for record in json.loads(done.stdout)]

    (save_histories, _), (_, shown) = transcript(PAGE)[-2:]
    shell(save_histories, tmp_path, env)
    assert ask() == (shown.splitlines()[0], [])

    text = PAGES[PAGE].read_text()
    (save_both,) = re.findall(r"`(kubectl get devicehistories,deviceinventories.*?)`", text)
    (source_shown,) = re.findall(r"`(From saved\.json.*?)`", text)
    shell(f"{save_both} > saved.json", tmp_path, env)
    assert ask() == (source_shown, ["running"])
