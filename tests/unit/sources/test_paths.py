import errno
import os
import shutil
import stat

import pytest
from hypothesis import given as for_any
from hypothesis import settings
from hypothesis import strategies as st

from devledger.api import limits
from devledger.devices import globs
from devledger.devices.ids import make_hashed_id, make_kubelet_ids
from devledger.sources.control import resolve_control_attachments
from tests.support.machine import given, ids

SIM = '{paths: [{path: /dev/sim*}], id: "SIM-{number}"}'


@pytest.mark.parametrize(
    ("glob", "matching", "others"),
    [
        ("tty*", ["tty", "ttyS0"], ["atty"]),
        ("*", [".hidden"], []),
        ("tty[^0]", ["tty1"], ["tty0", "tty"]),
        ("tty[!0]", ["tty!", "tty0"], ["tty1"]),
        ("sd[a-cx]?", ["sdb1", "sdx1"], ["sdd1", "sdb"]),
        (r"a\*", ["a*"], ["ab"]),
        (r"[\]\-]", ["]", "-"], ["\\"]),
        ("*a" * 30 + "b", ["a" * 30 + "b"], ["a" * 200]),
    ],
)
def test_globs_follow_the_rules_of_go(glob, matching, others):
    assert [name for name in matching + others if globs.compile_glob(glob).fullmatch(name)] == matching


@pytest.mark.parametrize("glob", ["[", "[]", "[^]", "[a-]", "[-a]", "a\\"])
def test_malformed_glob_is_an_invalid_spec(machine, glob):
    (problem,) = machine.serve(f"paths: [{{path: '/dev/{glob}'}}]").problems
    assert (problem.reason, problem.field) == ("InvalidSpec", "resources[0].groups[0].paths[0].path")


@settings(derandomize=True, database=None, deadline=None)
@for_any(st.text("ab*?[]^-\\/", max_size=12))
def test_any_text_in_ignore_matches_itself(text):
    assert globs.make_matcher(text)(text)


@pytest.mark.parametrize(
    ("paths", "devices"),
    [
        ("{path: /dev/a*}", {"a1": "a1", "a10": "a10", "a2": "a2"}),
        ("{path: /dev/a*}, {path: /dev/b*}", {"a1": "a1 b1", "a10": "a10 b2"}),
        ("{path: /dev/ctl, limit: 2}, {path: /dev/a*}", {"a1": "a1 ctl", "a10": "a10 ctl"}),
        ("{path: /dev/b*, limit: 9}, {path: /dev/a*, limit: 9}", {"a1": "a1 b1", "a10": "a10 b2", "a2": "a2 b1"}),
        ("{path: /dev/ctl, limit: 9}", {"ctl": "ctl"}),
        ("{path: /dev/a*}, {path: /dev/none}", {}),
        ("{path: /dev/none, optional: true}, {path: /dev/b*}", {"b1": "b1", "b2": "b2"}),
        ("{path: /dev/ctl, optional: true}, {path: /dev/b*}", {"b1": "b1 ctl"}),
        ("{path: /dev/none, optional: true}", {}),
        ("{path: /dev/*/pcm*}", {"snd-pcmC0D0c": "snd/pcmC0D0c"}),
        ("{path: /dev/snd/}", {"snd": "snd"}),
    ],
)
def test_matches_are_sorted_as_text_and_paired(machine, paths, devices):
    machine.touch(*(f"/dev/{name}" for name in ("a1", "a2", "a10", "b1", "b2", "ctl", "snd/pcmC0D0c")))
    seen = machine.serve(f"paths: [{paths}]")
    assert {found.row.id: " ".join(found.row.paths).replace("/dev/", "") for found in seen.devices} == devices
    assert [each.reason for each in seen.problems] == ["GlobMatchesNothing"] * ("/dev/none}" in paths)


