"""Turns pydantic's validation errors into one line that names the field and the cause."""

from pydantic import ValidationError
from pydantic_core import ErrorDetails


class InputError(Exception):
    """The user's input is invalid. The command line prints the message and exits with status 2."""


def _format_field_path(location: tuple[int | str, ...]) -> str:
    """Formats a location like `resources[0].name`. Blank parts, such as the tags of a union, are left out."""
    path = ""
    for part in location:
        if isinstance(part, int):
            path += f"[{part}]"
        elif part.strip():
            path += f".{part}"
    return path.lstrip(".")


def _describe_cause(error: ErrorDetails) -> str:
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


def find_first_error(error: ValidationError, prefix: str = "") -> tuple[str, str]:
    """Returns the field and the cause of the error to fix first.

    An unknown field comes first, because a misspelt name also explains why a required field is missing.
    """
    errors = error.errors(include_url=False)
    unknown_fields = [details for details in errors if details["type"] == "extra_forbidden"]
    first = unknown_fields[0] if unknown_fields else errors[0]
    return _format_field_path((prefix, *first["loc"])), _describe_cause(first)


def describe_validation_error(error: ValidationError, prefix: str = "") -> str:
    """Returns the first error as `FIELD: CAUSE`. `prefix` is the path of the object that was validated."""
    return ": ".join(part for part in find_first_error(error, prefix) if part)
