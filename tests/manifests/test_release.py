import re
import sys

import pytest

from tools.manifests import ROOT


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
