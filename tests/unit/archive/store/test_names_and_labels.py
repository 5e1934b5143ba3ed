"""Patterns over models, known names, and labels that were added later, in both databases and in memory."""

import pytest

from devledger.api.status import HeldDevice
from devledger.history.buffer import with_holds
from devledger.history.filters import Filter
from devledger.history.label_keys import with_copied_labels
from devledger.history.merge import build_records
from devledger.history.recent import RecentTier
from tests.unit.archive.store.builders import NODE, at, history, hold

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


async def test_both_tiers_know_the_same_names_and_a_tenant_only_its_own(store):
    h100 = HeldDevice(id="1", kubelet_id="1", model="H100")
    histories = [
        history(hold("a", 0, 9, devices=[h100]), hold("b", 0, 9, namespace="team-b", resource="example.com/usb")),
        history(hold("c", 0, 9, namespace="team-c"), node="node-2"),
    ]
    tier = RecentTier(Filter(pod="none"))
    for saved in histories:
        store.copy_history(saved)
        tier.add(saved.metadata.name, [saved])

    assert store.names(None) == await tier.names(None)
    assert store.names(None).to_json() == {
        "namespaces": ["team-a", "team-b", "team-c"],
        "nodes": ["node-1", "node-2"],
        "resources": ["example.com/gpu", "example.com/usb"],
        "models": ["H100"],
    }
    assert store.names(Filter(namespace="team-b", created_since=at(0))).to_json() == {
        "namespaces": [],
        "nodes": ["node-1"],
        "resources": ["example.com/usb"],
        "models": [],
        "onlyNamespace": "team-b",
    }


def record_with_labels(*keys_of_each_hold):
    """Returns the versions of a history whose agent copied other labels for each hold. They end at 10, 20 and so on."""
    versions = [history()]
    for number, keys in enumerate(keys_of_each_hold, 1):
        restarted = with_copied_labels(versions[-1], keys, older_holds=())
        versions.append(with_holds(restarted, [hold(f"pod-{number}", 10 * number - 5, 10 * number)]))
    return versions[1:]


ADDED = record_with_labels(["app"], ["app", "team"])
CASES = {
    "always copied": (record_with_labels(["team"], ["app", "team"]), None),
    "added": (ADDED, 10),
    "added, and only the last version was read": (ADDED[1:], 10),
    "added by an agent that did not note when": ([ADDED[0], ADDED[1].replace(labels_added_after={})], 10),
    "added, and the history was recreated": ([ADDED[1], history(uid="second", copied_labels=["team"])], 10),
    "removed": (record_with_labels(["team"], ["app"], ["app"]), 30),
    "removed and added again": (record_with_labels(["team"], ["app"], ["team"], ["team"])[3:], 20),
    "added before any hold ended": ([with_copied_labels(history(copied_labels=["app"]), ["team"], ())], None),
    "added while a hold waited to be recorded": (
        [with_copied_labels(history(copied_labels=["app"]), ["team"], [hold("waiting", 0, 7)])],
        7,
    ),
}


@pytest.mark.parametrize(("versions", "until"), CASES.values(), ids=CASES)
async def test_both_tiers_know_until_when_holds_were_recorded_without_a_label(store, versions, until):
    tier = RecentTier(Filter())
    tier.add(NODE, versions)
    for version in versions:
        store.copy_history(version)

    expected = None if until is None else at(until)
    for wanted, answer in (Filter(), expected), (Filter(since=at(30)), None), (Filter(node="node-2"), None):
        assert store.coverage(wanted, at(99)).unrecorded_labels.get("team") == answer
        assert (await tier.coverage(wanted)).unrecorded_labels.get("team") == answer
