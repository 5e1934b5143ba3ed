"""Records what the last release stores, as fixtures: `python -m tests.upgrade.record`, as root.

It runs the release's programs on two real nodes, plays `Past` and `Scene`, and writes into `released/COMMIT/`:

| File | Holds |
|---|---|
| `KIND.json` | The objects of each kind, as kubectl lists them |
| `state-NODE.json` | Each agent's `state.json` |
| `archive-DATABASE.sql` | A dump of the archive, for `sqlite3.Connection.executescript` or psycopg's `execute` |
| `answers.json` | What the release answered from either archive, by command line |

The archive runs on SQLite throughout. At the end it moves to an empty PostgreSQL database, and copies the nodes again.
"""

import json
import re
import sqlite3
import tempfile
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from devledger.api.model import format_time, now
from devledger.sandbox.nodes import STATE_DIR
from devledger.sandbox.options import Options
from tests.support.cluster import Cluster
from tests.support.commands import succeed
from tests.support.handlers import add_handler
from tests.support.postgres import running_postgres
from tests.support.receiver import Receiver
from tests.support.stage import temporary_sandbox
from tests.support.waiting import eventually
from tests.upgrade.past import TRAVELLING_STICK, Past
from tests.upgrade.release import LAST_RELEASE, Release
from tests.upgrade.scene import Scene
from tools.manifests import program

RELEASED = Path(__file__).parent / "released"
KINDS = ("deviceinventories", "deviceprofiles", "devicebindings", "devicehistories", "devicecordons", "devicehandlers")

# Comments, psql's own commands, settings of the session, and empty lines.
_NOT_SCHEMA_OR_DATA = re.compile(r"^(--.*|\\.*|SET .*|SELECT pg_catalog\.set_config.*|)\n", re.MULTILINE)


def _write_json(path, document):
    path.write_text(json.dumps(document, indent=1) + "\n")


def _list_objects(cluster, kind):
    return json.loads(cluster.kubectl("get", kind, "--all-namespaces", "--output=json").stdout)


def _play(cluster, release, receiver):
    add_handler(cluster, "tell-ops", changes=["DeviceRemoved", "DeviceReplaced"], webhook={"url": receiver.url})
    Past(cluster)
    release.devledger(cluster, "cordon", "node-1/CARD-0", "--reason=RMA-123")
    release.devledger(cluster, "cordon", f"node-2/{TRAVELLING_STICK}", "--reason=Loose antenna")
    Scene(cluster)


def _wait_until_archived(cluster):
    """Waits until the archive has every hold that the nodes know, and the end of each that has ended."""

    def has_caught_up():
        has_ended = {}
        for inventory in cluster.list("deviceinventories"):
            for hold in inventory["status"]["assignments"]:
                has_ended[hold["podUID"]] = "endedAt" in hold
        for history in cluster.list("devicehistories"):
            for hold in history["holds"]:
                has_ended[hold["podUID"]] = True
        archived = _list_objects(cluster, "deviceholds")["items"]
        return has_ended == {hold["podUID"]: "endedAt" in hold for hold in archived}

    eventually(has_caught_up, 90)


def _ask_archive(cluster, release, period):
    questions = (
        "history -A -o json",
        "history -A --failed -o json",
        f"usage -A --by namespace {period} -o json",
        f"usage -A --by device {period} -o json",
        f"suspects -A {period} -o json",
    )
    _wait_until_archived(cluster)
    answers = {}
    for question in questions:
        completed = release.devledger(cluster, *question.split())
        assert "From the archive" in completed.stderr, completed.stderr
        answers[f"devledger {question}"] = json.loads(completed.stdout)
    # No command of devledger's lists these.
    for kind in ("devicechanges", "archivegaps"):
        answers[f"kubectl get {kind} -A -o json"] = _list_objects(cluster, kind)["items"]
    return answers


def _dump_sqlite(path):
    with closing(sqlite3.connect(path)) as connection:
        return "\n".join(connection.iterdump()) + "\n"


def _dump_postgresql(url):
    pg_dump = program("postgresql==18.6", "pg_dump")
    dump = succeed(pg_dump, "--column-inserts", "--no-owner", "--no-privileges", url).stdout
    return _NOT_SCHEMA_OR_DATA.sub("", dump)


def _record(cluster, release, scratch, folder):
    started = now() - timedelta(minutes=1)
    release.install_archive(cluster, f"sqlite:///{scratch}/archive.db")
    with Receiver() as receiver:
        _play(cluster, release, receiver)
        period = f"--since {format_time(started)} --until {format_time(now())}"
        answers = _ask_archive(cluster, release, period)
    _write_json(folder / "answers.json", answers)

    with running_postgres() as server:
        url = server.new_database()
        release.restart_archive(cluster, url)
        assert _ask_archive(cluster, release, period) == answers
        cluster.sandbox.archive.stop()
        (folder / "archive-postgresql.sql").write_text(_dump_postgresql(url))
    (folder / "archive-sqlite.sql").write_text(_dump_sqlite(scratch / "archive.db"))

    for kind in KINDS:
        _write_json(folder / f"{kind}.json", _list_objects(cluster, kind))
    for node in cluster.nodes:
        assert release.is_run_by(node.agent)
        node.agent.stop()
        _write_json(folder / f"state-{node.name}.json", json.loads(node.path(f"{STATE_DIR}/state.json").read_bytes()))


def main():
    release = Release()
    folder = RELEASED / LAST_RELEASE
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, temporary_sandbox(Options(**release.options)) as sandbox:
        cluster = Cluster(sandbox)
        assert release.is_run_by(cluster.operator)
        _record(cluster, release, Path(scratch), folder)


if __name__ == "__main__":
    main()
