"""Forecasts from an inventory alone, held against what the agent's surveyor then finds on the host itself."""

import itertools

import pytest
import yaml

from devledger.api.merge import EffectiveSpec
from devledger.api.status import Assignment, HeldDevice, InventoryStatus, ResourceStatus, Source
from devledger.devices.overview import apply_ignore
from devledger.devices.survey import Reading, Survey
from devledger.ledger.configuration import configure
from devledger.queries.plan.forecast import forecast_node
from devledger.sources.nvidia.rows import GpuAnswers, MigAnswers, describe_gpu
from devledger.sources.source import makes_resource_unusable
from tests.support import pci
from tests.support.machine import RESOURCE

SIMS = 'paths: [{path: "/dev/sim[0-3]"}]'
STICKS = 'usb: [{vendor: "10c4", product: ea60}]'
MODEM = 'vendor: "2c7c", product: "0125"'
SONOFF = 'udev: [{subsystem: tty, properties: {ID_MODEL: "Sonoff*"}}]'
GROUPS = {
    "paths": [
        SIMS,
        f'{SIMS}, id: "SIM-{{number}}", model: Sim, count: 2',
        f"{SIMS}, id: SIM",
        f'{SIMS}, id: "{{serial}}"',
        f'{SIMS}, idFrom: "/sys/class/sim/{{name}}/uuid"',
        'paths: [{path: "/dev/sim[01]"}], idFrom: "/sys/class/sim/{name}/uuid"',
        'paths: [{path: "/dev/sim*"}]',
        'paths: [{path: "/dev/smi*"}]',
        'paths: [{path: "/dev/sim[0-3"}]',
        'paths: [{path: "/dev/sim[0-3]"}, {path: "/dev/aux*"}]',
        "paths: [{path: /var/card}]",
    ],
    "usb": [
        STICKS,
        f'{STICKS}, id: "stick-{{port}}", model: Zigbee',
        f"{STICKS}, id: zigbee",
        f"{STICKS}, bundle: true",
        'usb: [{vendor: "10c4", product: ea60, serial: A}]',
        f'usb: [{{vendor: "10c4", product: ea60}}, {{{MODEM}}}], id: "at-{{port}}"',
        f'usb: [{{{MODEM}}}], id: "at-{{port}}"',
        f"usb: [{{{MODEM}, interface: 1}}]",
        'paths: [{path: "/dev/ttyUSB*"}]',
        'paths: [{path: "/dev/ttyUSB[01]"}], id: "{serial}"',
    ],
    "pci": [
        'pci: [{vendor: "8086", device: "1520"}]',
        'pci: [{class: "02"}]',
        'pci: [{address: "20:10.0"}], id: "nic"',
        'pci: [{driver: "igb*"}], id: "nic"',
        "pci: [{driver: vfio-pci}]",
        "pci: [{driver: vfio-pci}], count: 2",
        'pci: [{device: "10f8"}]',
    ],
    "drm": [
        "drm: {}",
        "drm: {vendor: amd}",
        'drm: {models: ["*MI300*"]}, id: "{name}", model: Big',
        "drm: {vendor: intel}, count: 4",
        "drm: {vendor: amd}, id: amd",
    ],
    "udev": [
        SONOFF,
        f'{SONOFF}, id: "{{udev.ID_PATH}}"',
        f'{SONOFF}, id: "{{udev.ID_PATH}}", count: 2',
        f"{SONOFF}, id: zigbee",
        "udev: [{subsystem: tty}]",
        'udev: [{subsystem: tty, properties: {ID_MODEL: "Sonoff*"}}, {subsystem: tty, properties: {ID_MODEL: Modem}}]',
        "udev: [{subsystem: tty, properties: {ID_MODEL: Modem}}]",
    ],
    "nvml": [
        "nvml: {}",
        "nvml: {}, count: 4",
        'nvml: {models: ["*H100*"]}',
        'nvml: {models: ["*H100*"]}, model: Big',
        'nvml: {models: ["*H10"]}',
        'nvml: {migProfiles: ["1g.*"]}',
    ],
}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    bus = pci.Bus(tmp_path_factory.mktemp("host"))
    machine = bus.machine
    machine.touch(*(f"/dev/sim{n}" for n in range(6)), "/dev/aux0", "/dev/aux1", "/var/card")
    for number in range(6):
        bus.write(f"/sys/class/sim/sim{number}/uuid", f"u{number}")
    machine.plug("1-1", serial="A")
    machine.plug("1-2", serial="B", interfaces=[["ttyUSB1"]])
    machine.plug("1-3", "2c7c", "0125", interfaces=[["ttyUSB2"], ["ttyUSB3"]])
    bus.add("0000:20:00.0", pci.I350, group=1)
    for number in range(2):
        bus.add(f"0000:20:10.{number}", pci.I350_VF, parent="0000:20:00.0", group=2 + number)
    bus.add("0000:3b:00.0", pci.T4 | pci.VFIO, group=7)
    bus.add("0000:3b:00.1", pci.AUDIO | pci.VFIO, group=7)
    bus.add("0000:00:02.0", pci.IRIS, nodes=("card0", "renderD140"))
    bus.add_mi300("0000:e5:00.0", "00000000000000a1", 0, partitions=2)
    for minor, model in enumerate(("Sonoff_A", "Sonoff_B", "Modem")):
        bus.add_class_device("tty", f"ttyAMA{minor}", 204, minor)
        bus.record(f"c204:{minor}", ID_MODEL=model, ID_PATH=f"soc-{minor}")
    migs = [MigAnswers(uuid="MIG-a", name="A100 MIG 1g.5gb"), MigAnswers(uuid="MIG-b", name="A100 MIG 3g.20gb")]
    gpus = [{"name": "H100"}, {"name": "H100"}, {"name": "A100", "mig_mode": 1, "mig_devices": migs}]
    machine.touch("/dev/nvidiactl", *(f"/dev/nvidia{n}" for n in range(3)))
    found = (
        describe_gpu(machine.host, f"GPU-{n}", GpuAnswers(index=n, minor=n, **it), "570") for n, it in enumerate(gpus)
    )
    machine.gpus = Reading(Source(name="nvml", state="Ready"), tuple(itertools.chain(*found)))
    return machine


