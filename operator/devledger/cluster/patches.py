"""JSON merge patches."""

from devledger.api.model import Json


def difference(old: Json, new: Json) -> Json:
    """The merge patch that turns `old` into `new`. It is empty where they are equal."""
    patch: Json = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        before = old.get(key)
        if before != value:
            patch[key] = difference(before, value) if isinstance(before, dict) and isinstance(value, dict) else value
    return patch
