import re

import yaml

from tests.support.prometheus import ALERTS, DASHBOARD, MANUAL, promtool, rules
from tools.manifests import ROOT


def metrics_in(text):
    # The client library adds these endings to the name in the source.
    return {re.sub(r"_(total|bucket|info)$", "", name) for name in re.findall(r"\bdevledger_[a-z_]+", text)}


def defined_metrics():
    source = "".join(path.read_text() for path in (ROOT / "operator").rglob("*.py"))
    return metrics_in(" ".join(re.findall(r'"(devledger_[a-z_]+)"', source)))


def test_promtool_accepts_the_alert_rules():
    promtool("check", "rules", "--lint-fatal", ALERTS)


def test_the_manual_gives_each_alerts_labels_wait_and_severity():
    def described(rule):
        labels = re.findall(r"\w+", "".join(re.findall(r"^\w+ by \((.*?)\)", rule["expr"])))
        return ", ".join(f"`{label}`" for label in labels), rule["for"], rule["labels"]["severity"]

    rows = re.findall(r"^\| `(\w+)` \|.*\| ?(.*?) \| (\d+[mh]) \| (\w+) \|$", MANUAL.read_text(), re.MULTILINE)
    listed = {f"Devledger{name}": tuple(rest) for name, *rest in rows}
    assert listed == {rule["alert"]: described(rule) for rule in rules()}


def test_alerts_and_dashboard_use_only_metrics_that_the_source_defines():
    assert metrics_in(ALERTS.read_text() + DASHBOARD.read_text()) - defined_metrics() == set()


def test_the_manual_lists_every_metric_and_no_other():
    assert metrics_in(MANUAL.read_text()) == defined_metrics()


def test_the_chart_carries_the_rules_and_the_dashboard_unchanged(chart):
    objects = chart({"monitoring": {"prometheusRule": True, "dashboard": True}})
    assert objects["PrometheusRule/devledger"]["spec"] == yaml.safe_load(ALERTS.read_text())
    assert objects["ConfigMap/devledger-dashboard"]["data"]["devledger.json"] == DASHBOARD.read_text()


def test_the_pod_monitor_scrapes_with_the_token_of_an_account_that_has_only_the_readers_role(chart):
    objects = chart({"monitoring": {"podMonitor": True}})
    (endpoint,) = objects["PodMonitor/devledger"]["spec"]["podMetricsEndpoints"]
    credentials = endpoint["authorization"]["credentials"]
    secret = objects[f"Secret/{credentials['name']}"]
    account = secret["metadata"]["annotations"]["kubernetes.io/service-account.name"]
    roles = []
    for binding in objects.values():
        if any(subject["name"] == account for subject in binding.get("subjects", [])):
            roles.append(binding["roleRef"]["name"])

    assert (secret["type"], credentials["key"]) == ("kubernetes.io/service-account-token", "token")
    assert f"ServiceAccount/{account}" in objects
    assert roles == ["devledger-metrics-reader"]
