from datetime import UTC, datetime

import pytest

from devledger.api.archive import ArchiveStatus
from devledger.api.cordon import DeviceCordon
from devledger.api.core import Pod
from devledger.api.kinds import DeviceBinding, DeviceInventory
from devledger.api.reasons import DegradedReason, Waiting
from devledger.cli.doctor import format_report_lines
from devledger.history.tier import MissingPeriod
from devledger.queries import checks
from devledger.queries.pod_access import SecuredPod
from tests.unit.placement.builders import cards, container, hold, inventory, pod

NOW = datetime(2026, 1, 1, 12, tzinfo=UTC)


def levels(findings):
    return [finding.level for finding in findings]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (None, ["problem"]),
        ({}, ["warning"]),
        ({"pod-security.kubernetes.io/enforce": "baseline"}, ["problem"]),
        ({"pod-security.kubernetes.io/enforce": "privileged"}, []),
    ],
)
def test_the_namespace_must_admit_the_agent(labels, expected):
    assert levels(checks.check_pod_security("ns", labels)) == expected


@pytest.mark.parametrize(
    ("holder", "renewed", "expected"),
    [("a", "11:59:55", ["ok"]), ("a", "11:50:00", ["problem"]), ("", "11:59:55", ["problem"])],
)
def test_an_operator_must_lead(holder, renewed, expected):
    lease = checks.Lease.model_validate(
        {"spec": {"holderIdentity": holder, "renewTime": f"2026-01-01T{renewed}.000001Z"}}
    )
    assert levels(checks.check_operator(lease, "ns", NOW)) == expected


def test_the_leading_replica_is_named():
    lease = checks.Lease.model_validate({"spec": {"holderIdentity": "operator-0", "renewTime": "2026-01-01T11:59:55Z"}})
    (finding,) = checks.check_operator(lease, "ns", NOW)
    assert finding.message == "replica operator-0 holds the leader Lease"


def test_each_trouble_of_a_node_is_told_once():
    status = {
        "conditions": [{"type": "Ready", "status": "False", "reason": "InvalidSpec", "message": "id: {twice}"}],
        "problems": [{"reason": "InvalidSpec", "message": "{twice}"}, {"reason": "Other", "message": "dangling link"}],
    }
    broken = DeviceInventory.model_validate({"metadata": {"name": "a"}, "status": status})
    found = [(one.subject, one.message) for one in checks.check_agents([broken], ["a", "b"], "ns")]
    assert found == [
        ("deviceinventory/a", "InvalidSpec: id: {twice}"),
        ("deviceinventory/a", "Other: dangling link"),
        ("node/b", "has no inventory"),
    ]


def test_the_webhook_is_missed_only_where_a_pod_has_a_pin():
    assert levels(checks.check_webhook(None, [pod()])) == []
    assert levels(checks.check_webhook(None, [pod(use="SIM-1")])) == ["warning"]


@pytest.mark.parametrize(("bundle", "expected"), [({}, ["problem"]), ({"caBundle": "eA=="}, [])])
def test_the_webhook_needs_its_ca_bundle(bundle, expected):
    configuration = checks.WebhookConfiguration.model_validate({"webhooks": [{"name": "pins", "clientConfig": bundle}]})
    assert levels(checks.check_webhook(configuration, [])) == expected


@pytest.mark.parametrize("reason", [*DegradedReason, *Waiting])
def test_every_reason_of_a_binding_has_a_remedy_of_its_own(reason):
    status = {
        "phase": "Degraded" if isinstance(reason, DegradedReason) else "Pending",
        "reason": reason,
        "message": "why",
    }
    binding = DeviceBinding.model_validate({"metadata": {}, "spec": {"podName": "p", "podUID": "p"}, "status": status})
    (finding,) = checks.check_bindings([binding], [], NOW)
    assert finding.level == ("problem" if isinstance(reason, DegradedReason) else "warning")
    assert not finding.remedy.startswith("See")


@pytest.mark.parametrize(("created", "expected"), [("11:59:50", []), ("11:00:00", ["problem"])])
def test_a_gated_pod_must_be_given_a_reason_in_time(created, expected):
    spec = {"schedulingGates": [{"name": "devledger.io/pin"}]}
    gated = Pod.model_validate({"metadata": {"creationTimestamp": f"2026-01-01T{created}Z"}, "spec": spec})
    assert levels(checks.check_bindings([], [gated], NOW)) == expected


