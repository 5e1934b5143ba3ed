"""The last release is upgraded one part at a time, while pods run, wait, start and end."""

import json
import os

import pytest

from devledger.api import names
from devledger.sandbox import installation
from devledger.sandbox.nodes import STATE_DIR
from tests.support import dra
from tests.support.archive import database, every
from tests.support.stage import GATES_OF_1_36
from tests.support.waiting import eventually, until_passes
from tests.upgrade.release import MissingHistoryError, Release
from tests.upgrade.scene import SHARED, SPARE, Scene

pytestmark = [pytest.mark.real_node, pytest.mark.timeout(900)]

_THIS_VERSION = {"PYTHONPATH": ""}
"""Undoes `Release.env`."""


@pytest.fixture
def release():
    try:
        return Release()
    except MissingHistoryError as error:
        problem = str(error)
    if os.environ.get("CI") == "true":
        pytest.fail(problem, pytrace=False)
    pytest.skip(problem)


@pytest.fixture
def database_url(request, tmp_path):
    with database(request.param, tmp_path) as (url, _):
        yield url


def find_losses(before, after, path=""):
    """Lists where `after` lacks or contradicts something of `before`. It may add fields, and reword a message.

    The archive replaces an inferred hardware ID with the agent's. `check_hardware_ids` looks at the result of that.
    An estimated share becomes exact once the agent tells how many replicas the device has.
    """
    losses = []
    if isinstance(before, dict) and isinstance(after, dict):
        for key, value in before.items():
            has_become_exact = key == "estimated" and before.get("resource") == SHARED and key not in after
            if key not in ("message", "hardwareID") and not has_become_exact:
                losses += find_losses(value, after.get(key), f"{path}.{key}")
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, value in enumerate(before):
            losses += find_losses(value, after[index], f"{path}[{index}]")
    elif before != after:
        losses.append(f"{path}: {before} became {after}")
    return losses


def hold_key(hold):
    return f"{hold['pod']}/{hold['container']}/{hold['resource']}"


def read_standing_state(scene):
    """Reads what no step may change: the pods that are left alone, their bindings, and the nodes' devices."""
    cluster = scene.cluster
    bindings = {binding["metadata"]["name"]: binding for binding in cluster.list("devicebindings")}
    state = {}
    for name, pod in scene.standing.items():
        binding, pod_status = bindings[name], pod.status
        state[name] = {
            "bindingUID": binding["metadata"]["uid"],
            "bindingLabels": binding["metadata"].get("labels", {}),
            "binding": binding["status"],
            "phase": pod_status["phase"],
            "restarts": [container["restartCount"] for container in pod_status.get("containerStatuses", ())],
        }
    for node in cluster.nodes:
        status = cluster.get("deviceinventories", node)["status"]
        state[node.name] = {
            "devices": sorted([row.get("resource", ""), row["id"], row["health"]] for row in status["devices"]),
            "holds": {hold_key(hold): hold for hold in status["assignments"] if hold["pod"] in scene.standing},
            "conditions": {condition["type"]: condition["status"] for condition in status["conditions"]},
            "fingerprint": status["fingerprint"],
            "changes": status["changes"],
            "allocatable": cluster.get("nodes", node)["status"]["allocatable"],
        }
    return state


def read_histories(scene):
    holds = scene.past_holds()
    by_key = {hold_key(hold): hold for hold in holds}
    assert len(by_key) == len(holds), "a history has a hold twice"
    return by_key


def read_archive(scene):
    """Returns the archive's holds by pod, once it has one for each pod that got a device, and knows which are gone."""
    api = scene.cluster.api
    started = [pod for pod in scene.standing.values() if pod.name != "hopeless"]
    expected = sorted(pod.name for pod in (*started, *scene.holders.values(), *scene.gone))

    def complete_holds():
        holds = every(api, "deviceholds")
        assert sorted(hold["pod"] for hold in holds) == expected
        by_pod = {hold["pod"]: hold for hold in holds}
        assert all(by_pod[pod.name].get("endedAt") for pod in scene.gone)
        return by_pod

    by_pod = eventually(complete_holds, 60)
    # A gap without a start only says when the records begin.
    assert [gap for gap in every(api, "archivegaps") if "since" in gap] == []
    return by_pod


