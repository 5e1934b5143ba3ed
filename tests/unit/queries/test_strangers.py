"""Strangers in the answers of `who` and `doctor`."""

from devledger.api.unheld import UnheldUse
from devledger.queries.census import Scope, build_census
from devledger.queries.pod_access import SecuredPod
from devledger.queries.strangers import check_strangers
from devledger.queries.who import Who
from tests.unit.placement.builders import GPU, hold, inventory

SINCE = "2026-01-02T00:00:00Z"


def use(kind, device, process, pod=None):
    names = {"namespace": "team-b", "pod": pod, "pod_uid": pod} if pod else {}
    return UnheldUse(kind=kind, device=device, resource=GPU, since=SINCE, process=process, pid=7, **names)


USES = [
    use("Uses", "SIM-0", "miner", "thief"),
    use("HostProcess", "SIM-0", "gpsd"),
    use("Leftover", "SIM-0", "python", "dead"),
    use("Uses", "SIM-1", "miner", "thief"),
]


def node_with(uses, name="node-1", **fields):
    plain = inventory(name, held=[hold("SIM-0", disturbances=[{"device": "SIM-0", "since": SINCE}])])
    return plain.replace(status=plain.status.replace(unheld_uses=uses, **fields))


def test_who_lists_a_privileged_pod_that_really_uses_the_device_once_and_says_when_it_lacks_room():
    spec = {"nodeName": "node-1", "containers": [{"name": "main", "securityContext": {"privileged": True}}]}
    pod = SecuredPod.model_validate({"metadata": {"name": "thief", "uid": "thief"}, "spec": spec})
    answer = Who("SIM-0").answer_from_census(build_census([node_with(USES, unheld_uses_omitted=True)]), pods=[pod])
    assert [(row.state, row.pod, row.process) for row in answer.rows] == [
        ("Holds", "holder", None),
        ("Uses", "thief", "miner"),
        ("HostProcess", "", "gpsd"),
        ("Leftover", "dead", "python"),
    ]
    assert [gap.reason for gap in answer.gaps] == ["ListCut"]


def test_who_for_one_namespace_shows_that_the_holder_is_disturbed_and_not_by_whom():
    (row,) = Who("SIM-0", scope=Scope("default")).answer_from_census(build_census([node_with(USES)])).rows
    assert (row.pod, row.to_json()["disturbedSince"]) == ("holder", SINCE)


def test_doctor_warns_once_of_each_stranger_however_many_devices_and_nodes_it_uses():
    findings = check_strangers([node_with(USES), node_with(USES[1:2], "node-2")])
    assert [(finding.subject, finding.message) for finding in findings] == [
        ("node-1", "the process miner (PID 7) of the pod team-b/thief uses SIM-0, SIM-1 without a hold"),
        ("node-1, node-2", "the host process gpsd uses SIM-0 without a hold"),
        ("node-1", "the leftover process python (PID 7) of the ended pod team-b/dead uses SIM-0 without a hold"),
    ]
