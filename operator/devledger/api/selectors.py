"""Label selectors, as profiles and pods use them."""

from collections.abc import Mapping, Sequence


def meets_requirement(operator: str, value: str | None, values: Sequence[str]) -> bool:
    """Whether a label's `value` (None where the label is absent) meets one requirement of a selector."""
    match operator:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt":
            try:
                difference = int(value or "") - int(values[0])
            except (ValueError, IndexError):
                return False
            return difference > 0 if operator == "Gt" else difference < 0
    return False


def has_labels(labels: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    return all(labels.get(key) == value for key, value in wanted.items())
