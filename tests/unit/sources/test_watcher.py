import asyncio
import contextlib
import fcntl
import os
import shutil
import signal
import tempfile
import threading
from pathlib import Path

import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from devledger.api.merge import merge
from devledger.api.spec import InventorySpec
from devledger.devices.survey import Survey
from devledger.sources import deadline, readers
from devledger.sources.builtin import create_sources
from devledger.sources.memo import Memo, list_affected_lookups
from devledger.sources.nvidia.source import Nvidia
from devledger.sources.surveyor import Surveyor
from tests.support.machine import Machine, ids
from tests.support.nvml import HANG
from tests.support.pci import MI210


def serving(glob, **fields):
    return {"resources": [{"name": "a.io/card", "groups": [{"paths": [{"path": glob}]}], **fields}]}


def effective(spec):
    return merge(InventorySpec.model_validate(spec))


SPECS = [
    effective(yaml.safe_load(text))
    for text in (
        """resources:
        - {name: a.io/one, groups: [{paths: [{path: /dev/a*}], id: "A-{number}", controlPaths: [/dev/ctl]}]}
        - {name: a.io/two, groups: [{paths: [{path: /dev/*/*}]}, {usb: [{vendor: "10c4", product: "ea60"}]}]}""",
        """resources:
        - {name: a.io/two, groups: [{paths: [{path: /dev/a*}, {path: /dev/d/*, limit: 2}]}]}
        - {name: a.io/one, groups: [{paths: [{path: /dev/tty*}]}, {paths: [{path: "/dev/d/?"}]}]}""",
        """resources:
        - {name: a.io/one, groups: [{paths: [{path: /dev/a*}], idFrom: "/sys/{name}"}, {paths: [{path: /dev/a1}]}]}
        - {name: a.io/usb, groups: [{usb: [{vendor: "10c4", product: "ea60"}], bundle: true}]}""",
    )
]
paths = st.sampled_from(["/dev/a1", "/dev/a01", "/dev/a2", "/dev/ctl", "/dev/d/x", "/dev/d/串", "/dev/d/模"])
steps = st.one_of(
    st.tuples(st.just("touch"), paths),
    st.tuples(st.just("remove"), paths | st.just("/dev/d")),
    st.tuples(st.just("link"), paths, paths | st.just("/dev/ttyUSB1")),
    st.tuples(st.just("chmod"), paths),
    st.tuples(st.just("plug"), st.sampled_from("12"), st.sampled_from([None, "A", "B"])),
    st.tuples(st.just("edit"), st.sampled_from(range(len(SPECS)))),
    st.tuples(st.just("sysfs"), st.sampled_from(["a1", "a2"]), st.sampled_from("XY")),
)


def entries(machine):
    every = machine.at("/dev").rglob("*")
    return {(str(path), path.lstat().st_mode, path.is_symlink() and os.readlink(path)) for path in every}


def act(machine, action, subject, value=None):
    if action == "plug" and machine.at(f"/dev/ttyUSB{subject}").exists():
        machine.unplug(f"1-{subject}")
    elif action == "plug":
        machine.plug(f"1-{subject}", serial=value, interfaces=[[f"ttyUSB{subject}"]])
    elif action == "sysfs":
        machine.at(f"/sys/{subject}").write_text(value)
    elif action == "chmod" and not (file := machine.at(subject)).is_symlink() and file.exists():
        file.chmod(0o600)
    elif action in ("touch", "link", "remove"):
        file = machine.at(subject)
        shutil.rmtree(file) if file.is_dir() else file.unlink(missing_ok=True)
        if action != "remove":
            file.touch() if action == "touch" else file.symlink_to(value)


@settings(derandomize=True, database=None, deadline=None, max_examples=60, phases=[Phase.generate])
@given(st.lists(st.tuples(steps, st.booleans()), min_size=8, max_size=25))
def test_survey_that_reads_only_what_has_changed_equals_one_that_reads_everything(history):
    with tempfile.TemporaryDirectory() as root:
        machine, spec = Machine(Path(root)), SPECS[0]
        surveyor = Surveyor(machine.host, create_sources(), Survey())
        last = surveyor.survey(spec, {})
        for step, drop_unused in history:
            before = entries(machine)
            act(machine, *step)
            moved = {path for path, *_ in before ^ entries(machine)}
            if step[0] in ("touch", "link"):
                moved.add(str(machine.at(step[1])))
            # As inotify: it tells only of watched directories, and never of sysfs.
            told = {
                each
                for path in moved
                if os.path.dirname(path) in surveyor.directories_to_watch
                for each in list_affected_lookups(path)
            }
            spec = SPECS[step[1]] if step[0] == "edit" else spec
            changed = surveyor.scan.find_outdated() if step[0] == "sysfs" else told
            seen = surveyor.survey(spec, {}, changed, drop_unused=drop_unused)
            assert seen == Surveyor(machine.host, create_sources(), last).survey(spec, {})
            assert (seen is last) == (seen == last)
            assert all(any(new is old for old in last.devices) for new in seen.devices if new in last.devices)
            assert all(any(new is old for old in last.resources) for new in seen.resources if new in last.resources)
            last = seen


