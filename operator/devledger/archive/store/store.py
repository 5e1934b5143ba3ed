"""What the archive's process asks of its database."""

from collections.abc import Iterator
from datetime import datetime

from sqlalchemy import select

from devledger.api.errors import InputError
from devledger.api.kinds import DeviceHistory, DeviceInventory
from devledger.archive.store import copying, reading, retention
from devledger.archive.store.copying import Copied
from devledger.archive.store.database import Database
from devledger.archive.store.reading import ChangePlace, HoldPlace
from devledger.archive.store.rows import BATCH
from devledger.archive.store.schema import RUNNING, holds
from devledger.history.filters import Filter
from devledger.history.records import HoldRecord, NodeChange
from devledger.history.tier import Coverage
from devledger.history.trials import Trial
from devledger.history.usage import BY_LABEL, GROUPINGS, Total


class Store:
    """Each method blocks, is one transaction, and may be called from any thread.

    It raises `StoreError` while the database is away, and `ValueError` for what the database will never take.
    """

    def __init__(self, url: str) -> None:
        """Connects to nothing yet. A URL of another form than SQLite's or PostgreSQL's is an `InputError`."""
        self._database = Database(url)
        self.name = self._database.name
        """The URL without its secrets."""

    def migrate(self) -> None:
        """Must succeed before all else. Raises `NewerSchemaError` for the database of a later release."""
        self._database.migrate()

    def close(self) -> None:
        self._database.close()

    def copy_history(self, history: DeviceHistory) -> Copied:
        with self._database.writing() as connection:
            return copying.copy_history(connection, history)

    def copy_inventory(self, inventory: DeviceInventory, now: datetime) -> Copied:
        """A running hold that it no longer lists ends `now`, as an estimate."""
        with self._database.writing() as connection:
            return copying.copy_inventory(connection, inventory.metadata.name, inventory.status, now)

    def close_running(self, node: str, now: datetime) -> Copied:
        """For a node whose inventory has been deleted."""
        with self._database.writing() as connection:
            return Copied(copying.close_running(connection, node, now))

    def busy_nodes(self) -> set[str]:
        """Those with a running hold. An inventory may have been deleted while nobody watched."""
        with self._database.reading() as connection:
            return set(connection.scalars(select(holds.c.node).where(holds.c.ended_at == RUNNING).distinct()))

    def prune(self, before: datetime, most: int = BATCH) -> int:
        """Forgets at most so many holds and changes that ended before then, and says how many. Call it until 0."""
        with self._database.writing() as connection:
            return retention.prune(connection, before, most)

    def holds(self, wanted: Filter, limit: int, after: HoldPlace | None = None) -> list[HoldRecord]:
        """One page of `Tier.holds`."""
        with self._database.reading() as connection:
            return reading.holds_page(connection, wanted, limit, after)

    def changes(self, wanted: Filter, limit: int, after: ChangePlace | None = None) -> list[NodeChange]:
        """One page of `Tier.changes`."""
        with self._database.reading() as connection:
            return reading.changes_page(connection, wanted, limit, after)

    def usage(self, wanted: Filter, by: str, now: datetime) -> list[Total]:
        if by not in GROUPINGS and not by.startswith(BY_LABEL):
            raise InputError(f"usage is by {', '.join(GROUPINGS)} or {BY_LABEL}KEY")
        with self._database.reading() as connection:
            return reading.usage(connection, wanted, by, now)

    def trials(self, wanted: Filter) -> Iterator[Trial]:
        """What `suspects.rank` reads. The transaction lasts until the iterator ends or is dropped."""
        with self._database.reading() as connection:
            yield from reading.trials(connection, wanted)

    def coverage(self, wanted: Filter, now: datetime) -> Coverage:
        with self._database.reading() as connection:
            return reading.coverage(connection, wanted, now)
