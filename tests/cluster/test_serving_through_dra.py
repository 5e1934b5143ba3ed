"""`via: DRA` on real kubelets. Only node-1's has the gates that a plain limit and shares need."""

import json
import shutil
import signal

from devledger.api import names
from tests.support import dra
from tests.support.cluster import resource, sim_resource
from tests.support.dra import DRA_GPU, dra_resource, request, sims
from tests.support.pods import container, pod_manifest
from tests.support.waiting import consistently, eventually

IDS, MEMORY = names.ids_variable(DRA_GPU), names.memory_variable(DRA_GPU)
RESTARTING = {"restartPolicy": "Always"}


def bound_to_what_it_sees(cluster, pod, variable=IDS):
    ids = ",".join(pod.cards())
    assert ids == pod.env(variable)
    return cluster.wait_for_binding(pod, phase="Bound", device_ids=ids).status


def is_unschedulable(pod):
    return any(each.get("reason") == "Unschedulable" for each in pod.status.get("conditions", ()))


def problems(cluster, node, reason):
    return [each.message for each in cluster.inventory(node).status.problems if each.reason == reason]


def runs_again(pod, times):
    status = pod.status["containerStatuses"][0]
    return status["restartCount"] >= times and "running" in status["state"] and pod.node.inside(pod.created, "main")


def test_a_container_gets_the_same_through_dra_as_through_the_device_plugin(cluster):
    plugged = "example.com/plugged"
    files = [
        {"path": "/dev/sim[0-9]*", "mountPath": "/dev/cards/", "permissions": "rw"},
        {"path": "/dev/shm", "type": "Mount", "mountPath": "/shared", "readOnly": True, "limit": 8},
    ]
    group = {"paths": files, "controlPaths": ["/dev/simctl"]}
    dra.serve(cluster, cluster.node1, dra_resource(group=group))
    cluster.serve_cards(cluster.node2, name=plugged, group=group)
    command = "grep ' /shared ' /proc/mounts | cut -d' ' -f4 | cut -c1-2 | sed 's/^/mounted /'; sleep inf"
    ours, theirs = (cluster.run_pod(resources={name: 8}, command=command) for name in (DRA_GPU, plugged))

    status = bound_to_what_it_sees(cluster, ours)
    assert {each.resource for each in status.devices} == {DRA_GPU}
    assert (
        ours.devices().keys() == theirs.devices().keys() == {"/dev/simctl", *(f"/dev/cards/sim{n}" for n in range(8))}
    )
    assert ours.env("SIM_VISIBLE_DEVICES") == theirs.env("SIM_VISIBLE_DEVICES") == ",".join(sims())
    eventually(lambda: all("\nmounted ro" in pod.log() for pod in (ours, theirs)))
    listed = next(each for each in cluster.inventory(cluster.node1).status.resources if each.name == DRA_GPU)
    assert (listed.served_by, listed.via, listed.capacity, listed.allocated) == ("Devledger", "DRA", 8, 8)
    assert not [each for each in cluster.inventory(cluster.node1).status.resources if each.name == names.GROUP]


def test_limits_claims_and_templates_are_bound_to_what_each_container_sees(cluster):
    node = cluster.node1
    dra.serve(cluster, node, dra_resource())
    shared = dra.claim(cluster, request("SIM-7"))
    sharers = [cluster.run_pod(claims=shared) for _ in range(2)]
    split = dra.template(cluster, request("SIM-4", name="one"), request("SIM-5", "SIM-6", name="two"))

    def taking(name, only=None, **fields):
        made = container(name, **fields)
        made["resources"]["claims"] = [{"name": next(iter(split)), **({"request": only} if only else {})}]
        return made

    init = [taking("first", "one", command="true")]
    divided = cluster.run_pod(claims=split, init=init, containers=[taking("main"), taking("side", "two")])
    for name, ids in (("first", sims(4)), ("side", sims(5, 6)), ("main", sims(4, 5, 6))):
        assert (divided.cards(name), divided.env(IDS, name)) == (ids, ",".join(ids))
    assert {each.id: sorted(each.containers) for each in bound_to_what_it_sees(cluster, divided).devices} == {
        "SIM-4": ["first", "main"],
        "SIM-5": ["main", "side"],
        "SIM-6": ["main", "side"],
    }
    assert [bound_to_what_it_sees(cluster, pod).device_ids for pod in sharers] == ["SIM-7", "SIM-7"]

    init = [container("first", {DRA_GPU: 1}, "true")]
    job = cluster.run_pod(resources={DRA_GPU: 1}, command="true", init=init).wait_for("Succeeded")
    [early], [card] = job.cards("first"), job.cards()
    shown = cluster.wait_for_binding(job, phase="Released").status.devices
    assert {each.id: each.containers for each in shown} == {early: ["first"], card: ["main"]}  # 1.34 reuses none.
    assert f"{job.namespace}/{job.name} has ended" in eventually(lambda: problems(cluster, node, "ClaimOutlivesPod"))[0]
    assert [row.id for row in cluster.inventory(node).status.devices if row.withheld] == sorted((early, card))
    job.delete()
    cluster.wait_for_inventory(node, lambda status: not status.problems)
    dra.wait_for_published(cluster, node, sims())


