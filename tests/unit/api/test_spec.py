import pytest
import yaml
from pydantic import ValidationError

from devledger.api.errors import describe_validation_error
from devledger.api.merge import merge, merge_on_change, select_matching_profiles
from devledger.api.spec import InventorySpec, OnChange, ProfileSpec

PATHS = "paths: [{path: /dev/a}]"


def spec(text, model=InventorySpec):
    return model.model_validate(yaml.safe_load(text))


def complaint(text):
    with pytest.raises(ValidationError) as caught:
        spec(text)
    return describe_validation_error(caught.value)


def resource(fields="", name="example.com/a", group=PATHS):
    return f"{{name: {name}, groups: [{{{group}}}], {fields}}}"


@pytest.mark.parametrize(
    ("group", "line"),
    [
        ("count: 2", ": a group needs exactly one of `paths`, `usb` and `nvml`, or else one of `pci`, `drm`, `udev`"),
        (
            f"{PATHS}, nvml: {{}}",
            ": a group needs exactly one of `paths`, `usb` and `nvml`, or else one of `pci`, `drm`, `udev`",
        ),
        (f"{PATHS}, id: a, idFrom: /sys/a", ": give `id` or `idFrom`, not both"),
        (f"{PATHS}, bundle: true", ": `bundle` applies only to a `usb` group"),
        ("nvml: {}, id: a", ": a GPU's ID is its UUID, so an `nvml` group takes neither `id` nor `idFrom`"),
        (
            f"{PATHS}, id: 'a{{index}}'",
            ".id: must be text that uses only {name}, {number}, {serial}, {port} and {node}, or in a `udev` group"
            " {udev.PROPERTY}",
        ),
        ("pci: [{}]", ".pci[0]: give at least one of `vendor`, `device`, `class`, `driver` and `address`"),
        ("pci: [{class: 0300}]", ".pci[0].class: must be text; put it in quotes"),
        ("pci: [{class: '030'}]", '.pci[0].class: must be 2, 4 or 6 hexadecimal digits in quotes, like "0302"'),
        ("drm: {vendor: AMD}", '.drm.vendor: must be amd, intel or a vendor ID in quotes, like "1da3"'),
        ("udev: [{subsystem: ../x}]", ".udev[0].subsystem: must be the name of a subsystem, like tty"),
        (f"{PATHS}, count: 0", ".count: must be greater than or equal to 1"),
        (f"{PATHS}, count: 10001", ".count: must be less than or equal to 10000"),
        (f"{PATHS}, count: true", ".count: must be a valid integer"),
        ("paths: [{path: dev/a}]", ".paths[0].path: must be an absolute path"),
        ('paths: [{path: "/dev/a\\0"}]', ".paths[0].path: must be an absolute path"),
        ("paths: [{pth: /dev/a}]", ".paths[0].pth: unknown field"),
        ("paths: [{}]", ".paths[0].path: is required"),
        ("paths: [/dev/a]", ".paths[0]: must be a mapping"),
        (
            "paths: [{path: /dev/a, permissions: rx}]",
            ".paths[0].permissions: must be one to three of the letters m, r and w",
        ),
        ("usb: [{vendor: 0403, product: '6001'}]", ".usb[0].vendor: must be text; put it in quotes"),
        (
            "usb: [{vendor: 10c4, product: ea6}]",
            '.usb[0].product: must be four hexadecimal digits in quotes, like "10c4"',
        ),
    ],
)
def test_a_wrong_group_gives_one_line_with_its_field(group, line):
    assert complaint(f"resources: [{resource(group=group)}]") == f"resources[0].groups[0]{line}"


