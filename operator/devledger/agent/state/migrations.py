"""Brings the JSON of a stored state file up to the present layout."""

from devledger.api.model import Json


def migrate(state: Json) -> Json:
    """Returns the state in the present version. One of an unknown version is returned as it is, and fails to parse."""
    if state.get("version") == 1:
        state = _from_version_1(state)
    return state


def _from_version_1(state: Json) -> Json:
    """Version 1 kept NVML's reading apart from the others, and a hold's owner and outcome beside its assignment."""
    readings = state.get("readings", [])
    if state.get("gpus"):
        readings = [state["gpus"], *readings]

    holds = []
    for hold in state.get("holds", ()):
        moved_fields = {name: hold[name] for name in ("owner", "outcome") if name in hold}
        holds.append(hold | {"assignment": hold["assignment"] | moved_fields})
    return state | {"version": 2, "readings": readings, "holds": holds}
