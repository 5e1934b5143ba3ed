"""Reads the state file, and replaces it atomically."""

import logging
import os
from pathlib import Path

import orjson
from pydantic import ValidationError

from devledger.agent.state import convert, layout, migrations
from devledger.api.errors import describe_validation_error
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
    return convert.restore_snapshot(layout.State.model_validate(state))


def load(directory: Path, node: str) -> NodeSnapshot:
    """Returns the saved snapshot, or an empty one if there is no usable file.

    The agent can start without the file, because the inventory's status gives back most of what it held.
    """
    path = directory / FILE_NAME
    empty = NodeSnapshot(Observations(node))
    try:
        saved = _parse(path.read_bytes())
    except FileNotFoundError:
        return empty
    except OSError as error:
        log.warning("%s: %s; starting without it", path, error.strerror)
        return empty
    except ValueError as error:
        cause = describe_validation_error(error) if isinstance(error, ValidationError) else str(error)
        _set_aside(path, cause)
        return empty

    if saved.seen.node != node:  # This happens when a node's disk image was cloned.
        _set_aside(path, f"it belongs to the node {saved.seen.node}")
        return empty
    return saved


def _set_aside(path: Path, cause: str) -> None:
    """Renames an unusable file, so that the next save does not overwrite it."""
    new_path = path.with_suffix(".unreadable")
    log.warning("%s: %s; keeping it as %s and starting without it", path, cause, new_path.name)
    try:
        path.replace(new_path)
    except OSError as error:
        log.warning("%s: %s", new_path, error.strerror)


def save(directory: Path, content: bytes, name: str = FILE_NAME) -> None:
    """Writes a temporary file and renames it, so that a failure halfway leaves the old file intact."""
    directory.mkdir(parents=True, exist_ok=True)
    draft = directory / f"{name}.new"
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(directory / name)
    finally:
        draft.unlink(missing_ok=True)
