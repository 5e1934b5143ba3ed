"""Reads whole records from the kernel log without ever blocking.

Each read of /dev/kmsg gives exactly one record. A regular file or a FIFO in the same format gives any piece of its
bytes, so the records are cut apart here.
"""

import os
import re
import stat
from pathlib import Path

_READ_BYTES = 16_384  # /dev/kmsg refuses a read that is too small for its record, which has at most 8 KiB.
# A line that starts with a space is a property of the record before it.
_AFTER_RECORD = re.compile(rb"\n(?! )")
_BEFORE_NEXT_RECORD = re.compile(rb"\n(?=[^ ])")


class LogFile:
    def __init__(self, path: Path) -> None:
        """Raises `OSError` if the log cannot be opened."""
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.can_be_awaited = False
        """Whether the descriptor becomes readable only with the next record. At a file's end it is always readable."""
        self._path = path
        self._opened = os.fstat(self.descriptor)
        self._unfinished = b""

    def close(self) -> None:
        os.close(self.descriptor)

    def read_records(self) -> list[bytes] | None:
        """Returns some of the next records, or None if there are no more for now. Raises `OSError`."""
        try:
            chunk = os.read(self.descriptor, _READ_BYTES)
            self.can_be_awaited = False
        except BrokenPipeError:
            return []  # The kernel has overwritten unread records. The next record's sequence number shows that too.
        except BlockingIOError:
            chunk = b""
            self.can_be_awaited = True

        # A chunk that fills the buffer may end between a record and its properties.
        boundary = _BEFORE_NEXT_RECORD if len(chunk) == _READ_BYTES else _AFTER_RECORD
        *records, unfinished = boundary.split(self._unfinished + chunk)
        self._unfinished = unfinished[-_READ_BYTES:]
        return records if chunk or records else None

    def was_replaced(self) -> bool:
        """Tells whether a regular file has been truncated or rotated, so that it must be opened again."""
        if not stat.S_ISREG(self._opened.st_mode):
            return False
        present = self._path.stat()
        offset = os.lseek(self.descriptor, 0, os.SEEK_CUR)
        return present.st_ino != self._opened.st_ino or present.st_size < offset