def test_container_gets_each_file_as_its_path_says(machine):
    machine.touch("/dev/sim3", "/dev/shm/lib")
    machine.at("/dev/sim3").chmod(0o660)
    (found,) = machine.serve(
        "paths: [{path: /dev/sim*, mountPath: /cards/, permissions: r},"
        " {path: /dev/shm/lib, mountPath: /opt/lib, type: Mount, readOnly: true}]"
    ).devices
    card, library = found.attachments
    assert (card.container_path, card.type, card.permissions) == ("/cards/sim3", "Device", "r")
    assert (library.container_path, library.type, library.read_only) == ("/opt/lib", "Mount", True)
    assert (found.row.index, found.row.mode, found.row.group_id) == (3, "0660", machine.at("/dev/sim3").stat().st_gid)


def test_id_comes_from_a_template_or_a_file(machine):
    machine.touch("/dev/sim3")
    machine.at("/sys/class/sim/sim3/uuid").write_text("card 7:a\n")
    assert ids(machine.serve('{paths: [{path: /dev/sim*}], id: "{node}/{name}#{number}"}')) == ["lab-1_sim3_3"]
    assert ids(machine.serve('{paths: [{path: /dev/sim*}], idFrom: "/sys/class/sim/{name}/uuid"}')) == ["card_7_a"]


def test_hardware_stays_the_same_when_id_and_count_are_edited(machine):
    machine.touch("/dev/sim3")
    (before,) = machine.serve(SIM).devices
    (after,) = machine.serve("{paths: [{path: /dev/sim3}], count: 4}").devices
    assert (after.row.id, after.hardware) == ("sim3", before.hardware)


def test_long_link_is_served_from_its_target_and_a_dangling_one_is_reported(machine):
    link = "/dev/serial/by-id/" + "usb-Maker_Stick_".ljust(62, "7")
    machine.touch("/dev/ttyS4")
    machine.link(link, "../../ttyS4")
    machine.link("/dev/serial/by-id/gone", "../../ttyS9")
    seen = machine.serve("{paths: [{path: /dev/serial/by-id/*}], count: 10}")
    (found,) = seen.devices
    assert given(found) == {link: "/dev/ttyS4"}
    strings = make_kubelet_ids(found, seen.resources[0])
    assert (len(set(strings)), max(map(len, strings)), found.row.index) == (10, 63, None)
    assert [(each.reason, each.message.split()[0]) for each in seen.problems] == [
        ("DanglingLink", "/dev/serial/by-id/gone")
    ]


def test_a_thousand_replicas_are_one_row(machine):
    machine.touch("/dev/net/tun")
    seen = machine.serve("{paths: [{path: /dev/net/tun}], count: 1000}")
    (found,) = seen.devices
    assert make_kubelet_ids(found, seen.resources[0]) == [f"net-tun::{replica}" for replica in range(1000)]


def test_kubelet_can_be_shown_the_hashes_of_generic_device_plugin(machine):
    machine.touch("/dev/nvidia3")
    seen = machine.serve("paths: [{path: /dev/nvidia3}]", kubeletIDs="GenericDevicePlugin")
    assert make_kubelet_ids(seen.devices[0], seen.resources[0])[0].startswith("10d94e75")


def test_newcomer_with_a_taken_id_is_refused_and_the_known_devices_stay(machine):
    machine.touch("/dev/sim1", "/dev/sim2")
    machine.serve(SIM)
    machine.touch("/dev/sim01")
    seen = machine.serve(SIM)
    assert [found.row.paths for found in seen.devices] == [["/dev/sim1"], ["/dev/sim2"]]
    assert [each.reason for each in seen.problems] == ["InvalidSpec"]


def test_groups_that_overlap_give_a_device_once(machine):
    machine.touch("/dev/sim1")
    seen = machine.serve("paths: [{path: /dev/sim*}]", "paths: [{path: /dev/sim1}]")
    assert (ids(seen), seen.problems) == (["sim1"], ())


