import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devledger.api.errors import InputError
from devledger.api.spec import InventorySpec
from devledger.cli.documents import parse, parse_documents, read_documents

A, B = {"name": "é"}, {"name": "b"}
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, **options):
        (tmp_path / "in.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_documents("in.yaml", **options)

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
        ('{\n\t"name": "b"\n}', [B]),
        ("at: 2026-01-01T00:00:00Z", [{"at": "2026-01-01T00:00:00Z"}]),
        ("- &b {name: b}\n- *b", [B, B]),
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
        ("name: \x07", "not valid YAML or JSON"),
        ("just words", "expected YAML or JSON objects, but found 'just words'"),
        ("a: !custom b", "line 1: not valid YAML or JSON"),
        ("a: !!int b", "not valid YAML or JSON"),
        ("a: !!bool maybe", "not valid YAML or JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("a: " + "[" * 150 + "]" * 150, "nested too deeply"),
        ("b: " + "[" * 100_000, ""),
        ("&a [*a]", "nested too deeply"),
        (ALIASES, "its aliases expand to more than a million values"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_file_gives_one_line_that_names_it(read, content, start):
    with pytest.raises(InputError) as caught:
        read(content)
    assert str(caught.value).startswith(f"in.yaml: {start}")
    assert "\n" not in str(caught.value)


def test_a_file_past_the_limit_is_refused(read):
    assert read(b" " * 2**20, limit=2**20) == []
    with pytest.raises(InputError, match=r"in\.yaml: larger than the limit of 1 MiB"):
        read(b" " * (2**20 + 1), limit=2**20)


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


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*"[]{},:-?&*!|>'\"#\n \ta1", "kind: List", "items: ", "<<: ", "---\n"]), max_size=20))
def test_any_text_gives_objects_or_an_input_error(pieces):
    with contextlib.suppress(InputError):
        assert all(isinstance(each, dict) for each in parse_documents("".join(pieces), "in.yaml"))
