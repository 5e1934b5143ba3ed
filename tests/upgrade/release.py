"""A released version of devledger, taken from git history, with the dependencies that it was locked to."""

import compileall
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import yaml

from devledger.sandbox import installation, programs
from tests.support.commands import UV, succeed
from tools.manifests import ROOT

LAST_RELEASE = "cdd74c7"

_KINDS_THAT_THE_SANDBOX_REPLACES = ("Deployment", "PersistentVolumeClaim")


class MissingHistoryError(Exception):
    """The checkout is a shallow clone or no clone at all, so it lacks the release's commit."""


def _require_commit(commit):
    lookup = subprocess.run(["git", "cat-file", "-e", f"{commit}^{{commit}}"], cwd=ROOT, capture_output=True)
    if lookup.returncode != 0:
        raise MissingHistoryError(
            f"the released commit {commit} is not in the git history of {ROOT}; "
            "run `git fetch --unshallow`, or set `fetch-depth: 0` on actions/checkout"
        )


def _unpack(commit, folder):
    tarball = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x"], input=tarball, cwd=folder, check=True)
    install = ["pip", "install", "--compile-bytecode", f"--python={sys.executable}", "--target=site"]
    succeed(*UV, *install, "--requirements=requirements.lock", cwd=folder)
    compileall.compile_dir(folder / "operator", quiet=1)  # As an installation would.


class Release:
    def __init__(self, commit=LAST_RELEASE):
        _require_commit(commit)
        name = f"release-{commit}-{sys.implementation.cache_tag}"
        self.checkout = programs.cached(name, f"the dependencies of {commit}", print, partial(_unpack, commit))
        self.env = {"PYTHONPATH": f"{self.checkout}/operator{os.pathsep}{self.checkout}/site"}
        """With these variables, `python -m devledger` runs the release."""

    @property
    def options(self):
        """The options of a sandbox in which the release is installed."""
        return {
            "kind": "real",
            "audit": True,
            "manifests_from": self.checkout,
            "agent_env": self.env,
            "agent_flags": ["--lease-period=10s", "--history-period=3s"],
            "operator_env": self.env,
            "operator_flags": ["--sweep-period=3s", "--disruption-budget=100%"],
        }

    def install_archive(self, cluster, database_url):
        """Runs the release's archive, under the release's manifests, on this database."""
        sandbox = cluster.sandbox
        # A sandbox can only start the checkout's own archive. That one gets a scratch database, and is then replaced.
        sandbox.start_archive()
        sandbox.archive.stop()
        rendered = cluster.kubectl("kustomize", self.checkout / "manifests/archive").stdout
        objects = [
            body for body in yaml.safe_load_all(rendered) if body["kind"] not in _KINDS_THAT_THE_SANDBOX_REPLACES
        ]
        installation.apply_manifests(sandbox.state, cluster.api, objects)
        self.restart_archive(cluster, database_url)

    def restart_archive(self, cluster, database_url):
        cluster.sandbox.archive.restart([f"--database-url={database_url}"], env=self.env)
        cluster.sandbox.wait_for_archive()
        assert self.is_run_by(cluster.sandbox.archive)

    def devledger(self, cluster, *arguments):
        """Runs the release's command line, and returns the CompletedProcess."""
        env = os.environ | cluster.sandbox.environment() | self.env
        return succeed(sys.executable, "-m", "devledger", *arguments, env=env)

    def is_run_by(self, component):
        """Whether the process has loaded the release's libraries, and so its code."""
        return f"{self.checkout}/site/" in Path(f"/proc/{component.pid}/maps").read_text()
