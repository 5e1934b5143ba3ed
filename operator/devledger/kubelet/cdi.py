"""The CDI directory, from which the container runtime takes a claim's files and variables.

The runtime reads the directory itself, so containers start even while the agent is down. A prepared claim has two
files there: its CDI spec, and devledger's own record that the claim is prepared. A reboot removes both, and the
kubelet then asks for the claim to be prepared again.
"""

import logging
from collections.abc import Mapping
from pathlib import Path

import orjson

from devledger.api.model import Json
from devledger.devices.dra import DRIVER
from devledger.kubelet.claim import Claim
from devledger.kubelet.plugin import Grant

log = logging.getLogger(__name__)

_KIND = f"{DRIVER}/claim"
_SPEC_SUFFIX = ".json"
_RECORD_SUFFIX = ".claim"  # A runtime reads only .json and .yaml, so it ignores these files.


def make_device_name(claim_uid: str, part: str) -> str:
    """Returns the fully qualified CDI name of one part of a claim. `ledger/portions.py` explains the parts."""
    return f"{_KIND}={claim_uid}_{part}"


def _build_container_edits(grant: Grant) -> Json:
    """Translates a grant into CDI's `containerEdits`.

    If two files have the same path in the container, the kubelet uses the first, but the runtime would use the last.
    Only the first is kept here, so that a container gets the same files under both ways of serving.
    """
    nodes: dict[str, Json] = {}
    mounts: dict[str, Json] = {}
    for host_path, path, permissions in grant.devices:
        nodes.setdefault(path, {"hostPath": host_path, "path": path, "permissions": permissions})
    for host_path, path, read_only in grant.mounts:
        options = ["rbind", "rprivate", "ro" if read_only else "rw"]
        mounts.setdefault(path, {"hostPath": host_path, "containerPath": path, "type": "bind", "options": options})
    variables = [f"{name}={value}" for name, value in grant.variables.items()]
    return {"env": variables, "deviceNodes": list(nodes.values()), "mounts": list(mounts.values())}


class CdiDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    def _get_file(self, claim_uid: str, suffix: str) -> Path:
        return self.path / f"{DRIVER}-{claim_uid}{suffix}"

    def read_records(self) -> dict[str, Claim]:
        """Returns the claims that are recorded as prepared, by UID."""
        claims = {}
        for file in self.path.glob(f"{DRIVER}-*{_RECORD_SUFFIX}"):
            try:
                claim = Claim.model_validate_json(file.read_bytes())
                claims[claim.uid] = claim
            except (OSError, ValueError):
                log.warning("%s cannot be read; its claim is taken from the API server", file)
        return claims

    def list_specs(self) -> set[str]:
        """Returns the UIDs of the claims that have a spec."""
        return {file.stem.removeprefix(f"{DRIVER}-") for file in self.path.glob(f"{DRIVER}-*{_SPEC_SUFFIX}")}

    def write_record(self, claim: Claim) -> None:
        content = claim.model_dump_json(exclude_defaults=True).encode()
        self._write_if_changed(self._get_file(claim.uid, _RECORD_SUFFIX), content)

    def write_spec(self, claim_uid: str, grant_by_part: Mapping[str, Grant]) -> None:
        """Writes a spec that has one CDI device for each part of the claim."""
        devices = []
        for part, grant in grant_by_part.items():
            devices.append({"name": f"{claim_uid}_{part}", "containerEdits": _build_container_edits(grant)})
        spec = {"cdiVersion": "0.5.0", "kind": _KIND, "devices": devices}
        self._write_if_changed(self._get_file(claim_uid, _SPEC_SUFFIX), orjson.dumps(spec))

    def remove_record(self, claim_uid: str) -> None:
        self._get_file(claim_uid, _RECORD_SUFFIX).unlink(missing_ok=True)

    def remove_spec(self, claim_uid: str) -> None:
        self._get_file(claim_uid, _SPEC_SUFFIX).unlink(missing_ok=True)

    def _write_if_changed(self, file: Path, content: bytes) -> None:
        """Replaces the file atomically, because the runtime may read it at any time."""
        if file.exists() and file.read_bytes() == content:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        draft = self.path / f".{DRIVER}.draft"
        draft.write_bytes(content)
        draft.replace(file)
