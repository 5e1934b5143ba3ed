from contextlib import closing

import pytest

from devledger.archive.store.store import Store
from tests.support.postgres import running_postgres


@pytest.fixture(scope="session")
def postgres():
    # What a killed process has written is kept without fsync too.
    with running_postgres(fsync="off") as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    """Of an empty database of each kind in turn."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/archive.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def store(url):
    with closing(Store(url)) as opened:
        opened.migrate()
        yield opened
