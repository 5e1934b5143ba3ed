"""Transactions on either database, its failures as one error, and the migrations."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, Engine, create_engine, event, exc, make_url

from devledger.api.errors import InputError

_WAIT_SECONDS = 20

# Writers take turns, in this process and across processes. A reader sees one moment, and waits for nobody.
_BEGIN = {
    ("sqlite", "read"): "BEGIN",
    ("sqlite", "write"): "BEGIN IMMEDIATE",
    # No one plan suits a period of an hour and one of a year, and compiling a query takes longer than it saves.
    ("postgresql", "read"): "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY;"
    "SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off",
    # The server ends the turn of a writer whose machine has died.
    ("postgresql", "write"): f"SET LOCAL lock_timeout = '{_WAIT_SECONDS}s';"
    "SET LOCAL idle_in_transaction_session_timeout = '60s'; SELECT pg_advisory_xact_lock(hashtext('devledger'))",
}
# A server that has gone silent is given up, as one that refuses is.
_LIBPQ = {"connect_timeout": "5", "keepalives_idle": "10", "keepalives_interval": "5", "tcp_user_timeout": "30000"}


class StoreError(Exception):
    """The database is down, full or locked. The call changed nothing or everything, and may be repeated."""


class NewerSchemaError(InputError):
    """A later release has migrated the database. Waiting does not help."""


def _tune_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # Its own BEGIN comes too late for a read, and never for a migration.
    for pragma in "journal_mode = WAL", "synchronous = FULL", f"journal_size_limit = {64 * 2**20}":
        connection.execute(f"PRAGMA {pragma}")


def _engine(text: str) -> Engine:
    """The error does not repeat the URL, since any part of a malformed one may be the password."""
    with suppress(exc.ArgumentError, ValueError):
        url = make_url(text.strip())
        if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
            engine = create_engine(url, connect_args={"timeout": _WAIT_SECONDS})
            event.listen(engine, "connect", _tune_sqlite)
            return engine
        # An `@` in the password leaves the rest of it where the host or the database should be.
        if url.drivername in ("postgres", "postgresql", "postgresql+psycopg") and text.count("@") <= 1:
            url = url.set(drivername="postgresql+psycopg", query=_LIBPQ | dict(url.query))
            return create_engine(url, pool_pre_ping=True)
    raise InputError(
        "the database URL cannot be read; use sqlite:///PATH or postgresql://USER:PASSWORD@HOST/DATABASE, "
        "with special characters percent-encoded, like %40 for @"
    )


def _cause(error: Exception) -> str:
    """The driver's own first line, without the statement and its values."""
    return " ".join(str(getattr(error, "orig", error)).partition("\n")[0].split())


class Database:
    def __init__(self, url: str) -> None:
        self.engine = _engine(url)
        self.name = self.engine.url.set(drivername=self.engine.name, query={}).render_as_string()
        """The URL without its secrets."""

    def close(self) -> None:
        self.engine.dispose()

    def reading(self) -> AbstractContextManager[Connection]:
        return self._transaction("read")

    def writing(self) -> AbstractContextManager[Connection]:
        return self._transaction("write")

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[Connection]:
        try:
            with self.engine.begin() as connection:
                connection.exec_driver_sql(_BEGIN[self.engine.name, kind])
                yield connection
        except (exc.DataError, exc.IntegrityError, OverflowError) as error:
            raise ValueError(f"a value does not fit the database: {_cause(error)}") from None
        except exc.DBAPIError as error:
            raise StoreError(f"cannot {kind} the database {self.name}: {_cause(error)}") from None
        except exc.TimeoutError:
            raise StoreError(f"all connections to the database {self.name} are in use") from None

    def migrate(self) -> None:
        """In one transaction, so a process that is killed leaves the schema as it was."""
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
        with self.writing() as connection:
            found = MigrationContext.configure(connection).get_current_revision()
            if found not in (None, *known):
                raise NewerSchemaError(
                    f"the database {self.name} has schema {found}, and this release knows only those up to {known[0]}; "
                    "run the later release again, or restore a backup from before the upgrade"
                )
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
