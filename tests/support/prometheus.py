"""Prometheus' own evaluation of the alerts and of queries, on what was scraped from running programs."""

import json
import re
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass

import yaml

from devledger.sandbox import programs
from tools.manifests import CHART, ROOT

ALERTS = ROOT / CHART / "monitoring/alerts.yaml"
DASHBOARD = ROOT / CHART / "monitoring/dashboard.json"
MANUAL = ROOT / "docs/reference/metrics.md"
MINUTES = 65
"""Longer than any alert waits."""
ACTIVITY_PANELS = (
    "Idle holders",
    "Idle devices by namespace",
    "Utilization by namespace",
    "Device memory by namespace",
    "Power of unshared devices by namespace",
)
"""The panels that need real processes on GPUs. tests/cluster/test_idle_holders.py checks them."""


def rules():
    return [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


def panels():
    """By title, the targets of each panel, with all nodes chosen."""
    dashboard = json.loads(DASHBOARD.read_text().replace("$node", ".*"))
    return {panel["title"]: panel["targets"] for panel in dashboard["panels"]}


def documented_queries():
    return re.findall(r"```promql\n(.*?)```", MANUAL.read_text(), re.DOTALL)


def promtool(*arguments):
    def fetch(into):  # conda-forge's Prometheus comes without it.
        programs.from_debian("promtool", into, "put promtool on PATH")

    program = shutil.which("promtool") or programs.cached("promtool", "promtool", print, fetch) / "usr/bin/promtool"
    done = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def _braces(labels):
    return "{" + ", ".join(f"{name}={json.dumps(value)}" for name, value in labels.items()) + "}"


@dataclass(frozen=True)
class Series:
    name: str
    labels: dict
    value: float
    growth: float = 0
    """By how much it rises each minute."""


def scrape(components, since=()):
    """A counter goes on rising each minute by as much as it has risen `since` an earlier scrape."""
    before = {each.name + _braces(each.labels): each.value for each in since}
    found = []
    for component in components:
        for sample in component.metrics():
            labels = {"instance": component.name, **sample.labels}
            counts = since and sample.name.endswith(("_total", "_bucket", "_count", "_sum"))
            growth = sample.value - before.get(sample.name + _braces(labels), 0) if counts else 0
            found.append(Series(sample.name, labels, sample.value, growth))
    return found


def check(series, answers, *, days_later=0):
    """Holds the series for MINUTES under the alert rules. `answers` gives each query its (labels, value) pairs."""
    epoch = time.time() + days_later * 86400  # promtool's clock starts at 0.

    def values(each):
        return f"{each.value - epoch * each.name.endswith('_timestamp_seconds'):f}+{each.growth:f}x{MINUTES}"

    case = {
        "input_series": [{"series": each.name + _braces(each.labels), "values": values(each)} for each in series],
        "promql_expr_test": [
            {
                "expr": query,
                "eval_time": f"{MINUTES}m",
                "exp_samples": [{"labels": _braces(labels), "value": value} for labels, value in answer],
            }
            for query, answer in answers.items()
        ],
    }
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"rule_files": [str(ALERTS)], "tests": [case]}, file)
        file.flush()
        promtool("test", "rules", file.name)
