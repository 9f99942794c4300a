"""POSIX semaphores in shared memory. Unlike plain flags, they order memory on Arm too."""

from __future__ import annotations

import ctypes
import functools
import os
import time

SEMAPHORE_BYTES = 128


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class Semaphore:
    def __init__(self, address: int) -> None:
        self._pointer = ctypes.c_void_p(address)
        self.post = functools.partial(_libc().sem_post, self._pointer)
        self._try = functools.partial(_libc().sem_trywait, self._pointer)

    def create(self) -> None:
        """Called by one process, before any uses the semaphore."""
        _libc().sem_init(self._pointer, 1, 0)

    def take(self, spin: float, sleep: float) -> bool:
        """Spin for some seconds, then sleep for some. False if nothing was posted meanwhile."""
        if self._try() == 0:
            return True
        until = time.perf_counter() + spin
        while time.perf_counter() < until:
            if self._try() == 0:
                return True
            os.sched_yield()  # another job, or a loader's worker, may share this core
        deadline = _Timespec(*divmod(time.time_ns() + int(sleep * 1e9), 10**9))
        return bool(_libc().sem_timedwait(self._pointer, ctypes.byref(deadline)) == 0)
