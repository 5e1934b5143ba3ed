import json

import pytest
import yaml

from devledger.api.kinds import DeviceBinding
from devledger.queries.explain import NotPlaced, describe_reported_placement
from tests.support import commands
from tests.unit.placement.builders import GPU, cards, container, hold, mixed_cards, pod, share


def manifest(wants=1, spec=None, **pins):
    annotations = {f"devledger.io/{key}": value for key, value in pins.items()}
    body = {"containers": [container("main", wants)], **(spec or {})}
    return {"kind": "Pod", "metadata": {"name": "train", "annotations": annotations}, "spec": body}


def sketch(name="node-1", spec=None, **status):
    rows = [{"id": f"SIM-{n}", "index": n, "resource": GPU} for n in range(8)]
    return {"kind": "DeviceInventory", "metadata": {"name": name}, "spec": spec, "status": {"devices": rows, **status}}


@pytest.fixture
def explain(tmp_path, monkeypatch):
    def run(pods, *objects, dump=yaml.safe_dump_all, encoding="utf-8", flags=()):
        (tmp_path / "pod.yaml").write_text(yaml.safe_dump_all(pods if isinstance(pods, list) else [pods]))
        (tmp_path / "nodes.yaml").write_text(dump(list(objects)), encoding)
        monkeypatch.chdir(tmp_path)
        done = commands.run("explain", "-f", "pod.yaml", "--inventories", "nodes.yaml", "-o", "json", *flags)
        return done.returncode, done.stdout and json.loads(done.stdout), done.stderr

    return run


KUNLUN = {"resources": [{"name": GPU, "topology": "kunlun-p800"}]}
RIGHT_WING = {"node": "node-1", "devices": ["SIM-4", "SIM-5", "SIM-6", "SIM-7"]}


@pytest.mark.parametrize(
    "objects",
    [
        [sketch(spec=KUNLUN)],
        [sketch(resources=[{"name": GPU, "servedBy": "devledger", "topology": "kunlun-p800"}])],
        [sketch(), {"kind": "DeviceProfile", "metadata": {"name": "all"}, "spec": KUNLUN}, manifest()],
        [sketch(spec={"ignore": ["SIM-[1-3]"]})],
        [sketch(assignments=[{"pod": "other", "resource": GPU, "ids": ["SIM-1", "SIM-2", "SIM-3"]}])],
        [sketch("node-0", conditions=[{"type": "Ready", "status": False}]), sketch(spec=KUNLUN)],
    ],
)
def test_an_inventory_written_by_hand_needs_only_what_matters(explain, objects):
    assert explain(manifest(4, avoid="SIM-0"), *objects) == (0, RIGHT_WING, "")


def test_a_list_saved_by_powershell_is_read(explain):
    def as_list(items):
        return json.dumps({"kind": "List", "items": items})

    assert explain(manifest(4, avoid="SIM-0"), sketch(spec=KUNLUN), dump=as_list, encoding="utf-16")[1] == RIGHT_WING


def test_a_pod_that_does_not_fit_exits_with_1_and_its_reason(explain):
    status, answer, _ = explain(manifest(4, use="SIM-0,SIM-1"), sketch())
    assert (status, list(answer), answer["reason"]) == (1, ["reason", "message"], "CardUuidMismatch")
    assert "6/8 CardUuidMismatch" in answer["message"]


def test_the_pod_of_a_cron_job_is_found(explain):
    job = {"kind": "CronJob", "spec": {"jobTemplate": {"spec": {"template": manifest(use="SIM-3")}}}}
    assert explain(job, sketch())[1]["devices"] == ["SIM-3"]


def test_nodes_in_the_file_are_held_against_the_selector(explain):
    wanted = manifest(spec={"nodeSelector": {"zone": "b"}}, use="SIM-3")
    nodes = [{"kind": "Node", "metadata": {"name": name, "labels": {"zone": name}}} for name in "ab"]
    assert explain(wanted, sketch("a"), sketch("b"), *nodes)[1]["node"] == "b"
    assert "labels were not checked" in explain(wanted, sketch("a"))[2]


def test_a_resource_that_the_spec_only_names_cannot_be_steered(explain):
    observed = {"resources": [{"name": GPU, "serve": False}]}
    assert explain(manifest(use="SIM-3"), sketch(spec=observed))[1]["reason"] == "NotSteerable"
    assert explain(manifest(avoid="a/SIM-3"), sketch("a", observed), sketch("b", observed))[1]["node"] == "b"


def test_a_pod_that_runs_already_is_shown_where_it_is(explain):
    running = manifest(use="SIM-3")
    running["metadata"]["uid"] = "train"
    state = sketch(devices=cards(), assignments=[hold("SIM-3", pod="train")])
    assert explain(running, state)[:2] == (0, {"node": "node-1", "devices": ["SIM-3"]})


