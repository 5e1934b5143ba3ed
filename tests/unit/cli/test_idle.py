"""`devledger idle`: who is listed, what it has cost, and what an empty list may hide."""

import asyncio
import csv
import io
import json

import pytest

from devledger.api.durations import format_duration
from devledger.api.model import format_time
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.history.filters import Filter
from devledger.history.ticks import TICKS_PER_HOUR
from devledger.queries.idle import Idle
from devledger.queries.reader import Reader
from tests.support.memory_client import MemoryClient
from tests.unit.cli.test_past import ask, history, lease, rows
from tests.unit.history.builders import GPU, held, hour

HOUR = 3600
NOW = 200
H100 = {"id": "GPU-0", "model": "H100"}
SLICE = {"id": "GPU-1", "model": "L4", "deviceReplicas": 4}
MEASURES_ALL = {"resources": [GPU], "measured": ["Activity", "ProcessActivity"]}


def idle_since(device, start, **fields):
    entry = {"device": device["id"], "idleSince": hour(start), "idleSeconds": HOUR, "countedUntil": hour(start + 1)}
    return [entry | fields]


def running(*devices, **fields):
    return held(*devices, end=None, **fields)


NOTEBOOK = running(H100, pod="notebook", owner="StatefulSet/jupyter", activity=idle_since(H100, 29))
LAZY = running(SLICE, pod="lazy", namespace="team-b", activity=idle_since(SLICE, 190))
BUSY = running(SLICE | {"kubeletID": "GPU-1::1"}, pod="busy")
WOKEN = running({"id": "GPU-2"}, pod="woken", activity=[{"device": "GPU-2", "idleSeconds": 50 * HOUR}])
ENDED = held({"id": "GPU-3"}, pod="ended", end=9, activity=idle_since({"id": "GPU-3"}, 2))


def inventory(*holds, node="node-1", measuring=(MEASURES_ALL,), **fields):
    status = {"assignments": [hold.to_json() for hold in holds], "measuring": list(measuring), **fields}
    return {"kind": "DeviceInventory", "metadata": {"name": node}, "status": status}


FLEET = [inventory(LAZY, BUSY, NOTEBOOK, WOKEN, ENDED), lease(NOW)]


def answer(*inventories, client=None, **fields):
    client = client or MemoryClient()
    for stored in inventories:
        client.put(kinds.INVENTORIES, stored)
    return asyncio.run(Idle(now=hour(NOW), **fields).answer(Reader(client)))


@pytest.fixture
def prices(tmp_path):
    def write(*entries):
        path = tmp_path / "prices.yaml"
        path.write_text(json.dumps({"currency": "USD", "prices": entries}))
        return "--prices", str(path)

    return write


def test_idle_holders_are_listed_longest_first_with_their_cost_and_a_total(prices):
    flags = prices({"select": "model=H100", "perHour": "2.49"}, {"perHour": "0.70"})
    done = ask("idle", *flags, objects=FLEET)
    assert [" ".join(line.split()) for line in done.stdout.splitlines()] == [
        "NAMESPACE POD OWNER NODE DEVICE MODEL IDLE SHARE COST CURRENCY",
        "team-a notebook StatefulSet/jupyter node-1 GPU-0 H100 7d3h <none> 425.79 USD",
        "team-b lazy <none> node-1 GPU-1 L4 10h0m 0.25 1.75 USD",
        "TOTAL 427.54 USD",
    ]
    assert f"Idle time counts until {format_time(hour(NOW))}" in done.stderr
    assert "warning" not in done.stderr


def test_a_missing_price_is_never_zero(prices):
    flags = prices({"select": "model=H100", "perHour": "2.49"})
    costs = [(row.get("cost"), row.get("incomplete")) for row in rows("idle", *flags, objects=FLEET)]
    assert costs == [("425.79", None), (None, ["Unpriced"])]
    done = ask("idle", *flags, objects=FLEET)
    assert done.stdout.splitlines()[-1].split() == ["TOTAL", "Unpriced", "USD"]
    assert "warning: No price matches L4" in done.stderr
    _, lazy = csv.DictReader(io.StringIO(ask("idle", *flags, "-o", "csv", objects=FLEET).stdout))
    assert (lazy["COST"], lazy["IDLE_SECONDS"], lazy["INCOMPLETE"]) == ("", "36000", "Unpriced")


@pytest.mark.parametrize(
    ("flags", "pods"),
    [
        ("-A", "notebook lazy"),
        ("-n team-b", "lazy"),
        ("--model h1*", "notebook"),
        ("--owner sts/jupyter", "notebook"),
        ("--for 10h", "notebook lazy"),
        ("--for 10h1s", "notebook"),
        ("--node node-2", ""),
    ],
)
def test_each_flag_narrows_the_list(flags, pods):
    listed = rows("idle", *flags.split(), objects=[*FLEET, inventory(node="node-2")])
    assert [row["pod"] for row in listed] == pods.split()