@pytest.mark.parametrize(
    ("group", "field", "words"),
    [
        ("{paths: [{path: /dev/sim*}], id: one}", "", 'both get the ID "one"'),
        ('{paths: [{path: /dev/sim*}], id: "{serial}"}', ".id", "has no {serial}"),
        ("{paths: [{path: /dev/sim*}], idFrom: /sys/none}", ".idFrom", "cannot read /sys/none"),
        ("{paths: [{path: /dev/sim*}], idFrom: /sys/pipe}", ".idFrom", "Not a regular file"),
        ("{paths: [{path: /dev/sim*}], idFrom: /sys/../etc/secret}", ".idFrom", "outside /sys"),
        ("{paths: [{path: /dev/sim*}], controlPaths: [/dev/out]}", ".controlPaths[0]", "--allow-path /etc/secret"),
        ("paths: [{path: /dev/out}]", ".paths[0].path", "leads to /etc/secret, which is outside /dev"),
        ("paths: [{path: /dev/../etc/secret}]", ".paths[0].path", "outside /dev"),
        ("paths: [{path: /devices/x*}]", ".paths[0].path", "--allow-path /devices"),
    ],
)
def test_last_good_configuration_keeps_serving_while_an_edit_is_unusable(machine, group, field, words):
    machine.touch("/dev/sim1", "/dev/sim2", "/etc/secret")
    machine.link("/dev/out", "/etc/secret")
    os.mkfifo(machine.at("/sys/pipe"))
    good = machine.serve(SIM)
    machine.touch("/dev/sim3")
    seen = machine.serve(group)
    assert (seen.resources, ids(seen)) == (good.resources, ["SIM-1", "SIM-2", "SIM-3"])
    assert (seen.problems[0].reason, seen.problems[0].field) == ("InvalidSpec", f"resources[0].groups[0]{field}")
    assert words in seen.problems[0].message


def test_allowed_prefix_is_served(machine):
    machine.touch("/opt/cards/a")
    machine.allowed = ("/opt/cards/",)
    assert ids(machine.serve("paths: [{path: /opt/cards/*}]")) == ["opt-cards-a"]


def test_links_stay_below_the_host_root(machine):
    machine.touch("/dev/real", "/dev/other")
    machine.link("/dev/x-absolute", "/dev/real")
    machine.link("/dev/x-climbing", "../../../../../../../dev/other")
    machine.link("/dev/x-outside", "/dev/null")
    machine.link("/dev/x-loop", "x-loop")
    seen = machine.serve("paths: [{path: /dev/x-*}]")
    assert [given(found) for found in seen.devices] == [
        {"/dev/x-absolute": "/dev/real"},
        {"/dev/x-climbing": "/dev/other"},
    ]
    assert [each.reason for each in seen.problems] == ["DanglingLink"] * 2


def test_name_that_is_not_utf8_is_skipped_and_the_survey_can_be_saved(machine):
    machine.touch("/dev/sim1", "/dev/sim\udcff2")
    seen = machine.serve(SIM)
    assert (ids(seen), seen.problems[0].reason) == (["SIM-1"], "UnusableName")
    assert seen.problems[0].model_dump_json()


def test_devices_stay_while_their_directory_cannot_be_read(machine, monkeypatch):
    def fail(path):
        raise OSError(errno.EIO, os.strerror(errno.EIO), path)

    machine.touch("/dev/sim1")
    machine.serve(SIM)
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", fail)
        seen = machine.serve(SIM)
    assert (seen.sources[0].state, seen.sources[0].message) == ("Failed", "cannot read /dev: Input/output error")
    assert [found.row.stale for found in seen.devices] == [True]
    assert [found.row.stale for found in machine.serve(SIM).devices] == [False]


@pytest.mark.parametrize(
    ("group", "field", "words"),
    [
        ("paths: [{path: /dev/smi*}]", "paths[0].path", "/dev/smi* matches nothing"),
        ("paths: [{path: /dev/sim*}, {path: /dev/clt}]", "paths[1].path", "/dev/clt matches nothing"),
        ('usb: [{vendor: "10c4", product: "ae60"}]', "usb", "10c4:ae60"),
    ],
)
def test_typo_that_matches_nothing_is_a_problem_and_the_other_groups_serve(machine, group, field, words):
    machine.touch("/dev/sim1")
    machine.plug("1-1")
    seen = machine.serve(SIM, group)
    (problem,) = seen.problems
    assert (ids(seen), problem.reason, problem.field) == (
        ["SIM-1"],
        "GlobMatchesNothing",
        f"resources[0].groups[1].{field}",
    )
    assert words in problem.message


