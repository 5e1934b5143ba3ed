"""Notes on the node's disk until when an agent has watched the node's pods, so that the next one knows what it missed.

This has a small file of its own, because it changes every minute, while the state file may stay the same for weeks.
"""

import logging
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from devledger.agent.state import file
from devledger.api.model import Model

log = logging.getLogger(__name__)

FILE_NAME = "last-run.json"


class LastRun(Model):
    node: str
    watched_until: datetime
    pods_version: int | None = None
    """The resourceVersion up to which the agent had seen every change to the node's pods."""


def load(directory: Path, node: str, other_file_names: tuple[str, ...]) -> LastRun | None:
    """Returns None if no agent has left a trace. Without the file, the agent's other files tell when one last ran."""
    path = directory / FILE_NAME
    try:
        last_run = LastRun.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        pass
    except (OSError, ValidationError):
        log.warning("%s cannot be read, and will be replaced", path)
    else:
        if last_run.node == node:
            return last_run

    write_times = [read_write_time(directory / name) for name in other_file_names]
    last_write = max((time for time in write_times if time), default=None)
    return LastRun(node=node, watched_until=last_write) if last_write else None


def save(directory: Path, last_run: LastRun) -> None:
    # The saver reports a full disk. An outdated file only makes the next outage look longer.
    with suppress(OSError):
        file.save(directory, last_run.model_dump_json().encode(), FILE_NAME)


def read_write_time(path: Path) -> datetime | None:
    try:
        return datetime.fromtimestamp(path.stat().st_mtime, UTC)
    except OSError:
        return None
