"""Parsing the kernel log. The lines are those of the drivers' sources and of public bug reports."""

import os
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devledger.devices.logged_errors import Place
from devledger.devices.processes import Cgroup
from devledger.sources.kernel_log import file
from devledger.sources.kernel_log.collector import Clocks, Collector
from devledger.sources.kernel_log.file import LogFile
from devledger.sources.kernel_log.patterns import interpret
from devledger.sources.kernel_log.records import parse_record

XID = "NVRM: Xid (PCI:0000:3b:00): "
AMD = "amdgpu 0000:03:00.0: amdgpu: "
AER = "nvidia 0000:3b:00.0: "
GPU = Place(pci_address="0000:3b:00.0")
BOOTED_AT = 1_800_000_000
UNTIL_RESET, UNTIL_QUIET = ("Hardware", "UntilReset"), ("Hardware", "UntilQuiet")
APPLICATION, UNKNOWN = ("Application", "None"), ("Unknown", "None")


def record(text, *, priority=3, sequence=0, seconds=1, device=None):
    properties = f"\n SUBSYSTEM=any\n DEVICE={device}" if device else ""
    return f"{priority},{sequence},{int(seconds * 1e6)},-;{text}{properties}".encode()


def meaning_of(text, **fields):
    return interpret(parse_record(record(text, **fields)))


def class_of(text, **fields):
    line = meaning_of(text, **fields)
    return line and (line.kind.cause, line.kind.effect)


def clocks(seconds):
    return Clocks(BOOTED_AT + seconds, seconds)


def new_collector(cursor=None, boot_id="boot", find_cgroup=lambda pid: None):
    return Collector(cursor, boot_id, clocks(0), find_cgroup)


def summarize(collector):
    """Returns the code, the seconds since the boot and the count of each waiting error."""
    entries = collector.take_entries(clocks(0))
    return [(entry.kind.code, entry.time.timestamp() - BOOTED_AT, entry.repeats) for entry in entries]


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ((46, 48, 62, 64, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158), UNTIL_RESET),
        ((74, 79), UNTIL_QUIET),
        ((94,), ("Hardware", "None")),
        ((13, 31, 43), APPLICATION),
        ((8, 45, 63, 68, 92, 109, 157, 500), UNKNOWN),
        ((106, 154, 162, 163, 164, 165), None),
    ],
)
def test_an_xid_has_the_class_of_its_number(numbers, expected):
    assert {class_of(f"{XID}{number}, pid=1, name=python, details") for number in numbers} == {expected}


@pytest.mark.parametrize(
    ("details", "expected"),
    [
        ("RLW_RXPIPE Nonfatal XC0 i0 Link 13 (0x0409a0c2)", UNKNOWN),
        ("NETIR_LINK_EVT Fatal XC0 i0 Link 00 (0x025001c6)", UNTIL_QUIET),
        ("pid=7, name=x Fatal XC0, RLW_RXPIPE Nonfatal XC0 i0 Link 13", UNKNOWN),
        ("pid=7, name=Nonfatal, NETIR Fatal XC0 i0 Link 13", UNTIL_QUIET),
    ],
)
def test_the_driver_and_not_a_process_s_name_says_whether_an_nvlink_error_is_fatal(details, expected):
    assert {class_of(f"{XID}{number}, {details}") for number in range(144, 151)} == {expected}


@pytest.mark.parametrize(
    ("text", "code", "place", "pid"),
    [
        (f"{XID}31, pid=4242, name=ray::Worker, Ch 00000008", "Xid 31", GPU, 4242),
        (f"{XID}79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.", "Xid 79", GPU, None),
        ("NVRM: Xid (0000:3B:00): 13, Channel 00000001, name=a, pid=9", "Xid 13", GPU, None),
        ("NVRM: Xid (PCI:0019:01:00): 74, NVLink", "Xid 74", Place(pci_address="0019:01:00.0"), None),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 94, pid=7194, Contained", "Xid 94", GPU._replace(gpu_instance=5), 7194),
        ("NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.", "Xid 79", GPU, None),
        (
            r"NVRM: The NVIDIA GPU 0000:3b:00.0\x0aNVRM: (PCI ID: 10de:26b5) installed in this system has"
            r"\x0aNVRM: fallen off the bus and is not responding to commands.",
            "Xid 79",
            GPU,
            None,
        ),
    ],
)
def test_each_form_of_xid_gives_its_gpu_and_process(text, code, place, pid):
    line = meaning_of(text, priority=4)
    assert (line.kind.code, line.place, line.pid) == (code, place, pid)