def test_new_file_among_a_thousand_is_the_only_device_that_is_looked_at(machine, monkeypatch):
    machine.touch(*(f"/dev/sim{number}" for number in range(1000)))
    surveyor, spec = Surveyor(machine.host, create_sources(), Survey()), effective(serving("/dev/sim*"))
    surveyor.survey(spec, {})
    machine.touch("/dev/sim-new")
    looked, lstat = [], os.lstat
    with monkeypatch.context() as patch:
        patch.setattr(os, "lstat", lambda path: looked.append(os.path.basename(path)) or lstat(path))
        seen = surveyor.survey(spec, {}, list_affected_lookups(str(machine.at("/dev/sim-new"))))
    assert (len(seen.devices), [name for name in looked if name.startswith("sim")]) == (1001, ["sim-new"])


async def test_devices_are_followed_into_directories_that_come_and_are_replaced(machine, watching):
    async with watching(serving("/dev/serial/by-id/*")) as watcher:
        machine.touch("/dev/tts/0", "/dev/next/by-id/b")
        machine.link("/dev/serial/by-id/a", "/dev/tts/0")
        await watcher.until(lambda seen: ids(seen) == ["serial-by-id-a"])
        machine.at("/dev/tts/0").unlink()
        await watcher.until(lambda seen: not seen.devices)
        machine.at("/dev/serial").rename(machine.at("/dev/old"))
        machine.at("/dev/next").rename(machine.at("/dev/serial"))
        await watcher.until(lambda seen: ids(seen) == ["serial-by-id-b"])
        settled = watcher.scan_count + 2
        watcher.rescan()
        await watcher.until(lambda _: watcher.scan_count >= settled)
        machine.touch("/dev/serial/by-id/c")
        await watcher.until(lambda seen: len(seen.devices) == 2)


async def test_change_that_nothing_announces_is_found_within_the_period(machine, watching):
    machine.touch("/dev/sim1")
    machine.at("/sys/id").write_text("old")
    spec = serving("/dev/sim*") | {"fingerprintPeriod": "1s"}
    spec["resources"][0]["groups"][0]["idFrom"] = "/sys/id"
    async with watching(spec) as watcher:
        await watcher.until(lambda _: watcher.scan_count >= 2)
        machine.at("/sys/id").write_text("new")
        await watcher.until(lambda seen: ids(seen) == ["new"])


async def test_news_does_not_wait_for_the_check_of_everything(machine, watching, monkeypatch):
    checking, go_on = threading.Event(), threading.Event()

    def slow(_):
        checking.set()
        go_on.wait(30)
        return set()

    async with watching(serving("/dev/sim*")) as watcher:
        await watcher.until(lambda _: watcher.scan_count >= 2)
        monkeypatch.setattr(Memo, "find_outdated", slow)
        machine.touch("/dev/sim1")
        assert await asyncio.to_thread(checking.wait, 20)
        machine.touch("/dev/sim2")
        await watcher.until(lambda seen: ids(seen) == ["sim1", "sim2"])
        go_on.set()


async def test_equal_spec_changes_nothing_and_a_resource_that_has_left_is_still_followed(machine, watching):
    machine.touch("/dev/old/1")
    async with watching(serving("/dev/old/*")) as watcher:
        first = watcher.survey
        for spec, same in (effective(serving("/dev/old/*")), True), (effective({}), False):
            watcher.configure(spec)
            assert (await watcher.until(lambda _, spec=spec: watcher.spec is spec) is first) == same
        assert watcher.get_resource_devices(first.resources[0], first.devices)[0] is first.devices[0]
        machine.at("/dev/old/1").unlink()
        await watcher.until(lambda _: not watcher.get_resource_devices(first.resources[0], first.devices))


@pytest.mark.parametrize("trouble", ["hangs", "raises"])
async def test_source_that_gives_no_reading_costs_no_other(machine, nvml, watching, monkeypatch, trouble):
    machine.touch("/dev/sim1")
    nvml.change_driver(init=HANG)
    monkeypatch.setattr(readers, "_FIRST_READING_SECONDS", 0.2)
    if trouble == "raises":
        monkeypatch.setattr(Nvidia, "read", lambda *_: {}["count"])
    async with watching(serving("/dev/sim*")) as watcher:
        states = {source.name: source.state for source in watcher.survey.sources}
        assert ids(watcher.survey) == ["sim1"]
        assert {name: it for name, it in states.items() if it != "Absent"} == {"paths": "Ready", "nvml": "Failed"}


