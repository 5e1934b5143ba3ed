"""Reads the file of `--prices`. Its numbers are read as text, so that 0.10 never passes through a float."""

import re
import unicodedata
from collections.abc import Collection
from decimal import Decimal
from typing import Annotated

from pydantic import ConfigDict, Field, PlainValidator, model_validator

from devledger.api import limits
from devledger.api.documents import Loader, describe_path, parse, read_text
from devledger.api.errors import InputError
from devledger.api.model import Model
from devledger.devices import selector
from devledger.devices.selector import MATCH_ALL, Selector
from devledger.history.prices import DEFAULT_DECIMALS, Price, PriceList

_AMOUNT = re.compile(r"\+?([0-9]{1,12}(\.[0-9]{0,18})?|\.[0-9]{1,18})([eE][-+]?0?[0-9])?")
_MAX_CURRENCY_LENGTH = 20
_CURRENCY_CATEGORIES = ("Lu", "Ll", "Lo", "Lm", "Mn", "Mc", "Sc", "Zs")
"""Unicode's letters with their marks, currency signs and spaces."""
_EXPECTED_CONTENT = "write one mapping with `currency` and `prices`"


def _require_text(value: object, example: str) -> str:
    if value is None:
        raise ValueError(f"is empty; write it like {example}")
    if isinstance(value, dict | list):
        raise ValueError(f"must be a single value, like {example}")
    return str(value).strip()


def _parse_amount(value: object) -> Decimal:
    text = _require_text(value, "2.49")
    if _AMOUNT.fullmatch(text):
        return Decimal(text)
    if text.startswith("-") and _AMOUNT.fullmatch(text[1:]):
        raise ValueError(f"{text} is negative")
    raise ValueError(f"{text[:40]!r} is not a price; write it like 1234.50, with no comma and no currency")


def _parse_selector(value: object) -> Selector:
    try:
        return selector.parse(_require_text(value, '"model=*H100*"'))
    except InputError as error:
        raise ValueError(str(error)) from None


def _parse_currency(value: object) -> str:
    """Accepts a code such as USD, a sign, or the words for a unit of one's own, such as "GPU credits"."""
    text = unicodedata.normalize("NFKC", _require_text(value, "USD"))
    is_name = all(unicodedata.category(character) in _CURRENCY_CATEGORIES for character in text)
    if not is_name or not 0 < len(text) <= _MAX_CURRENCY_LENGTH:
        raise ValueError(f"{text[:40]!r} is not the name of a currency; write it like USD")
    return text


class _Entry(Model):
    model_config = ConfigDict(extra="forbid")

    select: Annotated[Selector, PlainValidator(_parse_selector)] = MATCH_ALL
    per_hour: Annotated[Decimal, PlainValidator(_parse_amount)]

    @model_validator(mode="before")
    @classmethod
    def _reject_unquoted_commas(cls, entry: object) -> object:
        """Between braces, a comma ends a value. What follows it becomes a key that has no value."""
        if isinstance(entry, dict):
            for key, value in entry.items():
                if value is None and str(key)[:1].isdigit():
                    raise ValueError("its price has a comma; write it like 1234.50")
                if value is None and re.search("[=<>]", str(key)):
                    raise ValueError("its selector has a comma, so put it in quotes")
        return entry


class _PriceFile(Model):
    model_config = ConfigDict(extra="forbid")

    currency: Annotated[str, PlainValidator(_parse_currency)]
    decimals: int = Field(default=DEFAULT_DECIMALS, ge=0, le=9)
    prices: list[_Entry]


def read_price_flag(path: str | None, history_files: Collection[str]) -> PriceList | None:
    """Returns the prices of `--prices`, or None if the flag is not given."""
    if path == "-" and "-" in history_files:
        raise InputError("--prices and --histories cannot both read standard input")
    return None if path is None else read_price_file(path)


def read_price_file(path: str) -> PriceList:
    """Raises an `InputError` that names the file, the entry and the cause."""
    if not path.strip():
        raise InputError("--prices: is empty")
    where = describe_path(path)
    documents = Loader(verbatim=True).parse_documents(read_text(path), where)
    if not documents:
        raise InputError(f"{where}: is empty; {_EXPECTED_CONTENT}")
    if len(documents) > 1:
        raise InputError(f"{where}: has a list or several documents; {_EXPECTED_CONTENT}")

    content = parse(_PriceFile, documents[0], where)
    if not 1 <= len(content.prices) <= limits.PRICES:
        raise InputError(f"{where}: prices: has {len(content.prices):,} entries, and must have 1 to {limits.PRICES:,}")
    prices = tuple(Price(entry.select, entry.per_hour) for entry in content.prices)
    return PriceList(content.currency, prices, content.decimals)