@pytest.mark.parametrize(
    ("flags", "objects", "status", "message"),
    [
        ("--for soon", FLEET, 2, '--for: "soon" is not a duration'),
        ("--node node1", FLEET, 1, 'no node matches "node1"; these exist: node-1'),
        ("", [history("node-1", [ENDED])], 2, "has no DeviceInventory"),
    ],
)
def test_a_mistake_is_not_answered_with_an_empty_list(flags, objects, status, message):
    done = ask("idle", *flags.split(), objects=objects)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr


def test_the_cost_is_that_of_usage_also_where_a_deleted_pod_shared_the_claim(prices):
    notebook = NOTEBOOK.replace(claim="shared")
    past = history("node-1", [held(H100, pod="deleted", claim="shared", end=100)])
    objects, flags = [inventory(notebook), past, lease(NOW)], prices({"perHour": "2"})
    (billed,) = rows("usage", "--pod", "notebook", "--since", format_time(hour(29)), *flags, objects=objects)
    (idle,) = rows("idle", *flags, objects=objects)
    assert (idle["cost"], billed["cost"], billed["idleHours"]) == ("271.00", "271.00", 135.5)

    client = MemoryClient()
    client.put(kinds.HISTORIES, past)
    (holder,) = answer(inventory(notebook), client=client, split_by=()).rows
    assert [part.ticks / TICKS_PER_HOUR for part in holder.parts] == [135.5]


def test_one_unused_card_of_two_is_listed_alone():
    (row,) = answer(inventory(running(H100, SLICE, activity=idle_since(H100, 150)))).rows
    assert (row.device, row.idle_seconds) == ("GPU-0", 50 * HOUR)


@pytest.mark.parametrize(("counted_hours", "idle_hours"), [(60, 110), (10, 110), (4, 104)])
def test_only_the_measured_time_of_the_present_idle_period_counts(counted_hours, idle_hours):
    activity = idle_since(H100, 90, countedUntil=hour(100), idleSeconds=counted_hours * HOUR)
    (row,) = answer(inventory(running(H100, activity=activity))).rows
    assert (row.idle_since, row.idle_seconds) == (hour(90), idle_hours * HOUR)


def test_idle_time_stops_when_the_agent_falls_silent():
    ready = {"type": "Ready", "status": "False", "reason": "AgentSilent", "lastTransitionTime": format_time(hour(39))}
    found = answer(inventory(NOTEBOOK, conditions=[ready]), inventory(LAZY, node="node-2"))
    assert [(row.idle_seconds, row.incomplete) for row in found.rows] == [(10 * HOUR, ["NotReady"]), (10 * HOUR, [])]
    assert [(gap.reason, gap.node) for gap in found.gaps] == [("NotReady", "node-1")]


@pytest.mark.parametrize(
    ("measuring", "cause"),
    [
        ([], "its agent does not report that it measures them"),
        ([{"resources": [GPU], "message": "inspection is off"}], "activity is not measured (inspection is off)"),
        ([MEASURES_ALL | {"failed": True, "message": "NVML hangs"}], "the last reading failed (NVML hangs)"),
        ([MEASURES_ALL | {"measured": ["Activity"]}], "does not tell which of the pods that share a device work"),
    ],
)
def test_an_empty_list_says_where_activity_is_not_measured(measuring, cause):
    blind = inventory(BUSY, measuring=measuring)
    (gap,) = answer(blind, inventory(ENDED, node="node-2", measuring=measuring)).gaps
    assert (gap.reason, gap.node) == ("NotMeasured", "node-1")
    assert cause in gap.message
    assert not answer(blind, wanted=Filter(namespace="team-b")).gaps


def test_a_tenant_gets_its_own_namespace_from_its_bindings():
    client = MemoryClient()
    client.fail("list", kinds.INVENTORIES, ForbiddenError("no"))
    for namespace in (client.namespace, "other"):
        status = {"phase": "Bound", "boundAt": hour(0), "activity": idle_since(H100, 29)}
        status["devices"] = [H100 | {"kubeletID": "GPU-0", "resource": GPU}]
        spec = {"podName": "notebook", "podUID": namespace, "nodeName": "node-1"}
        metadata = {"name": "notebook", "namespace": namespace}
        client.put(kinds.BINDINGS, {"metadata": metadata, "spec": spec, "status": status})
    (row,) = answer(client=client).rows
    assert (row.namespace, row.idle_seconds, row.incomplete) == (client.namespace, 171 * HOUR, ["Forbidden"])


@pytest.mark.parametrize(("seconds", "text"), [(0, "0m0s"), (3599, "59m59s"), (3600, "1h0m"), (90_059, "1d1h")])
def test_a_duration_is_shown_in_its_two_largest_units(seconds, text):
    assert format_duration(seconds) == text