def test_problems_that_are_left_out_are_counted_and_hide_no_other_kind(machine):
    machine.link("/dev/link", "nowhere")
    seen = machine.serve(*(f"paths: [{{path: /dev/none{n}}}]" for n in range(8)), "paths: [{path: /dev/link}]")
    assert [each.reason for each in seen.problems] == ["GlobMatchesNothing"] * 5 + ["DanglingLink"]
    assert seen.problems[4].message.endswith("(and 3 more like it)")


@pytest.mark.parametrize(
    ("names", "group"),
    [
        (["串口", "模块"], "paths: [{path: /dev/t/*}]"),
        (["a b", "a:b"], "paths: [{path: /dev/t/*}]"),
        (["é1", "è1"], '{paths: [{path: /dev/t/*}], id: "t-{name}"}'),
    ],
)
def test_names_that_differ_only_in_what_an_id_cannot_have_get_two_ids_and_keep_them(machine, names, group):
    machine.touch(*(f"/dev/t/{name}" for name in names))
    seen = machine.serve(group)
    assert (len(set(ids(seen))), seen.problems) == (2, ())
    machine.at(seen.devices[0].row.paths[0]).unlink()
    assert ids(machine.serve(group)) == ids(seen)[1:]


def test_name_outside_ascii_keeps_the_id_that_it_has_when_its_like_arrives(machine):
    machine.touch("/dev/t/模块")
    assert ids(machine.serve("paths: [{path: /dev/t/*}]")) == ["t-__"]
    machine.touch("/dev/t/串口")
    assert ids(machine.serve("paths: [{path: /dev/t/*}]")) == [make_hashed_id("t-串口"), "t-__"]


def test_devices_whose_ids_clashed_keep_them_however_they_are_replugged(machine):
    def plug_only(*names):
        shutil.rmtree(machine.at("/dev/t"), ignore_errors=True)
        machine.touch(*(f"/dev/t/{name}" for name in names))
        seen = machine.serve("paths: [{path: /dev/t/*}]")
        return {device.row.paths[0].removeprefix("/dev/t/"): device.row.id for device in seen.devices}

    plug_only("模块")
    settled = plug_only("模块", "串口")
    for names in (["串口"], ["模块"], ["模块", "串口"]):
        plug_only()
        assert plug_only(*names) == {name: settled[name] for name in names}
    plug_only()
    assert plug_only("相机") == {"相机": make_hashed_id("t-相机")}
    assert plug_only("__", "模块") == {"__": "t-__", "模块": make_hashed_id("t-模块")}


def add_gpu(machine, address, *nodes):
    for node in nodes:
        card = f"/sys/devices/pci0000:00/0000:00:01.0/{address}"
        machine.touch(f"/dev/dri/{node}")
        machine.link(f"{card}/drm/{node}/device", card)
        machine.link(f"/sys/class/drm/{node}", f"{card}/drm/{node}")


@pytest.mark.parametrize(
    ("card", "render", "mixes"), [("card*", "renderD*", 2), ("card0", "renderD128", 1), ("card0", "renderD129", 0)]
)
def test_pair_of_two_gpus_nodes_is_served_and_named_with_the_remedy(machine, card, render, mixes):
    add_gpu(machine, "0000:3b:00.0", "card0", "renderD129")
    add_gpu(machine, "0000:af:00.0", "card1", "renderD128")
    seen = machine.serve(f"paths: [{{path: /dev/dri/{card}}}, {{path: /dev/dri/{render}}}]")
    assert (ids(seen)[0], [each.reason for each in seen.problems]) == ("dri-card0", ["MixedDevices"] * mixes)
    assert [each.message for each in seen.problems[:1]] == [
        "/dev/dri/card0 belongs to 0000:3b:00.0, but is paired with /dev/dri/renderD128 of 0000:af:00.0;"
        " give each device a group of its own, with /dev/dri/by-path/pci-0000:3b:00.0-card and -render"
    ][:mixes]