def test_shares_never_add_up_to_more_than_a_device_has(cluster):
    node, replicated = cluster.node1, "example.com/dra-replicas"
    cards = dra_resource(path="/dev/sim[01]", shareMemory=True, group={"attributes": {"memoryMiB": 81559}})
    replicas = dra_resource(replicated, path="/dev/sim[23]", allowExclusive=True, group={"count": 2})
    dra.serve(cluster, node, cards, replicas, ids=sims(0, 1, 2, 3))

    def run(device, **asked):
        return cluster.run_pod(claims=dra.template(cluster, request(device, **asked)))

    shares = {mib: run("SIM-0", memory_mib=mib) for mib in (51200, 30000)}
    whole, alone = run("SIM-1"), run("SIM-3", of=replicated, exclusive=True)
    pair = [run("SIM-2", of=replicated) for _ in range(2)]
    for mib, pod in (*shares.items(), (81559, whole)):
        assert [each.memory_mib for each in bound_to_what_it_sees(cluster, pod).devices] == [mib]
        assert pod.env(MEMORY) == str(mib)
        assert [it.value for it in node.agent.metrics("devledger_binding_memory_bytes", pod=pod.name)] == [mib * 2**20]
    seen = [bound_to_what_it_sees(cluster, pod, names.ids_variable(replicated)).device_ids for pod in (*pair, alone)]
    assert seen == sims(2, 2, 3)

    waiting = [run("SIM-0", memory_mib=360), run("SIM-1", memory_mib=1), *(run(it, of=replicated) for it in sims(2, 3))]
    eventually(lambda: all(map(is_unschedulable, waiting)))
    shares[30000].delete()
    assert bound_to_what_it_sees(cluster, waiting[0]).device_ids == "SIM-0"


def test_a_share_that_the_scheduler_gave_beyond_a_full_device_waits_and_says_so(cluster):
    cards = dra_resource(path="/dev/sim0", shareMemory=True, group={"attributes": {"memoryMiB": 81920}})
    dra.serve(cluster, cluster.node1, cards, ids=sims(0))
    (first,), (second,) = claims = [dra.claim(cluster, request(memory_mib=51200)) for _ in range(2)]
    holder = cluster.run_pod(claims=claims[0])
    bound_to_what_it_sees(cluster, holder)

    # The scheduler's own writes, had it missed the first claim. That race cannot be brought about at will.
    late = cluster.run_pod(claims=claims[1], spec={"schedulerName": "this-test"})
    status = cluster.get("resourceclaims", first)["status"]
    status["allocation"]["devices"]["results"][0]["shareID"] = late.uid
    status["reservedFor"] = [{"resource": "pods", "name": late.name, "uid": late.uid}]
    cluster.patch("resourceclaims", second, {"status": status}, subresource="status")
    binding = resource("Binding", late.name, "v1", target={"name": cluster.node1.name})
    cluster.api.request("POST", f"{cluster.api.path('pods', late.name, late.namespace)}/binding", binding)

    cluster.wait_for_binding(late, phase="Degraded", reason="DeviceFull")
    assert (late.has_started(), cluster.binding(holder).status.phase) == (False, "Bound")
    holder.delete()
    dra.nudged_until(cluster, late, late.has_started)
    assert bound_to_what_it_sees(cluster, late).device_ids == "SIM-0"


def test_a_new_sharer_has_the_scheduler_try_refused_pods_again(cluster):
    cards = dra_resource(path="/dev/sim0", shareMemory=True, group={"attributes": {"memoryMiB": 81920}})
    dra.serve(cluster, cluster.node1, cards, ids=sims(0))
    refused = cluster.run_pod(claims=dra.claim(cluster, request(memory_mib=90000)))

    def tries():
        return sum(each.get("series", {}).get("count", 1) for each in cluster.events(refused, "FailedScheduling"))

    before = eventually(tries)
    sharer = cluster.run_pod(claims=dra.claim(cluster, request(memory_mib=51200)))
    assert bound_to_what_it_sees(cluster, sharer).device_ids == "SIM-0"
    eventually(lambda: tries() > before)


