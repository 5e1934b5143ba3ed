"""Brings the JSON of a stored state file up to the present layout."""

from devledger.api.model import Json

_XIDS_THAT_NEEDED_RESET = (48, 64, 95, 140)


def migrate(state: Json) -> Json:
    """Returns the state in the present version. One of an unknown version is returned as it is, and fails to parse."""
    if state.get("version") == 1:
        state = _from_version_1(state)
    return state


def _from_version_1(state: Json) -> Json:
    """Version 1 kept NVML's reading apart from the others, and a hold's owner and outcome beside its assignment.

    The faults that Xids had caused were part of NVML's reading, and only the oldest cordon of a device was kept.
    """
    readings = state.get("readings", [])
    if state.get("gpus"):
        readings = [state["gpus"], *readings]

    holds = []
    for hold in state.get("holds", ()):
        moved_fields = {name: hold[name] for name in ("owner", "outcome") if name in hold}
        holds.append(hold | {"assignment": hold["assignment"] | moved_fields})

    faults = []
    for reading in readings:
        for xid in reading.pop("xids", ()):
            faults += _convert_xid(xid, reading.get("devices", ()))
    cordons = {device_id: [cordon] for device_id, cordon in state.get("cordons", {}).items()}
    return state | {
        "version": 2,
        "readings": readings,
        "holds": holds,
        "errors": {"faults": faults},
        "cordons": cordons,
    }


def _convert_xid(xid: Json, devices: list[Json]) -> list[Json]:
    """Returns a fault for the GPU, or one for each MIG device of the GPU instance that the Xid was confined to."""
    uuids = [xid["gpu"]]
    if xid.get("instance") is not None:
        uuids = []
        for device in devices:
            gpu_instance, _compute_instance = device.get("instance") or (None, None)
            if (device["row"].get("parent"), gpu_instance) == (xid["gpu"], xid["instance"]):
                uuids.append(device["row"]["id"])
    fault = {
        "code": f"Xid {xid['xid']}",
        "effect": "UntilReset" if xid["xid"] in _XIDS_THAT_NEEDED_RESET else "UntilQuiet",
        "isXid": True,
        "lastTime": xid["at"],
        "bootID": xid["boot"],
        "mayBeReset": xid.get("showed", False) and xid["xid"] in _XIDS_THAT_NEEDED_RESET,
    }
    return [fault | {"device": uuid, "hardwareID": uuid} for uuid in uuids]
