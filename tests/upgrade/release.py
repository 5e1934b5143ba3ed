"""The last release, taken from git history, with the dependencies that it was locked to."""

import compileall
import os
import subprocess
import sys
from pathlib import Path

import yaml

from devledger.sandbox import programs
from tests.support.commands import UV, succeed
from tools.manifests import ROOT

COMMIT = "31d9ff5"


def _unpack(folder):
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    install = ["pip", "install", "--compile-bytecode", f"--python={sys.executable}", "--target=site"]
    succeed(*UV, *install, "--requirements=requirements.lock", cwd=folder)
    compileall.compile_dir(folder / "operator", quiet=1)  # As an installation would.


def _pruned(value, schema):
    if "items" in schema:
        return [_pruned(each, schema["items"]) for each in value]
    if fields := schema.get("properties"):
        return {key: _pruned(each, fields[key]) for key, each in value.items() if key in fields}
    return value


class Release:
    def __init__(self):
        name = f"release-{COMMIT}-{sys.implementation.cache_tag}"
        self.checkout = programs.cached(name, f"the dependencies of {COMMIT}", print, _unpack)
        self.env = {"PYTHONPATH": os.pathsep.join(str(self.checkout / each) for each in ("operator", "site"))}
        """Makes `python -m devledger` the release."""

    @property
    def options(self):
        """Those of a sandbox in which the release is installed."""
        return {
            "kind": "real",
            "audit": True,
            "manifests_from": self.checkout,
            "agent_env": self.env,
            "agent_flags": ["--lease-period=10s", "--history-period=3s"],
            "operator_env": self.env,
            "operator_flags": ["--sweep-period=3s", "--disruption-budget=100%"],
        }

    def view(self, cluster, kind):
        """The objects by name, in the fields that the release has. A rollback may drop the others."""
        crd = yaml.safe_load((self.checkout / f"crds/{kind}.yaml").read_text())
        schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        return {
            each["metadata"]["name"]: _pruned(each, schema) | {"metadata": each["metadata"]}
            for each in cluster.list(kind)
        }

    def devledger(self, cluster, *arguments):
        env = os.environ | cluster.sandbox.environment() | self.env
        return subprocess.run([sys.executable, "-m", "devledger", *arguments], env=env, capture_output=True, text=True)

    def runs_as(self, component):
        """Whether the process has loaded the release's libraries, and so its code."""
        return f"{self.checkout}/site/" in Path(f"/proc/{component.pid}/maps").read_text()
