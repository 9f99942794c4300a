"""Saves that go on while training does. They run one after another, in the order of their calls."""

from __future__ import annotations

import atexit
import collections
import concurrent.futures
import functools
import os
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from meshwright.comm import job
from meshwright.comm.transport import Transport
from meshwright.errors import CheckpointError, MeshwrightError

QUEUED = 2  # copies of the state in memory; a further save waits for the oldest

_running: collections.deque[Future[None]] = collections.deque()
_unseen: list[tuple[weakref.ref[Saving], MeshwrightError]] = []


class Saving(Future[None]):
    """It notes whether anybody has asked for its error."""

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unseen[:] = [failure for failure in _unseen if failure[0]() is not self]
        return error


@functools.cache
def _writer() -> tuple[ThreadPoolExecutor, Transport]:
    """The thread has a transport of its own, since training goes on using the job's."""
    transport = job.current().transport.aside()
    atexit.register(_report_unseen, os.getpid())  # by then Python has joined the thread
    return ThreadPoolExecutor(1, "meshwright-save"), transport


def submit(work: Callable[[Transport], None]) -> Saving:
    """All ranks call it."""
    (executor, transport), future = _writer(), Saving()
    future.set_running_or_notify_cancel()  # one rank alone must not cancel it

    def run() -> None:
        try:
            work(transport)
        except Exception as error:
            # A new error has no traceback, which would keep the copy of the state alive.
            ours = isinstance(error, MeshwrightError)
            failure = type(error)(str(error)) if ours else CheckpointError(repr(error))
            assert isinstance(failure, MeshwrightError)
            _unseen.append((weakref.ref(future), failure))
            future.set_exception(failure)
        else:
            future.set_result(None)

    _running.append(executor.submit(run))
    return future


def wait(leaving: int = 0) -> None:
    while len(_running) > leaving:
        concurrent.futures.wait([_running[0]])
        _running.popleft()


def raise_forgotten() -> None:
    """Raise the error of a save whose future the user has dropped."""
    for failure in _unseen:
        if failure[0]() is None:
            _unseen.remove(failure)
            raise type(failure[1])(f"An earlier save failed in the background. {failure[1]}")


def _report_unseen(owner: int) -> None:
    if _unseen and os.getpid() == owner:
        for _, error in _unseen:
            print(f"meshwright: a save failed in the background. {error}", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an exit handler has no other way to set the exit code