def serving(group, name=RESOURCE, **fields):
    return {"resources": [{"name": name, "groups": [yaml.safe_load(f"{{{group}}}")], **fields}]}


def configured(spec):
    return configure(spec, None, {}, {}, EffectiveSpec())


def inventory(host, spec, held=()):
    host.last = Survey()
    seen = host.apply(spec)
    devices = [HeldDevice(id=each, kubelet_id=each) for each in held]
    pod = {"namespace": "team", "pod": "job", "pod_uid": "u", "container": "c", "started_at": "2026-01-01T00:00:00Z"}
    return InventoryStatus(
        fingerprint="f",
        sources=seen.sources,
        problems=seen.problems,
        resources=[
            ResourceStatus(name=it.name, served_by="Devledger" if it.serve else "Other") for it in seen.resources
        ],
        devices=apply_ignore([found.row for found in seen.devices], spec.get("ignore", ()))[0],
        detected=[found.row for found in seen.detected],
        assignments=[Assignment(**pod, resource=RESOURCE, devices=devices)],
    )


def foresee(status, today, edit):
    return forecast_node("lab-1", status, configured(today).spec, configured(edit), ())


def marks(row):
    return [row.id] if row.source == "nvml" else [row.port] if row.port else row.paths or [row.pci_bus_id]


@pytest.mark.parametrize("today", [group for groups in GROUPS.values() for group in groups])
def test_a_forecast_is_what_the_agent_then_finds_or_says_that_it_cannot_know(host, today):
    status, survey = inventory(host, serving(today)), host.last
    rows = {row.id: row for row in status.devices if row.resource == RESOURCE}
    for edit in next(groups for groups in GROUPS.values() if today in groups):
        effects, unknown = foresee(status, serving(today), serving(edit))
        host.last = survey
        truth = host.apply(serving(edit))
        after = {found.row.id: found.row for found in truth.devices if found.row.resource == RESOURCE}
        ids = {
            kind: {each.device for each in effects if each.outcome == kind} for kind in ("Lost", "Renamed", "Gained")
        }
        invalid, story = any(each.outcome == "Invalid" for each in effects), (edit, effects, unknown)
        if any(map(makes_resource_unusable, truth.problems)):
            assert invalid or unknown, story
            continue
        assert not invalid, story
        staying = {mark for row in after.values() for mark in marks(row)}
        gone = {row.id for row in rows.values() if staying.isdisjoint(marks(row))}
        assert {each.device for each in effects if each.outcome == "Lost" and not each.uncertain} <= gone, story
        assert gone <= ids["Lost"], story
        foreseen = (
            rows.keys() - ids["Lost"] - ids["Renamed"] | ids["Gained"] | {each.new_id for each in effects} - {None}
        )
        if "?" not in foreseen and not any(each.uncertain for each in effects) and "IOMMU" not in str(unknown):
            assert foreseen == after.keys() or (foreseen < after.keys() and unknown), story


