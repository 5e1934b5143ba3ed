import math

import pytest

from devledger.sandbox.inside import reporting_command
from devledger.sandbox.simulated.plugins import PluginError
from devledger.sandbox.simulated.pods import KILL_ANNOTATION_PREFIX, SimulatedPod, predict_run


def container(name, command, **fields):
    return {"name": name, "image": "any", "command": command.split(), **fields}


def pod(*containers, **spec):
    return {"metadata": {}, "spec": {"restartPolicy": "Never", "containers": list(containers), **spec}}


def phases(simulated, *moments):
    seen = []
    for moment in moments:
        simulated.advance(moment)
        seen.append(simulated.status.get("phase", "Pending"))
    return seen


def start(*_):
    pass


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["true"], (0, 0)),
        (["false"], (0, 1)),
        (["sleep", "2.5"], (2.5, 0)),
        (["nginx"], (math.inf, 0)),
        (["echo", "sleep", "..."], (math.inf, 0)),
        (reporting_command("sleep 1; exit 3"), (1, 3)),
        (reporting_command("sleep inf"), (math.inf, 0)),
    ],
)
def test_a_command_says_how_long_it_runs_and_how_it_ends(command, expected):
    assert predict_run({"command": command}) == expected


@pytest.mark.parametrize(("card", "expected"), [("SIM-2", (1, 7)), ("SIM-20", (3, 0))])
def test_a_command_can_fail_on_one_card(card, expected):
    command = ["sh", "-c", "sleep 1; [ $CARD = SIM-2 ] && exit 7; sleep 2"]
    assert predict_run({"command": command}, {"CARD": card}) == expected


def test_containers_wait_for_an_init_container_but_not_for_a_sidecar():
    init = [container("side", "sleep inf", restartPolicy="Always"), container("first", "sleep 5")]
    simulated = SimulatedPod(pod(container("main", "sleep 5"), initContainers=init), start)
    assert phases(simulated, 0, 4, 5, 10) == ["Pending", "Pending", "Running", "Succeeded"]


def test_a_failed_init_container_fails_the_pod():
    simulated = SimulatedPod(pod(container("main", "true"), initContainers=[container("first", "false")]), start)
    assert phases(simulated, 0, 1) == ["Pending", "Failed"]


def test_a_refused_container_waits_until_its_deadline():
    def refuse(*_):
        raise PluginError("wrong card")

    simulated = SimulatedPod(pod(container("main", "true"), activeDeadlineSeconds=30), refuse)
    assert phases(simulated, 0, 15) == ["Pending", "Pending"]
    waiting = simulated.status["containerStatuses"][0]["state"]["waiting"]
    assert waiting == {"reason": "CreateContainerConfigError", "message": "wrong card"}
    assert phases(simulated, 30) == ["Failed"]


def test_a_pod_goes_on_from_its_status_after_a_restart():
    started = []
    before = SimulatedPod(pod(container("main", "sleep 10")), lambda *call: started.append(call))
    before.advance(0)
    after = SimulatedPod(before.pod | {"status": before.build_status()}, lambda *call: started.append(call))
    assert phases(after, 9, 10) == ["Running", "Succeeded"]
    assert len(started) == 1


def test_a_killed_container_exits_with_137_and_its_next_run_lives():
    simulated = SimulatedPod(pod(container("main", "sleep inf"), restartPolicy="Always"), start)
    simulated.advance(0)
    simulated.pod["metadata"]["annotations"] = {f"{KILL_ANNOTATION_PREFIX}main": "0"}
    phases(simulated, 1, 2, 3)
    [status] = simulated.status["containerStatuses"]
    assert (status["lastState"]["terminated"]["exitCode"], status["restartCount"], status["ready"]) == (137, 1, True)
