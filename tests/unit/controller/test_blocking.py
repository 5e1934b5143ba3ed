"""How the operator enforces a cordon beside another plugin. The test plays the agent, the scheduler and the kubelet."""

import pytest

from devledger.api import names
from devledger.api.model import format_time
from devledger.cluster.errors import ApiError, ForbiddenError, NotFoundError
from devledger.cluster.kinds import CORDONS, NODES, PODS, PRIORITY_CLASSES, TAINT_RULES
from devledger.controller.blocking import handover
from devledger.controller.blocking.image import BlockerImage, find_blocker_image
from devledger.controller.settings import OperatorSettings
from tests.support.clock import settle
from tests.unit.controller.world import NODE, SWEEP_SECONDS
from tests.unit.placement.builders import GPU, cards, hold

SYSTEM = names.DEFAULT_NAMESPACE
DRIVER = "gpu.example.com"
BAD = "SIM-0"


class Plugin:
    """Another plugin's three cards, of which the first is cordoned, with the agent's report of them."""

    def __init__(self, world):
        self.world = world
        self.offered = ["SIM-0", "SIM-1", "SIM-2"]
        self.users = {}
        """The assignments, by device."""
        self.blocker_uids = {}
        """By device."""

    def list_pods(self, role):
        pods = self.world.api.every(PODS)
        return [pod for pod in pods if pod["metadata"].get("labels", {}).get(names.BLOCKER_LABEL) == role]

    def has_barrier(self):
        return [pod["status"].get("nominatedNodeName") for pod in self.list_pods("barrier")] == [NODE]

    def list_blocked(self):
        uids = {pod["metadata"]["uid"] for pod in self.list_pods("blocker")}
        return sorted(device for device, uid in self.blocker_uids.items() if uid in uids)

    async def report(self, **fields):
        self.blocker_uids = {device: self.blocker_uids[device] for device in self.list_blocked()}
        holders = self.blocker_uids | {device: user["podUID"] for device, user in self.users.items()}
        cordoned = [{"kubeletID": BAD, "device": BAD, "holderUID": holders.get(BAD)}] if BAD in self.offered else []
        blockers = []
        for device, uid in self.blocker_uids.items():
            blockers.append({"podUID": uid, "device": device, "offered": device in self.offered})
        free_others = len(set(self.offered) - {BAD, *holders})
        await self.world.report(
            devices=cards(3, changed={0: {"cordoned": True}}),
            resources=[{"name": GPU, "servedBy": "Other", "capacity": len(self.offered)}],
            assignments=list(self.users.values()),
            blocking=[
                {"resource": GPU, "cordoned": cordoned, "blockers": blockers, "freeOthers": free_others} | fields
            ],
        )

    async def admit_blockers(self):
        """Gives the waiting blockers the free cards, the cordoned one last, and reports that."""
        taken = {*self.users, *self.list_blocked()}
        free = [device for device in reversed(self.offered) if device not in taken]
        waiting = [pod for pod in self.list_pods("blocker") if "nodeName" not in pod["spec"]]
        for pod, device in zip(waiting, free, strict=False):
            self.world.edit(PODS, pod["metadata"]["name"], {"spec": {"nodeName": NODE}}, SYSTEM)
            self.blocker_uids[device] = pod["metadata"]["uid"]
        await self.report()

    async def block(self):
        await self.report()
        await self.admit_blockers()
        await self.report()

    def use(self, *devices, **fields):
        self.users = {device: hold(device, pod=f"user-of-{device}", **fields) for device in devices}


@pytest.fixture
async def operator(world):
    world.edit(PRIORITY_CLASSES, names.BLOCKER_CLASS, {})
    world.add_node()
    world.edit(CORDONS, "rma", {"spec": {"node": NODE, "device": BAD}})
    return await world.start_operator(blocker_image="sleeper")


@pytest.fixture
def plugin(world, operator):
    return Plugin(world)


def read_status(world):
    return world.api.stored(CORDONS, "rma")["status"]


def read_phase(world):
    return read_status(world)["phase"], read_status(world).get("waitingFor")


async def test_blockers_take_every_free_card_behind_a_barrier_and_only_the_right_one_stays(world, plugin):
    await plugin.report()
    assert (len(plugin.list_pods("blocker")), plugin.has_barrier(), read_phase(world)) == (3, True, ("Pending", None))
    await plugin.admit_blockers()
    assert (plugin.list_blocked(), plugin.has_barrier(), read_phase(world)) == ([BAD], False, ("Cordoned", None))
    assert read_status(world)["enforcedBy"] == "BlockerPod"

    world.api.remove(CORDONS, "rma")
    await settle()
    assert world.api.every(PODS) == []


@pytest.mark.parametrize("users", [(), ("SIM-0", "SIM-1", "SIM-2")], ids=["blocked", "waiting behind a barrier"])
async def test_neither_idle_time_nor_a_restart_writes_anything(world, operator, plugin, users):
    plugin.use(*users)
    await plugin.block()
    await world.run_for(SWEEP_SECONDS)
    world.take_writes()
    await world.stop(operator)
    await world.start_operator(blocker_image="sleeper")
    await world.run_for(3 * SWEEP_SECONDS)
    assert (world.take_writes(), len(world.api.every(PODS))) == ([], 1)