def test_a_misspelt_annotation_is_pointed_out(explain):
    assert "did you mean devledger.io/use?" in explain(manifest(uses="SIM-3"), sketch())[2]


def test_a_pin_by_ordinal_is_explained_for_the_first_replica_or_the_one_asked_for(explain):
    template = manifest(**{"use-by-ordinal": "SIM-4; SIM-5; SIM-6"})
    stateful = {"kind": "StatefulSet", "spec": {"template": template, "ordinals": {"start": 1}}}
    job = {"kind": "Job", "spec": {"template": template, "completionMode": "Indexed"}}
    assert [explain(each, sketch())[1]["devices"] for each in (job, stateful)] == [["SIM-4"], ["SIM-5"]]
    assert explain(job, sketch(), flags=["--ordinal", "2"])[1]["devices"] == ["SIM-6"]
    assert explain(job, sketch(), flags=["--ordinal", "3"])[1]["reason"] == "CardUuidMismatch"
    assert (
        "StatefulSet or an Indexed Job" in explain({"kind": "Deployment", "spec": {"template": template}}, sketch())[2]
    )


def test_a_share_of_a_selected_card_is_explained(explain):
    spec = {"resources": [{"name": GPU, "via": "DRA", "shareMemory": True}]}
    state = sketch(spec=spec, devices=mixed_cards(), assignments=[share("SIM-2", 70000)])
    status, answer, notes = explain(manifest(select="model=*H100*", memory="20Gi", avoid="SIM-9"), state)
    assert (status, answer) == (0, {"node": "node-1", "devices": ["SIM-3"], "memoryMiB": 20480})
    assert "avoids SIM-9, which no node has" in notes


@pytest.mark.parametrize(
    ("pods", "objects", "told"),
    [
        (manifest(exclusive=True), [sketch()], "pod.yaml: metadata.annotations.devledger.io/exclusive: must be text"),
        (manifest(exclusive="yes"), [sketch()], "pod.yaml: annotation devledger.io/exclusive"),
        (manifest("two"), [sketch()], "pod.yaml: spec.containers[0].resources.limits"),
        (sketch(), [sketch()], "pod.yaml: has no pod"),
        ([manifest(), manifest()], [sketch()], "pod.yaml: has several pods"),
        (manifest(), [sketch(), sketch("b") | {"kind": "deviceinventory"}], "did you mean DeviceInventory?"),
        (manifest(), [], "nodes.yaml: has no DeviceInventory"),
        (manifest(), [sketch(), sketch(devices=[])], "nodes.yaml: has two different objects"),
        (manifest(), [sketch(devices=[{"index": 0}])], "nodes.yaml: DeviceInventory/node-1: status.devices[0].id"),
        (manifest(), [sketch(devices="SIM-0")], "status.devices"),
        (manifest(), [sketch(spec={"resources": [{"name": GPU, "topolgy": "x"}]})], "topolgy: unknown field"),
    ],
)
def test_bad_input_is_one_line_that_names_file_and_field(explain, pods, objects, told):
    status, answer, message = explain(pods, *objects)
    assert (status, answer, message.count("\n")) == (2, "", 1)
    assert told in message


def test_what_a_binding_reports_comes_before_any_prediction():
    status = {"phase": "Pending", "reason": "Unschedulable", "message": "no memory"}
    binding = DeviceBinding.model_validate(
        {"metadata": {}, "spec": {"podName": "pod", "podUID": "pod"}, "status": status}
    )
    assert describe_reported_placement(pod(), binding) == NotPlaced("Unschedulable", "no memory")
    assert describe_reported_placement(pod(name="another"), binding) is None


@pytest.mark.parametrize("later", [{"spec": {"ofALaterRelease": 1}}, {"status": {"devices": [{"id": ["a"]}]}}])
def test_a_stored_object_of_a_later_release_costs_only_its_node_and_a_written_one_is_refused(explain, later):
    written = sketch("node-0", devices=[]) | later
    stored = written | {"metadata": {"name": "node-0", "uid": "u"}}
    status, answer, warnings = explain(manifest(use="SIM-3"), stored, sketch())
    assert (status, answer) == (0, {"node": "node-1", "devices": ["SIM-3"], "incomplete": ["Unreadable"]})
    assert "DeviceInventory/node-0" in warnings
    assert explain(manifest(use="SIM-3"), written, sketch())[0] == 2


def test_a_kind_in_other_letters_is_refused_with_its_spelling(explain):
    status, _, message = explain(manifest(), sketch(), sketch("node-2") | {"kind": "DEVICEINVENTORY"})
    assert (status, message.endswith("did you mean DeviceInventory?\n")) == (2, True)
