"""Telling the user about work that takes long."""

from __future__ import annotations

import sys
import time

from rich.filesize import decimal

from meshwright.layout.mesh import own_rank

QUIET_SECONDS = 3.0


class Meter:
    """Rank 0 prints a line every few seconds. Lines suit a log, and leave the user's bar alone."""

    def __init__(self, what: str, total_bytes: int) -> None:
        self._what, self._total, self._done = what, total_bytes, 0
        self._speaks, self._last = own_rank() == 0, time.monotonic()

    def advance(self, size: int) -> None:
        self._done += size
        if self._speaks and time.monotonic() - self._last >= QUIET_SECONDS:
            self._last = time.monotonic()
            amount = f"{decimal(self._done)} of {decimal(self._total)}"
            print(f"meshwright: {self._what}: {amount}", file=sys.stderr, flush=True)
