from devledger.history.filters import Filter
from tests.unit.archive.store.builders import at, hold, inventory, stored


def test_the_ranking_knows_whether_a_running_container_lacks_its_files(store):
    for minute, verified in enumerate((None, False, True), start=4):
        store.copy_inventory(inventory(hold("train", verified=verified)), at(minute))
        (record,) = stored(store)
        (trial,) = store.trials(Filter())
        assert record.lacks_files == trial.lacks_files == (verified is False)
