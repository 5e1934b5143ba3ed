"""An installed copy carries all that a sandbox needs, and works with the checkout out of reach."""

import os
import re
import shutil
import sys

import pytest

from devledger.sandbox import lifecycle, programs
from tests.support.commands import UV, succeed
from tests.support.manual import examples, shell
from tests.support.waiting import eventually
from tools.manifests import ROOT


@pytest.fixture
def source(tmp_path):
    into = tmp_path / "source"
    into.mkdir()
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, into)
    for name in ("operator", "crds", "manifests", "examples"):
        shutil.copytree(ROOT / name, into / name, ignore=shutil.ignore_patterns("__pycache__"))
    return into


@pytest.fixture
def default_folder(stage, tmp_path):
    """Where a sandbox goes under a cache of the test's own. The user's may be in use."""
    stage.clear()
    cache = tmp_path / "cache"
    cache.mkdir()
    programs.control_plane(print)
    for complete in programs.cache_folder().glob("*/.complete"):
        (cache / complete.parent.name).symlink_to(complete.parent)
    yield cache / "sandbox"
    lifecycle.stop(cache / "sandbox")


def install(package, source, default_folder):
    """Returns the variables of a shell that finds this copy."""
    venv = source.with_name("venv")
    succeed(*UV, "venv", "--python", sys.executable, venv)
    succeed(*UV, "pip", "install", "--python", venv, "--constraints", ROOT / "requirements-dev.lock", package)
    shutil.rmtree(source)
    return {
        "PATH": os.pathsep.join([str(venv / "bin"), os.environ["PATH"]]),
        "DEVLEDGER_CACHE_DIR": str(default_folder.parent),
        "PYTHONDONTWRITEBYTECODE": "",
        # A failed `eval` does not end a script, and kubectl must not then reach the user's own cluster.
        "KUBECONFIG": str(default_folder / "kubeconfig"),
    }


def test_the_wheel_runs_the_tutorial_from_up_to_down(source, default_folder, tmp_path):
    succeed(*UV, "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, source)
    env = install(next(tmp_path.glob("*.whl")), source, default_folder)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    shown = shell("\n".join(examples("getting-started/tutorial.md")), tmp_path, env)
    for expected in (r"pinned +node-\d .* SIM-5 +Bound", "CardUuidMismatch", r"quick .* Succeeded", "is Cordoned"):
        assert re.search(expected, shown), shown
    assert sorted(os.listdir(default_folder)) == ["logs", "sandbox.lock"]


@pytest.mark.long
def test_an_install_from_a_git_url_starts_a_sandbox(source, default_folder, tmp_path):
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "--message=Copy the source")):
        succeed(*git, *arguments)
    env = install(f"git+{source.as_uri()}", source, default_folder)

    shell("devledger sandbox up --nodes=1", tmp_path, env)
    api = lifecycle.attach(default_folder).api
    eventually(lambda: (api.get("deviceinventories", "node-1") or {})["status"]["fingerprint"])
