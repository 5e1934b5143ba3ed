"""Turns device time into money. It does no I/O: `cli/price_file.py` reads the user's file into a `PriceList`.

No amount is ever a float. A price is the decimal that the user wrote, and device time is an integer, so a cost is an
exact fraction until it is rounded, once for each row. A row's cost thus depends on no other row, and a tenant computes
the same amount as the administrator who bills it.

A device that has no price makes the cost of its row unknown. It never counts as free.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from devledger.devices.selector import Selector, Term
from devledger.history.ticks import TICKS_PER_HOUR
from devledger.history.usage import UsagePart

DEFAULT_DECIMALS = 2


class Price(NamedTuple):
    selector: Selector
    per_hour: Decimal
    """What one whole device costs for an hour."""


class Cost(NamedTuple):
    """What some device time costs."""

    amount: Decimal | None
    """None if any of the time has no price."""
    unpriced: list[UsagePart]


@dataclass(frozen=True)
class PriceList:
    currency: str
    prices: tuple[Price, ...]
    """The first that matches a device applies."""
    decimals: int = DEFAULT_DECIMALS
    """How many decimal places a cost has."""

    @property
    def tested_facts(self) -> set[str]:
        """The device facts that decide the price. Device time must be split by them before it is priced."""
        facts: set[str] = set()
        for price in self.prices:
            facts.update(term.key for term in price.selector.terms)
        return facts

    def find_price(self, part: UsagePart) -> Decimal | None:
        """Returns the price for an hour, or None if no price matches, or it is not known which one matches first."""
        for price in self.prices:
            is_match = part.matches(price.selector)
            if is_match is None:
                return None
            if is_match:
                return price.per_hour
        return None

    def compute_cost(self, parts: Iterable[UsagePart]) -> Cost:
        exact_cost = Fraction(0)
        unpriced = []
        for part in parts:
            per_hour = self.find_price(part)
            if per_hour is None:
                unpriced.append(part)
            else:
                exact_cost += Fraction(per_hour) * Fraction(part.ticks, TICKS_PER_HOUR)
        if unpriced:
            return Cost(None, unpriced)
        return Cost(round_half_up(exact_cost, self.decimals), [])

    def find_shadowed_prices(self) -> Iterator[tuple[int, int]]:
        """Yields the index of each price that can never apply, and that of an earlier one which matches instead."""
        for index, price in enumerate(self.prices):
            for earlier_index, earlier in enumerate(self.prices[:index]):
                if _includes(earlier.selector, price.selector):
                    yield index, earlier_index
                    break


def round_half_up(amount: Fraction, decimals: int) -> Decimal:
    """Rounds as an invoice does. Python's own `round` would round half a cent to the even cent."""
    smallest_units = math.floor(amount * 10**decimals + Fraction(1, 2))
    return Decimal(f"{smallest_units}e-{decimals}")


def _includes(wide: Selector, narrow: Selector) -> bool:
    """Returns True only if every device that matches `narrow` matches `wide` too. It may miss some such pairs."""
    return all(_is_implied(wide_term, narrow) for wide_term in wide.terms)


def _is_implied(wide: Term, narrow: Selector) -> bool:
    for term in narrow.terms:
        if (term.key, term.operator) != (wide.key, wide.operator):
            continue
        if (term.globs, term.bound) == (wide.globs, wide.bound):
            return True
        # A glob that matches the text of another matches all that the other does, unless a `?` stood for a `*`.
        compares_globs = wide.operator == "=" and "?" not in wide.text
        if compares_globs and all(wide.matches_globs(glob) for glob in term.globs):
            return True
    return False
