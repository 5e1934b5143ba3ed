"""The archive, its database and the agent fail while pods come and go. tests/soak has the long form."""

import resource

import pytest

from devledger.sandbox.api import RefusedError
from tests.support.archive import Bursts, ask, database, fill, findings, install
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually


@pytest.mark.parametrize("kind", ["postgresql", pytest.param("sqlite", marks=pytest.mark.long)])
def test_each_hold_is_archived_once_whatever_is_killed(simulated_cluster, tmp_path, kind):
    cluster = simulated_cluster
    with database(kind, tmp_path) as (url, server):
        archive, bursts = install(cluster, url), Bursts(cluster)
        bursts.run(20, meanwhile=lambda: (bursts.node.agent.kill(), archive.kill()))
        cluster.sandbox.wait_for_archive()

        server.kill() if server else fill(archive)
        pod = cluster.run_pod(resources={SIM_GPU: 1}, command="sleep 1", namespace=cluster.new_namespace())
        cluster.wait_for_binding(pod, phase="Released")
        assert bursts.run(20)
        (finding,) = findings(cluster)
        assert (finding["level"], "cannot use its database" in finding["message"]) == ("problem", True)
        assert (archive.metric("devledger_archive_stalled"), archive.fetch("/readyz")[0]) == (1, 200)
        if server:
            with pytest.raises(RefusedError, match="cannot read its database"):
                ask(cluster.api, "deviceholds")
            assert server.password not in archive.log() + finding["message"]
            server.start()
        else:
            resource.prlimit(archive.pid, resource.RLIMIT_FSIZE, (-1, -1))

        assert not bursts.wait_until_archived()
        # The killed agent may mark its own outage, since it cannot know that it has missed no pod.
        assert ([gap for gap in bursts.gaps() if not gap.get("isOutage")], archive.status.crashes) == ([], 1)


@pytest.mark.long
def test_an_outage_that_outlasts_the_buffer_is_recorded_as_a_gap(simulated_cluster, tmp_path):
    cluster = simulated_cluster
    archive, bursts = install(cluster, f"sqlite:///{tmp_path}/archive.db"), Bursts(cluster)
    before = bursts.run(2)
    eventually(lambda: before <= bursts.in_history())
    assert not bursts.wait_until_archived()

    archive.stop(force=True)
    # The inventory keeps 200 ended holds and the history 500, and each container has one.
    early = bursts.run(5)
    late = set().union(*(bursts.run(7, containers=20) for _ in range(4)))
    eventually(lambda: len(late & (kept := bursts.in_history())) >= 25 and not early & kept)
    archive.start()
    cluster.sandbox.wait_for_archive()

    missing = bursts.wait_until_archived()
    assert early <= missing
    assert not before & missing
    assert "may be missing" in cluster.kubectl("get", "deviceholds").stderr
    assert [(it["level"], it["subject"]) for it in findings(cluster)] == [("warning", "node/node-1")]
    (told,) = ask(cluster.api, "archivegaps", cluster.namespace)["items"]
    assert (told["until"], "node" in told, "since" in told) == (bursts.gaps()[0]["until"], False, False)
