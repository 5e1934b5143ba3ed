"""Reads the status of an APIService."""

from devledger.api.model import Json


def is_available(api_service: Json) -> bool:
    """Tells whether the API server reached the backend when it last tried. A new APIService has no condition yet."""
    for condition in api_service.get("status", {}).get("conditions", []):
        if condition["type"] == "Available":
            return bool(condition["status"] == "True")
    return False
