import json
import re

import yaml

from tools.manifests import CHART, ROOT

ALERTS = ROOT / CHART / "monitoring/alerts.yaml"
DASHBOARD = ROOT / CHART / "monitoring/dashboard.json"
MANUAL = ROOT / "docs/metrics.md"


def metrics_in(text):
    # The client library adds these endings to the name in the source.
    return {re.sub(r"_(total|bucket|info)$", "", name) for name in re.findall(r"\bdevledger_[a-z_]+", text)}


def defined_metrics():
    source = "".join(path.read_text() for path in (ROOT / "operator").rglob("*.py"))
    return metrics_in(" ".join(re.findall(r'"(devledger_[a-z_]+)"', source)))


def test_promtool_accepts_the_alert_rules(run):
    assert "SUCCESS" in run("promtool", "check", "rules", ALERTS)


def test_alerts_fire_on_trouble_and_only_then(run):
    cases = ROOT / "tests/manifests/alerts_test.yaml"
    run("promtool", "test", "rules", cases)
    assert set(re.findall(r"alert: (\w+)", ALERTS.read_text())) == set(re.findall(r"Devledger\w+", cases.read_text()))


def test_every_query_of_the_dashboard_and_the_manual_is_valid(run, tmp_path):
    queries = [target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
    queries += re.findall(r"```promql\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.dump({"groups": [{"name": "queries", "rules": rules}]}))
    assert f"{len(queries)} rules found" in run("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_the_documented_join_gives_a_gpus_reading_to_each_of_its_holders(run, tmp_path):
    join = re.findall(r"```promql\n(.*?)```", MANUAL.read_text(), re.DOTALL)[0]
    series = {
        'devledger_binding_info{UUID="GPU-a", namespace="ml", pod="llm", container="init"}': "1",
        'devledger_binding_info{UUID="GPU-a", namespace="ml", pod="llm", container="main"}': "1",
        'devledger_binding_info{UUID="GPU-a", namespace="lab", pod="eval", container="main"}': "1",
        'devledger_binding_info{namespace="home", pod="zigbee", container="main"}': "1",
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a", namespace="gpu-operator", pod="dcgm"}': "87",
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-b", namespace="gpu-operator", pod="dcgm"}': "0",
    }
    holders = ['{UUID="GPU-a", namespace="ml", pod="llm"}', '{UUID="GPU-a", namespace="lab", pod="eval"}']
    case = {
        "input_series": [{"series": name, "values": value} for name, value in series.items()],
        "promql_expr_test": [{"expr": join, "exp_samples": [{"labels": labels, "value": 87} for labels in holders]}],
    }
    (tmp_path / "join.yaml").write_text(yaml.dump({"tests": [case]}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "join.yaml")


def test_alerts_and_dashboard_use_only_metrics_that_the_source_defines():
    assert metrics_in(ALERTS.read_text() + DASHBOARD.read_text()) - defined_metrics() == set()


def test_the_manual_lists_every_metric_and_no_other():
    assert metrics_in(MANUAL.read_text()) == defined_metrics()


def test_the_chart_carries_the_rules_and_the_dashboard_unchanged(chart):
    objects = chart({"monitoring": {"prometheusRule": True, "dashboard": True}})
    assert objects["PrometheusRule/devledger"]["spec"] == yaml.safe_load(ALERTS.read_text())
    assert objects["ConfigMap/devledger-dashboard"]["data"]["devledger.json"] == DASHBOARD.read_text()
