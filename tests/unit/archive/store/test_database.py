import logging
import sqlite3
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import event, text

from devledger.api.errors import InputError
from devledger.archive.store import schema
from devledger.archive.store.database import Database, NewerSchemaError, StoreError
from devledger.archive.store.store import Store
from devledger.history.buffer import with_holds
from tests.unit.archive.store.builders import history, numbered, stored

CATALOGUE = {
    "sqlite": [
        "SELECT m.name, c.* FROM sqlite_master m, pragma_table_info(m.name) c",
        "SELECT name, wr FROM pragma_table_list",
        "SELECT tbl_name, sql FROM sqlite_master WHERE type = 'index'",
    ],
    "postgresql": [
        "SELECT table_name, column_name, ordinal_position, data_type, collation_name, is_nullable, column_default "
        "FROM information_schema.columns WHERE table_schema = 'public'",
        "SELECT tablename, indexdef FROM pg_indexes WHERE schemaname = 'public'",
    ],
}


@pytest.fixture
def database(url):
    with closing(Database(url)) as opened:
        yield opened


def described(connection):
    rows = (row for query in CATALOGUE[connection.engine.name] for row in connection.execute(text(query)))
    return {tuple(row) for row in rows if row[0] != "alembic_version"}


def test_the_migrations_give_the_declared_schema(database):
    database.migrate()
    with database.writing() as connection:
        migrated = described(connection)
        schema.metadata.drop_all(connection)
        schema.metadata.create_all(connection)
        assert migrated == described(connection)
    assert {row[0] for row in migrated} >= schema.metadata.tables.keys()


def test_archives_that_start_and_copy_at_once_take_turns(url):
    def run(_):
        with closing(Store(url)) as store:
            store.migrate()
            return store.copy_history(history(*numbered(0, 50))).holds

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(run, range(4))) == [0, 0, 0, 50]


def test_a_new_sqlite_file_that_another_archive_is_setting_up_is_waited_for(tmp_path):
    path = tmp_path / "archive.db"
    with (
        closing(sqlite3.connect(path, check_same_thread=False)) as other,
        closing(Database(f"sqlite:///{path}")) as own,
    ):
        other.execute("BEGIN IMMEDIATE")
        threading.Timer(0.3, other.commit).start()
        with own.writing() as connection:
            assert connection.execute(text("PRAGMA journal_mode")).scalar() == "wal"


def test_the_database_of_a_later_release_is_refused(database):
    database.migrate()
    with database.writing() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(NewerSchemaError, match=r"has schema 9999, .* run the later release again"):
        database.migrate()


def test_a_reader_sees_one_moment_and_holds_up_no_writer(store, database):
    with database.reading() as connection:
        assert not connection.execute(schema.holds.select()).all()
        assert store.copy_history(history(*numbered(0, 2))).holds == 2
        assert not connection.execute(schema.uses.select()).all()


def test_a_full_disk_loses_and_doubles_nothing(tmp_path):
    """SQLite's limit on pages gives the error of a full disk."""
    first, pages = history(*numbered(0, 5)), 10**6

    def limit(connection, *_):
        connection.execute(f"PRAGMA max_page_count = {pages}")

    with closing(Store(f"sqlite:///{tmp_path}/archive.db")) as store:
        event.listen(store._database.engine, "checkout", limit)
        store.migrate()
        store.copy_history(first)
        pages, second = 1, with_holds(first, numbered(5, 400))
        with pytest.raises(StoreError, match=r"cannot write the database sqlite:///.*: database or disk is full"):
            store.copy_history(second)
        assert len(stored(store)) == 5
        pages = 10**6
        assert store.copy_history(second).holds == 395


def test_a_server_that_dies_in_a_copy_loses_and_doubles_nothing(postgres, caplog):
    caplog.set_level(logging.DEBUG)
    first = history(*numbered(0, 5))
    second = with_holds(first, numbered(5, 20))

    def kill_before_uses(_connection, _cursor, statement, *_):
        if "INSERT INTO uses" in statement:
            postgres.kill()

    with closing(Store(postgres.new_database())) as store:
        store.migrate()
        store.copy_history(first)
        event.listen(store._database.engine, "before_cursor_execute", kill_before_uses)
        try:
            with pytest.raises(StoreError, match=r"cannot write the database postgresql://devledger:\*+@127") as dying:
                store.copy_history(second)
            with pytest.raises(StoreError, match=r"cannot read .*refused") as dead:
                stored(store)
        finally:
            postgres.start()
        event.remove(store._database.engine, "before_cursor_execute", kill_before_uses)
        assert len(stored(store)) == 5
        assert store.copy_history(second).holds == 15
    assert postgres.password not in told(dying) + told(dead) + caplog.text


def told(raised):
    return "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://devledger:{}@127.0.0.1:{}/postgres",
        "postgres://devledger@127.0.0.1:{1}/postgres?password={0}",
        "postgresql://devledger:a@127.0.0.1:{1}/{0}@127.0.0.1:{1}/postgres",
        "postgresql://devledger:a@127.0.0.1:{1}?{0}=@127.0.0.1:{1}/postgres",
        "postgresql://127.0.0.1:{}/postgres",
        "postgresql://127.0.0.1:{1}/postgres?port={0}",
        "postgresql:/devledger:{}@127.0.0.1:{}/postgres",
        "mysql://devledger:{}@127.0.0.1:{}/postgres",
        "host=127.0.0.1 password={} port={}",
    ],
)
def test_no_error_repeats_a_password(postgres, form):
    secret = "hunter" + "2"
    with pytest.raises((InputError, StoreError)) as raised:
        Store(form.format(secret, postgres.port)).migrate()
    assert secret not in told(raised)


@pytest.mark.parametrize("url", ["", "archive.db", "sqlite://", "sqlite:///:memory:", "sqlite://folder/archive.db"])
def test_a_url_that_would_keep_nothing_is_refused(url):
    with pytest.raises(InputError, match="use sqlite:///PATH or postgresql://"):
        Store(url)


@pytest.mark.parametrize(("name", "cause"), [("absent/archive.db", "unable to open"), ("notes", "is not a database")])
def test_a_file_that_cannot_be_the_database_is_named(tmp_path, name, cause):
    (tmp_path / "notes").write_text("Not a database. " * 100)
    with pytest.raises(StoreError, match=f"{name}: .*{cause}"):
        Store(f"sqlite:///{tmp_path / name}").migrate()