CARDS = serving(f'{SIMS}, id: "SIM-{{number}}"')
FOUR = {"expect": [{"resource": RESOURCE, "count": 4}]}
ISLANDS = {"topology": {"islands": [[0, 1], [1, 2]]}}


@pytest.mark.parametrize(
    ("today", "edit", "expected"),
    [
        (CARDS, CARDS | {"fingerprintPeriod": "1m"}, []),
        (CARDS, CARDS | {"ignore": ["SIM-[03]"]}, ["Lost SIM-0 team/job!", "Lost SIM-3!"]),
        (CARDS | {"ignore": ["SIM-3"]}, CARDS, ["Gained SIM-3"]),
        (CARDS, {}, ["Lost SIM-0 team/job!", "Lost SIM-1!", "Lost SIM-2!", "Lost SIM-3!"]),
        (CARDS | FOUR, CARDS | FOUR | {"ignore": ["SIM-3"]}, ["ExpectFails!", "Lost SIM-3!"]),
        (CARDS, CARDS | {"expect": [{"resource": RESOURCE, "count": 5}]}, ["ExpectFails!"]),
        (FOUR, FOUR | {"nodeLabels": True}, ["ExpectFails"]),
        ({}, CARDS | FOUR, ["ExpectFails?"]),
        (
            CARDS | FOUR,
            serving('paths: [{path: "/dev/sim[0-2]"}], id: "SIM-{number}"') | FOUR,
            ["ExpectFails?!", "Lost SIM-3!"],
        ),
        (CARDS, serving(f'{SIMS}, id: "SIM-{{number}}"', **ISLANDS), ["Invalid!"]),
        (CARDS, serving(f"{SIMS}, id: SIM"), ["Invalid!"] * 3),
        ({}, serving('paths: [{path: "/dev/[sim"}]'), ["Invalid!"]),
        ({}, serving("paths: [{path: /etc/card}]"), ["Invalid!"]),
        (serving('paths: [{path: "/dev/[sim"}]'), serving('paths: [{path: "/dev/[sim"}]'), ["Invalid!"]),
        (serving("paths: [{path: /dev/sim0}]"), serving("paths: [{path: /dev/sim0}], id: a"), ["Renamed sim0 a"]),
        (serving(SONOFF), serving(f"{SONOFF}, count: 2"), ["Changed ttyAMA0", "Changed ttyAMA1"]),
        (
            serving("paths: [{path: /dev/sim0}], id: SIM-0"),
            serving("paths: [{path: /dev/sim0}], id: SIM-0", "example.com/other"),
            ["Lost SIM-0 team/job!", "Gained SIM-0"],
        ),
        (
            serving("paths: [{path: /dev/sim0}], id: SIM-0"),
            serving("paths: [{path: /dev/sim0}], id: SIM-0", serve=False),
            ["Lost SIM-0 team/job!"],
        ),
        (
            serving("paths: [{path: /dev/sim0}], id: SIM-0"),
            serving("paths: [{path: /dev/sim0}], idFrom: /sys/class/sim/sim0/uuid"),
            ["Renamed? SIM-0 ? team/job"],
        ),
        (serving(STICKS), serving('usb: [{vendor: "10c4", product: ea60, port: "1-2"}]'), ["Lost usb-10c4-ea60-A!"]),
        (serving('pci: [{device: "1520"}]'), serving('pci: [{address: "*.1"}]'), ["Lost pci-0000-20-10.0!"]),
        (serving("pci: [{driver: vfio-pci}]"), serving("pci: [{driver: vfio-pci}], count: 2"), ["Invalid!"]),
        ({}, serving("drm: {vendor: intel}"), ["Gained pci-0000-00-02.0"]),
        ({}, serving('nvml: {migProfiles: ["1g.*"]}'), ["Gained MIG-a"]),
        (
            serving("nvml: {}") | {"expect": [{"count": 3}]},
            serving("nvml: {models: [H100]}") | {"expect": [{"count": 3}]},
            ["Lost GPU-2!"],
        ),
    ],
)
def test_what_an_edit_does_and_whether_that_fails_the_plan(host, today, edit, expected):
    """`?` is uncertain, and `!` fails the plan."""
    effects, _ = foresee(inventory(host, today, held=["SIM-0"]), today, edit)
    words = ([it.outcome + "?" * it.uncertain, it.device, it.new_id, *it.holders] for it in effects)
    assert [" ".join(filter(None, its)) + "!" * it.blocks for it, its in zip(effects, words, strict=True)] == expected
