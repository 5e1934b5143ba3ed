"""Keeps a copy of the node's DeviceHistory on the node, from which one that is restored from a backup is repaired.

The copy is in the state directory, so that it also serves an agent that was not running during the restore.
"""

import asyncio
import logging
from pathlib import Path

from pydantic import ValidationError

from devledger.agent.state import file
from devledger.api.kinds import DeviceHistory

log = logging.getLogger(__name__)

FILE_NAME = "history.json"


class HistoryCopy:
    def __init__(self, directory: Path, node_name: str) -> None:
        self._path = directory / FILE_NAME
        self._node_name = node_name
        self._content = b""
        """The history as JSON, which takes a fraction of the model's memory. It serves while the disk is full, too."""
        self._is_saved = True

    def load(self) -> None:
        try:
            self._content = self._path.read_bytes()
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("%s: %s; starting without it", self._path, error.strerror)

    def parse(self) -> DeviceHistory | None:
        """Returns the history as it was last seen, or None if there is no usable copy."""
        if not self._content:
            return None
        try:
            history = DeviceHistory.model_validate_json(self._content)
        except ValidationError:
            log.warning("%s is not a DeviceHistory, and will be replaced", self._path)
            return None
        # The copy is another node's if the disk image was cloned.
        return history if history.metadata.name == self._node_name else None

    async def save(self, history: DeviceHistory) -> None:
        content = history.model_dump_json(exclude_defaults=True).encode()
        if content == self._content and self._is_saved:
            return
        self._content = content
        try:
            await asyncio.to_thread(file.save, self._path.parent, content, FILE_NAME)
        except OSError as error:
            if self._is_saved:
                log.warning("%s: %s; keeping the copy in memory only", self._path, error.strerror)
            self._is_saved = False
        else:
            self._is_saved = True
