"""Many Jobs, pinned and unpinned, in bursts on two real nodes. Every verdict comes from inside a container."""

import random
import re
from collections import defaultdict
from itertools import pairwise

import pytest

from devledger.api import names
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually

BURST = 20
CARDS = [(node, f"SIM-{index}") for node in ("node-1", "node-2") for index in range(8)]
# All containers share one kernel, and so its uptime.
CLOCK = "echo clock $(cut -d' ' -f1 /proc/uptime)"


def some_pin(rng, count):
    """The annotations of one Job, and the cards that they allow."""
    kind = rng.choice(["none", "none", "use", "use", "avoid"])
    if kind == "none":
        return {}, set(CARDS)
    if kind == "avoid":
        avoided = {f"SIM-{index}" for index in rng.sample(range(8), 4)}
        return {names.AVOID_ANNOTATION: ",".join(avoided)}, {each for each in CARDS if each[1] not in avoided}
    node = rng.choice(["node-1", "node-2"])
    allowed = rng.sample([each for each in CARDS if each[0] == node], count + rng.choice([0, 0, 1, 2]))
    return {names.USE_ANNOTATION: ",".join(map("/".join, allowed))}, set(allowed)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("job_count", [25, pytest.param(100, marks=pytest.mark.long)])
def test_no_job_runs_on_a_forbidden_or_taken_device_and_all_complete(cluster, record_property, job_count):
    cluster.serve_cards()
    rng, allowed = random.Random(5), {}

    def completed():
        return len(cluster.list("jobs", fields="status.successful=1"))

    impossible = {names.USE_ANNOTATION: "SIM-99"}
    cluster.run_job("impossible", resources={SIM_GPU: 1}, annotations=impossible, command="true")
    for number in range(job_count):
        if number % BURST == 0:
            eventually(lambda number=number: completed() >= number - BURST * 3 // 4, 200)
        count = rng.choice([1, 1, 1, 2])
        pin, allowed[f"job-{number}"] = some_pin(rng, count)
        command = f"{CLOCK}; sleep {rng.uniform(0, 3):.1f}; {CLOCK}"
        cluster.run_job(f"job-{number}", resources={SIM_GPU: count}, annotations=pin, command=command)
    eventually(lambda: completed() == job_count, 300)

    pods = [pod for pod in cluster.pods() if pod.created["metadata"]["labels"]["job-name"] in allowed]
    spans = defaultdict(list)
    for pod in filter(lambda pod: pod.has_started(), pods):
        held = {(pod.node.name, card) for card in pod.cards()}
        assert held
        assert held <= allowed[pod.created["metadata"]["labels"]["job-name"]], pod
        cluster.wait_for_binding(pod, phase="Released", device_ids=",".join(pod.cards()))
        for card in held:
            spans[card].append([float(time) for time in re.findall(r"^clock (.+)$", pod.log(), re.MULTILINE)])
    for card, times in spans.items():
        assert all(earlier[1] <= later[0] for earlier, later in pairwise(sorted(times))), card
    (waiting,) = cluster.pods("job-name=impossible")
    cluster.wait_for_binding(waiting, phase="Pending", reason="CardUuidMismatch")
    record_property(f"Pods replaced in {job_count} Jobs", len(pods) - job_count)
    assert len(pods) - job_count <= 5
