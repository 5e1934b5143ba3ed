"""The how-to of docs/tasks/replace-a-failed-card.md, as it is written there, on real kubelets."""

import pytest

from devledger.api import names
from tests.support.handlers import add_handler, cron_job, remove_handlers
from tests.support.manual import PAGES, blocks, examples, shell
from tests.support.pods import SIM_GPU, Pod
from tests.support.receiver import Receiver
from tests.support.waiting import eventually

HOME = names.DEFAULT_NAMESPACE
PAGE = PAGES["tasks/replace-a-failed-card.md"]


@pytest.fixture(autouse=True)
def tidy(cluster):
    yield
    remove_handlers(cluster)


def test_a_held_card_fails_is_reported_cordoned_and_examined_and_then_replaced(cluster, tmp_path):
    node, team = cluster.node1, cluster.new_namespace("team-a")
    cluster.serve_cards(node, spec={"expect": [{"resource": SIM_GPU, "count": 8}], "onChange": {"taint": True}})
    holder = cluster.run_pod(
        "train-0", namespace=team, resources={SIM_GPU: 1}, annotations={names.USE_ANNOTATION: "SIM-3"}
    )
    assert holder.cards() == ["SIM-3"]
    cluster.wait_for_binding(holder, phase="Bound")
    written = len(cluster.sandbox.writes())
    set_up, drain, finish = examples("tasks/replace-a-failed-card.md")
    (tmp_path / "handlers.yaml").write_text(blocks(PAGE, "yaml")[0])

    with Receiver() as slack:
        env = cluster.sandbox.environment() | {"SLACK_URL": f"{slack.url}/T0/B0/token"}
        assert "200 OK" in shell(set_up, tmp_path, env)

        node.remove_card(3)
        eventually(lambda: len(slack.requests) == 2)
        assert slack.requests[1].json["text"] + "\n" in PAGE.read_text()
        [cordon] = eventually(
            lambda: [it for it in cluster.list("devicecordons") if it["status"]["phase"] == "Cordoned"]
        )
        assert (cordon["spec"]["device"], cordon["spec"]["by"]) == ("SIM-3", "handler/take-it-out")
        others = cluster.run_pod("others", resources={SIM_GPU: 6})
        examiner = Pod(cluster.sandbox, eventually(lambda: cluster.list("pods", HOME))[0]).wait_for("Succeeded")
        assert (examiner.node, examiner.log()) == (node, "examining SIM-3 on node-1\n")
        assert len(others.cards()) == 6
        assert cluster.wait_for_condition(node, "AsExpected")
        assert holder.phase == "Running"

        shown = shell(drain, tmp_path, env)
        assert ("handler/take-it-out" in shown, "examine-node-1-" in shown) == (True, True)
        eventually(lambda: holder.get() is None)
        seventh = cluster.run_pod("seventh", resources={SIM_GPU: 1})
        assert sorted(others.cards() + seventh.cards()) == [f"SIM-{index}" for index in range(8) if index != 3]

        node.add_device("/dev/sim8", 8)
        cluster.wait_for_allocatable(node, 8)
        assert "SIM-8" in shell(finish, tmp_path, env)
        successor = cluster.run_pod("train-1", resources={SIM_GPU: 1})
        assert node.device_number("/dev/sim8") in successor.devices().values()
        assert (cluster.list("devicecordons"), len(cluster.list("jobs", HOME)), len(slack.requests)) == ([], 1, 2)
        writes = cluster.sandbox.writes()[written:]
        assert not [each for each in writes if each.resource == "nodes"], "it was tainted for a while"


def test_device_text_reaches_a_job_as_it_is(cluster):
    model = '$(DEVLEDGER_NODE) $$(HOME) $ `id` "é"'
    cluster.serve_cards(cluster.node2, group={"model": model})
    cluster.create(cron_job("look", command="true"), HOME)
    add_handler(cluster, "look", changes=["DeviceRemoved"], job={"fromCronJob": "look"})
    cluster.node2.remove_card(0)
    pod = Pod(cluster.sandbox, eventually(lambda: cluster.list("pods", HOME))[0])
    assert (pod.env("DEVLEDGER_MODEL"), pod.node) == (model, cluster.node2)