@pytest.mark.parametrize(
    ("text", "level", "expected"),
    [
        (f"{AER}PCIe Bus Error: severity=Uncorrected (Fatal), type=Inaccessible", 3, UNTIL_QUIET),
        (f"{AER}AER: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Inaccessible", 3, UNTIL_QUIET),
        (f"{AER}PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=Transaction Layer", 3, UNKNOWN),
        (f"{AER}PCIe Bus Error: severity=Corrected, type=Physical Layer", 3, None),
        (f"{AER}  device [10de:2330] error status/mask=00000001/0000a000", 3, None),
        (f"{AMD}2 uncorrectable hardware errors detected in umc block", 6, UNTIL_QUIET),
        (f"{AMD}{{1}}socket: 0, die: 0, 1 new uncorrectable hardware errors detected in gfx block", 6, UNTIL_QUIET),
        (f"{AMD}0 uncorrectable hardware errors detected in umc block", 6, None),
        (f"{AMD}1 correctable hardware errors detected in umc block", 6, None),
        (f"{AMD}[gfxhub0] no-retry page fault (src_id:0 ring:173, for process clinfo pid 1382)", 3, APPLICATION),
        (f"{AMD}Process a: uncorrectable hardware error pid 1382", 3, UNKNOWN),
        ("usb 1-2: device descriptor read/64, error -71", 3, UNKNOWN),
        ("usb 1-2: reset high-speed USB device number 4", 4, None),
    ],
)
def test_only_a_known_hardware_error_of_another_driver_makes_a_device_unhealthy(text, level, expected):
    assert class_of(text, priority=level, device="+pci:0000:3b:00.0") == expected


@pytest.mark.parametrize(
    ("device", "place"),
    [
        ("+pci:0000:3b:00.0", GPU),
        ("c226:128", Place(number="226:128")),
        ("b259:0", Place(number="259:0", is_block=True)),
        ("+usb:1-2.4:1.0", Place(usb_port="1-2.4")),
        ("c189:5", Place(usb_port="1-2")),
        ("+usb-serial:ttyUSB0", Place(name="ttyUSB0")),
    ],
)
def test_the_kernel_s_name_for_a_device_becomes_a_place(device, place):
    assert meaning_of("usb 1-2: failed", device=device).place == place


@pytest.mark.parametrize(
    "forged",
    [
        *(record(f"{XID}48, double bit error", priority=priority) for priority in (8, 11, 12, 131)),
        record("sim sim0: failed", priority=11, device="c120:1"),
        record(f"audit: comm={XID}48, x"),
        record(rf"overlayfs: bad option a\x0a3,1,1,-;{XID}48, x"),
        record(r"overlayfs: bad option a\x0a DEVICE=c120:1"),
    ],
)
def test_what_a_process_can_put_into_the_log_is_no_error(forged):
    assert interpret(parse_record(forged)) is None


_PIECES = (
    *(XID, AMD, AER, "NVRM: ", "NVRM: GPU at PCI:0000:3b:00: GPU-", "NVRM: loading NVIDIA UNIX", "fallen off the bus"),
    *("48", "145", "9" * 30, ", pid=", " GPU-I:", "Nonfatal", "\n", "\n DEVICE=", "+pci:", "+usb:", "c1:", ",", ";"),
)
_TEXTS = st.lists(st.sampled_from(_PIECES) | st.text(max_size=4), max_size=8).map("".join)
_NUMBERS = st.integers(0, 10**20)
_RECORDS = st.builds("{},{},{},-;{}".format, st.integers(0, 20), _NUMBERS, _NUMBERS, _TEXTS).map(str.encode)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(_RECORDS | st.binary(max_size=40), max_size=8))
def test_no_input_breaks_the_parser_or_gives_an_impossible_error(records):
    collector = new_collector()
    collector.add(records, clocks(100))
    errors = [entry for entry in collector.take_entries(clocks(100)) if entry]
    from_kernel = [raw for raw in records if raw[:2] in {b"%d," % level for level in range(8)}]
    assert sum(error.repeats for error in errors) <= len(from_kernel)
    for error in errors:
        assert BOOTED_AT <= error.time.timestamp() <= error.last_time.timestamp() <= BOOTED_AT + 100
    assert (collector.cursor.sequence or 0) < 2**63  # The state file's encoder takes no larger number.


