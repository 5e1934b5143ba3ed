"""What the agent keeps on the host's disk, so that it can serve while the API server is away.

The file is a versioned interface. Add fields with defaults; any other change needs a new version and a migration.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from devledger.agent.holds import Hold
from devledger.agent.offers import Offer
from devledger.agent.others import Other
from devledger.agent.specs import Configuration
from devledger.api.errors import describe
from devledger.api.model import Model
from devledger.api.spec import ResourceSpec
from devledger.discovery.device import Found
from devledger.discovery.nvml import GpuReading
from devledger.discovery.survey import Survey

log = logging.getLogger(__name__)

FILE_NAME = "state.json"


class Served(Model):
    resource: ResourceSpec
    devices: list[Found]


class State(Model):
    version: Literal[1]
    node: str
    configuration: Configuration = Field(default_factory=Configuration)
    gpus: GpuReading = Field(default_factory=GpuReading)
    survey: Survey = Field(default_factory=Survey)
    served: list[Served] = Field(default_factory=list)
    others: list[Other] = Field(default_factory=list)
    holds: list[Hold] = Field(default_factory=list)
    retired: list[str] = Field(default_factory=list)

    def offers(self) -> list[Offer]:
        return [Offer.of(served.resource, device) for served in self.served for device in served.devices]


def served(offers: Sequence[Offer]) -> list[Served]:
    by_spec: dict[int, list[Offer]] = {}
    for offer in offers:
        by_spec.setdefault(id(offer.resource), []).append(offer)
    return [Served(resource=same[0].resource, devices=[each.device for each in same]) for same in by_spec.values()]


def load(directory: Path, node: str) -> State:
    """An unreadable file is set aside, never overwritten. The inventory then gives back most of what it held."""
    path, empty = directory / FILE_NAME, State(version=1, node=node)
    try:
        state = State.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return empty
    except OSError as error:
        log.warning("%s: %s; starting without it", path, error.strerror)
        return empty
    except ValidationError as error:
        cause = describe(error)
    else:
        if state.node == node:
            return state
        cause = f"it belongs to the node {state.node}"  # A disk image that was cloned.
    aside = path.with_suffix(".unreadable")
    log.warning("%s: %s; keeping it as %s and starting without it", path, cause, aside.name)
    try:
        path.replace(aside)
    except OSError as error:
        log.warning("%s: %s", aside, error.strerror)
    return empty


def save(directory: Path, content: bytes) -> None:
    """The old file stays whole if this fails halfway."""
    directory.mkdir(parents=True, exist_ok=True)
    draft = directory / f"{FILE_NAME}.new"
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(directory / FILE_NAME)
    finally:
        draft.unlink(missing_ok=True)
