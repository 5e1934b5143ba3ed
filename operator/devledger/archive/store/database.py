"""Connects to SQLite or PostgreSQL, and gives both the same kind of transactions and the same errors.

Writers take turns, within this process and across processes: SQLite has its write lock, and PostgreSQL gets an advisory
lock. A reader sees one snapshot, and waits for nobody. No error repeats the password in the database's URL.

Nothing is kept in a PostgreSQL session from one transaction to the next: no setting, lock or prepared statement. So a
pooler such as PgBouncer may give each transaction another session.
"""

import os
import sqlite3
import ssl
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Literal

import tenacity
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, Engine, create_engine, event, exc, make_url

from devledger.api.errors import InputError

_LOCK_WAIT_SECONDS = 20

_BEGIN_STATEMENTS = {
    ("sqlite", "read"): "BEGIN",
    ("sqlite", "write"): "BEGIN IMMEDIATE",
    ("postgresql", "read"): (
        "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY;"
        # No cached plan suits both a period of an hour and one of a year. JIT compilation costs more than it saves.
        "SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off"
    ),
    ("postgresql", "write"): (
        f"SET LOCAL lock_timeout = '{_LOCK_WAIT_SECONDS}s';"
        # The idle timeout makes the server release the lock of a writer whose machine has died.
        "SET LOCAL idle_in_transaction_session_timeout = '60s'; SELECT pg_advisory_xact_lock(hashtext('devledger'))"
    ),
}
_SQLITE_PRAGMAS = ("journal_mode = WAL", "synchronous = FULL", f"journal_size_limit = {64 * 2**20}")
_POSTGRESQL_SCHEMES = ("postgres", "postgresql", "postgresql+psycopg")
# With these, a server that stops answering causes an error, as one that refuses connections does.
_LIBPQ_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "30000",
}
_LIBPQ_DEFAULT_CA_FILE = "~/.postgresql/root.crt"


class StoreError(Exception):
    """The database is down, full or locked. The call changed nothing or everything, and may be repeated."""


class NewerSchemaError(InputError):
    """A later release has migrated the database. Waiting does not help."""


def _is_sqlite_busy(error: BaseException) -> bool:
    return isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode == sqlite3.SQLITE_BUSY


@tenacity.retry(
    retry=tenacity.retry_if_exception(_is_sqlite_busy),
    wait=tenacity.wait_fixed(0.05),
    stop=tenacity.stop_after_delay(_LOCK_WAIT_SECONDS),
    reraise=True,
)
def _configure_sqlite(connection: sqlite3.Connection, _pool_record: object) -> None:
    """Retries while another connection is switching a new file to WAL, for which SQLite itself does not wait."""
    # This turns off the driver's own BEGIN, which it sends neither before a read nor before a change of the schema.
    connection.isolation_level = None
    for pragma in _SQLITE_PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")


def _choose_authorities(parameters: Mapping[str, object]) -> dict[str, str]:
    """Returns the parameters that make libpq trust the system's CAs, if it is to verify the server and has no others.

    libpq's own `sslrootcert=system` finds none, because psycopg's wheel has an OpenSSL that looks in its own directory.
    """
    mode = parameters.get("sslmode") or os.environ.get("PGSSLMODE")
    named_file = parameters.get("sslrootcert") or os.environ.get("PGSSLROOTCERT")
    if named_file == "system":
        wants_system = mode in (None, "verify-full")  # libpq refuses it with any weaker mode.
    else:
        has_own_file = bool(named_file) or os.path.exists(os.path.expanduser(_LIBPQ_DEFAULT_CA_FILE))
        wants_system = mode == "verify-full" and not has_own_file
    system_file = ssl.get_default_verify_paths().cafile
    if wants_system and system_file:
        return {"sslmode": "verify-full", "sslrootcert": system_file}
    return {}


def _build_engine(url_text: str) -> Engine:
    """Raises an error that does not quote the URL, since any part of a malformed URL may be the password."""
    with suppress(exc.ArgumentError, ValueError):
        url = make_url(url_text.strip())
        if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
            engine = create_engine(url, connect_args={"timeout": _LOCK_WAIT_SECONDS})
            event.listen(engine, "connect", _configure_sqlite)
            return engine
        # After an unescaped `@`, the rest of a password is taken for the host or the database, which errors show.
        if url.drivername in _POSTGRESQL_SCHEMES and url_text.count("@") <= 1:
            parameters = _LIBPQ_DEFAULTS | dict(url.query) | _choose_authorities(url.query)
            url = url.set(drivername="postgresql+psycopg", query=parameters)
            return create_engine(url, pool_pre_ping=True, connect_args={"prepare_threshold": None})
    raise InputError(
        "the database URL cannot be read; use sqlite:///PATH or postgresql://USER:PASSWORD@HOST/DATABASE, "
        "with special characters percent-encoded, like %40 for @"
    )


def _describe_cause(error: Exception) -> str:
    """Returns the first line of the driver's own message, without the statement and its values."""
    driver_error = getattr(error, "orig", error)
    first_line, _, _ = str(driver_error).partition("\n")
    return " ".join(first_line.split())


class Database:
    def __init__(self, url: str) -> None:
        self.engine = _build_engine(url)
        self.name = self.engine.url.set(drivername=self.engine.name, query={}).render_as_string()
        """The URL without its secrets."""

    def close(self) -> None:
        self.engine.dispose()

    def reading(self) -> AbstractContextManager[Connection]:
        """Opens a read-only transaction."""
        return self._transaction("read")

    def writing(self) -> AbstractContextManager[Connection]:
        """Opens a write transaction, once no other writer has one."""
        return self._transaction("write")

    @contextmanager
    def _transaction(self, access: Literal["read", "write"]) -> Iterator[Connection]:
        try:
            with self.engine.begin() as connection:
                connection.exec_driver_sql(_BEGIN_STATEMENTS[self.engine.name, access])
                yield connection
        except (exc.DataError, exc.IntegrityError, OverflowError) as error:
            raise ValueError(f"a value does not fit the database: {_describe_cause(error)}") from None
        except exc.DBAPIError as error:
            raise StoreError(f"cannot {access} the database {self.name}: {_describe_cause(error)}") from None
        except exc.TimeoutError:
            raise StoreError(f"all connections to the database {self.name} are in use") from None

    def migrate(self) -> None:
        """Upgrades the schema in one transaction, so a process that is killed leaves it as it was."""
        directory = Path(__file__).with_name("migrations")
        config = Config()
        config.set_main_option("script_location", str(directory).replace("%", "%%"))  # Alembic interpolates `%`.
        known_revisions = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
        newest_revision = known_revisions[0]
        with self.writing() as connection:
            stored_revision = MigrationContext.configure(connection).get_current_revision()
            if stored_revision is not None and stored_revision not in known_revisions:
                raise NewerSchemaError(
                    f"the database {self.name} has schema {stored_revision}, "
                    f"and this release knows only those up to {newest_revision}; "
                    "run the later release again, or restore a backup from before the upgrade"
                )
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
