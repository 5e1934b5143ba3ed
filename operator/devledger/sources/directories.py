"""Watches directories with inotify, which reports a change at once and costs nothing while there is none."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from asyncinotify import Event, Inotify, Mask, Watch

log = logging.getLogger(__name__)

_ENTRY_EVENTS = Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.ATTRIB | Mask.DELETE_SELF | Mask.MOVE_SELF | Mask.ONLYDIR


class DirectoryWatch:
    """Calls `changed` when an entry of a watched directory appears, disappears or gets other attributes.

    The owner must run `run` as a task. `changed` gets the entry's name, or its path if `full_paths` is set, or "" if
    the event names no entry. With `contents`, it is also called when a file has been written.
    """

    def __init__(self, changed: Callable[[str], None], *, contents: bool = False, full_paths: bool = False) -> None:
        self.is_watching_all = True
        """False while some directory cannot be watched. The owner must then poll."""
        self._on_change = changed
        self._full_paths = full_paths
        self._mask = _ENTRY_EVENTS
        if contents:
            self._mask |= Mask.CLOSE_WRITE
        self._watches: dict[Path, Watch] = {}
        self._inotify: Inotify | None = None
        try:
            self._inotify = Inotify()
        except OSError as error:
            log.warning("cannot watch directories, so polling them; raise fs.inotify.max_user_instances: %s", error)

    def set_directories(self, directories: Iterable[Path]) -> bool:
        """Watches exactly these directories.

        Returns True if a watch was added. A change in that directory may have been missed before the watch began.
        """
        desired = set(directories)
        if self._inotify is None:
            self.is_watching_all = not desired
            return False
        for directory in self._watches.keys() - desired:
            with suppress(OSError):
                self._inotify.rm_watch(self._watches.pop(directory))
        watch_added = False
        for directory in desired - self._watches.keys():
            with suppress(OSError):
                self._watches[directory] = self._inotify.add_watch(directory, self._mask)
                watch_added = True
        self.is_watching_all = len(self._watches) == len(desired)
        return watch_added

    async def run(self) -> None:
        if self._inotify is None:
            return
        with self._inotify:
            async for event in self._inotify:
                if Mask.IGNORED in event.mask:
                    # The kernel has removed this watch, for example because its directory was deleted.
                    self._watches = {path: watch for path, watch in self._watches.items() if watch is not event.watch}
                elif Mask.MOVE_SELF in event.mask and event.watch:
                    # A watch moves along with its directory, and would hide that another has taken the old path.
                    self.set_directories([path for path in self._watches if not path.is_relative_to(event.watch.path)])
                self._on_change(self._get_entry(event))

    def _get_entry(self, event: Event) -> str:
        if not event.name:
            return ""
        if self._full_paths:
            return str(event.path or "")
        return str(event.name)
