"""What is particular to reading a dump. `test_documents.py` tests what it has in common with a spec file."""

import contextlib
import json
import os
import tracemalloc

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from devledger.api import limits
from devledger.api.dumps import Dump, contains_any
from devledger.api.errors import InputError
from tests.unit.api.test_documents import PIECES, TAGS, VALUES

ITEM = {"kind": "Node", "note": "🙂" + "x" * 10_000}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("dumps") / "dump"


def as_list(items):
    return {"apiVersion": "v1", "items": items, "kind": "List"}


def write_yaml(value):
    return yaml.dump(json.loads(json.dumps(value)), Dumper=yaml.CSafeDumper)


@pytest.mark.parametrize("write", [json.dumps, lambda value: json.dumps(value, indent=4), write_yaml])
def test_only_one_item_at_a_time_is_in_memory(file, write):
    file.write_text(write(as_list([ITEM] * 500)))
    tracemalloc.start()
    try:
        count = sum(item == ITEM for item in Dump(file))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 500
    assert peak < file.stat().st_size / 4


@pytest.mark.parametrize(
    ("last_lines", "message"),
    [
        (b'{"a": 1 "b": 2}]', "line 502: not valid YAML or JSON: parse error: after key and value"),
        (b'{"a": 1,\n"b"', "line 503: not valid YAML or JSON: it ends too early"),
        (b'{"a": 1,\n"a": 2}]', "line 503: the key 'a' is there twice"),
        (b"// mine\n{}]", "line 502: not valid YAML or JSON: a comment starts with #"),
        (b'{"a":\n"caf\xe9"}]', "line 503: not UTF-8"),
        (b"[" * 100, "line 502: nested more deeply"),
    ],
)
def test_a_fault_far_inside_is_reported_with_its_line(file, last_lines, message):
    file.write_bytes(b"[\n" + (json.dumps(ITEM) + ",\n").encode() * 500 + last_lines)
    with pytest.raises(InputError) as caught:
        list(Dump(file))
    assert str(caught.value).startswith(f"{file}: {message}")


def test_a_fault_in_the_second_of_two_joined_json_files_is_reported_with_its_line(file):
    file.write_text('{"a": 1}\n{"a": 2,\n"b" 3}')
    with pytest.raises(InputError, match="line 3: not valid YAML or JSON"):
        list(Dump(file))


def test_a_dump_that_is_too_large_is_refused_unread(file):
    file.write_text("{}")
    os.truncate(file, limits.DUMP_FILE_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit of 256 MiB"):
        next(iter(Dump(file)))


def test_yaml_is_read_from_a_pipe():
    read_end, write_end = os.pipe()
    os.write(write_end, b'[{"a": 1}, {b: 2}]')
    os.close(write_end)
    assert list(Dump(f"/dev/fd/{read_end}")) == [{"a": 1}, {"b": 2}]
    os.close(read_end)


def test_a_word_is_found_across_two_chunks(file):
    file.write_text(" " * (2**20 - 3) + "DeviceProfile")
    assert contains_any(file, ["DeviceProfile"])
    assert not contains_any(file, ["DeviceInventory"])


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(PIECES + TAGS), max_size=12))
def test_any_text_gives_objects_or_an_input_error(file, pieces):
    file.write_text("".join(pieces), errors="surrogatepass")
    with contextlib.suppress(InputError):
        assert all(isinstance(document, dict) for document in Dump(file))


@settings(derandomize=True, database=None, deadline=None)
@given(VALUES)
def test_whatever_was_written_is_read_back(file, value):
    item = {"a": value, "again": value}
    for write in (json.dumps, yaml.safe_dump):
        file.write_text(write(as_list([item, item])))
        assert list(Dump(file)) == [item, item]