async def test_while_a_pod_holds_the_card_the_barrier_stands_only_if_no_good_card_is_free(world, plugin):
    for users, has_barrier in [(["SIM-1", "SIM-2"], True), (["SIM-1"], False), (["SIM-1", "SIM-2"], True)]:
        plugin.use(BAD, *users)
        await plugin.report()
        assert (plugin.has_barrier(), plugin.list_pods("blocker")) == (has_barrier, [])
        assert read_phase(world) == ("Pending", "Holder")
    plugin.use("SIM-1", "SIM-2")
    await plugin.report()
    assert (plugin.has_barrier(), len(plugin.list_pods("blocker"))) == (True, 1)


async def test_a_pod_that_beats_the_blockers_closes_the_node_for_half_a_minute(world, plugin):
    plugin.use(BAD, reason="DeviceCordoned", startedAt=format_time(world.clock.now()))
    await plugin.report()
    assert plugin.has_barrier()
    await world.run_for(35)
    assert not plugin.has_barrier()


@pytest.mark.parametrize(
    ("offered", "blocked", "phase"),
    [(["SIM-1", "SIM-2"], [], ("Pending", "Plugin")), ([], [BAD], ("Cordoned", None))],
    ids=["the card is unhealthy", "the plugin restarts"],
)
async def test_a_blocker_goes_only_where_it_would_cost_a_good_card(world, plugin, offered, blocked, phase):
    await plugin.block()
    plugin.offered = offered
    await plugin.report()
    assert (plugin.list_blocked(), plugin.has_barrier(), read_phase(world)) == (blocked, False, phase)


async def test_while_the_plugin_has_hung_up_a_barrier_waits_for_it_without_a_time_limit(world, plugin):
    world.edit(NODES, NODE, {"status": {"allocatable": {GPU: "0"}}})
    await settle()
    await plugin.report()
    await world.run_for(100)
    assert (plugin.has_barrier(), plugin.list_pods("blocker")) == (True, [])
    world.edit(NODES, NODE, {"status": {"allocatable": {GPU: "3"}}})
    await settle()
    assert len(plugin.list_pods("blocker")) == 3


async def test_a_blocker_that_a_reboot_has_failed_is_replaced(world, plugin):
    await plugin.block()
    [name] = read_status(world)["blockers"]
    world.edit(PODS, name, {"status": {"phase": "Failed"}}, SYSTEM)
    await settle()
    assert (read_phase(world), plugin.has_barrier()) == (("Pending", None), True)
    plugin.blocker_uids = {}
    await plugin.admit_blockers()
    assert (read_phase(world), len(world.api.every(PODS))) == (("Cordoned", None), 1)


async def test_a_blocker_stays_while_the_agent_has_lost_track_of_it(world, plugin):
    await plugin.block()
    await world.report(devices=[], resources=[], blocking=[])
    await world.run_for(SWEEP_SECONDS)
    assert (plugin.list_blocked(), read_status(world)["phase"]) == ([BAD], "NotFound")


async def test_blockers_that_cannot_be_scheduled_give_the_node_back_and_the_cordon_says_why(world, plugin):
    await plugin.report()
    refusal = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "Too many pods"}
    world.edit(PODS, plugin.list_pods("blocker")[0]["metadata"]["name"], {"status": {"conditions": [refusal]}}, SYSTEM)
    await world.run_for(70)
    assert (world.api.every(PODS), read_status(world)["phase"]) == ([], "NotEnforced")
    assert "within 60s: Too many pods" in read_status(world)["message"]
    await world.run_for(180)
    await plugin.admit_blockers()
    assert read_phase(world) == ("Cordoned", None)


async def test_a_refused_blocker_shows_in_the_status_and_is_tried_again(world, plugin):
    world.api.fail("create", PODS, ForbiddenError("exceeded quota"))
    await plugin.report()
    assert (read_status(world)["phase"], "exceeded quota" in read_status(world)["message"]) == ("NotEnforced", True)
    await world.run_for(20)
    assert len(plugin.list_pods("blocker")) == 3


async def test_a_broken_webhook_does_not_leave_the_phase_cordoned_when_the_blocker_is_gone(world, plugin):
    await plugin.block()
    world.api.fail("create", PODS, ApiError("failed calling webhook"), times=100)
    world.api.remove(PODS, read_status(world)["blockers"][0], SYSTEM)
    await settle()
    assert (read_status(world)["phase"], "webhook" in read_status(world)["message"]) == ("NotEnforced", True)


async def test_placeholders_are_not_enforced(world, plugin):
    await plugin.report(cordoned=[], placeholders=True)
    assert (world.api.every(PODS), read_status(world)["phase"]) == ([], "NotEnforced")
    assert "do not decide which device a pod gets" in read_status(world)["message"]