def test_a_held_card_is_not_given_again_when_its_way_of_serving_or_its_name_changes(cluster):
    node, name = cluster.node2, "example.com/switched"
    variable, two = names.ids_variable(name), {"path": "/dev/sim[01]"}
    cluster.serve_cards(node, name=name, offered=2, **two)
    first = cluster.run_pod(resources={name: 1})
    [held] = first.cards()
    [other] = set(sims(0, 1)) - {held}

    dra.serve(cluster, node, dra_resource(name, **two), ids=[other])
    cluster.wait_for_allocatable(node, 0, name)
    second = cluster.run_pod(claims=dra.template(cluster, request(of=name)))
    assert bound_to_what_it_sees(cluster, second, variable).device_ids == other
    first.delete(grace=1)
    dra.wait_for_published(cluster, node, sims(0, 1))
    assert name in eventually(lambda: problems(cluster, node, "PluginRemembered"))[0]
    consistently(lambda: name in cluster.get("nodes", node)["status"]["capacity"], 1)
    plain = json.dumps(pod_manifest("plain", resources={name: 1}))
    explained = cluster.devledger("explain", "-f-", stdin=plain, check=False)
    assert explained.stdout.startswith("Unschedulable: node-2 has free devices, but Kubernetes 1.34 sends no plain")
    (row,) = json.loads(cluster.devledger("free", "--select", f"resource={name}", "-ojson").stdout)
    assert (row["free"], row["freeOnlyByClaim"]) == (1, 1)

    renamed = {"id": "card{number}"}
    dra.serve(cluster, node, dra_resource(name, group=renamed, **two), ids=[other, f"card{held[-1]}"])
    cluster.set_spec(node, {"resources": [sim_resource(name, group=renamed, **two)]}, allocatable={name: 1})
    dra.wait_for_published(cluster, node, [])
    assert cluster.run_pod(resources={name: 1}).cards() == [held]
    assert cluster.binding(second).status.device_ids == other
    second.delete(grace=1)
    cluster.wait_for_allocatable(node, 2, name)


def test_the_slices_follow_the_devices_and_are_written_only_on_a_difference(cluster):
    node = cluster.node1
    sharing = dra_resource(shareMemory=True, group={"attributes": {"memoryMiB": 81920, "odd name": "x" * 100}})
    dra.serve(cluster, node, sharing, ids=sims(*range(7)), ignore=["SIM-7"])
    holder = cluster.run_pod(claims=dra.claim(cluster, request("SIM-6"))).wait_for("Running")
    node.remove_card(6)
    dra.wait_for_published(cluster, node, sims(*range(6)))
    cluster.wait_for_binding(holder, phase="Degraded", reason="DeviceRemoved")
    [before] = dra.slices(cluster, node)
    node.agent.restart(force=True)
    node.agent.wait_until_ready()
    consistently(lambda: dra.slices(cluster, node) == [before], 3)

    cluster.delete("resourceslices", before["metadata"]["name"])
    dra.wait_for_published(cluster, node, sims(*range(6)))
    assert cluster.inventory(node).status.problems == []

    def health():
        return [
            it["health"] for it in holder.status["containerStatuses"][0]["allocatedResourcesStatus"][0]["resources"]
        ]

    dra.nudged_until(cluster, holder, lambda: health() == ["Unhealthy"])


def test_a_pod_keeps_its_card_through_killed_processes_a_reboot_and_a_move(cluster):
    node = cluster.node2
    dra.serve(cluster, node, dra_resource())
    node.agent.send(signal.SIGSTOP)  # The kubelet's call to prepare now hangs, until all are killed under it.
    pod = cluster.run_pod(claims=dra.template(cluster, request("SIM-3")), spec=RESTARTING)
    eventually(lambda: pod.status.get("startTime"))
    for process in (node.kubelet, node.agent, cluster.operator):
        process.restart(force=True)
    cluster.operator.wait_until_ready()
    dra.nudged_until(cluster, pod, pod.has_started)
    assert bound_to_what_it_sees(cluster, pod).device_ids == "SIM-3"

    node.agent.stop(force=True)
    cluster.kubectl("exec", pod.name, "--", "kill", "1", check=False)  # The command may end with its container.
    assert eventually(lambda: runs_again(pod, 1)).devices == pod.devices()

    node.kubelet.stop(force=True)
    for task in node.run("ctr", "--namespace=k8s.io", "tasks", "list", "--quiet").split():
        node.run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=KILL", task, check=False)
    for file in dra.cdi_files(node):
        file.unlink()
    node.remove_card(3)
    node.restore_card(3, moved=True)
    node.agent.start()
    node.kubelet.start()
    inside = dra.nudged_until(cluster, pod, lambda: runs_again(pod, 2))
    assert (inside.devices, inside.env[IDS]) == ({"/dev/sim3": node.card_numbers(3)[1]}, "SIM-3")
    cluster.wait_for_binding(pod, phase="Bound", device_ids="SIM-3")
    pod.delete(grace=1)
    eventually(lambda: not dra.cdi_files(node))