@contextlib.contextmanager
def hanging(file):
    """Makes every attempt to open the file block in the kernel, by holding a lease on it."""
    with open(file, "r+") as holder:
        fcntl.fcntl(holder, fcntl.F_SETSIG, signal.SIGURG)  # Unlike the default signal, this one is ignored.
        fcntl.fcntl(holder, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield


def list_failures(survey):
    return {source.name: source.message for source in survey.sources if source.state == "Failed"}


@pytest.fixture
def card_and_files(machine, bus, monkeypatch):
    monkeypatch.setattr(deadline, "READ_SECONDS", 0.5)
    bus.add("0000:63:00.0", MI210, nodes=["renderD128"], unique_id="1901", product_name="AMD Instinct MI210")
    machine.touch("/dev/sim1")
    spec = serving("/dev/sim*")
    spec["resources"].append({"name": "amd.com/gpu", "groups": [{"drm": {}}]})
    return spec


@pytest.mark.parametrize("attribute", ["unique_id", "product_name"])
async def test_sysfs_read_that_hangs_fails_only_its_source_until_it_returns(
    machine, watching, card_and_files, attribute
):
    path = f"/sys/devices/pci0000:00/0000:00:01.0/0000:63:00.0/{attribute}"
    async with watching(card_and_files) as watcher:
        await watcher.until(lambda _: watcher.scan_count >= 2)
        card = watcher.survey.devices[-1].row
        with hanging(machine.at(path)):
            watcher.rescan()
            await watcher.until(list_failures)
            for number in (2, 3):
                machine.touch(f"/dev/sim{number}")
                watcher.rescan()
                seen = await watcher.until(lambda seen, number=number: f"sim{number}" in ids(seen))
            assert list_failures(seen) == {"drm": f"cannot read {path}: No answer within 0.5s"}
            assert seen.devices[-1].row == card.replace(stale=True)
        machine.touch("/dev/sim4")  # The check that follows any event finds that the read has returned.
        seen = await watcher.until(lambda seen: not list_failures(seen))
        assert seen.devices[-1].row == card


def test_read_that_hangs_from_the_start_costs_one_thread_however_often_it_is_tried(machine, card_and_files):
    threads_before = set(threading.enumerate())
    with hanging(machine.at("/sys/bus/pci/devices/0000:63:00.0/unique_id")):
        for _ in range(3):
            seen = machine.apply(card_and_files)
            assert machine.surveyor.scan.find_outdated() == set()
        assert (ids(seen), list(list_failures(seen))) == (["sim1"], ["drm"])
        assert len(set(threading.enumerate()) - threads_before) == 1


@pytest.mark.parametrize(
    ("groups", "new", "at_once"),
    [
        ([{"paths": [{"path": "/dev/sim*"}]}], "/dev/sim7", True),
        ([{"paths": [{"path": "/dev/sim*"}]}], "/dev/other", False),
        ([{"paths": [{"path": "/dev/sim*"}], "id": "SIM-{number}"}], "/dev/sim01", False),
        ([{"paths": [{"path": "/dev/sim*"}]}], "/dev/sim-link", False),
        ([{"paths": [{"path": "/dev/sim*"}]}], "/dev/sim串", False),
        ([{"paths": [{"path": "/dev/sim*"}, {"path": "/dev/ctl*"}]}], "/dev/sim0", False),
    ],
    ids=["a plain one", "no match", "an ID that is taken", "a link to a known one", "a look-alike", "paired globs"],
)
def test_only_a_plainly_new_device_is_added_without_a_scan_and_the_scan_agrees(machine, groups, new, at_once):
    machine.touch("/dev/sim1", "/dev/ctl1")
    spec = effective({"resources": [{"name": "example.com/card", "groups": groups}]})
    surveyor = Surveyor(machine.host, create_sources(), Survey())
    before = surveyor.survey(spec, {})
    machine.link(new, "sim1") if "link" in new else machine.touch(new)
    assert surveyor.try_add_new_files([new]) == at_once
    extended = surveyor.last_survey
    scanned = surveyor.survey(spec, {}, list_affected_lookups(str(machine.at(new))))
    assert scanned == Surveyor(machine.host, create_sources(), before).survey(spec, {})
    assert extended is (scanned if at_once else before)
