"""What `plan` makes of the files of a GitOps repository."""

import pytest

from devledger.cli.spec_files import read_edit
from tests.support import commands

PROFILE = "apiVersion: devledger.io/v1alpha1\nkind: DeviceProfile\nmetadata: {name: cards}\nspec: {ignore: [a]}\n"
INVENTORY = "apiVersion: devledger.io/v1alpha1\nkind: DeviceInventory\nmetadata: {name: node-1}\nspec:\n  ignore:\n"
CORDON = "apiVersion: devledger.io/v1alpha1\nkind: DeviceCordon\nmetadata: {name: c}\n"


def test_a_folder_gives_its_specs_and_nothing_else(tmp_path):
    for name, text in {
        "base/cards.yml": f"{CORDON}---\n{PROFILE}",
        "nodes/node-1.YAML": INVENTORY,
        "kustomization.yaml": "kind: Kustomization\npatches: [{target: {kind: DeviceProfile}}]",
        "chart/templates/a.yaml": "{{- if .Values.a }}\n: [",
        "values.yaml": "replicas: 2",
        "README.md": PROFILE.replace("[a]", "[b]"),
        ".git/old.yaml": PROFILE.replace("[a]", "[b]"),
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    edit = read_edit([tmp_path, tmp_path / "base"], ["DeviceProfile/old"], may_be_empty=False)
    assert edit == ({"cards": {"ignore": ["a"]}, "old": None}, {"node-1": {}})


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        (CORDON, [], "standard input: contains no DeviceInventory or DeviceProfile"),
        ("", ["--prune"], "standard input: contains no DeviceInventory or DeviceProfile"),
        (PROFILE.replace("DeviceProfile", "DeviceProfil"), [], "kind: must be DeviceInventory or DeviceProfile"),
        (PROFILE.replace("ignore", "ignor"), [], "DeviceProfile/cards: ignor: unknown field"),
        (PROFILE.replace("ignore: [a]", "node_selector: {a: b}"), [], "node_selector: unknown field"),
        (PROFILE.replace("name: cards", ""), [], "metadata.name: is required"),
        (PROFILE.replace("{ignore: [a]}", "[]"), [], "DeviceProfile/cards: must be a mapping"),
        (f"{PROFILE}---\n{PROFILE.replace('[a]', '[b]')}", [], "DeviceProfile/cards is also in standard input"),
        (PROFILE, ["--delete", "cards"], "--delete: cards must be dprof/NAME or dinv/NAME"),
    ],
)
def test_bad_input_is_one_line_and_status_2(text, flags, words):
    done = commands.run("plan", "-f", "-", *flags, stdin=text)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert words in done.stderr


def test_a_whole_number_may_have_a_decimal_point_as_for_kubectl(tmp_path):
    file = tmp_path / "lab.yaml"
    file.write_text("{kind: DeviceProfile, metadata: {name: lab}, spec: {expect: [count: 2.0]}}")
    assert repr(read_edit([file], [], may_be_empty=False).profiles) == "{'lab': {'expect': [{'count': 2}]}}"
