"""Reading and replacing the state file."""

import logging
import os
from pathlib import Path

import orjson
from pydantic import ValidationError

from devledger.agent.state import convert, layout, migrations
from devledger.api.errors import describe
from devledger.ledger.observations import Observations
from devledger.ledger.snapshot import NodeSnapshot

log = logging.getLogger(__name__)

FILE_NAME = "state.json"


def _parse(content: bytes) -> NodeSnapshot:
    """Raises ValueError for content that is not a state file of a known version."""
    try:
        state = migrations.migrate(orjson.loads(content))
    except (AttributeError, KeyError, TypeError):
        raise ValueError("it does not have the layout of a state file") from None
    return convert.restored(layout.State.model_validate(state))


def load(directory: Path, node: str) -> NodeSnapshot:
    """An unreadable file is set aside, never overwritten. The inventory then gives back most of what it held."""
    path, empty = directory / FILE_NAME, NodeSnapshot(Observations(node))
    try:
        saved = _parse(path.read_bytes())
    except FileNotFoundError:
        return empty
    except OSError as error:
        log.warning("%s: %s; starting without it", path, error.strerror)
        return empty
    except ValueError as error:
        cause = describe(error) if isinstance(error, ValidationError) else str(error)
    else:
        if saved.seen.node == node:
            return saved
        cause = f"it belongs to the node {saved.seen.node}"  # A disk image that was cloned.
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
