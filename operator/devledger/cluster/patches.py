"""Computes JSON merge patches (RFC 7386), so that a write names only the fields that have changed."""

from devledger.api.model import Json


def compute_merge_patch(old: Json, new: Json) -> Json:
    """Returns the merge patch that turns `old` into `new`. It is empty if they are equal."""
    removed_keys = old.keys() - new.keys()
    patch: Json = dict.fromkeys(removed_keys, None)  # In a merge patch, null removes a field.
    for key, new_value in new.items():
        old_value = old.get(key)
        if old_value == new_value:
            continue
        if isinstance(old_value, dict) and isinstance(new_value, dict):
            patch[key] = compute_merge_patch(old_value, new_value)
        else:
            patch[key] = new_value
    return patch
