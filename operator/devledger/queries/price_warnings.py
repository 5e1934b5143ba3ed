"""Puts into words what a price list lacks, or seems to get wrong, for the device time that it is applied to."""

from collections.abc import Iterable, Iterator

from devledger.api.wording import format_short_list
from devledger.history.prices import PriceList
from devledger.history.usage import RECORDED_FACTS, UsagePart
from devledger.queries.query import Gap, GapReason

_MAX_PRICE_WARNINGS = 3


def list_price_warnings(prices: PriceList, parts: Iterable[UsagePart]) -> list[str]:
    """Points out the mistakes that would make a device silently get the price of another entry."""
    warnings = []
    for index, earlier_index in prices.find_shadowed_prices():
        warnings.append(f"prices[{index}] never applies, because prices[{earlier_index}] matches first. Swap them.")

    absent_facts = prices.tested_facts.difference(RECORDED_FACTS)
    described_parts = [part for part in parts if part.described]
    for part in described_parts:
        absent_facts.difference_update(part.facts)
    if described_parts and absent_facts:
        warnings.append(f"A price selects by {', '.join(sorted(absent_facts))}, which no billed device has.")
    return warnings[:_MAX_PRICE_WARNINGS]


def find_unpriced_gaps(unpriced: Iterable[UsagePart]) -> Iterator[Gap]:
    """Yields gaps that name the devices without a price."""
    without_match = set()
    undescribed = set()
    for part in unpriced:
        device = str(part.facts.get("model") or part.facts["resource"])
        if part.described:
            without_match.add(device)
        else:
            undescribed.add(device)

    if without_match:
        message = f"No price matches {format_short_list(sorted(without_match))}, so some rows have no cost."
        yield Gap(GapReason.UNPRICED, message)
    if undescribed:
        message = (
            f"The price of {format_short_list(sorted(undescribed))} is not known, so some rows have no cost. "
            f"A device that no inventory lists can be priced only by {', '.join(RECORDED_FACTS)}."
        )
        yield Gap(GapReason.UNPRICED, message)
