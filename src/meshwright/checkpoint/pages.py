"""Moving a file's bytes at the speed of the disk, by way of the system's page cache."""

from __future__ import annotations

import errno
import mmap
import os
import sys
from typing import BinaryIO

_STRETCH_BYTES = 16 << 20
_POPULATE_READ = 22  # an advice of Linux, for which Python has no name


def start_writing_out(file: BinaryIO, added: int) -> None:
    """Have the disk work while we go on, and not only once we sync. This advice does that."""
    stretch, passed = divmod(file.tell(), _STRETCH_BYTES)
    if passed < added and stretch and sys.platform == "linux":
        start = (stretch - 1) * _STRETCH_BYTES
        os.posix_fadvise(file.fileno(), start, _STRETCH_BYTES, os.POSIX_FADV_DONTNEED)


def mapped(file: BinaryIO, offset: int, size: int) -> memoryview:
    """Only the pages that are touched are read."""
    skipped = offset % mmap.ALLOCATIONGRANULARITY
    pages = mmap.mmap(
        file.fileno(), skipped + size, access=mmap.ACCESS_COPY, offset=offset - skipped
    )
    return memoryview(pages)[skipped:]


class Scan:
    """Reads `needed` bytes of a file in ascending order, without a copy, and keeps few mapped."""

    def __init__(self, file: BinaryIO, needed: int) -> None:
        self._pages, self._released = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 0
        if 2 * needed > len(self._pages) and sys.platform == "linux":  # else it would read too much
            self._pages.madvise(mmap.MADV_SEQUENTIAL)

    def read(self, offset: int, size: int) -> memoryview:
        if (passed := offset - offset % _STRETCH_BYTES) > self._released:
            self._pages.madvise(mmap.MADV_DONTNEED, self._released, passed - self._released)
            self._released = passed
        skipped = offset % mmap.PAGESIZE
        try:
            if sys.platform == "linux":  # so a bad disk gives an error, and no signal
                self._pages.madvise(_POPULATE_READ, offset - skipped, skipped + size)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Linux before 5.14 lacks it
                raise OSError(errno.EIO, f"the disk cannot read byte {offset} on") from error
        return memoryview(self._pages)[offset : offset + size]
