import contextlib
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from devledger.api import limits
from devledger.api.documents import Loader, parse, read_documents
from devledger.api.dumps import Dump
from devledger.api.errors import InputError
from devledger.api.spec import InventorySpec

A, B = {"name": "é"}, {"name": "b"}
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.fixture(params=["whole", "streamed"])
def read(request, tmp_path, monkeypatch):
    """A file gives the same objects and the same messages, whether it is read as a spec file or as a dump."""
    monkeypatch.chdir(tmp_path)

    def read(content):
        (tmp_path / "in.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        if request.param == "streamed":
            return list(Dump("in.yaml", limits.SPEC_FILE_VALUES))
        return read_documents("in.yaml")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["name: é\r\n---\r\nname: b\r\n", '{"name": "é"}\r\n{"name": "b"}'])
def test_a_file_is_read_however_it_was_saved(read, encoding, text):
    assert read(text.encode(encoding)) == [A, B]


@pytest.mark.parametrize(
    ("text", "documents"),
    [
        ("", []),
        ("# nothing\n---\n---\nname: b\n", [B]),
        ("[{name: é}, {name: b}]", [A, B]),
        ("{kind: List, items: [{name: é}, {kind: List, items: [{name: b}]}]}", [A, B]),
        ("{kind: List, items: null}", []),
        ("{kind: NodeList, items: [{name: b}]}", [{"kind": "Node", "name": "b"}]),
        ("{items: [{name: b}, {kind: Pod}], kind: NodeList}", [{"kind": "Node", "name": "b"}, {"kind": "Pod"}]),
        ('{"items": [{"name": "b"}], "kind": "NodeList"}', [{"kind": "Node", "name": "b"}]),
        ("{kind: Basket, items: [1]}", [{"kind": "Basket", "items": [1]}]),
        ('[{"name": "é"}, {"name": "b"},]', [A, B]),
        ('"name": "b"', [B]),
        ('{"a": 18446744073709551616}', [{"a": 2**64}]),
        ('{\n\t"name": "b"\n}', [B]),
        ("at: 2026-01-01T00:00:00Z", [{"at": "2026-01-01T00:00:00Z"}]),
        ("- &b {name: b}\n- *b", [B, B]),
        ("- &b {name: b}\n- {<<: *b, name: é}", [B, A]),
        ("{a: a, pci: 0000:01:00.0, b: {a: =}}", [{"a": "a", "pci": "0000:01:00.0", "b": {"a": "="}}]),
    ],
)
def test_every_object_comes_out_with_lists_flattened(read, text, documents):
    assert read(text) == documents


