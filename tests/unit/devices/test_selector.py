"""tests/cluster/test_selector_cel.py has the scheduler judge the CEL."""

import json
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devledger.api.errors import InputError
from devledger.api.status import Device
from devledger.devices import dra
from devledger.devices.selector import Term, collect_columns, collect_facts, parse
from devledger.devices.selector_cel import translate_term, write_is_one_of

H100 = Device(
    id="GPU-8a2f",
    source="nvml",
    resource="nvidia.com/gpu",
    health="Healthy",
    vendor="NVIDIA",
    model="NVIDIA H100 80GB [HBM3] Größe",
    serial="0042",
    index=10,
    numa_node=0,
    pci_bus_id="0000:3b:00.0",
    attributes={"memoryMiB": 81559, "driverVersion": "570.86.15", "computeCapability": "9.0", "type": "forged"},
)
STRING = r'"(?:[^"\\]|\\.)*"'


@pytest.mark.parametrize(
    "text",
    [
        "model=*H100*|*H200*, memory>=80G, numaNode!=1, driverVersion=570.*",
        " Model = *h200* | nvidia h1?0* ,\n index > 9 ,",
        *("", "model=*[HBM3]*", "model=*GRÖßE", "id=gpu-*", "pcibusid=0000:3B:*", "index=1?", "numaNode=0"),
        *("memory=81559Mi|1Gi", "memory<80Gi", "memory>81558.5Mi", "memoryMiB<=81559", "computeCapability>=8.6"),
        *("serial=0042", "serial<43", "absent!=x", "type!=forged", "resource=nvidia.com/*"),
    ],
)
def test_these_match(text):
    assert parse(text).matches(H100)


@pytest.mark.parametrize(
    "text",
    [
        *("model=H100", "model!=*A100*|*H100*", "model=*H[0-9]00*", "driverVersion=570...*", "vendor=NVIDIA, index=1"),
        *("memory>=80Gi", "memory=80G", "memory>81559Mi", "driverVersion>=500", "driverVersion<600", "serial=42"),
        *("absent=*", "absent<1", "absent>=0", "type=forged", "driverversion=*"),
    ],
)
def test_these_do_not(text):
    assert not parse(text).matches(H100)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("H100", "'H100' is not a valid term"),
        ("model=A100,H100", "with | between alternatives"),
        ("=x", "is not a valid term"),
        ("model==H100", "== is not an operator"),
        ("memory=>80G", "=> is not an operator"),
        ("node!=node-1", "use a nodeSelector"),
        ("island=0", "devledger.io/together"),
        ("model=", "lacks a value"),
        ("model=A||B", "lacks a value"),
        ('model!="H100"', "without quotes"),
        ("model!=A100 memory>=80G", "several terms"),
        ("model!=A100;numaNode=1", "several terms"),
        ("model=A|model=B", "several terms"),
        ("model!=A\nindex=1", "line break"),
        ("model=\ud800", "unprintable"),
        ("memory>=80GB", "not an amount of memory"),
        ("memory>=80", "80 means bytes"),
        ("memory<81920", "as in 81920Mi"),
        ("memory=80*", "not an amount of memory"),
        ("memory>999999999999T", "more memory than"),
        ("index>=x", "takes one number"),
        ("index>nan", "takes one number"),
        ("index>1|2", "takes one number"),
        ("a=b," * 17, "may have 16"),
        ("a=" + "b" * 1023, "may have 1024"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_mistake_is_named(text, told):
    with pytest.raises(InputError, match=re.escape(told)):
        parse(text)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("memory>=80Gi", "no device matches memory>=80Gi (the nearest is memory=81559Mi)"),
        ("model=*A100*, memory>=80G", "with model=*A100* matches memory>=80G (the nearest is memory=40960Mi)"),
        ("model=A10", "the nearest is model=A100"),
        ("index=7", "the nearest is index=10"),
        ("colour=red", "none has colour"),
        ("driverVersion>=570", "driverVersion is not a number"),
    ],
)
def test_a_mismatch_gives_the_nearest_value(text, told):
    assert told in parse(text).explain_mismatch(
        [collect_facts(H100), {"model": "A100", "memoryMiB": 40960, "index": 0}]
    )


def test_a_slice_has_what_a_selector_can_ask_and_nothing_else_that_it_can():
    row = H100.replace(type="gpu", parent="GPU-0")
    published = {key: value for key, value in dra.build_attributes(row, "node-1", 0).items() if "/" not in key}
    assert collect_facts(row) | {"node": "node-1", "island": 0} == published
    assert {key: value for key, (value,) in collect_columns([row]).items()} == collect_facts(row)


def test_a_number_that_a_slice_has_as_text_is_no_literal_of_the_cel():
    assert " in [10] : " in translate_term(parse("size=1*").terms[0], [10, 20, 2**70])


def test_many_stars_do_not_stall_a_match():
    assert not parse("model=" + "*a" * 400 + "b").matches(H100.replace(model="a" * 2000))


@settings(max_examples=300)
@given(st.text("ab=!<>|,*?\"'\\ .0-9Gi\n[", max_size=12) | st.text(max_size=12))
def test_any_text_is_a_selector_or_gets_a_message(text):
    with suppress(InputError):
        selector = parse(f"model{text}")
        assert parse(str(selector)) == selector


TEXTS = st.text("aAbéÉİ\u0131ß*?.[]\\\"'|()$^+{}\n🎲", max_size=5)


@settings(max_examples=500)
@given(TEXTS.filter(bool), TEXTS)
def test_the_pattern_in_the_cel_means_what_the_glob_does(glob, value):
    term = Term("", "model", "=", (glob,))
    pattern = json.loads(re.search(rf"matches\(({STRING})\)", translate_term(term))[1])
    lowered = "".join(each.lower() if each.isascii() else each for each in value)
    assert bool(re.fullmatch(pattern, lowered)) == term.matches(value)


@given(st.text(min_size=1), TEXTS.filter(bool))
def test_a_users_text_appears_only_in_string_literals(key, text):
    def code(*expressions):
        return [re.sub(STRING, '""', each) for each in expressions]

    plain = code(translate_term(Term("", "k", "=", ("v",))), write_is_one_of("k", ["v"]))
    assert code(translate_term(Term("", key, "=", (text,))), write_is_one_of(key, [text])) == plain
