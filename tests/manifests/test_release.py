"""What a release needs: one version everywhere, workflows that work, and wheels for the image."""

import os
import re
import subprocess
import sys

import pytest
import yaml

from tests.support import commands
from tools.manifests import CHART, ROOT, project_version

VERSION = project_version()


def test_the_chart_has_the_projects_version():
    chart = yaml.safe_load((ROOT / CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (VERSION, VERSION), "run `make generate`"


@pytest.mark.parametrize("folder", ["manifests", "manifests/pins", "manifests/archive"])
def test_the_manifests_install_the_projects_version(run, folder):
    tags = re.findall(r"\bimage: \S+:(\S+)", run("kustomize", "build", folder))
    assert set(tags) == {VERSION}, "run `make generate`"


def test_the_command_line_prints_the_projects_version():
    assert commands.run("--version").stdout == f"devledger {VERSION}\n", "run `make install`"


def test_the_changelog_begins_with_the_projects_version():
    releases = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert releases[0] == VERSION


@pytest.mark.parametrize(
    ("tag", "is_accepted"), [(f"v{VERSION}", True), ("v0.1.0", False), (f"v{VERSION}-rc1", False), ("v", False)]
)
def test_the_release_workflow_publishes_only_under_the_projects_version(tag, is_accepted):
    jobs = yaml.safe_load((ROOT / ".github/workflows/release.yaml").read_text())["jobs"]
    assert (jobs["image"]["needs"], jobs["check"]["needs"]) == ("check", "tag")
    script = jobs["tag"]["steps"][-1]["run"]
    env = {"GITHUB_REF_NAME": tag, "PATH": os.path.dirname(sys.executable) + os.pathsep + os.defpath}

    step = subprocess.run(["bash", "-ec", script], cwd=ROOT, env=env, capture_output=True, text=True)

    if is_accepted:
        assert step.returncode == 0, step.stderr
    else:
        assert step.returncode == 1
        assert f"The tag is {tag}, but pyproject.toml has version {VERSION}" in step.stderr


def test_actionlint_accepts_the_workflows(run):
    workflows = sorted((ROOT / ".github/workflows").glob("*.yaml"))
    assert workflows
    assert run("actionlint", *workflows) == ""


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_every_locked_dependency_has_a_wheel_for_the_image(run, architecture):
    (python,) = re.findall(r"ARG BASE_IMAGE=\S+python:(\d+\.\d+)", (ROOT / "Dockerfile").read_text())
    target = [
        "--python-version",
        python,
        "--python-platform",
        f"{architecture}-manylinux_2_28",
        "--only-binary",
        ":all:",
    ]
    resolved = run(sys.executable, "-m", "uv", "pip", "compile", "--no-deps", *target, "requirements.lock")

    locked = re.findall(r"^(\S+==\S+)(?! ; sys_platform == 'win32') ", (ROOT / "requirements.lock").read_text(), re.M)
    assert re.findall(r"^\S+==\S+", resolved, re.M) == locked
