"""Options, the order of tests, and the fixtures that give a test a cluster.

| Fixture | Gives |
|---|---|
| `cluster` | two real nodes with devledger running; `GATES_OF_1_36` are on, except in node-2's kubelet |
| `simulated_cluster` | the same with simulated nodes, which have no DRA |
| `any_cluster` | each of those two in turn |
| `bare_cluster` | an API server with the CRDs and manifests, and nothing else |
| `new_cluster(**options)` | a sandbox of the test's own, with those gates off |

Under xdist, the tests that need a sandbox form two groups, and each group runs on one worker. So at most two clusters
are up at a time, and only one of them has real nodes. A worker that has finished its group takes the other tests.
"""

import contextlib
import os
from pathlib import Path

import hypothesis
import pytest

from devledger.sandbox import host
from devledger.sandbox.options import Options
from tests.support.cleanup import Baseline
from tests.support.cluster import Cluster
from tests.support.gpu_nodes import gpu_installer
from tests.support.stage import QUICK, Stage, already_running, temporary_sandbox

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

_BASELINES = pytest.StashKey[list]()
_OBSTACLE = pytest.StashKey[str | None]()
_STAGE = pytest.StashKey[Stage]()
_KIND_BY_FIXTURE = {"bare_cluster": "bare", "simulated_cluster": "simulated", "cluster": "real"}
_ORDER_OF_KINDS = (None, "bare", "simulated", "real")
_IMAGE_TESTS = Path(__file__).parent / "image"
_NICENESS_WITHOUT_SANDBOX = 5


def pytest_addoption(parser):
    parser.addoption("--image", action="store_true", help="also run tests/image, which builds the image")
    parser.addoption("--long", action="store_true", help="also run the tests that are marked `long`")
    parser.addoption("--soak-dra", action="store_true", help="also run the short soak through DRA")
    parser.addoption("--soak-seed", type=int, help="the seed of the soak's faults")
    parser.addoption("--soak-rounds", type=int, help="how many full rounds the soak runs; without it, a short one")


def _shared_kind(item):
    """Returns the kind of shared sandbox that the test uses, or None."""
    if "any_cluster" in item.fixturenames:
        return item.callspec.params["any_cluster"]
    for fixture, kind in _KIND_BY_FIXTURE.items():
        if fixture in item.fixturenames:
            return kind
    return None


def _may_have_real_nodes(item):
    """Such tests run in turn, since some of them check that no sandbox has left anything on the host."""
    if item.get_closest_marker("real_node"):
        return True
    # A test that starts its sandbox by other means than these fixtures may get real nodes without asking for them.
    return _shared_kind(item) is None and "new_cluster" not in item.fixturenames


def _add_markers(item):
    if _shared_kind(item) == "real":
        item.add_marker(pytest.mark.real_node)
    if "stage" in item.fixturenames:
        item.add_marker(pytest.mark.sandbox)
        item.add_marker(pytest.mark.xdist_group("real" if _may_have_real_nodes(item) else "simulated"))
    if item.path.is_relative_to(_IMAGE_TESTS) and not item.config.getoption("--image"):
        item.add_marker(pytest.mark.skip(reason="`make test-image` runs it"))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    for item in items:
        _add_markers(item)
    result = yield
    # Tests with a sandbox of their own come first, and each shared sandbox then starts once.
    items.sort(key=lambda item: _ORDER_OF_KINDS.index(_shared_kind(item)))
    return result


def _require_real_nodes(config):
    if _OBSTACLE not in config.stash:
        config.stash[_OBSTACLE] = host.find_obstacle_to_real_nodes()
    obstacle = config.stash[_OBSTACLE]
    if obstacle and os.environ.get("CI") == "true":
        pytest.fail(obstacle)
    if obstacle:
        pytest.skip(obstacle)


def _give_way_to_the_other_worker(config):
    """Ends this worker's idle sandbox and lowers its priority, since the other worker's cluster has deadlines.

    xdist hands out the largest groups first, so this worker gets no further test that needs a sandbox.
    """
    config.stash[_STAGE].clear()
    if os.nice(0) < _NICENESS_WITHOUT_SANDBOX:
        os.nice(_NICENESS_WITHOUT_SANDBOX)


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_node"):
        _require_real_nodes(item.config)
    has_had_a_sandbox = _STAGE in item.config.stash
    if "PYTEST_XDIST_WORKER" in os.environ and has_had_a_sandbox and not item.get_closest_marker("sandbox"):
        _give_way_to_the_other_worker(item.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when == "call":
        for baseline in item.stash.get(_BASELINES, []):
            report.sections += [(f"log of {name}", text) for name, text in baseline.new_logs().items()]
    return report


def pytest_terminal_summary(terminalreporter):
    """Prints the figures that tests give to `record_property`."""
    for report in terminalreporter.getreports("passed"):
        for name, value in report.user_properties:
            terminalreporter.write_line(f"{name}: {value}")


@pytest.fixture(scope="session")
def stage(pytestconfig):
    shared = Stage()
    pytestconfig.stash[_STAGE] = shared
    yield shared
    shared.clear()


def _use_shared_sandbox(request, stage, kind):
    sandbox = already_running()
    if sandbox and kind not in ("bare", sandbox.kind):
        pytest.skip(f"the running sandbox has {sandbox.kind} nodes")
    sandbox = sandbox or stage.sandbox(kind)
    baseline = Baseline(sandbox)
    request.node.stash.setdefault(_BASELINES, []).append(baseline)
    cluster = Cluster(sandbox)
    yield cluster
    try:
        baseline.restore(cluster)
    except BaseException as error:
        error.add_note("\n".join(f"--- {name}\n{text}" for name, text in baseline.new_logs(15).items()))
        # The next test gets a new sandbox, so that one failure stays one.
        stage.clear()
        raise


@pytest.fixture
def cluster(request, stage):
    yield from _use_shared_sandbox(request, stage, "real")


@pytest.fixture
def simulated_cluster(request, stage):
    yield from _use_shared_sandbox(request, stage, "simulated")


@pytest.fixture(params=["simulated", "real"])
def any_cluster(request, stage):
    yield from _use_shared_sandbox(request, stage, request.param)


@pytest.fixture
def bare_cluster(request, stage):
    yield from _use_shared_sandbox(request, stage, "bare")


@pytest.fixture
def new_cluster(request, stage):
    """Starts a sandbox with these `Options`. With `kind="real"`, mark the test `real_node`."""
    stage.clear()
    with contextlib.ExitStack() as stack:

        def start(**given):
            options = Options(**(QUICK | given))
            if options.nodes and options.kind != "simulated":
                assert request.node.get_closest_marker("real_node"), 'mark it `real_node`, or pass kind="simulated"'
            sandbox = stack.enter_context(temporary_sandbox(options))
            request.node.stash.setdefault(_BASELINES, []).append(Baseline(sandbox))
            return Cluster(sandbox)

        yield start


@pytest.fixture
def install_gpus():
    with gpu_installer() as install:
        yield install
