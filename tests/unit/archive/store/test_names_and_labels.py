"""Patterns over models, known names, and labels that were added later, in both databases and in memory."""

import pytest

from devledger.api.status import HeldDevice
from devledger.history.filters import Filter
from devledger.history.merge import build_records
from tests.unit.archive.store.builders import history, hold

MODELS = ["NVIDIA H100 80GB", "NVIDIA H100 MIG 1g.10gb", "GA102 [RTX 3090]", "50%_a/b", "É", None]


@pytest.mark.parametrize(
    ("pattern", "matching"),
    [
        ("*h100*", MODELS[:2]),
        ("NVIDIA H100 ??GB", MODELS[:1]),
        ("H100*", []),
        ("*[RTX*", MODELS[2:3]),
        ("*%_a/*", MODELS[3:4]),
        ("*%", []),
        ("_*", []),
        ("é*", []),
        ("É*", ["É"]),
        ("*", MODELS[:-1]),
        ("nvidia h100 80gb", []),
    ],
)
def test_a_pattern_selects_the_same_models_in_the_database_and_in_memory(store, pattern, matching):
    holds = []
    for number, model in enumerate(MODELS):
        holds.append(hold(f"pod-{number}", 0, 9, devices=[HeldDevice(id=str(number), kubelet_id="0", model=model)]))
    store.copy_history(history(*holds))
    wanted = Filter(model=pattern)
    assert [record.uses[0].model for record in store.holds(wanted, 10)] == matching
    assert {record.uses[0].model for record in build_records("node-1", holds) if wanted.admits(record)} == set(matching)