async def add_test_pod(world):
    template = {"spec": {"restartPolicy": "Never", "containers": [{"name": "burn", "resources": {"limits": {GPU: 1}}}]}}
    cordon_uid = world.api.stored(CORDONS, "rma")["metadata"]["uid"]
    world.edit(PODS, "burn", handover.prepare_test_pod(template, cordon_uid, NODE, BlockerImage("sleeper")), SYSTEM)
    await settle()


async def test_a_test_pod_is_released_once_the_card_is_the_only_free_one_and_is_followed_by_a_barrier(world, plugin):
    await plugin.block()
    await add_test_pod(world)
    assert (plugin.list_blocked(), "schedulingGates" in plugin.list_pods("test")[0]["spec"]) == ([BAD], True)
    await plugin.admit_blockers()
    [test_pod] = plugin.list_pods("test")
    assert (plugin.list_blocked(), "schedulingGates" in test_pod["spec"]) == (["SIM-1", "SIM-2"], False)
    assert (plugin.has_barrier(), read_phase(world)) == (True, ("Cordoned", None))

    plugin.users = {BAD: hold(BAD, pod="burn", namespace=SYSTEM, podUID=test_pod["metadata"]["uid"])}
    await plugin.report()
    assert (world.api.every(PODS), read_status(world).get("holders")) == ([test_pod], None)
    world.api.remove(PODS, "burn", SYSTEM)
    await settle()
    assert plugin.has_barrier()


async def test_a_test_pod_that_is_never_scheduled_is_deleted_and_the_card_is_taken_back(world, plugin):
    await plugin.block()
    await add_test_pod(world)
    await plugin.admit_blockers()
    await plugin.report()
    await world.run_for(70)
    assert (plugin.list_pods("test"), plugin.has_barrier()) == ([], True)
    await plugin.admit_blockers()
    assert (plugin.list_blocked(), read_phase(world)) == ([BAD], ("Cordoned", None))


async def test_blockers_have_the_image_and_the_pull_secrets_of_the_operators_own_pod(world):
    containers = [{"name": "proxy", "image": "mesh"}, {"name": "operator", "image": "example.com/devledger:1"}]
    spec = {"containers": containers, "imagePullSecrets": [{"name": "login"}], "securityContext": {"runAsUser": 7}}
    world.edit(PODS, "operator-0", {"spec": spec}, SYSTEM)
    image = await find_blocker_image(world.api, OperatorSettings(identity="operator-0"))
    assert image == ("example.com/devledger:1", ("login",), 7)


async def report_driver(world, name=None, *, tainted=False, wrongly_tainted=()):
    cordoned = [{"kubeletID": f"a/pool/{name}", "device": BAD, "tainted": tainted}] if name else []
    await world.report(
        devices=cards(2, resource=DRIVER, changed={0: {"cordoned": True}}),
        resources=[{"name": DRIVER, "servedBy": "Other"}],
        blocking=[{"resource": DRIVER, "cordoned": cordoned, "wronglyTainted": list(wrongly_tainted)}],
    )
    return [rule["spec"]["deviceSelector"] for rule in world.api.every(TAINT_RULES)]


async def test_a_rule_outlasts_a_restart_of_the_driver_and_follows_the_device_to_another_name(world, operator):
    first, second = ({"driver": DRIVER, "pool": "a/pool", "device": name} for name in ("gpu-0", "gpu-1"))
    assert (await report_driver(world, "gpu-0"), read_phase(world)) == ([first], ("Pending", None))
    assert (await report_driver(world, "gpu-0", tainted=True), read_phase(world)) == ([first], ("Cordoned", None))
    assert (await report_driver(world), read_phase(world)) == ([first], ("Pending", "Plugin"))
    assert await report_driver(world, "gpu-1") == [second]
    assert await report_driver(world, wrongly_tainted=["a/pool/gpu-1"]) == []


async def test_a_refused_rule_shows_in_the_status_and_is_tried_again(world, operator):
    world.api.fail("create", TAINT_RULES, ForbiddenError("denied by a policy"), times=2)
    assert await report_driver(world, "gpu-0") == []
    assert (read_status(world)["phase"], "denied by a policy" in read_status(world)["message"]) == ("NotEnforced", True)
    await world.run_for(130)
    assert len(world.api.every(TAINT_RULES)) == 1


async def test_a_cluster_without_taint_rules_says_what_it_lacks(world, operator, monkeypatch):
    await world.stop(operator)
    list_pages = world.api.pages

    def list_without_rules(kind, *arguments, **options):
        if kind.plural == TAINT_RULES.plural:
            raise NotFoundError("the server could not find the requested resource")
        return list_pages(kind, *arguments, **options)

    monkeypatch.setattr(world.api, "pages", list_without_rules)
    await world.start_operator()
    await world.run_for(SWEEP_SECONDS)
    assert await report_driver(world, "gpu-0") == []
    assert (read_status(world)["phase"], "DRADeviceTaints" in read_status(world)["message"]) == ("NotEnforced", True)
