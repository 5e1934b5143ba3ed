"""Specs that are edited live, merged from profiles, or wrong."""

import pytest

from devledger.sandbox.api import RefusedError
from tests.support.cluster import resource, sim_resource
from tests.support.pods import SIM_GPU
from tests.support.waiting import consistently, eventually

ONE = {SIM_GPU: 1}
CARD = {"paths": [{"path": "/dev/sim0"}]}


def ids(status, name=SIM_GPU):
    return [row.id for row in status.devices if row.resource == name]


def one_group(group, **fields):
    return {"resources": [{"name": SIM_GPU, "groups": [group], **fields}]}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (one_group({}), "exactly one of `paths`, `usb` and `nvml`"),
        (one_group(CARD | {"nvml": {}}), "exactly one of"),
        (one_group(CARD | {"id": "a", "idFrom": "/sys/a"}), "not both"),
        (one_group(CARD | {"id": "SIM-{position}"}), "groups[0].id"),
        (one_group(CARD | {"count": 0}), "groups[0].count"),
        (one_group(CARD | {"count": 10_001}), "less than or equal to 10000"),
        (one_group({"paths": [{"path": "dev/sim0"}]}), "paths[0].path"),
        (one_group({"usb": [{"vendor": "0403", "product": 259}]}), "product in body must be of type string"),
        (one_group({"pci": [{}]}), "at least 1 properties"),
        (one_group({"pci": [{"class": "030"}]}), "pci[0].class"),
        (one_group(CARD | {"drm": {}}), "exactly one of"),
        (one_group(CARD, topology="kunlun"), "topology"),
        (one_group(CARD, topology={"links": []}), "islands: Required"),
        (one_group(CARD, name="gpu"), "resources[0].name"),
        (one_group(CARD, name="kubernetes.io/gpu"), "reserved for Kubernetes"),
        ({"resources": one_group(CARD)["resources"] * 2}, "Duplicate value"),
        ({"fingerprintPeriod": "10ms"}, "at least 1s"),
    ],
)
def test_the_api_server_refuses_what_a_schema_can_tell(bare_cluster, spec, message):
    for kind in ("DeviceInventory", "DeviceProfile"):
        with pytest.raises(RefusedError) as refusal:
            bare_cluster.create(resource(kind, "wrong", spec=spec))
        assert message in str(refusal.value)


def test_a_stored_spec_is_exactly_what_was_written_and_explains_itself(bare_cluster):
    spec = one_group(CARD, topology={"islands": [[0, 1], [2, 3]], "links": [[0, 2]]})
    assert bare_cluster.apply(resource("DeviceProfile", "plain", spec=spec))["spec"] == spec
    explained = eventually(
        lambda: bare_cluster.kubectl("explain", "dinv.spec.resources.groups.count", check=False).stdout
    )
    assert "How many holders may share each device" in explained


def test_what_only_the_node_can_tell_leaves_the_last_good_spec_serving(any_cluster):
    cluster, node = any_cluster, any_cluster.node1
    cluster.serve_cards(node)
    pod = cluster.run_pod(resources=ONE).wait_for("Running")
    before = cluster.wait_for_binding(pod, phase="Bound", verified=True if cluster.real else None)

    for wrong, field, cause in (
        (sim_resource(group={"id": "SIM"}), "resources[0].groups[0]", 'both get the ID "SIM"'),
        (sim_resource(group={"id": None, "idFrom": "/sys/none/{name}"}), "resources[0].groups[0].idFrom", "/sys/none"),
        (sim_resource(path="/var/lib/kubelet"), "resources[0].groups[0].paths[0]", "--allow-path"),
        (sim_resource(topology={"islands": [[0], [0]]}), "resources[0].topology", "more than once"),
    ):
        cluster.set_spec(node, {"resources": [wrong]})
        message = cluster.wait_for_condition(node, "Ready", "False", "InvalidSpec").message
        assert message.startswith(field)
        assert cause in message
        assert ids(cluster.inventory(node).status) == [f"SIM-{index}" for index in range(8)]

    rest = cluster.run_pod(resources={SIM_GPU: 7})
    cluster.wait_for_binding(rest, phase="Bound", device_ids=",".join(rest.cards()))
    assert cluster.binding(pod) == before
    cluster.serve_cards(node)


