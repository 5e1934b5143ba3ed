"""A real PostgreSQL server from conda-forge, on the loopback, with its data in a temporary folder.

PgBouncer comes from the system, since conda-forge does not have it.
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import pytest

from devledger.sandbox.host import find_free_ports
from devledger.sandbox.waiting import wait_for
from tools.manifests import program

# It refuses to run as root. It keeps root's access to files, since its programs cannot leave root's cache folder.
_AS_NOBODY = (
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--securebits=+no_setuid_fixup", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"),
)


class Postgres:
    def __init__(self, folder: Path, settings: Mapping[str, str]) -> None:
        self.port = find_free_ports(["postgres"])["postgres"]
        self.password = secrets.token_hex(8)
        self._log = folder / "log"
        self._settings = {"port": str(self.port), "listen_addresses": "127.0.0.1", "unix_socket_directories": ""}
        self._settings |= settings
        self._programs = program("postgresql==18.6", "postgres").parent
        (folder / "password").write_text(self.password)
        # A collation that differs from the order of bytes, as most servers have.
        locale = "--encoding=UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en-US"
        login = "--username=devledger", "--pwfile=password", "--auth=scram-sha-256"
        if self._run("initdb", "--no-sync", *locale, *login).wait():
            raise RuntimeError(f"initdb failed: {self.log()}")
        self.start()

    def _run(self, name: str, *arguments: str) -> subprocess.Popen[bytes]:
        command = [*(_AS_NOBODY if os.geteuid() == 0 else ()), str(self._programs / name), "-D", "data", *arguments]
        with self._log.open("a") as log:
            return subprocess.Popen(command, cwd=self._log.parent, env={"PATH": os.defpath}, stdout=log, stderr=log)

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://devledger:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self) -> str:
        """The URL of an empty one."""
        name = f"archive_{secrets.token_hex(4)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self) -> None:
        """Returns once it takes connections."""
        self._server = self._run("postgres", *(f"--{name}={value}" for name, value in self._settings.items()))
        wait_for("PostgreSQL to answer", self._answers, 60, self.log)

    def _answers(self) -> bool:
        if self._server.poll() is not None:
            raise RuntimeError(f"PostgreSQL has ended: {self.log()}")
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True
        return False

    def kill(self) -> None:
        """kill -9 of all its processes. It stays down until `start`."""
        if self._server.poll() is not None:
            return
        self._server.send_signal(signal.SIGSTOP)  # So that it starts no further child.
        children = psutil.Process(self._server.pid).children()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        # It would not start again while one of them has its shared memory.
        wait_for("PostgreSQL to end", lambda: all(each.status() == psutil.STATUS_ZOMBIE for each in children))
        self._server.kill()
        self._server.wait()

    def stop(self) -> None:
        """Unlike `kill`, this leaves no shared memory behind."""
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait()


@contextmanager
def running_postgres(**settings: str) -> Iterator[Postgres]:
    """`settings` are those of postgresql.conf."""
    with tempfile.TemporaryDirectory(prefix="devledger-postgres-") as folder:
        server = Postgres(Path(folder), settings)
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def running_pgbouncer(postgres: Postgres, sessions: int) -> Iterator[int]:
    """Yields the port of a PgBouncer in transaction mode, which has so many sessions for each of the databases."""
    executable = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if executable is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install pgbouncer")
    port = find_free_ports(["pgbouncer"])["pgbouncer"]
    settings = {
        "listen_addr": "127.0.0.1",
        "listen_port": port,
        "unix_socket_dir": "",
        "auth_type": "scram-sha-256",
        "auth_file": "users",
        "pool_mode": "transaction",
        "default_pool_size": sessions,
        "server_round_robin": 1,  # A client then gets another session for nearly every transaction.
    }
    lines = ["[databases]", f"* = host=127.0.0.1 port={postgres.port}", "[pgbouncer]"]
    lines += [f"{name} = {value}" for name, value in settings.items()]

    def answers() -> bool:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    with tempfile.TemporaryDirectory(prefix="devledger-pgbouncer-") as directory:
        folder = Path(directory)
        (folder / "pgbouncer.ini").write_text("\n".join(lines))
        (folder / "users").write_text(f'"devledger" "{postgres.password}"\n')
        command = [*(_AS_NOBODY if os.geteuid() == 0 else ()), executable, "pgbouncer.ini"]
        with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as pooler:
            try:
                wait_for("PgBouncer to listen", answers, 30, (folder / "log").read_text)
                yield port
            finally:
                pooler.kill()
