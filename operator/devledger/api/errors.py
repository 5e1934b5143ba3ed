"""Errors for people: one line that names the field and the cause."""

from pydantic import ValidationError
from pydantic_core import ErrorDetails


class InputError(Exception):
    """Bad input. The command line prints the message and exits with 2."""


def _field(location: tuple[int | str, ...]) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in location if str(part).strip())
    return "".join(parts).lstrip(".")


def _cause(error: ErrorDetails) -> str:
    match error["type"]:
        case "extra_forbidden":
            return "unknown field"
        case "missing":
            return "is required"
        case "string_type" if isinstance(error["input"], int | float):
            return "must be text; put it in quotes"
        case "model_type" | "dict_type":
            return "must be a mapping"
    return error["msg"].removeprefix("Value error, ").replace("Input should", "must")


def first_error(error: ValidationError, prefix: str = "") -> tuple[str, str]:
    """The field and the cause of what a reader should fix first. A misspelt field explains a missing one."""
    first = min(error.errors(include_url=False), key=lambda details: details["type"] != "extra_forbidden")
    return _field((prefix, *first["loc"])), _cause(first)


def describe(error: ValidationError, prefix: str = "") -> str:
    return ": ".join(filter(None, first_error(error, prefix)))
