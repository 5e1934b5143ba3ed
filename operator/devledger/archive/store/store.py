"""The interface through which the copier and the answers use the database."""

from collections.abc import Iterator
from datetime import datetime

from sqlalchemy import select

from devledger.api.kinds import DeviceHistory, DeviceInventory
from devledger.archive.store import billing, copying, listing, reading, retention
from devledger.archive.store.copying import CopyResult
from devledger.archive.store.database import Database
from devledger.archive.store.known_names import read_names
from devledger.archive.store.reading import ChangePlace, HoldPlace
from devledger.archive.store.rows import BATCH_SIZE
from devledger.archive.store.schema import RUNNING, holds, listings
from devledger.history.filters import Filter
from devledger.history.known_names import KnownNames
from devledger.history.records import HoldRecord, NodeChange
from devledger.history.tier import Coverage
from devledger.history.trials import Trial
from devledger.history.usage import Tally, UsageOptions, UsageReport


class Store:
    """The archive's database. Each method blocks, runs one transaction, and may be called from any thread.

    A method raises `StoreError` while the database is unavailable, and `ValueError` for a value that the database will
    never accept. The methods that read are named after those of `Tier` that they serve.
    """

    def __init__(self, url: str) -> None:
        """Does not connect yet. Raises `InputError` for a URL that is neither SQLite's nor PostgreSQL's."""
        self._database = Database(url)
        self.name = self._database.name
        """The URL without its secrets."""

    def migrate(self) -> None:
        """Creates or upgrades the schema, and must come first. Raises `NewerSchemaError` if the schema is too new."""
        self._database.migrate()

    def close(self) -> None:
        self._database.close()

    def copy_history(self, history: DeviceHistory) -> CopyResult:
        with self._database.writing() as connection:
            return copying.copy_history(connection, history)

    def copy_inventory(self, inventory: DeviceInventory, now: datetime) -> CopyResult:
        """Copies the inventory. A running hold that it no longer lists gets the estimated end `now`."""
        with self._database.writing() as connection:
            return copying.copy_inventory(connection, inventory.metadata.name, inventory.status, now)

    def close_running(self, node: str, now: datetime) -> CopyResult:
        """Gives a node's running holds and listings the estimated end `now`, once its inventory is deleted."""
        with self._database.writing() as connection:
            listing.close_listings(connection, node, now)
            return CopyResult(copying.close_running(connection, node, now))

    def read_busy_nodes(self) -> set[str]:
        """Returns the nodes for which a running hold or an open listing is stored."""
        with self._database.reading() as connection:
            with_holds = select(holds.c.node).where(holds.c.ended_at == RUNNING)
            return set(connection.scalars(with_holds.union(select(listings.c.node).where(listings.c.until == RUNNING))))

    def prune(self, before: datetime, batch_size: int = BATCH_SIZE) -> int:
        """Deletes one batch of the holds and changes that ended before that time. Call it until it returns 0."""
        with self._database.writing() as connection:
            return retention.prune(connection, before, batch_size)

    def move_horizon_back(self, before: datetime, now: datetime) -> bool:
        """Accepts holds that ended after `before` again, and returns whether an earlier pruning had gone past that."""
        with self._database.writing() as connection:
            return retention.move_horizon_back(connection, before, now)

    def holds(self, wanted: Filter, limit: int, after: HoldPlace | None = None) -> list[HoldRecord]:
        """Returns one page of `Tier.holds`."""
        with self._database.reading() as connection:
            return reading.read_holds(connection, wanted, limit, after)

    def changes(self, wanted: Filter, limit: int, after: ChangePlace | None = None) -> list[NodeChange]:
        """Returns one page of `Tier.changes`."""
        with self._database.reading() as connection:
            return reading.read_changes(connection, wanted, limit, after)

    def usage(self, wanted: Filter, options: UsageOptions, now: datetime) -> UsageReport:
        return self.tally_usage(wanted, options, now).build_report()

    def tally_usage(self, wanted: Filter, options: UsageOptions, now: datetime) -> Tally:
        """Returns the sums behind `usage`, from which a caller can take the rows one at a time."""
        with self._database.reading() as connection:
            return billing.tally_usage(connection, wanted, options, now)

    def trials(self, wanted: Filter) -> Iterator[Trial]:
        """Yields the input of `suspects.rank`. The transaction lasts until the iterator ends or is dropped."""
        with self._database.reading() as connection:
            yield from reading.read_trials(connection, wanted)

    def error_changes(self, wanted: Filter) -> list[NodeChange]:
        """Returns the other input of `suspects.rank`."""
        with self._database.reading() as connection:
            return reading.read_error_changes(connection, wanted)

    def coverage(self, wanted: Filter, now: datetime, *, brief: bool = False) -> Coverage:
        with self._database.reading() as connection:
            return reading.read_coverage(connection, wanted, now, brief=brief)

    def names(self, own_holds: Filter | None) -> KnownNames:
        """Returns all names, or for a tenant only the names in the holds that `own_holds` admits."""
        with self._database.reading() as connection:
            return read_names(connection, own_holds)

    def label_keys(self, wanted: Filter) -> list[str]:
        """Returns the keys of all labels of the pods that the filter admits."""
        with self._database.reading() as connection:
            return reading.read_label_keys(connection, wanted)