@pytest.mark.parametrize(
    ("edit", "name", "freed_as"),
    [
        ({"group": {"id": "CARD-{number}"}}, SIM_GPU, "CARD-0"),
        ({"group": {"count": 2}}, SIM_GPU, "SIM-0"),
        ({"name": "example.com/renamed"}, "example.com/renamed", "SIM-0"),
    ],
    ids=["id", "count", "resource"],
)
def test_editing_a_held_card_gives_it_to_no_second_pod(cluster, edit, name, freed_as):
    node = cluster.node1
    cluster.serve_cards(node, path="/dev/sim0", offered=1)
    holder = cluster.run_pod(resources=ONE).wait_for("Running")
    before = cluster.wait_for_binding(holder, phase="Bound", device_ids="SIM-0", verified=True)

    cluster.set_spec(node, {"resources": [sim_resource(path="/dev/sim0", **edit)]})
    # This one goes past the scheduler, straight to the kubelet's own count.
    cluster.run_pod(resources={name: 1}, node_name=node).wait_for("Failed")
    waiting = cluster.run_pod(resources={name: 1})
    assert cluster.binding(holder) == before

    holder.delete()
    cluster.wait_for_binding(waiting, phase="Bound")
    assert waiting.cards() == ["SIM-0"]
    # The kubelet may have admitted it before it heard of the new IDs, which then wait for this holder too.
    waiting.delete()
    cluster.wait_for_allocatable(node, edit.get("group", {}).get("count", 1), name)
    cluster.wait_for_inventory(node, lambda status: ids(status, name) == [freed_as])


def test_profiles_merge_by_label_and_take_effect_live(any_cluster):
    cluster, node = any_cluster, any_cluster.node1
    spec = {"nodeSelector": {"cards": "yes"}, "resources": [sim_resource()], "ignore": ["SIM-0"]}
    cluster.apply(resource("DeviceProfile", "cards", spec=spec))
    cluster.patch("nodes", node, {"metadata": {"labels": {"cards": "yes"}}})
    cluster.wait_for_allocatable(node, 7)
    pod = cluster.run_pod(resources={SIM_GPU: 7}).wait_for("Running")
    assert pod.cards() == [f"SIM-{index}" for index in range(1, 8)]

    cluster.set_spec(node, {"ignore": ["SIM-[67]", "SIM"]}, allocatable={SIM_GPU: 5})
    status = cluster.inventory(node).status
    assert status.profiles == ["cards"]
    assert [row.id for row in status.devices if row.ignored] == ["SIM-0", "SIM-6", "SIM-7"]
    assert [each.message for each in status.problems if each.field == "ignore"] == [
        '"SIM" matches no device; did you mean "SIM-0"?'
    ]
    assert ids(cluster.inventory(cluster.node2).status) == []

    cluster.delete("deviceprofiles", "cards")
    cluster.wait_for_inventory(node, lambda status: not status.profiles and len(ids(status)) == 7)
    consistently(lambda: cluster.binding(pod).status.phase == "Bound", 1)
    assert pod.phase == "Running"


def test_a_very_long_name_and_a_thousand_replicas_are_served(cluster):
    node, name = cluster.node1, f"{'d' * 60}.{'e' * 60}.example/{'n' * 63}"
    cluster.serve_cards(node, name=name, path="/dev/sim0", group={"count": 1000}, offered=1000)
    pods = [cluster.run_pod(resources={name: 1}) for _ in range(2)]

    bindings = [cluster.wait_for_binding(pod, phase="Bound", device_ids="SIM-0") for pod in pods]
    assert [pod.cards() for pod in pods] == [["SIM-0"], ["SIM-0"]]
    assert len({binding.status.devices[0].kubelet_id for binding in bindings}) == 2
    assert [row.replicas for row in cluster.inventory(node).status.devices if row.resource == name] == [1000]


def test_mount_paths_and_bind_mounts_reach_the_container(cluster):
    node = cluster.node1
    node.path("/dev/firmware").mkdir(parents=True, exist_ok=True)
    node.path("/dev/firmware/version").write_text("1.2.3")
    paths = [
        {"path": "/dev/sim[23]", "mountPath": "/dev/card", "permissions": "rw"},
        {"path": "/dev/firmware", "mountPath": "/opt/", "type": "Mount", "readOnly": True, "limit": 2},
        {"path": "/dev/nothing*", "optional": True},
    ]
    cluster.serve_cards(node, group={"paths": paths}, offered=2)
    pod = cluster.run_pod(resources=ONE, command="cat /opt/firmware/version; touch /opt/firmware/x || echo :read-only")

    binding = cluster.wait_for_binding(pod, phase="Released")
    assert pod.devices() == {"/dev/card": node.device_number(binding.status.devices[0].paths[0])}
    assert "1.2.3" in pod.log()
    assert ":read-only" in pod.log()
