"""A pinned pod gets a device whose last run failed only if no other is as good."""

import pytest

from tests.unit.placement.builders import decide, inventory, pinned


@pytest.mark.parametrize(
    ("use", "last_run_failed", "expected"),
    [
        ("SIM-0,SIM-1", [], "SIM-0"),
        ("SIM-0,SIM-1", ["SIM-0"], "SIM-1"),
        ("SIM-0,SIM-1", ["SIM-1", "SIM-0"], "SIM-1"),
        ("SIM-0", ["SIM-0"], "SIM-0"),
    ],
)
def test_the_device_that_failed_last_is_chosen_last(use, last_run_failed, expected):
    assert decide(pinned(use=use), inventory(lastRunFailed=last_run_failed)).devices == [expected]
