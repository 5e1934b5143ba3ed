"""An archive in a test's cluster, and bursts of pods for it to record."""

import contextlib
import resource
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import orjson

from devledger.api import archive
from tests.support.pods import SIM_GPU, container
from tests.support.postgres import running_postgres
from tests.support.waiting import eventually

DATABASES = ("sqlite", "postgresql")


@contextlib.contextmanager
def database(kind, folder):
    """Its URL, and its server if it has one."""
    if kind == "sqlite":
        yield f"sqlite:///{folder}/archive.db", None
    else:
        with running_postgres() as server:
            yield server.new_database(), server


def install(cluster, url, *flags):
    """The test's end removes it again."""
    cluster.made += cluster.sandbox.start_archive(f"--database-url={url}", *flags)
    return cluster.sandbox.archive


def fill(archive):
    """Its log has room to grow, but its database has none."""
    resource.prlimit(archive.pid, resource.RLIMIT_FSIZE, (archive.log_path.stat().st_size + 4096, -1))


def ask(api, plural, namespace=None, **query):
    scope = f"namespaces/{namespace}/" if namespace else ""
    return api.request("GET", f"/apis/{archive.API_VERSION}/{scope}{plural}?{urlencode(query)}")


def every(api, plural, namespace=None, **query):
    page = ask(api, plural, namespace, **query)
    token = page["metadata"].get("continue")
    return page["items"] + (every(api, plural, namespace, **query | {"continue": token}) if token else [])


def findings(cluster, check="Archive"):
    report = orjson.loads(cluster.devledger("doctor", "-o", "json", check=False).stdout)
    return [finding for finding in report if finding["check"] == check]


class Bursts:
    """Short pods on one node. The kubelet's word on each is what the archive is held to."""

    REPLICAS = 20

    def __init__(self, cluster):
        self.cluster, self.node = cluster, cluster.node1
        self.ran = {}
        """By UID, the status of each pod that got devices."""
        self.node.agent.restart(["--history-period=1s"])
        self.node.agent.wait_until_ready()
        cluster.serve_cards(self.node, group={"count": self.REPLICAS})

    def run(self, pods, containers=1, meanwhile=None):
        """Returns the UIDs of those that ran, once all have ended and are deleted. Each seventh fails."""
        cluster = self.cluster

        def start(number):
            command = f"sleep 1; exit {int(number % 7 == 0)}"
            parts = [container(f"part-{part}", {SIM_GPU: 1}, command) for part in range(containers)]
            cluster.run_pod(containers=parts, node_name=self.node)

        def all_ended():
            path = cluster.api.path("pods", None, cluster.namespace)
            query = urlencode({"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed", "limit": 1})
            return not cluster.api.request("GET", f"{path}?{query}")["items"]

        with ThreadPoolExecutor(4) as pool:
            started = pool.map(start, range(pods))
            if meanwhile:
                eventually(lambda: cluster.list("pods", fields="status.phase!=Pending"))
                meanwhile()
            list(started)
        eventually(all_ended, 120)
        # While the agent is down, the kubelet turns pods away, and gives a reason.
        ran = {pod["metadata"]["uid"]: pod["status"] for pod in cluster.list("pods") if "reason" not in pod["status"]}
        self.ran |= ran
        self.node.agent.wait_until_ready()
        cluster.wait_for_allocatable(self.node, 8 * self.REPLICAS)
        eventually(lambda: not self.node.agent.metric("devledger_binding_info"), 120)
        cluster.delete("pods", None, grace=0)
        return set(ran)

    def in_history(self):
        return {hold["podUID"] for hold in self.cluster.get("devicehistories", self.node).get("holds", [])}

    def archived(self):
        return every(self.cluster.api, "deviceholds", self.cluster.namespace)

    def gaps(self):
        """Those since the archive began."""
        found = every(self.cluster.api, "archivegaps")
        return [gap for gap in found if gap.get("node") == self.node.name and "since" in gap]

    def wait_until_archived(self, timeout=60):
        """Each pod that ran is there once and ended as it did, or ended in a recorded gap. Returns the missing."""

        def in_a_gap(status, gaps):
            ended = max(each["state"]["terminated"]["finishedAt"] for each in status["containerStatuses"])
            return any(gap["since"] <= ended <= gap["until"] for gap in gaps)

        def each_is_there_once():
            holds, gaps = self.archived(), self.gaps()
            assert [uid for uid, times in Counter(hold["podUID"] for hold in holds).items() if times > 1] == []
            found = {hold["podUID"]: hold.get("outcome", "").partition(":")[0] for hold in holds}
            assert not found.keys() - self.ran.keys()
            wrong = {
                uid: (status["phase"], found.get(uid))
                for uid, status in self.ran.items()
                if found.get(uid) != status["phase"] and not in_a_gap(status, gaps)
            }
            assert not wrong, f"{len(wrong)} of {len(self.ran)}, like {list(wrong.items())[:5]}; gaps: {gaps}"
            return [self.ran.keys() - found.keys()]

        return eventually(each_is_there_once, timeout)[0]
