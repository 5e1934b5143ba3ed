import json
import logging
import os

import pytest

from devledger.agent.settings import AgentSettings
from devledger.controller.settings import OperatorSettings
from devledger.runtime.logs import JsonLines
from devledger.runtime.settings import COPIED_LABELS, load, split_address


@pytest.fixture(autouse=True)
def _only_a_node_name(monkeypatch):
    for name in [name for name in os.environ if name.startswith("DEVLEDGER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DEVLEDGER_NODE_NAME", "lab-1")


def test_a_flag_overrules_its_variable(monkeypatch):
    monkeypatch.setenv("DEVLEDGER_LEASE_PERIOD", "1m30s")
    monkeypatch.setenv("DEVLEDGER_DRIVER_ROOT", "/opt/a, /opt/b")
    flags = ["--node-name", "lab-2", "--allow-path", "/run/a", "--allow-path", "/run/b", "--kernel-log="]
    settings = load(AgentSettings, "agent", flags)
    assert (settings.node_name, settings.lease_period, settings.kernel_log) == ("lab-2", 90, "")
    assert (settings.allow_path, settings.driver_root) == (["/run/a", "/run/b"], ["/opt/a", "/opt/b"])


@pytest.mark.parametrize(
    ("settings", "flag", "value", "cause"),
    [
        (AgentSettings, "lease-period", "60", '"60" is not a duration'),
        (AgentSettings, "lease-period", "0s", "must be greater than 0"),
        (AgentSettings, "allow-path", "run", '"run" must be an absolute path'),
        (AgentSettings, "host-root", "/no/such/directory", "does not point to a directory"),
        (AgentSettings, "listen", "9410", "is not HOST:PORT"),
        (OperatorSettings, "webhook-listen", ":65536", "is not HOST:PORT"),
        (OperatorSettings, "disruption-budget", "101%", "neither a number nor a percentage"),
        (OperatorSettings, "copy-label", "app.kubernetes.io/instance", "would prune the bindings"),
        (OperatorSettings, "copy-label", "kustomize.toolkit.fluxcd.io/name", "would prune the bindings"),
    ],
)
@pytest.mark.parametrize("as_variable", [False, True], ids=["flag", "variable"])
def test_a_wrong_setting_exits_2_with_one_line(monkeypatch, capsys, settings, flag, value, cause, as_variable):
    variable = f"DEVLEDGER_{flag.upper().replace('-', '_')}"
    if as_variable:
        monkeypatch.setenv(variable, value)
    with pytest.raises(SystemExit, match="2"):
        load(settings, "devledger", [] if as_variable else [f"--{flag}", value])
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"devledger: --{flag} ({variable}): ")
    assert cause in line


@pytest.mark.parametrize("settings", [AgentSettings, OperatorSettings])
def test_a_copied_label_is_added_to_the_default_ones_and_a_minus_removes_one(settings):
    assert {"team", "project", "kueue.x-k8s.io/queue-name"} < set(load(settings, "devledger", []).copy_label)
    flags = ["--copy-label=cost-center", "--copy-label=team", "--copy-label=project-"]
    kept_defaults = [key for key in COPIED_LABELS if key != "project"]
    assert load(settings, "devledger", flags).copy_label == [*kept_defaults, "cost-center"]


@pytest.mark.parametrize(("address", "parts"), [(":80", (None, 80)), ("a:1", ("a", 1)), ("[::1]:80", ("::1", 80))])
def test_an_address_is_a_host_and_a_port(address, parts):
    assert split_address(address) == parts


def test_a_log_record_is_one_line_of_json_with_its_fields():
    record = logging.makeLogRecord({"msg": "bind %s", "args": ("a\nb",), "levelname": "INFO", "fields": {"ids": ["A"]}})
    [line] = JsonLines().format(record).splitlines()
    assert json.loads(line).items() >= {"level": "info", "message": "bind a\nb"}.items()
    assert json.loads(line)["ids"] == ["A"]
