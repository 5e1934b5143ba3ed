"""What a page keeps of saved files, so that it can answer many questions as the commands would."""

from datetime import datetime

from devledger.history.filters import Filter
from devledger.queries.past import HistorySource
from devledger.queries.saved import SavedFiles


class SavedPeriods:
    """Chooses the source for a period.

    A hold that was running when its file was saved gets an estimated end, unless the period ends before the file does.
    So such a period needs a source of its own. Only the latest one is kept.
    """

    def __init__(self, files: SavedFiles, all_time: HistorySource) -> None:
        self._files = files
        self._all_time = all_time
        self._source_by_end: dict[datetime, HistorySource] = {}

    def open(self, until: datetime | None) -> HistorySource:
        saved_at = self._all_time.saved_at
        if until is None or saved_at is None or until > saved_at:
            return self._all_time
        if until not in self._source_by_end:
            self._source_by_end.clear()
            self._source_by_end[until] = self._files.build_source(Filter(), until)
        return self._source_by_end[until]
