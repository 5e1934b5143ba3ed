"""PostgreSQL as it is usually deployed: behind a pooler, or with TLS."""

import os
import shutil
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from devledger.archive.store.database import StoreError
from devledger.archive.store.store import Store
from devledger.history.buffer import with_holds
from devledger.history.filters import Filter
from devledger.history.usage import UsageOptions
from tests.support.certificates import issue
from tests.support.postgres import running_pgbouncer, running_postgres
from tests.unit.archive.store.builders import at, history, numbered, stored
from tests.unit.archive.store.test_migration import load

AUTHORITY = issue("database-ca", authority=True)


def test_archives_migrate_copy_and_answer_through_pgbouncer_in_transaction_mode(postgres):
    direct_url = postgres.new_database()
    load(direct_url)
    versions = [history(node="pooled")]
    for ended in numbered(0, 12):  # The driver would prepare a statement at its sixth use.
        versions.append(with_holds(versions[-1], [ended]))
    wanted = Filter(node="pooled")

    def run_archive(url):
        with closing(Store(url)) as store:
            store.migrate()
            copied = 0
            for version in versions:
                copied += store.copy_history(version).holds
                assert len(list(store.trials(wanted))) >= len(version.holds)
            assert len(stored(store)) == 25 + 12
            (total,) = store.usage(wanted, UsageOptions(by=("node",)), at(99)).totals
            assert total.device_hours == pytest.approx(12 / 3600, abs=1e-4)
            assert store.prune(at(-10)) == 0
            return copied

    with running_pgbouncer(postgres, sessions=2) as port:
        url = direct_url.replace(f":{postgres.port}/", f":{port}/")
        with ThreadPoolExecutor(3) as pool:
            assert sum(pool.map(run_archive, [url] * 3)) == 12

        # The pooler's next client finds nothing of the archive in its session.
        with psycopg.connect(url) as connection:
            assert connection.execute("SHOW lock_timeout").fetchone() == ("0",)
            assert connection.execute("SHOW plan_cache_mode").fetchone() == ("auto",)
            assert connection.execute("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'").fetchone() == (0,)


@pytest.fixture(scope="module")
def tls_url(tmp_path_factory):
    certificate_file, key_file = issue("database", AUTHORITY).save(tmp_path_factory.mktemp("tls") / "server")
    key_file.chmod(0o600)
    if os.geteuid() == 0:
        shutil.chown(key_file, 65534)
    with running_postgres(fsync="off", ssl="on", ssl_cert_file=certificate_file, ssl_key_file=key_file) as server:
        yield server.url()


@pytest.fixture
def authorities(tmp_path, monkeypatch):
    """The files of the CA that signed the server's certificate, and of another one."""
    for variable in ("PGSSLROOTCERT", "PGSSLMODE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    right, _ = AUTHORITY.save(tmp_path / "right")
    wrong, _ = issue("other-ca", authority=True).save(tmp_path / "wrong")
    return str(right), str(wrong)


def connect(url):
    with closing(Store(url)) as store:
        store.migrate()
        return stored(store)


@pytest.mark.parametrize(
    "query", ["sslmode=verify-full", "sslrootcert=system", "sslmode=verify-full&sslrootcert=system"]
)
def test_the_server_is_verified_with_the_systems_authorities(tls_url, authorities, monkeypatch, query):
    right, wrong = authorities
    # SSL_CERT_FILE would also reach the driver's own OpenSSL, which otherwise finds no CAs.
    system_paths = ssl.get_default_verify_paths()
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: system_paths._replace(cafile=right))
    assert connect(f"{tls_url}?{query}") == []
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: system_paths._replace(cafile=wrong))
    with pytest.raises(StoreError, match="certificate verify failed"):
        connect(f"{tls_url}?{query}")


def test_the_variable_or_the_url_names_another_authority(tls_url, authorities, monkeypatch):
    right, wrong = authorities
    url = f"{tls_url}?sslmode=verify-full"
    with pytest.raises(StoreError, match="certificate verify failed"):
        connect(url)
    monkeypatch.setenv("PGSSLROOTCERT", right)
    assert connect(url) == []
    monkeypatch.setenv("PGSSLROOTCERT", wrong)
    assert connect(f"{url}&sslrootcert={right}") == []
