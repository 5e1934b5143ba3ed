"""Tunes Python's garbage collector for a large fleet.

A full collection walks every object in the caches, and Python starts one whenever enough objects have been allocated.
Work that allocates a lot and creates few reference cycles would pay for those walks and free nothing.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_STARTUP_THRESHOLDS = (20_000, 20, 100)


class GarbageCollector:
    def __init__(self) -> None:
        self._active_pauses = 0

    @contextmanager
    def tuned_for_startup(self) -> Iterator[None]:
        """Collects rarely while the first lists fill the caches, which creates many objects and few cycles.

        The usual thresholds return afterwards, because failed requests leave cycles, and those would pile up.
        """
        gc.freeze()  # The modules that are loaded by now stay for good, so no collection needs to walk them.
        usual_thresholds = gc.get_threshold()
        gc.set_threshold(*_STARTUP_THRESHOLDS)
        try:
            yield
        finally:
            gc.set_threshold(*usual_thresholds)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Turns collection off, for a pass over the entire fleet that creates no cycles.

        The pauses of several tasks may overlap. Collection resumes when the last one ends.
        """
        self._active_pauses += 1
        gc.disable()
        try:
            yield
        finally:
            self._active_pauses -= 1
            if self._active_pauses == 0:
                gc.enable()