def check_hardware_ids(scene):
    """The archive's holds from before the upgrade have the hardware IDs that the agents give those devices."""
    assigned_ids = {}
    for node in scene.cluster.nodes:
        for row in scene.cluster.inventory(node).status.devices:
            assigned_ids[node.name, row.resource, row.id] = row.hardware_id

    def all_agree():
        archived_ids = set()
        for hold in read_archive(scene).values():
            for use in hold["uses"]:
                name = (hold["node"], use["resource"], use["id"])
                if name in assigned_ids:
                    archived_ids.add((name, use["hardwareID"]))
        assert archived_ids
        assert archived_ids <= assigned_ids.items()

    until_passes(all_agree)


def read_events(cluster):
    """Returns the object's name and the reason of each Event that the operator has posted, by the Event's UID."""
    events = {}
    for event in cluster.list("events", ""):
        if event["reportingComponent"] == names.OPERATOR_MANAGER:
            events[event["metadata"]["uid"]] = (event["involvedObject"]["name"], event["reason"])
    return events


def events_since(cluster, earlier_events):
    return [event for uid, event in read_events(cluster).items() if uid not in earlier_events]


def taints_and_evictions(cluster):
    return [write for write in cluster.sandbox.writes() if write.resource in ("nodes", "pods/eviction")]


def upgrade_manifests(cluster):
    state = cluster.sandbox.state
    installation.apply_manifests(state, cluster.api, [*installation.render(state), *installation.render_archive(state)])


def upgrade_archive(scene, release, database_url):
    """A pod comes and goes while no archive runs, so the upgraded one has to catch up."""
    sandbox = scene.cluster.sandbox
    sandbox.archive.stop()
    scene.run_a_short_pod()
    sandbox.archive.restart([f"--database-url={database_url}"], env=_THIS_VERSION)
    sandbox.wait_for_archive()
    assert not release.is_run_by(sandbox.archive)


def read_allocatable(cluster):
    return [node["status"]["allocatable"] for node in cluster.list("nodes")]


def upgrade_program(cluster, release, component):
    allocatable = read_allocatable(cluster)
    assert release.is_run_by(component)
    component.restart(env=_THIS_VERSION)
    component.wait_until_ready()
    assert not release.is_run_by(component)
    cluster.sandbox.wait_for_webhook()
    eventually(lambda: cluster.operator.metric("devledger_leader"))
    for node in cluster.nodes:
        cluster.wait_for_condition(node)
    # If the kubelet reported while its agent was away, the Node offers no device until the kubelet's next report.
    eventually(lambda: read_allocatable(cluster) == allocatable)


def upgrade(scene, release, part, database_url):
    cluster = scene.cluster
    if part == "manifests":
        upgrade_manifests(cluster)
    elif part == "archive":
        upgrade_archive(scene, release, database_url)
    elif part == "operator":
        upgrade_program(cluster, release, cluster.operator)
    else:
        upgrade_program(cluster, release, cluster.sandbox.node(part).agent)


def upgrade_under_pods(scene, release, part, database_url):
    """Upgrades one part, and then ends and starts pods. Returns the faults that leave the next step possible."""
    cluster = scene.cluster
    earlier_events = read_events(cluster)
    earlier_histories = read_histories(scene)
    earlier_archive = read_archive(scene)
    binding_uids = {pod: cluster.binding(pod).metadata.uid for pod in scene.waiters.values()}

    upgrade(scene, release, part, database_url)
    assert not any(pod.has_started() for pod in binding_uids)
    scene.turn_over()
    assert {pod: cluster.binding(pod).metadata.uid for pod in binding_uids} == binding_uids

    faults = find_losses(earlier_histories, read_histories(scene), "history")
    faults += find_losses(earlier_archive, read_archive(scene), "archive")
    expected_events = {(pod.name, "PinSatisfied") for pod in binding_uids}
    new_waiters = {pod.name for pod in scene.waiters.values()}
    for name, reason in events_since(cluster, earlier_events):
        if (name, reason) not in expected_events and name not in new_waiters:
            faults.append(f"an Event about {name}: {reason}")
    for node in cluster.nodes:
        faults += node.path(STATE_DIR).glob("*.unreadable")
    return faults


