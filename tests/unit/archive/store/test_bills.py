"""Hours are conserved, in the archive, in the nodes' histories and in saved files."""

import json
from collections import Counter
from itertools import pairwise

import pytest

from devledger.api import names
from devledger.api.activity import DeviceActivity
from devledger.api.errors import InputError
from devledger.api.model import format_time
from devledger.api.status import Condition, Device, HeldDevice
from devledger.devices import selector
from devledger.history.buffer import with_changes
from devledger.history.filters import Filter
from devledger.history.parsing import parse_label_selector
from devledger.history.ticks import WHOLE_DEVICE
from devledger.history.usage import UsageOptions
from devledger.queries.recent import LoadedHistories
from devledger.queries.saved import read_saved_histories
from tests.unit.archive.store.builders import NODE, at, change, history, hold, inventory, stored
from tests.unit.archive.store.fleets import CARDS, END, NODES, Fleet

HOUR = 3600
GROUPINGS = [("device",), ("namespace", "resource"), ("label:team", "model"), ("node", "namespace", "device")]


def count_ticks(report):
    ticks = Counter()
    for total in report.totals:
        ticks[total.unheld, tuple(total.keys.values())] += sum(part.ticks for part in total.parts)
    return +ticks


class Sources:
    """Asks the archive, the nodes' objects and saved copies of them, and checks that they agree to the last tick."""

    def __init__(self, fleet, store, directory):
        self._store = store
        self._objects = [(node, fleet.build_history(node, END), fleet.build_inventory(node, END)) for node in NODES]
        fleet.copy_to(store)
        self._paths = []
        for time in (END, END // 2):
            items = [{"kind": "Lease", "spec": {"renewTime": format_time(at(time))}}]
            for node in NODES:
                for saved in (fleet.build_history(node, time), fleet.build_inventory(node, time)):
                    items.append({"apiVersion": names.API_VERSION, "kind": type(saved).__name__} | saved.to_json())
            path = directory / f"{time}.json"
            path.write_text(json.dumps({"kind": "List", "items": items}))
            self._paths.append(str(path))

    async def ask(self, *arguments, **keywords):
        return count_ticks(await self.ask_for_report(*arguments, **keywords))

    async def ask_for_report(self, by, since=0, until=END, *, unheld=False, select="", from_files=False, **wanted):
        wanted = Filter(since=at(since), until=at(until), **wanted)
        options = UsageOptions(by, selector.parse(select), unheld, split_by=("model",))
        report = self._store.usage(wanted, options, at(END))
        loaded = LoadedHistories.for_filter(wanted)
        for node, node_history, node_inventory in self._objects:
            loaded.add(node, [node_history], node_inventory)
        assert await loaded.tier.usage(wanted, options, at(END)) == report
        if from_files:
            assert await read_saved_histories(self._paths, wanted).tier.usage(wanted, options, at(END)) == report
        assert not report.presence_unknown_until
        for total in report.totals:
            assert (total.idle_hours is None) == (total.measured_hours is None)
            assert total.idle_hours is None or 0 <= total.idle_hours <= total.measured_hours <= total.device_hours
        return report


@pytest.mark.parametrize("seed", range(2))
async def test_hours_are_conserved_and_all_sources_agree(store, tmp_path, seed):
    fleet = Fleet(seed)
    sources = Sources(fleet, store, tmp_path)

    totals = set()
    for by in GROUPINGS:
        ticks = await sources.ask(by, unheld=True, from_files=by == GROUPINGS[-1])
        seconds = {group: count / WHOLE_DEVICE for group, count in ticks.items()}
        assert seconds == pytest.approx(fleet.count_seconds(by), abs=1e-4)
        totals.add(ticks.total())
    assert len(totals) == 1

    sum_of_periods = Counter()
    for since, until in pairwise([0, *sorted(fleet.chance.sample(range(1, END), 2)), END]):
        ticks = await sources.ask(("device",), since, until, unheld=True)
        sum_of_periods += ticks
        for node in NODES:
            for card in CARDS.values():
                billed, unheld = (ticks[is_unheld, (f"{node}/{card.id}",)] for is_unheld in (False, True))
                assert billed <= (until - since) * WHOLE_DEVICE
                assert billed + unheld == len(set(card.present).intersection(range(since, until))) * WHOLE_DEVICE
    assert sum_of_periods == await sources.ask(("device",), unheld=True)

    for since, until in pairwise([0, fleet.chance.randrange(40, 80), END]):
        report = await sources.ask_for_report(("namespace", "device"), since, until)
        idle = {tuple(total.keys.values()): total.idle_hours * HOUR for total in report.totals if total.idle_hours}
        assert idle == pytest.approx(fleet.count_idle_seconds(since, until), abs=1e-4)
        unmeasurable = [total.idle_hours for total in report.totals if total.keys["device"].endswith("upgraded")]
        assert set(unmeasurable) == {None}


async def test_no_filter_changes_a_pods_share(store, tmp_path):
    sources = Sources(Fleet(7), store, tmp_path)
    by = ("namespace", "label:team", "model", "node")
    everything = await sources.ask(by)
    for narrowing, kept_value in [
        ({"namespace": "team-b", "created_since": at(0)}, "team-b"),
        ({"labels": parse_label_selector("team=vision")}, "vision"),
        ({"model": "T4"}, "T4"),
        ({"node": "node-2"}, "node-2"),
        ({"select": "model=*mig 1G"}, "A100 MIG 1g"),
        ({"select": "memory>=80G, type=gpu"}, "H100"),
    ]:
        expected = {(unheld, values): ticks for (unheld, values), ticks in everything.items() if kept_value in values}
        assert expected
        assert await sources.ask(by, from_files="namespace" in narrowing, **narrowing) == expected


def bill(store, by="namespace", until=HOUR, **options):
    report = store.usage(Filter(since=at(0)), UsageOptions(by=(by,), **options), at(until))
    return {total.key: (total.device_hours, total.estimated_hours) for total in report.totals}, report


def test_stored_holds_without_a_replica_count_are_divided_and_marked(store):
    store.copy_history(history(hold("a", 0, HOUR, namespace="a"), hold("b", HOUR // 2, HOUR, namespace="b")))
    hours, _ = bill(store)
    assert hours == {"a": (0.75, 0.25), "b": (0.25, 0.25)}


def test_three_pods_that_share_a_claim_of_two_gpus_have_two_exact_hours(store):
    cards = [HeldDevice(id=name, kubelet_id=name) for name in ("GPU-0", "GPU-1")]
    for pod in "abc":  # Each arrives after the others were divided.
        store.copy_history(history(hold(pod, 0, HOUR, devices=cards, claim="shared"), uid=pod))
    hours, _ = bill(store)
    assert hours == {"team-a": (2, 0)}


def test_a_pods_share_stays_when_its_neighbour_is_pruned(store):
    store.copy_history(history(hold("a", 0, HOUR, namespace="a"), hold("b", 0, HOUR // 2, namespace="b")))
    store.prune(at(HOUR - 1))
    hours, _ = bill(store)
    assert hours == {"a": (0.75, 0.25)}


def read_idle_hours(store, since, until, now):
    (total,) = store.usage(
        Filter(since=at(since * HOUR), until=at(until * HOUR)), UsageOptions(), at(now * HOUR)
    ).totals
    return total.idle_hours, total.measured_hours


def test_the_last_idle_period_stays_where_it_was_and_earlier_ones_are_spread(store):
    used = DeviceActivity(device="GPU-0", idle_since=at(8 * HOUR), idle_seconds=4 * HOUR, active_seconds=6 * HOUR)
    store.copy_history(history(hold("notebook", 0, 10 * HOUR, activity=[used])))
    assert read_idle_hours(store, 0, 4, now=20) == (1, 4)
    assert read_idle_hours(store, 4, 9, now=20) == (2, 5)
    assert read_idle_hours(store, 9, 20, now=20) == (1, 1)


async def test_a_running_hold_is_idle_until_now_but_not_after_its_agent_fell_silent(store):
    idle = DeviceActivity(device="GPU-0", idle_since=at(HOUR), idle_seconds=HOUR, counted_until=at(2 * HOUR))
    reporting = inventory(hold("notebook", activity=[idle]))
    store.copy_inventory(reporting, at(2 * HOUR))
    assert read_idle_hours(store, 0, 20, now=10) == (9, 9)

    ready = Condition(type="Ready", status="False", reason="AgentSilent", last_transition_time=at(4 * HOUR))
    silent = reporting.replace(status=reporting.status.replace(conditions=[ready]))
    store.copy_inventory(silent, at(4 * HOUR))
    assert read_idle_hours(store, 0, 20, now=10) == (3, 3)
    loaded = LoadedHistories.for_filter(Filter())
    loaded.add(NODE, [], silent)
    question = Filter(until=at(5 * HOUR)), UsageOptions(), at(10 * HOUR)
    assert await loaded.tier.usage(*question) == store.usage(*question)


def test_a_hold_that_vanishes_keeps_its_idle_time_until_its_true_figures_arrive(store):
    idle = DeviceActivity(device="GPU-0", idle_since=at(HOUR), idle_seconds=HOUR, counted_until=at(2 * HOUR))
    store.copy_inventory(inventory(hold("notebook", activity=[idle])), at(2 * HOUR))
    store.copy_inventory(inventory(), at(5 * HOUR))
    (record,) = stored(store)
    assert (record.idle_since, record.idle_seconds, record.active_seconds) == (None, 4 * HOUR, None)

    figures = {"idle_seconds": 3 * HOUR, "active_seconds": HOUR, "peak_memory_mib": 900, "energy_wh": 310.5}
    store.copy_history(history(hold("notebook", 0, 4 * HOUR, activity=[DeviceActivity(device="GPU-0", **figures)])))
    (record,) = stored(store)
    assert {name: getattr(record, name) for name in figures} == figures


def test_the_time_of_a_fleet_is_exact_beyond_64_bits(store):
    millennium = 1000 * 365 * 24 * HOUR
    halves = [HeldDevice(id=f"GPU-{number}", kubelet_id="k", device_replicas=2) for number in range(20)]
    store.copy_inventory(inventory(hold("lasting", devices=halves)), at(0))
    _, report = bill(store, until=millennium, split_by=())
    assert count_ticks(report).total() == 10 * millennium * WHOLE_DEVICE > 2**64


def build_row(name, **fields):
    facts = {"source": "path", "health": "Healthy", "resource": "example.com/gpu"}
    return Device(id=name, hardware_id=f"{NODE}/{name}", **facts | fields)


def test_the_archive_knows_the_idle_devices_of_a_node_until_it_was_deleted(store):
    store.copy_history(history(whole_from=0))
    store.copy_inventory(inventory(devices=[build_row("idle"), build_row("ignored", ignored=True)]), at(5))
    assert store.read_busy_nodes() == {NODE}
    store.close_running(NODE, at(3 * HOUR))
    store.copy_history(history(whole_from=0, node_gone_at=at(2 * HOUR)))
    store.prune(at(0))
    hours, report = bill(store, "device", until=9 * HOUR, unheld=True)
    assert (hours, report.presence_unknown_until) == ({f"{NODE}/idle": (2, 0)}, {})


async def test_the_history_of_a_deleted_node_says_that_its_idle_devices_are_not_known():
    loaded = LoadedHistories.for_filter(Filter())
    loaded.add(NODE, [history(hold("a", 0, HOUR), whole_from=0, node_gone_at=at(2 * HOUR))], None)
    report = await loaded.tier.usage(Filter(since=at(0)), UsageOptions(unheld=True), at(9 * HOUR))
    assert [(total.unheld, total.device_hours) for total in report.totals] == [(False, 1)]
    assert report.presence_unknown_until == {NODE: at(2 * HOUR)}


@pytest.mark.parametrize(
    ("complete_since", "changes"),
    [(HOUR, []), (0, [change(9, HOUR)]), (0, [change(3, HOUR, type="DeviceChanged", device="", lost=3)])],
    ids=["holds-dropped", "changes-dropped", "changes-lost"],
)
def test_time_for_which_holds_or_changes_are_missing_is_not_called_unheld(store, complete_since, changes):
    store.copy_history(with_changes(history(whole_from=complete_since), changes))
    store.copy_inventory(inventory(devices=[build_row("idle")]), at(2 * HOUR))
    hours, report = bill(store, "node", until=3 * HOUR, unheld=True)
    assert (hours, report.presence_unknown_until) == ({NODE: (2, 0)}, {NODE: at(HOUR)})


def test_a_device_that_is_held_while_it_is_gone_keeps_its_unheld_hours(store):
    facts = {"device": "stick", "hardware_id": f"{NODE}/stick", "resource": "example.com/gpu"}
    changes = [change(1, 2 * HOUR, type="DeviceRemoved", **facts), change(2, 4 * HOUR, type="DeviceRecovered", **facts)]
    stick = HeldDevice(id="stick", kubelet_id="stick", hardware_id=f"{NODE}/stick")
    store.copy_history(with_changes(history(hold("a", HOUR, 4 * HOUR, devices=[stick]), whole_from=0), changes))
    store.copy_inventory(inventory(devices=[build_row("stick")]), at(5 * HOUR))
    hours, _ = bill(store, until=5 * HOUR, unheld=True)
    assert hours == {"team-a": (3, 0), "": (2, 0)}


async def ask_both_tiers(store, node_history, node_inventory, until):
    store.copy_history(node_history)
    store.copy_inventory(node_inventory, at(until))
    loaded = LoadedHistories.for_filter(Filter())
    loaded.add(NODE, [node_history], node_inventory)
    hours, report = bill(store, "device", until, unheld=True)
    assert await loaded.tier.usage(Filter(since=at(0)), UsageOptions(("device",), unheld=True), at(until)) == report
    return {key.removeprefix(f"{NODE}/"): total for key, (total, _) in hours.items()}, report.presence_unknown_until


async def test_a_gpu_that_is_divided_on_demand_is_not_unheld_while_its_partitions_are_held(store):
    rows, holds = [build_row("gpu", type="gpu")], []
    for name, start in (("mig-a", 0), ("mig-b", HOUR)):
        rows.append(build_row(name, source="kubelet", parent="gpu"))
        partition = HeldDevice(id=name, kubelet_id=name, hardware_id=f"{NODE}/{name}", parent="gpu")
        holds.append(hold(name, start, start + 2 * HOUR, devices=[partition]))
    answer = await ask_both_tiers(store, history(*holds, whole_from=0), inventory(devices=rows), 10 * HOUR)
    assert answer == ({"gpu": 7, "mig-a": 2, "mig-b": 2}, {})


async def test_a_replacement_ends_the_old_cards_unheld_hours_and_begins_the_new_ones(store):
    names = {"device": "new", "hardware_id": f"{NODE}/new", "replaced": "old", "replaced_hardware_id": f"{NODE}/old"}
    replacement = change(1, 3 * HOUR, type="DeviceReplaced", resource="example.com/gpu", **names)
    node_history = with_changes(history(whole_from=0), [replacement])
    answer = await ask_both_tiers(store, node_history, inventory(devices=[build_row("new")]), 10 * HOUR)
    assert answer == ({"old": 3, "new": 7}, {})


def test_a_selector_on_a_fact_that_no_row_has_told_says_that_devices_are_left_out(store):
    store.copy_history(history(hold("a", 0, HOUR)))
    for text, is_unknown in [("memory>=1G", True), ("memory>=1G, model=H100", False), ("model=H100", False)]:
        hours, report = bill(store, selector=selector.parse(text))
        assert (hours, report.has_undescribed_devices) == ({}, is_unknown)


def test_unheld_hours_are_refused_under_a_filter_on_pods(store):
    with pytest.raises(InputError, match="unheld hours belong to no pod"):
        store.usage(Filter(namespace="team-a"), UsageOptions(unheld=True), at(0))
