"""Options, the order of tests, and the fixtures that give a test a cluster.

| Fixture | Gives |
|---|---|
| `cluster` | two real nodes with devledger running; `GATES_OF_1_36` are on, except in node-2's kubelet |
| `simulated_cluster` | the same with simulated nodes, which have no DRA |
| `any_cluster` | each of those two in turn |
| `bare_cluster` | an API server with the CRDs and manifests, and nothing else |
| `new_cluster(**options)` | a sandbox of the test's own, with those gates off |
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
from tests.support.stage import QUICK, Stage, already_running, temporary_sandbox

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

_BASELINES = pytest.StashKey[list]()
_OBSTACLE = pytest.StashKey[str | None]()
_SHARED = {"bare_cluster": "bare", "simulated_cluster": "simulated", "cluster": "real"}
_ORDER = (None, "bare", "simulated", "real")


def pytest_addoption(parser):
    parser.addoption("--image", action="store_true", help="also run tests/image, which builds the image")
    parser.addoption("--upgrade", action="store_true", help="also run the release from git history, and upgrade it")
    parser.addoption("--long", action="store_true", help="also run the tests that are marked `long`")
    parser.addoption("--soak-dra", action="store_true", help="also run the short soak through DRA")
    parser.addoption("--soak-seed", type=int, help="the seed of the soak's faults")
    parser.addoption("--soak-rounds", type=int, help="how many full rounds the soak runs; without it, a short one")


def _shared_kind(item):
    if "any_cluster" in item.fixturenames:
        return item.callspec.params["any_cluster"]
    return next((kind for fixture, kind in _SHARED.items() if fixture in item.fixturenames), None)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    for item in items:
        if "stage" in item.fixturenames:  # One worker takes all of these in turn, and the other the rest.
            item.add_marker(pytest.mark.xdist_group("sandbox"))
            item.add_marker(pytest.mark.sandbox)
        if _shared_kind(item) == "real":
            item.add_marker(pytest.mark.real_node)
        if item.path.is_relative_to(Path(__file__).parent / "image") and not config.getoption("--image"):
            item.add_marker(pytest.mark.skip(reason="`make test-image` runs it"))
        if "release" in item.fixturenames and not config.getoption("--upgrade"):
            item.add_marker(pytest.mark.skip(reason="`make test-upgrade` runs it"))
    result = yield
    # Tests with a sandbox of their own come first, and each shared sandbox then starts once.
    items.sort(key=lambda item: _ORDER.index(_shared_kind(item)))
    return result


def pytest_runtest_setup(item):
    if not item.get_closest_marker("real_node"):
        return
    if _OBSTACLE not in item.config.stash:
        item.config.stash[_OBSTACLE] = host.obstacle_to_real_nodes()
    if obstacle := item.config.stash[_OBSTACLE]:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(obstacle)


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
def stage():
    with contextlib.ExitStack() as stack:
        shared = Stage()
        stack.callback(shared.clear)
        yield shared


def _shared(request, stage, kind):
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
    yield from _shared(request, stage, "real")


@pytest.fixture
def simulated_cluster(request, stage):
    yield from _shared(request, stage, "simulated")


@pytest.fixture(params=["simulated", "real"])
def any_cluster(request, stage):
    yield from _shared(request, stage, request.param)


@pytest.fixture
def bare_cluster(request, stage):
    yield from _shared(request, stage, "bare")


@pytest.fixture
def new_cluster(request, stage):
    """Starts a sandbox with these `Options`. With `kind="real"`, mark the test `real_node`."""
    stage.clear()
    with contextlib.ExitStack() as stack:

        def start(**options):
            sandbox = stack.enter_context(temporary_sandbox(Options(**(QUICK | options))))
            request.node.stash.setdefault(_BASELINES, []).append(Baseline(sandbox))
            return Cluster(sandbox)

        yield start