@pytest.mark.parametrize(
    ("content", "start"),
    [
        ("a: 1\nb: [\n", "line 3: not valid YAML or JSON"),
        ("a: 1\n\tb: 2", "line 2: not valid YAML or JSON"),
        (b"a: 1\nb: caf\xe9\n", "line 2: not UTF-8"),
        ("a:\n\tb: 2", "line 2: not valid YAML or JSON: it is indented with a tab"),
        ("```yaml\na: 1\n```", "line 1: not valid YAML or JSON: remove the Markdown fence"),
        ("a:\xa01\nb: 2", "line 2: not valid YAML or JSON: it has a no-break space"),
        ('// mine\n{"a": 1}', "line 2: not valid YAML or JSON: a comment starts with #"),
        ('// mine\n{\n  "a": 1\n}', "line 3: not valid YAML or JSON: a comment starts with #"),
        ("name: \x07", "not valid YAML or JSON"),
        ("just words", "expected YAML or JSON objects, but found 'just words'"),
        ("a: !custom b", "line 1: not valid YAML or JSON"),
        ("a: !!int b", "not valid YAML or JSON"),
        ("a: !!bool maybe", "not valid YAML or JSON"),
        ("[" * 100_000, "nested more deeply"),
        ("a: " + "[" * 150 + "]" * 150, "nested more deeply"),
        ('{"a":' * 900 + "1" + "}" * 900, "nested more deeply"),
        ('{"a":' * 101 + "1" + "}" * 101, "nested more deeply"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200)), "line 101: nested more deeply"),
        ("&a {kind: Job, spec: {template: *a}}", "line 1: the alias *a is inside its own anchor"),
        ("resources: &a [*a]", "line 1: the alias *a is inside its own anchor"),
        ("&a {<<: *a}", "line 1: the alias *a is inside its own anchor"),
        (
            f"a: &a {'x' * 200_000}\nb: [{'*a,' * 20_000}]",
            "line 2: its aliases expand to more than the limit of 16 MiB",
        ),
        ("a: [" + "b," * 200_001 + "]", "has more than the limit of 200,000 values"),
        ('{"a": [' + "1," * 200_000 + "1]}", "has more than the limit of 200,000 values"),
        ('{"a": 1}\n{"b": 1,\n"b": 2}', "line 3: the key 'b' is there twice"),
        ("- groups: [a]\n  name: b\n  'groups': [c]", "line 3: the key 'groups' is there twice"),
        ('{"a": {"b": "{"},\n\t"b": 1,\n\t"\\u0061": 2}', "line 3: the key 'a' is there twice"),
        ("b: " + "[" * 100_000, ""),
        (ALIASES, "line 7: its aliases expand to more than the limit of 16 MiB"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_file_gives_one_line_that_names_it(read, content, start):
    with pytest.raises(InputError) as caught:
        read(content)
    # Only a dump's reader knows the line at which JSON becomes too deep.
    assert str(caught.value).replace("line 1: nested", "nested").startswith(f"in.yaml: {start}")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("read", ["whole"], indirect=True)
def test_a_file_past_the_limit_is_refused(read):
    assert read(b" " * 4 * 2**20) == []
    with pytest.raises(InputError, match=r"in\.yaml: larger than the limit of 4 MiB"):
        read(b" " * (4 * 2**20 + 1))
    with pytest.raises(InputError, match="larger than the limit"):
        read_documents("/dev/zero")


@pytest.mark.parametrize("form", ['{{"a": {}}}', "a: {}"])
def test_yaml_and_json_may_be_equally_deep(read, form):
    assert read(form.format("[" * 99 + "]" * 99))
    with pytest.raises(InputError, match="limit of 100 levels"):
        read(form.format("[" * 100 + "]" * 100))


def test_files_within_a_file_share_its_limits():
    loader = Loader(max_values=5)
    assert loader.parse_documents("a: b", "outer") == [{"a": "b"}]
    with pytest.raises(InputError, match="inner: has more than the limit of 5 values"):
        loader.parse_documents("a: b", "inner")


@pytest.mark.parametrize(("name", "cause"), [("missing.yaml", "No such file or directory"), (".", "Is a directory")])
def test_what_cannot_be_opened_is_named(tmp_path, name, cause):
    with pytest.raises(InputError, match=f"{tmp_path / name}: {cause}"):
        read_documents(tmp_path / name)


def test_a_dash_is_standard_input(tmp_path, monkeypatch):
    (tmp_path / "piped").write_text("name: b")
    with open(tmp_path / "piped") as piped:
        monkeypatch.setattr("sys.stdin", piped)
        assert read_documents("-") == [B]


def test_a_wrong_field_is_named_after_its_file():
    with pytest.raises(InputError, match=r"^in\.yaml: ignore\[0\]: must be text; put it in quotes$"):
        parse(InventorySpec, {"ignore": [7]}, "in.yaml")


PIECES = [*"[]{},:-?&*!|>'\"#\n \ta1\ud800", "kind: List", "items: ", "<<: ", "---\n", "&a ", "*a ", "a: ", '"a":']
TAGS = [f"!!{tag} " for tag in ("int", "float", "bool", "set", "omap", "binary", "timestamp", "map", "merge")]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(PIECES + TAGS), max_size=12), st.booleans())
def test_any_text_gives_objects_or_an_input_error(pieces, verbatim):
    with contextlib.suppress(InputError):
        found = Loader(verbatim=verbatim).parse_documents("".join(pieces), "in.yaml")
        assert all(isinstance(each, dict) for each in found)


@settings(derandomize=True, database=None, deadline=None)
@given(VALUES)
def test_whatever_was_written_is_read_back(value):
    document = {"a": value, "again": value}
    for text in (json.dumps(document), yaml.safe_dump(document)):
        assert Loader().parse_documents(text, "in.yaml") == [document]
