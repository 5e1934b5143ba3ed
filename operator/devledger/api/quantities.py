"""Reads Kubernetes' quantities, such as `2`, `1k`, `500m` or `80Gi`.

The `kubernetes` package has a parser too, but every agent reads quantities and would pay 10 MiB to import it. The tests
hold this one to the package's results.
"""

import decimal
import re
from decimal import Decimal

LARGEST_QUANTITY = 2**63 - 1
"""Kubernetes documents that no quantity is greater than this in magnitude, and that a greater one is capped."""

_MULTIPLIERS = {
    "n": Decimal("1e-9"),
    "u": Decimal("1e-6"),
    "m": Decimal("1e-3"),
    "k": Decimal(10**3),
    "M": Decimal(10**6),
    "G": Decimal(10**9),
    "T": Decimal(10**12),
    "P": Decimal(10**15),
    "E": Decimal(10**18),
    "Ki": Decimal(2**10),
    "Mi": Decimal(2**20),
    "Gi": Decimal(2**30),
    "Ti": Decimal(2**40),
    "Pi": Decimal(2**50),
    "Ei": Decimal(2**60),
}

# A number has either an exponent or a suffix. `1E3` is a thousand, and `1E` is 10^18.
_QUANTITY = re.compile(
    r"(?P<sign>[+-]?)"
    r"(?P<digits>[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
    rf"(?:(?P<exponent>[eE][+-]?[0-9]+)|(?P<suffix>{'|'.join(_MULTIPLIERS)}))?"
)

# Nothing is trapped, so an absurd exponent gives infinity or a tiny number at once, and is never written out in digits.
_ARITHMETIC = decimal.Context(prec=100, rounding=decimal.ROUND_UP, traps=[])


def quantity(amount: object, scale: int = 1) -> int:
    """Returns a quantity times `scale`. A fraction is rounded away from zero, as Kubernetes does.

    Even a count of devices needs this, because the API server rewrites 1000 as `1k`.
    """
    text = str(amount)
    parts = _QUANTITY.fullmatch(text.strip())
    if parts is None:
        raise ValueError(f'"{text}" is not a quantity')
    magnitude = _ARITHMETIC.create_decimal(parts["digits"] + (parts["exponent"] or ""))
    if parts["suffix"]:
        magnitude = _ARITHMETIC.multiply(magnitude, _MULTIPLIERS[parts["suffix"]])
    scaled = _ARITHMETIC.multiply(_ARITHMETIC.min(magnitude, LARGEST_QUANTITY), scale)
    rounded = int(_ARITHMETIC.to_integral_value(scaled))
    return -rounded if parts["sign"] == "-" else rounded