def test_pair_of_two_sticks_nodes_is_a_mix_only_where_they_have_partners_of_their_own(machine):
    machine.plug("1-1", serial="A", interfaces=[["ttyUSB0"], ["hidraw1"]])
    machine.plug("1-2", serial="B", interfaces=[["ttyUSB1"], ["hidraw0"]])
    crossed = machine.serve("paths: [{path: /dev/ttyUSB*}, {path: /dev/hidraw*}]")
    assert [each.reason for each in crossed.problems] == ["MixedDevices"] * 2
    assert machine.serve("paths: [{path: /dev/ttyUSB0}, {path: /dev/hidraw0}]").problems == ()


def test_control_path_is_given_once_and_named_when_missing(machine):
    machine.touch("/dev/sim1", "/dev/sim2")
    seen = machine.serve("{paths: [{path: /dev/sim*}], controlPaths: [/dev/ctl]}")
    assert [each.reason for each in seen.problems] == ["ControlPathMissing"]
    with pytest.raises(OSError, match="/dev/ctl"):
        resolve_control_attachments(machine.host, seen.devices)
    machine.touch("/dev/ctl")
    assert [each.host_path for each in resolve_control_attachments(machine.host, seen.devices)] == ["/dev/ctl"]


@pytest.mark.parametrize(
    ("files", "groups"),
    [
        (limits.GLOB_MATCHES + 1, ["paths: [{path: /dev/n*}]"]),
        (limits.DEVICES_PER_NODE + 1, ["paths: [{path: '/dev/n*[0-4]'}]", "paths: [{path: '/dev/n*[5-9]'}]"]),
        (5, ["{paths: [{path: /dev/n*}], count: 10000}"]),
    ],
)
def test_resource_past_a_limit_is_refused(machine, files, groups):
    machine.touch(*(f"/dev/n{number}" for number in range(files)))
    seen = machine.serve(*groups)
    assert (seen.devices, [each.reason for each in seen.problems]) == ((), ["TooManyDevices"])


def test_device_node_has_its_number_and_its_pci_device_s_numa_node(machine):
    try:
        os.mknod(machine.at("/dev/accel0"), stat.S_IFCHR | 0o600, os.makedev(261, 0))
    except PermissionError:
        pytest.skip("making a device node needs root")
    card = "/sys/devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0"
    machine.touch(f"{card}/accel/accel0/dev")
    machine.at(f"{card}/numa_node").write_text("1\n")
    machine.link("/sys/dev/char/261:0", f"{card}/accel/accel0")
    machine.link("/sys/bus/pci/devices/0000:3b:00.0", card)
    (found,) = machine.serve("paths: [{path: /dev/accel*}]").devices
    assert (found.row.pci_bus_id, found.row.numa_node) == ("0000:3b:00.0", 1)
    assert found.attachments[0].number == machine.host.read_device_number("/dev/accel0") == "261:0"


@pytest.mark.parametrize("made_by", ["mknod", "ln"])
def test_mock_cards_that_lead_to_the_null_device_are_separate_devices(machine, made_by):
    cards = [f"/dev/fakegpu{number}" for number in range(3)]
    try:
        for path in cards if made_by == "mknod" else ["/dev/null"]:
            os.mknod(machine.at(path), stat.S_IFCHR | 0o666, os.makedev(1, 3))
    except PermissionError:
        pytest.skip("making a device node needs root")
    if made_by == "ln":
        for path in cards:
            machine.link(path, "null")
    seen = machine.serve("paths: [{path: /dev/fakegpu*}]")
    assert (ids(seen), seen.problems) == (["fakegpu0", "fakegpu1", "fakegpu2"], ())
    assert len({device.row.hardware_id for device in seen.devices}) == 3

    second_name = machine.serve("paths: [{path: /dev/fakegpu*}]", "{paths: [{path: /dev/fakegpu0}], id: again}")
    assert [problem.reason for problem in second_name.problems] == ["InvalidSpec"]
