"""Quantities read as the `kubernetes` package reads them."""

import decimal
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes.utils import parse_quantity

from devledger.api.quantities import LARGEST_QUANTITY, quantity

SUFFIXES = ["", "n", "u", "m", "k", "M", "G", "T", "P", "E", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]
EXPONENTS = ["e0", "e3", "E3", "e+6", "e-3", "E-9", "e18"]
SCALES = [1, 1000, 10**9]


def reference(text, scale):
    """The package's exact value, capped and rounded as Kubernetes documents."""
    with decimal.localcontext(prec=200):
        capped = max(-LARGEST_QUANTITY, min(parse_quantity(text), LARGEST_QUANTITY))
        return int(decimal.Decimal(capped * scale).to_integral_value(decimal.ROUND_UP))


@pytest.mark.parametrize("suffix", SUFFIXES + EXPONENTS)
def test_every_suffix_reads_as_in_kubernetes(suffix):
    for number in ("0", "1", "7", "1.5", ".25", "3.", "+2", "-2", "1000", "100000000000000000000"):
        for scale in SCALES:
            assert quantity(number + suffix, scale) == reference(number + suffix, scale), (number, scale)


@given(
    st.from_regex(r"[+-]?([0-9]{1,22}(\.[0-9]{0,12})?|\.[0-9]{1,12})", fullmatch=True),
    st.sampled_from(SUFFIXES) | st.from_regex(r"[eE][+-]?[0-9]{1,2}", fullmatch=True),
    st.sampled_from(SCALES),
)
def test_any_quantity_reads_as_in_kubernetes(number, suffix, scale):
    assert quantity(number + suffix, scale) == reference(number + suffix, scale)


@pytest.mark.parametrize(
    ("amount", "scale", "expected"),
    [("1T", 1, 10**12), ("2E", 1, 2 * 10**18), ("1Pi", 1, 2**50), ("100u", 1000, 1), (0.5, 1000, 500), (1e3, 1, 1000)],
)
def test_known_values(amount, scale, expected):
    assert quantity(amount, scale) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e999999999", LARGEST_QUANTITY),
        ("-1e999999999", -LARGEST_QUANTITY),
        ("1e" + "9" * 100, LARGEST_QUANTITY),
        ("9" * 1_000_000 + "Ei", LARGEST_QUANTITY),
        ("1e-999999999", 1),
        ("0e999999999", 0),
    ],
    ids=["vast", "vast and negative", "a vast exponent", "a million digits", "tiny", "zero"],
)
def test_an_absurd_quantity_is_read_at_once(text, expected):
    started = time.process_time()
    assert quantity(text) == expected
    assert time.process_time() - started < 1


# The package accepts the last four, and the API server does not.
@pytest.mark.parametrize("text", ["", "Gi", "1ki", "1mi", "1GB", "1 Gi", "1e", "1xT", "1K", "1e3k", "1_000", "NaN"])
def test_what_kubernetes_refuses_is_refused(text):
    with pytest.raises(ValueError, match="is not a quantity"):
        quantity(text)
