"""The faults. Each is a context manager: the fault lasts as long as the block, and is over when the block is left."""

import contextlib
import errno
from dataclasses import dataclass
from random import Random

import pytest

from devledger.agent.state.file import FILE_NAME as STATE_FILE
from devledger.kubelet.checkpoint import FILE_NAME as CHECKPOINT_FILE
from devledger.sandbox.nodes import DEVICE_PLUGIN_DIR, STATE_DIR
from tests.soak.witness import Witness
from tests.support import dra
from tests.support.cluster import Cluster
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually, until_passes


@dataclass
class Scene:
    cluster: Cluster
    proxy: FaultProxy
    witness: Witness
    random: Random

    def some_node(self):
        return self.random.choice(self.cluster.nodes)

    def garble(self, path):
        whole = path.read_bytes()
        path.write_bytes(self.random.choice([b"", whole[: len(whole) // 2], self.random.randbytes(len(whole))]))


@contextlib.contextmanager
def _killed(process):
    process.stop(force=True)
    yield
    process.start()


@contextlib.contextmanager
def _agent_killed(scene, node):
    with _killed(node.agent):
        scene.witness.agent_went_down(node)
        yield


@contextlib.contextmanager
def _felt(scene, kind, fault):
    before = scene.proxy.harmed[kind]
    with fault:
        yield
    assert scene.proxy.harmed[kind] > before, "the fault has hit nothing"


def kill_agent(scene):
    return _agent_killed(scene, scene.some_node())


def kill_operator(scene):
    return _killed(scene.cluster.operator)


def kill_kubelet(scene):
    return _killed(scene.some_node().kubelet)


@contextlib.contextmanager
def kill_api_server(scene):
    with _killed(scene.cluster.sandbox.api_server):
        yield
    eventually(scene.cluster.api.ready, 90)


def cut_connections(scene):
    return _felt(scene, "cut", scene.proxy.cut())


def stall_connections(scene):
    return _felt(scene, "stall", scene.proxy.stall())


def expire_watches(scene):
    return _felt(scene, "expire", scene.proxy.expire_watches())


def answer_429(scene):
    return _felt(scene, "refuse", scene.proxy.refuse(429, "TooManyRequests", retry_after=3))


def answer_503(scene):
    return _felt(scene, "refuse", scene.proxy.refuse(503, "ServiceUnavailable"))


def _wait_for_failure(node, source):
    eventually(lambda: [each.value for each in node.agent.metrics("devledger_source_up", source=source)] == [0])


@contextlib.contextmanager
def corrupt_checkpoint(scene):
    """The kubelet writes it anew with each allocation, so it is corrupted again at the end."""
    node = scene.some_node()

    def agent_notices():
        scene.garble(node.path(f"{DEVICE_PLUGIN_DIR}/{CHECKPOINT_FILE}"))
        assert [each.value for each in node.agent.metrics("devledger_source_up", source="checkpoint")] == [0]

    until_passes(agent_notices)
    yield
    until_passes(agent_notices)


@contextlib.contextmanager
def corrupt_saved_state(scene):
    node = scene.some_node()
    with _agent_killed(scene, node):
        scene.garble(node.path(f"{STATE_DIR}/{STATE_FILE}"))
        yield


@contextlib.contextmanager
def fill_disk(scene):
    node = scene.some_node()
    node.run("mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", STATE_DIR)
    try:
        disk = node.path("/proc").parent / STATE_DIR.lstrip("/")
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
            (disk / "ballast").write_bytes(bytes(1 << 20))
        yield
        _wait_for_failure(node, "state")
    finally:
        node.run("umount", "--lazy", STATE_DIR)


@contextlib.contextmanager
def delete_slices(scene):
    scene.cluster.api.delete("resourceslices", None)
    yield
    eventually(lambda: all(dra.published(scene.cluster, node) for node in scene.cluster.nodes))


@contextlib.contextmanager
def empty_cdi_directory(scene):
    """With kubelet and agent killed, as in a reboot, but the containers run on and so keep their devices."""
    node = scene.some_node()
    with _killed(node.kubelet), _agent_killed(scene, node):
        for file in dra.cdi_files(node):
            file.unlink()
        yield


@contextlib.contextmanager
def force_delete_pods(scene):
    for story in scene.witness.present():
        if story.binding_uid and not story.ended:
            scene.cluster.delete("pods", story.name, grace=0)
    yield


# Seconds in a full round. The stall outlasts a request's timeout and the leader's Lease.
RESTARTING = {kill_agent: 8, corrupt_saved_state: 4, kill_operator: 8}
SURVIVED = {
    kill_kubelet: 6,
    kill_api_server: 5,
    cut_connections: 12,
    stall_connections: 20,
    expire_watches: 8,
    answer_429: 12,
    answer_503: 120,
    corrupt_checkpoint: 6,
    fill_disk: 8,
}
# These wait on the kubelet's or the API server's own recovery, which a short round has no time for.
_SLOW = (kill_kubelet, kill_api_server)
_SHORT_SECONDS = 2


_OF_DRA = {empty_cdi_directory: 4}, {delete_slices: 4, force_delete_pods: 4}


def plan(random, rounds, via):
    """Two lists of (fault, seconds): those that restart devledger, and those that its processes live through."""
    further = _OF_DRA if via == "DRA" else ({}, {})
    # A claim is in no checkpoint. So under DRA no new pod would make the kubelet write a corrupt one anew.
    survived = {
        fault: seconds for fault, seconds in SURVIVED.items() if via != "DRA" or fault is not corrupt_checkpoint
    }
    if rounds is None:
        chosen = random.sample(list(RESTARTING), 2), random.sample([one for one in survived if one not in _SLOW], 4)
        return [
            [(fault, _SHORT_SECONDS) for fault in (*some, *more)] for some, more in zip(chosen, further, strict=True)
        ]
    return [
        [each for _ in range(rounds) for each in random.sample(list(faults.items()), len(faults))]
        for faults in (RESTARTING | further[0], survived | further[1])
    ]