def check_command_line(scene):
    cluster = scene.cluster
    holders_of_sim_0 = {pod.name for pod in (*scene.holders.values(), *scene.gone) if pod.cards() == ["SIM-0"]}
    who = cluster.devledger("who", "SIM-0", "--since=1h", "-o", "json")
    assert "the archive" in who.stderr
    assert {row["pod"] for row in json.loads(who.stdout) if row["state"] != "Awaits"} == holders_of_sim_0
    failed = json.loads(cluster.devledger("history", "-A", "--failed", "-o", "json").stdout)
    assert [(hold["pod"], hold["exitCode"]) for hold in failed] == [("failed", 3)]
    assert "NEW-2" in cluster.devledger("devices", "-o", "json").stdout
    assert SPARE in cluster.devledger("free", "-o", "json").stdout


def check_that_a_real_failure_is_noticed(cluster):
    """It brings a taint, an eviction and an Event, so their absence during the upgrade means something."""
    earlier_events = read_events(cluster)
    cluster.node1.remove_card(1)

    def all_three_have_happened():
        assert {write.resource for write in taints_and_evictions(cluster)} == {"nodes", "pods/eviction"}
        assert ("node-1", "DeviceRemoved") in events_since(cluster, earlier_events)

    until_passes(all_three_have_happened)


@pytest.mark.parametrize(
    ("parts", "database_url"),
    [
        pytest.param(["manifests", "archive", "operator", "node-1", "node-2"], "sqlite", id="operator-first"),
        pytest.param(
            ["manifests", "node-1", "node-2", "operator", "archive"],
            "postgresql",
            id="agents-first",
            marks=pytest.mark.long,
        ),
    ],
    indirect=["database_url"],
)
def test_a_rolling_upgrade_loses_and_disrupts_nothing(release, database_url, new_cluster, parts):
    cluster = new_cluster(**release.options)
    release.install_archive(cluster, database_url)
    scene = Scene(cluster)
    state_before = read_standing_state(scene)

    faults_by_part = {}
    for part in parts:
        faults = upgrade_under_pods(scene, release, part, database_url)
        faults += find_losses(state_before, read_standing_state(scene))
        faults += taints_and_evictions(cluster)
        print(f"upgraded {part}", *faults, sep="\n    ", flush=True)
        if faults:
            faults_by_part[part] = faults

    assert not faults_by_part
    check_hardware_ids(scene)
    check_command_line(scene)
    check_that_a_real_failure_is_noticed(cluster)


@pytest.mark.long
def test_a_class_that_has_a_vendors_name_keeps_it_under_running_pods(release, new_cluster):
    """The release named its class for `amd.com/gpu` `gpu.amd.com`, and users' templates refer to that name."""
    cluster = new_cluster(**release.options, nodes=1, feature_gates=dict.fromkeys(GATES_OF_1_36, True))
    name = "amd.com/gpu"
    dra.serve(cluster, cluster.node1, dra.dra_resource(name))
    class_uid = cluster.get("deviceclasses", "gpu.amd.com")["metadata"]["uid"]
    template = dra.template(cluster, dra.request(of=name))
    holder = cluster.run_pod(claims=template)
    held_cards = holder.cards()

    upgrade_manifests(cluster)
    upgrade_program(cluster, release, cluster.operator)
    upgrade_program(cluster, release, cluster.node1.agent)

    cluster.wait_for_binding(holder, phase="Bound", device_ids=held_cards[0])
    pinned = cluster.run_pod(resources={name: 1}, annotations={names.USE_ANNOTATION: "SIM-7"})
    dra.nudged_until(cluster, pinned, pinned.has_started)  # The kubelet may not have registered the new agent yet.
    assert pinned.cards() == ["SIM-7"]
    assert cluster.run_pod(claims=template).cards() not in (held_cards, ["SIM-7"])
    assert [stored["metadata"]["uid"] for stored in cluster.list("deviceclasses")] == [class_uid]