@pytest.mark.parametrize("read_bytes", range(60, 130, 7))
def test_a_record_keeps_its_properties_wherever_a_read_of_a_file_ends(tmp_path, monkeypatch, read_bytes):
    monkeypatch.setattr(file, "_READ_BYTES", read_bytes)
    records = [record("x" * (number % 5), sequence=number, device="c1:2") for number in range(100)]
    (tmp_path / "log").write_bytes(b"\n".join(records) + b"\n")
    log = LogFile(tmp_path / "log")
    read = []
    while (batch := log.read_records()) is not None:
        read += batch
    log.close()
    assert read == records


def test_reading_goes_on_after_the_kernel_has_overwritten_records(tmp_path, monkeypatch):
    def overrun(descriptor, size):
        raise BrokenPipeError

    (tmp_path / "log").write_bytes(record("later") + b"\n")
    log = LogFile(tmp_path / "log")
    with monkeypatch.context() as patch:
        patch.setattr(os, "read", overrun)
        assert log.read_records() == []
    assert log.read_records() == [record("later")]
    log.close()


def test_a_cursor_skips_what_was_read_but_only_in_the_same_boot():
    records = [record(f"{XID}{number}, x", sequence=sequence) for sequence, number in enumerate((13, 31))]
    first = new_collector()
    first.add(records[:1], clocks(5))
    for boot_id, expected in (("boot", ["Xid 31"]), ("next boot", ["Xid 13", "Xid 31"])):
        restarted = new_collector(first.cursor, boot_id)
        restarted.add(records, clocks(9))
        assert [code for code, _, _ in summarize(restarted)] == expected


def test_the_log_is_complete_only_since_the_last_jump_in_its_numbers():
    collector = new_collector()
    collector.add([record("a", sequence=0), record("b", sequence=1)], clocks(50))
    assert collector.cursor.complete_since == datetime.fromtimestamp(BOOTED_AT, UTC)
    collector.add([record("c", sequence=7, seconds=40.5)], clocks(50))
    assert collector.cursor.complete_since == datetime.fromtimestamp(BOOTED_AT + 41, UTC)


@pytest.mark.parametrize("drift", [-300, 300])
def test_errors_get_true_times_although_the_log_s_clock_has_drifted(drift):
    collector = new_collector()
    collector.mark_drained(1000)
    collector.add([record(f"{XID}13, x", seconds=1000.2 - drift)], clocks(1000.4))
    restarted = new_collector(collector.cursor)
    restarted.add([record(f"{XID}31, x", sequence=1, seconds=1500.5 - drift)], clocks(2000))
    assert summarize(collector) + summarize(restarted) == [("Xid 13", 1000, 1), ("Xid 31", 1500, 1)]


def test_a_gpu_that_falls_off_the_bus_in_two_lines_counts_once():
    collector = new_collector()
    lines = [f"{XID}79, GPU has fallen off the bus.", "NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus."]
    collector.add([record(line, sequence=sequence) for sequence, line in enumerate(lines)], clocks(5))
    assert summarize(collector) == [("Xid 79", 1, 1)]


def test_a_storm_of_distinct_errors_is_bounded_and_hides_no_hardware_error():
    looked_up = []
    collector = new_collector(find_cgroup=looked_up.append)
    texts = [f"{XID}{number}, pid={number}" for number in range(1000, 4000)] + [f"{XID}48, x"]
    collector.add([record(text, sequence=sequence) for sequence, text in enumerate(texts)], clocks(2))
    errors = summarize(collector)
    assert (len(errors), errors[-1][0], len(looked_up)) == (2001, "Xid 48", 64)
    assert collector.cursor.complete_since.timestamp() == BOOTED_AT + 2


def test_the_process_of_an_old_error_is_not_looked_up():
    collector = new_collector(find_cgroup=lambda pid: Cgroup("whoever has that ID now"))
    collector.add([record(f"{XID}31, pid=7, name=python")], clocks(60))
    assert [error.cgroup for error in collector.take_entries(clocks(60))] == [None]