def test_the_card_of_a_force_deleted_pod_goes_on_only_once_its_container_has_stopped(cluster):
    node = cluster.node2
    dra.serve(cluster, node, dra_resource())
    beat = "while :; do read now _ </proc/uptime; echo $now >>/dev/shm/%s; sleep 0.1; done"
    claims = dra.template(cluster, request("SIM-1"))
    stubborn = container(claims=claims) | {"command": ["sh", "-c", "trap '' TERM; " + beat % cluster.namespace]}
    first = cluster.run_pod(claims=claims, containers=[stubborn], spec={"hostIPC": True}).wait_for("Running")
    second = cluster.run_pod(claims=claims, command="read now _ </proc/uptime; echo began $now; sleep inf")
    eventually(lambda: is_unschedulable(second))
    first.delete(grace=0)

    assert bound_to_what_it_sees(cluster, second).device_ids == "SIM-1"
    began = float(eventually(lambda: second.log().partition("\nbegan ")[2]))
    beats = node.path(f"/dev/shm/{cluster.namespace}")
    consistently(lambda: float(beats.read_text().split()[-1]) < began, 0.5)
    beats.unlink()


def test_a_kubelet_that_lacks_the_gate_for_plain_limits_is_named(cluster):
    dra.serve(cluster, cluster.node2, dra_resource())
    pod = cluster.run_pod(resources={DRA_GPU: 1})
    assert pod.cards() == []
    [message] = eventually(lambda: problems(cluster, cluster.node2, "FeatureGateOff"))
    assert f"{pod.name} was started without its devices; turn on DRAExtendedResource" in message


def test_a_directory_and_a_node_in_it_are_never_in_two_pods_at_once(cluster):
    node, plugged = cluster.node1, "example.com/plugged-node"
    node.path("/dev/sound/card").mkdir(parents=True, exist_ok=True)
    node.add_device("/dev/sound/card/sim0", 0)
    node.add_device("/dev/sound/sim1", 1)
    directory = {"name": DRA_GPU, "via": "DRA", "groups": [{"paths": [{"path": "/dev/sound"}]}]}
    dra.serve(cluster, node, directory, sim_resource(plugged, path="/dev/sound/card/sim0"), ids=["sound"])
    cluster.wait_for_allocatable(node, 1, plugged)

    def files(pod):
        return cluster.kubectl("exec", pod.name, "--", "find", "/dev/sound", "-type", "c").stdout.split()

    # With the agent stopped, the scheduler gives both pods their device, as it does when they arrive at once.
    node.agent.send(signal.SIGSTOP)
    try:
        pods = [cluster.run_pod(resources={plugged: 1}), cluster.run_pod(claims=dra.template(cluster, request()))]
        eventually(lambda: all(pod.get()["spec"].get("nodeName") for pod in pods))
    finally:
        node.agent.send(signal.SIGCONT)
    [first] = eventually(lambda: [pod for pod in pods if pod.has_started()])
    [second] = [pod for pod in pods if pod is not first]
    cluster.wait_for_binding(second, phase="Degraded", reason="DeviceFull")
    assert not second.has_started()
    first.delete(grace=1)
    dra.nudged_until(cluster, second, second.has_started)
    cluster.wait_for_binding(second, phase="Bound")
    second.delete(grace=1)

    player = cluster.run_pod(claims=dra.template(cluster, request()), spec=RESTARTING).wait_for("Running")
    assert sorted(files(player)) == ["/dev/sound/card/sim0", "/dev/sound/sim1"]
    cluster.wait_for_allocatable(node, 0, plugged)
    node.path("/dev/sound/sim1").unlink()
    eventually(lambda: not any("/dev/sound/sim1" in file.read_text() for file in dra.cdi_files(node)), timeout=10)
    player.delete(grace=1)
    cluster.wait_for_allocatable(node, 1, plugged)
    shutil.rmtree(node.path("/dev/sound"))