def test_pods_that_the_kubelet_failed_after_a_reboot_are_listed():
    failed = pod(name="early").replace(phase="Failed", reason="UnexpectedAdmissionError")
    assert [one.subject for one in checks.check_admission([pod(), failed])] == ["pod/default/early"]


@pytest.mark.parametrize(
    ("security", "mode", "remedy"),
    [
        ({"runAsUser": 1000}, "0660", "supplementalGroups: [20]"),
        ({"runAsNonRoot": True}, "0600", "udev"),
        ({"runAsUser": 1000}, "0666", None),
        ({"runAsUser": 1000, "supplementalGroups": [20]}, "0660", None),
        ({"runAsUser": 1000, "runAsGroup": 20}, "0660", None),
        ({}, "0660", None),
    ],
)
def test_a_pod_without_root_is_told_the_group_that_it_needs(security, mode, remedy):
    spec = {"securityContext": security, "containers": [container("main", 1)]}
    holder = SecuredPod.model_validate({"metadata": {"uid": "holder"}, "spec": spec})
    found = checks.check_permissions([inventory(devices=cards(groupID=20, mode=mode), held=[hold("SIM-0")])], [holder])
    assert [remedy in one.remedy for one in found] == ([True] if remedy else [])


def test_a_long_report_says_how_much_it_leaves_out():
    findings = list(checks.check_agents([], [f"n{n}" for n in range(30)], "ns"))
    assert list(format_report_lines(findings, 10))[-1].endswith("20 more; -o wide lists them all.")


@pytest.mark.parametrize(
    ("reason", "level"),
    [
        ("DeviceInTwoResources", "problem"),
        ("MixedDevices", "problem"),
        ("StatusTooLarge", "problem"),
        ("GlobMatchesNothing", "warning"),
        ("OfALaterRelease", "warning"),
    ],
)
def test_a_problem_that_gives_pods_the_wrong_hardware_fails_doctor(reason, level):
    status = {"conditions": [{"type": "Ready", "status": "True"}], "problems": [{"reason": reason, "message": "why"}]}
    troubled = DeviceInventory.model_validate({"metadata": {"name": "a"}, "status": status})
    assert levels(checks.check_agents([troubled], ["a"], "ns")) == [level]


def test_a_status_that_cannot_be_written_fails_doctor():
    (finding,) = checks.check_agents([inventory(not_ready="StatusNotWritten")], [], "ns")
    assert (finding.level, "out of date" in finding.remedy) == ("problem", True)


@pytest.mark.parametrize(
    ("state", "lapse", "expected"),
    [
        ({}, {"node": "a"}, []),
        ({}, {"since": NOW}, []),
        ({}, {"node": "a", "since": NOW}, [("warning", "holds")]),
        ({"behind": ["a"]}, {}, [("warning", "lags")]),
        ({"behind": ["a"], "problem": "it is full"}, {}, [("problem", "cannot")]),
    ],
)
def test_the_archives_start_and_retention_are_no_gaps(state, lapse, expected):
    status = ArchiveStatus(database="sqlite", kept_since=NOW, **state)
    found = checks.check_archive(status, [MissingPeriod(until=NOW, **lapse)])
    assert [(one.level, one.message.split()[0]) for one in found] == expected


@pytest.mark.parametrize(
    ("phase", "created", "expected"),
    [
        ("Cordoned", "11:00:00", []),
        ("Pending", "11:59:50", []),
        ("Pending", "11:00:00", ["warning"]),
        (None, "11:00:00", ["warning"]),
        ("NotEnforced", "11:59:50", ["warning"]),
        ("NotFound", "11:59:50", ["warning"]),
    ],
)
def test_a_cordon_must_come_into_force(phase, created, expected):
    metadata, spec = {"creationTimestamp": f"2026-01-01T{created}Z"}, {"node": "a", "device": "SIM-0", "reason": "hot"}
    cordon = DeviceCordon.model_validate({"metadata": metadata, "spec": spec, "status": {"phase": phase}})
    assert levels(checks.check_cordons([cordon], NOW)) == expected
