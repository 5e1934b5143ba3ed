from devledger.api.unheld import Disturbance
from devledger.history.filters import Filter
from tests.unit.archive.store.builders import at, history, hold, inventory, stored


def test_a_disturbance_is_stored_once_with_its_end_and_reaches_the_ranking(store):
    begun = Disturbance(device="GPU-0", since=at(3))
    over = begun.replace(until=at(7))
    store.copy_inventory(inventory(hold("train", disturbances=[begun])), at(4))
    assert stored(store)[0].disturbances == [begun]
    store.copy_inventory(inventory(hold("train", disturbances=[over])), at(8))
    assert stored(store)[0].disturbances == [over]

    store.copy_history(history(hold("train", end=9, disturbances=[over])))
    (record,) = stored(store)
    (trial,) = store.trials(Filter())
    assert (record.disturbances, trial.disturbances) == ([over], (over,))