@pytest.mark.parametrize(
    ("entry", "line"),
    [
        (resource(name="gpu"), "name: must be DOMAIN/NAME"),
        (resource(name='"example.com/a\\n"'), "name: must be DOMAIN/NAME"),
        (resource(name="kubernetes.io/gpu"), "name: the domain kubernetes.io"),
        (resource(name="node.kubernetes.io/gpu"), "name: the domain kubernetes.io"),
        (resource(name="requests.example.com/gpu"), "name: the domain kubernetes.io"),
        (resource("env: 1ST"), "env: must be the name of a variable"),
        (resource("topology: ring"), "topology: must be 'kunlun-p800'"),
        (resource("topology: {islands: [[0, 1], [1]]}"), "topology: index 1 stands in `islands` more than once"),
        (resource("topology: {islands: [[0]], links: [[0, 5]]}"), "topology: the link [0, 5] names an index"),
        (resource("topology: {islands: [[0, 1]], links: [[0, 1]]}"), "topology: the link [0, 1] must join two"),
        (resource("topology: {islands: [[-1]]}"), "topology.islands[0][0]: must be greater than or equal to 0"),
    ],
)
def test_a_wrong_resource_gives_one_line_with_its_field(entry, line):
    assert complaint(f"resources: [{entry}]").startswith(f"resources[0].{line}")


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("fingerprintPeriod: 999ms", "fingerprintPeriod: must be at least 1s"),
        ("fingerprintPeriod: soon", "fingerprintPeriod: must be a duration, like 30s or 5m"),
        ("expect: [{model: H100}]", "expect[0].count: is required"),
        ("nodeSelector: {}", "nodeSelector: unknown field"),
        (
            f"resources: [{resource()}, {resource()}]",
            "resources: example.com/a is listed 2 times; put its groups under one entry",
        ),
    ],
)
def test_a_wrong_spec_gives_one_line_with_its_field(text, line):
    assert complaint(text) == line


@pytest.mark.parametrize(
    "text",
    [
        "{}",
        "{onChange: {taint: false}, expect: [{count: 0}]}",
        f"resources: [{resource(name='notkubernetes.example/a', group='nvml: {}')}]",
        f"resources: [{resource('kubeletIDs: GenericDevicePlugin, topology: {islands: [[0], [1]], links: [[0, 1]]}')}]",
    ],
)
def test_a_spec_goes_back_to_the_wire_as_it_was_written(text):
    assert spec(text).to_json() == yaml.safe_load(text)


def test_profiles_merge_in_name_order_before_the_inventorys_own_spec():
    first = f"{{ignore: [A], expect: [{{count: 1}}], fingerprintPeriod: 5s, resources: [{resource('env: FIRST')}]}}"
    second = f"{{ignore: [B, A], fingerprintPeriod: 1m30s, resources: [{resource(name='b.example/b')}, {resource()}]}}"
    merged = merge(spec("{ignore: [C], expect: [{count: 2}]}"), [("2nd", spec(second)), ("1st", spec(first))])
    assert (merged.profiles, merged.ignore, merged.period_seconds) == (["1st", "2nd"], ["A", "B", "C"], 90)
    assert [each.count for each in merged.expect] == [1, 2]
    assert {each.name: each.env for each in merged.resources} == {"example.com/a": None, "b.example/b": None}
    assert merged.origins["example.com/a"] == "DeviceProfile/2nd: resources[1]"


def test_without_any_spec_nothing_is_served_or_done():
    merged = merge(InventorySpec())
    assert (merged.resources, merged.on_change, merged.period_seconds) == ([], None, 30)


def test_a_later_false_overrules_an_earlier_true_and_silence_does_not():
    assert merge_on_change(OnChange(taint=True, evict=True), None, OnChange(evict=False)) == OnChange(
        taint=True, evict=False
    )


@pytest.mark.parametrize(
    ("labels", "names"),
    [({}, ["all"]), ({"pool": "gpu"}, ["all"]), ({"pool": "gpu", "edge": ""}, ["all", "both"])],
)
def test_a_profile_needs_every_label_of_its_selector(labels, names):
    profiles = {"all": ProfileSpec(), "both": spec("nodeSelector: {pool: gpu, edge: ''}", ProfileSpec)}
    assert list(select_matching_profiles(profiles, labels)) == names
